"""The import rules and the module table of docs/contributing.md."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest
from conftest import ROOT

PACKAGE = "signs_and_steering"
SCRIPTS = sorted(path.stem for path in ROOT.glob("*.py") if path.stem != "util")
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in [*ROOT.glob("*.py"), *(ROOT / PACKAGE).rglob("*.py")]
    if path.stem != "__init__"
}
SUBPACKAGE_LAYERS = {"signs": 1, "steering": 1, "serving": 2, "simulation": 2}


def find_imports(module):
    """Return the project's modules that `module` imports, at the top or inside functions."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names & MODULES.keys()


def get_layer(module):
    if not module.startswith(PACKAGE):
        return 3 if module == "util" else 4
    return SUBPACKAGE_LAYERS.get(module.split(".")[1], 0)


def test_imports_are_layered_and_acyclic():
    graph = {module: find_imports(module) for module in MODULES}
    graphlib.TopologicalSorter(graph).prepare()  # This raises CycleError.
    violations = [
        (module, imported)
        for module, imports in graph.items()
        for imported in imports
        if imported in SCRIPTS or get_layer(imported) > get_layer(module)
    ]
    assert violations == []


def test_contributing_page_lists_all_modules():
    documented = re.findall(r"(?m)^\| `([\w.]+)` \|", (ROOT / "docs" / "contributing.md").read_text(encoding="utf-8"))
    assert sorted(f"{PACKAGE}.{name}" for name in documented) == sorted(name for name in MODULES if "." in name)


@pytest.mark.parametrize("script", SCRIPTS)
def test_importing_script_does_not_import_keras(script):
    code = f"import sys, {script}; print('keras' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "False"
