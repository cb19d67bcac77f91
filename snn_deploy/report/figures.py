"""Figures as people read them, and the tables that the terminal and the page share."""

from dataclasses import dataclass
from math import ceil, isclose

from matplotlib.ticker import EngFormatter

from snn_deploy.messages.words import counted, percent
from snn_deploy.profiler.result import Arithmetic, Layer, Profile
from snn_deploy.profiler.wording import WHEN_TO_CITE
from snn_deploy.robustness.findings import Robustness

MAX_STOPS = 10

_ENGINEERING = EngFormatter(sep=" ")


@dataclass(frozen=True)
class Grid:
    """The first `labels` columns are text, and the rest are figures."""

    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    labels: int = 1


def quantity(value: float, unit: str) -> str:
    text = _ENGINEERING.format_eng(float(f"{value:.4g}"))
    return text + (unit if " " in text else f" {unit}")


def joules(value: float) -> str:
    return quantity(value, "J")


def count(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 or value == round(value) else f"{value:.2f}"


def radius(eps: float) -> str:
    """In grey levels where it is a whole number of them, as papers give it."""
    levels = round(eps * 255)
    return f"{levels}/255" if 0 < levels < 255 and isclose(eps * 255, levels) else f"{eps:.6g}"


def origin(result: Profile | Robustness) -> list[tuple[str, str]]:
    checkpoint = None if result.checkpoint == result.model else result.checkpoint
    lines = {"Model": result.model, "Checkpoint": checkpoint, "Data": result.data}
    return [(label, text) for label, text in lines.items() if text]


def subject(profile: Profile) -> list[tuple[str, str]]:
    """What was counted."""
    checked = f", compared with the model on {counted(profile.checked_samples, 'sample')}"
    if profile.counted_on == "model":
        counted_on = "the running model" + (f", since {profile.live_because}" if profile.live_because else "")
    else:
        counted_on = "the graph" + (checked if profile.checked_samples else "")
    if profile.rates_assumed:
        counted_on = "the model's layers, at assumed firing rates"
    elif profile.target:
        counted_on = f"the integers of {profile.target}"
    draw = [("Random draw", profile.draw)] if profile.draw else []
    return [*origin(profile), ("Counted on", counted_on), *draw]


def headline(profile: Profile) -> list[tuple[str, str]]:
    spread, rival, mean = profile.spread.get("energy_j"), profile.non_spiking, profile.per_sample
    lines = {"Energy per sample": joules(mean.energy_j)}
    if spread:
        lines["Energy per sample"] += f" ± {joules(spread.std)}"
        lines["Worst sample"] = f"{joules(spread.max)}, number {spread.worst_sample}"
    lines["Operations"] = f"{count(mean.ac)} AC, {count(mean.mac)} MAC"
    lines["Not priced"] = ", ".join(
        f"{u.operation} in {u.path} ({count(u.elements)} values)" for u in profile.unpriced
    )
    lines["Firing rate"], lines["Accuracy"] = percent(profile.firing_rate), percent(profile.accuracy)
    if profile.mse is not None:
        lines["Error"] = f"MSE {profile.mse:.4g}" + ("" if profile.r2 is None else f", R² {profile.r2:.4f}")
    if profile.latency_s is not None and profile.mean_power_w is not None:
        lines["Latency"], lines["Mean power"] = (
            quantity(profile.latency_s, "s"),
            quantity(profile.mean_power_w, "W"),
        )
    lines["Without spikes"] = f"{joules(rival.energy_j)} for {count(rival.mac)} MAC"
    if profile.spikes_per_synapse is not None:
        lines["Without spikes"] += ", dense in the layers that take spikes"
        lines["Spikes a synapse"] = f"{profile.spikes_per_synapse:.3g}"
    lines["Break-even"] = _break_even(rival.break_even_firing_rate)
    if profile.buffer_bits:
        lines["Delay lines"] = f"{profile.buffer_bits:,} bits, latency {profile.latency_steps}"
    return [(label, text) for label, text in lines.items() if text]


def citing(profile: Profile) -> tuple[str, str]:
    """What this convention is for, and the figure that most papers would give."""
    text = f"{profile.convention} {WHEN_TO_CITE[profile.convention]}"
    if profile.convention != "sop" and "sop" in profile.conventions:
        text += f"; sop, {joules(profile.conventions['sop'].energy_j)}, {WHEN_TO_CITE['sop']}"
    return "Cite", text


def detail_grids(profile: Profile) -> list[Grid]:
    return [make(profile) for make in (neuron_grid, beside_grid, shift_grid, curve_grid, size_grid)]


def size_grid(profile: Profile) -> Grid:
    figures = {
        "Parameters": count(profile.parameters),
        "Footprint": quantity(profile.footprint_bytes, "B"),
        "Connection sparsity": percent(profile.connection_sparsity),
        "Activation sparsity": percent(profile.activation_sparsity),
        "Dense operations": count(profile.dense_synaptic_operations),
    }
    return Grid("As NeuroBench defines them", tuple(figures), [tuple(figures.values())], labels=0)


def _break_even(rate: float | None) -> str:
    if rate is None:
        return ""
    if rate == 0:
        return "none: spiking always costs more"
    return "none: spiking costs less at any rate" if rate > 1 else f"at {percent(rate)} firing"


def convention_grid(profile: Profile) -> Grid:
    rows = [
        (name, WHEN_TO_CITE[name], count(spent.ac), count(spent.mac), joules(spent.energy_j))
        for name, spent in profile.conventions.items()
    ]
    return Grid("Conventions", ("Convention", "Cite it", "AC", "MAC", "Energy"), list(rows), labels=2)


def layer_grid(profile: Profile) -> Grid:
    rows = [
        (_label(layer), *_costs(layer, layer.non_spiking_energy_j))
        for layer in profile.layers
        if layer.energy_j or layer.non_spiking_energy_j
    ]
    total = ("Total", *_costs(profile.per_sample, profile.non_spiking.energy_j))
    return Grid("Layers, per sample", ("Layer", "AC", "MAC", "Energy", "Without spikes"), [*rows, total])


def _label(layer: Layer) -> str:
    return layer.name if layer.kind in layer.name else f"{layer.name} ({layer.kind})"


def _costs(spent: Arithmetic, non_spiking_j: float) -> tuple[str, ...]:
    return count(spent.ac), count(spent.mac), joules(spent.energy_j), joules(non_spiking_j)


def neuron_grid(profile: Profile) -> Grid:
    rows = [
        (
            layer.name,
            count(layer.neurons),
            percent(layer.firing_rate),
            count(layer.silent),
            count(layer.saturated),
        )
        for layer in profile.layers
        if layer.neurons
    ]
    return Grid("Firing", ("Layer", "Neurons", "Firing rate", "Silent", "Saturated"), list(rows))


def beside_grid(profile: Profile) -> Grid:
    mean = profile.per_sample
    columns = ("Neuron updates", "Spikes", "Bias adds", "Element-wise", "Delay events", "Memory accesses")
    values = (mean.neuron_updates, mean.spikes, mean.bias_adds, mean.elementwise, mean.delay_events)
    return Grid(
        "Other actions, per sample",
        columns,
        [tuple(map(count, (*values, mean.memory_accesses)))],
        labels=0,
    )


def shift_grid(profile: Profile) -> Grid:
    rows = [
        (s.path, count(s.events), count(s.ac), joules(s.energy_j), count(s.buffer_bits), str(s.latency_steps))
        for s in profile.shifts
    ]
    columns = ("Shift", "Events moved", "AC caused", "Energy", "Buffer bits", "Latency")
    return Grid("Shifts, per sample", columns, list(rows))


def curve_grid(profile: Profile) -> Grid:
    """Of a long run, only a few evenly spaced stops, ending with the last."""
    stride = ceil(len(profile.curve) / MAX_STOPS)
    stops = profile.curve[::-stride][::-1] if profile.steps else []
    rows = [(str(s.steps), str(s.elapsed_steps), joules(s.energy_j), percent(s.accuracy)) for s in stops]
    return Grid("Stopping early", ("After step", "Steps elapsed", "Energy", "Accuracy"), list(rows), labels=0)
