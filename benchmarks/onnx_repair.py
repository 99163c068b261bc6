"""How long `explain` takes over a real ONNX model with 16-bit weights, and what its repair costs.

python benchmarks/onnx_repair.py FOLDER
"""

import os
import sys
import time
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.execution_providers import qnn

import npuc
from npuc.importers.onnx.files import read_model
from npuc.importers.tokenizers.hf import read_tokenizer

MODEL, SOC, TOKENS = "Xenova/all-MiniLM-L6-v2", "SM8450", 128
CALIBRATION = (
    "The ferry leaves at noon, and is back before dark.",
    "Quantization rounds each weight to one of a few values.",
    "Who won the match last night?",
)
UNSEEN = "A compiler turns a model into something that a phone can run."


def feeds(text: str) -> dict[str, np.ndarray]:
    tokenizer = read_tokenizer(Path(hf_hub_download(MODEL, "tokenizer.json")).parent)
    assert tokenizer
    ids, tokens = np.zeros((1, TOKENS), np.int64), tokenizer.encode(text)
    ids[0, : len(tokens)] = tokens
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}


class Sentences(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self._left = map(feeds, CALIBRATION)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._left, None)


def quantize(folder: Path, output: Path) -> None:
    """As ONNX Runtime's guide to its QNN provider says to."""
    source, fixed = Path(hf_hub_download(MODEL, "onnx/model.onnx")), folder / "fixed.onnx"
    onnx.save(read_model(source, {"batch_size": 1, "sequence_length": TOKENS}), fixed)
    qnn.qnn_preprocess_model(fixed, fixed, fuse_layernorm=True)
    wide = quantization.QuantType.QUInt16
    config = qnn.get_qnn_qdq_config(fixed, Sentences(), activation_type=wide, weight_type=wide)
    quantization.quantize(fixed, output, config)


def main(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    model, inputs = folder / "w16a16.onnx", folder / "inputs.npz"
    if not model.exists():
        quantize(folder, model)
    np.savez(inputs, **feeds(UNSEEN))
    for fix in (None, folder / "repaired.onnx"):
        cpu, wall = sum(os.times()[:4]), time.monotonic()
        answer = npuc.explain(model, SOC, fix=fix, inputs=fix and inputs)
        print(*(each.render() for each in answer.diagnostics), sep="\n\n")
        print(*(f"{name} {movement}" for name, movement in answer.moved.items()), sep="\n")
        print(f"ok: {answer.ok}; {len(answer.on_cpu)} of {answer.ops} ops on the CPU")
        print(f"{sum(os.times()[:4]) - cpu:.0f} CPU s, {time.monotonic() - wall:.0f} s\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
