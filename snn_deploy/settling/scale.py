"""By what the stored numbers are divided, and whether they are events."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from snn_deploy.data import Batch, Samples
from snn_deploy.data.values import BYTE
from snn_deploy.ir import Signal
from snn_deploy.reading import Ambiguous, Choice, Evidence, Part
from snn_deploy.settling.labels import Rival, best_by_labels

FULL_SCALES = {"int8": 2**7, "int16": 2**15, "uint16": 2**16 - 1}
RAW_STATISTIC = 2  # a mean or a deviation above this is not that of pixels from 0 to 1


def divisor_of(samples: Samples, network: Rival, said_temporal: bool, takes_raw_values: bool) -> Part[float]:
    """`network` is fed `samples` with each divisor that they leave open."""
    if samples.divide_by is not None:
        return Part(samples.divide_by, Evidence.GIVEN)
    if samples.sound and samples.sound.full_scale > 1:
        return _divisor_of_sound(samples, samples.sound.full_scale, network, takes_raw_values)
    if (full_scale := _full_scale(samples)) and not takes_raw_values:
        return _divisor_of_readings(samples, full_scale, network)
    is_byte = samples.dtype == np.uint8 and not samples.temporal
    if not is_byte and (samples.temporal or said_temporal or not samples.values.fills_a_byte):
        return Part(1, Evidence.CONVENTION)
    if takes_raw_values:
        return Part(1, Evidence.MODEL, "it scales or looks up the stored numbers by itself")
    usual = _usual_divisor(samples, said_temporal)
    order = [usual.value, BYTE + 1 - usual.value] if usual else [1, BYTE]
    rivals = [Rival(partial(_divided, network.batches, each), network.output) for each in order]
    if (best := best_by_labels(samples, rivals, first_is_usual=usual is not None)) is not None:
        return Part(order[best], Evidence.LABELS, f"dividing by {order[1 - best]} scores no better")
    if usual:
        return usual
    values = samples.values
    raise Ambiguous(
        f"the data is whole numbers from {values.low:g} to {values.high:g}, stored as {samples.dtype}",
        [
            Choice("the model takes them as they are", {"divide_by": 1}),
            Choice("they are pixels, and the model takes those from 0 to 1", {"divide_by": BYTE}),
        ],
    )


def _divisor_of_sound(
    samples: Samples, full_scale: int, network: Rival, takes_raw_values: bool
) -> Part[float]:
    if takes_raw_values:
        return Part(1, Evidence.MODEL, "it scales or looks up the stored numbers by itself")
    if _has_raw_statistics(samples):
        return Part(1, Evidence.GIVEN, "the mean and deviation are in the stored units")
    rivals = [Rival(partial(_divided, network.batches, each), network.output) for each in (full_scale, 1)]
    if best_by_labels(samples, rivals, first_is_usual=True) == 1:
        return Part(1, Evidence.LABELS, f"dividing by {full_scale} scores no better")
    return Part(full_scale, Evidence.CONVENTION, "sound lies from -1 to 1")


def _full_scale(samples: Samples) -> int | None:
    """That of the stored type, if the values use over half of its bits, and are no 8-bit pixels."""
    if (full_scale := FULL_SCALES.get(samples.dtype.name)) is None or samples.values.fills_a_byte:
        return None
    return full_scale if max(-samples.values.low, samples.values.high) ** 2 > full_scale else None


def _divisor_of_readings(samples: Samples, full_scale: int, network: Rival) -> Part[float]:
    """They may be a sensor's readings, ids, or the pixels of a 16-bit image."""
    rivals = [Rival(partial(_divided, network.batches, each), network.output) for each in (1, full_scale)]
    if best_by_labels(samples, rivals, first_is_usual=True) == 1:
        return Part(full_scale, Evidence.LABELS, "dividing by 1 scores no better")
    return Part(1, Evidence.CONVENTION)


def _has_raw_statistics(samples: Samples) -> bool:
    return any(each is not None and each.max() > RAW_STATISTIC for each in samples.statistics)


def _usual_divisor(samples: Samples, said_temporal: bool) -> Part[float] | None:
    """None where no convention holds, or the data speaks against it."""
    values, in_raw_units = samples.values, _has_raw_statistics(samples)
    if samples.dtype != np.uint8:
        return (
            Part(1, Evidence.GIVEN, "the mean and deviation are in the stored units")
            if in_raw_units
            else None
        )
    if values.binary:
        return Part(1, Evidence.LABELS, "the bytes are all 0 or 1")
    if said_temporal:
        return Part(1, Evidence.CONVENTION, "a series is not divided")
    if values.fills_a_byte and not in_raw_units:
        return Part(BYTE, Evidence.CONVENTION, "8-bit images are divided by 255")
    return None


def _divided(
    batches: Callable[[Samples, int], Iterator[Batch]], divisor: float, samples: Samples, size: int
) -> Iterator[Batch]:
    return batches(samples.divided_by(divisor), size)


def signal_of(samples: Samples, given: Signal | None, has_time: bool) -> Part[Signal]:
    """`samples` have their divisor."""
    if given:
        return Part(given, Evidence.GIVEN)
    if not has_time:
        return Part(Signal.ANALOG, Evidence.CONVENTION, "a static sample is no events")
    if not samples.holds_counts():
        return Part(Signal.ANALOG, Evidence.LABELS, "the values are no counts of events")
    if samples.temporal:
        return Part(Signal.SPIKES, Evidence.FILE, "it holds event recordings")
    return Part(Signal.SPIKES, Evidence.LABELS, "the values are few events a bin")
