"""The first argument of every public function: a model, or the graph of one."""

from pathlib import Path

from torch import nn

from snn_deploy import ir
from snn_deploy.api.capturing import capture
from snn_deploy.data import Samples
from snn_deploy.messages.argument_types import described
from snn_deploy.messages.errors import DeployError


def graph_of(given: ir.Graph | nn.Module, samples: Samples | None) -> ir.Graph:
    """A model is captured as it shows itself; `capture` takes the options for one that needs them."""
    if isinstance(given, ir.Graph):
        return given
    if isinstance(given, str | Path):
        raise DeployError(f"expected a model or a graph, not the name {given}; open it with snn_deploy.load")
    if not isinstance(given, nn.Module):
        raise DeployError(f"expected a torch.nn.Module or a graph, not {described(given)}")
    if samples is None:
        raise DeployError("a model must be run to be understood; pass a few samples as `data`")
    return capture(given, samples)
