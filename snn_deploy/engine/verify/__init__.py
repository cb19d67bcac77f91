"""Decide whether a run that was recorded elsewhere is a run of this graph."""

from snn_deploy.engine.verify.comparing import find_mismatch, require_equal
from snn_deploy.engine.verify.mismatch import Mismatch, layer_of

__all__ = ["Mismatch", "find_mismatch", "layer_of", "require_equal"]
