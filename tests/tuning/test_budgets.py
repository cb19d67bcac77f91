"""Budgets are met as `profile` and `export` measure them, or the user is told why not."""

import copy
import math
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

import snn_deploy
from snn_deploy import DeployError
from snn_deploy.integers import rounded
from snn_deploy.tuning.budgets import Budget, Resource, budget_of
from tests.tuning.networks import CLASSES, FEATURES, Net, accuracy, blobs, taught, trained

TRAIN, TEST = blobs(), blobs(300, seed=1)
needs_emulator = pytest.mark.skipif(
    not (shutil.which("arm-none-eabi-gcc") and shutil.which("qemu-system-arm")), reason="needs the emulator"
)


@pytest.mark.parametrize(
    ("resource", "given", "amount", "is_share"),
    [
        ("energy", "250nJ", 250e-9, False),
        ("energy", "1.5 µJ", 1.5e-6, False),
        ("energy", "2uJ", 2e-6, False),
        ("energy", 3e-7, 3e-7, False),
        ("energy", "0.3x", 0.3, True),
        ("energy", "30%", 0.3, True),
        ("flash", "16KB", 16_000, False),
        ("flash", "16 KiB", 16_384, False),
        ("flash", "16,000", 16_000, False),
        ("instructions", "1.2M", 1.2e6, False),
        ("instructions", ".5X", 0.5, True),
    ],
)
def test_sizes_as_users_type_them(resource, given, amount, is_share):
    assert budget_of(Resource(resource), given) == Budget(pytest.approx(amount), is_share)


@pytest.mark.parametrize(
    "given", ["", "x", "0x", "-1x", "0,5x", "0.25", 0.25, "16KB", "nan", math.inf, "1e999J"]
)
def test_what_is_no_budget(given):
    with pytest.raises(DeployError, match=r"takes a size such as 250nJ, or a share of today's such as 0\.3x"):
        budget_of(Resource.ENERGY, given)


def test_the_weights_hold_the_savings(tmp_path):
    model, path = trained().train(), tmp_path / "small.safetensors"
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = snn_deploy.tune(model, TRAIN, path, energy="0.3x", bits=4, test_data=TEST, epochs=6)

    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(each.grad is None and each.requires_grad for each in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [each.name for each in tmp_path.iterdir()] == [path.name]

    small = Net()
    small.load_state_dict(load_file(path), strict=True)
    torch.testing.assert_close(small.state_dict(), result.model.state_dict(), rtol=0, atol=0)
    for figures, network in ((result.before, model), (result.after, small)):
        counted = snn_deploy.profile(network, TEST)
        assert (figures.energy_j, figures.accuracy) == (counted.per_sample.energy_j, counted.accuracy)
    assert 0.25 < result.after.energy_j / result.before.energy_j <= 0.3
    assert accuracy(small, *TEST) >= accuracy(model, *TEST) - 0.02 > 0.9
    assert sum(layer.after.energy_j for layer in result.layers) == pytest.approx(result.after.energy_j)

    for layer in (small.first, small.second, small.out):
        assert max(len(row.unique()) for row in layer.weight) <= 15
    exported = snn_deploy.simulate(small, TEST, "c", precision="fixed")
    assert [layer.weight_error for layer in exported.quantisation] == [0, 0, 0]


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"convention": "neurobench", "tech": "45nm-memory"}, 0.7),
        ({"tech": "loihi1"}, 0.6),
    ],
)
@pytest.mark.slow
def test_energy_under_each_way_of_counting(options, share):
    result = snn_deploy.tune(trained(), TRAIN, energy=f"{share}x", epochs=8, **options)
    before, after = (snn_deploy.profile(each, TEST, **options) for each in (trained(), result.model))
    assert after.per_sample.energy_j <= share * before.per_sample.energy_j
    assert after.accuracy >= 0.97


@needs_emulator
@pytest.mark.slow
def test_flash_and_instructions_are_those_of_the_export(tmp_path):
    result = snn_deploy.tune(trained(), TRAIN, flash="0.9x", instructions="1.2x", test_data=TEST, epochs=4)
    export = snn_deploy.export(result.model, TEST, "c", tmp_path / "c", precision="fixed")
    assert export.details["flash_bytes"] == result.after.flash_bytes <= 0.9 * result.before.flash_bytes
    assert export.details["emulated_instructions"] == result.after.instructions
    assert result.after.instructions <= 1.2 * result.before.instructions
    assert [layer.weight_error for layer in export.quantisation] == [0, 0, 0]
    assert result.after.in_integers.accuracy >= 0.97


@pytest.mark.slow
def test_two_bits_win_back_what_rounding_loses():
    plain = trained()
    for layer in (plain.first, plain.second, plain.out):
        layer.weight.data = rounded(layer.weight, 2)
    result = snn_deploy.tune(trained(), TRAIN, bits=2, epochs=8)
    with torch.no_grad():
        errors = [(each(TEST[0]) - trained()(TEST[0])).square().mean() for each in (plain, result.model)]
    assert result.after.bits == 2 and errors[1] < errors[0]
    assert accuracy(result.model, *TEST) >= 0.98


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"energy": "0.5x", "convention": "sop"}, r"still takes 2\.355 nJ.* first \(100%\)"),  # 16 x 32 MACs
        (
            {"energy": "0.01x", "tech": "loihi1"},
            r"still takes 14\.1\d nJ",
        ),  # (2 x 32 + 4) x 4 updates of 52 pJ
        ({"flash": "500B"}, "bytes of flash"),
    ],
)
def test_an_impossible_budget_is_refused_before_training(monkeypatch, options, cause):
    model = trained()
    monkeypatch.setattr(torch.optim.Adam, "step", lambda *_: pytest.fail("it trained"))
    with pytest.raises(DeployError, match=f"no network of this shape meets .*{cause}"):
        snn_deploy.tune(model, TRAIN, **options)


@pytest.mark.slow
@needs_emulator
def test_no_flash_is_called_impossible_that_two_bits_reach(monkeypatch):
    class Tiny(Net):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(FEATURES, 8), torch.nn.Identity()
            self.out = torch.nn.Linear(8, CLASSES)

    torch.manual_seed(0)
    model, options = taught(Tiny(), *TRAIN), {"epochs": 1, "max_loss": 100}
    reached = snn_deploy.tune(model, TRAIN, bits=2, target="c", **options).after.flash_bytes
    monkeypatch.setattr(torch.optim.Adam, "step", lambda *_: sys.exit("it trains"))
    with pytest.raises(SystemExit, match="it trains"):
        snn_deploy.tune(model, TRAIN, flash=reached, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give a budget"),
        ({"bits": 1}, "from 2 to 8"),
        ({"target": "onnx"}, "holds the network in float"),
        ({"target": "loihi2", "flash": "1KB"}, "measures no flash"),
        ({"bits": 4, "eps": 0.1}, "needs `method` rte"),
        ({"bits": 4, "epochs": 0}, "epochs"),
        ({"bits": 4, "resume": True}, "give their path"),
        ({"bits": 4, "path": "weights.txt"}, "ends in .safetensors"),
        ({"bits": 4, "data": blobs(10)}, "at least 20 samples"),
        ({"bits": 4, "lanes_": 2}, "no option"),
        ({"settings": {"steps_": 2}}, "cannot set steps_"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(DeployError, match=message):
        snn_deploy.tune(trained(), **{"data": TRAIN} | options)
