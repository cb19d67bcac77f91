"""`snn_deploy.attack` and its command."""

import json
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy import ir
from snn_deploy.data import open_samples
from snn_deploy.engine.kernels.engine import KernelEngine
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.messages.errors import DeployError
from snn_deploy.report.attack import write_attack_page
from snn_deploy.robustness import attacks
from snn_deploy.robustness.attacker import AttackOutcome, AttackSettings, AttackVariant
from snn_deploy.robustness.findings import summarise
from snn_deploy.settling.scores import scoring_of
from snn_deploy.training import perturb
from tests.support.graphs import Builder, batch_for, shift_network

QUICK = {"iterations": 3, "queries": 10}
DEMO = files("snn_deploy") / "demo_files"


def own_labels(graph, samples=24):
    x = batch_for(graph, samples)
    return x, scoring_of(graph, None).scores(SequenceEngine(graph).trace(x).output).argmax(1)


def outcome(**survived):
    runs = {AttackVariant(*key.partition("_")[::2]): torch.tensor(ok).bool() for key, ok in survived.items()}
    steps = torch.ones(3, 5).bool()
    return AttackOutcome(torch.tensor([1, 1, 1, 1, 0]).bool(), runs, steps, steps, None)


def test_the_worst_case_is_taken_for_each_sample():
    known = {
        "settings": AttackSettings.model_construct(valid_range=(0, 1)),
        "target": None,
        "energy_j": {},
        "notes": (),
    }
    gradients = {"pgd_surrogate": [0, 1, 1, 1, 0], "pgd_rate": [1, 0, 1, 1, 0]}
    result = summarise([outcome(**gradients, square=[1, 1, 0, 1, 0])] * 2, **known)
    assert result.by_gradient == {"pgd": {"surrogate": 0.6, "rate": 0.6}}
    assert result.attacks == {"pgd": 0.4, "square": 0.6}
    assert (result.samples, result.clean, result.worst_case, result.clean_plus_robust) == (10, 0.8, 0.2, 1.0)
    assert not result.gradient_masking
    assert summarise([outcome(**gradients, square=[0, 0, 0, 1, 0])], **known).gradient_masking


def test_masked_gradients_are_reported(caplog):
    """The rate gradient is zero for a neuron that is driven this hard, or not at all."""
    net = Builder((1, 3, 3), steps=1)
    steep = net.node(ir.Affine, [net.input], scale=np.float32([[[[1e6]]]]), offset=np.float32([[[[-5e5]]]]))
    weight = np.float32([[1] * 9, [0] * 9])
    counts = net.node(
        ir.Linear, [net.flatten(net.neuron(steep))], (2,), weight=weight, bias=np.float32([0, 5.5])
    )
    data = np.full((8, 1, 3, 3), 0.55, np.float32), np.zeros(8, int)
    result = snn_deploy.attack(
        net.graph(counts), data, eps=0.1, attacks=["fgsm", "square"], gradients=["rate"]
    )
    assert result.attacks == {"fgsm": 1, "square": 0}
    assert result.gradient_masking
    assert "gradient masking" in caplog.text
    assert [text.split(",")[0] for text in result.warnings[-2:]] == [
        "The rate gradient is zero for every input of the first batch",
        "Square beat every gradient attack",
    ]
    with pytest.raises(DeployError, match="add square"):
        snn_deploy.attack(net.graph(counts), data, eps=0.1, attacks=["fgsm"], gradients=["rate"])


@pytest.mark.parametrize("precision", ["float", "fixed"])
def test_with_no_room_to_move_nothing_changes(precision):
    graph = shift_network()
    x, y = own_labels(graph)
    y[:6] = (y[:6] + 1) % 5
    result = snn_deploy.attack(graph, (x, y), eps=0, precision=precision, batch_size=16, **QUICK)
    assert set(result.attacks) == {"fgsm", "pgd", "apgd-ce", "apgd-dlr", "square"}
    assert (
        result.worst_case == result.clean == snn_deploy.simulate(graph, (x, y), precision=precision).accuracy
    )
    assert result.per_step["clean"] == result.per_step["attacked"]
    assert result.energy_j["clean"] == result.energy_j["attacked"]
    assert np.abs(result.transferability).max() < 1e-9


def test_clean_figures_equal_the_engines_and_the_profilers():
    graph = shift_network()
    x, y = own_labels(graph)
    result = snn_deploy.attack(graph, (x, y), eps=0.1, batch_size=10, **QUICK)
    steps = SequenceEngine(graph).run(torch.tensor(x)).numpy()
    assert result.per_step["clean"] == pytest.approx((steps.argmax(2) == y).mean(1))
    assert result.energy_j["clean"] == pytest.approx(snn_deploy.profile(graph, x).per_sample.energy_j)
    assert result.energy_j["attacked"] != result.energy_j["clean"]
    assert result.worst_case <= min(result.attacks.values()) < result.clean == 1
    with torch.inference_mode():
        assert result == snn_deploy.attack(graph, (x, y), eps=0.1, batch_size=10, **QUICK)


