"""Tools, schemas and reasoning in an app: npuc-chat, with the llguidance that `deploy` wrote."""

import itertools
import json
import os
import re
import shutil
import subprocess

import attrs
import jsonschema
import pytest

from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.text.tables import TEXT_TABLES, text_tables
from tests.assistants import TEMPLATES, TOOLS, WEATHER
from tests.commands import npuc as command
from tests.runtime.device.test_app import chat_program, written
from tests.targets.cpu.native import SANITIZED
from tests.tools.assistant.test_schemas import BIG, DIGIT, ROOTS, SHORT, chain, record, tool
from tests.tools.assistant.test_tools import OPENED

FEW = {"type": "array", "maxItems": 2}
SCHEMAS = [
    WEATHER,
    record("ab", a=FEW | {"items": {"type": "object"} | record("x", x=SHORT)}, b={"const": BIG}),
    record("ab", a={"type": "string", "format": "date"}, b={"enum": ['"', "\0", None, [1.5]]}),
    record("a", a={"type": "number", "multipleOf": 0.25, "minimum": -1, "maximum": 1}, b=DIGIT),
    record("a", a={"type": "string", "pattern": r"^[A-Z]\d{2}$"}, b=FEW | {"items": {"$ref": "#"}}),
    *ROOTS[2:5],
    *ROOTS[7:9],
]


@pytest.fixture(scope="module")
def app(assistant, tmp_path_factory):
    return written(assistant, tmp_path_factory.mktemp("assistant-app"))


def chat(app, *flags, stdin="?", bundle=None, compiler=None, has_engine=True):
    (engine,) = (app / "llguidance").iterdir()
    return subprocess.run(
        [chat_program(compiler), bundle or app / "bundle", "--threads", "1", *map(str, flags)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"LD_LIBRARY_PATH": str(engine) * has_engine},
    )


def speaking(app, source, template, folder):
    """A copy of the app's bundle, with another chat template."""
    tokenizer = attrs.evolve(Tokenizer.load(source), chat_template=template)
    made_from = Bundle.open(source).manifest.files["tokenizer.json"].crc32
    shutil.copytree(app / "bundle", folder, dirs_exist_ok=True)
    (folder / TEXT_TABLES).write_bytes(text_tables(tokenizer, made_from))
    return folder


def without_ids(text):
    return re.sub(r'"id": "\w{9}"', "", text)


def test_npuc_chat_gives_the_calls_and_the_json_of_run(app, assistant, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps(WEATHER, indent=2), "utf-8-sig")
    calling = ("--tools", json.dumps(TOOLS), "--tool-choice", "weather")
    for flags in (("--json-schema", schema), calling):
        flags += ("--temperature", "0.5", "--seed", "1")
        expected = command("run", assistant, *flags, stdin="Rain?\ndry\n")
        assert expected.out.count('"city"') == 2
        got = chat(app, *flags, stdin="Rain?\ndry\n")
        assert without_ids(got.stdout) == without_ids(expected.out), got.stderr


def test_what_goes_wrong_is_named(app):
    long = ("--json-schema", json.dumps({"const": "a;" * 150}))
    assert json.loads(chat(app, *long).stdout) == "a;" * 150
    for done, status, cause in [
        (chat(app, *long, "--max-tokens", 9), 1, "at its limit of tokens"),
        (chat(app, *long, "--stop", ";"), 1, "at a stop string"),
        (chat(app, *long, has_engine=False), 2, "needs llguidance"),
        (chat(app, "--json-schema", '{"uniqueItems": true}'), 2, "'uniqueItems' is not"),
        (chat(app, "--json-schema", json.dumps(chain(200))), 2, "limit of 128 levels"),
        (chat(app, "--json-schema", app / "none.json"), 2, "cannot open"),
        (chat(app, "--tools", json.dumps(TOOLS), "--max-tokens", 1, has_engine=False), 0, ""),
    ]:
        assert (done.returncode, cause in done.stderr) == (status, True), done.stderr


@pytest.mark.extended
def test_reasoning_that_the_template_opens_is_kept_from_the_answer(app, assistant, tmp_path):
    plain = OPENED.replace("<think>", "<thank>")
    said = chat(app, "--max-tokens", 9, bundle=speaking(app, assistant, plain, tmp_path))
    thought = chat(app, "--max-tokens", 9, bundle=speaking(app, assistant, OPENED, tmp_path))
    assert (bool(said.stdout.strip()), said.stderr) == (True, "")
    assert (thought.stdout, bool(thought.stderr.strip()), thought.returncode) == ("\n", True, 0)


@pytest.mark.extended
def test_a_hundred_constrained_replies_validate_under_the_sanitizers(app, assistant, tmp_path):
    styles, replies = itertools.cycle(TEMPLATES.values()), []
    questions = "".join(f"{'?' * count}\n/clear\n" for count in range(1, 6))
    for seed, schema in enumerate({"type": "object"} | schema for schema in SCHEMAS):
        bundle = speaking(app, assistant, next(styles), tmp_path)
        calling = ("--tools", json.dumps(tool(schema)), "--tool-choice", "f")
        for flags in (("--json-schema", json.dumps(schema)), calling):
            flags += ("--temperature", 0.7, "--seed", seed)
            done = chat(app, *flags, stdin=questions, bundle=bundle, compiler=SANITIZED)
            assert done.returncode == 0, done.stderr
            for reply in map(json.loads, done.stdout.split("\n")[:-1]):
                replies.append(reply["arguments"] if "--tools" in flags else reply)
                jsonschema.validate(replies[-1], schema, format_checker=jsonschema.FormatChecker())
    assert len(replies) == 100


@pytest.mark.extended
def test_the_library_leaves_an_engine_that_takes_too_long(app):
    heavy = {"type": "object", "properties": {"a": {"enum": [*range(12_000)]}}}
    schema = json.dumps({"allOf": [{"enum": [*range(12_000)]}, heavy]}, separators=(",", ":"))
    assert "limit of 3 seconds" in chat(app, "--json-schema", schema).stderr
