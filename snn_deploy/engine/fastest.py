"""The engine for a run that needs no gradients."""

import torch

from snn_deploy import ir
from snn_deploy.engine.kernels.engine import KernelEngine
from snn_deploy.engine.sequence import SequenceEngine, choose_device
from snn_deploy.passes.fold import fold_affines


def fastest_engine(graph: ir.Graph, device: str | torch.device = "cpu") -> SequenceEngine:
    """On the CPU it folds batch norm, as the profiler does, so that both see the same spikes."""
    if choose_device(device).type == "cpu":
        return KernelEngine(fold_affines(graph))
    return SequenceEngine(graph, device)
