"""Each kind of layer, between two layers of neurons."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from snn_deploy import ir
from tests.support.models import (
    Apply,
    Classifier,
    EachStep,
    Lif,
    captured_exactly,
    conv_block,
    exact,
    images,
    kinds,
)


class Standardised(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean((2, 3), keepdim=True), None, padding=1)


class Over3d(nn.BatchNorm3d):
    """tdBN: statistics over time, batch and space."""

    def forward(self, x):
        return super().forward(x.permute(1, 2, 0, 3, 4)).permute(2, 0, 1, 3, 4)


class Tebn(Over3d):
    def forward(self, x):
        return super().forward(x) * torch.tensor([1.0, 0.5, 2.0, 1.5]).view(4, 1, 1, 1, 1)


class Bntt(nn.ModuleList):
    def forward(self, x):
        return torch.stack([norm(frame) for norm, frame in zip(self, x, strict=True)])


class Branches(nn.ModuleList):
    def forward(self, x):
        return torch.cat([x, *(branch(x) for branch in self)], dim=2)


class Attention(nn.Module):
    """Spikformer's, on [T, B, C, H, W]."""

    def __init__(self):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(3))
        self.neurons = nn.ModuleList(Lif(threshold=0.5) for _ in range(3))

    def forward(self, x):
        tokens = x.flatten(3).transpose(-1, -2)
        steps, batch, count, _ = tokens.shape
        q, k, v = (
            lif(norm(linear(tokens.flatten(0, 1)).mT).mT.reshape(tokens.shape))
            .reshape(steps, batch, count, 2, 2)
            .transpose(2, 3)
            for linear, norm, lif in zip(self.linears, self.norms, self.neurons, strict=True)
        )
        return ((q @ k.mT * 0.125) @ v).transpose(2, 3).reshape(tokens.shape).mT.reshape(x.shape)


def in_place(x):
    y = x * 0.5
    y += x
    y[:, :, :2] *= 2
    return y


def conv():
    return EachStep(nn.Conv2d(4, 4, 3, padding=1))


# Each with the kinds of node that it must come to, beside reshapes.
CASES = {
    "strided groups": (lambda: EachStep(nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), groups=2)), "Conv"),
    "same padding, even kernel": (lambda: EachStep(nn.Conv2d(4, 4, 2, padding="same")), "Conv"),
    "padded by hand": (lambda: EachStep(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(4, 4, 3)), "Conv"),
    "reflected": (lambda: EachStep(nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")), "Gather Conv"),
    "subclass": (lambda: EachStep(Standardised(4, 4, 2)), "Conv"),
    "conv1d": (
        lambda: EachStep(nn.Flatten(2), nn.Conv1d(4, 4, 3, dilation=2), nn.MaxPool1d(2)),
        "Conv MaxPool",
    ),
    "conv3d over time": (
        lambda: nn.Sequential(
            Apply(lambda x: x.permute(1, 2, 0, 3, 4)),
            nn.Conv3d(4, 4, (1, 3, 3)),
            nn.AvgPool3d((1, 2, 2)),
            Apply(lambda x: x.permute(2, 0, 1, 3, 4)),
        ),
        "Conv AvgPool",
    ),
    "linear on the last axis": (lambda: nn.Linear(6, 5), "Linear"),
    "weights on the left": (
        lambda: Apply(lambda x: torch.ones(2, 6).tril(2) / 2 @ x),
        "Gather Linear Gather",
    ),
    "tdBN": (lambda: nn.Sequential(conv(), Over3d(4)), "Conv Affine"),
    "TEBN": (lambda: nn.Sequential(conv(), Tebn(4)), "Conv Affine Affine"),
    "BNTT": (lambda: nn.Sequential(conv(), Bntt(nn.BatchNorm2d(4) for _ in range(4))), "Conv Affine"),
    "max pool": (lambda: EachStep(nn.MaxPool2d(3, 2, 1, ceil_mode=True)), "MaxPool"),
    "average pool": (lambda: EachStep(nn.AvgPool2d(2, 2, 1, count_include_pad=False)), "AvgPool"),
    "adaptive pool": (lambda: EachStep(nn.AdaptiveAvgPool2d(3)), "AvgPool"),
    "uneven adaptive pool": (lambda: EachStep(nn.AdaptiveAvgPool2d(4)), "Gather AvgPool"),
    "adaptive max pool": (lambda: EachStep(nn.AdaptiveMaxPool2d(4)), "Gather MaxPool"),
    "spatial sum": (lambda: Apply(lambda x: x.sum((-1, -2)) / 16), "AvgPool"),
    "upsampling": (lambda: EachStep(nn.Upsample(scale_factor=2)), "Gather"),
    "concatenation": (lambda: Branches([conv(), conv_block(4, 2)]), "Conv Conv Affine Neuron Gather"),
    "h + h": (lambda: Apply(lambda h: h + h), "Affine"),
    "constant term": (lambda: Apply(lambda h: h + 0.25), "Affine"),
    "in place": (lambda: Apply(in_place), "Affine"),
    "gate": (lambda: Apply(lambda h: h * h.flip(2)), "Gather Product"),
    "shift by two": (lambda: Apply(lambda x: F.pad(x, (0,) * 8 + (2, -2))), "Shift"),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_layer_is_captured_as_itself(name):
    make, expected = CASES[name]
    model = exact(Classifier(conv_block(2, 4), make(), Lif(threshold=0.75)))
    graph = captured_exactly(model, images(2, 6, 6))
    between = graph.nodes[4 : graph.nodes.index(graph.neurons[-1])]
    assert [type(node).__name__ for node in between if not isinstance(node, ir.Reshape)] == expected.split()


def test_spiking_self_attention():
    graph = captured_exactly(exact(Classifier(conv_block(2, 4), Attention(), Lif())), images(2, 4, 4))
    assert len(kinds(graph, ir.MatMul)) == 2
    norms = [node for node in kinds(graph, ir.Affine) if node.batch_norm]
    assert all(isinstance(graph[norm.inputs[0]], ir.Conv | ir.Linear) for norm in norms)


def test_input_normalisation_is_static():
    normalise = Apply(lambda x: (x - torch.tensor([0.25, 0.5]).view(2, 1, 1)) / 0.5)
    graph = captured_exactly(exact(Classifier(normalise, conv_block(2, 4))), images(2, 6, 6))
    assert kinds(graph, ir.Conv)[0].name in graph.static


class HeadAfter(Classifier):
    def __init__(self, reduce):
        super().__init__(conv_block(2, 4))
        self.reduce, self.head = reduce, nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.reduce(self.layers(x.expand(4, *x.shape)))), "an extra"


def accumulated(spikes):
    total = torch.zeros(spikes.shape[1:3])
    for step in spikes:
        total += step.mean((2, 3))
    return total / 4


@pytest.mark.parametrize(
    ("reduce", "readout"),
    [
        (lambda s: s.mean(0).mean((2, 3)), ir.Readout.MEAN),
        (lambda s: s.mean((0, 3, 4)), ir.Readout.MEAN),
        (lambda s: s.sum((3, 4)).sum(0), ir.Readout.MEAN),
        (accumulated, ir.Readout.MEAN),
        (lambda s: s[-1].amax((2, 3)), ir.Readout.LAST),
    ],
)
def test_a_head_after_the_readout_moves_before_it(reduce, readout):
    model, x = exact(HeadAfter(reduce)), images(2, 4, 4)
    graph = captured_exactly(model, x, model(x)[0])
    assert graph.readout is readout
    assert not kinds(graph, ir.Integrator)
