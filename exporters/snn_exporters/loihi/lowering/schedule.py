"""Give each population the step at which it starts, so that every spike arrives on time.

A synapse takes one step. A tap that must be zero at some steps goes through relay neurons, which the clock
inhibits in those steps, and so takes two. Where a loop has no step to spare for a relay, the source itself
is inhibited between samples. A loop that is still too slow can, in float, get generated synapses that take
no step.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from snn_deploy.targets import Blocker
from snn_exporters.loihi.circuit import Circuit, Host, Kernel, Population, Projection
from snn_exporters.synapses.maps import ELSEWHERE, Inexpressible, matrix


def scheduled(circuit: Circuit, generate: bool) -> tuple[Circuit, list[Blocker]]:
    circuit = _with_instant_synapses(circuit) if generate else circuit
    starts: dict[str, int] = {}
    blockers = []
    for stage in circuit.stages:
        if reason := _settle(circuit, stage, starts):
            blockers += [Blocker(population.path, f"{reason} {ELSEWHERE}") for population in stage]
    inhibited = {population.name: len(population.feedback) for population in circuit.populations}
    routed = []
    for stage in circuit.stages:
        loop = {population.name for population in stage}
        for population in stage:
            projections = []
            for projection in population.projections:
                if isinstance(source := projection.source, str):
                    distance = starts[population.name] - starts[source]
                    projection = replace(projection, relayed=_is_relayed(circuit, projection, loop, distance))
                    if not projection.relayed:
                        inhibited[source] = max(inhibited[source], -projection.taps[0].offset)
                projections.append(projection)
            routed.append(replace(population, projections=tuple(projections), start=starts[population.name]))
    lead = max(inhibited.values(), default=0)  # the first sample needs its silence too
    populations = tuple(
        replace(each, inhibited_steps=inhibited[each.name], start=each.start + lead) for each in routed
    )
    return replace(circuit, populations=populations), blockers


def _with_instant_synapses(circuit: Circuit) -> Circuit:
    """In each loop that has too few steps of delay, what stays within one step of the model takes no time."""
    changed = {}
    for stage in circuit.stages:
        loop = {population.name for population in stage}
        if len(loop) > 1 and _settle(circuit, stage, defaultdict(int)):
            for population in stage:
                projections = tuple(_instant(circuit, part, loop) for part in population.projections)
                changed[population.name] = replace(population, projections=projections)
    return replace(circuit, populations=tuple(changed.get(each.name, each) for each in circuit.populations))


def _instant(circuit: Circuit, projection: Projection, loop: set[str]) -> Projection:
    """Unchanged if it is no direct path within the loop and the step, or too large for a matrix."""
    if projection.source in loop and projection.taps[0].offset == 0:
        with suppress(Inexpressible):
            instant = replace(projection, synapses=matrix(projection.synapses), instant=True)
            if _can_be_direct(circuit, instant, loop):
                return instant
    return projection


def _settle(circuit: Circuit, stage: tuple[Population, ...], starts: dict[str, int]) -> str | None:
    """Put the earliest starts of a stage into `starts`, or give the reason that there are none."""
    loop = {population.name for population in stage}
    starts |= dict.fromkeys(loop, 1)
    waits = []
    for population in stage:
        for projection in population.projections:
            ahead = max(tap.offset for tap in projection.taps)
            if ahead > 0 and projection.source in loop:
                return "looks ahead inside a recurrent loop; no delay line can hold that."
            if projection.instant:  # it cannot wait, so both start together
                source = str(projection.source)
                waits += [(source, population.name, 0), (population.name, source, 0)]
            elif not isinstance(projection.source, Host):
                synapses = 1 if _can_be_direct(circuit, projection, loop) else 2
                waits.append((projection.source, population.name, synapses + ahead))
    for _ in range(len(stage) + 1):  # as in Bellman-Ford, starts that still move after this never settle
        before = [starts[name] for name in loop]
        for source, target, wait in waits:
            starts[target] = max(starts[target], starts[source] + wait)
        if before == [starts[name] for name in loop]:
            return None
    return "is in a recurrent loop with more layers than steps of delay, and each layer takes Lava a step."


def _can_be_direct(circuit: Circuit, projection: Projection, loop: set[str]) -> bool:
    """Whether it takes all of its source, in the source's shape, and at every step."""
    tap, source = projection.taps[0], circuit[str(projection.source)]
    fits = not isinstance(projection.synapses, Kernel) or projection.input_shape == source.shape
    unbounded = tap.steps == range(-tap.offset, circuit.steps) and (tap.offset == 0 or source.name in loop)
    return tap.channels is None and fits and unbounded


def _is_relayed(circuit: Circuit, projection: Projection, loop: set[str], distance: int) -> bool:
    if not _can_be_direct(circuit, projection, loop):
        return True
    # Conv cannot delay. A matrix can, but spikes that wait in it would cross into the next sample.
    offset = projection.taps[0].offset
    return distance - offset > 1 and (offset < 0 or isinstance(projection.synapses, Kernel))
