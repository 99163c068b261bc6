"""Imports point only upwards in the table of folders in docs/architecture.md."""

import ast
from pathlib import Path

import pytest

LAYERS = ["ir", "dialects", "importers", "targets", "passes", "runtime", "tools"]
ROOT = Path(__file__).parents[1]


def layers_imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *inside in ((prefix + alias.name).split(".") for alias in node.names):
                if package == "npuc" and inside:
                    # The public API stands on the last layer.
                    yield inside[0] if inside[0] in LAYERS else LAYERS[-1]


def test_every_form_of_import_is_seen():
    source = "import npuc.ir.text\ndef f():\n from npuc import runtime\n from npuc.plugin import x"
    assert sorted(layers_imported(source)) == ["ir", "runtime", "tools"]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    files = list((ROOT / layer).rglob("*.py"))
    assert files
    later = LAYERS[LAYERS.index(layer) + 1 :]
    wrong = [(f, used) for f in files for used in layers_imported(f.read_bytes()) if used in later]
    assert wrong == []
