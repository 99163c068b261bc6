"""Follows each tutorial: saves its files, runs its commands and looks for their output."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from npuc import plugin
from tests.checkpoints import write_checkpoint

ROOT = Path(__file__).parents[2]
PROGRAMS = {"npuc": "npuc.tools.cli.main", "npuc-opt": "npuc.tools.cli.opt", "pytest": "pytest"}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("tutorial", "op", "count"),
    [
        ("writing-a-pass", "Sigmoid", 2),  # the MLP's, and the cap's
    ],
)
def test_the_tutorial_works_as_written(tmp_path, tutorial, op, count):
    follow(tutorial, tmp_path)
    (decode,) = tmp_path.glob("bundle/graphs/token*.json")
    assert decode.read_text().count(f'"{op}"') == count


def follow(tutorial, tmp_path):
    page = (ROOT / "docs" / "tutorials" / f"{tutorial}.md").read_text(encoding="utf-8")
    for name, text in re.findall(r"Save \w+ as `(.+?)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text, encoding="utf-8")
    shims = "".join(f'{name}() {{ "$PYTHON" -m {to} "$@"; }}\n' for name, to in PROGRAMS.items())
    shims += 'python() { "$PYTHON" "$@"; }\n'
    model = write_checkpoint(tmp_path / "model", num_hidden_layers=1)
    variables = {"MODEL": str(model), "PYTHON": sys.executable, "PYTHONPATH": str(ROOT)}
    sessions = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL))
    commands = sessions.replace("\\\n", "").split("$ ")[1:]
    assert len(commands) == page.count("\n$ ") > 0
    for command, *expected in map(str.splitlines, commands):
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", f"{shims}{command} 2>&1"],
            cwd=tmp_path,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert done.returncode == 0, done.stdout
        assert [line for line in expected if line not in done.stdout] == [], done.stdout


def test_the_reference_names_the_whole_api():
    page = (ROOT / "docs" / "reference" / "plugins.md").read_text(encoding="utf-8")
    assert [name for name in plugin.__all__ if not re.search(rf"`@?{name}\b", page)] == []
