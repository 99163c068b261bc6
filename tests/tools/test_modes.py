"""The modes that use the CPU, from a checkpoint to tokens."""

import functools
from contextlib import ExitStack
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npuc
from npuc.ir.diagnostics import InputError
from npuc.runtime.executors import open_npu
from npuc.runtime.stepper import Stepper
from tests.checkpoints import PlainModel, write_checkpoint
from tests.commands import succeeds
from tests.importers.gguf_files import write_gguf

SMALL = {"context": 32, "chunk": 8}
ON_NPU = {
    "soc": "SM8650",
    "lowering": "baseline",
    "verify_rows": 0,
    "calibration_tokens": 512,
    **SMALL,
}
TOKENS = np.random.RandomState(0).randint(256, size=21).tolist()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def of(family):
        write_checkpoint(place := tmp_path_factory.mktemp(family), family)
        return place

    return of


def stepper_for(bundle, stack, threads=2):
    return Stepper(bundle, open_npu(bundle, "twin", stack), threads)


def error_of(logits, model):
    exact = PlainModel(model).logits(TOKENS)
    return np.sqrt(np.mean((logits - exact) ** 2)) / exact.std()


@pytest.mark.parametrize(
    ("family", "quant", "most"),
    [
        ("llama3", "f32", 1e-3),
        ("qwen2", "f32", 1e-3),
        ("qwen3", "f32", 1e-3),
        ("llama", "q8_0", 0.03),
        ("qwen2", "q4_0", 0.3),
    ],
)
def test_cpu_mode_gives_the_float_models_logits(checkpoint, tmp_path, family, quant, most):
    options = {"mode": "cpu", "quant": quant, "verify_rows": 0, **SMALL}
    bundle = npuc.compile(checkpoint(family), tmp_path / "b", **options)
    with ExitStack() as stack:
        stepper = stepper_for(bundle, stack)
        assert error_of(stepper.prefill(TOKENS, 0), checkpoint(family)) < most
        assert len(stepper.calls) == 3  # one native call for each chunk


@pytest.fixture(scope="module")
def cpu_steppers(checkpoint, tmp_path_factory):
    bundle = npuc.compile(checkpoint("qwen3"), tmp_path_factory.mktemp("b"), mode="cpu", **SMALL)
    with ExitStack() as stack:
        yield stepper_for(bundle, stack, threads=3), stepper_for(bundle, stack, threads=1)


@given(past=st.integers(0, 16), data=st.data())
def test_a_tree_of_rows_gives_the_bits_of_one_row_at_a_time(cpu_steppers, past, data):
    together, alone = cpu_steppers
    parents = [data.draw(st.integers(-1, row - 1)) for row in range(data.draw(st.integers(1, 16)))]
    paths = []
    for row, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent >= 0 else []), row])
    wanted = data.draw(
        st.lists(st.sampled_from(range(len(parents))), min_size=1, max_size=3, unique=True)
    )
    together.rewind(0)
    if past:
        together.prefill(TOKENS[:past], past)
    drafts, positions = TOKENS[::-1][: len(parents)], [past + len(path) - 1 for path in paths]
    for row, logits in zip(wanted, together.step(drafts, positions, parents, wanted), strict=True):
        alone.rewind(0)
        for token in [*TOKENS[:past], *(drafts[each] for each in paths[row])]:
            (expected,) = alone.step([token], [alone.cached], [-1], [0])
            alone.commit([0])
        np.testing.assert_array_equal(logits, expected)


def test_npu_prefill_decodes_on_the_cpu_from_the_npus_cache(checkpoint, tmp_path):
    model = checkpoint("llama")
    bundle = npuc.compile(model, tmp_path / "b", mode="npu-prefill", **ON_NPU)
    assert [cache.type.dtype for cache in bundle.manifest.caches] == ["uint8"] * 4
    with ExitStack() as stack:
        stepper = stepper_for(bundle, stack)
        logits = [stepper.prefill(TOKENS[:16], 0)]
        for token in TOKENS[16:]:
            logits.append(stepper.step([token], [stepper.cached], [-1], [0]))
            stepper.commit([0])
    targets = [bundle.manifest.graphs[name].target for name in stepper.calls]
    assert targets == ["npu"] * 2 + ["cpu"] * 5
    assert error_of(np.concatenate(logits), model) < 0.05


