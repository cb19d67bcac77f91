"""What the test bench is given, and what its trace says."""

from enum import IntEnum
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from snn_deploy.program import Program
from snn_deploy.targets import VerificationError
from snn_exporters.verilog.emit.design import Design


class Line(IntEnum):
    """What a line of the trace begins with, if not with a layer."""

    RESULT = -1
    CYCLES = -2
    ROWS_ADDED = -3
    STALLED = -4


class BenchRun(NamedTuple):
    """Of some samples. `cycles` and `rows_added` are by layer, for one sample on average."""

    results: np.ndarray
    saturated: np.ndarray
    spikes: dict[str, np.ndarray]
    cycles: np.ndarray
    rows_added: np.ndarray


def write_values(path: Path, values: np.ndarray, bits: int) -> None:
    """One a line in hex, as two's complement."""
    digits = values.astype(f">i{bits // 8}").tobytes().hex("\n", bits // 8)
    path.write_text(f"{digits}\n", encoding="ascii", newline="")


def patience(design: Design) -> int:
    """More cycles than a layer's turn can take, even while both streams pause."""
    frame = prod(design.plan.input.order.shape)
    return 4 * max(frame, *(layer.most_cycles for layer in design.plan.layers)) + 1000


def recorded_layers(design: Design, program: Program) -> dict[int, str]:
    """By place in the design, the neurons that the checks compare."""
    places: dict[str, int] = {}
    for place, layer in enumerate(design.plan.layers, start=1):
        if layer.node.name in program.recorded and layer.node is program[layer.node.name]:
            places[layer.node.name] = place
    return {place: name for name, place in places.items()}


def read_trace(
    path: Path, design: Design, program: Program, count: int, with_spikes: bool
) -> BenchRun | None:
    """None if the run did not end. A layer that stalled is an error."""
    kinds, firsts, seconds = np.array(path.read_text(encoding="ascii").split(), np.int64).reshape(-1, 3).T
    for place, step in zip(firsts[kinds == Line.STALLED], seconds[kinds == Line.STALLED], strict=True):
        layer = design.layers[place]
        raise VerificationError(
            f"the simulation hung, and was ended: layer {layer.path} stalled in step {step}, "
            f"in the module {design.prefix}_{layer.name}"
        )
    if Line.CYCLES not in kinds:
        return None
    spikes = {}
    for place, name in recorded_layers(design, program).items() if with_spikes else ():
        layer, wanted = design.plan.layers[place - 1], program.recorded[name]
        values = np.zeros((count, len(layer.steps), layer.order.rows, layer.order.channels), np.int32)
        given = (kinds == place) & (firsts < values.size)
        values.flat[firsts[given]] = seconds[given]
        own_steps = values[:, wanted.start - layer.steps.start :][:, : len(wanted)]
        spikes[name] = layer.order.shaped(own_steps).swapaxes(0, 1)
    return BenchRun(
        results=seconds[kinds == Line.RESULT].reshape(count, *program.result.shape),
        saturated=firsts[kinds == Line.RESULT].reshape(count, -1).any(1),
        spikes=spikes,
        cycles=seconds[kinds == Line.CYCLES] / count,
        rows_added=seconds[kinds == Line.ROWS_ADDED] / count,
    )
