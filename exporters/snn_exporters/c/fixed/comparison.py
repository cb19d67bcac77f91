"""The table that compares each layer of the integer network with the float one."""

from collections.abc import Iterator

from snn_deploy import ir
from snn_deploy.integers import QuantisedLayer, compare_layers
from snn_deploy.integers.calibration import ReferenceRun
from snn_exporters.c.fixed.network import CNetwork


def compared_layers(network: CNetwork, probe: ReferenceRun) -> tuple[QuantisedLayer, ...]:
    graph, saturations = network.graph, network.saturations(probe.samples)
    layers = {}
    for node in dict.fromkeys([*graph.spiking, graph[graph.output]]):
        feeding = list(_feeding(network, node.name if node in graph.spiking else network.exact.output.name))
        layers[node.name] = QuantisedLayer(
            path=node.path,
            threshold=_threshold(network, node),
            weight_error=_weight_error(network, feeding),
            overflows=sum(saturations.pop(each.path, 0) for each in feeding),
        )
    return compare_layers(network, probe, layers)


def _feeding(network: CNetwork, name: str) -> Iterator[ir.Node]:
    """A node of the float program, and the nodes between it and the neurons that it reads."""
    seen, waiting = set(network.exact.recorded), [name]
    while waiting:
        node = network.exact[waiting.pop()]
        yield node
        waiting += sorted(set(node.inputs) - seen)
        seen.update(node.inputs)


def _threshold(network: CNetwork, node: ir.Node) -> int | None:
    found = (p for p in network.record.constants if (p.node, p.quantity) == (node.name, "threshold"))
    return next((round(float(each.exact.max()) * each.scale) for each in found), None)


def _weight_error(network: CNetwork, nodes: list[ir.Node]) -> float:
    weights = [network.record.weights[node.name] for node in nodes if node.name in network.record.weights]
    total = sum(each.squared_size for each in weights)
    return (sum(each.squared_error for each in weights) / total) ** 0.5 if total else 0.0
