"""Lightning, quantisation-aware training and Rockpool, against a brute-force count."""

import pytest
import torch
from torch import nn
from torch.ao import quantization

import snn_deploy
from snn_deploy.frontends.weights import load_weights
from tests.environment.networks import (
    assert_taken_everywhere,
    brute_force,
    chain,
    counted,
    frames,
    in_own_loop,
)
from tests.support.models import Apply, refusal

pytestmark = pytest.mark.filterwarnings("ignore")


def rounded_weights(layer):
    return layer.weight_fake_quant(layer.weight)


def aware(config, model, frozen=True):
    for layer in model:
        layer.qconfig = config if isinstance(layer, nn.Linear | quantization.QuantStub) else None
    model[0].weight.data[:, :2] *= 1e-3  # these round to zero
    model = quantization.prepare_qat(model.train())
    model(frames())
    return (model.apply(quantization.disable_observer) if frozen else model).eval()


CONFIGS = {
    "fused": lambda: quantization.get_default_qat_qconfig("x86"),
    "fused, one scale": lambda: quantization.get_default_qat_qconfig("qnnpack"),
    "plain": lambda: quantization.get_default_qat_qconfig("x86", version=0),
}


@pytest.mark.parametrize("config", CONFIGS)
def test_torchs_quantisers(config):
    model = aware(CONFIGS[config](), chain())
    assert brute_force(model, frames(), rounded_weights) != brute_force(model, frames())
    assert_taken_everywhere(model, frames(), brute_force(model, frames(), rounded_weights))


@pytest.mark.parametrize("config", ["fused", "plain"])
def test_observers_that_still_run(config):
    model, x = aware(CONFIGS[config](), chain(), frozen=False), frames()
    reasons = refusal(model, x, temporal=True)
    assert any("activation_post_process" in path for path in reasons), reasons
    assert config == "plain" or all("observer_enabled" in each for each in reasons.values())
    live = snn_deploy.profile(model, x, temporal=True)
    frozen = snn_deploy.profile(model, x, temporal=True, settings={"*.observer_enabled": 0})
    assert (live.counted_on, frozen.counted_on) == ("model", "graph")
    assert counted(frozen) == brute_force(model.apply(quantization.disable_observer), x, rounded_weights)
    assert counted(live)[0] == pytest.approx(counted(frozen)[0], rel=0.05)


def test_quantised_spikes_are_spikes():
    layers = chain()
    model = aware(CONFIGS["fused"](), nn.Sequential(*layers[:2], quantization.QuantStub(), *layers[2:]))
    additions, spikes = brute_force(model, frames(), rounded_weights)
    for result in in_own_loop(model, frames()), snn_deploy.profile(model, frames(), temporal=True):
        assert counted(result) == (additions, spikes[::2])


MOVES = {
    "max pool": lambda s: nn.functional.max_pool1d(s, 3, 1, 1),
    "stack": lambda s: torch.stack(s.unbind(1), 1),
    "pad": lambda s: nn.functional.pad(s[..., 1:], (0, 1)),
}


@pytest.mark.parametrize("move", MOVES)
def test_spikes_stay_spikes_between_quantisers(move):
    def quantised(x):
        return torch.fake_quantize_per_tensor_affine(x, 0.013, 0, 0, 255)

    layers = chain()
    model = nn.Sequential(*layers[:2], Apply(lambda s: quantised(MOVES[move](quantised(s)))), *layers[2:])
    additions, spikes = brute_force(model, frames())
    for result in in_own_loop(model, frames()), snn_deploy.profile(model, frames()):
        assert counted(result) == (additions, spikes[::2])


@pytest.mark.slow
@pytest.mark.parametrize("quantised", [(), ("output_quant",), ("input_quant",)])
def test_brevitas(quantised, tmp_path):
    layers = pytest.importorskip("brevitas.nn")
    from brevitas.quant import Int8ActPerTensorFloat

    def build():
        options = dict.fromkeys(quantised, Int8ActPerTensorFloat)
        return chain(linear=lambda *sizes: layers.QuantLinear(*sizes, weight_bit_width=3, **options))

    model, x = build(), frames()
    model.train()(x)
    expected = brute_force(model.eval(), x, lambda layer: layer.quant_weight().value)
    assert expected != brute_force(model, x)
    assert counted(in_own_loop(model, x)) == expected
    assert counted(snn_deploy.profile(model, x, temporal=True)) == expected
    torch.save(model.state_dict(), tmp_path / "best.pth")
    load_weights(loaded := build(), tmp_path / "best.pth")
    output = snn_deploy.simulate(snn_deploy.capture(loaded, x, temporal=True), x).output
    assert output == pytest.approx(model(x).detach().numpy(), abs=1e-5)


