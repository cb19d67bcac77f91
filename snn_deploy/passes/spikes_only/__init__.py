"""Maxima, products, per-element functions and cells as thresholds, for a target that has only spikes.

| File | Job |
|---|---|
| `levels` | Which values a signal can take |
| `builder` | The nodes that stand for one layer: sums, and rows of thresholds |
| `thermometer` | Maxima and products |
| `formulas` | Functions and cells, with `staircases` and `hard_reset` |
| `rewriting` | The pass |
"""

from snn_deploy.passes.spikes_only.builder import CellOutput, LogicNeuron
from snn_deploy.passes.spikes_only.rewriting import Rewritten, SpikesOnly

__all__ = ["CellOutput", "LogicNeuron", "Rewritten", "SpikesOnly"]
