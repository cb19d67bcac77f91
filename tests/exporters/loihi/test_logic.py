"""Per-element functions of whole numbers, against PyTorch itself."""

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy.nn import LIF
from snn_exporters.loihi.float_engine import FloatCircuit
from snn_exporters.loihi.lowering import to_circuit
from tests.support.models import exact

COUNTS = torch.randint(0, 3, (8, 5, 6), generator=torch.Generator().manual_seed(0)).float()
FUNCTIONS = {
    "maximum": lambda a, b, x: torch.maximum(a + b, x),
    "minimum": lambda a, b, x: torch.minimum(a - b, x - 1),
    "clamp": lambda a, b, x: (a + b).clamp(max=1),
    "abs": lambda a, b, x: (a - b).abs(),
    "where": lambda a, b, x: torch.where(a.bool(), x, b),
}


class Joined(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.left, self.right = (nn.Sequential(nn.Linear(6, 6), LIF(0.5, 1.5)) for _ in range(2))
        self.join, self.last = join, nn.Linear(6, 3)

    def forward(self, x):
        x = x.transpose(0, 1)
        return self.last(self.join(self.left(x), self.right(x), x)).transpose(0, 1)


@pytest.mark.parametrize("join", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_function_of_spikes_and_counts_is_exact(join):
    torch.manual_seed(0)
    model = exact(Joined(join))
    graph = snn_deploy.capture(model, COUNTS, input_kind="spikes", temporal=True).with_input(levels=(0, 2))
    found = FloatCircuit(graph, to_circuit(graph)).trace(COUNTS.numpy())
    assert all(0.02 < spikes.mean() < 0.9 for spikes in found.spikes.values())
    np.testing.assert_array_equal(found.output, model(COUNTS).detach())
    rounded = snn_deploy.simulate(graph, COUNTS, precision="fixed")
    assert rounded.loss.output_error < 0.2


def test_a_function_of_currents_is_refused():
    graph = snn_deploy.capture(
        Joined(lambda a, b, x: torch.relu(0.3 * x - a)), COUNTS, input_kind="spikes", temporal=True
    )
    [blocker] = snn_deploy.check(graph, "loihi2").blockers["loihi2"]
    assert "products of whole numbers" in blocker.reason
