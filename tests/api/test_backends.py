"""From a hand-written PyTorch model to the same spikes on every back end."""

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from tests.support.models import (
    Classifier,
    EachStep,
    Lif,
    conv_block,
    exact,
    images,
    shift_classifier,
    sliced_shift,
)

BACKENDS = ("reference", "stream", "nir", "onnx", "lava")


def run_pytorch(model, x):
    """The output, and each neuron module's spikes, sample-first."""
    spikes, ties = {}, []

    def keep(path, lif, current, output):
        spikes[path] = output.transpose(0, 1).bool().numpy()
        ties.append(bool((current[0] == lif.threshold).any()))

    lifs = [(path, module) for path, module in model.named_modules() if isinstance(module, Lif)]
    hooks = [
        lif.register_forward_hook(lambda m, x, y, path=path: keep(path, m, x[0], y)) for path, lif in lifs
    ]
    with torch.no_grad():
        output = model(x).numpy()
    for hook in hooks:
        hook.remove()
    assert any(ties), "some potential must land on the threshold"
    assert all(0.02 < train.mean() < 0.98 for train in spikes.values())
    return output, spikes


@pytest.mark.parametrize(
    ("steps", "shifts", "inclusive"), [(1, 1, False), (2, 2, True), (4, 4, False), (16, 2, True)]
)
def test_all_back_ends_give_pytorchs_spikes_and_outputs(steps, shifts, inclusive):
    model, x = shift_classifier(steps, shifts, inclusive), images(2, 6, 6, samples=4)
    output, spikes = run_pytorch(model, x)
    graph = snn_deploy.capture(model, x, steps)
    assert snn_deploy.check(graph, "nir").latency_steps == (shifts if steps > 1 else 0)
    for backend in BACKENDS:
        result = snn_deploy.simulate(graph, x, backend, spikes=len(x))
        np.testing.assert_array_equal(result.output, output, backend)
        assert result.spikes.keys() == spikes.keys()
        assert all(np.array_equal(result.spikes[path], train) for path, train in spikes.items()), backend


def test_results_do_not_depend_on_the_batch_size():
    model, x = shift_classifier(), images(2, 6, 6, samples=7)
    output, spikes = run_pytorch(model, x)
    labels = output.argmax(1)
    labels[0] = (labels[0] + 1) % 5
    loader = torch.utils.data.DataLoader(list(zip(x, labels, strict=True)), batch_size=2)
    result = snn_deploy.simulate(snn_deploy.capture(model, loader), loader, "onnx", batch_size=3, spikes=4)
    np.testing.assert_array_equal(result.output, output)
    assert result.accuracy == pytest.approx(6 / 7)
    assert all(np.array_equal(result.spikes[path], train[:4]) for path, train in spikes.items())


class Gated(nn.Module):
    """The AND and IAND shortcuts of SEW-ResNet, round a shift."""

    def __init__(self, connect):
        super().__init__()
        self.connect, self.body = connect, conv_block(4, 4)

    def forward(self, x):
        return self.connect(x, self.body(sliced_shift(x)))


@pytest.mark.slow
def test_logical_shortcuts_stay_spikes_on_every_back_end(tmp_path):
    gates = [Gated(lambda x, s: x * (1 - s)), Gated(lambda x, s: (1 - x) * s), Gated(torch.mul)]
    head = EachStep(nn.Flatten(), nn.Linear(4 * 6 * 6, 5))
    model, x = exact(Classifier(conv_block(2, 4), *gates, head)), images(2, 6, 6, samples=4)
    output, _ = run_pytorch(model, x)
    graph = snn_deploy.capture(model, x)
    for backend in BACKENDS:
        np.testing.assert_array_equal(snn_deploy.simulate(graph, x, backend).output, output, backend)
    counted = snn_deploy.profile(graph, x)
    assert [layer.path for layer in counted.layers if layer.total["mac"]] == ["layers.0.0.0"]
    written = snn_deploy.load(snn_deploy.export(graph, x, "nir", tmp_path / "gates.nir").path)
    assert snn_deploy.profile(written, x).per_sample.ac == counted.per_sample.ac
