"""An edit to anything that a plugin reads or imports gives a new result."""

import sys

import pytest

from npuc.ir import registry
from npuc.ir.pipeline import fingerprint, parse_pipeline
from tests.checkpoints import write_checkpoint
from tests.commands import succeeds

PLUGIN = """
import importlib
from dataclasses import dataclass
from pathlib import Path

import eager_helper
from npuc.plugin import Build, ModulePass, llm, module_path, shape_of

importlib.import_module("dynamic" + "_helper")

@dataclass(frozen=True)
class Scale(ModulePass):
    name = "scale"
    run_after = "expand-ops"
    files: tuple[Path, ...] = ()
    folder: Path | None = None
    default: Path = Path("default.txt")
    text: str = ""

    def apply(self, ctx, op):
        from lazy_helpers import deep
        (head,) = (o for o in op.walk() if isinstance(o, llm.LinearOp)
                   and module_path(o) == "lm_head")
        weight = llm.weight_of(head.weight) * eager_helper.VALUE
        head.operands[1] = llm.constant(Build.before(head), weight, shape_of(head.weight))
"""
INPUTS = ["listed.txt", "default.txt", "named.txt", "folder/inner/deep.txt", "linked/far.txt"]
MODULES = ["eager_helper", "dynamic_helper", "lazy_helpers/deep", "helpers_helper"]
PIPELINE = "scale{files=default.txt,listed.txt folder=folder text=named.txt}"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in [*INPUTS, *(f"{module}.py" for module in MODULES)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("VALUE = +1.0\n")
    (tmp_path / "lazy_helpers" / "__init__.py").write_text("import helpers_helper")
    (tmp_path / "folder" / "link").symlink_to(tmp_path / "linked")
    (tmp_path / "folder" / "loop").symlink_to(tmp_path / "folder")
    (tmp_path / "plugin.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if "_helper" in name and "." not in name]:
        if str(tmp_path) in repr(sys.modules[name]):
            del sys.modules[name]


@pytest.mark.parametrize("name", [*INPUTS, *(f"{module}.py" for module in MODULES)])
def test_the_key_follows(folder, name):
    def key():
        with registry.loaded([folder / "plugin.py"]):
            return fingerprint(parse_pipeline("scale" if name == "default.txt" else PIPELINE))

    before = key()
    assert key() == before
    (folder / name).write_text("VALUE = -1.0\n")
    assert key() != before


def test_run_gives_the_new_model_even_in_the_same_process(folder):
    model = write_checkpoint(folder / "model", num_hidden_layers=1)

    def tokens():
        flags = ("--mode", "cpu", "--context", 16, "--no-gate", "--load", "plugin.py", "--raw")
        return succeeds("run", model, *flags, "--prompt=a", "--max-tokens=2", "--format=json").json

    before = tokens()
    assert tokens()["bundle"] == before["bundle"]
    (folder / "eager_helper.py").write_text("VALUE = -1.0\n")
    assert tokens()["tokens"] != before["tokens"]
