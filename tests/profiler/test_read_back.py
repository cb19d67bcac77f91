"""A NIR export counts as the model that it was made from."""

import pytest
from torch import nn

from snn_deploy import export, load, profile
from tests.profiler.test_live_equals_graph import figures
from tests.support.models import Apply, conv_block, events, exact, images, shift_classifier


def one_to_one():
    snn = pytest.importorskip("snntorch")
    neuron = snn.RLeaky(0.5, V=0.5, all_to_all=False, init_hidden=True, reset_mechanism="subtract")
    return nn.Sequential(exact(nn.Linear(8, 5)), neuron), events(6, 8)


def behind_the_readout():
    layers = Apply(lambda x: x.expand(4, *x.shape)), conv_block(2, 4), Apply(lambda x: x.mean(0))
    return exact(nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 3))), images(2, 4, 4)


def shifts():
    return shift_classifier(), images(2, 6, 6)


@pytest.mark.parametrize("make", [one_to_one, behind_the_readout, shifts])
def test_under_all_three_conventions(tmp_path, make):
    model, x = make()
    export(model, x, "nir", tmp_path / "net.nir")
    live, read_back = profile(model, x, live=True), profile(load(tmp_path / "net.nir"), x)
    assert figures(read_back) == figures(live)
    assert live.total["ac"] > 0
