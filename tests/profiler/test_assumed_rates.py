"""Energy before training, against the formula by hand and against a measured run."""

import json

import pytest
import torch
from torch import nn

from snn_deploy import DeployError, capture, profile
from tests.support.models import Apply, Classifier, EachStep, Lif, conv_block, images, shift_classifier

STEM, MIDDLE, HEAD = 9 * 2 * 4 * 36, 9 * 4 * 6 * 36, 6 * 9 * 5
FIRST, SECOND = "layers.0.1", "layers.1.1"


def silent_network():
    head = EachStep(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(54, 5))
    return Classifier(conv_block(2, 4, threshold=99), conv_block(4, 6, threshold=99), head)


def assumed(rates, **options):
    return profile(silent_network(), input_shape=(2, 6, 6), firing_rate=rates, **options)


@pytest.mark.parametrize("live", [False, True])
def test_one_rate_needs_no_data_and_no_spike(live):
    result = assumed(0.15, live=live)
    ac = 4 * 0.15 * (MIDDLE + HEAD)
    assert result.per_sample.energy_j == pytest.approx(4.6e-12 * STEM + 0.9e-12 * ac)
    assert (result.rates_assumed, list(result.conventions), result.warnings) == (True, ["sop"], [])
    assert (result.firing_rate, result.spikes_per_synapse) == pytest.approx((0.15, 0.6))
    assert result.accuracy is None and any("assumed" in line for line in result.assumptions)
    assert assumed("15%", live=live, static_layers="each-step").per_sample.mac == 4 * STEM


@pytest.mark.parametrize(
    "rates",
    [
        {FIRST: 0.25, SECOND: 0.5},
        {"*": 0.5, "layers.0.*": 0.25},
        {"layers.1.0.0": 0.25, "layers.2.2": 0.5},
        {"*": 0.5, "layers.1.0.0": "25%"},
    ],
)
def test_a_rate_for_each_layer_of_neurons_or_of_weights(rates):
    assert assumed(rates).per_sample.ac == 4 * (0.25 * MIDDLE + 0.5 * HEAD)


@pytest.mark.parametrize(
    "text",
    [
        f'{{"{FIRST}": 0.25, "{SECOND}": 0.5}}',
        f"{FIRST},0.25\n{SECOND},0.5",
        f'\ufeffLayer,Firing rate\r\n"{FIRST}", 25%\r\n\r\n{SECOND},0.5,\r\n,\r\n',
        f"layer;rate\n{FIRST};0,25\n{SECOND};0,5\n",
        f"sep=;\nRun 3;\n# logged in 2024\n;\nlayer;rate\n{FIRST};0,25\n{SECOND};0,5\n",
        f"{FIRST}\t0.25\n{SECOND}\t5e-1\n",
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    (path := tmp_path / "rates.txt").write_bytes(text.encode())
    assert assumed(path).per_sample.ac == 4 * (0.25 * MIDDLE + 0.5 * HEAD)


@pytest.mark.parametrize("tech", ["45nm-fp32", "lemaire"])
def test_measured_rates_give_the_measured_energy(tech, tmp_path):
    model, x = shift_classifier(), images(2, 6, 6, samples=1)
    measured = profile(model, x, convention="sop", tech=tech)
    (path := tmp_path / "run.json").write_text(json.dumps(measured.to_dict()))
    neurons = {layer.name: layer.firing_rate for layer in measured.layers if layer.neurons}
    for network, rates in ((model, path), (capture(model, x), neurons)):
        again = profile(network, input_shape=(2, 6, 6), firing_rate=rates, tech=tech)
        assert again.per_sample.energy_j == pytest.approx(measured.per_sample.energy_j, rel=1e-3)
    assert 0 < measured.firing_rate < 1 and again.buffer_bits == measured.buffer_bits > 0


def test_events_have_a_rate_too():
    model = nn.Sequential(Apply(lambda x: x.transpose(0, 1)), nn.Linear(8, 5), Lif(), nn.Linear(5, 3))
    result = profile(model, input_shape=(6, 8), temporal=True, firing_rate={"input": 1.5, "*": 0.5})
    assert (result.per_sample.ac, result.per_sample.mac) == (6 * (1.5 * 40 + 0.5 * 15), 0)


@pytest.mark.parametrize(
    ("rates", "message"),
    [
        (15, "at most 1, not 15; for a percentage write 15%"),
        (-0.1, "from 0 up"),
        (float("nan"), "from 0 up"),
        (True, "from 0 up"),
        ([0.1, 0.2], "from 0 up"),
        ({"layers.1.0.0": 5, "*": 0.1}, "at most 1"),
        ({FIRST: 0.1}, f"no firing rate is given for {SECOND}"),
        ({"lif": 0.1, "*": 0.1}, f"given for lif, but .* are {FIRST}, {SECOND}"),
        ("missing.csv", "cannot read the firing rates"),
    ],
)
def test_rates_that_cannot_be_meant(rates, message):
    with pytest.raises(DeployError, match=message):
        assumed(rates)


@pytest.mark.parametrize(
    "content", [b"", b"[0.1]", b"{", b"a,0.1\na,0.2", b"0.1\n0.2", "a,1".encode("utf-16")]
)
def test_files_that_cannot_be_read(content, tmp_path):
    (path := tmp_path / "rates").write_bytes(content)
    with pytest.raises(DeployError, match="cannot read the firing rates"):
        assumed(path)


def test_work_without_a_rule_is_still_warned_of():
    model = Classifier(nn.Linear(8, 6), Apply(lambda x: torch.fft.fft(x).real), Lif(), nn.Linear(6, 3))
    [warning] = profile(model, input_shape=(8,), firing_rate=0.1).warnings
    assert "layers.1" in warning and "no counting rule" in warning


def test_requests_that_contradict_themselves():
    for options in ({"convention": "events"}, {"precision": "fixed"}, {"data": torch.rand(2, 2, 6, 6)}):
        with pytest.raises(DeployError):
            assumed(0.1, **options)
    with pytest.raises(DeployError, match="give samples"):
        profile(silent_network(), input_shape=(2, 6, 6))


def test_on_the_command_line_without_weights(cli, tmp_path):
    model = "snn_deploy.nn.zoo:build", "--arg", "name=demo", "--arg", "width=0.25", "--input-shape", "1,28,28"
    files = "--html", tmp_path / "r.html", "--csv", tmp_path / "r.csv", "--figures", tmp_path / "figures"
    run = cli("profile", *model, "--firing-rate", "0.15", "--tech", "lemaire", "--details", *files)
    assert run.returncode == 0 and "at assumed firing rates" in run.stdout, run.stderr
    assert "checkpoint" not in run.stderr
    assert "assumed" in (tmp_path / "r.html").read_text(encoding="utf-8")
    run = cli(
        "sweep", *model, "--firing-rate", tmp_path / "r.csv", "--over", "seed=0,1", "-o", tmp_path / "runs"
    )
    assert run.returncode == 0 and "assumed" in run.stdout, run.stderr
    assert json.loads((tmp_path / "runs/seed=1.json").read_text())["firing_rate"] == pytest.approx(0.15)
