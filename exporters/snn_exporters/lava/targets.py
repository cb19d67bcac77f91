"""The three targets that run in Lava. What only writing needs is imported then, so that `check` is quick."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import asdict
from math import ceil
from pathlib import Path

import numpy as np

from snn_deploy import ir
from snn_deploy.targets import (
    Blocker,
    DeployError,
    IntegerNetwork,
    Job,
    Refusal,
    Target,
    WorkCounter,
    Written,
)
from snn_exporters.lava.folder import interface, write_kit, write_network
from snn_exporters.lava.netx_blockers import netx_blockers
from snn_exporters.lava.processes import unknown_functions
from snn_exporters.lava.supervisor import lava_worker, why_not_here
from snn_exporters.lava.wiring import layer_keys, manifest_of
from snn_exporters.loihi.circuit import Circuit, Role, trace_of
from snn_exporters.loihi.fixed import FixedNetwork
from snn_exporters.loihi.float_engine import FloatCircuit
from snn_exporters.loihi.lowering import outline_circuit, to_circuit
from snn_exporters.loihi.widths import fixed_point_blockers
from snn_exporters.netx.stored import StoredGraph, stored_network
from snn_exporters.options import LavaOptions, Loihi2Options

NOT_ON_SILICON = "Checked in Lava's CPU simulator only; nothing here has run on a chip."


class LavaTarget(LavaOptions, Target):
    """Lava's CPU simulator, with no idle steps between samples unless a loop needs them."""

    precisions: tuple[str, ...] = ("float", "fixed")
    operations = (*Target.operations, ir.Reduce, ir.Conv3d, ir.Elementwise, ir.Cell)
    bounded_input = True

    @property
    def unavailable(self) -> str | None:
        return why_not_here()

    def in_precision(self, precision: str) -> Target:
        """Only in float are there generated processes."""
        return Loihi2Target() if precision == "fixed" and "float" in self.precisions else self

    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        circuit, blockers = outline_circuit(graph, generate=True)
        return [*blockers, *unknown_functions(circuit)]

    def caveats(self, graph: ir.Graph) -> tuple[str, ...]:
        return tuple(_beyond_the_chip(outline_circuit(graph, generate="float" in self.precisions).circuit))

    def float_form(self, graph: ir.Graph) -> ir.Source:
        return FloatCircuit(graph, to_circuit(graph, generate=True))

    def quantise(self, graph: ir.Graph, calibration: np.ndarray, precision: str) -> IntegerNetwork:
        from snn_exporters.loihi.quantise import quantise

        if isinstance(graph, StoredGraph):
            return stored_network(graph, calibration)
        return quantise(graph, calibration, may_split=not isinstance(self, NetxTarget))

    def work(self, job: Job) -> WorkCounter:
        from snn_exporters.lava.work import circuit_work

        return circuit_work(job)

    def write(self, job: Job, path: Path) -> Written:
        network = _fixed(job) if job.fixed else None
        circuit = network.circuit if network else to_circuit(job.graph, generate=True)
        period = circuit.hardware_period if network and not network.always_silent else circuit.shortest_period
        manifest = manifest_of(circuit, network.neurons if network else None, period)
        write_network(manifest, path)
        timing = {"steps_per_sample": manifest["period"], "latency_steps": circuit[circuit.output].start}
        return Written(tuple(_input_notes(circuit, network)), timing)

    def run(
        self, job: Job, path: Path, batches: Iterable[np.ndarray], record: bool
    ) -> Generator[ir.Trace, None, None]:
        graph, network = job.graph, _fixed(job) if job.fixed else None
        circuit = network.circuit if network else to_circuit(graph, generate=True)
        keys = layer_keys(circuit)
        recorded = [each.name for each in circuit.populations if record and each.role is Role.NEURON]
        with lava_worker(path, netx=isinstance(self, NetxTarget), record=record, stock=self.stock) as worker:
            for batch in batches:
                circuit.check_input(batch)
                samples = network.encode(batch).astype(np.int32) if network else batch
                values = worker.run(samples.reshape(len(batch), graph.steps if graph.temporal else 1, -1))
                spikes = {name: values[keys[name]] for name in recorded}
                yield trace_of(
                    graph, values[keys[circuit.output]], network.output_scale if network else 1, spikes
                )


