"""A record of what is done to the data before the model sees it, so that an export can state it."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat, JsonValue, TypeAdapter

from snn_deploy.data.values import BYTE
from snn_deploy.ir import Shape
from snn_deploy.ir.graph import StoredInput


@dataclass(frozen=True)
class EventBins:
    """Events are counted in bins of `microseconds`, or without that in equal bins of each recording."""

    microseconds: float | None
    from_first_event: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class Preprocessing:
    """The fields are in the order in which they apply. An artefact's user must do the same to its input.

    `frame` is the shape of one step after any move of the channels. `mean` and `std` broadcast against it.
    """

    frame: Shape
    stored_as: str | None = None
    event_bins: EventBins | None = None
    time_axis: int = 1  # of the stored data, whose samples are on axis 0
    channels_moved_first: bool = False
    divisor: float = 1
    mean: np.ndarray | None = None
    std: np.ndarray | None = None

    def instructions(self) -> list[str]:
        """Each operation as an imperative phrase. There are none if the model takes the data as it is."""
        phrases = []
        if bins := self.event_bins:
            start = "the first event" if bins.from_first_event else "time 0"
            if bins.microseconds is None:
                phrases.append(f"count the events in equal bins from {start} to the last event")
            else:
                phrases.append(f"count the events in bins of {bins.microseconds:.10g} us from {start}")
        if self.time_axis != 1:
            phrases.append(
                f"take the steps from axis {self.time_axis} of the data, as stored with its samples"
            )
        if self.channels_moved_first:
            phrases.append(f"move the channels from the last axis to the first, giving {self._frame_text}")
        if self.divisor != 1:
            phrases.append(f"divide by {self.divisor:.10g}")
        if self.mean is not None:
            phrases.append(f"subtract the mean {self._listed(self.mean)}")
        if self.std is not None:
            phrases.append(f"divide by the standard deviation {self._listed(self.std)}")
        return phrases

    def to_dict(self) -> dict[str, Any]:
        return {
            "stored_as": self.stored_as,
            "event_bins": vars(self.event_bins) if self.event_bins else None,
            "time_axis": self.time_axis,
            "channels_moved_first": self.channels_moved_first,
            "frame": list(self.frame),
            "divisor": self.divisor,
            "mean": None if self.mean is None else self.mean.tolist(),
            "std": None if self.std is None else self.std.tolist(),
        }

    @property
    def _frame_text(self) -> str:
        return " x ".join(map(str, self.frame))

    def _listed(self, values: np.ndarray) -> str:
        text = ", ".join(map(str, values.ravel()))
        if values.size == 1:
            return text
        axis = "first" if values.ndim == len(self.frame) else "last"
        return f"({text}) along the {axis} axis of {self._frame_text}"


_NUMBERS = TypeAdapter(Annotated[tuple[FiniteFloat, ...], Field(min_length=1)])


def _flattened(values: JsonValue) -> tuple[float, ...] | None:
    return None if values is None else _NUMBERS.validate_python(np.ravel(np.array(values)).tolist())


def _checked(values: JsonValue) -> JsonValue:
    """They keep their nesting, which says along which axis they apply."""
    _flattened(values)
    return values


class StoredPreprocessing(BaseModel):
    """What a reader needs of `Preprocessing.to_dict`, as an export's metadata holds it."""

    model_config = ConfigDict(extra="allow")

    stored_as: str | None = None
    event_bins: EventBins | None = None
    time_axis: Annotated[int, Field(ge=1)] = 1
    divisor: Annotated[FiniteFloat, Field(gt=0)] = 1
    mean: Annotated[JsonValue, AfterValidator(_checked)] = None
    std: Annotated[JsonValue, AfterValidator(_checked)] = None

    def stored_input(self) -> StoredInput:
        bins = self.event_bins
        return StoredInput(
            why="the file was exported",
            stored_as=self.stored_as or ("uint8" if self.divisor == BYTE else None),  # older files lack it
            time_axis=self.time_axis,
            divisor=self.divisor,
            mean=_flattened(self.mean),
            std=_flattened(self.std),
            event_bins=(bins.microseconds, bins.from_first_event) if bins else None,
        )
