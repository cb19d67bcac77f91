"""Neurons that are one custom operator, or no operator at all."""

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import snn_deploy
from tests.environment.networks import (
    STEPS,
    Neurons,
    assert_taken_everywhere,
    brute_force,
    chain,
    counted,
    frames,
    in_own_loop,
)
from tests.support.models import Apply, refusal


def in_numpy(x):
    v, spikes = 0, np.zeros(x.shape, np.float32)
    for step in range(x.shape[1]):
        v = 0.5 * v + x[:, step]
        spikes[:, step] = v > 1
        v = v * (1 - spikes[:, step])
    return spikes


def through_a_pointer(x):
    """As a CuPy or a Triton kernel writes its result."""
    spikes = torch.zeros_like(x)
    with torch.utils._python_dispatch._disable_current_modes():
        spikes.copy_(Neurons().forward(x))
    return spikes


def into_a_copy(x):
    spikes = x.clone()
    with torch.utils._python_dispatch._disable_current_modes():
        spikes.copy_(Neurons().forward(x))
    return spikes


def overwriting(x):
    spikes = x.clone()
    spikes.numpy()[:] = in_numpy(x.numpy())
    return spikes


def one_step(current: Tensor, v: Tensor):
    v = 0.5 * v.numpy() + current.numpy()
    return torch.tensor(v * (v <= 1)), torch.tensor(v > 1).float()


def writing(x: Tensor, spikes: Tensor):
    spikes.copy_(Neurons().forward(x))


LIBRARY = torch.library.Library("test_neurons", "DEF")
for schema, kernel in {
    "plain(Tensor x) -> Tensor": lambda x: Neurons().forward(x),
    "writing(Tensor x, Tensor(a!) spikes) -> ()": writing,
    "numpy(Tensor x) -> Tensor": lambda x: torch.from_numpy(in_numpy(x.numpy())),
    "pointer(Tensor x) -> Tensor": through_a_pointer,
    "copy(Tensor x) -> Tensor": into_a_copy,
    "overwriting(Tensor x) -> Tensor": overwriting,
    "scaled(Tensor x) -> Tensor": lambda x: through_a_pointer(x) * 0.75,
    "step(Tensor x, Tensor v) -> (Tensor, Tensor)": one_step,
}.items():
    LIBRARY.impl(LIBRARY.define(schema), kernel, "CPU")
OPERATORS = torch.ops.test_neurons


@torch.library.custom_op("test_decorated::neurons", mutates_args=())
def decorated(x: Tensor) -> Tensor:
    return Neurons().forward(x)


decorated.register_autograd(lambda context, gradient: gradient)


def with_neurons(function):
    return chain(lambda: Apply(function))


def into_its_argument(x):
    OPERATORS.writing(x, spikes := torch.empty_like(x))
    return spikes


@pytest.mark.parametrize("neurons", [lambda x: OPERATORS.plain(x), lambda x: decorated(x), into_its_argument])
def test_an_operator_is_opened(neurons):
    assert_taken_everywhere(with_neurons(neurons), frames(), brute_force(chain(), frames()))


def test_an_opened_operator_keeps_its_gradient():
    model = with_neurons(decorated)
    with snn_deploy.Profiler(model):
        watched = model(frames()).sum()
    first, second = (torch.autograd.grad(y, model[0].weight)[0] for y in (watched, model(frames()).sum()))
    assert first.any() and torch.equal(first, second)


HIDDEN = {
    **{name: getattr(OPERATORS, name) for name in ("numpy", "pointer", "copy", "overwriting", "scaled")},
    "a copy and no operator": into_a_copy,
    "used before its module returns": lambda x: through_a_pointer(x).flip(1).flip(1),
    "no operator": through_a_pointer,
    "NumPy and no operator": lambda x: torch.from_numpy(in_numpy(x.numpy())),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_the_spikes_of_a_hidden_kernel_are_followed(name):
    model, x = with_neurons(lambda x: HIDDEN[name](x)), frames()
    expected = brute_force(model, x)
    with pytest.raises(snn_deploy.Ambiguous, match=f"steps={STEPS}"):
        in_own_loop(model, x)
    result = in_own_loop(model, x, steps=STEPS)
    assert counted(result) == expected
    assert {each.path for each in result.unpriced} == {"1", "3"}
    assert counted(snn_deploy.profile(model, x, temporal=True)) == expected


class Beside(nn.Module):
    """A `branch` of the spikes, beside a path that PyTorch shows."""

    def __init__(self, branch):
        super().__init__()
        self.seen, self.branch, self.side = chain(), branch, nn.Linear(10, 3)

    def forward(self, x):
        spikes = self.seen[:2](x)
        return self.seen[2:](spikes) + self.branch(self.side, spikes)


def filtered(x):
    trace = torch.empty_like(x)
    with torch.utils._python_dispatch._disable_current_modes():
        trace.copy_(0.3 * x.cumsum(1))
    return trace


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        (lambda side, z: side(filtered(z) + 0.5), "side read what a kernel"),
        (lambda side, z: torch.tensor(z.numpy() @ np.ones((10, 3), "f4")), "weights with NumPy"),
        (lambda side, z: torch.tensor(z.numpy() @ side.weight.detach().numpy().T), "weights with NumPy"),
    ],
)
def test_weights_that_hidden_work_keeps_from_the_count_are_refused(branch, message):
    with pytest.raises(snn_deploy.DeployError, match=message):
        in_own_loop(Beside(branch), frames())


def test_weights_on_a_constant_are_no_cause_for_doubt():
    def on_a_table(side, spikes):
        (table := torch.zeros(STEPS, 10))[:, ::2] = 0.5
        return side(table)

    result = in_own_loop(Beside(on_a_table), frames())
    assert counted(result) == brute_force(chain(), frames()) and not result.warnings


def test_a_hidden_kernel_is_named_by_capture():
    reasons = refusal(with_neurons(lambda x: OPERATORS.numpy(x)), frames(), temporal=True)
    assert "test_neurons::numpy, whose kernel" in reasons["3"]


def test_a_hidden_step_shows_the_time():
    def stepping(x):
        v, spikes = torch.zeros_like(x[:, 0]), []
        for current in x.unbind(1):
            v, fired = OPERATORS.step(current, v)
            spikes.append(fired)
        return torch.stack(spikes, 1)

    assert counted(in_own_loop(with_neurons(stepping), frames())) == brute_force(chain(), frames())


@pytest.mark.parametrize("kind", ["LIFNode", "IFNode", "ParametricLIFNode", "QIFNode"])
def test_spikingjelly_under_inference_mode(kind):
    neuron = pytest.importorskip("spikingjelly.activation_based.neuron")

    def build():
        return chain(lambda: getattr(neuron, kind)(v_threshold=0.5, step_mode="m"))

    class Evaluated(nn.Sequential):
        @torch.inference_mode()
        def forward(self, x):
            return super().forward(x)

    x = frames()
    additions, spikes = brute_force(build(), x.transpose(0, 1))
    expected = pytest.approx(additions * STEPS / len(x)), spikes
    assert counted(in_own_loop(Evaluated(*build()), x.transpose(0, 1))) == expected
    result = snn_deploy.profile(Evaluated(*build()), x, temporal=True)
    assert (result.counted_on, counted(result)) == ("graph", expected)


@pytest.mark.filterwarnings("ignore")
def test_packed_weights_give_no_total():
    model = torch.ao.quantization.quantize_dynamic(chain(), {"2"})
    with pytest.raises(snn_deploy.DeployError, match="linear_dynamic"):
        in_own_loop(model, frames())