class Loihi2Target(Loihi2Options, LavaTarget):
    """A folder to take to the hardware."""

    precisions = ("fixed",)

    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        return fixed_point_blockers(graph)

    def write(self, job: Job, path: Path) -> Written:
        from snn_exporters.lava.fit import caveats, fit_problems, layer_fits, load_chip

        network, chip = _fixed(job), load_chip(self.chip)
        circuit = network.circuit
        manifest = manifest_of(circuit, network.neurons, circuit.hardware_period)
        layers, doubts = layer_fits(manifest, chip), list(caveats(manifest))
        problems, cores = fit_problems(layers, chip), sum(layer.cores or 0 for layer in layers)
        fit = {
            "chip": chip.name,
            "neurons": sum(layer.neurons for layer in layers),
            "synapses": sum(layer.synapses for layer in layers),
            "estimated_cores": None if problems else cores,
            "estimated_chips": None if problems else ceil(cores / chip.cores),
            "steps_per_sample": manifest["period"],
            "latency_steps": circuit[circuit.output].start,
            "fit_estimate": [asdict(layer) for layer in layers],
        }
        write_network(
            manifest | {"interface": interface(network) | job.for_the_host, "fit": fit}, path, compress=True
        )
        write_kit(network, job.examples, doubts, path)
        notes = [NOT_ON_SILICON, *_input_notes(circuit, network)]
        notes += [f"It does not fit: {problem}." for problem in problems]
        return Written((*notes, *(f"A chip may not accept this: {doubt}" for doubt in doubts)), fit)


class NetxTarget(LavaTarget):
    """A file for lava-dl's loader."""

    precisions = ("fixed",)

    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        circuit, lost = outline_circuit(graph)
        # A refused layer leaves a gap in the circuit, which says nothing about those after it.
        whole = {each.path for each in circuit.populations if each.projections or not lost}
        unchained = netx_blockers(circuit, own_biases=isinstance(graph, StoredGraph))
        return fixed_point_blockers(graph) + [each for each in unchained if each.path in whole]

    def write(self, job: Job, path: Path) -> Written:
        from snn_exporters.lava.netx import write_netx

        if blockers := self.blockers(job.graph):
            raise Refusal("be written as NetX", blockers)
        network = _fixed(job)
        loader = write_netx(network, job.for_the_host, path)
        arguments = ", ".join(f"{name}={value}" for name, value in loader.items())
        notes = (
            NOT_ON_SILICON,
            f"Load it with netx.hdf5.Network(path, {arguments}); other arguments give another network.",
            f"Send round(x * {network.input_scale!r}), a new sample every {loader['reset_interval']} steps.",
            *_input_notes(network.circuit, network),
        )
        return Written(
            notes, loader | {"input_scale": network.input_scale, "output_scale": network.output_scale}
        )


def _beyond_the_chip(circuit: Circuit) -> Iterator[str]:
    populations = circuit.populations
    if paths := dict.fromkeys(each.path for each in populations if each.cell):
        yield (
            f"Lava runs {', '.join(paths)} in generated processes, in float only. "
            "Loihi 2 would need microcode for them, which snn-deploy does not write."
        )
    if paths := dict.fromkeys(each.path for each in populations if any(p.instant for p in each.projections)):
        yield (
            f"The loop through {', '.join(paths)} has more layers than steps of delay, so it gets generated "
            "synapses that take no time. Those of Loihi 2 take a step."
        )


def _input_notes(circuit: Circuit, network: FixedNetwork | None) -> Iterator[str]:
    if circuit.input_levels:
        yield "It is exact for {} to {} events a bin, and wrong beyond.".format(*circuit.input_levels)
    if network and network.clips_input:
        yield f"Cut the scaled input off at {network.input_limit} on either side of zero."


def _fixed(job: Job) -> FixedNetwork:
    if not isinstance(job.fixed, FixedNetwork):
        raise DeployError("this target holds only fixed-point networks; pass --precision fixed")
    return job.fixed
