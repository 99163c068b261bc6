"""`--check-results` against faults planted at each stage, and the other ways to watch passes."""

from contextlib import suppress

import pytest
from xdsl.dialects.builtin import SymbolRefAttr
from xdsl.rewriter import Rewriter

import npuc as api
from npuc.ir.diagnostics import InputError, RefusalError
from npuc.ir.pipeline import parse_pipeline
from npuc.ir.syntax import to_attribute
from npuc.plugin import ModulePass, import_model, loaded, parse_module, print_module, run_pipeline
from npuc.tools.cli import opt
from npuc.tools.opt.checking import ResultChecker
from npuc.tools.opt.watching import until
from tests.commands import SMALL, npuc, refusal, succeeds
from tests.importers.families import write_case
from tests.tools import faults


def named(module, name, within=""):
    """The ops of this name, in the functions whose names start so."""
    ops = (op for op in module.walk() if op.name == name)
    found = [op for op in ops if op.parent_op().sym_name.data.startswith(within)]
    assert found, name
    return found


def setting(name, attribute, value, within=""):
    def plant(module):
        for op in named(module, name, within):
            op.attributes[attribute] = to_attribute(value)

    return plant


def swapping(name, first=0, second=1, within=""):
    def plant(module):
        for op in named(module, name, within):
            op.operands[first], op.operands[second] = op.operands[second], op.operands[first]

    return plant


def skipping(name, within=""):
    def plant(module):
        op = named(module, name, within)[0]
        op.results[0].replace_all_uses_with(op.operands[0])

    return plant


def borrowing(name, *operands, within=""):
    """The second such op takes these operands from the first."""

    def plant(module):
        first, second = named(module, name, within)[:2]
        for at in operands:
            second.operands[at] = first.operands[at]

    return plant


def drop_the_window(module):
    for op in named(module, "llm.attention"):
        del op.attributes["window"]


def crossing(name, within=""):
    """Layer 0's caches for layer 1's. If they are quantized, the verifier sees it."""

    def plant(module):
        for op in named(module, name, within):
            op.attributes["cache"] = SymbolRefAttr(op.symbol.translate({48: "1", 49: "0"}))

    return plant


SLOW_ROPE = [0.5] * 8
FAULTS = {
    "float": {
        "SwiGLU's operands": swapping("llm.swiglu"),
        "no window": drop_the_window,
        "a window one too wide": setting("llm.attention", "window", 13),
        "another epsilon": setting("llm.rms_norm", "epsilon", 1e-3),
    },
    "quantized": {
        "no window": drop_the_window,
        "cosines for sines": swapping("llm.rope", 1, 2),
        "another layer's keys": borrowing("llm.attention", 1),
    },
    "cached": {
        "another layer's cache": borrowing("llm.cached_attention", 1, 4),
        "other frequencies": setting("step.rope_table", "frequencies", SLOW_ROPE),
        "no residual": skipping("llm.add"),
    },
    "steps": {
        "decode has another layer's cache": borrowing(
            "llm.cached_attention", 2, 5, within="decode"
        ),
        "verify has other frequencies": setting(
            "step.rope_table", "frequencies", SLOW_ROPE, "verify"
        ),
        "one prefill has no gate": skipping("llm.swiglu", "prefill_32"),
        "decode has no rotation": skipping("llm.rope", "decode"),
    },
    "graphs": {
        "decode's mask has another window": setting("step.mask", "window", 6, "decode"),
        "one graph's SwiGLU": swapping("llm.swiglu", within="prompt_ar16_cl64"),
    },
    "lowered": {
        "a difference is negated": swapping("qnn.sub", within="token"),
        "the mask is inverted": swapping("qnn.select", 1, 2, within="verify"),
        "no sigmoid": skipping("qnn.sigmoid", "prompt_ar32"),
    },
}
ON_THE_CPU = {
    "cached": {"the caches are read crossed": crossing("step.cache_read")},
    "lowered": {
        "decode reads them crossed": crossing("step.cache_read", "decode"),
        "verify writes them crossed": crossing("step.cache_write", "verify"),
    },
}


class Planting(ModulePass):
    name = "planting"

    def __init__(self, plant):
        object.__setattr__(self, "plant", plant)

    def apply(self, ctx, module):
        self.plant(module)


def at_each_stage(folder, options, stages):
    """A model with windows. No pass of npuc's own may trip the check."""
    module = import_model(write_case(folder, "mistral-window"))
    passes, done, found = parse_pipeline(f"compile{{{options} context=64 chunk=16}}"), 0, {}
    for stage in stages:
        wanted = until(stage, passes)
        run_pipeline(module, wanted[done:], [ResultChecker(verbose=False)])
        found[stage], done = module.clone(), len(wanted)
    return found


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    return at_each_stage(tmp_path_factory.mktemp("windows"), "soc=SM8650", FAULTS)


