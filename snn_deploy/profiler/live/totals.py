"""Adds up the batches of a live count, and warns of what makes the sums doubtful."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from snn_deploy import ir
from snn_deploy.data import distributed
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.profiler.live.dispatch import THROUGH_NUMPY
from snn_deploy.profiler.live.layer_counts import LayerCounts, count_layers
from snn_deploy.profiler.live.measuring import NONZERO
from snn_deploy.profiler.live.timing import TimedRun
from snn_deploy.profiler.result import Unpriced
from snn_deploy.profiler.tally import COLUMNS, Outline, Tally

NOT_TOLD_APART = "the samples of a batch could not be told apart in every layer"
TO_TELL_APART = "the layout and steps, or a batch size of 1"

LayerKey = tuple[str, str, int]
"""A module, a kind of layer, and which of the module's layers of that kind it is."""


@dataclass
class LiveTotals:
    """Sums over samples, except for `by_sample` and `input_rates`, which are as in `Tally`."""

    layers: dict[LayerKey, LayerCounts] = field(default_factory=dict)
    by_sample: list[np.ndarray] = field(default_factory=list)
    input_rates: list[dict[LayerKey, np.ndarray]] = field(default_factory=list)
    samples_by_steps: Counter[int] = field(default_factory=Counter)
    unpriced: Counter[tuple[str, str]] = field(default_factory=Counter)  # as in `ModelCall`
    untraced: Counter[tuple[str, str]] = field(default_factory=Counter)  # as in `BatchRun`
    uncounted_weights: set[tuple[str, str]] = field(default_factory=set)  # as in `ModelCall`
    behind_kernels: set[str] = field(default_factory=set)  # as in `ModelCall`
    activations: int = 0
    active: int = 0
    spiking_input: bool = False
    mixed_samples: bool = False  # those of some batch could not be told apart
    judged_together: bool = False  # and so a count that depends on which samples are binary is not known
    carried_state: bool = False  # some batch took several calls

    def add(self, run: TimedRun) -> None:
        earlier, by_sample = Counter[tuple[str, str]](), np.zeros((len(COLUMNS), 1), np.int64)
        self.input_rates.append({})
        for layer in count_layers(run):
            by_sample = by_sample + layer.columns
            self.judged_together |= layer.partly_binary and run.axis is None and run.samples > 1
            self._add_layer(key := (layer.path, layer.kind, earlier[layer.path, layer.kind]), layer)
            if layer.input_rates is not None:
                self.input_rates[-1][key] = np.broadcast_to(layer.input_rates, run.samples)
            earlier[layer.path, layer.kind] += 1
        self.by_sample.append(np.broadcast_to(by_sample, (len(COLUMNS), run.samples)))
        self.samples_by_steps[run.steps] += run.samples
        self.untraced += run.untraced
        if all(call.returns_no_data for call in run.calls):
            self.behind_kernels.update(path for path, _ in run.untraced)
        self.spiking_input |= run.spiking_input
        self.mixed_samples |= run.axis is None
        self.carried_state |= len(run.calls) > 1
        for call in run.calls:
            self.unpriced += call.unpriced
            self.uncounted_weights |= call.uncounted_weights
            self.behind_kernels |= call.behind_kernels
            self.activations += call.activations
            self.active += call.active
        self._add_activations(run)

    def _add_activations(self, run: TimedRun) -> None:
        """Of a neuron's thresholds on one side, the one that is passed most often includes the others."""
        active = Counter[object]()
        for index, record in enumerate(run.records):
            if record.site.kind == "neuron" and record.measured:
                further = run.further_thresholds
                shared = record.site in further or record.site in further.values()
                side = (record.potential, record.below_threshold) if shared else index
                active[side] = max(active[side], int(record.measured.any_split[0, NONZERO].sum()))
                self.activations += 0 if record.site in further else record.dense
        self.active += active.total()

    def _add_layer(self, key: LayerKey, layer: LayerCounts) -> None:
        if key not in self.layers:
            self.layers[key] = LayerCounts(layer.path, layer.kind, np.zeros((len(COLUMNS), 1), np.int64))
        self.layers[key].add(layer)

    def over_all_ranks(self) -> "LiveTotals":
        merged = LiveTotals(by_sample=distributed.unshard(self.by_sample))
        merged.input_rates = distributed.unshard(self.input_rates)
        for shard in distributed.gather(replace(self, by_sample=[], input_rates=[])):
            for key, layer in shard.layers.items():
                merged._add_layer(key, layer)
            merged.samples_by_steps += shard.samples_by_steps
            merged.unpriced += shard.unpriced
            merged.uncounted_weights |= shard.uncounted_weights
            merged.behind_kernels |= shard.behind_kernels
            merged.untraced += shard.untraced
            merged.activations += shard.activations
            merged.active += shard.active
            merged.spiking_input |= shard.spiking_input
            merged.mixed_samples |= shard.mixed_samples
            merged.judged_together |= shard.judged_together
            merged.carried_state |= shard.carried_state
        return merged

    def outline_and_tally(self, samples: int | None, notes: list[str]) -> tuple[Outline, Tally]:
        """`samples`, if given, overrides the number that the model's inputs showed."""
        if not (seen := self.samples_by_steps.total()):
            raise DeployError(
                "the model was never called, so there is nothing to count; call model(x), not forward"
            )
        self._refuse_missing_synapses()
        if paths := ", ".join(dict.fromkeys(path for path, _ in self.untraced)):
            notes = [*notes, f"The weights of {paths} read only constants, and are in no total."]
        samples, layers = samples or seen, list(self.layers.values())
        names, in_module = ir.Names(), Counter(layer.path for layer in layers)
        wanted = [each.path if in_module[each.path] == 1 else f"{each.path}.{each.kind}" for each in layers]
        named = list(zip(layers, map(names.fresh, wanted), strict=True))
        neurons = {site: name for each, name in named for site in each.sites}
        rows = {key: row for row, key in enumerate(self.layers)}
        outline = Outline(
            layers=[each.outline(samples, name, neurons) for each, name in named],
            steps=self._steps(samples),
            counted_on="model",
            spiking_input=self.spiking_input,
            notes=tuple(notes),
            unpriced=[
                Unpriced(path=path, operation=operation, elements=elements / samples)
                for (path, operation), elements in (self.unpriced + self.untraced).items()
            ],
        )
        if self.judged_together:
            why = f"{NOT_TOLD_APART}; give {TO_TELL_APART}"
            note = f"There is no count under paper or neurobench, which judge each sample, since {why}."
            outline = replace(outline, conventions=("events", "sop"), why_no_others=why, notes=(*notes, note))
        columns = np.array([layer.columns[:, 0] for layer in layers], np.int64).reshape(-1, len(COLUMNS))
        tally = Tally(
            by_step=columns.T[:, :, None],
            chances=np.array([layer.neuron_steps for layer in layers], np.int64),
            correct=np.zeros(0, np.int64),
            samples=samples,
            activations=self.activations,
            active=self.active,
            by_sample=self.by_sample if samples == seen and not self.mixed_samples else [],
            input_rates=[{rows[key]: rates for key, rates in batch.items()} for batch in self.input_rates],
        )
        self._warn_of_samples(samples, outline.steps)
        self._warn_of_layers(outline)
        self._warn_of_unpriced(samples)
        return outline, tally

    def _steps(self, samples: int) -> int:
        """T. The caller's number of `samples` may show that the calls were misread."""
        seen = self.samples_by_steps.total()
        sample_steps = sum(steps * count for steps, count in self.samples_by_steps.items())
        # Without a reset, each sample looks like more steps; without a state, each step like a sample.
        never_reset = seen < samples and self.carried_state and sample_steps % samples == 0
        stateless = seen % samples == 0 and sample_steps == seen
        if seen != samples and not (never_reset or stateless or self.mixed_samples):
            raise DeployError(
                f"the calls showed {seen:,} samples, not {samples:,}, as when a loop drops a batch or runs "
                "several epochs; leave out samples"
            )
        return max(round(sample_steps / (samples if never_reset or stateless else seen)), 1)

    def _refuse_missing_synapses(self) -> None:
        """Work without weights is free under every convention. Work with them would be missing from it."""
        leaving = [path for path, operation in self.unpriced if operation == THROUGH_NUMPY]
        if leaving and (paths := ", ".join(dict.fromkeys(path for path, _ in self.untraced))):
            raise DeployError(
                f"{leaving[0]} hands the data to NumPy, so the work of {paths} cannot be counted; "
                "write that part in PyTorch, or apply it to the data beforehand"
            )
        if self.uncounted_weights:
            path, operation = min(self.uncounted_weights)
            raise DeployError(
                f"{path} applies weights with {operation}, which has no counting rule, so every total would "
                "be too low; write it with linear layers, convolutions or matrix products"
            )
        if self.behind_kernels:
            raise DeployError(
                f"the weights of {', '.join(sorted(self.behind_kernels))} read what a kernel outside PyTorch "
                "made, so their work cannot be counted; use the layers' PyTorch backend, or register the "
                "kernel with torch.library"
            )

    def _warn_of_samples(self, samples: int, steps: int) -> None:
        lengths = self.samples_by_steps
        if (seen := lengths.total()) != samples:
            warn(
                f"The calls showed {seen:,} samples, not {samples:,}. All their work is divided by "
                f"{samples:,}, as you said, and so T is {steps}. "
                "If calls were steps, a static first layer is counted at each."
            )
        elif len(lengths) > 1:
            warn(f"The batches ran {min(lengths)} to {max(lengths)} steps; T is their mean.")
        if self.mixed_samples:
            warn(f"There is no spread, since {NOT_TOLD_APART}. Give {TO_TELL_APART}.")

    def _warn_of_layers(self, outline: Outline) -> None:
        layers = self.layers.values()
        if paths := _paths(layer for layer in layers if layer.whole_as_analog):
            warn(
                f"The input of {paths} holds only whole numbers, but showed no time steps, and so counts "
                "as analog; input_kind says which it is, and temporal whether equal frames are a series."
            )
        if not any(layer.weighted for layer in outline.layers):
            warn("No convolution or matrix product met the data. What runs outside PyTorch is not counted.")
        fired = [(layer, layer.columns[COLUMNS.index("spikes"), 0]) for layer in layers if layer.neurons]
        if paths := _paths(layer for layer, spikes in fired if spikes == 0):
            warn(f"No neuron of {paths} fired. Check the weights and the scale of the input.")
        if paths := _paths(layer for layer, spikes in fired if spikes == layer.neuron_steps):
            warn(f"Every neuron of {paths} fired at every step. Check the scale of the input.")

    def _warn_of_unpriced(self, samples: int) -> None:
        for (path, operation), elements in self.unpriced.items():
            size = f"{elements / samples:,.0f} values a sample"
            if operation == THROUGH_NUMPY:
                warn(f"{path} hands {size} to NumPy. What is computed there is in no total.")
            else:
                warn(
                    f"{path} calls {operation} on {size}. "
                    "There is no counting rule for it, so it is in no total."
                )


def _paths(layers: Iterable[LayerCounts]) -> str:
    return ", ".join(dict.fromkeys(layer.path for layer in layers))
