"""One engine in a process of its own, so that its memory is its own. compare.py starts it.

    python engines.py npuc BUNDLE THREADS
    python engines.py llama.cpp|llama.cpp-flash FILE.gguf THREADS

It answers one JSON line for each that it reads. Only NumPy and the engine need be installed.
"""

import ctypes
import json
import re
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

CONTEXT = 1024
DECODED_TOKENS = 48


class Npuc:
    def __init__(self, bundle_path: str, threads: int) -> None:
        from npuc.runtime.executors import open_npu
        from npuc.runtime.stepper import Stepper
        from npuc.targets.bundle.manifest import Bundle
        from npuc.tools.running.prompts import load_tokenizer

        bundle = Bundle.open(Path(bundle_path))
        self._tokenizer = load_tokenizer(bundle)  # llama.cpp holds its own too
        self._stepper = Stepper(bundle, open_npu(bundle, "twin", ExitStack(), threads), threads)
        self.about = f"{self._stepper.facts.get('cpu_kernels')} kernels"

    def rewind(self, tokens: int) -> None:
        self._stepper.rewind(tokens)

    def prefill(self, tokens: Sequence[int], wanted_from: int) -> Any:
        return self._stepper.prefill(tokens, wanted_from)

    def decode(self, token: int) -> Any:
        logits = self._stepper.step([token], [self._stepper.cached], [-1], [0])
        self._stepper.commit([0])
        return logits


class LlamaCpp:
    """Through its C API, so that none of the Python wrapper's work is counted."""

    def __init__(self, path: str, threads: int, flash_attention: bool) -> None:
        import llama_cpp as api

        self._api, self._cached = api, 0
        api.llama_backend_init()
        model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.flash_attn_type = CONTEXT, int(flash_attention)
        settings.n_threads = settings.n_threads_batch = threads
        self._context = api.llama_init_from_model(model, settings)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._batch = api.llama_batch_init(CONTEXT, 0, 1)
        features = re.findall(r"(\w+) = 1", api.llama_print_system_info().decode())
        self.about = f"llama-cpp-python {api.__version__}: {' '.join(features)}"

    def rewind(self, tokens: int) -> None:
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, tokens, -1)
        self._cached = tokens

    def prefill(self, tokens: Sequence[int], wanted_from: int) -> Any:
        batch = self._batch
        batch.n_tokens = len(tokens)
        for row, token in enumerate(tokens):
            batch.token[row], batch.pos[row] = token, self._cached + row
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
            batch.logits[row] = row >= wanted_from
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        self._cached += len(tokens)
        logits = ctypes.cast(
            self._api.llama_get_logits(self._context), ctypes.POINTER(ctypes.c_float)
        )
        return np.ctypeslib.as_array(logits, (len(tokens) - wanted_from, self._vocabulary))

    def decode(self, token: int) -> Any:
        return self.prefill([token], 0)


def answer(engine: Npuc | LlamaCpp, task: str, tokens: list[int], **details: Any) -> Any:
    """Speeds are in tokens a second, and include choosing the next token."""
    if task == "about":
        return engine.about
    if task == "peak_bytes":
        peak = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        return int(peak[0]) * 1024
    if task == "decode":
        engine.rewind(details["cached"])
        token, started = tokens[0], time.perf_counter()
        for _ in range(DECODED_TOKENS):
            token = int(engine.decode(token).argmax())
        return DECODED_TOKENS / (time.perf_counter() - started)
    engine.rewind(details.get("cached", 0))
    if task == "save_logits":
        return np.save(details["path"], engine.prefill(tokens, details["first"]))
    started = time.perf_counter()
    engine.prefill(tokens, len(tokens) - 1).argmax()
    return len(tokens) / (time.perf_counter() - started)


def main(kind: str, path: str, threads: str) -> None:
    is_ours, flash = kind == "npuc", kind.endswith("flash")
    engine = Npuc(path, int(threads)) if is_ours else LlamaCpp(path, int(threads), flash)
    for line in sys.stdin:
        print(json.dumps(answer(engine, **json.loads(line))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
