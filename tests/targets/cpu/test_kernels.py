"""Every kernel, on every instruction set, against the NumPy semantics."""

import functools
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.ir.diagnostics import InputError
from npuc.targets.cpu.build import Compiler
from tests.targets.cpu import cases
from tests.targets.cpu.native import build_driver

CALLS = cases.calls()
ARM_COMPILER = "aarch64-linux-gnu-gcc"


def used(results):
    return [cases.rows_in_use(*call, outputs) for call, outputs in zip(CALLS, results, strict=True)]


@functools.cache
def in_process(native, variant, threads):
    with native.executor(threads, variant) as executor:
        return used([native.run(executor, *call) for call in CALLS])


def assert_same_bits(results, native):
    expected = in_process(native, "portable", 1)
    for (name, _), ours, theirs in zip(CALLS, results, expected, strict=True):
        for found, wanted in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(found, wanted, err_msg=name)


def test_the_portable_kernels_match_the_numpy_semantics(native):
    expected = used([native.interpret(*call) for call in CALLS])
    for call, ours, theirs in zip(CALLS, in_process(native, "portable", 1), expected, strict=True):
        for found, wanted in zip(ours, theirs, strict=True):
            assert found.dtype == wanted.dtype
            tolerance = 1e-5 if found.dtype == np.float32 else 0
            np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=call[0])


def test_the_kernels_match_the_ops_that_they_were_lowered_from(native):
    for call, ours in zip(CALLS, in_process(native, "portable", 1), strict=True):
        theirs = cases.rows_in_use(*call, native.interpret(*call, lowered=False))
        tolerance = 0.04 if "_0" in call[0] else 1e-5  # blocks round the input to 8 bits
        for found, wanted in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=call[0])


@pytest.mark.parametrize(
    "variant", ["avx512-vnni", "avx512", "avx2", "neon-i8mm", "neon-dot", "portable"]
)
def test_each_variant_and_count_of_threads_gives_the_same_bits(native, variant):
    with native.executor() as executor:
        if variant not in executor.variants:
            pytest.skip(f"this CPU cannot run {variant}")
    for threads in (1, 3):
        assert_same_bits(in_process(native, variant, threads), native)


@st.composite
def trees(draw):
    rows, reach = draw(st.integers(1, cases.ATTENTION_ROWS)), draw(st.sampled_from([1, 2, 70]))
    return [draw(st.integers(max(-1, row - reach), row - 1)) for row in range(rows)]


@pytest.mark.parametrize("name", cases.ATTENTIONS)
@given(parents=trees(), past=st.integers(0, 61), data=st.data())
def test_a_row_has_the_same_bits_whether_its_ancestors_are_committed(
    native, name, parents, past, data
):
    inputs = cases.random_inputs(native.functions[name], np.random.default_rng(past))
    path = [data.draw(st.integers(0, len(parents) - 1))]
    while parents[path[0]] >= 0:
        path.insert(0, parents[path[0]])
    committed = data.draw(st.integers(0, len(path) - 1))
    with native.executor(2) as executor:
        keys, values, together = native.run(executor, name, cases.with_step(inputs, parents, past))
        inputs[5][:, :, past : past + committed] = keys[:, :, path[:committed]]
        inputs[6][:, past : past + committed] = values[:, path[:committed]]
        rest = path[committed:]
        for rows in inputs[:3]:
            rows[: len(rest)] = rows[rest]
        step = cases.with_step(inputs, range(-1, len(rest) - 1), past + committed)
        apart = native.run(executor, name, step)[2]
    np.testing.assert_array_equal(apart[: len(rest)], together[rest])


@pytest.mark.parametrize("name", cases.WHOLE_TEXTS)
@given(before=st.lists(st.integers(1, 17), max_size=2), length=st.integers(1, 35))
def test_a_text_has_the_same_bits_whatever_shares_its_step(native, name, before, length):
    inputs = cases.random_inputs(native.functions[name], np.random.default_rng(length))
    own = slice(sum(before), sum(before) + length)
    with native.executor(2) as executor:
        shared = native.run(executor, name, cases.with_texts(inputs, [*before, length, 1]))[2]
        for rows in inputs[:3]:
            rows[:length] = rows[own].copy()
        alone = native.run(executor, name, cases.with_texts(inputs, [length]))[2]
    np.testing.assert_array_equal(alone[:length], shared[own])


