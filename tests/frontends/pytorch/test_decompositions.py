"""Stateless layers that ATen spells in its own ways, each against PyTorch's result."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snn_deploy
from snn_deploy import ir
from tests.support.models import Apply, EachStep, Lif, exact, images, kinds

WEIGHTS = torch.randn(4, 6, 6, generator=torch.Generator().manual_seed(0))


def volume(*layers):
    return nn.Sequential(Apply(lambda x: x[:, None]), *layers)


def line(*layers):
    return nn.Sequential(nn.Flatten(2), *layers)


def drawn(layer):
    for parameter in layer.parameters():
        parameter.data = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(1))
    return layer


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)

    def forward(self, x):
        return self.block(x.flatten(1, 2))


# Each takes [N, 4, 5, 6].
LAYERS = {
    "transposed": nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), groups=2),
    "transposed, cropped": nn.ConvTranspose2d(4, 2, 2, 2, 3, dilation=2),
    "transposed 1-D": line(nn.ConvTranspose1d(4, 2, 3, 2)),
    "transposed 3-D": volume(nn.ConvTranspose3d(1, 2, 2, 2)),
    "3-D": volume(nn.Conv3d(1, 2, 3, (2, 1, 1), 1, padding_mode="replicate")),
    "3-D max pool": volume(nn.MaxPool3d(2, padding=1, ceil_mode=True)),
    "3-D average pool": volume(nn.AvgPool3d(3, 2, 1, ceil_mode=True, count_include_pad=False)),
    "3-D sum pool": volume(nn.LPPool3d(1, 2)),
    "3-D adaptive pools": volume(nn.AdaptiveMaxPool3d((3, 4, 4)), nn.AdaptiveAvgPool3d((2, 3, 1))),
    "dilated max pool": nn.MaxPool2d(2, 1, dilation=2),
    "sum pool": nn.LPPool2d(1, (2, 3), ceil_mode=True),
    "sum pool 1-D": line(nn.LPPool1d(1, 3)),
    "root of squares": nn.LPPool2d(2, 2),
    "layer norm": drawn(nn.LayerNorm([5, 6])),
    "plain layer norm": nn.LayerNorm(6, elementwise_affine=False),
    "group norm": drawn(nn.GroupNorm(2, 4)),
    "instance norm": drawn(nn.InstanceNorm2d(4, affine=True)),
    "RMS norm": drawn(nn.RMSNorm(6, eps=0.1)),
    "softmax": nn.Softmax(1),
    "log softmax": nn.LogSoftmax(-1),
    "random leak": nn.Sequential(Apply(lambda x: x - 0.5), nn.RReLU(inplace=True)),
    "GLU": nn.GLU(1),
    "bilinear": nn.Upsample(scale_factor=1.5, mode="bilinear"),
    "bicubic": nn.Upsample((7, 4), mode="bicubic", align_corners=True),
    "linear": line(nn.Upsample(17, mode="linear")),
    "trilinear": volume(nn.Upsample(scale_factor=2, mode="trilinear")),
    "nearest 3-D": volume(nn.Upsample(scale_factor=1.5, mode="nearest-exact")),
    "antialiased": lambda x: F.interpolate(x, (2, 3), mode="bilinear", antialias=True),
    "filled by index": lambda x: x.index_fill(1, torch.tensor([2]), 0.5),
    "written to out": lambda x: torch.add(x.detach(), 1, out=torch.empty(0)),
    "circular": lambda x: F.pad(x, (1, 1, 2, 0), "circular"),
    "minimum": lambda x: x.amin((1, 3)) + x.min(1).values.min(2).values,
    "variance": lambda x: x.var(1) + x.std(1, correction=0) + sum(torch.var_mean(x, 1)),
    "norms": lambda x: F.normalize(x + 1, dim=1) + x.norm(1, 2, True),
    "logsumexp": lambda x: x.logsumexp(2),
    "any and all": lambda x: x.any(1).float() + x.all(1) + x.count_nonzero(1),
    "running sum": lambda x: x.cumsum(2),
    "product": lambda x: (x + 1).prod(1),
    "a matrix for each head": lambda x: x @ WEIGHTS,
    "einsum": lambda x: torch.einsum("nchw,cvw->nvch", x, WEIGHTS),
    "matrix and vector": lambda x: x @ WEIGHTS[0, 0],
    "sparse weights": lambda x: torch.sparse.mm(WEIGHTS[0].relu().to_sparse(), x.reshape(-1, 6).T).T.reshape(
        x.shape
    ),
    "baddbmm": lambda x: torch.baddbmm(x[:, 0, :, :5], x[:, 1], x[:, 2].mT, beta=2, alpha=0.5),
    "attention": lambda x: F.scaled_dot_product_attention(x, x.flip(1), x * 2),
    "causal attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.5),
    "transformer": Tokens(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_gives_what_pytorch_gives(name):
    layer = LAYERS[name] if isinstance(LAYERS[name], nn.Module) else Apply(LAYERS[name])
    model = nn.Sequential(EachStep(exact(nn.Conv2d(2, 4, 1))), Lif(), EachStep(layer)).eval()
    x = images(3, 2, 5, 6) * 2
    graph = snn_deploy.capture(model, x[:1], layout="tb", temporal=True)
    result = snn_deploy.simulate(graph, x, spikes=len(x))
    assert 0 < result.spikes[graph.spiking[0].name].mean() < 1
    expected = model(x.transpose(0, 1)).transpose(0, 1).detach().numpy()
    np.testing.assert_allclose(result.output, expected, rtol=1e-4, atol=1e-5)


def test_sum_pooling_is_one_pooling_layer():
    model = exact(nn.Sequential(EachStep(nn.Conv2d(2, 4, 1)), Lif(), EachStep(nn.LPPool2d(1, 2))))
    graph = snn_deploy.capture(model, images(2, 4, 4), 4)
    assert [type(node) for node in graph.nodes[2:]] == [ir.Neuron, ir.AvgPool]
    assert kinds(graph, ir.AvgPool)[0].divisor == 1
