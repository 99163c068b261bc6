import functools
import shlex
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from npuc import plugin
from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.step.simulate import logits_of
from npuc.ir import registry
from npuc.tools.cli.opt import main
from tests.checkpoints import PlainModel, write_checkpoint

NORM = """
func.func @norm(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = llm.rms_norm %x {epsilon = 1e-5} : tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
"""
SQUARE = NORM.replace("llm.rms_norm %x {epsilon = 1e-5}", "demo.square %x")
MARK = 'op.attributes["marked"] = UnitAttr()'


def pass_source(body, name="mine"):
    return f"""from __future__ import annotations
from dataclasses import dataclass
from xdsl.dialects.builtin import UnitAttr
from npuc.plugin import *

@dataclass(frozen=True)
class Mine(ModulePass):
    name = "{name}"
    level: int = 0

    def apply(self, ctx, op):
        ops = list(next(functions(op)).body.ops)
{textwrap.indent(body, " " * 8)}
"""


@pytest.fixture
def opt(tmp_path, capsys, monkeypatch):
    """Runs npuc-opt beside a plugin and a norm, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.mlir").write_text(NORM)

    def run(arguments, source=None):
        if source is not None:
            (tmp_path / "mine.py").write_text(source)
        status = main(shlex.split(arguments))
        captured = capsys.readouterr()
        assert "Traceback" not in captured.err
        return status, captured.out, captured.err

    return run


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a package with an entry point look installed, as pip would leave it."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(registry, "installed", functools.cache(registry.installed.__wrapped__))

    def add(name, source, group="npuc.plugins", target=""):
        (site / f"{name}.py").write_text(source)
        (record := site / f"{name}-1.0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (record / "entry_points.txt").write_text(f"[{group}]\n{name} = {name}{target}\n")

    return add


def test_a_loaded_pass_runs_is_listed_and_is_then_forgotten(opt):
    status, output, _ = opt("in.mlir --load mine.py --mine=level=2", pass_source(MARK))
    assert (status, "attributes {marked}" in output) == (0, True)
    assert "mine  [the plugin mine.py]" in opt("--load mine.py --list-passes")[1]
    assert "unknown pass 'mine'" in opt("in.mlir --mine")[2]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("1 / 0", "the pass 'mine' failed: ZeroDivisionError: division by zero\n  --> "),
        ("ops[0].detach()", "the IR is invalid after the pass 'mine'"),
        ("ops[1].attributes.clear()", "invalid after the pass 'mine'"),
        ("raise InputError('no luck')", "error: no luck\n   = note: in the pass 'mine'"),
    ],
)
def test_a_failing_pass_names_itself_and_leaves_a_reproducer(opt, tmp_path, body, named):
    (tmp_path / "out.mlir").write_text("earlier")
    arguments = "in.mlir -o out.mlir --load mine.py -p 'decompose-rmsnorm,mine{level=3},dce'"
    status, _, errors = opt(arguments, pass_source(body))
    assert (status, (tmp_path / "out.mlir").read_text()) == (2, "earlier")
    assert named in errors
    command = errors.partition("to reproduce it: npuc-opt ")[2].partition("\n")[0]
    assert command.endswith("'--pipeline=mine{level=3}'")
    assert "llm.rsqrt" in (tmp_path / shlex.split(command)[0]).read_text()
    assert named in opt(command)[2]


def test_a_crash_points_at_the_plugins_own_line(opt):
    errors = opt("in.mlir --load mine.py --mine", pass_source("shape_of(ops[0].location)"))[2]
    assert "mine.py:13, in apply\n   |  shape_of(ops[0].location)" in errors


def test_check_results_names_the_first_pass_to_change_them(opt):
    wrong = "(y,) = ops[-1].operands\nops[-1].operands = [Build.before(ops[-1])(llm.NegOp, y)]"
    pipeline = "decompose-rmsnorm,mine,fuse-rmsnorm,mine"
    status, _, errors = opt(
        f"in.mlir --load mine.py -p {pipeline} --check-results", pass_source(wrong)
    )
    assert status == 1
    assert "the pass 'mine' changed the module's results" in errors
    assert "it is pass 2 of the pipeline" in errors
    with registry.loaded(["mine.py"]), pytest.raises(AssertionError, match="'mine' changed"):
        plugin.assert_same_results(NORM, "mine")


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("def broken(:\n", "SyntaxError: invalid syntax\n  --> mine.py:1"),
        ("import no_such_package\n", "ModuleNotFoundError: No module named 'no_such_package'"),
        ("import sys; sys.exit(0)\n", "SystemExit"),
        ("from npuc.passes.model.clean_up import CleanUpPass\n", "defines no pass"),
    ],
)
def test_a_file_that_cannot_be_loaded_stops_the_run(opt, source, named):
    status, _, errors = opt("in.mlir --load mine.py", source)
    assert (status, named in errors, "mine.py" in errors) == (2, True, True)


def test_installed_plugins_work_beside_broken_and_clashing_ones(opt, install):
    install("a_good", pass_source(MARK))
    install("b_broken", "raise RuntimeError('no luck')")
    install("c_repeats", pass_source("1 / 0"), target=":Mine")
    install("d_shadows", pass_source("1 / 0", "decompose-rmsnorm"))
    universe = (
        "from xdsl.universe import Universe\nU = Universe(all_passes={'other': lambda: Mine})"
    )
    install("e_for_xdsl", pass_source("pass", "other") + universe, "xdsl.universe", ":U")
    install("f_mistyped", pass_source("pass", "odd").replace("level: int", "level: Missing"))
    status, output, errors = opt("in.mlir -p mine,other,decompose-rmsnorm")
    assert (status, "{marked}" in output, "llm.rsqrt" in output) == (0, True, True)
    assert "'b_broken' (b_broken) is broken, and is skipped: RuntimeError: no luck" in errors
    assert "the options of 'odd' in the plugin 'f_mistyped'" in errors
    assert "'c_repeats' (c_repeats:Mine) is ignored: the plugin 'a_good'" in errors
    assert "'decompose-rmsnorm' of the plugin 'd_shadows' (d_shadows) is ignored: npuc" in errors


DIALECT = """
from xdsl.ir import Dialect
from xdsl.irdl import irdl_op_definition, operand_def
from npuc.plugin import *

