"""What another tool's file leaves open: its time step and its reset.

Each tool's way of writing `r` is a clue. The habits here are those in the source of the tools' exporters.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import lambertw

from snn_deploy import ir
from snn_deploy.doubts import warn
from snn_deploy.errors import DeployError
from snn_deploy.frontends.nir_reader.hdf5 import Tree
from snn_deploy.frontends.nir_reader.netlist import Netlist

DEFAULT_DT = 1e-4
NORSE_DT = 1e-6  # its exporter multiplies time constants by its step of 0.001 s, which squares the step
RESETS = {"hard": ir.Reset.TO_VALUE, "subtract": ir.Reset.SUBTRACT, "subtract-next": ir.Reset.SUBTRACT_NEXT}

_FIRING = ("IF", "LIF", "CubaLIF")
_NEURONS = (*_FIRING, "I", "LI", "CubaLI")


@dataclass(frozen=True)
class Habit:
    """`step` gives the time step from a node's `tau` and `r`. `caveat` is how the writer departs from NIR."""

    writer: str
    leaky: bool
    step: Callable[[np.ndarray, np.ndarray], np.ndarray]
    usual_reset: str | None = None  # where it is one that the file cannot show
    caveat: str | None = None


_SINABS = Habit(
    "Sinabs",
    True,
    lambda tau, r: np.where((r == 1) & (tau >= 1), 1.0, np.nan),
    "Sinabs's default is --nir-reset subtract",
    "Sinabs can fire several times a step, and decays by exp(-1 / tau)",
)
_HABITS = (
    Habit(
        "snnTorch or SpikingJelly",
        True,
        lambda tau, r: np.where(r > 1, tau / r, np.nan),
        "snnTorch's default is --nir-reset subtract-next",
    ),
    Habit(
        "SpikingJelly",
        False,
        lambda _, r: np.where(r > 1, 1 / r, np.nan),
        caveat="SpikingJelly fires at the threshold itself",
    ),
    Habit(
        "Rockpool",
        True,
        lambda tau, r: tau * lambertw(1 / r).real,
        "Rockpool's default is --nir-reset subtract",
        "Rockpool decays by exp(-dt / tau), and adds each input to the current whole",
    ),
    Habit(
        "Spyx",
        True,
        lambda tau, r: tau * (1 - r),
        "Spyx subtracts: see --nir-reset",
        "Spyx writes its decay as r, and does not scale the input by r dt / tau",
    ),
    _SINABS,
)


@dataclass(frozen=True)
class Assumptions:
    """`shown` is the step that the file itself suggests."""

    dt: float
    reset: ir.Reset = ir.Reset.TO_VALUE
    shown: float | None = None

    def step_that_fits(self, tau: float) -> str:
        if self.shown and self.shown <= tau:
            return f"The file suggests --dt {self.shown:g}."
        squared = next((dt for dt in (NORSE_DT, self.dt**2) if dt <= tau < DEFAULT_DT), None)
        norse = f"; Norse's files need the square of its step, such as --dt {squared:g}" if squared else ""
        return f"Give --dt {tau:g} or less{norse}."


def assumptions(net: Netlist, dt: float | None, reset: str | None) -> Assumptions:
    """Settle what the user did not, and say so."""
    if reset is not None and reset not in RESETS:
        raise DeployError(f"there is no reset {reset!r}; choose from {', '.join(RESETS)}")
    neurons = {name: node for name, node in net.nodes.items() if node["type"] in _NEURONS}
    clues = {name: clue for name, node in neurons.items() if (clue := _clue(node))}
    steps = {step for _, step in clues.values()}
    habit, shown = next(iter(clues.values())) if len(steps) == 1 else (None, None)
    timed = any(key.startswith(("tau", "delay")) for node in net.nodes.values() for key in node)
    counts_steps = not timed and all((_numbers(node, "r") == 1).all() for node in neurons.values())
    if counts_steps:
        shown = 1.0
    if dt is None:
        dt = shown or DEFAULT_DT
        basis = f", going by r and tau as {habit.writer} writes them" if habit else ""
        net.notes.append(
            f"The file does not give its time step, so {dt:g} s is assumed{basis}; --dt sets another."
        )
        if shown is None:
            warn(
                f"Nothing in {net.path} shows its time step, and every spike depends on it. Give --dt: "
                f"SpikingJelly's default is {DEFAULT_DT:g}, and Norse's files need {NORSE_DT:g}."
            )
    elif shown and not np.isclose(dt, shown, rtol=1e-5, atol=0) and neurons:
        warn(f"{net.path} seems to be written for steps of {shown:g} s, but --dt is {dt:g}.")
    if firing := [name for name, node in neurons.items() if node["type"] in _FIRING]:
        writer = _SINABS if counts_steps else habit
        _tell_of_reset(net, firing, reset, writer.usual_reset if writer else None)
        if counts_steps and reset != "hard":
            warn(
                f"The neurons of {_listed(firing)} fire once a step at most; Sinabs's can fire several times."
            )
    if habit and habit.caveat:
        warn(
            f"The spikes of {_listed(clues)} follow NIR's equations, and may not be the writer's: "
            f"{habit.caveat}."
        )
    for doubt in (*_doubts(neurons, dt), *_doubts_of_reset(neurons, habit, dt, reset)):
        warn(doubt)
    return Assumptions(dt, RESETS[reset or "hard"], shown)


