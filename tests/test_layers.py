"""Imports point only upwards in the table of folders in docs/architecture.md."""

import ast
import functools
import re
from pathlib import Path

import networkx as nx
import pytest

from npuc.targets.modes import MODES
from npuc.targets.parts import NAMES, module_name

LAYERS = ["ir", "dialects", "importers", "targets", "passes", "runtime", "tools"]
GENERAL = ("passes.model", "passes.quant", "passes.steps", "passes.stages", "passes.options")
GENERAL += ("passes.pipelines", "targets.bundle.emitter", "targets.bundle.binaries")
HTP = ("targets.htp", "passes.htp", "runtime.htp")
# Their subject is Qualcomm's NPU or its libraries. Anything else goes through targets/parts.py.
ABOUT_THE_HTP = (
    *("targets.genie", "runtime.device", "tools.device.doctor", "tools.cli.doctor"),
    *("tools.explain", "tools.cli.explain", "tools.reports.inspecting", "tools.cli.inspect"),
    *(
        "tools.speed",
        "tools.compiling.drafts",
        "tools.compiling.plan",
        "tools.gate.emulation",
        "tools.diff.tracing",
    ),
    "tools.device.app",
)
ROOT = Path(__file__).parents[1]


def modules_imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name.removeprefix("npuc.") for name in names if name.startswith("npuc."))


def layers_imported(source):
    # The public API stands on the last layer.
    layers = (name.partition(".")[0] for name in modules_imported(source))
    return [layer if layer in LAYERS else LAYERS[-1] for layer in layers]


@functools.cache
def import_graph():
    """Every import counts, even one inside a function."""
    files = (file for layer in LAYERS for file in (ROOT / layer).rglob("*.py"))
    sources = {".".join(f.relative_to(ROOT).with_suffix("").parts): f.read_bytes() for f in files}
    graph = nx.DiGraph()
    graph.add_nodes_from(sources)
    for module, source in sources.items():
        for name in modules_imported(source):
            homes = (
                name,
                f"{name}.__init__",
                parent := name.rpartition(".")[0],
                f"{parent}.__init__",
            )
            graph.add_edges_from([(module, home) for home in homes if home in sources][:1])
    return graph


def is_of_a_target(module):
    return module.startswith(("passes.htp", "passes.cpu", "targets.htp", "targets.cpu"))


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


def test_no_general_pass_reaches_a_target():
    graph = import_graph()
    general = [name for name in graph if name.startswith(GENERAL)]
    assert {"passes.steps.partition", "passes.pipelines", "targets.bundle.emitter"} <= {*general}
    assert any(map(is_of_a_target, graph["passes.htp.stages"])), "a target can be seen"
    reached = ((name, used) for name in general for used in nx.descendants(graph, name))
    assert [pair for pair in reached if is_of_a_target(pair[1])] == []


def test_only_the_htps_own_tools_import_it():
    graph = import_graph()
    users = {name for name, used in graph.edges if used.startswith(HTP)}
    assert sorted(name for name in users if not name.startswith(HTP + ABOUT_THE_HTP)) == []
    assert [start for start in ABOUT_THE_HTP if not any(n.startswith(start) for n in users)] == []


@pytest.mark.parametrize("target", NAMES)
def test_a_target_has_each_part(target):
    for layer, names in {"targets": "costs emitter", "passes": "target stages"}.items():
        for name in names.split():
            assert module_name(target, layer, name).removeprefix("npuc.") in import_graph()


def test_nothing_tests_the_name_of_a_mode():
    """Code asks the mode's entry in targets/modes.py, or a target, for what it needs to know."""
    found = []
    for file in (file for layer in LAYERS[3:] for file in (ROOT / layer).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Compare):
                words = set(re.findall(r"[\w-]+", ast.unparse(node)))
                if "mode" in words and words & MODES.keys():
                    found.append(f"{file.relative_to(ROOT)}:{node.lineno}")
    assert found == []


@pytest.mark.parametrize("layer", ["ir.", "tools."])
def test_a_layers_files_import_each_other_in_no_circle(layer):
    files = import_graph().subgraph(name for name in import_graph() if name.startswith(layer))
    assert list(nx.simple_cycles(files)) == []
