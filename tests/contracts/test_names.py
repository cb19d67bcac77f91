import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_no_name_means_two_classes():
    files = (
        file for folder in ("snn_deploy", "exporters", "energy") for file in (ROOT / folder).rglob("*.py")
    )
    nodes = (node for file in files for node in ast.parse(file.read_text(encoding="utf-8")).body)
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []
