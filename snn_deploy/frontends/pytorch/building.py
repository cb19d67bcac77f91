"""Make the graph of one recording."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.errors import Refusal
from snn_deploy.frontends.pytorch.alignment import Layer, NotRepeated, TapSum, When
from snn_deploy.frontends.pytorch.assembly import Assembly
from snn_deploy.frontends.pytorch.feeding import ASK_FOR_STEPS, Example, Feeding
from snn_deploy.frontends.pytorch.forms import is_zero, same
from snn_deploy.frontends.pytorch.harness import Harness
from snn_deploy.frontends.pytorch.program import Blocked
from snn_deploy.frontends.pytorch.recording import Recording
from snn_deploy.frontends.pytorch.rolling import Roller
from snn_deploy.frontends.pytorch.series import Placement, Split
from snn_deploy.frontends.pytorch.source import Comparison, TorchSource
from snn_deploy.ir import Layout


class Builder:
    def __init__(
        self, harness: Harness, feeding: Feeding, example: Example, recording: Recording, steps: int
    ) -> None:
        self._harness, self._feeding, self._example, self._recording = harness, feeding, example, recording
        self._program, self._steps = recording.recorder.program, steps

    def build(self, returned: ir.Shape, samples: int) -> tuple[ir.Graph, TorchSource]:
        roller = Roller(self._program, self._steps, self._input())
        blockers = list(self._recording.recorder.branches)
        try:
            output_layout, readout, shape, mix = self._output(roller, returned, samples)
            roller.wire_neurons()
            if not roller.blockers:
                output = Layer(self._program.root, len(self._program.ops), shape, None, {}, [mix], [shape])
                assembly = Assembly(output, self._steps)
        except Blocked as blocked:
            roller.note(blocked, self._program.root)
        if roller.blockers or blockers:
            raise Refusal("be captured", blockers + roller.survey(self._recording.output))
        graph = ir.Graph(
            nodes=tuple(assembly.nodes),
            output=assembly.made[output].name,
            steps=self._steps,
            readout=readout,
            layout=self._feeding.layout,
            output_layout=output_layout if readout is ir.Readout.STEPS else Layout.TIME_BATCH,
        )
        neurons = {
            node.name: (
                node.shape,
                [
                    Comparison(op.settings["comparison"], op.shape, op.settings["inverted"])
                    for op in layer.spikes
                ],
            )
            for layer, node in assembly.made.items()
            if layer.spikes and all("comparison" in op.settings for op in layer.spikes)
        }
        read_shape = graph.read_out(np.empty((self._steps, 1, *shape), bool)).shape[1:]
        source = TorchSource(self._harness, self._feeding, output_layout, read_shape, neurons)
        return replace(graph, source=source), source

    def _input(self) -> Placement:
        example, has_time = self._example, self._feeding.layout is not Layout.BATCH
        fields = {"signal": example.signal, "static": not example.temporal}
        layer = Layer(
            "input",
            0,
            example.batch.shape[1 + example.temporal :] or (1,),
            ir.Input,
            fields,
            static=not has_time,
        )
        return Placement(layer, Split(1, self._steps) if has_time else When.ALWAYS)

    def _output(
        self, roller: Roller, returned: ir.Shape, samples: int
    ) -> tuple[Layout, ir.Readout, ir.Shape, TapSum]:
        output, steps = self._recording.output, self._steps
        cause = NotRepeated(
            self._program.root,
            f"returns shape {returned} for {samples} samples, so it has no batch axis. {ASK_FOR_STEPS}",
        )
        for layout, shape in _outputs_with_time(returned, samples, steps):
            try:
                split = Split(prod(shape) if layout is Layout.TIME_LAST else 1, steps)
                return layout, ir.Readout.STEPS, shape, roller.per_step(output, split)
            except NotRepeated as failure:
                cause = failure
        if returned[:1] != (samples,):
            raise cause
        when, mix = roller.over_time(output)
        readout = ir.Readout.LAST if when == steps - 1 > 0 else ir.Readout.MEAN
        weight = mix.common_weight()
        if (
            when is When.MEAN
            and weight is not None
            and same(weight, float(steps))
            and all(map(is_zero, mix.constants))
        ):
            mix.factor_out(weight)
            readout = ir.Readout.SUM
        return Layout.BATCH, readout, returned[1:] or (1,), mix


def _outputs_with_time(returned: ir.Shape, samples: int, steps: int) -> Iterator[tuple[Layout, ir.Shape]]:
    if returned[:2] == (steps, samples):
        yield Layout.TIME_BATCH, returned[2:] or (1,)
    elif returned[:1] == (steps * samples,) and steps > 1:
        yield Layout.MERGED, returned[1:] or (1,)
    elif len(returned) > 2 and returned[:2] == (samples, steps):
        yield Layout.BATCH_TIME, returned[2:]
    if len(returned) > 2 and (returned[0], returned[-1]) == (samples, steps) and steps > 1:
        yield Layout.TIME_LAST, returned[1:-1]
