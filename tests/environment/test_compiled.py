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


WAYS = {
    "compiled": lambda model: torch.compile(model, backend=fusing),
    "compiled in place": in_place,
    "compiled parts": lambda model: each_part(model, torch.compile(backend=fusing)),
    "scripted": torch.jit.script,
    "scripted parts": lambda model: each_part(model, torch.jit.script),
    "from a file": reloaded,
    "a subclass": subclassed,
    "traced parts": lambda model: nn.Sequential(
        *model[:3], torch.jit.trace(model[3], torch.ones(2, STEPS, 10)), model[4]
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_it_is_the_same_network(way):
    assert_taken_everywhere(WAYS[way](chain()), frames(), brute_force(chain(), frames()))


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
