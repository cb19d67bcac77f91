"""From a recording to the count of its events at each step and place."""

import re
from dataclasses import dataclass
from decimal import Decimal
from math import isclose, prod

import numpy as np

from snn_deploy.data.arrays import MAX_SAMPLE_BYTES
from snn_deploy.data.events.recording import MAX_MICROSECONDS, MICROSECONDS, Recording
from snn_deploy.ir import Shape
from snn_deploy.ir.validity import check_steps
from snn_deploy.messages.errors import DeployError

_UNITS = MICROSECONDS | {"µs": 1, "μs": 1}


def bin_microseconds(width: str | float) -> float:
    """From text with a unit, or a number of seconds."""
    text = width if isinstance(width, str) else f"{width}s"
    match = re.fullmatch(rf"(\d*\.?\d+(?:e[-+]?\d{{1,3}})?) *({'|'.join(_UNITS)})", text.strip().lower())
    if match is None or not 1 <= (length := Decimal(match[1]) * _UNITS[match[2]]) <= MAX_MICROSECONDS:
        raise DeployError(f"--bin must be a time of at least 1us with its unit, such as 1ms, not {text!r}")
    is_rounded = not isinstance(width, str) and isclose(length, round(length), rel_tol=1e-7)  # as in float32
    return float(round(length) if is_rounded else length)


@dataclass(frozen=True)
class Binning:
    """`width` is in microseconds; without one, each recording is cut into `steps` equal bins."""

    sensor: Shape
    steps: int
    width: float | None
    from_first_event: bool
    time_unit: str | None = None

    def __post_init__(self) -> None:
        check_steps(self.steps)
        if self.time_unit not in (None, *MICROSECONDS):
            raise DeployError(f"--time-unit is s, ms or us, not {self.time_unit!r}")
        if not 1 <= len(self.sensor) <= 3 or min(self.sensor) < 1:
            raise DeployError(
                f"--sensor is polarities,height,width, or channels as in 700; not {self.sensor}"
            )
        if 4 * self.steps * prod(self.sensor) > MAX_SAMPLE_BYTES:
            raise DeployError(
                f"{self.steps:,} steps of a sensor of {self.sensor} are over the limit of "
                f"{MAX_SAMPLE_BYTES >> 30} GiB a sample; use fewer --steps"
            )

    def frames(self, recording: Recording) -> np.ndarray:
        steps, places = self.steps_of(recording), self._places(recording)
        kept = steps < self.steps
        counts = np.zeros(self.steps * prod(self.sensor), np.int32)
        np.add.at(counts, steps[kept] * prod(self.sensor) + places[kept], np.int32(1))
        return counts.reshape(self.steps, *self.sensor)

    def steps_of(self, recording: Recording) -> np.ndarray:
        """The step of each event; `steps` for one that comes too late."""
        times = recording.microseconds(self.time_unit)
        if times.size and self.from_first_event:
            times = times - times.min()
        if times.min(initial=0) < 0:
            raise DeployError(f"{recording.name} has an event before time 0; give --from-first-event")
        if self.width is not None:
            return np.minimum(times // self.width, self.steps).astype(np.int64)
        duration = times.max(initial=0) or 1
        return np.minimum(times * self.steps // duration, self.steps - 1).astype(np.int64)

    def _places(self, recording: Recording) -> np.ndarray:
        places = np.zeros(len(recording.t), np.int64)
        for axis, values, size in self._axes(recording):
            on_sensor = (values >= 0) & (values < size) & (values == np.floor(values))
            if (outside := values[~on_sensor]).size:
                raise DeployError(
                    f"{recording.name} has an event at {axis} = {outside[0]}, outside the sensor "
                    f"{','.join(map(str, self.sensor))}, whose {axis} is whole, from 0 to {size - 1}; "
                    "--sensor is polarities,height,width, and plain rows are (x, y, t, p)"
                )
            places = places * size + values.astype(np.int64)
        return places

    def _axes(self, recording: Recording) -> list[tuple[str, np.ndarray, int]]:
        """A sensor with no axis for polarity counts both polarities together."""
        *outer, width = self.sensor
        axes = [("x", recording.x, width)]
        if recording.y is not None:
            axes.insert(0, ("y", recording.y, outer.pop() if outer else 1))
        elif outer[1:] == [1]:  # Tonic gives audio a height of 1
            outer.pop()
        if len(outer) > 1 or (prod(outer) > 1 and recording.p is None):
            missing = "y" if len(outer) > 1 else "p"
            raise DeployError(f"{recording.name} has no {missing}, which a sensor of {self.sensor} needs")
        if outer and recording.p is not None:
            polarity = np.where(recording.p == -1, 0, recording.p)
            if outer == [1] and len(np.unique(polarity)) == 1:  # Tonic marks a lone polarity with 1
                return axes
            axes.insert(0, ("p", polarity, outer[0]))
        return axes
