"""The results of check, simulate and export in a terminal. Detail comes first, and the answer last."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from snn_deploy.api.checking import Check
from snn_deploy.api.exporting import Export
from snn_deploy.api.simulation import Simulation
from snn_deploy.messages.errors import Blocker
from snn_deploy.messages.words import counted, percent
from snn_deploy.reading import Reading
from snn_deploy.report.console import summary, table

SHARE_KEYS = ("accuracy", "agreement", "agreement_alone", "weight_error")
QUANTISATION_LEGEND = (
    "Agreement: the share of spikes that float and integers have in common.\n"
    "Alone: the same, when the layer is fed the float network's spikes.\n"
)


def check_report(check: Check, with_reasons: bool = True) -> RenderableType:
    """Leave out the reasons where an error will give them."""
    lines = [f"Steps: {check.timesteps}, layout {check.layout}, readout {check.readout}"]
    lines += [f"Then {step}" for step in check.head]
    if check.latency_steps or check.buffer_bits:
        lines.append(f"Added latency: {counted(check.latency_steps, 'step')}")
        lines.append(f"Delay buffers: {check.buffer_bits:,} bits")
    parts: list[RenderableType] = [_layer_table(check), *map(Text, lines), Text()]
    if check.reading:
        parts += [_reading_table(check.reading), Text()]
    if with_reasons:
        parts += _reasons(check.blockers)
    for target, blockers in check.blockers.items():
        parts.append(Text(f"{target}: {'blocked' if blockers else 'ready'}"))
        parts += [Padding.indent(Text(caveat), 2) for caveat in check.caveats.get(target, ())]
    return Group(*parts)


def _reading_table(reading: Reading) -> Table:
    table = Table("Reading", "", "From", box=None, pad_edge=False)
    for name, part in reading.parts().items():
        if part.value is not None or name == "time_axis":
            source = f"{part.source}: {part.why}" if part.why else part.source.value
            table.add_row(name.replace("_", " "), Text(_shown(part.value)), Text(source))
    return table


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_shown, value))
    return "none" if value is None else f"{value:.8g}" if isinstance(value, float) else str(value)


def _layer_table(check: Check) -> Table:
    records = []
    for layer in check.layers:
        if layer.kind == "reshape":
            continue
        shape = "x".join(map(str, layer.shape))
        lag = {"lag": layer.lag} if check.latency_steps else {}
        about = {"layer": layer.name, "kind": layer.kind, "shape": shape, "gives": layer.signal}
        records.append(about | lag | {"detail": layer.detail})
    return records_table("Layers", records)


def _reasons(blockers: Mapping[str, Sequence[Blocker]]) -> Iterator[RenderableType]:
    """Each reason once, under all the targets that give it, with all the layers that it is about."""
    targets_of: dict[Blocker, list[str]] = defaultdict(list)
    for target, found in blockers.items():
        for blocker in dict.fromkeys(found):
            targets_of[blocker].append(target)
    sections: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for blocker, targets in targets_of.items():
        sections[", ".join(targets)][blocker.reason].append(blocker.path)
    for heading, reasons in sections.items():
        yield Text(f"Cannot run on {heading}:")
        for reason, paths in reasons.items():
            yield Padding.indent(Text(", ".join(paths), style="bold"), 2)
            yield Padding.indent(Text(reason), 4)
        yield Text()


def simulation_report(result: Simulation) -> RenderableType:
    size = f"{counted(len(result.output), 'sample')} of {counted(result.timesteps, 'step')}"
    lines = [f"note: {note}" for note in result.notes]
    lines += [*_checks(result), f"Ran {size} on {result.backend}, in {result.precision} precision."]
    is_reference = (result.backend, result.precision, result.approximation) == ("reference", "float", None)
    if not is_reference and result.agreement is not None:
        lines.append(f"Predictions equal to the float reference's: {percent(result.agreement, 2)}")
    for label, found, reference, style in (
        ("Accuracy", result.accuracy, result.reference_accuracy, ".2%"),
        ("MSE", result.mse, result.reference_mse, ".4g"),
        ("R²", result.r2, result.reference_r2, ".4f"),
    ):
        if found is not None:
            beside = "" if is_reference else f" (float reference {reference:{style}})"
            lines.append(f"{label}: {found:{style}}{beside}")
    return Group(*_cost(result), *map(Text, lines))


def export_report(result: Export) -> RenderableType:
    details = {key: value for key, value in result.details.items() if value not in (None, [], ())}
    parts = list(_cost(result))
    parts += [records_table(_label(key), value) for key, value in details.items() if _is_records(value)]
    if result.notes:
        parts += [summary(("note:", note) for note in result.notes), Text()]
    lines = [
        f"{_label(key)}: {_cell(key, value)}" for key, value in details.items() if not _is_records(value)
    ]
    lines += [*_checks(result), _end_to_end(result)]
    if result.loss:
        lines.append(f"Points lost against {result.verification.against}: {max(result.loss.points, 0):.1f}")
    return Group(*parts, *map(Text, lines), Text(f"Wrote {result.path}"))


def _end_to_end(result: Export) -> str:
    found = result.verification
    shares = {"spikes": found.spike_agreement, "predictions": found.prediction_agreement}
    equal = [f"{percent(share)} of {what} equal" for what, share in shares.items() if share is not None]
    return "End to end: " + ", ".join([*equal, f"largest output error {found.max_output_error:.2g}"])


def _checks(result: Simulation | Export) -> Iterator[str]:
    """Only a network with no change that it owns up to is called verified."""
    checked = result.verification
    if not checked.links:
        yield "The network came from a file, so there is no model to verify it against."
        return
    changes = []
    if result.approximation:
        changes.append("the approximation")
    if result.precision != "float":
        changes.append("rounding to integers")
    scope = f"layer by layer, on {counted(checked.samples, 'sample')}"
    if changes:
        yield f"Checked {scope}: it differs from {checked.against} only by {' and '.join(changes)}."
    else:
        yield f"Verified against {checked.against}, {scope}."
    if checked.silent_layers:
        yield f"Layers that never fired on those samples: {', '.join(checked.silent_layers)}."


def _cost(result: Simulation | Export) -> Iterator[RenderableType]:
    """What integers or an approximation changed."""
    if loss := result.loss:
        samples = counted(loss.samples, "calibration sample")
        yield Text(f"Cost against {result.verification.against}, on {samples}:")
        yield Padding.indent(Text(loss.summary()), 2)
    if effect := result.approximation:
        line = f"Approximated: {effect.words}."
        if effect.agreement is not None:
            line += f" That alone keeps {percent(effect.agreement)} of the predictions."
        yield Text(line)
    if result.loss or result.approximation:
        yield Text()
    if result.quantisation:
        yield records_table("Quantisation", [asdict(layer) for layer in result.quantisation])
        yield Text(QUANTISATION_LEGEND, style="dim")


def records_table(title: str, records: Sequence[Mapping[str, Any]]) -> Table:
    """A table of rows as the JSON has them, such as a target's `details`."""
    rows = [[_cell(key, value) for key, value in record.items()] for record in records]
    texts = [index for index, value in enumerate(records[0].values()) if isinstance(value, str)]
    return table(title, [_label(key) for key in records[0]], rows, texts)


def _is_records(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)


def _label(key: str) -> str:
    label = " ".join("RAM" if word == "ram" else word for word in key.split("_"))
    return label[:1].upper() + label[1:]


def _cell(key: str, value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float() if key in SHARE_KEYS:
            return percent(value, 2)
        case float():
            return f"{value:,.12g}"  # a scale is copied into firmware, so it is not rounded
        case list() | tuple():
            return ", ".join(_cell(key, item) for item in value)
    return str(value)