@pytest.mark.slow
def test_brevitas_quantised_activations_are_no_spikes():
    layers = pytest.importorskip("brevitas.nn")
    first = chain()
    model = nn.Sequential(*first[:3], layers.QuantReLU(bit_width=4), first[4])
    model.train()(x := frames())
    additions, spikes = brute_force(first[:3], x)
    with torch.no_grad():
        products = (model.eval()[:4](x) != 0).float() @ (first[4].weight != 0).float().T
    for result in in_own_loop(model, x), snn_deploy.profile(model, x, temporal=True):
        assert (result.per_sample.ac, result.per_sample.mac) == (additions, float(products.sum()) / len(x))
        assert result.total["spikes"] == sum(spikes)


@pytest.mark.slow
@pytest.mark.parametrize("most_spikes", [1, 31])
def test_rockpool(most_spikes, tmp_path):
    modules = pytest.importorskip("rockpool.nn.modules")
    from rockpool.nn.combinators import Sequential

    torch.manual_seed(0)
    linear = [modules.LinearTorch(shape, weight=torch.rand(shape) - 0.3) for shape in ((8, 10), (10, 4))]
    neurons = [modules.LIFTorch(size, threshold=2.0, max_spikes_per_dt=most_spikes) for size in (10, 4)]
    model, x = Sequential(linear[0], neurons[0], linear[1], neurons[1]), frames()
    with torch.no_grad():
        output, _, record = model(x, record=True)
    hidden = record["1_LIFTorch_output"]
    assert hidden.any() and output.any()
    expected = float(x.sum() * 10 + hidden.sum() * 4) / len(x), [hidden.sum(), output.sum()]
    model.reset_state()
    assert counted(in_own_loop(model, x)) == expected
    assert in_own_loop(model.reset_state(), x[:, :3]).timesteps == 3
    model.reset_state()
    assert counted(snn_deploy.profile(model, x, temporal=True)) == expected
    assert (
        snn_deploy.simulate(snn_deploy.capture(model, x, temporal=True), x).output == output.numpy()
    ).all()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning(precision, tmp_path):
    lightning = pytest.importorskip("pytorch_lightning")
    neuron = pytest.importorskip("spikingjelly.activation_based.neuron")

    class Stock(nn.Module):
        def __init__(self):
            super().__init__()
            self.lif = neuron.IFNode(step_mode="m")

        def forward(self, x):
            self.lif.reset()
            return self.lif(x.transpose(0, 1)).transpose(0, 1)

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.loss = chain(Stock), nn.MSELoss()

        def forward(self, x):
            return self.network(x)

        def test_step(self, batch):
            output = self(batch) if len(batch) == 3 else self.network(batch)
            self.log("loss", self.loss(output, torch.zeros_like(output)))

        def on_test_end(self):
            self.inside = snn_deploy.profile(self, x, temporal=True)

    task, x = Task(), frames()
    quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path}
    trainer = lightning.Trainer(accelerator="cpu", precision=precision, **quiet)
    with snn_deploy.Profiler(task) as profiler:
        trainer.test(task, torch.utils.data.DataLoader(x, batch_size=3), verbose=False)
    assert counted(profiler.result(len(x))) == counted(task.inside) == brute_force(task.network, x)


@pytest.mark.slow
def test_norses_refractory_neurons():
    norse = pytest.importorskip("norse.torch")

    class Refractory(nn.Module):
        def __init__(self):
            super().__init__()
            plain = norse.LIFParameters(v_th=torch.tensor(0.11))
            self.cell = norse.LIFRefracCell(norse.LIFRefracParameters(plain, torch.tensor(2.0)))

        def forward(self, x):
            state, spikes = None, []
            for current in x.unbind(1):
                fired, state = self.cell(current, state)
                spikes.append(fired)
            return torch.stack(spikes, 1)

    model, x = chain(Refractory), frames()
    for result in in_own_loop(model, x), snn_deploy.profile(model, x):
        assert counted(result) == brute_force(model, x)
