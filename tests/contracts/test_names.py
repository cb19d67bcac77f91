import ast
from collections import Counter
from pathlib import Path

import grimp
import networkx

ROOT = Path(__file__).parents[2]


def test_no_name_means_two_classes():
    files = (
        file for folder in ("snn_deploy", "exporters", "energy") for file in (ROOT / folder).rglob("*.py")
    )
    nodes = (node for file in files for node in ast.parse(file.read_text(encoding="utf-8")).body)
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and for types alone, count too."""
    graph = grimp.build_graph("snn_deploy", "snn_exporters", "snn_energy", cache_dir=None)
    imports = networkx.DiGraph(
        {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    )
    assert len(imports) > 100
    assert [circle for circle in networkx.strongly_connected_components(imports) if len(circle) > 1] == []
