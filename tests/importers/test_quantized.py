"""Checkpoints that other tools quantized, laid out as each tool lays them out."""

import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from npuc.importers.checkpoint import open_checkpoint
from npuc.ir.codes import unpack
from tests.checkpoints import write_checkpoint, write_json
from tests.commands import SMALL, succeeds
from tests.importers.test_checkpoint import edit_config, edit_tensors, refusal

GROUP = 32
UP = "model.layers.1.mlp.up_proj"


def packed(codes, bits, axis):
    """Each line of codes as one long number, lowest first, cut into 32-bit words."""
    lines = np.moveaxis(codes, axis, 1).astype(int).tolist()
    numbers = [sum(code << bits * at for at, code in enumerate(line)) for line in lines]
    size = -(-len(lines[0]) * bits // 32) * 4
    words = [np.frombuffer(number.to_bytes(size, "little"), "<i4") for number in numbers]
    return np.moveaxis(np.array(words), 1, axis)


def rounded(matrix, bits, groups, symmetric=False):
    """Unsigned codes, each group's zero and scale, and the floats that they stand for."""
    parts = [matrix[:, groups == group] for group in range(groups.max() + 1)]
    scales = np.stack([2.2 * abs(part).max(1) / 2**bits for part in parts], 1).astype(np.float16)
    shifts = np.random.RandomState(0).randint(-1, 2, scales.shape) * (not symmetric)
    zeros, steps = 2 ** (bits - 1) + shifts, scales.astype(np.float32)[:, groups]
    codes = np.clip(np.rint(matrix / steps) + zeros[:, groups], 0, 2**bits - 1)
    return codes, zeros, scales, (codes - zeros[:, groups]) * steps


def gptq(matrix, bits=4, group_size=GROUP, desc_act=False, checkpoint_format="gptq"):
    groups = np.arange(matrix.shape[1]) // (group_size if group_size > 0 else matrix.shape[1])
    groups = np.random.RandomState(1).permutation(groups) if desc_act else groups
    codes, zeros, scales, floats = rounded(matrix, bits, groups)
    return floats, {
        "qweight": packed(codes.T, bits, 0),
        "qzeros": packed(zeros.T - (checkpoint_format.lower() == "gptq"), bits, 1),
        "scales": scales.T,
        "g_idx": groups.astype(np.int32),
        "bias": np.zeros(len(matrix), np.float16),
    }


def awq(matrix, bits=4, version="gemm"):
    codes, zeros, scales, floats = rounded(matrix, bits, np.arange(matrix.shape[1]) // GROUP)
    order = np.add.outer(np.arange(0, len(matrix), 8), [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    words = (packed(each[order].T, bits, 1) for each in (codes, zeros))
    return floats, {"qweight": next(words), "qzeros": next(words), "scales": scales.T}


def compressed(matrix, format="pack-quantized", symmetric=True):
    is_packed = format == "pack-quantized"
    groups = np.arange(matrix.shape[1]) // (GROUP if is_packed else matrix.shape[1])
    codes, zeros, scales, floats = rounded(matrix, 4 if is_packed else 8, groups, symmetric)
    if is_packed:
        tensors = {"weight_packed": packed(codes, 4, 1), "weight_shape": np.array(matrix.shape)}
        zeros = packed(zeros, 4, 0)
    else:
        tensors = {"weight": (codes - 128).astype(np.int8), "input_scale": np.ones(1, np.float32)}
        zeros = (zeros - 128).astype(np.int8)
    tensors |= {"weight_scale": scales} | ({} if symmetric else {"weight_zero_point": zeros})
    return floats, tensors


def fp8(matrix, weight_block_size=None):
    block = weight_block_size or matrix.shape
    counts = [-(-size // step) for size, step in zip(matrix.shape, block, strict=True)]
    scales = np.random.RandomState(0).uniform(0.01, 0.02, counts).astype(np.float32)
    steps = np.kron(scales, np.ones(block, np.float32))[: len(matrix), : matrix.shape[1]]
    codes = (matrix / steps).astype(ml_dtypes.float8_e4m3fn)
    stored = {"weight": codes, "weight_scale_inv": scales if weight_block_size else scales[0, 0]}
    return codes.astype(np.float32) * steps, stored


def bitsandbytes(matrix, load_in_8bit=False, bnb_4bit_use_double_quant=False):
    random = np.random.RandomState(0)
    if load_in_8bit:
        largest = abs(matrix).max(1)
        codes = np.rint(matrix / largest[:, None] * 127).astype(np.int8)
        stored = {"weight": codes, "SCB": largest, "weight_format": np.uint8(0)}
        return codes * largest[:, None] / 127, stored
    table, codes = np.linspace(-1, 1, 16, dtype=np.float32), random.randint(16, size=matrix.size)
    scales = random.uniform(0.1, 0.2, matrix.size // 64).astype(np.float32)
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": matrix.shape}
    stored = {"absmax": scales, "quant_map": table}
    if bnb_4bit_use_double_quant:
        inner = {"absmax": scales[::48], "quant_map": np.linspace(-1, 1, 256, dtype=np.float32)}
        stored |= {"absmax": random.randint(256, size=len(scales)).astype(np.uint8)}
        stored |= {f"nested_{role}": part for role, part in inner.items()}
        state |= {"nested_blocksize": 48, "nested_dtype": "float32", "nested_offset": 0.25}
        steps = inner["absmax"][np.arange(len(scales)) // 48]
        scales = inner["quant_map"][stored["absmax"]] * steps + 0.25
    stored["quant_state.bitsandbytes__nf4"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    pairs = {"weight": (16 * codes[::2] + codes[1::2]).astype(np.uint8)[:, None]}
    floats = (table[codes].reshape(-1, 64) * scales[:, None]).reshape(matrix.shape)
    return floats, pairs | {f"weight.{role}": part for role, part in stored.items()}


METHODS = {"gptq": gptq, "awq": awq, "compressed-tensors": compressed, "fp8": fp8}
METHODS["bitsandbytes"] = bitsandbytes


def write_quantized(folder, method, **options):
    """Gives the floats that each tensor then stands for."""
    floats, stored = load_file(write_checkpoint(folder) / "model.safetensors"), {}
    for name, values in floats.items():
        if name.endswith("_proj.weight"):
            floats[name], parts = METHODS[method](values, **options)
            stored |= {name.removesuffix("weight") + role: part for role, part in parts.items()}
        else:
            stored[name] = values
    tensors = {name: np.array(values, order="C") for name, values in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": method, **options})
    return floats


def assert_reads(folder, floats):
    weights = open_checkpoint(folder).weights
    for name, expected in floats.items():
        np.testing.assert_allclose(weights[name].read(), expected, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("gptq", {}),
        ("gptq", {"bits": 8, "group_size": -1}),
        ("gptq", {"bits": 3, "desc_act": True}),
        ("gptq", {"bits": 2, "group_size": 48, "checkpoint_format": "gptq_v2"}),
        ("gptq", {"checkpoint_format": "GPTQ_V2"}),
        ("awq", {"version": "GEMM"}),
        ("bitsandbytes", {"load_in_8bit": True}),
        ("bitsandbytes", {}),
        ("bitsandbytes", {"bnb_4bit_use_double_quant": True}),
        ("compressed-tensors", {}),
        ("compressed-tensors", {"symmetric": False}),
        ("compressed-tensors", {"format": "int-quantized", "symmetric": False}),
        ("fp8", {}),
        ("fp8", {"weight_block_size": [48, 48]}),
    ],
)
def test_codes_give_the_floats_that_they_stand_for(tmp_path, method, options):
    assert_reads(tmp_path, write_quantized(tmp_path, method, **options))


@given(st.integers(1, 8), st.integers(0, 1), st.integers(1, 70))
def test_any_codes_unpack(bits, axis, count):
    codes = np.moveaxis(np.random.RandomState(count).randint(2**bits, size=(3, count)), 1, axis)
    np.testing.assert_array_equal(unpack(packed(codes, bits, axis), bits, axis, count), codes)


def test_autogptqs_own_files_are_found(tmp_path):
    floats = write_quantized(tmp_path, "gptq")
    edit_config(tmp_path, "quantization_config")
    write_json(tmp_path / "quantize_config.json", {"bits": 4, "group_size": GROUP})
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert_reads(tmp_path, floats)


def test_a_tools_own_file_is_checked_even_where_config_json_has_settings(tmp_path):
    floats = write_quantized(tmp_path, "gptq")
    usual = {"bits": 4, "sym": True, "lm_head": False, "pack_dtype": "int32", "rotation": None}
    usual |= {
        "meta": {"quantizer": ["gptqmodel:5"]},
        "dynamic": {"-:.*gate": {}},
        "damp_percent": 1,
    }
    write_json(tmp_path / "quantize_config.json", usual)
    assert_reads(tmp_path, floats)
    write_json(tmp_path / "quantize_config.json", usual | {"rotation": "random"})
    assert "rotation" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "hqq"}, '"hqq" in quantization_config is not one of'),
        ({"quant_method": "gptq", "rotation": "hadamard"}, 'rotation = "hadamard" is not impl'),
        ({"quant_method": "gptq", "dynamic": {".*": {"adapter": {"rank": 8}}}}, "adapter = "),
        ({"quant_method": "gptq", "format": "gptq", "checkpoint_format": "gptq_v2"}, "both gptq"),
        ({"quant_method": "awq", "backend": "llm-awq"}, '"llm-awq" is not implemented'),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "af4"}, '"af4" is not impl'),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"lut": 1}}}},
            "lut = 1 is not implemented",
        ),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, '"marlin" is not implemented'),
        ({"quant_method": "awq", "version": "gemv"}, '"gemv" is not implemented'),
        ({"quant_method": "awq"}, "does not suit a quantized matrix"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_other_layouts_are_refused_by_name(tmp_path, settings, named):
    write_quantized(tmp_path, "gptq")
    edit_config(tmp_path, quantization_config=settings)
    assert named in refusal(tmp_path)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda t: t.pop(f"{UP}.qzeros"), f"{UP}.qzeros is missing"),
        (lambda t: t.update({f"{UP}.scales": t[f"{UP}.scales"][0]}), "does not suit"),
        (lambda t: t[f"{UP}.g_idx"].fill(9), "out of bounds"),
        (lambda t: t[f"{UP}.scales"].fill(np.nan), f"{UP}.weight holds NaN"),
        (lambda t: t[f"{UP}.bias"].fill(1), f"no place for the tensor {UP}.bias"),
    ],
)
def test_a_bad_tensor_is_refused(tmp_path, edit, named):
    write_quantized(tmp_path, "gptq")
    edit_tensors(tmp_path, edit)
    assert named in refusal(tmp_path)


