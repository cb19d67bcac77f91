"""Settle what another tool's file leaves open, its time step and its reset, and warn of what it cannot show.

Each tool relates `r` to `tau` and to its time step in a way of its own, here called its dialect. So those
two fields tell which tool wrote a file, and for what step. The dialects follow the tools' exporters' source.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import isfinite

import numpy as np
from scipy.special import lambertw

from snn_deploy import ir
from snn_deploy.targets import Ambiguous, Choice, DeployError, warn
from snn_exporters.hdf5 import Tree
from snn_exporters.nir.reader.netlist import Netlist

DEFAULT_DT = 1e-4
NORSE_DT = 1e-6  # its exporter multiplies time constants by its step of 0.001 s, which squares the step
RESETS = {"hard": ir.Reset.TO_VALUE, "subtract": ir.Reset.SUBTRACT, "subtract-next": ir.Reset.SUBTRACT_NEXT}
_RESET_WORDS = {
    "hard": "a spike sets the potential to v_reset",
    "subtract": "a spike takes the threshold off the potential",
    "subtract-next": "the threshold is taken off at the next step, as by default in snnTorch",
}
_USUAL_STEPS = {
    DEFAULT_DT: "SpikingJelly's default, 0.1 ms",
    1e-3: "1 ms",
    NORSE_DT: "Norse's default of 1 ms, which its exporter squares",
}

_FIRING = ("IF", "LIF", "CubaLIF")
_NEURONS = (*_FIRING, "I", "LI", "CubaLI")


@dataclass(frozen=True, kw_only=True)
class Dialect:
    writer: str
    step: Callable[[np.ndarray, np.ndarray], np.ndarray]  # the time step from `tau` and `r`, or NaN
    leaky: bool = True  # whether it describes nodes that have a `tau`
    usual_reset: str | None = None  # where it stores that one as it does a hard one
    caveat: str | None = None  # how the writer departs from NIR's equations


_SNNTORCH = Dialect(
    writer="snnTorch or SpikingJelly",
    step=lambda tau, r: np.where(r > 1, tau / r, np.nan),
    usual_reset="subtract-next",
)
_SPIKINGJELLY_IF = Dialect(
    writer="SpikingJelly",
    step=lambda _, r: np.where(r > 1, 1 / r, np.nan),
    leaky=False,
    caveat="SpikingJelly fires at the threshold itself",
)
_ROCKPOOL = Dialect(
    writer="Rockpool",
    step=lambda tau, r: tau * lambertw(1 / r).real,  # solves r = tau exp(-dt / tau) / dt
    usual_reset="subtract",
    caveat="Rockpool decays by exp(-dt / tau), and adds each input to the current unscaled",
)
_SPYX = Dialect(
    writer="Spyx",
    step=lambda tau, r: tau * (1 - r),
    usual_reset="subtract",
    caveat="Spyx writes its decay as r, and does not scale the input by r dt / tau",
)
_SINABS = Dialect(
    writer="Sinabs",
    step=lambda tau, r: np.where((r == 1) & (tau >= 1), 1.0, np.nan),
    usual_reset="subtract",
    caveat="Sinabs can fire several times a step, and decays by exp(-1 / tau)",
)
_DIALECTS = (_SNNTORCH, _SPIKINGJELLY_IF, _ROCKPOOL, _SPYX, _SINABS)


@dataclass(frozen=True)
class Assumptions:
    """How a file is run. `suggested_dt` is the step that its own values point to."""

    dt: float
    reset: ir.Reset = ir.Reset.TO_VALUE
    suggested_dt: float | None = None

    def step_that_fits(self, tau: float) -> str:
        """Advice for a time constant that is shorter than `dt`."""
        if self.suggested_dt and self.suggested_dt <= tau:
            return f"The file suggests --dt {self.suggested_dt:g}."
        squared = next((dt for dt in (NORSE_DT, self.dt**2) if dt <= tau < DEFAULT_DT), None)
        norse = f"; Norse's files need the square of its step, such as --dt {squared:g}" if squared else ""
        return f"Give --dt {tau:g} or less{norse}."


class OpenReset(Ambiguous):
    """The file's writer stores several resets alike."""


