"""Embedding and reranking in an app, and wherever a bundle can run."""

from pathlib import Path

import numpy as np
import pytest

import npuc
from npuc.runtime.device.build import build_program
from npuc.targets.cpu.build import Compiler
from tests.encoders import write_embedder
from tests.runtime.device.stand_ins import SOC
from tests.runtime.device.test_app import chat_program, run, written
from tests.targets.cpu.native import SANITIZED
from tests.tools.test_embeddings import LONG, TEXTS, assert_same

REQUEST, CONTEXT = 1, 2


def reader(compiler=None):
    return build_program(compiler or Compiler.of_host(), Path(__file__).with_name("reader.c"), "r")


def numbers(*words):
    return np.loadtxt(run(*words).splitlines())


@pytest.mark.parametrize("compiler", [None, pytest.param(SANITIZED, marks=pytest.mark.extended)])
def test_the_library_gives_pythons_numbers(embedder, reranker, tmp_path, compiler):
    program, texts = reader(compiler), [*TEXTS, "", LONG]
    embeds, reranks = (written(b, tmp_path / b.name) / "bundle" for b in (embedder, reranker))
    with npuc.load(embedder) as model:
        assert_same(numbers(program, embeds, "-", 0, 0, "-", *TEXTS), model.embed(TEXTS))
        expected = model.embed(texts, prompt_name="query", truncate=True, dimensions=8)
        assert_same(numbers(program, embeds, "query", 1, 8, "-", *texts), expected)
    with npuc.load(reranker) as model:
        expected = model.rerank("y" * 45, texts, truncate=True)
        assert_same(numbers(program, reranks, "-", 1, 0, "y" * 45, *texts), expected)

    for words, status, named in [
        ((embeds, "-", 0, 0, "-", "a", LONG), CONTEXT, "text 2 of 2 has 202 tokens"),
        ((embeds, "other", 0, 0, "-", "a"), REQUEST, "no prompt named 'other'"),
        ((embeds, "-", 0, 65, "-", "a"), REQUEST, "from 1 to 64"),
        ((embeds, "-", 0, 0, "-", "\udcff"), REQUEST, "text 1 of 1 is not UTF-8"),
        ((embeds, "-", 0, 0, "query", "a"), REQUEST, "it can only embed"),
        ((reranks, "-", 0, 0, "-", "a"), REQUEST, "it can only rerank"),
    ]:
        assert named in run(program, *words, status=status)
    assert "it can only embed" in run(chat_program(compiler), embeds, stdin="Hi", status=2)


@pytest.mark.extended
def test_an_npu_bundle_embeds_alike_in_each_place(embedder, phone, tmp_path):
    source = write_embedder(tmp_path / "model")
    bundle = npuc.compile(source, tmp_path / "b", soc=SOC, share_weights=False, gate=False).path
    found = {}
    for on in ("twin", "emulator", "adb"):
        with npuc.load(bundle, on=on) as model:
            found[on] = model.embed(TEXTS)
    with npuc.load(embedder) as model:
        for rows in found.values():
            assert (rows * model.embed(TEXTS)).sum(1).min() > 0.998
    assert_same(found["adb"], found["emulator"])