def _tell_of_reset(net: Netlist, firing: list[str], reset: str | None, usual: str | None) -> None:
    net.notes.append("Neurons fire above their threshold; SpikingJelly's and Sinabs's fire at it too.")
    if reset is not None:
        return
    net.notes.append(
        "A hard reset to v_reset is assumed, as NIR has no other; --nir-reset sets a subtracting one."
    )
    if usual:
        warn(
            f"A hard reset is assumed for {_listed(firing)}, but the file's writer stores a subtracting one "
            f"the same way. {usual}; --nir-reset hard confirms a hard reset."
        )


def _doubts_of_reset(
    neurons: dict[str, Tree], habit: Habit | None, dt: float, reset: str | None
) -> Iterator[str]:
    """Resets that a writer computes and that no --nir-reset gives."""
    firing = {name: node for name, node in neurons.items() if node["type"] in _FIRING}
    if not firing:
        return
    # snnTorch writes a recurrent layer as a nested graph, whose neuron is called lif.
    late = [name for name, node in firing.items() if node["type"] == "CubaLIF" or name.endswith(".lif")]
    if habit is _HABITS[0] and reset in (None, "hard") and late:
        yield (
            f"If snnTorch wrote {_listed(late)} with a reset to zero, the spikes are not its own: its "
            "Synaptic, RLeaky and RSynaptic also discard the input of the step after a spike."
        )
    if habit is _HABITS[0] and reset == "subtract":
        yield (
            f"Where a potential of {_listed(firing)} stays above the threshold after a spike, snnTorch's "
            "reset_delay=False subtracts again before it next fires; --nir-reset subtract does not."
        )
    if habit is None and reset is None and dt <= NORSE_DT:
        yield (
            f"Norse does not write v_reset, so a reset of {_listed(firing)} to another value than 0 is "
            "lost; --nir-reset hard confirms the file's."
        )


def _doubts(neurons: dict[str, Tree], dt: float) -> Iterator[str]:
    def where(holds: Callable[[Tree], object]) -> str:
        return _listed([name for name, node in neurons.items() if holds(node)])

    def unscaled(node: Tree) -> bool:
        return all((_numbers(node, key) == 1).all() for key in ("r", "w_in"))

    if names := where(lambda node: node["type"] == "IF" and _numbers(node, "v_reset").any()):
        yield f"The potential of {names} starts at 0; SpikingJelly starts it at v_reset."
    if names := where(lambda node: node["type"] == "IF" and unscaled(node) and dt != 1):
        yield f"The input to {names} is scaled by r dt = {dt:g}, as NIR says; Norse and Sinabs add it whole."
    if names := where(lambda node: "Cuba" in node["type"] and unscaled(node)):
        yield (
            f"The input to {names} is scaled by dt / tau_syn, as NIR says. If Norse wrote the file, the "
            "spikes are not its own: Norse adds each input to the current whole, and does not write that."
        )
    if names := where(
        lambda node: any(np.isposinf(_numbers(node, key)).any() for key in node if "tau" in key)
    ):
        yield (
            f"The time constant of {names} is infinite. It is read as snnTorch's decay of 1, with the "
            "input unscaled."
        )


def _clue(node: Tree) -> tuple[Habit, float] | None:
    """A habit fits if it gives one step for all of the node's neurons, and that is a round number."""
    tau, r = _numbers(node, "tau_mem" if "Cuba" in node["type"] else "tau"), _numbers(node, "r")
    leaky = bool(tau.size)
    if not r.size or (leaky and tau.size != r.size and 1 not in (tau.size, r.size)):
        return None
    pairs = np.unique(np.broadcast_to(tau if leaky else 1, max(tau.size, r.size)) + 1j * np.nan_to_num(r))
    pairs = pairs[np.isfinite(pairs)]
    if leaky and np.isposinf(tau).all():  # only snnTorch writes that, and its step is fixed
        return _HABITS[0], DEFAULT_DT
    for habit in (habit for habit in _HABITS if habit.leaky == leaky and pairs.size):
        with np.errstate(all="ignore"):
            steps = habit.step(pairs.real, pairs.imag)
        step = float(f"{steps[0]:.2g}")
        if 0 < step < np.inf and np.allclose(steps, step, rtol=2e-5, atol=0):
            return habit, step
    return None


def _numbers(node: Tree, key: str) -> np.ndarray:
    """None at all, if the field is missing or damaged: reading the node says so."""
    value = node.get(key)
    return (
        value.astype(float).ravel()
        if isinstance(value, np.ndarray) and value.dtype.kind in "buif"
        else np.empty(0)
    )


def _listed(names: list[str] | Tree) -> str:
    if len(names) < 2:
        return "".join(f"node {name}" for name in names)
    first = f"nodes {', '.join(list(names)[:4])}"
    return f"{first} and {len(names) - 4} more" if len(names) > 4 else first
