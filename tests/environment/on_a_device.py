"""Models and data on a device give what they give on the CPU. `test_device.py` runs these."""

import json
from contextlib import nullcontext
from importlib.resources import files

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from tests.environment.networks import STEPS, Neurons, brute_force, chain, counted, frames, in_own_loop
from tests.environment.stand_in import CPU, DEVICE, on_card, on_host
from tests.support.models import Apply, Classifier, EachStep, Lif, events, exact, images, shift_classifier

LEVEL = {device: torch.ones(10, device=device) for device in (CPU, DEVICE)}
DEMO = files("snn_deploy") / "demo_files"


class Scattered(nn.Module):
    """`Neurons` with tensors that `Module.to` misses: attributes, a list, a closure and a global."""

    def __init__(self, device):
        super().__init__()
        one = torch.ones(10, device=device)
        self.decay, self.gains, self.place = one / 2, [one], str(device)
        self.kept = lambda fired: one - fired

    def forward(self, x):
        v, spikes = torch.zeros(10, device=x.device), []
        for current in x.unbind(1):
            v = self.decay * v + self.gains[0] * current
            spikes.append((v > LEVEL[torch.device(self.place)]).float())
            v = v * self.kept(spikes[-1])
        return torch.stack(spikes, 1)


def figures(result):
    return result.total, result.conventions, result.timesteps, result.unpriced, result.warnings


def test_the_stand_in_is_strict():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=DEVICE) + torch.ones(2)
    with pytest.raises(TypeError, match="float64"):
        torch.ones(2, device=DEVICE).double()
    with pytest.raises(TypeError):
        torch.ones(2, device=DEVICE).numpy()


@pytest.mark.parametrize("default", [nullcontext(), DEVICE], ids=["", "as the default"])
def test_a_model_that_lives_there(default, tmp_path):
    expected, output = brute_force(chain(), frames()), chain()(frames()).detach().numpy()
    model, x = chain(lambda: Scattered(DEVICE)).to(DEVICE), frames().to(DEVICE)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, 0, 0].long()), 3)
    with default:
        assert counted(in_own_loop(model, x)) == expected
        for live, device in (False, CPU), (False, DEVICE), (True, CPU), (True, DEVICE):
            assert counted(snn_deploy.profile(model, x, temporal=True, live=live, device=device)) == expected
        assert counted(snn_deploy.profile(model, loader, temporal=True)) == expected
        graph = snn_deploy.capture(model, x, temporal=True)
        for backend in "reference", "stream":
            run = snn_deploy.simulate(graph, x, backend=backend, device=DEVICE)
            np.testing.assert_array_equal(run.output, output)
        assert snn_deploy.check(graph, "nir")
        assert snn_deploy.export(graph, x, "nir", tmp_path / "net.nir").path
        assert snn_deploy.sweep(model, x, {"seed": [0, 1]}, temporal=True, device=DEVICE).rows
    assert {each.device for each in (*model.parameters(), model[1].decay)} == {DEVICE}


def test_a_scripted_model():
    model, x = torch.jit.script(chain().to(DEVICE)), frames().to(DEVICE)
    for result in (
        in_own_loop(model, x),
        snn_deploy.profile(model, x, temporal=True, live=True, device=DEVICE),
    ):
        assert counted(result) == brute_force(chain(), frames())


class Gated(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.out = kind(8, 10), nn.Linear(10, 3)

    def forward(self, x):
        if isinstance(self.cell, nn.RNNBase):
            return self.out((self.cell(x.transpose(0, 1))[0] > 0.02).float()).sum(0)
        state, total = None, 0
        for frame in x.unbind(1):
            state = self.cell(frame, state)
            total = total + self.out(((state[0] if isinstance(state, tuple) else state) > 0.02).float())
        return total


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.arange(32.0).view(2, 4, 4) % 3 / 2)

    def forward(self, s):
        mixed = (s @ s.mT @ s) @ self.weights
        return (mixed[..., None] * self.weights[0]).sum(-2)


MODELS = {
    **{
        kind.__name__: (lambda kind=kind: Gated(kind), frames)
        for kind in (nn.LSTMCell, nn.GRUCell, nn.LSTM, nn.GRU)
    },
    "shifts": (shift_classifier, lambda: images(2, 6, 6)),
    "attention": (
        lambda: exact(Classifier(Lif(), Attending(), Lif(), EachStep(nn.ConvTranspose2d(2, 2, 2)))),
        lambda: images(2, 4, 4),
    ),
    "counts": (chain, lambda: frames() + events(STEPS, 8, samples=5, seed=1)),
}


