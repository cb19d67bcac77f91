"""Settle what another tool's file leaves open, its time step and its reset, and whose equations run it.

Each tool relates `r` to `tau` and to its time step in a way of its own, here called its dialect. So those
two fields tell which tool wrote a file, and for what step. The dialects follow the tools' exporters' source.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import isfinite

import numpy as np
from scipy.special import lambertw

from snn_deploy.targets import Ambiguous, Choice, DeployError, warn
from snn_exporters.hdf5 import Tree
from snn_exporters.nir.reader.netlist import Netlist
from snn_exporters.nir.reader.resets import RESETS, ResetRule

DEFAULT_DT = 1e-4
NORSE_DT = 1e-6  # its exporter multiplies time constants by its step of 0.001 s, which squares the step
_PLAIN_RESETS = ("hard", "subtract", "subtract-next")
_USUAL_STEPS = {
    DEFAULT_DT: "SpikingJelly's default, 0.1 ms",
    1e-3: "1 ms",
    NORSE_DT: "Norse's default of 1 ms, which its exporter squares",
}

_FIRING = ("IF", "LIF", "CubaLIF")
_NEURONS = (*_FIRING, "I", "LI", "CubaLI")
_NOT_WRITTEN = ("Delay", "Scale", "Threshold", "I")  # by SpikingJelly or Norse


@dataclass(frozen=True, kw_only=True)
class Dialect:
    writer: str
    step: Callable[[np.ndarray, np.ndarray], np.ndarray]  # the time step from `tau` and `r`, or NaN
    leaky: bool = True  # whether it describes nodes that have a `tau`
    resets: tuple[str, ...] = ()  # those that it stores as it does a hard one, with its usual one first
    departure: str | None = None  # from NIR's equations, where the file holds too little to follow it


_SNNTORCH = Dialect(
    writer="snnTorch or SpikingJelly",
    step=lambda tau, r: np.where(r > 1, tau / r, np.nan),
    resets=("subtract-next", "subtract-again", "hard-next", "hard-at"),
)
_SPIKINGJELLY_IF = Dialect(
    writer="SpikingJelly",
    step=lambda _, r: np.where(r > 1, 1 / r, np.nan),
    leaky=False,
)
_ROCKPOOL = Dialect(
    writer="Rockpool",
    step=lambda tau, r: tau * lambertw(1 / r).real,  # solves r = tau exp(-dt / tau) / dt
    resets=("subtract",),
    departure="Rockpool decays by exp(-dt / tau), and adds each input to the current unscaled",
)
_SPYX = Dialect(
    writer="Spyx",
    step=lambda tau, r: tau * (1 - r),
    resets=("subtract",),
    departure="Spyx writes its decay as r, and does not scale the input by r dt / tau",
)
_SINABS = Dialect(
    writer="Sinabs",
    step=lambda tau, r: np.where((r == 1) & (tau >= 1), 1.0, np.nan),
    resets=("subtract-all",),
    departure="Sinabs decays by exp(-1 / tau), and does not write whether it scales the input",
)
_SINABS_IF = Dialect(writer="Sinabs", step=lambda _, r: r, leaky=False, resets=("subtract-all",))
_DIALECTS = (_SNNTORCH, _SPIKINGJELLY_IF, _ROCKPOOL, _SPYX, _SINABS)


@dataclass(frozen=True)
class Assumptions:
    """How a file is run. `suggested_dt` is the step that its own values point to."""

    dt: float
    reset: str = "hard"
    suggested_dt: float | None = None
    as_spikingjelly: bool = False  # neurons fire at their threshold too, and IF starts at `v_reset`
    as_norse: bool = False  # IF and CubaLIF take their input unscaled

    def reset_of(self, name: str, node: Tree) -> ResetRule:
        """snnTorch's Leaky resets to zero as NIR does, in a network whose other neurons do not."""
        plain = self.reset == "hard-next" and not _loses_next_input(name, node)
        return RESETS["hard" if plain else self.reset]

    def step_that_fits(self, tau: float) -> str:
        """Advice for a time constant that is shorter than `dt`."""
        if self.suggested_dt and self.suggested_dt <= tau:
            return f"The file suggests --dt {self.suggested_dt:g}."
        squared = next((dt for dt in (NORSE_DT, self.dt**2) if dt <= tau < DEFAULT_DT), None)
        norse = f"; Norse's files need the square of its step, such as --dt {squared:g}" if squared else ""
        return f"Give --dt {tau:g} or less{norse}."


