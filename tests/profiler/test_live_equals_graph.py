"""Two counters that share only their rules: one follows the graph, the other the running model."""

import os

import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy.nn import zoo
from tests.frontends.pytorch.styles import RandomNetwork
from tests.support.models import Apply, conv_block, events, exact, images

EXHAUSTIVE = bool(os.environ.get("SNN_DEPLOY_EXHAUSTIVE"))
NETWORKS = zoo.NAMES if EXHAUSTIVE else ("demo", "resnet20", "sew-resnet19", "spikformer")
SEEDS = range(120 if EXHAUSTIVE else 20)


def figures(result):
    return {
        "conventions": {name: (found.ac, found.mac) for name, found in result.conventions.items()},
        "spikes": result.total["spikes"],
        "each sample": result.sample_energy_j.tolist(),
        "rate": result.firing_rate,
        "steps": result.timesteps,
        "dense": (result.dense_operations, result.dense_synaptic_operations),
        "without spikes": result.non_spiking.mac,
        "input": result.input_kind,
    }


def assert_equal_counts(model, x, name="", **options):
    graph, live = (snn_deploy.profile(model, x, live=live, **options) for live in (False, True))
    assert (graph.counted_on, live.counted_on, live.unpriced) == ("graph", "model", [])
    assert figures(live) == figures(graph), name
    return graph


@pytest.mark.parametrize("name", NETWORKS)
def test_on_the_zoo(name):
    side, temporal = 36 if name.endswith(("18", "34")) else 18, name.endswith("19")
    width = {"demo": 1 / 4, "spikformer": 1 / 48}.get(name, 1 / 32)
    options = {"shift": "paper", "shift_random": False, "temporal": temporal}
    model = exact(zoo.build(name, input_shape=(3, side, side), steps=2, width=width, **options))
    x = events(2, 3, side, side, samples=3) if temporal else images(3, side, side, samples=3)
    result = assert_equal_counts(model, x, temporal=temporal)
    assert 0.02 < result.firing_rate < 0.9 and result.shifts


@pytest.mark.parametrize(
    "seeds", [SEEDS[:6], pytest.param(SEEDS, marks=pytest.mark.slow)], ids=["few", "all"]
)
def test_on_random_networks_in_random_styles(seeds):
    fired = 0
    for seed in seeds:
        model = RandomNetwork(seed)
        x = events(model.steps, 2, 4, 4) if model.temporal else images(2, 4, 4)
        result = assert_equal_counts(
            model, x, seed, steps=1 if model.steps == 1 else None, temporal=model.temporal
        )
        fired += 0 < result.firing_rate < 1
    assert fired > 0.85 * len(seeds)


READOUTS = {"mean": lambda x: x.mean(0), "sum": lambda x: x.sum(0), "last": lambda x: x[-1]}


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("readout", READOUTS)
def test_layers_behind_the_readout_count_once(readout, pooled):
    head = [nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16, 3)] if pooled else [nn.Flatten(), nn.Linear(64, 3)]
    repeat = Apply(lambda x: x.expand(4, *x.shape))
    model = exact(nn.Sequential(repeat, conv_block(2, 4), Apply(READOUTS[readout]), *head))
    result = assert_equal_counts(model, images(2, 4, 4))
    assert result.dense_synaptic_operations == 4 * 100 * 2 * 4 + head[-1].weight.numel()
    assert 0 < result.firing_rate < 1 and not result.warnings


class ReadsItsPotential(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.first, self.step = nn.Linear(8, 10), step
        self.of_spikes, self.of_potential = nn.Linear(10, 3), nn.Linear(10, 3)

    def forward(self, x):
        v, total = torch.zeros(len(x), 10), 0
        for frame in x.unbind(1):
            spikes, v = self.step(v, self.first(frame))
            total = total + self.of_spikes(spikes) + self.of_potential(v)
        return total


STEPS_OF_A_NEURON = {
    "reset": lambda v, x: (s := ((u := 0.5 * v + x) > 1).float(), u * (1 - s)),
    "no reset": lambda v, x: (((u := 0.5 * v + x) > 1).float(), u),
    "fires first": lambda v, x: (s := (v > 1).float(), 0.5 * v * (1 - s) + x),
}


@pytest.mark.parametrize("name", STEPS_OF_A_NEURON)
def test_neurons_whose_potential_is_read_are_updated_once(name):
    model, x = exact(ReadsItsPotential(STEPS_OF_A_NEURON[name])), events(6, 8)
    result = assert_equal_counts(model, x)
    assert result.total["spikes"] and result.per_sample.neuron_updates == 6 * 10


GATES = {
    "and": lambda v, pause: ((pause <= 0) & (v > 1)).float(),
    "product": lambda v, pause: (v > 1).float() * (pause < 1),
    "where": lambda v, pause: torch.where(pause > 0, 0.0, (v > 1).float()),
}


@pytest.mark.parametrize("gate", GATES)
def test_a_threshold_and_its_refractory_gate_are_one_layer(gate):
    def refractory(currents):
        v, pause, spikes = 0, torch.zeros(len(currents), 10), []
        for current in currents.unbind(1):
            v = 0.5 * v + current
            spikes.append(GATES[gate](v, pause))
            v, pause = v * (1 - spikes[-1]), torch.where(spikes[-1] > 0, 2.0, pause - 1)
        return torch.stack(spikes, 1)

    model, x = exact(nn.Sequential(nn.Linear(8, 10), Apply(refractory), nn.Linear(10, 3))), events(6, 8)
    result = assert_equal_counts(model, x)
    assert result.total["spikes"] == model[:2](x).sum() > 0
    assert result.per_sample.neuron_updates == 6 * 10


def test_a_neuron_that_rests_for_a_step_after_a_spike():
    class Resting(nn.Sequential):
        def forward(self, x):
            v, spikes, total, self.fired = 0, torch.zeros(len(x), 10), 0, []
            for frame in x.unbind(1):
                v = 0.5 * v + self[0](frame)
                spikes = (v > 1).float() * (1 - spikes)
                v, total = v * (1 - spikes), total + self[1](spikes)
                self.fired.append(spikes)
            return total

    model, x = exact(Resting(nn.Linear(8, 10), nn.Linear(10, 3))), events(6, 8)
    model(x)
    for live in False, True:
        assert snn_deploy.profile(model, x, live=live).total["spikes"] == sum(model.fired).sum() > 0
