"""What an export target is, and how targets are found."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import numpy as np

from snn_deploy import ir
from snn_deploy.data.preprocessing import Preprocessing
from snn_deploy.integers import IntegerNetwork, QuantisedLayer, Rounding
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import Blocker, DeployError
from snn_deploy.passes.pipeline import FOLD, LOWER_SHIFTS, TO_STREAM, Condition, Pass, run_passes
from snn_deploy.registry import ENTRY_POINTS, target_names

__all__ = [
    "FOLD",
    "LOWER_SHIFTS",
    "TO_STREAM",
    "Blocker",
    "Condition",
    "IntegerNetwork",
    "Job",
    "Pass",
    "Preprocessing",
    "QuantisedLayer",
    "Rounding",
    "Target",
    "Written",
    "run_passes",
    "warn",
]

DEFAULT_INTEGERS = "loihi2"  # the target that quantises for one that has no integers of its own


@dataclass(frozen=True, kw_only=True)
class Job:
    """What to deploy. `graph` is not lowered: a target runs its own `passes`."""

    graph: ir.Graph
    examples: np.ndarray  # a few samples of the user's data, sample-first
    fixed: IntegerNetwork | None = None  # what `Target.quantise` gave, in any precision but float
    streaming: bool = False
    stock: bool = False  # use only the simulator's own models
    chip: Path | None = None  # a chip description in place of the default one
    dt: float | None = None
    name: str | None = None  # the prefix of generated code
    preprocessing: Preprocessing | None = None  # what was done to the data before the model saw it
    original: ir.Graph | None = None  # `graph` with its head and every layer, for an artefact that stores it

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
    """A format or a simulator. Register a subclass under the entry-point group `snn_deploy.targets`."""

    precisions: tuple[str, ...] = ("float",)  # the first is the default
    options: tuple[str, ...] = ()  # the optional fields of `Job` that the target heeds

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

    bounded_input = False
    """Whether it relies on `graph.input.levels`, which are then those of the data, and are enforced."""

    @abstractmethod
    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        """Every layer that the target cannot express, with the reason and the way out."""

    def float_form(self, graph: ir.Graph) -> ir.Source | None:
        """A form of its own between the graph and a float artefact, which the core then checks too."""
        return None

    def quantise(self, graph: ir.Graph, calibration: np.ndarray, precision: str) -> IntegerNetwork:
        """The network in integers, with scales from a sample-first batch. By default they are Loihi's."""
        return load_target(DEFAULT_INTEGERS).quantise(graph, calibration, precision)

    @abstractmethod
    def write(self, job: Job, path: Path) -> Written:
        """Write a file or a folder at `path`. The caller makes this atomic."""

    @abstractmethod
    def run(
        self, job: Job, path: Path, batches: Iterable[np.ndarray], record: bool
    ) -> Generator[ir.Trace, None, None]:
        """Read the artefact back and run it, giving one trace a batch, with spikes if `record`."""

    def measure(self, job: Job, path: Path) -> Written:
        """Slow work that only an export needs, such as a run on an emulator. Every link has held by now."""
        return Written()


def load_target(name: str) -> Target:
    if name not in target_names():
        raise DeployError(f"there is no target {name!r}; choose from {', '.join(target_names())}")
    try:
        return entry_points(group=ENTRY_POINTS)[name].load()()
    except Exception as error:  # it is another package's code
        raise DeployError(f"the target {name} cannot be loaded: {type(error).__name__}: {error}") from error
