"""Writes the files of an export."""

from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from snn_deploy.integers import IntegerProgram
from snn_deploy.targets import Job
from snn_exporters.verilog import bench, simulator
from snn_exporters.verilog.emit.design import Design
from snn_exporters.verilog.emit.layers import INPUT_BITS, INPUT_ENDS, OUTPUT_BITS, Printed
from snn_exporters.verilog.emit.text import commented, declared

FORMAT = 1
STORED_SAMPLES, STORED_VALUES = 2, 2**18

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("snn_exporters.verilog"),
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.globals |= {"declared": declared, "commented": commented, "format": FORMAT}


def write_folder(folder: Path, design: Design, job: Job, network: IntegerProgram) -> None:
    for name in ("data", "bench"):
        (folder / name).mkdir(parents=True)
    samples = job.examples[: int(np.clip(STORED_VALUES // job.examples[0].size, 1, STORED_SAMPLES))]
    bench.write_values(folder / "bench/samples.hex", network.encode(samples), INPUT_BITS)
    bench.write_values(folder / "bench/expected.hex", network.integers(samples)[0], OUTPUT_BITS)
    for name, text in (*_design_files(design), *_other_files(design, job, network, len(samples))):
        (folder / name).write_text(text, encoding="ascii", newline="")


def _render(template: str, design: Design, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.jinja").render(design=design, name=design.prefix, **values)


def _design_files(design: Design) -> Iterator[tuple[str, str]]:
    about = {each.name: list(_about(each)) for each in design.layers}
    about["top"] = [
        f"A spiking network, written by snn-deploy (format {FORMAT}). README.md gives its interface."
    ]
    for own, module in design.modules.items():
        has_data = any(each.files for each in design.modules.values()) if own == "top" else bool(module.files)
        text = _render("module.v", design, own=own, module=module, about=about[own], has_data=has_data)
        yield f"{design.prefix}_{own}.v", text
        yield from ((f"data/{file}", table) for file, table in module.files.items())
    for part in {part for module in design.modules.values() for part in module.parts} - design.modules.keys():
        yield f"{design.prefix}_{part}.v", _render(f"parts/{part}.v", design)


def _about(printed: Printed) -> Iterator[str]:
    layer, steps = printed.layer, printed.steps
    when = f"step {steps.start}" if len(steps) == 1 else f"steps {steps.start} to {steps.stop - 1}"
    if layer is None:
        yield f"Receives the input, in {when}."
        return
    shape = " x ".join(map(str, layer.order.shape)) or "1"
    role = "Layer" if layer.frame else "Sends the result of layer"
    yield f"{role} {commented(printed.path)}: {shape}, in {when}."
    weights = {each.node.path: each.node.weight.shape for each in layer.scan.sums} if layer.scan else {}
    for path, sizes in weights.items():
        yield f"It adds the weights of {commented(path)}, {' x '.join(map(str, sizes))}."
    yield "A signal's name ends in its cycle of the pipeline, or in s if it does not move with the pipeline."


def _other_files(design: Design, job: Job, network: IntegerProgram, count: int) -> Iterator[tuple[str, str]]:
    program = network.program
    values = {
        "inputs": job.examples[0].size,
        "outputs": prod(program.result.shape),
        "count": count,
        "patience": bench.patience(design),
        "recorded": bench.recorded_layers(design, program),
        "kinds": {line.name: line.value for line in bench.Line},
        "verilator_flags": simulator.FLAGS,
        "graph": job.graph,
        "program": program,
        "input_scales": np.unique(network.scales.input),
        "takes_counts": network.record.formats[program.input.name].whole,
        "input_ends": INPUT_ENDS,
        "output_scale": network.scales.output,
        "preprocessing": job.preprocessing.instructions() if job.preprocessing else [],
    }
    yield f"bench/{design.prefix}_bench.v", _render("bench.v", design, **values)
    yield "bench/main.cpp", _render("main.cpp", design)
    yield from ((name, _render(name, design, **values)) for name in ("Makefile", "README.md"))
    if isinstance(network.scales.input, np.ndarray):
        scales = np.broadcast_to(network.scales.input, program.input.shape).ravel()
        yield "input_scales.txt", "".join(f"{scale!r}\n" for scale in scales.tolist())
    yield ".gitignore", "build\n"  # what it lists does not stand in the way of a new export
