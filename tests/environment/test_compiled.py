"""Models and parts that torch.compile or TorchScript has compiled."""

import io

import pytest
import torch
from torch import nn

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
from tests.support.models import Apply

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Using `torch.compile")


def fusing(graph, examples):
    """A compiler whose kernels no dispatch mode sees."""

    def kernel(*args):
        with torch.utils._python_dispatch._disable_current_modes():
            return graph(*args)

    return kernel


def each_part(model, change):
    return nn.Sequential(*map(change, model))


def in_place(model):
    model.compile(backend=fusing)
    return model


def reloaded(model):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    file.seek(0)
    return torch.jit.load(file)


def subclassed(model):
    class Scripted(torch.jit.ScriptModule):
        def __init__(self):
            super().__init__()
            self.weights, self.neurons = model[2], Neurons()

        @torch.jit.script_method
        def forward(self, x):
            return self.neurons(self.weights(x))

    return nn.Sequential(*model[:2], Scripted(), model[4])


def with_a_scripted_function(model):
    def fire(x):
        v, spikes = torch.zeros_like(x[:, 0]), []
        for step in range(x.shape[1]):
            v = 0.5 * v + x[:, step]
            spikes.append((v > 1).float())
            v = v * (1 - spikes[-1])
        return torch.stack(spikes, 1)

    model[1] = Apply(torch.jit.script(fire))
    return model


WAYS = {
    "compiled": lambda model: torch.compile(model, backend=fusing),
    "compiled in place": in_place,
    "compiled parts": lambda model: each_part(model, torch.compile(backend=fusing)),
    "scripted": torch.jit.script,
    "scripted parts": lambda model: each_part(model, torch.jit.script),
    "a scripted function": with_a_scripted_function,
    "from a file": reloaded,
    "a subclass": subclassed,
    "traced parts": lambda model: nn.Sequential(
        *model[:3], torch.jit.trace(model[3], torch.ones(2, STEPS, 10)), model[4]
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_it_is_the_same_network(way):
    assert_taken_everywhere(WAYS[way](chain()), frames(), brute_force(chain(), frames()))


@pytest.mark.parametrize("way", ["scripted", "scripted parts", "a scripted function"])
def test_the_time_axis_is_found(way):
    result = snn_deploy.profile(WAYS[way](chain()), frames())
    assert (result.counted_on, counted(result)) == ("graph", brute_force(chain(), frames()))


def test_wrappers_are_in_no_name():
    model = torch.compile(each_part(chain(), torch.compile(backend=fusing)), backend=fusing)
    for result in in_own_loop(model, frames()), snn_deploy.profile(model, frames(), temporal=True):
        assert {layer.path for layer in result.layers} >= set("01234")


def test_compiling_inside_the_block_and_after_it():
    model, compiled = chain(), []

    def noting(graph, examples):
        compiled.append(graph)
        return fusing(graph, examples)

    torch.compiler.reset()
    with torch.no_grad(), snn_deploy.Profiler(model) as profiler:
        (fast := torch.compile(model, backend=noting))(frames())
    assert counted(profiler.result()) == brute_force(model, frames())
    fast(frames())
    assert compiled


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.v = torch.zeros(())

    def forward(self, x):
        v = 0.5 * self.v + x
        fired = (v > 1).float()
        self.v = v * (1 - fired)
        return fired


def test_a_scripted_cell_starts_from_a_clean_state():
    model, x = chain(lambda: torch.jit.script(Cell())), frames()
    with torch.no_grad():
        model(x[:, 0])
    left = model[1].v.clone()
    assert counted(snn_deploy.profile(model, x, temporal=True)) == brute_force(chain(), x)
    assert torch.equal(model[1].v, left)


@pytest.mark.parametrize("static", [False, True])
def test_a_loop_that_torch_fx_has_unrolled(static):
    class Stepped(nn.Sequential):
        def forward(self, x):
            potentials, total, currents = {}, 0, self[0](x)
            for step in range(STEPS):
                current = currents if static else currents[:, step]
                for at in 2, 4:
                    v = 0.5 * potentials.get(at, 0) + current
                    spikes = (v > 1).float()
                    potentials[at], current = v * (1 - spikes), self[at](spikes)
                total = total + current
            return total

    model, x = Stepped(*chain()), frames()[:, 0] * 0.75 if static else frames()
    expected, unrolled = snn_deploy.profile(model, x), torch.fx.symbolic_trace(model)
    assert expected.total["spikes"]
    for result in in_own_loop(unrolled, x), snn_deploy.profile(unrolled, x):
        assert result.timesteps == STEPS
        assert all(result.total[name] == expected.total[name] for name in ("ac", "mac", "spikes"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_program_of_torch_export():
    x, (additions, spikes) = frames(), brute_force(chain(), frames())
    model = torch.export.export(chain().eval(), (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module()
    for result in in_own_loop(model, x), snn_deploy.profile(model, x):
        assert (counted(result)[0], result.total["spikes"]) == (additions, sum(spikes))
