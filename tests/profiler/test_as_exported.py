"""Counts of what a target holds, against that target's own simulation and export."""

import json
from importlib.resources import files

import numpy as np
import pytest
import torch
from torch import nn

from snn_deploy import DeployError, attack, capture, export, profile, simulate, sweep
from snn_deploy.nn import TemporalShift
from tests.support.models import Apply, Classifier, EachStep, Lif, conv_block, events, exact, images

DEMO = files("snn_deploy") / "demo_files"


def uneven_network():
    """A third of its later weights are too small for any integer, and the others are on no grid."""
    torch.manual_seed(0)
    model = Classifier(nn.Linear(8, 12), Lif(), nn.Linear(12, 9), Lif(threshold=0.5), nn.Linear(9, 3)).eval()
    for layer in model.layers[::2]:
        layer.weight.data = (torch.rand_like(layer.weight) * 0.5 + 0.5) * torch.randn_like(
            layer.weight
        ).sign()
    for layer in model.layers[2::2]:
        layer.weight.data[:, ::3] = 1e-6
    return model


@pytest.mark.parametrize(("target", "backend"), [("c", "c"), (None, "reference")])
def test_integers_have_their_own_spikes_and_zeros(target, backend):
    model, x = uneven_network(), images(8, samples=60) + 0.01
    data, graph = (x, torch.arange(60) % 3), capture(model, x)
    shipped = simulate(graph, data, backend, precision="fixed", spikes=60)
    first, second = (shipped.spikes[f"layers.{index}"] for index in (1, 3))
    result = profile(graph, data, precision="fixed", target=target)
    ac = 9 * np.delete(first, np.s_[::3], -1).sum() + 3 * np.delete(second, np.s_[::3], -1).sum()
    assert (result.total["ac"], result.total["spikes"]) == (ac, first.sum() + second.sum())
    assert (result.per_sample.mac, result.accuracy) == (96, shipped.accuracy)
    assert 0 < ac < 0.9 * profile(graph, data).total["ac"]
    assert (result.precision, result.target) == ("fixed", target or "loihi2")


def test_integers_are_scaled_on_the_calibration_data():
    model, x = uneven_network(), images(8, samples=60) + 0.01
    data, graph, wider = (x, torch.arange(60) % 3), capture(model, x), x * 3000
    shipped = simulate(graph, data, precision="fixed", calibration=wider, spikes=60)
    spikes, asked = sum(map(np.sum, shipped.spikes.values())), {"precision": "fixed", "calibration": wider}
    result = profile(graph, data, **asked)
    assert 0 < spikes == result.total["spikes"] != profile(graph, data, precision="fixed").total["spikes"]
    assert sweep(model, data, {"seed": [0]}, **asked).runs["seed=0"].total == result.total
    attacked = attack(graph, data, attacks=["fgsm"], valid_range=(-9, 9), transfer=False, **asked)
    assert attacked.energy_j["clean"] == pytest.approx(result.per_sample.energy_j, abs=1e-15)