class OpenReset(Ambiguous):
    """The file's writer stores several resets alike, and otherwise follows NIR's equations."""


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
    firing = {name: node for name, node in neurons.items() if node["type"] in _FIRING}
    layers_only = not any(node["type"] in _NOT_WRITTEN for node in net.nodes.values())
    as_spikingjelly = layers_only and any(found is _SPIKINGJELLY_IF for found, _ in recognised.values())
    as_norse = layers_only and not dialect and dt <= NORSE_DT and all(map(_is_unscaled, neurons.values()))
    if dialect and dialect.departure:
        _run_by_nirs_equations(net, dialect, neurons, reset)
    elif firing and reset is None:
        _refuse_unwritten_reset(net, firing if as_norse else {})
        _assume_hard_reset(net, firing, _SINABS_IF if counts_steps else dialect)
    if as_spikingjelly:
        net.notes.append("As in SpikingJelly, neurons fire at their threshold too, and IF starts at v_reset.")
    elif as_norse:
        net.notes.append(
            "As in Norse, IF and CubaLIF take their input unscaled. Norse does not write v_reset."
        )
    elif firing and reset in (None, "hard"):
        net.notes.append(
            "Neurons fire above their threshold, as NIR says; for a file of SpikingJelly, whose neurons "
            "fire at it too, give --nir-reset hard-at."
        )
    if names := _listed(name for name, node in neurons.items() if _never_leaks(node)):
        net.notes.append(f"The infinite time constant of {names} is snnTorch's decay of 1.")
    return Assumptions(dt, reset or "hard", suggested, as_spikingjelly, as_norse)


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


def _refuse_unwritten_reset(net: Netlist, of_norse: dict[str, Tree]) -> None:
    """Norse's default of 0 goes with a rest at 0. Neurons that rest elsewhere may be reset anywhere."""
    shifted = (name for name, node in of_norse.items() if _numbers(node, "v_leak").any())
    if names := _listed(name for name in shifted if not _numbers(of_norse[name], "v_reset").any()):
        raise DeployError(
            f"{net.path} seems to come from Norse, which does not write v_reset, and v_leak of {names} is "
            "not 0. Give the model itself, or set v_reset in the file; if it is 0, give --nir-reset hard"
        )


def _assume_hard_reset(net: Netlist, firing: dict[str, Tree], dialect: Dialect | None) -> None:
    """NIR has no other, so it stands unless the writer is one that is known to store others so."""
    if dialect and dialect.resets:
        late = any(_loses_next_input(name, node) for name, node in firing.items())
        raise OpenReset(
            f"{net.path} seems to come from {dialect.writer}, and cannot show the reset of {_listed(firing)}",
            _choices(each for each in dialect.resets if late or each != "hard-next"),
        )
    net.notes.append(
        "A hard reset to v_reset is assumed, as NIR has no other; --nir-reset sets a subtracting one."
    )


def _run_by_nirs_equations(
    net: Netlist, dialect: Dialect, neurons: dict[str, Tree], reset: str | None
) -> None:
    """Only on request, which naming a reset is: the result is not the writer's."""
    if reset is None:
        raise Ambiguous(
            f"{net.path} seems to come from {dialect.writer}, and does not hold the trained network: "
            f"{dialect.departure}. Give the model itself, or run the file by NIR's equations, with a reset",
            _choices(dialect.resets),
        )
    warn(
        f"With --nir-reset {reset}, the spikes of {_listed(neurons)} are those of NIR's equations, and not "
        f"the writer's: {dialect.departure}."
    )


def _choices(writers: Iterable[str]) -> list[Choice]:
    return [
        Choice(RESETS[each].words, {"nir_reset": each}) for each in dict.fromkeys([*writers, *_PLAIN_RESETS])
    ]


def _loses_next_input(name: str, node: Tree) -> bool:
    """snnTorch writes a recurrent layer as a nested graph, whose neuron is called lif."""
    return bool(node["type"] == "CubaLIF" or name.endswith(".lif"))


def _is_unscaled(node: Tree) -> bool:
    return all((_numbers(node, key) == 1).all() for key in ("r", "w_in"))


def _never_leaks(node: Tree) -> bool:
    return any(np.isposinf(_numbers(node, key)).any() for key in node if "tau" in key)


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
