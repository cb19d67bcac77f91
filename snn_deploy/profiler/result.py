"""What profiling gives. Figures are means for one sample, unless they are called `total`."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np

from snn_deploy.messages.showing import Shown
from snn_deploy.reading import Reading
from snn_energy import CostTable

SCHEMA_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    ac: float
    mac: float
    energy_j: float


@dataclass(frozen=True, kw_only=True)
class Figures(Arithmetic):
    neuron_updates: float
    spikes: float
    bias_adds: float
    elementwise: float
    delay_events: float
    memory_accesses: float


@dataclass(frozen=True, kw_only=True)
class Step(Arithmetic):
    firing_rate: float | None


@dataclass(frozen=True, kw_only=True)
class Spread:
    """Over samples. `worst_sample` is the index of the first that reaches `max`."""

    std: float
    min: float
    max: float
    worst_sample: int


@dataclass(frozen=True, kw_only=True)
class Layer(Figures):
    """A silent neuron never fired; a saturated one fired at every step of every sample.

    A live count knows neither those nor `steps`. `dense_operations` are those of its weights at one step,
    and `input_firing_rate` is what `sop` multiplies them by; it is None for analog input.
    """

    name: str
    path: str
    kind: str
    total: dict[str, int]
    conventions: dict[str, Arithmetic]
    steps: list[Step]
    non_spiking_mac: float
    non_spiking_energy_j: float
    dense_operations: int = 0
    input_firing_rate: float | None = None
    firing_rate: float | None = None
    neurons: int = 0
    silent: int | None = 0
    saturated: int | None = 0


@dataclass(frozen=True, kw_only=True)
class NonSpiking:
    """One pass through the same weights for each frame, under the same convention.

    It is dense in the layers that take spikes. No rate breaks even if nothing fires.
    """

    mac: float
    energy_j: float
    break_even_firing_rate: float | None


@dataclass(frozen=True, kw_only=True)
class Stop:
    """A run that reads `steps` outputs. Look-ahead makes it last `elapsed_steps`."""

    steps: int
    elapsed_steps: int
    energy_j: float
    accuracy: float | None


@dataclass(frozen=True, kw_only=True)
class ShiftCost:
    """`events` are moved to another step, and cause `ac` in the weights after the shift."""

    path: str
    events: float
    ac: float
    energy_j: float
    buffer_bits: int
    latency_steps: int


@dataclass(frozen=True, kw_only=True)
class Unpriced:
    """An operation with no counting rule. It read `elements` values for each sample, and is in no total."""

    path: str
    operation: str
    elements: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Profile(Shown):
    """Counts and estimated energy. `sample_energy_j` and the first sample's `raster` are not in the JSON."""

    samples: int
    timesteps: int
    convention: str
    input_kind: str
    firing_rate: float | None
    accuracy: float | None
    latency_steps: int
    buffer_bits: int
    per_sample: Figures
    total: dict[str, int] = field(repr=False)
    spread: dict[str, Spread] = field(repr=False)
    conventions: dict[str, Arithmetic] = field(repr=False)
    difference: str = field(repr=False)
    dense_operations: int = field(repr=False)
    static_layers: dict[str, str] = field(repr=False)
    non_spiking: NonSpiking
    spikes_per_synapse: float | None = field(repr=False)
    layers: list[Layer] = field(repr=False)
    steps: list[Step] = field(repr=False)
    curve: list[Stop] = field(repr=False)
    shifts: list[ShiftCost] = field(repr=False)
    tech: CostTable = field(repr=False)
    assumptions: list[str] = field(repr=False)
    sample_energy_j: np.ndarray = field(repr=False)
    raster: dict[str, np.ndarray] = field(repr=False)
    counted_on: Literal["graph", "model"]
    unpriced: list[Unpriced]
    live_because: str | None = field(default=None, repr=False)
    mse: float | None = field(repr=False)
    r2: float | None = field(repr=False)
    activation_sparsity: float | None = field(repr=False)
    dense_synaptic_operations: int = field(repr=False)
    parameters: int = field(default=0, repr=False)
    footprint_bytes: int = field(default=0, repr=False)
    connection_sparsity: float | None = field(default=None, repr=False)
    step_time_s: float | None = field(default=None, repr=False)
    latency_s: float | None = field(default=None, repr=False)
    mean_power_w: float | None = field(default=None, repr=False)
    model: str | None = None
    checkpoint: str | None = field(default=None, repr=False)
    data: str | None = field(default=None, repr=False)
    draw: str | None = field(default=None, repr=False)  # which random numbers, if the model draws any
    rates_assumed: bool = field(default=False, repr=False)
    precision: str = field(default="float", repr=False)
    target: str | None = field(default=None, repr=False)  # whose integers were counted
    checked_samples: int = 0
    reading: Reading | None = field(default=None, repr=False)
    warnings: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The object that `snn-deploy profile --json` prints."""
        values = asdict(replace(self, raster={}))
        del values["sample_energy_j"], values["raster"]
        return {"schema_version": SCHEMA_VERSION, **values, "tech": self.tech.model_dump()}

    def scalars(self, prefix: str = "") -> dict[str, float]:
        """The figures as one flat dict, for TensorBoard or W&B. One that is unknown is left out.

        Keys are those of the JSON: "energy_j", "conventions/paper/ac", "layers/conv1/firing_rate".
        """
        groups = {
            "": vars(self) | vars(self.per_sample),
            "non_spiking/": vars(self.non_spiking),
            **{f"conventions/{name}/": vars(spent) for name, spent in self.conventions.items()},
        }
        for layer in self.layers:
            can_cost = layer.energy_j or layer.non_spiking_energy_j  # one that falls silent keeps its key
            energy_j = layer.energy_j if can_cost else None
            groups[f"layers/{layer.name}/"] = {"firing_rate": layer.firing_rate, "energy_j": energy_j}
        return {
            f"{prefix}{group}{key}": float(value)
            for group, values in groups.items()
            for key, value in values.items()
            if isinstance(value, int | float) and not isinstance(value, bool)
        }
