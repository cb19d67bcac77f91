"""The example of docs/live-counting.md, whose counts can be worked out by hand."""

import pytest
import torch
from torch import nn

import snn_deploy


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.out = nn.Linear(2, 2, bias=False), nn.Linear(2, 3, bias=False)
        self.fc.weight.data = torch.eye(2)
        self.out.weight.data = torch.tensor([[1.0, 1.0], [1.0, 0.0], [1.0, 1.0]])

    def forward(self, x):
        v, last, outputs = 0, 0, []
        for _ in range(4):
            v = v + self.fc(x)
            s = (v >= 1).float()
            v = v - s
            outputs.append(self.out(s + 0.5 * last))
            last = s
        return torch.stack(outputs).mean(0)


AC_AND_MAC = {
    "events": {"fc": (0, 2), "Net": (0, 0), "out": (27, 0)},
    "sop": {"fc": (0, 4), "Net": (0, 0), "out": (18, 0)},
    "paper": {"fc": (0, 16), "Net": (8, 0), "out": (0, 24)},
    "neurobench": {"fc": (0, 8), "Net": (0, 0), "out": (3, 15)},
}


@pytest.mark.parametrize("convention", AC_AND_MAC)
def test_it_counts_as_the_page_says(convention):
    with snn_deploy.Profiler(model := Net()) as profiler:
        model(torch.tensor([[1.25, 0.5]]))
    result = profiler.result(convention=convention)
    assert {layer.name: (layer.ac, layer.mac) for layer in result.layers} == AC_AND_MAC[convention]
    assert (result.timesteps, result.total["spikes"]) == (4, 6)
