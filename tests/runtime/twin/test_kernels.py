"""The C kernels give the very codes of the NumPy semantics."""

import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

from npuc.runtime.twin import Twin, library
from npuc.runtime.twin.instructions import INSTRUCTION, Op
from npuc.runtime.twin.lowering import Shared
from npuc.runtime.twin.memory import address
from npuc.runtime.twin.program import Plan, Program
from npuc.targets.cpu.build import Compiler
from tests.runtime.twin.cases import KINDS, Maker, attention, in_numpy, makers

each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


def check(kind, make, variant):
    graph, inputs, version = kind(make)
    plan = Plan(graph, Shared(version), 1, None)
    assert [node.type for node in plan.in_numpy] == []
    ops = {INSTRUCTION.unpack(each)[0] for each in plan.schedule.instructions}
    assert (Op.ATTENTION in ops) == (kind is attention)
    twin = Twin(lambda _: graph, version, make.pick(1, 3), variant)
    # A second run must not see what the first left, and calls that run together not each other.
    others = {tensor.name: make.codes(tensor) for tensor in graph.inputs}
    calls = [inputs, others]
    is_small = sum(tensor.size for tensor in graph.tensors().values() if not tensor.data) < 20_000
    found = twin.run_many("graph", calls * 2) if is_small else []
    expected = [in_numpy(graph, codes, version) for codes in calls]
    for at, outputs in enumerate([*found, *(twin.run("graph", codes) for codes in calls)]):
        assert list(outputs) == [tensor.name for tensor in graph.outputs]
        for name, codes in outputs.items():
            np.testing.assert_array_equal(codes, expected[at % 2][name], strict=True)


@each_kind
@given(makers)
def test_the_fastest_variant_gives_the_codes_of_the_semantics(kind, make):
    check(kind, make, None)


@pytest.mark.extended
@each_kind
@settings(max_examples=60)
@given(makers)
def test_every_variant_gives_them(kind, make):
    seed = make.rng.integers(2**32)
    for variant in library.variants():
        check(kind, Maker(seed), variant)


def test_the_exp_that_c_calls_is_numpys():
    loop, data = library.numpy_exp()
    x = np.linspace(-60, 0, 10_001, dtype=np.float32)
    expected, words = np.exp(x), np.array([address(x), address(x), x.size, 4, 4], np.intp)
    at = address(words)
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(loop)(at, at + 16, at + 24, data)
    np.testing.assert_array_equal(x, expected)


def drive(command, flags, variant, launch, fastest, folder):
    compiler, driver = Compiler(tuple(command)), folder / "driver"
    sources = [*library.ENGINE, *library.KERNELS, Path(__file__).with_name("driver.c")]
    built = (*flags, *library.VARIANT_FLAGS[variant], f"-I{library.SOURCES}")
    compiler.write(driver, *library.objects(compiler, sources, *built), *flags, "-pthread", "-lm")
    request, cases = [], [kind(Maker(seed)) for kind in KINDS for seed in range(20)]
    plans = [Plan(graph, Shared(version), 1, None) for graph, _, version in cases]
    for (graph, inputs, _), plan in zip(cases, plans, strict=True):
        schedule, tables = plan.schedule, Program(plan, library.Machine(1, None)).tables
        for tensor, buffer in zip(graph.inputs, plan.inputs, strict=True):
            buffer.array = np.ascontiguousarray(inputs[tensor.name])
        request.append(
            np.int64([schedule.end, schedule.widest, len(schedule.buffers), 3]).tobytes()
        )
        contents = (
            bytes(b.size) if b.array is None else ctypes.string_at(address(b.array), b.size)
            for b in schedule.buffers
        )
        for each in (*(table.tobytes() for table in tables), *contents):
            request += [np.int64(len(each)).tobytes(), each]
    done = subprocess.run([*launch, driver, fastest], input=b"".join(request), capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    start = 0
    for (graph, inputs, version), plan in zip(cases, plans, strict=True):
        starts = start + np.cumsum([0, *(buffer.size for buffer in plan.schedule.buffers)])
        expected, start = in_numpy(graph, inputs, version), starts[-1]
        inexact = {n.outputs[0].name for n in graph.nodes if n.type == "Softmax"}
        for name, (buffer, offset, dims, strides, dtype) in plan.outputs.items():
            found = np.ndarray(dims, dtype, done.stdout, starts[buffer.number] + offset, strides)
            # The driver has the C library's exp, whose last bit is its own.
            apart = 4 if name in inexact or "visible" in inputs else 0
            np.testing.assert_allclose(found[0], expected[name], 0, apart)


@pytest.mark.extended
@pytest.mark.parametrize(
    "compiler",
    [
        ["aarch64-linux-gnu-gcc"],
        pytest.param(
            [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-musl"],
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["gcc", "clang"],
)
def test_neon_under_qemu(compiler, tmp_path):
    drive(compiler, ["-static"], "neon", ["qemu-aarch64", "-cpu", "cortex-a53"], "neon", tmp_path)


@pytest.mark.extended
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_the_sanitizers_find_nothing(sanitizer, tmp_path):
    flags, fastest = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"], library.variants()[0]
    drive(["gcc"], flags, fastest, ["setarch", "-R"], fastest, tmp_path)