def check_time_step(dt: float | None) -> None:
    if dt is not None and not (isfinite(dt) and dt > 0):
        raise DeployError(f"--dt must be a number of seconds above zero, not {dt}")


def assumptions(net: Netlist, dt: float | None, reset: str | None) -> Assumptions:
    """Settle what the user did not, and say so in `net.notes`; ask for what the file does not show."""
    if reset is not None and reset not in RESETS:
        raise DeployError(f"there is no reset {reset!r}; choose from {', '.join(RESETS)}")
    neurons = {name: node for name, node in net.nodes.items() if node["type"] in _NEURONS}
    recognised = {name: found for name, node in neurons.items() if (found := _dialect_and_step(node))}
    dialect, suggested = None, None
    if len({step for _, step in recognised.values()}) == 1:
        dialect, suggested = next(iter(recognised.values()))
    # Sinabs's IF networks: nothing is in seconds, and each input is added unscaled.
    timed = any(key.startswith(("tau", "delay")) for node in net.nodes.values() for key in node)
    counts_steps = not timed and all((_numbers(node, "r") == 1).all() for node in neurons.values())
    if counts_steps:
        suggested = 1.0
    if dt is None:
        dt = _shown_step(net, dialect, suggested)
    elif neurons and suggested and not np.isclose(dt, suggested, rtol=1e-5, atol=0):
        warn(f"{net.path} seems to be written for steps of {suggested:g} s, but --dt is {dt:g}.")
    if firing := {name: node for name, node in neurons.items() if node["type"] in _FIRING}:
        net.notes.append("Neurons fire above their threshold; SpikingJelly's and Sinabs's fire at it too.")
        if reset is None:
            _assume_hard_reset(net, firing, _SINABS if counts_steps else dialect)
        if counts_steps and reset != "hard":
            warn(
                f"The neurons of {_listed(firing)} fire once a step at most; Sinabs's can fire several times."
            )
        _warn_of_other_resets(firing, dialect, dt, reset)
    if dialect and dialect.caveat:
        warn(
            f"The spikes of {_listed(recognised)} follow NIR's equations, and may not be the writer's: "
            f"{dialect.caveat}."
        )
    _warn_of_ambiguous_nodes(neurons, dt)
    return Assumptions(dt, RESETS[reset or "hard"], suggested)


def _shown_step(net: Netlist, dialect: Dialect | None, suggested: float | None) -> float:
    if suggested is None:
        taus = [_numbers(node, key) for node in net.nodes.values() for key in node if key.startswith("tau")]
        longest = min((tau[tau > 0].min(initial=np.inf) for tau in taus), default=np.inf)
        usual = [Choice(words, {"dt": dt}) for dt, words in _USUAL_STEPS.items() if dt <= longest]
        question = f"nothing in {net.path} shows its time step, and every spike depends on it"
        raise Ambiguous(question, [*usual, Choice("another step, in seconds", {"dt": "SECONDS"})])
    basis = f", going by r and tau as {dialect.writer} writes them" if dialect else ""
    net.notes.append(
        f"The file does not give its time step, so {suggested:g} s is assumed{basis}; --dt sets another."
    )
    return suggested


def _assume_hard_reset(net: Netlist, firing: dict[str, Tree], dialect: Dialect | None) -> None:
    """NIR has no other, so it stands unless the writer is one that is known to store others so."""
    if dialect and dialect.usual_reset:
        resets = dict.fromkeys([dialect.usual_reset, *RESETS])
        raise OpenReset(
            f"{net.path} seems to come from {dialect.writer}, and cannot show the reset of {_listed(firing)}",
            (Choice(_RESET_WORDS[each], {"nir_reset": each}) for each in resets),
        )
    net.notes.append(
        "A hard reset to v_reset is assumed, as NIR has no other; --nir-reset sets a subtracting one."
    )


