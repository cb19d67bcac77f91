"""The reading of data for a network that is a graph already."""

from dataclasses import replace

from snn_deploy import ir
from snn_deploy.data import Samples
from snn_deploy.data.feeding import preprocessing_for
from snn_deploy.reading import Evidence, Part, Reading


def with_reading(graph: ir.Graph, samples: Samples | None) -> ir.Graph:
    applied = preprocessing_for(graph, samples) if samples else None
    source = Evidence.MODEL if graph.source else Evidence.FILE
    mean, std = (applied.mean, applied.std) if applied else (None, None)
    reading = Reading(
        stored_as=Part(samples.dtype.name if samples else None, Evidence.FILE),
        time_axis=Part(1 if graph.temporal else None, source),
        divide_by=Part(applied.divisor if applied else 1, Evidence.CONVENTION),
        mean=Part(None, Evidence.CONVENTION)
        if mean is None
        else Part(tuple(mean.ravel().tolist()), Evidence.GIVEN),
        std=Part(None, Evidence.CONVENTION)
        if std is None
        else Part(tuple(std.ravel().tolist()), Evidence.GIVEN),
        shape=Part(graph.sample_shape, source),
        input_kind=Part(graph.input.signal.value, Evidence.CONVENTION),
        layout=Part(graph.layout.value, source),
        steps=Part(graph.steps, source),
    )
    return replace(graph, reading=reading)