@pytest.mark.extended
@pytest.mark.parametrize("flags", [SMALL, ("--mode", "cpu", "--context", "64")], ids=["npu", "cpu"])
def test_the_gate_says_what_requantizing_cost(tmp_path, flags):
    write_quantized(tmp_path / "model", "awq")
    summary = succeeds("compile", tmp_path / "model", *flags, "-o", tmp_path / "bundle").out
    assert "requantizing from 4-bit AWQ cost KL 0.00" in summary


@pytest.mark.oracle
@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A8", "FP8", "FP8_BLOCK"])
def test_what_compressed_tensors_saves(tmp_path, scheme):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    import torch
    from compressed_tensors import quantization
    from transformers import AutoModelForCausalLM

    source = write_checkpoint(tmp_path / "float", hidden_size=256, intermediate_size=384)
    model, expected = AutoModelForCausalLM.from_pretrained(source), {}
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            arguments = module.quantization_scheme.weights
            module.weight_scale.data.uniform_(0.5, 1).mul_(2.0**-arguments.num_bits)
            zeros = getattr(module, "weight_zero_point", None)
            if not arguments.symmetric:
                zeros.data = torch.randint(-2, 3, zeros.shape, dtype=zeros.dtype)
            floats = quantization.fake_quantize(
                module.weight, module.weight_scale, zeros, arguments
            )
            expected[f"{name}.weight"] = floats.detach().numpy()
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "saved")
    compressor.update_config(tmp_path / "saved")
    assert_reads(tmp_path / "saved", expected)


@pytest.mark.oracle
@pytest.mark.parametrize(
    "options",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    ],
)
def test_what_bitsandbytes_saves(tmp_path, options):
    functional = pytest.importorskip("bitsandbytes.functional")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    source = write_checkpoint(tmp_path / "float", hidden_size=128, intermediate_size=200)
    config = BitsAndBytesConfig(**options)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config)
    expected = {
        name: functional.int8_vectorwise_dequant(weight.data, weight.SCB).numpy()
        if config.load_in_8bit
        else functional.dequantize_4bit(weight.data, weight.quant_state).numpy()
        for name, weight in model.named_parameters()
        if "_proj." in name
    }
    model.save_pretrained(tmp_path / "saved")
    assert_reads(tmp_path / "saved", expected)
