"""What each release wrote, and what was written against it, still works. See `record.py`."""

import json
import runpy
import tarfile
from collections import Counter
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path

import pytest

import npuc
from npuc import plugin
from npuc.tools.cli import main, opt
from tests.commands import succeeds
from tests.compatibility.record import BUNDLES, OTHER_MODELS, STAGES, built_app, run_app
from tests.compatibility.surface import surface_of

ARCHIVES = sorted(Path(__file__).parent.glob("npuc-*.tar.xz"))


def extended_but(names, *default):
    marks = {name: () if name in default else pytest.mark.extended for name in names}
    return [pytest.param(name, marks=marks[name]) for name in names]


class Release:
    def __init__(self, folder):
        self.folder, self.facts = folder, json.loads((folder / "facts.json").read_text())

    def reply(self, bundle, *flags, prompt=None):
        greedy = ("--raw", "--max-tokens", len(self.facts["tokens"]), "--format", "json")
        prompt = prompt or self.facts["prompt"]
        return succeeds("run", bundle, "--prompt", prompt, *greedy, *flags).json


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(request.param) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return Release(folder)


def printed_by(command):
    def run(*words):
        with redirect_stdout(StringIO()) as out, suppress(SystemExit):
            command([str(word) for word in words])
        return out.getvalue()

    return run


def test_no_name_has_gone(release):
    for module, names in zip((npuc, plugin), release.facts["names"], strict=True):
        assert [name for name in names if not hasattr(module, name)] == []
    today = surface_of(printed_by(main.main), printed_by(opt.main))
    assert sorted(set(release.facts["surface"]) - set(today)) == []


def test_no_json_field_has_gone(release):
    bundle, fields = release.folder / "bundles" / "hybrid", release.facts["json"]
    assert set(fields["run"]) <= set(release.reply(bundle))
    assert set(fields["inspect"]) <= set(succeeds("inspect", bundle, "--format", "json").json)


@pytest.mark.parametrize("name", BUNDLES | OTHER_MODELS)
def test_a_bundle_gives_the_same_tokens(release, name):
    if name not in release.facts["bundles"]:
        pytest.skip("this release could not compile such a model")
    reply = release.reply(release.folder / "bundles" / name)
    assert reply["tokens"] == release.facts["bundles"][name]


@pytest.mark.parametrize("name", ["hybrid", "lookahead", "npu-prefill"])
@pytest.mark.extended
def test_the_native_runner_gives_the_same_tokens(release, name):
    flags = ("--on", "emulator", "--prompt", release.facts["prompt"], "--raw", "--format", "json")
    expected = release.facts["bundles"][name]
    bundle = release.folder / "bundles" / name
    reply = succeeds("deploy", bundle, *flags, "--max-tokens", len(expected)).json
    assert reply["tokens"] == expected


@pytest.mark.extended
def test_a_c_program_restores_the_saved_caches(release, tmp_path):
    if "caches" not in release.facts:
        pytest.skip("this release saved no caches")
    program = None
    for name, expected in release.facts["caches"].items():
        succeeds("deploy", release.folder / "bundles" / name, "--app", tmp_path / "llm")
        program = program or built_app(tmp_path)
        cache = release.folder / "caches" / name
        assert run_app(program, tmp_path / "llm" / "bundle", "restore", cache) == expected, name


@pytest.mark.parametrize("stage", STAGES)
def test_ir_opens_whole(release, stage):
    path = release.folder / "ir" / f"{stage}.mlir"

    def contents(text):
        """The module paths and the weights, which no change of syntax may lose."""
        return Counter(part for part in text.split('"')[1::2] if part.startswith("model."))

    before = contents(path.read_text())
    assert before
    assert before - contents(printed_by(opt.main)(path)) == Counter()


@pytest.mark.extended
@pytest.mark.parametrize("stage", extended_but(STAGES, "lowered"))
def test_ir_goes_on_to_a_bundle(release, stage, tmp_path):
    source, lowered = release.folder / "ir" / f"{stage}.mlir", tmp_path / "lowered.mlir"
    rest = f"--pipeline={release.facts['stages'][stage]}"
    assert opt.main([str(source), rest, "-o", str(lowered)]) == 0
    succeeds("emit", lowered, "--no-gate", "-o", tmp_path / "bundle")
    assert release.reply(tmp_path / "bundle")["tokens"] == release.facts["tokens"]


@pytest.mark.extended
def test_the_printed_pipeline_and_the_example_plugin(release, tmp_path):
    folder, expected = release.folder, release.facts["plugin"]
    # The changelog's one upgrade step for a pass that changes the model.
    source = (folder / "npuc_lora.py").read_text()
    (tmp_path / "npuc_lora.py").write_text(f"{source}\nMergeLora.changes_model = True\n")
    succeeds(
        *("compile", folder / "model", "--pipeline", f"@{folder / 'pipeline.txt'}"),
        *("--load", tmp_path / "npuc_lora.py", "-o", tmp_path / "bundle"),
        *("--add-pass", f'merge-lora{{adapter="{folder / "adapter"}"}}'),
    )
    reply = release.reply(tmp_path / "bundle", prompt=expected["prompt"])
    assert reply["tokens"] == expected["tokens"]


@pytest.mark.extended
def test_the_api_program(release, tmp_path):
    program = runpy.run_path(str(release.folder / "program.py"))["main"]
    results = program(str(release.folder / "model"), tmp_path, release.facts["prompt"])
    assert results == release.facts["program"]
