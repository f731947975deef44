"""Imports point one way."""

import ast
import graphlib
import re

from tests.engine.support import ROOT


def name_of(path):
    return ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in (ROOT / "src").rglob("*.py")}


def imported_by(path):
    """Inside functions too, and under `TYPE_CHECKING`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"a relative import in {path}"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_no_modules_import_each_other_in_a_cycle():
    graph = {name: MODULES.keys() & imported_by(path) for name, path in MODULES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # It raises, naming a cycle.
    assert order.index("feedline.loader") < order.index("feedline.integrations.frameworks")


def test_imports_point_down_the_table_in_the_architecture():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    table = page.partition("## The packages")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    order = re.findall(r"`(\w+)", first_cells)
    upward = [
        f"{name} imports {other}"
        for name, path in MODULES.items()
        if name not in ("feedline", "feedline.__main__")
        for other in MODULES.keys() & imported_by(path)
        if order.index(other.split(".")[1]) < order.index(name.split(".")[1])
    ]
    assert not upward
