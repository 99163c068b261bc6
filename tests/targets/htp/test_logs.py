"""Reading logs: the vendor's error lines as users have reported them, among a run's other lines."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuc.dialects.qnn.builder import make_node as node
from npuc.runtime.device.failures import diagnose
from npuc.targets.htp.explain.pages import pages
from npuc.targets.htp.logs.catalogue import FAILURES, NUMBERS
from npuc.targets.htp.logs.reading import diagnostics_for
from tests.targets.htp.graphs import graph, needs_backend, output, tensor

FINALIZE = "<E> Failed to finalize graph (id: 1) with err 1002"
NO_ROOM = """<E> DspTransport.openSession qnn_open failed, 0x80000416
<E> Failed to load skel, error: 1002
<E> Failed to find available PD for contextId 2 on deviceId 0 coreId 0
<E> Fail to create context from binary with err 1002"""
HEALTHY = """[WARNING] [Qnn ExecuTorch]: QnnDsp <W> Failed to create new env handle with error 1100
[INFO]  "Allocated total size = 5000 across 14001 buffers"
E 00:00:00.21 executorch:qnn_executor_runner.cpp:263] ignoring error from set_output_data_ptr(): 0x2
06-24 18:43:18.773  2104  2700 E adsprpc : apps_std_fopen_with_env failed (Permission denied)
06-24 18:43:18.774   911   911 E gralloc : Failed to map buffer, error 1002
06-24 18:43:18.775   840   840 E Wallpaper: invalid scale
[QNN Partitioner Op Support]: aten.linear.default | True
error 50050 after 5005.1 ms"""

# The log, the code of its first cause, words of that, and the op.
CASES = {
    "1002 alone": (FINALIZE, "H090", "unknown", None),
    "3110 alone": ("QnnBackend_validateOpConfig failed 3110", "H060", "refused", None),
    "a bare number": ("0x138d", "H074", "5005", None),
    "VTCM": (
        "requires 0x1000000 bytes of TCM, which is greater than the TCM size of 0x400000!\n"
        + FINALIZE,
        "H040",
        "needs 16 MB, of 4 MB",
        None,
    ),
    "no kernel": (
        "ERROR:could not create op: q::Add.tcm\n"
        f'<E> "/layer 1/Add" generated: could not create op\n{FINALIZE}',
        "H050",
        "could not build",
        "/layer 1/Add",
    ),
    "too large": (
        f"ERROR:graph requires estimated allocation of 3145728 KB, limit is 2097152 KB\n{FINALIZE}",
        "H041",
        "needs 3 GiB, and the limit is 2 GiB",
        None,
    ),
    "v73": (
        "<E> [4294967295] has incorrect Value 69, expected >= 73.\n"
        "<E> QnnBackend_validateOpConfig failed 3110\n"
        "<E> Failed to validate op aten_bmm_7 with error 0xc26\n"
        "[QNN Partitioner Op Support]: aten.bmm.default | False",
        "H012",
        "v73 or later, and the chip has v69",
        "aten_bmm_7",
    ),
    "the converter": (
        "ERROR - Node q_1: 'No translation registered for op type onnx_dynamicquantizelinear.'",
        "H002",
        "onnx_dynamicquantizelinear",
        "q_1",
    ),
    "no room, after qnn_open": (NO_ROOM, "H073", "no room", None),
    "qnn_open alone": (NO_ROOM.splitlines()[0], "H082", "or it has no room", None),
    "no skel": (
        "<E> DspTransport.openSession qnn_open failed, 0x80000406\n"
        "<E> Failed to load skel, error: 1002\n<E> Transport layer setup failed: 14001",
        "H082",
        "the skel, the NPU's side of QNN, did not load",
        None,
    ),
    "another release": (
        "<E> Skel lib id mismatch: expected (v2.46), detected (v2.47)\n"
        "<E> Failed to load skel, error: 1008",
        "H081",
        "different SDK releases",
        None,
    ),
    "more VTCM": (
        "<E> Request feature vtcm size with value 8388608 unsupported\n"
        "<E> Failed to create context from binary with err 0x138d",
        "H071",
        "more VTCM",
        None,
    ),
    "Genie": ('[ERROR] "Could not create context from binary : err 5000"', "H074", "invalid", None),
    "npuc": (
        "error[H012]: SM8450 cannot {multiply} these\n  --> layers.0.attn, and 3 more like it\n"
        "   = note: the backend says: could not create op: q::Conv",
        "H012",
        "cannot {multiply} these",
        "layers.0.attn",
    ),
}
PREFIXES = [
    "[ERROR] [Qnn ExecuTorch]: ",
    "2025-07-01 21:56:45.190463253 [V:onnxruntime:, qnn_backend_manager.cc:249 QnnLogging] ",
    "06-24 18:43:18.773 12104 12700 E QnnDsp  : ",
    "\x1b[0;31m     0.0ms [ ERROR ] ",
]


def read(text):
    return diagnostics_for(text.splitlines())


@pytest.mark.parametrize("name", CASES)
def test_the_one_cause_is_found_among_a_healthy_runs_lines(name):
    log, code, words, op = CASES[name]
    (found,) = read(f"{HEALTHY}\n{log}\n{HEALTHY}")
    assert (found.code, found.op) == (code, op)
    assert words in found.message


@pytest.mark.parametrize("prefix", PREFIXES)
def test_what_a_program_puts_before_each_line_makes_no_difference(prefix):
    for log, *_ in (case for name, case in CASES.items() if name not in ("a bare number", "npuc")):
        assert read("".join(f"{prefix}{line}\n\n" for line in log.splitlines())) == read(log)


def test_a_healthy_run_shows_nothing():
    assert read(HEALTHY) == []


def test_causes_come_in_order_with_their_repeats_folded():
    refusal = CASES["v73"][0]
    first, second = read("\n".join([refusal, refusal.replace("_7", "_8"), CASES["VTCM"][0]]))
    assert (first.code, second.code) == ("H012", "H040")
    assert first.notes == ("the same goes for aten_bmm_8",)


def test_a_devices_failure_is_given_its_cause():
    found = diagnose("cannot load part 2", NO_ROOM.splitlines())
    assert found.code == "H073"
    assert "--max-shard-size" in found.help[0]
    assert not any("ADSP_LIBRARY_PATH" in remedy for remedy in found.help)


def test_every_code_has_a_page_and_every_page_is_right():
    assert {each.code for each in (*FAILURES, *NUMBERS.values())} <= pages().keys()
    for code, page in pages().items():
        for log in re.findall(r"```log\n(.*?)```", page, re.DOTALL):
            assert [each.code for each in read(log)] == [code]


LINES = sorted({line for log, *_ in CASES.values() for line in log.splitlines()})


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(LINES) | st.text("0179x <E>{}:error", max_size=12), max_size=12))
def test_lines_in_any_order_never_raise(lines):
    assert all(each.message for each in diagnostics_for(lines, "log"))


X, KEYS = tensor("x", "u16", (8, 64)), tensor("k", "u16", (64, 8), offset=-9)


@needs_backend
@pytest.mark.parametrize(
    ("soc", "refused", "code"),
    [
        ("SM8450", node("MatMul", [X, tensor("k", "u16", (64, 8))], output("u16", (8, 8))), "H012"),
        ("SM8650", node("MatMul", [X, KEYS], output("u16", (8, 8))), "H020"),
        ("SM8650", node("Relu", [X], output("f32", X.dims)), "H010"),
        ("SM8650", node("Softmax", [X], output("u16", X.dims), axis=0), "H031"),
        ("SM8650", node("SiLU", [X], output("u16", X.dims)), "H002"),
    ],
)
def test_what_the_backend_itself_logs(soc, refused, code, backends):
    (found,) = diagnostics_for(backends(soc).check(graph(refused)).log)
    assert (found.code, found.op) == (code, refused.name)