def test_fixed_precision_is_judged_and_priced_on_the_integer_network():
    """Class 0 is told by a potential that passes the threshold by less than the integers can hold."""
    net = Builder((2,), steps=1)
    hidden = net.node(ir.Linear, [net.input], (1,), weight=np.float32([[0, 1.000001]]))
    weight, bias = np.float32([[1], [-1]]), np.float32([0, 0.5])
    graph = net.graph(net.node(ir.Linear, [net.neuron(hidden)], (2,), weight=weight, bias=bias))
    data = np.float32([[0, 1]] * 4), np.zeros(4, int)
    exact, fixed = (snn_deploy.attack(graph, data, eps=0, precision=p, **QUICK) for p in ("float", "fixed"))
    assert (exact.clean, exact.worst_case, fixed.clean, fixed.worst_case) == (1, 1, 0, 0)
    assert exact.energy_j["clean"] == pytest.approx((4.6 + 2 * 0.9) * 1e-12, abs=1e-15)
    assert fixed.energy_j["clean"] == pytest.approx(4.6e-12, abs=1e-15)


@pytest.mark.parametrize(("weights", "accuracy"), [([1000, 2], 0.5), ([200, 2], 1)])
def test_the_integers_of_c_are_judged(weights, accuracy):
    """Class 0 is told by the second weight, which is 0 in int8 beside 1000, and 1.57 beside 200."""
    net = Builder((2,), steps=2)
    hidden = net.node(ir.Linear, [net.input], (1,), weight=np.float32([weights]))
    weight, bias = np.float32([[1], [-1]]), np.float32([0, 0.5])
    graph = net.graph(net.node(ir.Linear, [net.neuron(hidden)], (2,), weight=weight, bias=bias))
    data = np.float32([[0, 1], [1, 0]] * 2), np.zeros(4, int)
    assert snn_deploy.attack(graph, data, eps=0, **QUICK).clean == 1
    held, moved = (
        snn_deploy.attack(graph, data, eps=eps, precision="fixed", target="c", **QUICK) for eps in (0, 1)
    )
    assert (held.target, held.clean, held.worst_case) == ("c", accuracy, accuracy)
    assert moved.worst_case < moved.clean == accuracy


def test_eps_is_in_raw_units_where_the_data_is_normalised(monkeypatch):
    graph, seen = shift_network(), []
    x, y = own_labels(graph, 4)
    run = KernelEngine.run
    monkeypatch.setattr(KernelEngine, "run", lambda self, x, *a, **k: run(self, seen.append(x) or x, *a, **k))
    snn_deploy.attack(graph, (x, y), eps=1 / 16, attacks=["pgd"], mean=[0.5, 0.25], std=[0.5, 2], **QUICK)
    raw = torch.stack(seen).detach().numpy() * np.reshape([0.5, 2], (2, 1, 1)) + np.reshape(
        [0.5, 0.25], (2, 1, 1)
    )
    assert np.abs(raw - x).max((0, 1, 3, 4)) == pytest.approx([1 / 16] * 2, abs=1e-6)
    assert -1e-6 <= raw.min() <= raw.max() <= 1 + 1e-6


@pytest.mark.parametrize("precision", ["float", "fixed"])
def test_event_frames_and_a_readout_at_every_step(precision):
    graph = replace(shift_network(events=True), readout=ir.Readout.STEPS)
    result = snn_deploy.attack(graph, own_labels(graph, 12), eps=0.2, precision=precision, **QUICK)
    assert result.worst_case < result.clean
    assert "analog" in result.notes[-1]


def test_images_are_normalised_by_channel_for_a_model_that_takes_them_flat():
    torch.manual_seed(0)
    model = WithoutGradient(nn.Linear(50, 64), HardThreshold(), nn.Linear(64, 4, bias=False)).eval()
    x, mean = torch.rand(16, 2, 5, 5), torch.tensor([0.75, -1])
    y = model(((x - mean[:, None, None]) / 0.5).flatten(1)).argmax(1)
    assert not torch.equal(y, model(x.flatten(1)).argmax(1))
    result = snn_deploy.attack(model, (x, y), eps=0, attacks=["fgsm"], mean=mean.tolist(), std=[0.5])
    assert result.clean == result.worst_case == 1


def test_the_steps_that_a_model_appends_are_not_attacked():
    """Only the last step reaches the output, and the model itself appends that one."""
    net = Builder((2,), steps=2, events=True)
    output = net.node(ir.Linear, [net.input], (2,), weight=np.eye(2, dtype="f"), bias=np.float32([0.1, 0]))
    graph = replace(net.graph(output), readout=ir.Readout.LAST)
    x, y = np.zeros((4, 2, 2), np.float32), np.zeros(4, int)
    assert snn_deploy.attack(graph, (x, y), eps=1, **QUICK).worst_case == 0
    assert snn_deploy.attack(graph.with_input(empty_steps=1), (x[:, :1], y), eps=1, **QUICK).worst_case == 1


