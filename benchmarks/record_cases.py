"""The networks of a record, with their data."""

import runpy
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import snn_deploy
from snn_deploy import ir
from snn_deploy.nn import zoo
from tests.exporters import networks
from tests.exporters.loihi import networks as circuits
from tests.frontends.pytorch import drawn, styles
from tests.support import cells, graphs, models

SAMPLES = 6  # some drawn networks take no other batch size
SHIFTS = {
    "none": {"shift": "none"},
    "paper": {"shift": "paper"},
    "past": {"shift": "past"},
    "currents": {"shift": "paper", "shift_on": "currents"},
}


@dataclass(frozen=True)
class Subject:
    """A graph, or a model with the `options` of `capture`. `evaluate` is its user's own loop."""

    network: ir.Graph | nn.Module
    x: Any
    y: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)
    evaluate: Callable[[], object] | None = None

    @property
    def data(self) -> Any:
        return self.x if self.y is None else (self.x, self.y)


class Case(NamedTuple):
    """`number` is its place in its family. A costly probe takes every nth case."""

    family: str
    label: str
    number: int
    build: Callable[[], Subject]

    @property
    def name(self) -> str:
        return f"{self.family}/{self.label}"


Builders = dict[str, Callable[[], Subject]]


def all_cases(checkout: Path, data: Path | None) -> Iterator[Case]:
    families: dict[str, Builders] = {
        "zoo": {
            f"{name}, {shift}": partial(zoo_network, name, shift) for shift in SHIFTS for name in zoo.NAMES
        },
        "examples": examples(checkout / "examples"),
        "files": published_files(data) if data else {},
        "made": {label: partial(of_graph, build) for label, build in hand_made()},
        "drawn": seeded(100, drawn_network),
        "styles": seeded(50, styled_network),
        "stacks": seeded(50, lambda seed: of_graph(partial(networks.random_network, seed))),
        "circuits": seeded(100, lambda seed: of_graph(partial(random_circuit, seed))),
    }
    for family, builders in families.items():
        for number, (label, build) in enumerate(builders.items()):
            yield Case(family, label, number, build)


def seeded(count: int, build: Callable[[int], Subject]) -> Builders:
    return {str(seed): partial(build, seed) for seed in range(count)}


def of_graph(build: Callable[[], ir.Graph]) -> Subject:
    graph = build()
    return Subject(graph, graphs.batch_for(graph, SAMPLES))


def of_model(model: nn.Module, x: torch.Tensor, y: Any = None, **options: Any) -> Subject:
    """For a model that takes the samples as they are stored."""
    return Subject(model.eval(), x, y, options, lambda: model(x))


