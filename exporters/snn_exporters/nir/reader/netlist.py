"""The nodes and edges of a NIR file, with nested graphs opened up."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from snn_deploy.targets import DeployError
from snn_exporters.hdf5 import Tree, read_tree
from snn_exporters.nir.reader.metadata import KEY, ExportMetadata, parse_metadata


@dataclass
class Netlist:
    """A node of a nested graph is called `outer.inner`. `inputs` and `outputs` are the outermost ones."""

    path: Path
    metadata: ExportMetadata | None = None
    attachments: Tree = field(default_factory=dict)  # all of the graph's metadata, as it is stored
    nodes: dict[str, Tree] = field(default_factory=dict)
    edges: list[tuple[str, str]] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_netlist(path: Path, metadata: ExportMetadata | None = None) -> Netlist:
    """`metadata` stands in for the file's own, which is then not looked at."""
    graph = read_tree(path, "NIR").get("node")
    if _kind(graph) != "NIRGraph":
        raise DeployError(f"{path} holds no NIR graph")
    assert isinstance(graph, dict)
    net = Netlist(path, metadata)
    if metadata is None and isinstance(stored := graph.get("metadata"), dict) and KEY in stored:
        net.metadata, net.attachments = parse_metadata(str(stored[KEY]), path), stored
    net.inputs, net.outputs = _open(net, graph, "")
    return net


def _kind(node: object) -> str | None:
    return kind if isinstance(node, dict) and isinstance(kind := node.get("type"), str) else None


def _open(net: Netlist, graph: Tree, prefix: str) -> tuple[list[str], list[str]]:
    """Add a graph's contents to `net`, and give the names of its inputs and outputs."""
    nodes, edges = graph.get("nodes"), graph.get("edges")
    pairs = isinstance(edges, np.ndarray) and edges.dtype == object and edges.shape[1:] == (2,)
    if not pairs or not isinstance(nodes, dict) or not all(map(_kind, nodes.values())):
        raise DeployError(f"{net.path} is damaged: graph {prefix}node lacks its edges or its nodes' types")
    ports: dict[str, tuple[list[str], list[str]]] = {}  # of each nested graph
    for name, node in nodes.items():
        if node["type"] == "NIRGraph":
            ports[name] = _open(net, node, f"{prefix}{name}.")
        elif net.nodes.setdefault(prefix + name, node) is not node:
            raise DeployError(f"{net.path} has two nodes called {prefix}{name}")

    def end(name: str, leaving: bool) -> str:
        """The node that an edge really starts or ends at."""
        if name not in ports:
            return prefix + name
        inputs, outputs = ports[name]
        candidates = outputs if leaving else inputs
        if len(candidates) != 1:
            raise DeployError(
                f"{net.path}: an edge meets {prefix}{name}, which needs one input and one output"
            )
        return candidates[0]

    for source, target in _repaired_edges(net, prefix, nodes, np.asarray(edges).tolist()):
        net.edges.append((end(source, leaving=True), end(target, leaving=False)))
    inputs, outputs = (
        [prefix + n for n in nodes if nodes[n]["type"] == kind] for kind in ("Input", "Output")
    )
    return inputs, outputs


def _repaired_edges(net: Netlist, prefix: str, nodes: Tree, edges: list[list[str]]) -> list[list[str]]:
    """One published file calls a node by one name in its edges and by another in its nodes."""
    named = {name for edge in edges for name in edge}
    unknown = sorted(name for name in named if name not in nodes and prefix + name not in net.nodes)
    if not unknown:
        return edges
    unused = [name for name in nodes if name not in named]
    if len(unknown) > 1 or len(unused) != 1:
        raise DeployError(f"{net.path} is damaged: an edge names {prefix}{unknown[0]}, which is no node")
    net.notes.append(
        f"The file's edges name {prefix}{unknown[0]}, which is no node; "
        f"it is taken to be {prefix}{unused[0]}, the one node that no edge names."
    )
    return [[unused[0] if name == unknown[0] else name for name in edge] for edge in edges]