class HardThreshold(nn.Module):
    def forward(self, currents):
        potential, spikes = 0, []
        for current in currents:
            potential = 0.5 * potential + current
            spikes.append((potential > 0.5).float())
            potential = potential * (1 - spikes[-1])
        return torch.stack(spikes)


class WithoutGradient(nn.Sequential):
    def forward(self, x):
        return super().forward(x.expand(4, -1, -1)).mean(0)


def test_a_model_whose_spikes_have_no_gradient():
    torch.manual_seed(0)
    model = WithoutGradient(nn.Linear(32, 64), HardThreshold(), nn.Linear(64, 4, bias=False)).eval()
    x = torch.rand(32, 32, requires_grad=True)
    assert torch.autograd.grad(model(x).sum(), x, allow_unused=True) == (None,)
    graph = snn_deploy.capture(model, x.detach(), steps=4)
    result = snn_deploy.attack(graph, (x, model(x).argmax(1)), eps=0.15, attacks=["pgd"], iterations=10)
    assert result.clean == 1
    assert max(result.by_gradient["pgd"].values()) < 0.3


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda x, y: x, {}, "labels"),
        (lambda x, y: (x, y + 5), {}, "5 classes"),
        (lambda x, y: (x - 0.5, y), {}, "valid_range"),
        (lambda x, y: (x, y), {"attacks": ["cw"]}, "attacks must be 'fgsm', .* 'square', not 'cw'$"),
        (lambda x, y: (x, y), {"valid_range": 1}, "valid_range must be"),
        (lambda x, y: open_samples((x, y), std=2), {"mean": [0]}, "normalised already"),
        (lambda x, y: (x, y), {"eps": -1}, "eps"),
        (lambda x, y: (x, y), {"std": [0]}, "`std`"),
        (lambda x, y: (x, y), {"precision": "int8"}, "fixed"),
        (lambda x, y: (x, y), {"target": "loihi2"}, "add precision='fixed'"),
        (lambda x, y: (x, y), {"target": "onnx", "precision": "fixed"}, "onnx has no integers"),
        (lambda x, y: (x, y), {"transfer_metric": "l1"}, "l2"),
        (lambda x, y: (x, np.full((2, 5), 0.3)), {}, "regression"),
    ],
)
def test_bad_input(change, options, cause):
    graph = shift_network()
    with pytest.raises(DeployError, match=cause):
        snn_deploy.attack(graph, change(*own_labels(graph, 2)), **options)


def test_two_strengths_of_pgd_in_one_run(monkeypatch):
    graph, steps = shift_network(), []
    monkeypatch.setattr(attacks, "pgd", lambda *given: steps.append(given[3]) or perturb.pgd(*given))
    options = {"gradients": ["rate"], "iterations": 3, "transfer": False, "eps": 0.1}
    result = snn_deploy.attack(graph, own_labels(graph), attacks="pgd-1,PGD5,pgd,pgd-5", **options)
    assert steps == [1, 5, 3] and list(result.attacks) == ["pgd-1", "pgd-5", "pgd"]
    assert result.worst_case <= min(result.attacks.values()) < result.clean


def test_the_terminal_and_the_page_name_the_model_and_the_data(cli, tmp_path):
    model, data = str(DEMO / "demo.safetensors"), str(DEMO / "images.npz")
    line = ["attack", model, "--data", data, "--limit", "2", "--attacks", "fgsm", "--no-transfer"]
    terminal = cli(*line, "--html", tmp_path / "page.html").stdout
    assert all(
        model in text and data in text for text in (terminal, (tmp_path / "page.html").read_text("utf-8"))
    )


def test_the_page_keeps_notes_as_text(tmp_path):
    graph = replace(shift_network(), notes=("<script>x</script>",))
    write_attack_page(snn_deploy.attack(graph, own_labels(graph, 2), **QUICK), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert page.count("data:image/svg+xml") == 2


@pytest.mark.slow
def test_two_ranks_give_what_one_process_does(torchrun):
    options = ["--limit=20", "--batch-size=8", "--iterations=2", "--queries=5", "--eps=16/255", "--json"]
    run = torchrun("attack", DEMO / "demo.safetensors", "--data", DEMO / "images.npz", *options)
    assert run.returncode == 0, run.stderr
    stored = np.load(DEMO / "images.npz")
    graph, data = snn_deploy.load(DEMO / "demo.safetensors"), (stored["x"][:20], stored["y"][:20])
    alone = snn_deploy.attack(graph, data, batch_size=8, iterations=2, queries=5, eps=16 / 255)
    names = dict.fromkeys(("model", "checkpoint", "data"))  # only the command knows its files
    assert json.loads(run.stdout) | names == json.loads(json.dumps(alone.to_dict())) | names
    assert 0 < alone.worst_case < alone.clean