@irdl_op_definition
class SquareOp(TensorOp):
    name = "demo.square"
    input = operand_def()

    def evaluate(self, x):
        return x * x

    def expand(self, build):
        return build(llm.{}, self.input, self.input)

DEMO = Dialect("demo", [SquareOp])
LOWER = NamedPipeline("lower-demo", lambda: "expand-ops,clean-up")
"""


@pytest.mark.parametrize(("lowering", "status"), [("MulOp", 0), ("AddOp", 1)])
def test_an_op_brings_its_semantics_and_its_lowering(opt, tmp_path, lowering, status):
    (tmp_path / "in.mlir").write_text(SQUARE)
    result = opt("in.mlir --load mine.py --lower-demo --check-results", DIALECT.format(lowering))
    assert result[0] == status
    assert ("%y = llm.mul %x, %x" in result[1]) == (status == 0)


def test_semantics_that_crash_are_blamed_on_their_line(opt, tmp_path):
    (tmp_path / "in.mlir").write_text(SQUARE)
    source = DIALECT.format("MulOp").replace("x * x", "x * None")
    errors = opt("in.mlir --load mine.py --dce --check-results", source)[2]
    assert "cannot be run before the pass 'dce': TypeError" in errors
    assert "in evaluate" in errors


IMPORTER = """
from npuc.plugin import Importer, open_checkpoint
LINK = Importer("link", lambda p: p.suffix == ".link", lambda p: open_checkpoint(p.read_text()))
EMPTY = Importer("empty", lambda path: path.suffix == ".empty", lambda path: None)
"""


def test_an_importer_adds_a_kind_of_model(tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    (tmp_path / "mine.py").write_text(IMPORTER)
    for name in ("model.link", "model.empty"):
        (tmp_path / name).write_text(str(folder))
    with registry.loaded([tmp_path / "mine.py"]):
        logits = logits_of(plugin.import_model(tmp_path / "model.link"), [1, 2])
        with pytest.raises(plugin.InputError, match="the importer 'empty' gave a NoneType"):
            plugin.import_model(tmp_path / "model.empty")
    np.testing.assert_allclose(logits, PlainModel(folder).logits([1, 2]), atol=1e-4)


def test_another_thread_does_not_see_a_loaded_plugin(tmp_path):
    (tmp_path / "mine.py").write_text(pass_source(MARK))
    with registry.loaded([tmp_path / "mine.py"]), ThreadPoolExecutor(1) as pool:
        assert registry.current().find_step("mine")
        assert pool.submit(lambda: registry.current().find_step("mine")).result() is None


BARE_IR = """
from npuc.plugin import *

