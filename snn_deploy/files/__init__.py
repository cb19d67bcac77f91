"""Writing outputs so that neither a failure nor a slip in a name harms what was there."""

from snn_deploy.files.replacing import check_output
from snn_deploy.files.writing import atomic_output, write_text

__all__ = ["atomic_output", "check_output", "write_text"]
