"""Logs, by the vendor's own lines as users have reported them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.targets.htp.logs.reading import diagnostics_for, is_a_guess
from tests.commands import npuc

FINALIZE = "QnnDsp <E> Failed to finalize graph (id: 1) with err 1002"
GENIE = '[ERROR] "Could not create context from binary for context index = 0 : err {}"'
DIALOG = ('[ERROR] "Create From Binary FAILED!"', "Failed to create the dialog.")
ET = "[ERROR] [Qnn ExecuTorch]: "
# The lines, and words that the first diagnostic must have.
LOGS = {
    "an op that finalize cannot build": (
        (
            "[V:onnxruntime] graph_prepare.cc:205:ERROR:could not create op: q::flat_to_vtcm",
            "[V:onnxruntime] graph_prepare.cc:1168:ERROR:Op 0x1a preparation failed with err:-1",
            '[V:onnxruntime] QnnDsp <E> "/MatMul" generated: could not create op',
            FINALIZE,
        ),
        "H050]: finalize could not build `/MatMul`",
    ),
    "an op that is not tiled": (
        (
            "Failed to finalize QNN graph. Error code: 1002 at location qnn_model.cc:167",
            "tcm_migration.cc:2088:ERROR:Operator named q::*InputSlicePad (0x1654900000002) not "
            "sufficiently tiled to fit in TCM. Requires 12441600 bytes",
            "graph_prepare.cc:2808:ERROR:Graph prepare TCM Migration action failed",
        ),
        "H040",
    ),
    "a node that the provider leaves": (
        (
            "Pad node `/lowpass/Pad` is not supported: base_op_builder.cc:162 Failed to add node.",
            "Failed to finalize QNN graph. at location qnn_model.cc:181 FinalizeGraphs",
        ),
        "`/lowpass/Pad`",
    ),
    "finalize alone": ((FINALIZE,), "finalize"),
    "6001": (("Status Message: QNN graph execute error. Error code: 6001",), "6001"),
    "6031": (("Status Message: QNN graph execute error. Error code: 6031 at location",), "6031"),
    "no translation": (
        ("ERROR - Node q: 'No translation registered for op type onnx_dynamicquantizelinear.'",),
        "dynamicquantizelinear",
    ),
    "5000": ((GENIE.format(5000), *DIALOG), "SDK"),
    "5005, torn by the kernel's line": (
        (GENIE.format(5005).replace("index", "index[568761.916473] qcom,fastrpc-cb"), *DIALOG),
        "H074",
    ),
    "1007 and what follows from it": (
        (GENIE.format(1007), '[ERROR] "Failed to free device: 14003"', *DIALOG),
        "1007",
    ),
    "the system's own QNN": (
        ('[ERROR] "Unable to find a valid interface."', '[ERROR] "Qnn getQnnInterface FAILED!"'),
        "H081",
    ),
    "a Genie configuration": (
        ("Missing QnnHtp field: pos-id-dim", "Failed to create the dialog config."),
        "pos-id-dim",
    ),
    "a restart of the NPU": (
        (ET + "SSR Detected - You must free and recreate affected QNN API handles",),
        "restarted",
    ),
    "no skel": (
        (
            ET + " <E> DspTransport.openSession qnn_open failed, 0x80000406",
            ET + " <E> Unable to load Skel Library. transportStatus: 9",
            ET + "Failed to create device_handle for Backend ID 6, error=1008",
        ),
        "skel",
    ),
}
HARMLESS = (
    "02-07 17:48:59.582  8548  8548 W QnnDsp  : QnnDsp <W> Function not called, PrepareLib isn't",
    "[WARNING] [Qnn ExecuTorch]:  <W> sg_stubPtr is not null, skip loadRemoteSymbols",
    "rpcmem_android.c:38:dummy call to rpcmem_init, rpcmem APIs will be used from libxdsprpc",
    '[INFO]  "Allocated total size = 1002 across 8 buffers"',
    "I 00:00:01.835706 executorch:runner.cpp:298] 100 inference took 5005 ms",
    "",
)


@pytest.mark.parametrize("name", LOGS)
@given(data=st.data())
def test_the_first_cause_leads_whatever_noise_is_around_it(name, data):
    lines, words = LOGS[name]
    noise = st.lists(st.sampled_from(HARMLESS), max_size=2)
    noisy = [line for each in lines for line in (*data.draw(noise), each)]
    first = diagnostics_for(noisy)[0].render()
    assert words in "\n".join(x for x in first.splitlines() if "the log says" not in x)
    assert "out of memory" not in first.splitlines()[0]


def test_a_healthy_log_has_no_cause():
    assert diagnostics_for(HARMLESS) == []


# Made-up reasons, in each tool's stamps: what comes before one, its line, and what follows it.
STAMPED = {
    "ExecuTorch": (ET + "QnnDsp <E> {}", ET + "Failed to add node to Qnn Graph with error: 6005"),
    "ONNX Runtime": ("2025-01-02 10:11:12.13 [E:onnxruntime:, a.cc:1 Run] {}", FINALIZE),
    "LiteRT": ("ERROR: [qnn_manager.cc:70] {}", "ERROR: [a.cc:2] Failed to create QNN context"),
    "Abseil": ("E0000 00:00:17.1 99 engine.cc:31] {}", "F0000 00:00:17.2 99 a.cc:1] Failed to run"),
    "logcat": ("02-07 17:48:59.582  85  85 E MNNJNI  : {}", "Segmentation fault"),
    "AI Hub": (
        "[2025-01-02 10:11:12,130] [INFO]    3.1ms [ ERROR ] {}",
        "failed with exit code 14",
    ),
    "Genie": ('[ERROR] "{}"', DIALOG[0]),
    "llama.cpp": ("{}", "llama_model_load_from_file_impl: failed to load model"),
}
REASONS = ("Ragged lanes are not supported", "a frob needs 3 prongs, but exceeds its socket")
BEFORE = (*HARMLESS, "[WARNING] Unsupported fan speed, ignored", "INFO: no such cache, making one")


@pytest.mark.parametrize("tool", STAMPED)
@given(st.sampled_from(REASONS), st.lists(st.sampled_from(BEFORE), max_size=3))
def test_an_unknown_reason_leads_in_its_own_words(tool, reason, before):
    stamp, consequence = STAMPED[tool]
    (first,) = diagnostics_for([*before, stamp.format(reason), consequence], "log")
    assert (first.message, first.place) == (reason, f"log:{len(before) + 1}")
    assert is_a_guess(first)
    assert "lines that this log lacks" not in first.render()


def test_a_message_over_several_lines_is_one():
    lines = (
        "The job failed with exit code 14",
        *("Error occurred due to op : gate;", "op_type : Conv2d;", "reason : odd taps are invalid"),
        "Failed to validate op gate with error 0xc26",
    )
    (first,) = diagnostics_for(lines, "log")
    assert (first.place, first.op) == ("log:4", "gate")
    assert first.message.endswith("op_type : Conv2d; reason : odd taps are invalid")


def test_a_traceback_is_read_for_its_exception():
    frame = ('  File "export.py", line 3, in main', '    raise KeyError("not found")')
    (first,) = diagnostics_for(["Traceback (most recent call last):", *frame, "KeyError: 'x'"])
    assert first.message == "KeyError: 'x'"


def test_with_no_reason_the_first_error_leads_and_no_warning():
    lines = ["[WARNING] Failed to warm up", "[ERROR] Failed to wake", "[ERROR] QNN error 1008"]
    (first,) = diagnostics_for(lines)
    assert first.message == "Failed to wake"
    assert "line 3 follows from it: QNN error 1008" in first.render()


def test_a_log_from_a_web_page_names_its_op(tmp_path):
    lines, words = LOGS["an op that finalize cannot build"]
    (log := tmp_path / "pasted.log").write_text("\n".join(lines).replace(" ", "\xa0"), "utf-8")
    told = npuc("explain", log)
    assert words in told.out + told.err


@pytest.mark.parametrize(
    "lines",
    [
        ("[QNN Partitioner Op Support]: aten.a | False", ET + "<E> [1] has incorrect Rank 6."),
        ("No implementation found for void a()", "[a.cc:1] No library found", "Failed to start"),
        ("[supports_op, 6]: unsupported op", "/src/a.cpp:7: a tensor in a backend that cannot run"),
        ("started", "<E> Error 0x80000416: init failed", "<E> qnn_open failed, 0x80000416"),
    ],
)
def test_what_comes_first_does_not_lead_if_the_next_line_says_more(lines):
    assert diagnostics_for(lines, "log")[0].place == "log:2"
