"""Which element-wise operations belong together in one cell."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from functools import cached_property

import networkx as nx

from snn_deploy.frontends.pytorch.neurons.potentials import membrane_of, rescalings
from snn_deploy.frontends.pytorch.tracing.program import (
    ARITHMETIC,
    ELEMENTWISE,
    Op,
    OpKind,
    TracedProgram,
    TracedTensor,
)


class Dataflow:
    """Of the operations that `output` needs. A *loop* is a cycle of element-wise call sites: a recurrence."""

    def __init__(self, program: TracedProgram, output: TracedTensor) -> None:
        self.program = program
        self.ops = program.ancestors(output)
        self._returned = set(program.sources(output))

    @cached_property
    def _readers(self) -> dict[Op, set[Op]]:
        readers = defaultdict(set)
        for op in self.ops:
            for parent in self.program.parents(op):
                readers[parent].add(op)
        return readers

    @cached_property
    def _passed_on(self) -> set[Hashable]:
        """The sites whose results a layer reads, or the model returns, at any step."""
        read = (
            parent for op in self.ops if op.kind not in ELEMENTWISE for parent in self.program.parents(op)
        )
        return {op.call_site for op in (*read, *self._returned)}

    @cached_property
    def _loops(self) -> dict[Hashable, int]:
        edges = {
            (parent.call_site, op.call_site)
            for op in self.ops
            if op.kind in ELEMENTWISE
            for parent in self.program.parents(op)
            if parent.kind in ELEMENTWISE and parent.size == op.size
        }
        sites = nx.DiGraph(edges)
        return {
            site: number
            for number, loop in enumerate(nx.strongly_connected_components(sites), 1)
            for site in loop
            if len(loop) > 1 or sites.has_edge(site, site)
        }

    def loop(self, op: Op) -> int | None:
        return self._loops.get(op.call_site)

    def signs_spikes(self, op: Op) -> bool:
        """Whether it sums several thresholds of one potential, as in positive minus negative spikes."""
        if op.kind is not OpKind.SUM or len(op.data_operands) < 2:
            return False
        found = set()
        for parent in self.program.parents(op):
            *_, scaled = rescalings(self.program, parent) if parent.kind in ARITHMETIC else [parent]
            [test, *others] = [scaled] if scaled.jumps else self.program.parents(scaled) or [scaled]
            in_same_module = test.site.path.startswith(op.site.path)
            is_one_threshold = not others and test.jumps and test.size == op.size
            if not (is_one_threshold and in_same_module):
                return False
            found.add((test.call_site, self.loop(membrane_of(self.program, test) or test)))
        sites, potentials = map(set, zip(*found, strict=True))
        return len(sites) > 1 and len(potentials) == 1 and None not in potentials

    def region(self, outputs: Sequence[Op], size: int, stops: Collection[Op]) -> set[Op]:
        """The operations that a cell with these outputs, of `size` elements a step, computes itself.

        They are its own loop, and whatever its module computes for it alone. Any border would be right, since
        what lies beyond becomes an input; this one leaves other layers whole, and computes nothing twice.
        """
        last = outputs[-1]
        own = self.loop(last) if last.size == size and len(outputs) > 1 else None
        signed = self.signs_spikes(last)
        modules = {last.site.path, *([] if own else [last.site.path.rpartition(".")[0]])}
        inside, seen = set(outputs), set(outputs)
        waiting = [-op.index for op in outputs]
        heapq.heapify(waiting)
        while waiting:  # latest first, so that an operation's readers are settled before it
            op = self.program.ops[-heapq.heappop(waiting)]
            loop = self.loop(op)
            in_own_loop = own and loop == own
            one_of_its_signs = signed and op.jumps and op.site.path.startswith(last.site.path)
            if in_own_loop or one_of_its_signs:
                modules.add(op.site.path)
            elif op not in inside:
                last_step_of_a_loop = len(outputs) == 1 and op.size == last.size
                other_layer = loop and (last_step_of_a_loop or self._is_spike(op))
                if other_layer or op.site.path not in modules or not self._serves_only(op, inside):
                    continue
            inside.add(op)
            for parent in set(self.program.parents(op)) - seen:
                seen.add(parent)
                if parent.kind in ELEMENTWISE and parent.size in (size, op.size) and parent not in stops:
                    heapq.heappush(waiting, -parent.index)
        return inside - self._feeding(inside, set(outputs))

    def _is_spike(self, op: Op) -> bool:
        return op.kind is OpKind.THRESHOLD and any(
            self.loop(each) != self.loop(op) for each in self._readers[op]
        )

    def _serves_only(self, op: Op, inside: set[Op]) -> bool:
        readers = self._readers[op]
        before_the_loop = len({reader.call_site for reader in readers}) < len(readers) and not self.loop(op)
        return op.call_site not in self._passed_on and readers <= inside and not before_the_loop

    def _feeding(self, inside: set[Op], outputs: set[Op]) -> set[Op]:
        """Sums and norms of the inputs alone: they stay layers.

        So does all that is linear before a bare product, which more targets take than a formula.
        """
        linear: set[Op] = set()
        layers: set[Op] = set()
        gate = all(op.kind is OpKind.PRODUCT for op in outputs)
        for op in sorted(inside - outputs, key=lambda op: op.index):
            parents = inside.intersection(self.program.parents(op))
            is_linear = op.kind in ARITHMETIC and not op.multiplies_data
            if is_linear and not self.loop(op) and parents <= linear:
                linear.add(op)
                if op.kind is OpKind.NORM or self.program.joins(op):
                    layers.add(op)
        return linear if gate and linear == inside - outputs else layers
