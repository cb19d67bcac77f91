"""Reproduce the MAC and operation rows of Table 5 of the TS-SNN paper under the `paper` convention.

Those two rows follow from the architecture, so untrained weights and random inputs serve. The AC and
energy rows need the authors' trained weights.

The table cannot tell a network with no shift from one that shifts currents: both feed each convolution
with 0 and 1. A shift on spikes feeds it other values, which this convention counts as MACs.
"""

import sys

import torch

import snn_deploy
from snn_deploy.nn import zoo

# Data set, network, input shape, classes, steps, then the paper's MACs and operations.
TABLE = [
    ("CIFAR-100", "resnet20", (3, 32, 32), 100, 4, 53.99e6, 868.36e6),
    ("CIFAR10-DVS", "resnet20", (2, 64, 64), 100, 10, 514.81e6, 8.65e9),
    ("ImageNet", "resnet18", (3, 224, 224), 1000, 4, 956.4e6, 7.29e9),
]
SHIFTS = {
    "none": {},
    "on currents": {"shift": "paper", "shift_on": "currents"},
    "on spikes": {"shift": "paper", "shift_on": "spikes"},
}


def count(name, shape, classes, steps, **shift):
    """The MACs and the dense operations of one sample."""
    torch.manual_seed(0)
    events = shape[0] == 2
    model = zoo.build(name, input_shape=shape, classes=classes, steps=steps, temporal=events, **shift)
    x = torch.poisson(torch.ones(2, steps, *shape)) if events else torch.rand(2, *shape)
    with torch.no_grad():  # fit batch norm to the input, so that every layer fires
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        model(x)
    graph = snn_deploy.capture(model.eval(), x, steps=steps, temporal=events)
    result = snn_deploy.profile(graph, x, convention="paper")
    return result.per_sample.mac, result.dense_operations


def compare(column, shift):
    """Print one row, and say whether it agrees with the paper."""
    data, *network, paper_macs, paper_operations = column
    macs, operations = count(*network, **SHIFTS[shift])
    mac_gap, operation_gap = macs / paper_macs - 1, operations / paper_operations - 1
    print(f"{data:13}{shift:12}{macs:15,.0f}{mac_gap:+10.3%}{operations:16,}{operation_gap:+10.3%}")
    return abs(mac_gap) <= 0.001 and abs(operation_gap) <= 0.002


def main():
    print(f"{'':13}{'shift':12}{'MACs':>15}{'vs paper':>10}{'operations':>16}{'vs paper':>10}")
    agrees = [compare(column, "none") for column in TABLE]
    agrees.append(compare(TABLE[0], "on currents"))
    compare(TABLE[0], "on spikes")
    return 0 if all(agrees) else "these figures do not agree with the paper's"


if __name__ == "__main__":
    sys.exit(main())
