"""llama.cpp's own quantizer and kernels, scored on our windows against our float logits."""

import re
import struct
import subprocess
from pathlib import Path

import numpy as np

from npuc.runtime.scoring import log_softmax
from tests.importers.gguf_files import write_gguf

FORMATS = ("Q8_0", "Q4_K_M", "Q4_0")
_LOG_RANGE = 16


def quantized(programs: Path, model: str, name: str, work: Path) -> Path:
    """The model as `llama-quantize` writes it. Its tokenizer is never used."""
    whole, rounded = work / "F16.gguf", work / f"{name}.gguf"
    if not whole.exists():
        write_gguf(whole, model, "F16")
    if not rounded.exists():
        _run(programs / "llama-quantize", whole, rounded, name)
    return rounded


def score(
    programs: Path, model: Path, windows: list[list[int]], expected: list[Path]
) -> tuple[float, float]:
    """The KL and the perplexity that `llama-perplexity` finds."""
    base = model.with_suffix(".kld")
    _write_base(base, windows, expected)
    size = str(len(windows[0]))
    flags = ("-t", "1", "-c", size, "-b", size, "--kl-divergence-base", base, "--kl-divergence")
    report = _run(programs / "llama-perplexity", "-m", model, *flags)
    base.unlink()
    kl, perplexity = (
        float(re.findall(rf"Mean +{name} *: *([-\d.]+)", report)[0])
        for name in ("KLD", r"PPL\(Q\)")
    )
    return kl, perplexity


def _write_base(path: Path, windows: list[list[int]], expected: list[Path]) -> None:
    """The tokens, then each scored row's log-probabilities as a scale, a least value and codes."""
    vocabulary = np.load(expected[0], mmap_mode="r").shape[1]
    with path.open("wb") as file:
        file.write(b"_logits_" + struct.pack("<3i", len(windows[0]), vocabulary, len(windows)))
        file.write(np.array(windows, "<i4").tobytes())
        for row in (row for each in expected for row in log_softmax(np.load(each))):
            least = max(row.min(), row.max() - _LOG_RANGE)
            scale = (row.max() - least) / 65535
            codes = np.rint(np.maximum(row - least, 0) / scale).astype("<u2")
            file.write(struct.pack("<2f", scale, least) + codes.tobytes())
            file.write(bytes(2 * (vocabulary % 2)))


def _run(*words: object) -> str:
    done = subprocess.run([*map(str, words)], capture_output=True, errors="replace", check=True)
    return done.stdout + done.stderr
