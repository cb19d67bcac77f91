"""The order in which to run things that may feed each other in loops."""

from collections.abc import Hashable, Iterable, Mapping

import networkx as nx


def stages_of(sources: Mapping[str, Iterable[Hashable]]) -> list[list[str]]:
    """Names grouped into loops, with each group after those that it reads, and otherwise as given."""
    position = {name: index for index, name in enumerate(sources)}
    edges = nx.DiGraph((source, name) for name in sources for source in sources[name] if source in sources)
    edges.add_nodes_from(sources)
    loops = nx.condensation(edges)
    members = {loop: sorted(loops.nodes[loop]["members"], key=position.__getitem__) for loop in loops}
    order = nx.lexicographical_topological_sort(loops, key=lambda loop: position[members[loop][0]])
    return [members[loop] for loop in order]
