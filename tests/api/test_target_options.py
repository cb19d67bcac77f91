"""A target declares its own options, and they reach it from Python and from the command line."""

import json
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
import pytest
import torch
from pydantic import Field
from torch import nn

import snn_deploy
from snn_deploy import DeployError
from snn_deploy.targets import Blocker, Written
from snn_exporters.onnx import OnnxTarget
from tests.api.plug_ins import install
from tests.api.toy_chip import ToyChip
from tests.frontends.pytorch import test_neurons
from tests.support.models import Classifier, images

X = images(8, samples=16)


def net():
    torch.manual_seed(0)
    return Classifier(nn.Linear(8, 6), test_neurons.Written(test_neurons.at_once), nn.Linear(6, 3))


class Chip(ToyChip):
    precisions = ("fixed",)
    seen: ClassVar[dict] = {}

    weight_bits: Annotated[int, Field(ge=2, le=12, title="N", description="The bits of a weight.")] = 12
    name: Literal["a", "b"] = Field("a", description="The bank to load.")
    stock: Annotated[float, Field(description="The share of cores kept free.")] = 0.5
    gated: Annotated[bool, Field(description="Stop the clock when idle.")] = True
    floor_plan: Annotated[Path | None, Field(description="Where the cores are.")] = None
    dt: Annotated[float, Field(gt=0)] = 0.001

    def blockers(self, graph):
        self.seen["blockers"] = self.weight_bits
        return [Blocker(graph.neurons[0].path, "needs more bits.")] if self.weight_bits == 2 else []

    def quantise(self, graph, calibration, precision):
        self.seen["quantise"] = self.weight_bits
        return super().quantise(graph, calibration, precision)

    def write(self, job, path):
        self.seen["write"] = self.weight_bits
        super().write(job, path)
        return Written(
            details={"options": repr((self.name, self.stock, self.gated, self.floor_plan, self.dt))}
        )

    def run(self, job, path, batches, record):
        self.seen["run"] = self.weight_bits
        return super().run(job, path, batches, record)


class Broken(Chip):
    def __init__(self):
        raise ImportError("no driver")


class Seeded(Chip):
    seed: Annotated[int, Field()] = 0


class Verifying(Chip):
    verify: Annotated[bool, Field()] = False


class Passing(Chip):
    passes: Annotated[int, Field()] = 2


class Undecided(Chip):
    lanes: Annotated[int, Field()]


class WithoutIntegers(OnnxTarget):
    precisions = ("float", "fixed")


@pytest.fixture(autouse=True)
def installed(monkeypatch, tmp_path):
    kinds = (Chip, Broken, Seeded, Verifying, Passing, Undecided, WithoutIntegers)
    install(monkeypatch, nothing=None, **{kind.__name__.lower(): kind for kind in kinds})
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=X, y=np.arange(len(X)) % 3)
    Chip.seen.clear()


@pytest.fixture(scope="module")
def graph():
    return snn_deploy.capture(net(), X)


@pytest.fixture
def command(cli):
    return lambda words: cli(
        *words.split(), "tests.api.test_target_options:net", "--data", "data.npz", "--untrained"
    )


EVERY_METHOD = ("blockers", "quantise", "write", "run")


@pytest.mark.parametrize(
    ("call", "methods"),
    [
        (lambda graph, **given: snn_deploy.export(graph, X, "chip", "out", **given), EVERY_METHOD),
        (lambda graph, **given: snn_deploy.simulate(graph, X, "chip", **given), EVERY_METHOD),
        (lambda graph, **given: snn_deploy.check(graph, "chip", **given), ["blockers"]),
    ],
)
def test_a_keyword_reaches_each_method(graph, call, methods):
    for given, bits in ((np.int64(5), 5), (None, 12)):
        call(graph, weight_bits=given)
        assert Chip.seen == dict.fromkeys(methods, bits)


@pytest.mark.parametrize(
    ("words", "methods"),
    [
        ("export --target chip -o out", EVERY_METHOD),
        ("simulate --backend=chip", EVERY_METHOD),
        ("check --target chip", ["blockers"]),
        ("attack --target chip --precision fixed --attacks fgsm --no-transfer", ["blockers", "quantise"]),
    ],
)
def test_a_flag_reaches_each_method(command, words, methods):
    done = command(f"{words} --weight-bits 5")
    assert (done.returncode, Chip.seen) == (0, dict.fromkeys(methods, 5)), done.stderr


