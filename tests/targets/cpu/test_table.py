"""A table of kernel calls may be a stranger's: libnpuc refuses it, or stays within its memory."""

import copy
import json
import random
from collections import Counter

import pytest

from npuc.ir.diagnostics import InputError
from npuc.runtime.device.build import SOURCES
from npuc.targets.cpu import folder
from tests.targets.cpu import cases
from tests.targets.cpu.executor import CpuExecutor
from tests.targets.cpu.native import SANITIZED, build_driver


@pytest.fixture(scope="module")
def table(native):
    return json.loads((native.place / folder.TABLE).read_text())


def alone(table, name):
    (function,) = (each for each in table["functions"] if each["name"] == name)
    return table | {"functions": [copy.deepcopy(function)]}


def test_the_cases_call_every_kernel(table):
    text = (SOURCES / "cpu/calls.c").read_text().partition("KERNELS[]")[2]
    listed = {line.split('"')[1] for line in text.splitlines() if line.startswith('    {"')}
    assert {call["kernel"] for f in table["functions"] for call in f["calls"]} == listed


def result(function, call=0):
    return function["tensors"][function["calls"][call]["results"][0]]


def operand(function, index, call=0):
    return function["tensors"][function["calls"][call]["operands"][index]]


def options(function, kernel):
    return next(call["options"] for call in function["calls"] if call["kernel"] == kernel)


OUTSIDE, UNFIT, WRITES = "outside its memory", "don't fit it", "write over"
FAULTS = {
    "a result past its port": ("embedding_f32", lambda f: result(f).update(at=4), OUTSIDE),
    "an odd offset": ("linear_q8_0_1", lambda f: operand(f, 2, 1).update(at=2), OUTSIDE),
    "too long a stride": ("rows_15", lambda f: operand(f, 0).update(stride=16), OUTSIDE),
    "too small an arena": ("mlp_q8_0", lambda f: f.update(arena=f["arena"] - 64), OUTSIDE),
    "a matrix past the weights": (
        "embedding_q4_0",
        lambda f: operand(f, 0).update(shape=[2**20, 37]),
        OUTSIDE,
    ),
    "another format": ("linear_q8_0_1", lambda f: operand(f, 1, 1).update(type="f32"), UNFIT),
    "a shorter bias": ("linear_q8_0_1", lambda f: operand(f, 2, 1).update(shape=[29]), UNFIT),
    "half a cache": ("attention_u8", lambda f: f["calls"][2]["operands"].pop(), UNFIT),
    "a walk too far": ("primitives", lambda f: options(f, "strided").update(start=1), UNFIT),
    "a result in the weights": (
        "embedding_f32",
        lambda f: result(f).update({"in": "weights"}),
        WRITES,
    ),
    "indices under a result": ("embedding_f32", lambda f: operand(f, 1).update({"in": 1}), WRITES),
    "a later kernel": ("halves", lambda f: f["calls"][0].update(kernel="fft"), "newer library"),
    "a later option": ("causal", lambda f: options(f, "attention").update(x=1), "newer library"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(native, table, tmp_path, fault):
    name, damage, cause = FAULTS[fault]
    damaged = alone(table, name)
    damage(damaged["functions"][0])
    (path := tmp_path / "calls.json").write_text(json.dumps(damaged))
    with pytest.raises(InputError, match=cause):
        CpuExecutor(native.place, path, threads=1)


@pytest.mark.extended
def test_no_damage_gets_past_the_sanitizers(native, table):
    """Each table has some of its values changed, and is run if it is not refused."""
    chance, calls, tables = random.Random(0), [], []
    inputs = dict(cases.calls())
    names = [name for name in inputs if not name.startswith(("linear", "rows_171"))]
    for name in [*names, "linear_q4_0_3", "linear_f32_3"] * 60:
        calls.append((name, inputs[name]))
        tables.append(json.dumps(cases.damaged(alone(table, name), chance)))
    launch = ["setarch", "-R", build_driver(SANITIZED)]
    with native.executor() as executor:
        replies = native.replies(launch, executor.variant, 2, calls, tables)
    ends = Counter(failure.partition(":")[0] for failure, _ in replies)
    assert ends["damaged"] > len(calls) * 0.6
    assert ends[""] > len(calls) * 0.05, "too few ran for the sanitizers to have judged"