def _warn_of_other_resets(
    firing: dict[str, Tree], dialect: Dialect | None, dt: float, reset: str | None
) -> None:
    """Resets that a writer computes and that no --nir-reset gives."""
    # snnTorch writes a recurrent layer as a nested graph, whose neuron is called lif.
    late = [name for name, node in firing.items() if node["type"] == "CubaLIF" or name.endswith(".lif")]
    if dialect is _SNNTORCH and reset == "hard" and late:
        warn(
            f"If snnTorch wrote {_listed(late)} with a reset to zero, the spikes are not its own: its "
            "Synaptic, RLeaky and RSynaptic also discard the input of the step after a spike."
        )
    if dialect is _SNNTORCH and reset == "subtract":
        warn(
            f"Where a potential of {_listed(firing)} stays above the threshold after a spike, snnTorch's "
            "reset_delay=False subtracts again before it next fires; --nir-reset subtract does not."
        )
    if dialect is None and reset is None and dt <= NORSE_DT:
        warn(
            f"Norse does not write v_reset, so a reset of {_listed(firing)} to another value than 0 is "
            "lost; --nir-reset hard confirms the file's."
        )


def _warn_of_ambiguous_nodes(neurons: dict[str, Tree], dt: float) -> None:
    """Values that mean one thing in NIR and another to a tool that may have written them."""

    def where(holds: Callable[[Tree], object]) -> str:
        return _listed(name for name, node in neurons.items() if holds(node))

    def unscaled(node: Tree) -> bool:
        return all((_numbers(node, key) == 1).all() for key in ("r", "w_in"))

    def never_leaks(node: Tree) -> bool:
        return any(np.isposinf(_numbers(node, key)).any() for key in node if "tau" in key)

    if names := where(lambda node: node["type"] == "IF" and _numbers(node, "v_reset").any()):
        warn(f"The potential of {names} starts at 0; SpikingJelly starts it at v_reset.")
    if names := where(lambda node: node["type"] == "IF" and unscaled(node) and dt != 1):
        warn(f"The input to {names} is scaled by r dt = {dt:g}, as NIR says; Norse and Sinabs add it whole.")
    if names := where(lambda node: "Cuba" in node["type"] and unscaled(node)):
        warn(
            f"The input to {names} is scaled by dt / tau_syn, as NIR says. If Norse wrote the file, the "
            "spikes are not its own: Norse adds each input to the current whole, and does not write that."
        )
    if names := where(never_leaks):
        warn(
            f"The time constant of {names} is infinite. It is read as snnTorch's decay of 1, with the "
            "input unscaled."
        )


def _dialect_and_step(node: Tree) -> tuple[Dialect, float] | None:
    """The first dialect that gives all of the node's neurons one time step, of two significant digits."""
    tau, r = _numbers(node, "tau_mem" if "Cuba" in node["type"] else "tau"), _numbers(node, "r")
    leaky = bool(tau.size)
    if not leaky:
        tau = np.ones(1)
    sizes_fit = tau.size == r.size or 1 in (tau.size, r.size)
    if not r.size or not sizes_fit:
        return None
    if np.isposinf(tau).all():  # only snnTorch writes that, and its step is fixed
        return _SNNTORCH, DEFAULT_DT
    tau, r = np.broadcast_arrays(tau, r)
    if not (finite := np.isfinite(tau)).any():
        return None
    for dialect in (each for each in _DIALECTS if each.leaky == leaky):
        with np.errstate(all="ignore"):
            steps = dialect.step(tau[finite], r[finite])
        step = float(f"{steps[0]:.2g}")
        if 0 < step < np.inf and np.allclose(steps, step, rtol=2e-5, atol=0):
            return dialect, step
    return None


def _numbers(node: Tree, key: str) -> np.ndarray:
    """A field's values, flat. Empty if it is missing or damaged, which reading the node then reports."""
    value = node.get(key)
    if isinstance(value, np.ndarray) and value.dtype.kind in "buif":
        return value.astype(float).ravel()
    return np.empty(0)


def _listed(nodes: Iterable[str]) -> str:
    names = list(nodes)
    if len(names) > 4:
        return f"nodes {', '.join(names[:4])} and {len(names) - 4} more"
    if len(names) > 1:
        return f"nodes {', '.join(names)}"
    return f"node {names[0]}" if names else ""