def test_the_chosen_target_gives_a_shared_name_its_type(command):
    done = command(
        "export --stock 0.25 --name b --no-gated --floor-plan p --dt 2 --target chip -o out --json"
    )
    assert json.loads(done.stdout)["details"]["options"] == repr(("b", 0.25, False, Path("p"), 2.0))
    done = command("export --target chip -o out --json --name a")
    assert json.loads(done.stdout)["details"]["options"] == repr(("a", 0.5, True, None, 0.001))


def test_help_has_every_targets_options(cli):
    text = " ".join(cli("export", "--help").stdout.split())
    assert "--weight-bits N The bits of a weight. By default 12. For broken, chip," in text
    assert "identifiers begin with. By default snn. For c, verilog." in text
    assert "The bank to load. By default a. For" in text
    assert "--streaming One time step a call" in text


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("--target chip --weight-bits many", 2, "Invalid value for '--weight-bits'"),
        (
            "--target chip --weight-bits 13",
            1,
            "--weight-bits cannot be 13: it should be less than or equal to 12",
        ),
        ("--target chip --weight-bits 2", 1, "needs more bits"),
        ("--target chip --wieght-bits 4", 2, "--weight-bits"),
        ("--target chip --streaming", 1, "--streaming does not apply to chip; it is for onnx"),
        ("--target onnx --no-gated", 1, "--gated does not apply to onnx; it is for broken or chip"),
        ("--target c --name 2fast", 1, "--name '2fast' cannot begin C identifiers"),
        ("--target broken", 1, "the target broken cannot be loaded: ImportError: no driver"),
        ("--target nothing --lanes 4", 1, "the target nothing cannot be loaded"),
        ("--target seeded", 1, "snn-deploy has a --seed of its own"),
        ("--target passing", 1, "its option passes has the name of a member of Target"),
        ("--target undecided", 1, "its option lanes needs a default"),
        ("--target withoutintegers --precision fixed", 1, "its class must define quantise"),
        ("--target onnx --precision fixed", 1, "choose float, or the target c or chip or"),
    ],
)
def test_a_bad_flag_or_target(command, words, code, message):
    done = command(f"export -o out {words}")
    assert (done.returncode, Path("out").exists()) == (code, False)
    assert message in done.stderr


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("chip", {"weight_bits": "4"}, "weight_bits must be a whole number, not '4'"),
        ("chip", {"name": "c"}, "`name` cannot be 'c': it should be 'a' or 'b'"),
        ("onnx", {"weight_bits": 0}, "`weight_bits` does not apply to onnx"),
        ("onnx", {"max_los": None}, "there is no option 'max_los'; onnx has streaming"),
        ("verifying", {}, "snn-deploy has a `verify` of its own"),
    ],
)
def test_a_bad_keyword_fails_before_the_model_is_looked_at(target, options, message):
    with pytest.raises(DeployError, match=message):
        snn_deploy.export(None, None, target, "out", **options)


def test_another_targets_option_may_be_none_or_off(graph):
    assert snn_deploy.export(graph, X, "nir", "out", streaming=False, name=None, chip=None).target == "nir"
    assert snn_deploy.simulate(graph, X, stock=False).samples == len(X)
    with pytest.raises(DeployError, match="`stock` does not apply to reference"):
        snn_deploy.simulate(graph, X, stock=True)


def test_broken_plug_ins_leave_the_others_alone(command, graph):
    assert command("export --target onnx --streaming --dt 1 -o out").returncode == 0
    assert snn_deploy.export(graph, X, "withoutintegers", "float").precision == "float"
    checked = snn_deploy.check(graph)
    assert {"chip", "onnx"} <= checked.blockers.keys()
    assert any("the target broken cannot be loaded" in each for each in checked.warnings)


def test_a_subclass_may_change_a_default():
    class Narrow(Chip):
        weight_bits = 4

    assert (Narrow().weight_bits, Narrow(weight_bits=6).weight_bits) == (4, 6)
