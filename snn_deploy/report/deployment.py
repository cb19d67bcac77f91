"""The results of check, simulate, export and the demo, for the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from io import StringIO
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from snn_deploy.words import counted

if TYPE_CHECKING:
    from snn_deploy.api.checking import Check
    from snn_deploy.api.exporting import Export
    from snn_deploy.api.judging import Checked
    from snn_deploy.api.simulation import Simulation

SHARES = ("accuracy", "agreement", "agreement_alone", "weight_error")


def check_report(check: "Check", with_reasons: bool = True) -> RenderableType:
    """The verdict comes last, where the eye lands."""
    rows = [
        {
            "layer": x.name,
            "kind": x.kind,
            "shape": "x".join(map(str, x.shape)),
            "gives": x.signal,
            "lag": x.lag,
            "detail": x.detail,
        }
        for x in check.layers
        if x.kind != "reshape"
    ]
    lines = [
        f"Steps: {check.timesteps}, layout {check.layout}, readout {check.readout}",
        *(f"Then {step}" for step in check.head),
        f"Added latency: {counted(check.latency_steps, 'step')}",
        f"Delay buffers: {check.buffer_bits:,} bits",
        "",
    ]
    # Targets that refuse the same layers for the same reason share a line.
    refusing: dict[tuple[str, str], list[str]] = {}
    for target, blockers in check.blockers.items():
        paths: dict[str, list[str]] = {}
        for blocker in blockers:
            paths.setdefault(blocker.reason, []).append(blocker.path)
        for reason, layers in paths.items():
            refusing.setdefault((", ".join(layers), reason), []).append(target)
    if with_reasons and refusing:
        for targets, group in groupby(sorted(refusing, key=refusing.__getitem__), refusing.__getitem__):
            lines += [f"For {', '.join(targets)}:", *(f"  {names}  {reason}" for names, reason in group)]
        lines.append("")
    lines += [
        f"{target}: {'blocked' if blockers else 'ready'}" for target, blockers in check.blockers.items()
    ]
    return Group(records_table("Layers", rows), *map(Text, lines))


def simulation_report(result: "Simulation") -> RenderableType:
    size = f"{counted(len(result.output), 'sample')}, {counted(result.timesteps, 'step')}"
    lines = [
        *_checks(result.verification, result.precision, result.approximation is not None),
        f"{size}, {result.backend}, {result.precision}",
    ]
    compared = (result.backend, result.precision) != ("reference", "float") or result.approximation
    if compared and result.agreement is not None:
        lines.append(f"Predictions equal to the float reference's: {result.agreement:.2%}")
    for label, found, reference, style in (
        ("Accuracy", result.accuracy, result.reference_accuracy, ".2%"),
        ("MSE", result.mse, result.reference_mse, ".4g"),
        ("R²", result.r2, result.reference_r2, ".4f"),
    ):
        if found is not None:
            beside = f" (float reference {reference:{style}})" if compared else ""
            lines.append(f"{label}: {found:{style}}{beside}")
    return Group(*_changes(result), *map(Text, lines))


def export_report(result: "Export") -> RenderableType:
    details = (
        records_table(_label(key), value)
        if _is_records(value)
        else Text(f"{_label(key)}: {_cell(key, value)}")
        for key, value in result.details.items()
        if value not in (None, [], ())
    )
    found = result.verification
    shares = (("spikes", found.spike_agreement, ".4%"), ("predictions", found.prediction_agreement, ".1%"))
    equal = [f"{share:{style}} of {what} are equal" for what, share, style in shares if share is not None]
    free = ", ".join([*equal, f"the largest output error is {found.max_output_error:.2g}"])
    cost = f" Points lost against {found.against}: {max(result.loss.points, 0):.1f}." if result.loss else ""
    lines = [
        *(f"note: {note}" for note in result.notes),
        *_checks(found, result.precision, result.approximation is not None),
        f"Run freely on them beside {found.against}: {free}.",
        f"Wrote {result.path}.{cost}",
    ]
    return Group(*_changes(result), *details, *map(Text, lines))


def _checks(checked: "Checked", precision: str, approximated: bool) -> Iterator[str]:
    samples = counted(checked.samples, "sample")
    if not checked.links:
        yield "The network came from a file, so there is no model to verify it against."
        return
    forms = [checked.links[0].partition(" -> ")[0], *(link.partition(" -> ")[2] for link in checked.links)]
    chain = " -> ".join(forms)
    if approximated:
        yield f"Each link was checked on {samples}, but for the approximation of the graph: {chain}."
    elif precision != "float":
        yield f"Each link was checked on {samples}, the integers only to within rounding: {chain}."
    else:
        yield f"Verified against {checked.against}, layer by layer, on {samples}: {chain}."
    if checked.silent_layers:
        yield f"Silent on them: {', '.join(checked.silent_layers)}."


def as_html(report: RenderableType, warnings: Sequence[str]) -> str:
    console = Console(file=StringIO(), record=True, width=120, force_jupyter=False)
    console.print(report, *(Text(f"warning: {warning}") for warning in warnings), sep="\n")
    return console.export_html(inline_styles=True, code_format="<pre>{code}</pre>")


def records_table(title: str, records: Sequence[Mapping[str, Any]]) -> Table:
    table = Table(
        title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )
    for key, value in records[0].items():
        table.add_column(_label(key), justify="left" if isinstance(value, str) else "right", overflow="fold")
    for record in records:
        table.add_row(*(Text(_cell(key, value)) for key, value in record.items()))
    return table


def _changes(result: "Simulation | Export") -> Iterator[RenderableType]:
    """What the result costs comes first."""
    if loss := result.loss:
        samples = counted(loss.samples, "calibration sample")
        yield Text(f"Cost against {result.verification.against}, on {samples}: {loss.summary()}.")
    if effect := result.approximation:
        alone = (
            ""
            if effect.agreement is None
            else f" That alone keeps {effect.agreement:.1%} of the predictions."
        )
        yield Text(f"Approximated: {effect.words}.{alone}")
    if result.quantisation:
        yield records_table("Quantisation", [asdict(layer) for layer in result.quantisation])


def _is_records(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)


def _label(key: str) -> str:
    return key[:1].upper() + key[1:].replace("_", " ")


def _cell(key: str, value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.2%}" if key in SHARES else f"{value:.4g}"
        case list() | tuple():
            return ", ".join(_cell(key, item) for item in value)
    return str(value)
