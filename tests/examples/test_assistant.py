"""examples/assistant, built as its README says, with real models."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.commands import succeeds

EXAMPLE = Path(__file__).parents[2] / "examples/assistant"


@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_it_hears_retrieves_calls_a_tool_and_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "assistant"))
    script = re.search(r"```sh\n(.*?)```", (EXAMPLE / "README.md").read_text(), re.DOTALL)[1]
    for program, *words in (line.split() for line in script.splitlines()):
        if program == "npuc":
            succeeds(*words, *["--no-gate"] * (words[0] == "compile"))
        else:
            output = subprocess.check_output([program, *words], encoding="utf-8")
    said = dict(line.split(": ", 1) for line in output.splitlines()[:5])
    assert "the oven be for the bread" in said["question"]
    assert said["note"] == "Bake the bread at 230 degrees Celsius."
    assert said["call"] == 'to_fahrenheit {"celsius": 230}'
    assert "446 degrees Fahrenheit" in said["answer"]
    assert "<" not in said["answer"]
