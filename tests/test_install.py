"""npuc works outside the checkout, installed from a wheel and from a git URL."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.checkpoints import PlainModel
from tests.commands import SMALL

ROOT = Path(__file__).parents[1]
LAYERS = ("ir", "dialects", "importers", "targets", "passes", "runtime", "tools")


def run(*words, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        [*map(str, words)], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.extended
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_npuc_compiles_and_runs(source, small_model, tmp_path):
    # A clone, so that a stale `build` folder can neither help nor be left behind.
    run("git", "clone", "-q", ROOT, "clone", cwd=tmp_path)
    requirement = f"git+{(tmp_path / 'clone').as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./clone", cwd=tmp_path)
        (requirement,) = tmp_path.glob("npuc-*.whl")
    venv.create(env := tmp_path / "env")
    pip = (sys.executable, "-m", "pip", "--python", env / "bin/python")
    run(*pip, "install", "-q", "--no-deps", requirement, cwd=tmp_path)
    # The dependencies are borrowed. A plain path does not bring in the editable install's hook.
    (packages,) = env.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    tracked = run("git", "ls-files", *LAYERS, cwd=tmp_path / "clone").split()
    assert [name for name in tracked if not (packages / "npuc" / name).is_file()] == []
    where = run(env / "bin/python", "-c", "import npuc.ir; print(npuc.ir.__file__)", cwd=env)
    assert Path(where.strip()).is_relative_to(packages)
    prompt, expected = PlainModel(small_model).clear_prompt()
    flags = ("--raw", "--prompt", prompt, "--max-tokens", len(expected), "--format", "json")
    printed = run(env / "bin/npuc", "run", small_model, *SMALL, *flags, cwd=env)
    assert json.loads(printed)["tokens"] == expected
    assert "name-tensors" in run(env / "bin/npuc-opt", "--list-passes", cwd=env)