@pytest.mark.slow
def test_the_commands_read_calibration_data_as_they_read_the_data(cli, tmp_path):
    np.save(tmp_path / "dim.npy", np.load(DEMO / "images.npz")["x"][:8] // 8)
    given = [DEMO / "demo.safetensors", "--data", DEMO / "images.npz", "--limit", "2", "--json"]
    given += ["--mean", "0.1", "--precision", "fixed", "--calibration", tmp_path / "dim.npy"]
    assert cli("simulate", *given, "--spikes", "2", "--save", tmp_path / "run.npz").returncode == 0
    spikes = sum(train.sum() for name, train in np.load(tmp_path / "run.npz").items() if "spikes/" in name)
    counted = json.loads(cli("profile", *given).stdout)
    assert sum(each["total"]["spikes"] for each in counted["layers"] if each["neurons"]) == spikes > 0
    attacked = json.loads(cli("attack", *given, "--attacks", "fgsm", "--no-transfer").stdout)
    assert attacked["energy_j"]["clean"] == pytest.approx(counted["per_sample"]["energy_j"])


def test_fewer_bits_round_more_weights_of_a_shifted_network_to_zero(cli):
    def counted(*flags):
        run = cli("profile", DEMO / "demo.safetensors", "--data", DEMO / "images.npz", "--limit", "4", *flags)
        assert run.returncode == 0, run.stderr
        return json.loads(run.stdout)

    usual, fewer = (
        counted("--json"),
        counted("--json", "--precision", "fixed", "--target", "c", "--bits", "3"),
    )
    assert fewer["connection_sparsity"] > 0.2 > usual["connection_sparsity"]
    for before, after in zip(usual["layers"], fewer["layers"], strict=True):
        assert after["non_spiking_mac"] <= 0.9 * before["non_spiking_mac"]


NETWORKS = {
    "shift": lambda: [TemporalShift(4, split=(1, 2)), conv_block(4, 4)],
    "max pool": lambda: [EachStep(nn.MaxPool2d(3, 1, 1)), conv_block(4, 4)],
    "steps that round to nothing": lambda: [
        EachStep(nn.Conv2d(4, 4, 3, padding=1)),
        Apply(lambda x: x * torch.tensor([1, 1e-5, 1, 1e-5]).view(4, 1, 1, 1, 1)),
        Lif(),
    ],
    "plain": lambda: [conv_block(4, 4)],
}


@pytest.mark.parametrize("precision", ["float", "fixed"])
@pytest.mark.parametrize("name", NETWORKS)
def test_loihis_tables_price_every_exported_neuron(name, precision, tmp_path):
    head = EachStep(nn.Flatten(), nn.Linear(64, 3))
    x = images(2, 4, 4)
    graph = capture(exact(Classifier(conv_block(2, 4), *NETWORKS[name](), head)), x)
    result, plain = profile(graph, x, tech="loihi1", precision=precision), profile(graph, x)
    exported = export(graph, x, "loihi2", tmp_path / "out", max_loss=float("inf")).details["neurons"]
    assert result.per_sample.neuron_updates == 4 * exported > plain.per_sample.neuron_updates
    assert result.firing_rate == pytest.approx(plain.firing_rate, rel=0.1) and plain.firing_rate > 0.05
    assert result.sample_energy_j.mean() == pytest.approx(result.per_sample.energy_j)
    own = [layer for layer in result.layers if layer.kind not in ("relay", "logic")]
    if precision == "float" or name != "steps that round to nothing":
        assert sum(layer.ac for layer in own) == pytest.approx(plain.per_sample.ac, rel=0.1)


def test_a_relay_hears_every_spike_and_passes_on_those_within_the_sample():
    later = Apply(lambda s: torch.cat([s[1:], torch.zeros_like(s[:1])]) + 0.5 * s)
    layers = [Apply(lambda x: x.transpose(0, 1)), nn.Linear(5, 6), Lif(), later, nn.Linear(6, 3), Lif()]
    model, x = exact(nn.Sequential(*layers)), events(4, 5)
    spikes = model[:3](x)
    [relay] = (each for each in profile(model, x, tech="loihi1").layers if each.kind == "relay")
    assert relay.total["ac"] == 2 * spikes.sum() > relay.total["spikes"] == spikes.sum() + spikes[1:].sum()


def test_relays_are_not_dropped_because_the_count_must_be_live():
    layers = [Apply(lambda x: x.transpose(0, 1)), nn.Linear(5, 6), Lif(), Apply(lambda s: s.amax(0))]
    model, x = exact(nn.Sequential(*layers, nn.Linear(6, 3))), events(4, 5)
    assert profile(model, x).live_because
    with pytest.raises(DeployError, match="or live=True"):
        profile(model, x, tech="loihi1")
    for way_out in ({"live": True}, {"precision": "fixed"}):
        assert profile(model, x, tech="loihi1", **way_out).firing_rate > 0.05


def test_a_network_without_an_export_says_so():
    model, x = exact(Classifier(nn.Linear(8, 6), Lif(), nn.Linear(6, 6), nn.Tanh(), Lif())), images(8)
    for live in (False, True):
        assert "no relay is priced" in " ".join(profile(model, x, tech="loihi1", live=live).assumptions)
    with pytest.raises(DeployError, match="cannot run on loihi2"):
        profile(model, x, precision="fixed")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "c"}, "add .*precision"),
        ({"precision": "fixed", "target": "onnx"}, "has no integers"),
        ({"precision": "fixed", "live": True}, "leave out"),
        ({"precision": "fixed", "convention": "neurobench"}, "no count under neurobench"),
        ({"calibration": images(8)}, "scales integers"),
        ({"convension": "sop"}, "no option 'convension'"),
    ],
)
def test_requests_that_cannot_be_met(options, message):
    with pytest.raises(DeployError, match=message):
        profile(uneven_network(), images(8), **options)