def firing(model: nn.Module, x: torch.Tensor, bias: float = 0.5) -> nn.Module:
    """An untrained network falls silent with depth, unless its batch norm fits its data."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.constant_(module.bias, bias)
    with torch.no_grad():
        model(x)
    return model


def zoo_network(name: str, shift: str) -> Subject:
    side = 36 if name.endswith(("18", "34", "20-rte")) else 18
    width = {"demo": 1 / 4, "spikformer": 1 / 48}.get(name, 1 / 32)
    temporal, steps = shift == "past", 3
    options = SHIFTS[shift] | {"shift_random": False, "temporal": temporal}
    model = zoo.build(name, input_shape=(3, side, side), steps=steps, width=width, **options)
    x = (torch.rand(4, steps, 3, side, side) < 0.3).float() if temporal else torch.rand(4, 3, side, side)
    model = firing(model, x, 1.5 if name == "spikformer" else 0.5)
    return of_model(model, x, torch.arange(4), steps=steps, temporal=temporal)


def examples(folder: Path) -> Builders:
    def run(name: str) -> dict[str, Any]:
        with redirect_stdout(StringIO()):
            return runpy.run_path(str(folder / f"{name}.py"))

    def of_script(name: str, data: str, **options: Any) -> Subject:
        names = run(name)
        x, y = names[data] if isinstance(names[data], tuple) else (names[data], None)
        return Subject(names["model"], x[:16], None if y is None else y[:16], options)

    def hand_written() -> Subject:
        x, y = demo_images()
        x = torch.tensor(x) / 255
        return of_model(firing(run("hand_written")["Net"](), x), x, y)

    def braille() -> Subject:
        return of_model(run("braille_on_cortex_m4")["Reader"](), torch.randint(16, (8, 12, 12)).float())

    return {
        "demo": lambda: of_file(files("snn_deploy") / "demo_files/demo.safetensors", *demo_images()),
        "from_snntorch": partial(of_script, "from_snntorch", "x", steps=25),
        "from_spikingjelly": partial(of_script, "from_spikingjelly", "x", steps=4, layout="tb"),
        "event_data": partial(of_script, "event_data", "test", temporal=True),
        "hand_written": hand_written,
        "braille": braille,
    }


def demo_images() -> tuple[np.ndarray, np.ndarray]:
    with np.load(files("snn_deploy") / "demo_files/images.npz") as stored:
        return stored["x"][:16], stored["y"][:16]


def of_file(path: Any, x: np.ndarray, y: np.ndarray | None = None, **options: Any) -> Subject:
    return Subject(snn_deploy.load(path, x, **options), x, y)


def published_files(data: Path) -> Builders:
    def nir(name: str, samples: Callable[[], np.ndarray], **options: Any) -> Callable[[], Subject]:
        return lambda: of_file(
            data / f"nir-paper/{name}.nir", samples(), temporal=True, nir_reset="hard", **options
        )

    def pulses() -> np.ndarray:
        return np.loadtxt(data / "nir-paper/lif_norse.csv", np.float32, delimiter=",")[None, 300:560, :1]

    def touches() -> np.ndarray:
        return (np.random.default_rng(0).random((4, 60, 12)) < 0.05).astype(np.float32)

    def digits() -> np.ndarray:
        return np.load(data / "nmnist_test_1ms.npz")["x"][:2, 30:60]

    def oxford() -> Subject:
        return of_file(data / "lava-dl/oxford.net", np.load(data / "lava-dl/oxford.npz")["x"][:, :100])

    def pilotnet() -> Subject:
        bias = next(iter(np.load(data / "lava-dl/pilotnet.npz").values()))
        return of_file(data / "lava-dl/pilotnet.net", (bias[None].astype(np.float32) + 4) / 80)

    return {
        "lif_norse": nir("lif_norse", pulses, dt=1e-4),
        "lif_rockpool": nir("lif_rockpool", pulses),
        "braille": nir("braille_noDelay_bias_zero", touches),
        "braille_subgraph": nir("braille_noDelay_bias_zero_subgraph", touches),
        "cnn_sinabs": nir("cnn_sinabs", digits, dt=1.0),
        "oxford": oxford,
        "pilotnet": pilotnet,
    }


def hand_made() -> Iterator[tuple[str, Callable[[], ir.Graph]]]:
    """Each construct alone, or between shifts, where it runs late."""
    maps = networks.MAPS | networks.CONSTRUCTIONS | networks.FORMULAS
    for number, (label, block) in enumerate(maps.items()):
        yield label, partial(networks.stack, block, events=number % 3 == 0)
    for label, block in (networks.CONSTRUCTIONS | networks.FORMULAS).items():
        yield f"{label}, late", partial(networks.around_shifts, block)
    beyond_nir = {label: block for label, (block, _) in networks.BEYOND_NIR.items()}
    for label, block in (networks.ENDS | networks.OTHER_ENDS | beyond_nir).items():
        yield label, partial(networks.stack, block)
    for number, (label, block) in enumerate((cells.CELLS | cells.LAYERS).items()):
        yield f"cell {label}", partial(cells.cell_network, block, late=number % 2 == 0)
    yield "maximum over time", cells.with_maximum_over_time
    yield "maximum over time, late", partial(cells.with_maximum_over_time, late=True)
    yield "final softmax", cells.with_final_softmax
    for readout in ir.Readout:
        yield (
            f"{readout.value} readout",
            partial(cells.cell_network, cells.adaptive, late=True, readout=readout),
        )
    for steps in (1, 2, 4):
        yield f"shifts over {steps} steps", partial(graphs.shift_network, steps, events=steps == 2)
    for events in (False, True):
        yield f"chain of {'events' if events else 'images'}", partial(chain, events)


def chain(events: bool) -> ir.Graph:
    net = graphs.Builder(events=events)
    return circuits.off_the_grid(net.graph(circuits.chain(net)))


def random_circuit(seed: int) -> ir.Graph:
    graph = circuits.random_graph(seed, blocks=2, any_reset=seed % 2 == 1)
    return circuits.off_the_grid(graph, seed) if seed % 3 == 0 else graph


def drawn_network(seed: int) -> Subject:
    model = drawn.DrawnNetwork(seed)
    shape = (SAMPLES, model.steps, *drawn.FRAME) if model.temporal else (SAMPLES, *drawn.FRAME)
    x = torch.randint(9, shape) * (torch.rand(shape) < 0.5) / (1 if model.temporal else 2)
    options = {
        "steps": None if model.layout == "b" else model.steps,
        "layout": model.layout if seed % 5 else None,  # the search for it takes most of the time
        "temporal": model.temporal,
        "output": "second" if model.quirk == "second head" else None,
    }
    return Subject(model, x, None, options, lambda: model.expected(x))


def styled_network(seed: int) -> Subject:
    model = styles.RandomNetwork(seed)
    x = models.events(model.steps, 2, 4, 4) if model.temporal else models.images(2, 4, 4)
    return of_model(model, x, steps=1 if model.steps == 1 else None, temporal=model.temporal)
