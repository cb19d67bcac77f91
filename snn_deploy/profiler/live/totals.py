"""Adds up the runs of a model, and gives them the form that a summary takes."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from snn_deploy import distributed, ir
from snn_deploy.diagnostics import warn
from snn_deploy.errors import DeployError
from snn_deploy.profiler.live.batch_run import WEIGHTED, BatchRun
from snn_deploy.profiler.live.records import CountRow
from snn_deploy.profiler.outline import LayerOutline, Outline
from snn_deploy.profiler.result import Unpriced
from snn_deploy.profiler.tally import COLUMNS, Tally

Key = tuple[str, str, int]
"""A module, a kind of layer, and which of its layers of that kind."""


@dataclass
class LiveTotals:
    """Sums over samples. `by_sample` is [column, sample] for each run; one that was pooled has one sample."""

    columns: dict[Key, np.ndarray] = field(default_factory=dict)
    sums: dict[Key, Counter[str]] = field(default_factory=dict)
    unpriced: Counter[tuple[str, str]] = field(default_factory=Counter)
    totals: Counter[str] = field(default_factory=Counter)
    unfollowed: set[str] = field(default_factory=set)
    lengths: set[int] = field(default_factory=set)  # the numbers of steps that runs had
    by_sample: list[np.ndarray] = field(default_factory=list)

    def add(self, run: BatchRun) -> None:
        seen, whole = Counter[tuple[str, str]](), np.zeros((len(COLUMNS), 1), np.int64)
        for charge in run.charges():
            self._book(
                (charge.path, charge.kind, seen[charge.path, charge.kind]), charge.columns.sum(1), charge.sums
            )
            seen[charge.path, charge.kind] += 1
            whole = whole + charge.columns
        self.by_sample.append(
            whole if run.axis is None else np.broadcast_to(whole, (len(whole), run.samples))
        )
        self.totals.update(
            samples=run.samples,
            steps=run.steps * run.samples,
            pooled=run.axis is None,
            spiking=run.spiking_input,
            chained=len(run.calls) > 1,
        )
        self.unfollowed |= run.unfollowed
        self.lengths.add(run.steps)
        for call in run.calls:
            self.unpriced += call.unpriced
            self.totals.update(activations=call.activations, active=call.active)
            for record in (record for record in call.records if record.site.kind == "neuron"):
                pooled = record.counts[-1]
                assert pooled is not None
                self.totals.update(activations=record.dense, active=int(pooled[CountRow.NONZERO, 0]))

    def _book(self, key: Key, columns: np.ndarray, sums: Counter[str]) -> None:
        self.columns[key] = self.columns.get(key, 0) + columns
        self.sums.setdefault(key, Counter()).update(sums)

    def over_all_ranks(self) -> "LiveTotals":
        merged = LiveTotals(by_sample=distributed.unshard(self.by_sample))
        for shard in distributed.gather(replace(self, by_sample=[])):
            for key, columns in shard.columns.items():
                merged._book(key, columns, shard.sums[key])
            merged.unpriced += shard.unpriced
            merged.totals.update(shard.totals)
            merged.unfollowed |= shard.unfollowed
            merged.lengths |= shard.lengths
        return merged

    def outline_and_tally(self, samples: int | None, notes: list[str]) -> tuple[Outline, Tally]:
        """`samples`, if given, overrides the number that the model's inputs showed."""
        totals, seen = self.totals, self.totals["samples"]
        if not seen:
            raise DeployError(
                "the model was never called, so there is nothing to count; call model(x), not forward"
            )
        samples = samples or seen
        # Without a state, each step looks like a sample; without a reset, each sample looks like more steps.
        unreset = seen < samples and totals["chained"] > 0 and totals["steps"] % samples == 0
        stepped = unreset or (seen % samples == 0 and totals["steps"] == seen)
        names, alone = ir.Names(), Counter(path for path, _, _ in self.columns)
        layers = [
            _outline(names.fresh(path if alone[path] == 1 else f"{path}.{kind}"), path, kind, sums, samples)
            for (path, kind, _), sums in self.sums.items()
        ]
        outline = Outline(
            layers=layers,
            steps=max(round(totals["steps"] / (samples if stepped else seen)), 1),
            counted_on="model",
            spiking_input=totals["spiking"] > 0,
            notes=tuple(notes),
            unpriced=[
                Unpriced(path=p, operation=name, elements=n / samples)
                for (p, name), n in self.unpriced.items()
            ],
        )
        columns = np.array(list(self.columns.values()), np.int64).reshape(-1, len(COLUMNS))
        tally = Tally(
            by_step=columns.T[:, :, None],
            chances=np.array([sums["chances"] for sums in self.sums.values()], np.int64),
            correct=np.zeros(0, np.int64),
            samples=samples,
            activations=totals["activations"],
            active=totals["active"],
            by_sample=self.by_sample if samples == seen and not totals["pooled"] else [],
        )
        self._warn(outline, tally)
        return outline, tally

    def _warn(self, outline: Outline, tally: Tally) -> None:
        if (seen := self.totals["samples"]) != tally.samples:
            warn(
                f"The calls showed {seen:,} samples, not {tally.samples:,}. All their work is divided by "
                f"{tally.samples:,}, with T taken as {outline.steps}. That is wrong if the loop dropped "
                "a batch or ran several epochs. If calls were steps, a static first layer is counted at each."
            )
        elif len(self.lengths) > 1:
            warn(f"The batches ran {min(self.lengths)} to {max(self.lengths)} steps; T is their mean.")
        if self.unfollowed:
            warn(
                f"The weights of {', '.join(sorted(self.unfollowed))} met values that no PyTorch call "
                "made from the data, and are in no total. That is right for constants, and too low after "
                "NumPy or a custom kernel, such as a neuron's CuPy backend."
            )
        if paths := [path for (path, _, _), sums in self.sums.items() if sums["whole_as_analog"]]:
            warn(
                f"The input of {', '.join(dict.fromkeys(paths))} holds only whole numbers, but showed no "
                "time steps, and so counts as analog; input_kind says which it is."
            )
        if self.totals["pooled"]:
            warn(
                "The samples of a batch could not be told apart in every layer, so there is no spread, "
                "and paper and neurobench judge each batch as a whole. "
                "Give the layout and steps, or a batch size of 1."
            )
        if not any(layer.weighted for layer in outline.layers):
            warn("No convolution or matrix product met the data. What runs outside PyTorch is not counted.")
        spikes = tally.by_step[COLUMNS.index("spikes"), :, 0]
        for text, holds in (
            ("No neuron of {} fired. Check the weights and the scale of the input.", spikes == 0),
            (
                "Every neuron of {} fired at every step. Check the scale of the input.",
                spikes == tally.chances,
            ),
        ):
            if paths := [
                layer.path
                for layer, true in zip(outline.layers, holds, strict=True)
                if true and layer.neurons
            ]:
                warn(text.format(", ".join(dict.fromkeys(paths))))
        for each in outline.unpriced:
            warn(
                f"{each.path} calls {each.operation} on {each.elements:,.0f} values a sample. "
                "There is no counting rule for it, so it is in no total."
            )


def _outline(name: str, path: str, kind: str, sums: Counter[str], samples: int) -> LayerOutline:
    return LayerOutline(
        name=name,
        path=path,
        kind=kind,
        neurons=round(sums["neurons"] / samples),
        weighted=kind in WEIGHTED,
        static=sums["static"] > 0,
        takes_spikes=sums["takes_spikes"] > 0,
        takes_events=sums["takes_events"] > 0,
        dense=round(sums["dense"] / samples),
        connections=round(sums["connections"] / samples),
        without_spikes={
            each: sums[f"rival_{each}"] / samples for each in ("mac", "bias_adds", "elementwise")
        },
    )
