"""A graph or a model as scoring sees it: the axes of its output, and how to run it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from snn_deploy import ir
from snn_deploy.data import Batch, Samples
from snn_deploy.data.feeding import checked_batches
from snn_deploy.engine.batching import default_batch_size
from snn_deploy.engine.fastest import fastest_engine


@dataclass(frozen=True)
class Output:
    """One sample's output, and what the model shows of its time. `time_is_known` also if it has none."""

    shape: ir.Shape
    time_axis: int | None = None
    time_is_known: bool = False
    time_last: bool = False  # in the model's input

    @classmethod
    def guessed(cls, shape: ir.Shape, steps: int, layout: ir.Layout) -> "Output":
        """An axis as long as the steps is taken for them."""
        time_last = layout is ir.Layout.TIME_LAST
        ends = ((len(shape) - 1, 0) if time_last else (0, len(shape) - 1)) if len(shape) > 1 else ()
        return cls(shape, next((axis for axis in ends if shape[axis] == steps), None), time_last=time_last)

    @classmethod
    def of(cls, graph: ir.Graph) -> "Output":
        shape = graph.output_shape
        if graph.head:
            return cls.guessed(shape, graph.steps, graph.layout)
        if graph.readout is not ir.Readout.STEPS:
            return cls(shape, None, True)
        return cls(shape, len(shape) - 1 if graph.output_layout is ir.Layout.TIME_LAST else 0, True)

    @property
    def time_fits_both_axes(self) -> bool:
        """As where there are as many classes as steps. Neither axis is then the usual one."""
        is_guessed = self.time_axis is not None and not self.time_is_known
        return is_guessed and len(self.shape) == 2 and self.shape[0] == self.shape[1]

    def step_axes(self) -> list[tuple[int, ...]]:
        """Each set of axes that may be the steps, the usual one first. The others hold the values."""
        long = [axis for axis, size in enumerate(self.shape) if size > 1]
        time = () if self.time_axis is None else (self.time_axis,)
        class_axes = [axis for axis in long if not (self.time_is_known and axis in time)]
        class_axes = class_axes if self.time_last else class_axes[::-1]
        one_holds_classes = [tuple(other for other in long if other != axis) for axis in class_axes]
        is_series_of_rows = len(long) == 2 and not time and not self.time_is_known  # as after a warm-up
        found = [*one_holds_classes, time] if is_series_of_rows else [time, *one_holds_classes]
        found += [] if self.time_is_known else [()]
        return list(dict.fromkeys(tuple(axis for axis in axes if axis in long) for axes in found))


@dataclass(frozen=True)
class Runnable:
    """`batches` reads data as the network takes it, and `run` gives its output, sample axis first."""

    output: Output
    batches: Callable[[Samples, int], Iterator[Batch]]
    run: Callable[[np.ndarray], np.ndarray]

    @classmethod
    def of(cls, graph: ir.Graph) -> "Runnable":
        def run(x: np.ndarray) -> np.ndarray:
            engine, size = fastest_engine(graph), default_batch_size(graph)
            return np.concatenate([engine.trace(x[at : at + size]).output for at in range(0, len(x), size)])

        return cls(Output.of(graph), lambda samples, size: checked_batches(graph, samples, size), run)