@pytest.mark.extended
def test_a_gguf_files_blocks_reach_the_cpu_unchanged_in_both_modes(checkpoint, tmp_path):
    write_gguf(model := tmp_path / "model.gguf", checkpoint("llama"), "Q4_0")
    whole = npuc.compile(model, tmp_path / "cpu", mode="cpu", **SMALL)
    half = npuc.compile(model, tmp_path / "half", mode="npu-prefill", **ON_NPU)
    packs = [(bundle.path / "cpu/weights.pack").read_bytes() for bundle in (whole, half)]
    assert packs[0] == packs[1]
    assert "to_blocks" not in (whole.path / "model.mlir").read_text()
    with ExitStack() as stack:
        stepper = stepper_for(half, stack)
        stepper.prefill(TOKENS[:-1], len(TOKENS))
        last = stepper.step(TOKENS[-1:], [stepper.cached], [-1], [0])
    exact = PlainModel(model).logits(TOKENS)[-1:]
    assert np.sqrt(np.mean((last - exact) ** 2)) < 0.05 * exact.std()


@pytest.fixture(scope="module")
def split_qwen2(checkpoint, tmp_path_factory):
    return npuc.compile(
        checkpoint("qwen2"), tmp_path_factory.mktemp("b"), attention_on="cpu", **ON_NPU
    )


@pytest.mark.extended
def test_the_two_graph_split_gives_the_float_models_tokens_on_the_emulator(checkpoint, split_qwen2):
    for step in split_qwen2.manifest.steps:
        targets = [split_qwen2.manifest.graphs[name].target for name in step.graphs()]
        assert targets == ["npu", "cpu", "npu"] * 2
    text = (split_qwen2.path / "model.mlir").read_text()
    assert text.count("cpu.dequantize_add") == 3 * 2 * len(split_qwen2.manifest.steps)
    prompt, expected = PlainModel(checkpoint("qwen2")).clear_prompt(length=12, steps=5)
    with npuc.load(split_qwen2.path, on="emulator") as model:
        assert model.generate(prompt, raw=True, max_tokens=5).tokens == expected


def test_the_report_and_its_picture(split_qwen2, tmp_path):
    picture = tmp_path / "partition.svg"
    report = succeeds("partition", split_qwen2.path, "--format=json", "--picture", picture)
    step = report.json["steps"][0]
    reasons = {op["op"]: op["why"] for op in step["regions"][1]["ops"]}
    assert reasons["cpu.attention"] == "attention is to run on the CPU"
    # Q, K and V go to the CPU, and attention's result comes back.
    assert [(f["source"], f["reader"]) for f in step["flows"] if f["crosses"]][:4] == [
        *[(0, 1)] * 3,
        (1, 2),
    ]
    drawn = {each.text for each in ElementTree.parse(picture).iter()}
    assert drawn >= {region["graph"] for region in step["regions"]}

    assert "NPU graphs 4, CPU calls 2, crossings 8" in succeeds("partition", split_qwen2.path).out


def test_the_report_of_a_model_that_is_not_compiled(checkpoint):
    options = ("--soc=SM8650", "--context=32", "--calibration-tokens=64", "--pin=layers.1.mlp=cpu")
    report = succeeds("partition", checkpoint("llama"), *options, "--ops", "--step=decode_1x32").out
    assert "llm.linear at model.layers.1.mlp.up_proj: pinned by layers.1.mlp=cpu" in report
    assert "llm.linear at model.layers.0.mlp.up_proj: the mode keeps products on the NPU" in report


@pytest.mark.extended
@pytest.mark.parametrize(
    "pin", [("embedding=cpu", "lm_head=cpu"), ("layers.1.mlp=cpu", "attention=cpu")]
)
def test_pinned_ops_run_on_the_cpu(checkpoint, tmp_path, pin):
    options = ON_NPU | {"lowering": "tuned", "pin": pin}
    bundle = npuc.compile(checkpoint("qwen3"), tmp_path / "b", **options)
    with ExitStack() as stack:
        stepper = stepper_for(bundle, stack)
        assert error_of(stepper.prefill(TOKENS, 0), checkpoint("qwen3")) < 0.05
    assert {bundle.manifest.graphs[name].target for name in stepper.calls} == {"cpu", "npu"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mode": "cpu", "quant": "w4a16"}, "unknown --quant for --mode cpu 'w4a16'"),
        ({"mode": "cpu", "quant": "q8_0", "cpu_quant": "q4_0"}, "contradicts"),
        ({"mode": "cpu", "kv_bits": 8}, "keeps its cache in float16"),
        ({"mode": "cpu", "pin": ("linear=npu",)}, "no NPU to pin ops to"),
        ({"soc": "SM8650", "quant": "q4_0"}, "is a format of the CPU's"),
        ({"soc": "SM8650", "cpu_quant": "q4_0"}, "no use in --mode hybrid"),
        ({"soc": "SM8650", "pin": ("linear",)}, "write WHAT=TARGET"),
        ({"soc": "SM8650", "pin": ("linear=gpu",)}, "unknown target 'gpu'"),
    ],
)
def test_options_that_would_be_ignored_are_refused(checkpoint, tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        npuc.compile(checkpoint("llama"), tmp_path / "b", **options)