@pytest.mark.parametrize(
    ("parents", "extent", "cause"),
    [
        ([-1, 1], (2, 0, 0), "parent does not come before"),
        ([-2], (1, 0, 0), "parent does not come before"),
        ([-1], (1, 201, 0), "more rows or cached tokens"),
        ([-1], (1, -1, 0), "more rows or cached tokens"),
        ([-1], (71, 0, 0), "more rows or cached tokens"),
        ([-1], (-1, 0, 0), "more rows or cached tokens"),
    ],
)
def test_a_bad_step_is_refused_and_the_next_one_runs(native, parents, extent, cause):
    name, inputs = next(call for call in CALLS if call[0] == "attention_f16")
    bad = cases.with_step(inputs, parents, 0)
    bad[4] = np.array(extent, np.int32)
    with native.executor() as executor:
        with pytest.raises(InputError, match=cause):
            native.run(executor, name, bad)
        assert native.run(executor, name, inputs)[2][0].any()


@pytest.mark.parametrize(
    ("parents", "ahead"),
    [([-1, 0], [2, 1]), ([-1, 0], [-1, 0]), ([-1, -1], [1, 0]), ([-1, 0, 1], [2, 0, 0])],
)
def test_no_row_sees_ahead_out_of_its_step_or_its_line(native, parents, ahead):
    name, inputs = next(call for call in CALLS if call[0] == "ring_ahead")
    bad = cases.with_step(inputs, parents, 0)
    bad[5] = np.int32(np.resize(ahead, cases.ATTENTION_ROWS))
    with native.executor() as executor, pytest.raises(InputError, match="parent does not come"):
        native.run(executor, name, bad)


@pytest.mark.parametrize("token", [-1, cases.TABLE_ROWS])
def test_a_token_outside_the_table_is_refused(native, token):
    with native.executor() as executor, pytest.raises(InputError, match="out of range"):
        native.run(executor, "embedding_q4_0", [np.full(50, token, np.int32)])


@pytest.mark.extended
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_kernels_under_sanitizers(native, sanitizers):
    flags = (f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all")
    driver = build_driver(Compiler((*Compiler.of_host().command, *flags)))
    # The sanitizers of older compilers cannot start in a widely randomized address space.
    launch = ["setarch", "-R", driver]
    with native.executor() as executor:
        for variant in executor.variants:
            assert_same_bits(used(native.drive(launch, variant, 3, CALLS)), native)


@pytest.mark.extended
@pytest.mark.parametrize(
    "compiler",
    [
        (ARM_COMPILER,),
        pytest.param(
            (sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-musl"),
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["gcc", "clang"],
)
def test_the_arm_variants_under_qemu(native, compiler):
    driver = build_driver(Compiler(compiler), "-static")
    for variant in ("neon-i8mm", "neon-dot", "portable"):
        results = used(native.drive(["qemu-aarch64", "-cpu", "max", driver], variant, 2, CALLS))
        # These call the C library's exp and pow, whose last bit is its own.
        index = [name for name, _ in CALLS].index("primitives")
        expected = in_process(native, "portable", 1)[index]
        for found, wanted in zip(results[index], expected, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-6)
        results[index] = expected
        assert_same_bits(results, native)
    for core, has, lacks in (
        ("cortex-a76", "neon-dot", "neon-i8mm"),
        ("cortex-a53", "portable", "neon-dot"),
    ):
        launch = ["qemu-aarch64", "-cpu", core, driver]
        assert len(native.drive(launch, has, 1, CALLS[:10])) == 10
        with pytest.raises(RuntimeError, match="unknown kernels for this CPU"):
            native.drive(launch, lacks, 1, CALLS[:1])