@pytest.mark.parametrize("name", MODELS)
def test_counts_are_those_of_the_cpu(name):
    build, data = MODELS[name]
    expected = in_own_loop(build(), data(), input_kind="spikes" if name == "counts" else None)
    assert expected.total["spikes"]
    found = in_own_loop(build().to(DEVICE), data().to(DEVICE), input_kind=expected.input_kind)
    assert figures(found) == figures(expected)
    here, there = (snn_deploy.profile(build(), data(), device=device) for device in (CPU, DEVICE))
    assert figures(here) == figures(there)


def launch(x):
    """One kernel, as on a GPU."""
    with torch.utils._python_dispatch._disable_current_modes():
        return on_card(Neurons().forward(on_host(x)))


LIBRARY = torch.library.Library("test_card", "DEF")
for schema in "both(Tensor x) -> Tensor", "only(Tensor x) -> Tensor":
    LIBRARY.impl(LIBRARY.define(schema), launch, "PrivateUse1")
LIBRARY.impl("both", lambda x: Neurons().forward(x), "CPU")


def test_a_fused_neuron():
    expected, x = brute_force(chain(), frames()), frames().to(DEVICE)
    opened = in_own_loop(chain(lambda: Apply(lambda x: torch.ops.test_card.both(x))).to(DEVICE), x)
    assert figures(opened) == figures(in_own_loop(chain(), frames()))
    hidden = chain(lambda: Apply(lambda x: torch.ops.test_card.only(x))).to(DEVICE)
    assert counted(in_own_loop(hidden, x, steps=STEPS)) == expected


def test_spikingjellys_neurons():
    neuron = pytest.importorskip("spikingjelly.activation_based.neuron")

    def fused(x, v, *settings):
        with torch.utils._python_dispatch._disable_current_modes():
            return tuple(map(on_card, torch.ops.sj_lif.forward(on_host(x), on_host(v), *settings)))

    library = torch.library.Library("sj_lif", "IMPL")
    library.impl("forward", fused, "PrivateUse1")

    def build():
        return chain(lambda: neuron.LIFNode(v_threshold=0.5, step_mode="m"))

    x = frames().transpose(0, 1)
    assert figures(in_own_loop(build().to(DEVICE), x.to(DEVICE))) == figures(in_own_loop(build(), x))


COMMANDS = {
    "profile": (["profile"], "total"),
    "live": (["profile", "--live"], "total"),
    "simulate": (["simulate"], "accuracy"),
    "attack": (["attack", "--attacks=fgsm,pgd,apgd-ce,square", "--iterations=2", "--queries=4"], "clean"),
    "integers": (["attack", "--attacks=fgsm", "--precision=fixed", "--target=c"], "clean"),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_commands(cli, name):
    (command, *flags), key = COMMANDS[name]
    arguments = command, DEMO / "demo.safetensors", "--data", DEMO / "images.npz", "--limit=3", "--json"
    runs = [cli(*arguments, *flags, "--device", device) for device in (CPU, DEVICE)]
    assert [run.returncode for run in runs] == [0, 0], runs[1].stderr
    here, there = (json.loads(run.stdout)[key] for run in runs)
    assert there == pytest.approx(here, rel=1e-3)


@pytest.mark.parametrize("method", ["tet", "rte"])
def test_training(method, tmp_path):
    data = images(1, 16, 16, samples=8), torch.arange(8) % 2
    options = {"width": 0.25, "epochs": 2, "batch_size": 4, "method": method, "attack_steps": 1}
    result = snn_deploy.train(
        "demo", data, tmp_path / "net.safetensors", options, test_data=data, device=DEVICE
    )
    assert np.isfinite(result.losses).all()
    assert snn_deploy.simulate(snn_deploy.load(result.checkpoint, data), data).accuracy == result.accuracy


def test_tuning(tmp_path):
    model, x = chain(lambda: Scattered(DEVICE)).to(DEVICE), events(STEPS, 8, samples=96)
    options = {
        "energy": "0.8x",
        "bits": 4,
        "epochs": 4,
        "batch_size": 24,
        "max_loss": np.inf,
        "temporal": True,
    }
    result = snn_deploy.tune(model, x, tmp_path / "small.safetensors", device=DEVICE, **options)
    assert result.model(x.to(DEVICE)).device == DEVICE
    before, after = (snn_deploy.profile(each, x, temporal=True) for each in (model, result.model))
    assert after.per_sample.energy_j < 0.85 * before.per_sample.energy_j