def load(path):
    checkpoint = open_checkpoint(path.parent)
    return ModuleOp([checkpoint.config.function(checkpoint.weights)]){}

BARE = Importer("bare", lambda path: path.suffix == ".bare", load)
"""


@pytest.mark.parametrize(("given", "has_one"), [("", True), (", None", False)])
def test_an_importer_of_ir_gets_the_tokenizer_beside_it_or_names_its_own(tmp_path, given, has_one):
    model = write_checkpoint(tmp_path / "model", num_hidden_layers=1) / "model.bare"
    model.touch()
    (tmp_path / "mine.py").write_text(BARE_IR.format(given))
    with registry.loaded([tmp_path / "mine.py"]):
        assert bool(ModelInfo.of(plugin.import_model(model)).tokenizer) == has_one


LOWERING = """
from npuc.plugin import *

@lowering("{}", llm.RmsNormOp)
def mine(to, op):
    return {}
"""


@pytest.mark.parametrize(
    ("target", "written", "status", "shown"),
    [
        ("npu", "to.compute('Relu', [to.rows(op.input)], to.name)", 0, "%y = qnn.relu"),
        ("npu", "None", 0, "%y = qnn.rms_norm"),
        ("npu", "to.number('one', 1, qnn.DataType.F32)", 1, "gave [1] for [4, 8]"),
        ("npu", "1 / 0", 2, "mine.py:6, in mine"),
        ("cpu", "to(llm.NegOp, op.input)", 0, 'function = "neg"'),
        ("cpu", "to(llm.RmsNormOp, op.input, epsilon=0.1)", 1, "its lowering never ends"),
        ("gpu", "None", 2, "unknown target 'gpu'"),
    ],
)
def test_a_plugins_lowering_is_tried_before_npucs_own(opt, target, written, status, shown):
    passes = "place-on-cpu,lower-to-cpu" if target == "cpu" else "lower-to-qnn"
    result = opt(f"in.mlir --load mine.py -p {passes}", LOWERING.format(target, written))
    assert (result[0], shown in result[1] + result[2]) == (status, True), result


@pytest.mark.parametrize(
    ("header", "named"),
    [
        ("// RUN: npuc-opt %s | filecheck %s\n// CHECK: llm.rsqrt", "filecheck"),
        ("// RUN: not npuc-opt %s", "exited with status 0"),
        ("// RUN: npuc-opt %s --verify-diagnostics\n// expected-error {{luck}}", "not produced"),
        ("// RUN: npuc-opt %s --verify-diagnostics\nluck", "unexpected error: unknown op"),
        ("", "has no RUN line"),
    ],
)
def test_a_file_check_can_fail(tmp_path, header, named):
    (tmp_path / "test.mlir").write_text(header + NORM)
    with pytest.raises(AssertionError, match=named):
        plugin.check_file(tmp_path / "test.mlir")
