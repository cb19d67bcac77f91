"""The links from the graph to an artefact. Each form is run, and must repeat the one before it."""

from collections.abc import Iterator
from dataclasses import fields
from functools import cached_property

import numpy as np

from snn_deploy import ir
from snn_deploy.deployment.model_check import broken
from snn_deploy.deployment.preparation import Prepared
from snn_deploy.engine.fastest import fastest_engine
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.engine.verify import Mismatch, find_mismatch, layer_of, require_equal
from snn_deploy.integers import IntegerNetwork, Rounding
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.words import counted
from snn_deploy.passes.pipeline import DROP_IDENTITIES, each_form
from snn_deploy.program import FloatProgram, lower
from snn_deploy.targets import ProgramTarget

FLOAT_ROUNDING = 1e-5  # of the float side of an integer link, which is itself a float32 sum


class Chain:
    """All float forms are held to the graph itself, so that small errors cannot add up along the way."""

    def __init__(self, prepared: Prepared, artefact: str | None) -> None:
        """`artefact` names the last form, unless that is the graph's or the integers' own engine."""
        job = prepared.job
        self._graph, self._network = job.graph, job.fixed
        self._reference = SequenceEngine(prepared.exact if job.graph.head else prepared.exact.without_head())
        self._forms: dict[str, ir.Source | None] = {}  # None for one that is the form before it
        before = "graph"

        def add(name: str, form: ir.Source | None) -> None:
            nonlocal before
            self._forms[f"{before} -> {name}"], before = form, name

        if not _same_work(job.graph, prepared.exact):
            add(DROP_IDENTITIES.name, _Recorded(job.graph))
        last = job.graph
        for each, form in each_form(job.graph, prepared.request.runner.passes):
            add(each.name, None if _is_unchanged(form, last) else _source_of(form))
            last = form
        if own := _float_form(prepared):
            add("float form", own)
        self._integer_link = f"{before} -> integers" if job.fixed else ""
        self._last_link = f"{'integers' if job.fixed else before} -> {artefact}" if artefact else None

    @cached_property
    def _float_engine(self) -> SequenceEngine:
        return fastest_engine(self._graph)

    @property
    def links(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self._forms, self._integer_link, self._last_link)))

    def check_forms(self, batch: np.ndarray) -> None:
        """Every link but the last."""
        for link, form in self._forms.items():
            if form:
                _require(link, find_mismatch(self._reference, batch, form.trace(batch)))
        if self._network:
            spikes = self._float_engine.trace(batch, record=True).spikes
            _require(self._integer_link, next(_past_rounding(self._network, batch, spikes), None))

    def check_artefact(self, batch: np.ndarray, artefact: ir.Trace) -> None:
        """`artefact` is its recorded run of `batch`."""
        if self._last_link is None:
            return
        if self._graph.neurons and not artefact.spikes:
            warn("The target recorded no spikes, so its layers were checked only through the output.")
        if self._network:
            _require(self._last_link, require_equal(self._graph, self._network.trace(batch, True), artefact))
        else:
            _require(self._last_link, find_mismatch(self._reference, batch, artefact))


class _Recorded:
    def __init__(self, graph: ir.Graph) -> None:
        self._engine = SequenceEngine(graph)

    def trace(self, batch: np.ndarray) -> ir.Trace:
        return self._engine.trace(batch, record=True)


def _source_of(form: ir.Graph) -> ir.Source:
    """The engine runs every layer through the whole latency; a program runs each only in its own steps."""
    if form.latency > form.steps and all(isinstance(node, ProgramTarget.operations) for node in form.nodes):
        return FloatProgram(form, lower(form))
    return _Recorded(form)


def _is_unchanged(form: ir.Graph, before: ir.Graph) -> bool:
    """Nodes are equal only to themselves."""
    others = (each.name for each in fields(ir.Graph) if each.name != "nodes")
    return all(getattr(form, name) is getattr(before, name) for name in others) and form.nodes == before.nodes


def _float_form(prepared: Prepared) -> ir.Source | None:
    if prepared.job.fixed:
        return prepared.job.fixed.float_form()
    return prepared.request.runner.float_form(prepared.job.graph)


def _same_work(given: ir.Graph, exact: ir.Graph) -> bool:
    """Whether a target got the graph's own nodes. Its input may have gained limits."""
    return [node for node in given.nodes if node.inputs] == [node for node in exact.nodes if node.inputs]


def _require(link: str, mismatch: Mismatch | None) -> None:
    if mismatch:
        raise broken(link, mismatch)


def _past_rounding(network: IntegerNetwork, batch: np.ndarray, spikes: ir.Spikes) -> Iterator[Mismatch]:
    graph, covered = network.graph, set()
    for rounding in network.roundings(batch, spikes):
        covered.add(rounding.name)
        if detail := _excess(rounding):
            yield Mismatch(layer_of(graph, graph[rounding.name]), detail)
    if unchecked := dict.fromkeys(node.path for node in graph.spiking if node.name not in covered):
        warn(
            f"The target states no rounding error for {', '.join(unchecked)}, "
            "so only the loss checks its integers."
        )


def _excess(rounding: Rounding) -> str | None:
    integer, exact, error = np.broadcast_arrays(rounding.integer, rounding.exact, rounding.error)
    difference = np.abs(integer - exact.astype(float))
    wrong = ~(difference <= error + FLOAT_ROUNDING * np.abs(exact))
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0]) if wrong.ndim else ()
    when = f"first at step {first[0]}" if rounding.quantity == "current" else "at every step"
    return (
        f"has a {rounding.quantity} of {integer[first]:.6g} for {exact[first]:.6g}, where rounding explains "
        f"{error[first]:.3g}: {when}, in {counted(int(wrong.sum()), 'place')} in all"
    )