def missed(modules, planted):
    for stage, name, plant in ((s, *each) for s in planted for each in planted[s].items()):
        with suppress(RefusalError):
            run_pipeline(modules[stage].clone(), [Planting(plant)], [ResultChecker(verbose=False)])
            yield stage, name


@pytest.mark.extended
def test_each_planted_fault_is_caught(stages, tmp_path):
    assert [*missed(stages, FAULTS)] == []
    assert [*missed(at_each_stage(tmp_path, "mode=cpu", ON_THE_CPU), ON_THE_CPU)] == []


@pytest.mark.extended
def test_a_cache_that_is_read_must_be_written(stages):
    def erase_writes(module):
        for op in named(module, "step.cache_write", "decode"):
            Rewriter.erase_op(op)

    with pytest.raises(InputError, match=r"@key.0 is read, and this step never writes it"):
        run_pipeline(stages["steps"].clone(), [Planting(erase_writes)])


@pytest.mark.extended
def test_long_ir_is_brief_and_comes_back_whole(stages):
    text = print_module(stages["lowered"])
    assert "!qdq.q<" not in text.partition("builtin.module")[2]
    assert parse_module(text).is_structurally_equivalent(stages["lowered"])


PLUGIN = '''
from npuc.plugin import *

class Careless(ModulePass):
    """Builds each SwiGLU again, and the second one wrongly."""
    name = "careless"

    def apply(self, ctx, module):
        for at, op in enumerate([op for op in module.walk() if op.name == "llm.swiglu"]):
            replace(op, Build.before(op)(llm.SwiGluOp, *op.operands[:: -1 if at else 1]))

class Crashing(ModulePass):
    name = "crashing"

    def apply(self, ctx, module):
        next(functions(module)).attributes["left"] = module.attributes["llm.model"]
        1 / 0
'''


@pytest.fixture
def run_opt(small_model, tmp_path, capsys):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    succeeds("import", small_model, "-o", source := tmp_path / "model.mlir")

    def run(*words):
        status = opt.main([*map(str, (source, "--load", plugin, *words))])
        return status, *capsys.readouterr()

    return run


def test_bisecting_finds_the_rewrite_and_the_value(run_opt):
    status, _, said = run_opt("--pipeline=name-tensors,careless", "--bisect", "--trace-rewrites")
    assert status == 1
    assert said.count("careless #") == 2
    assert "after rewrite 2, of 2: %model.layers.1.mlp.swiglu = llm.swiglu -> llm.swiglu" in said
    assert "the first value to change is %model.layers.1.mlp.swiglu" in said


def test_dumps_are_replaced_and_a_failure_is_shown(run_opt, tmp_path):
    flags = ("--print-ir-tree-dir", dumps := tmp_path / "dumps", "--print-ir-after-failure")
    run_opt("--pipeline=name-tensors,decompose-rmsnorm", *flags)
    (dumps / "notes.txt").write_text("mine")
    status, _, said = run_opt("--pipeline=decompose-rmsnorm,crashing", *flags)
    assert status == 2
    assert "left = " in said.partition("IR Dump After Failed crashing")[2]
    kept = {"00-input.mlir", "01-decompose-rmsnorm.mlir", "02-crashing.failed.mlir", "notes.txt"}
    assert {path.name for path in dumps.glob("[!.]*")} == kept


def test_the_picture_draws_alike_layers_once(run_opt):
    _, picture, _ = run_opt("--view-op-graph")
    assert "model.layers.0 to model.layers.1 (×2)" in picture
    assert (picture.count("llm.swiglu"), picture.count("style=dashed") > 0) == (1, True)


def test_compile_stops_at_a_stage_and_checks_results(small_model, tmp_path):
    succeeds(
        "compile", small_model, *SMALL, "--compile-to", "float", "-o", ir := tmp_path / "a.mlir"
    )
    assert "llm.attention" in ir.read_text()
    assert "did you mean 'float'" in refusal(
        "compile", small_model, *SMALL, "--compile-to", "flaot", "-o", ir
    )
    planted = ("--load", faults.__file__, "--add-pass", "swap-operands", "--check-results")
    result = npuc("compile", small_model, *SMALL, *planted, "-o", tmp_path / "bundle")
    assert (result.status, "'swap-operands' changed the module's results" in result.err) == (
        1,
        True,
    )


@pytest.mark.extended
def test_a_plugins_file_is_loaded_by_explain_and_from_python(small_model, tmp_path):
    module = import_model(small_model)
    with loaded([faults.__file__]):
        run_pipeline(module, "scale-logits{factor=2}")
        (path := tmp_path / "scaled.mlir").write_text(print_module(module))
    words = ("explain", path, "--soc", "SM8650", "--offline", "--context", "32", "--chunk", "8")
    assert "--load" in refusal(*words)
    assert "this lowers" in succeeds(*words, "--load", faults.__file__).out
    with pytest.raises(InputError, match="unknown op"):
        api.explain(path, "SM8650", offline=True)
