"""What a target is: what it is given, what it must do, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from snn_deploy import ir
from snn_deploy.data.preprocessing import Preprocessing
from snn_deploy.integers import IntegerNetwork
from snn_deploy.messages.errors import Blocker, DeployError
from snn_deploy.messages.validation import check_type, described
from snn_deploy.passes.pipeline import Pass
from snn_deploy.plugins.options import Option, declared_options, flag_of
from snn_deploy.plugins.registry import applicable, loading, target_class, target_names
from snn_deploy.targets.savings import Savings
from snn_deploy.targets.streams import Stream, stream_of
from snn_deploy.targets.work import WorkCounter


@dataclass(frozen=True, kw_only=True)
class Job:
    """What to deploy. `graph` is not lowered: a target runs its own `passes`."""

    graph: ir.Graph
    examples: np.ndarray  # a few samples from across the user's data, sample-first
    fixed: IntegerNetwork | None = None  # what `Target.quantise` gave, in any precision but float
    preprocessing: Preprocessing | None = None  # what was done to the data before the model saw it
    original: ir.Graph | None = None  # `graph` with its head and every layer, for an artefact that stores it
    checked_stream: Stream | None = None  # what the model itself showed, in an export that is `stepped`

    @cached_property
    def stream(self) -> Stream:
        """Whether the artefact may be stepped on past `graph.steps`, and if not, why."""
        return self.checked_stream or stream_of(self.graph)

    @property
    def host_readout(self) -> tuple[str, ...]:
        """What the host must still do to the artefact's output, if the target does not compute the head."""
        return self.original.head_words if self.original and not self.graph.head else ()

    @property
    def for_the_host(self) -> dict[str, Any]:
        """`preprocessing` and `host_readout` as JSON, for an artefact's metadata."""
        preprocessing = self.preprocessing.to_dict() if self.preprocessing else None
        return {"preprocessing": preprocessing, "host_readout": list(self.host_readout)}


@dataclass(frozen=True)
class Written:
    """What the user should know about an artefact. `details` goes into the JSON result as it is.

    `notes` are facts; `warnings` are what makes a figure doubtful, and name their layer.
    """

    notes: tuple[str, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


class Target(ABC):
    """A format or a simulator. Register a subclass under the entry-point group `snn_deploy.targets`.

    An attribute with a pydantic `Field` is an option, which users give as a flag or as a keyword:

        bits: Annotated[int, Field(ge=2, le=8, description="The bits of a weight.")] = 8
    """

    precisions: tuple[str, ...] = ("float",)  # the first is the default

    operations: tuple[type[ir.Node], ...] = (
        ir.Input,
        ir.Valid,
        ir.Neuron,
        ir.Integrator,
        ir.Conv,
        ir.Linear,
        ir.MatMul,
        ir.MaxPool,
        ir.AvgPool,
        ir.Affine,
        ir.Add,
        ir.Product,
        ir.Reshape,
        ir.Gather,
        ir.Shift,
        ir.Delay,
        ir.Window,
    )
    """The kinds of node that it is shown. Any other is a blocker, and never reaches its methods."""

    passes: tuple[Pass, ...] = ()
    """What `write` runs on `job.graph`. The core checks each result, so that a fault gets its name."""

    holds_head = False
    """Whether the artefact computes `graph.head`. If not, it gets a graph without, and the host does that."""

    stores_original = False
    """Whether the artefact holds `job.original`. That then has the hints which make it count as the model."""

    savings = Savings()
    """What it makes of cheaper weights. `tune` rounds and prunes to suit."""

    bounded_input = False
    """Whether it relies on `graph.input.levels`, which are then those of the data, and are enforced."""

    @property
    def stepped(self) -> bool:
        """Whether its user calls the artefact once a step. The core then checks `job.stream` on the model."""
        return False

    @property
    def unavailable(self) -> str | None:
        """Why its artefacts cannot be run, and so not checked, on this machine; with the way out."""
        return None

    def __init__(self, **options: Any) -> None:
        """An option that is None, or left out, has its default. Extend this to check options further."""
        declared = declared_options(type(self))
        given = applicable(options, declared, type(self).__name__)
        for name, option in declared.items():
            value = given.get(name)
            setattr(self, name, option.field.default if value is None else _validated(option, value))

    @abstractmethod
    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        """Every layer that the target cannot express, with the reason and the way out."""

    def caveats(self, graph: ir.Graph) -> tuple[str, ...]:
        """What a user should know of how it takes a graph without blockers, as notes."""
        return ()

    def in_precision(self, precision: str) -> "Target":
        """The target whose blockers, caveats and integers apply in that precision."""
        return self

    def float_form(self, graph: ir.Graph) -> ir.Source | None:
        """A form of its own between the graph and a float artefact, which the core then checks too."""
        return None

    def quantise(self, graph: ir.Graph, calibration: np.ndarray, precision: str) -> IntegerNetwork:
        """The network in integers, with scales from a sample-first batch. Float alone needs none."""
        raise NotImplementedError

    @abstractmethod
    def write(self, job: Job, path: Path) -> Written:
        """Write a file or a folder at `path`. The caller makes this atomic."""

    @abstractmethod
    def run(
        self, job: Job, path: Path, batches: Iterable[np.ndarray], record: bool
    ) -> Generator[ir.Trace, None, None]:
        """Read the artefact back and run it, giving one trace a batch, with spikes if `record`."""

    def work(self, job: Job) -> WorkCounter | None:
        """For `profile`, if the artefact has other neurons or synapses than the graph."""
        return None

    def measure(self, job: Job, path: Path) -> Written:
        """Slow work that only an export needs, such as a run on an emulator. Every link has held by now."""
        return Written()


def load_target(name: str, /, **options: Any) -> Target:
    """The installed target `name`, with its `options` checked."""
    kind = target_class(name)
    with loading(name):
        declared = declared_options(kind)
        if clashes := [key for key in declared if hasattr(Target, key)]:
            raise TypeError(f"its option {clashes[0]} has the name of a member of Target")
        return kind(**applicable(options, declared, name))


def working_targets() -> Iterator[tuple[str, Target]]:
    """All that can be loaded, by name, for a message that sends the user to another."""
    for name in target_names():
        with suppress(DeployError):
            yield name, load_target(name)


def _validated(option: Option, value: Any) -> Any:
    check_type(option.name, value, option.field.annotation)  # pydantic alone would take "false" or "8"
    hint: Any = Annotated[option.field.annotation, option.field]
    try:
        return TypeAdapter(hint).validate_python(value.item() if isinstance(value, np.generic) else value)
    except ValidationError as error:
        demand = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise DeployError(f"{flag_of(option.name)} cannot be {described(value)}: {demand}") from None
