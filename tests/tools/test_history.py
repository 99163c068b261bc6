"""A compile is held to the model as imported, and the pass that moved it is named."""

import re
from pathlib import Path

import pytest

from npuc.passes.quant.channels import change
from npuc.passes.quant.rotate_values import RotateValues
from npuc.tools.cli import opt
from tests.commands import SMALL, refusal, succeeds
from tests.tools.faults import projection

LOAD = ("--load", Path(__file__).with_name("faults.py"))
CPU = ("--mode", "cpu", "--context", "64", "--chunk", "16")
MODES = [
    CPU,
    *(
        pytest.param((*SMALL, "--mode", mode), marks=pytest.mark.extended)
        for mode in ("hybrid", "npu-prefill", "lookahead")
    ),
]


def npuc_opt(source, pipeline, output):
    assert opt.main([*map(str, (source, *LOAD, f"--pipeline={pipeline}", "-o", output))]) == 0
    return output


@pytest.fixture
def imported(small_model, tmp_path):
    succeeds("import", small_model, "-o", tmp_path / "imported.mlir")
    return tmp_path / "imported.mlir"


def emitted(source, *pipelines):
    """The words that emit it, without the plugin, after each pipeline and then the compile's."""
    for number, each in enumerate([*pipelines, "compile{mode=cpu context=64 chunk=16}"]):
        source = npuc_opt(source, each, source.with_name(f"{number}.mlir"))
    return "emit", source, "-o", source.with_name("bundle")


@pytest.mark.parametrize("mode", MODES)
def test_a_plugin_that_changes_the_model_is_named(small_model, tmp_path, mode):
    swap = ("--after", "expand-ops=swap-operands", "-o", tmp_path / "bundle")
    message = refusal("compile", small_model, *mode, *LOAD, *swap, status=1)
    assert "the pass 'swap-operands' changed what the model computes" in message
    assert "changes_model = True" in message


@pytest.mark.parametrize(
    "place", ["expand-ops", pytest.param("quantize-blocks", marks=pytest.mark.extended)]
)
def test_a_pass_may_mean_to(small_model, tmp_path, place):
    swap = ("--after", f"{place}=swap-on-purpose", "-o", tmp_path / "bundle")
    summary = succeeds("compile", small_model, *CPU, *LOAD, *swap).out
    assert "against the model as changed by swap-on-purpose" in summary


@pytest.mark.extended
def test_one_of_our_own_rewrites_is_named(small_model, tmp_path, monkeypatch):
    def wrongly(self, ctx, module):
        change(projection(module, "model.layers.0.mlp.up_proj"), 1, lambda weight: weight * 3.0)

    monkeypatch.setenv("NPUC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(RotateValues, "apply", wrongly)
    message = refusal("compile", small_model, *SMALL, "-o", tmp_path / "bundle", status=1)
    assert "the pass 'rotate-values' changed" in message
    assert "a fault in npuc" in message


@pytest.mark.parametrize(
    ("pipelines", "culprit"),
    [
        (["swap-operands", "name-tensors"], "swap-operands"),
        (["scale-logits{factor=0.5}"], "expand-ops"),
        (["wrong-rewrite,swap-on-purpose"], "wrong-rewrite"),
    ],
)
def test_the_history_goes_through_text(imported, pipelines, culprit):
    assert f"the pass '{culprit}' changed" in refusal(*emitted(imported, *pipelines), status=1)


def test_a_sound_expansion_needs_no_plugin_to_emit(imported):
    assert "changed by scale-logits" in succeeds(*emitted(imported, "scale-logits{factor=2}")).out


@pytest.mark.extended
def test_an_edit_is_named_until_the_history_is_deleted(imported):
    named = npuc_opt(imported, "name-tensors,fold-norms", imported.with_name("named.mlir"))
    named.write_text(re.sub(r"swiglu (%\S+), (%\S+)", r"swiglu \2, \1", named.read_text()))
    assert "an edit to the IR" in refusal(*emitted(named), status=1)
    named.write_text(re.sub(r"float\.history = .*?moved = \[\]\}, ", "", named.read_text()))
    succeeds(*emitted(named))
