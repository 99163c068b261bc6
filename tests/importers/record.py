"""Records what transformers or llama.cpp computes on the small models, for the ordinary tests.

python -m tests.importers.record transformers
python -m tests.importers.record sentence-transformers
python -m tests.importers.record llama.cpp      (needs llama-cpp-python)
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.checkpoints import FAMILIES, write_checkpoint
from tests.importers import encoder_cases
from tests.importers.cases import MODELS, RECORDED, ROWS, TEXTS, TOKENS
from tests.importers.encoder_cases import sentence_transformers_rows, write_encoder_case
from tests.importers.families import CASES, write_case
from tests.importers.gguf_files import TOKENIZERS, write_gguf


def transformers_logits(folder):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0].numpy()


def llama_cpp_logits(path):
    import llama_cpp

    float32 = {"type_k": 0, "type_v": 0}
    model = llama_cpp.Llama(str(path), n_threads=1, logits_all=True, verbose=False, **float32)
    model.eval(TOKENS)
    return np.array(model.scores[: len(TOKENS)])


def llama_cpp_tokenizer(path):
    import llama_cpp

    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return lambda text: model.tokenize(text.encode(), add_bos=True, special=True)


def write_with_tokenizer(folder, name):
    checkpoint = write_checkpoint(folder / "wide", vocab_size=512, num_hidden_layers=1)
    return write_gguf(folder / f"{name}.gguf", checkpoint, tokenizer=name)


def record_transformers(scratch):
    folders = {name: write_checkpoint(scratch / name, **case) for name, case in MODELS.items()}
    logits = {name: transformers_logits(folder)[ROWS] for name, folder in folders.items()}
    np.savez(RECORDED / "transformers.npz", **logits)
    logits = {name: transformers_logits(write_case(scratch / name, name))[ROWS] for name in CASES}
    np.savez(RECORDED / "transformers_families.npz", **logits)
    record_long_rope(scratch / "long")


def record_long_rope(scratch):
    """A greedy reply that passes the limit of 40. Each token is from a pass over the whole text."""
    import torch
    import transformers

    recorded = {}
    for name in ("phi3", "phi3-whole-heads"):
        folder, text, rows = write_case(scratch / name, name), [*TOKENS[:30]], []
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        with torch.no_grad():
            for _ in range(24):
                rows.append(model(torch.tensor([text])).logits[0, -1].numpy())
                text.append(int(rows[-1].argmax()))
        recorded |= {f"{name}.text": text, f"{name}.logits": np.array(rows, np.float32)}
    np.savez_compressed(RECORDED / "transformers_long_rope.npz", **recorded)


def record_sentence_transformers(scratch):
    folders = {name: write_encoder_case(scratch / name, name) for name in encoder_cases.CASES}
    rows = {name: sentence_transformers_rows(folder, name) for name, folder in folders.items()}
    np.savez(RECORDED / "sentence_transformers.npz", **rows)


def record_llama_cpp(scratch):
    logits = {}
    for family in FAMILIES:
        path = write_gguf(scratch / f"{family}.gguf", write_checkpoint(scratch / family, family))
        logits[family] = llama_cpp_logits(path)[ROWS]
    np.savez(RECORDED / "llama_cpp.npz", **logits)
    lines = []
    for name in TOKENIZERS:
        encode = llama_cpp_tokenizer(write_with_tokenizer(scratch, name))
        lines.append(f'"{name}": {json.dumps([encode(text) for text in TEXTS])}')
    (RECORDED / "llama_cpp_tokens.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record = {
        "transformers": record_transformers,
        "sentence-transformers": record_sentence_transformers,
        "llama.cpp": record_llama_cpp,
    }[sys.argv[1]]
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
