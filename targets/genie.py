"""The configuration files with which Genie, Qualcomm's own runtime, runs a bundle."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npuc.dialects.step.program import Program
from npuc.importers.config import plain_frequencies
from npuc.importers.tokenizers.tokenizer import FILES as TOKENIZER_FILES
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.diagnostics import InputError, RefusalError
from npuc.targets.bundle.manifest import Manifest
from npuc.targets.htp.limits import FIRST_TO_SHARE_WEIGHTS
from npuc.targets.socs import find_soc

CONFIGURATION = "genie_config.json"
EXTENSIONS = "htp_backend_ext_config.json"
TOKENIZER = TOKENIZER_FILES[0]
_HOST_OPS = {"tokens", "positions", "mask", "rope_table", "cache_read", "cache_write", "logits"}
_NO_TOKEN = -1
_USUAL_THETA = 10_000
_LARGEST_THETA = 2e9
_FLOAT32_ERROR = 3e-7


def is_for_genie(manifest: Manifest) -> bool:
    return CONFIGURATION in manifest.files


def files_for_genie(manifest: Manifest) -> list[str]:
    return [CONFIGURATION, EXTENSIONS, TOKENIZER, *manifest.binaries]


def write_configuration(manifest: Manifest, folder: Path) -> None:
    """Add Genie's files to a bundle's folder, or refuse a bundle that Genie would misread."""
    if not (folder / TOKENIZER).is_file():
        raise InputError(
            "Genie needs a tokenizer, and the model has none",
            help="put tokenizer.json beside its weights",
        )
    _check_steps(manifest)
    dialog = _dialog(manifest, Tokenizer.load(folder).stop_tokens)
    for name, document in ((CONFIGURATION, dialog), (EXTENSIONS, _extensions(manifest))):
        (folder / name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def longest_prompt(manifest: Manifest) -> int:
    """Genie refuses a longer one, though the context would hold it."""
    return manifest.context - max(step.rows for step in manifest.steps) + 1


def sampler(temperature: float, top_k: int, top_p: float, seed: int) -> dict[str, Any]:
    greedy = temperature == 0
    return {
        "version": 1,
        "seed": seed,
        "temp": float(temperature),
        "top-k": 1 if greedy else top_k,
        "top-p": float(top_p),
        "greedy": greedy,
    }


def positional_encoding(frequencies: Sequence[float], context: int) -> dict[str, Any]:
    """Settings from which Genie computes these RoPE frequencies.

    Any scaling is written as LongRoPE, which divides each frequency by a number of its own. At a
    `factor` of 1 it does nothing else, so it holds Llama 3's and linear scaling exactly.
    """
    given, pairs = np.array(frequencies, np.float64), len(frequencies)
    if not np.all(given > 0):
        raise _refusal("a RoPE frequency is not positive")
    estimate = given[-1] ** (-pairs / (pairs - 1)) if pairs > 1 else _USUAL_THETA
    # Genie reads theta into a 32-bit integer.
    theta = round(float(f"{estimate:.6g}")) if 1 <= estimate <= _LARGEST_THETA else _USUAL_THETA
    divisors = plain_frequencies(theta, 2 * pairs) / given
    encoding: dict[str, Any] = {"type": "rope", "rope-dim": pairs, "rope-theta": theta}
    if np.abs(divisors - 1).max() > _FLOAT32_ERROR:
        encoding["rope-scaling"] = {
            "rope-type": "longrope",
            "factor": 1.0,
            "original-max-position-embeddings": context,
            "short-factor": divisors.tolist(),
            "long-factor": divisors.tolist(),
        }
    return encoding


def _refusal(cause: str) -> RefusalError:
    return RefusalError(
        f"Genie cannot run this model: {cause}",
        help="leave out --runtime genie, and npuc's own runner will run it",
    )


def _check_steps(manifest: Manifest) -> None:
    for name, graph in manifest.graphs.items():
        if graph.target != "npu":
            raise _refusal(f"part of it runs on the CPU ({name})")
    if not manifest.steps or not manifest.caches:
        raise _refusal("it has no steps with a KV cache")
    if len(manifest.entries) > 1:
        raise _refusal("it has several entries")
    if any(cache.forgets for cache in manifest.caches):
        raise _refusal("it has sliding windows or recurrent state")
    if len({cache.type.shape[3 - cache.token_axis] for cache in manifest.caches}) > 1:
        raise _refusal("its layers' heads differ in size")
    for step in manifest.steps:
        if others := {each.op for each in step.instructions} - _HOST_OPS - {"call"}:
            raise _refusal(f"the step {step.name} needs the host op step.{min(others)}")
        if "input_ids" not in manifest.graphs[step.graphs()[0]].inputs:
            raise _refusal("its graphs' inputs are not named as assign-io{convention=genie} does")
        if step.past < 1:
            raise _refusal(f"a chunk of {step.rows} tokens leaves no room in the context")
    if len({_frequencies(step) for step in manifest.steps}) > 1:
        raise _refusal("its steps differ in their RoPE frequencies")


def _frequencies(step: Program) -> tuple[float, ...]:
    tables = [each for each in step.instructions if each.op == "rope_table"]
    if len(tables) != 1:
        raise _refusal(f"it has {len(tables)} RoPE tables, and Genie computes one")
    if limit := tables[0].options.get("limit"):
        raise _refusal(
            f"LongRoPE reads a text again when it passes {limit} tokens, which Genie does not; "
            f"use --context {limit} or less"
        )
    return tuple(tables[0].options["frequencies"])


def _dialog(manifest: Manifest, stop_tokens: Collection[int]) -> dict[str, Any]:
    cache = manifest.caches[0]
    backend = {
        "version": 1,
        "use-mmap": True,
        "spill-fill-bufsize": 0,
        "mmap-budget": 0,
        "poll": True,
        "cpu-mask": "0xe0",
        "kv-dim": cache.type.shape[3 - cache.token_axis],
        "allow-async-init": False,
    }
    model = {
        "version": 1,
        "type": "binary",
        "binary": {"version": 1, "ctx-bins": list(manifest.binaries)},
        "positional-encoding": positional_encoding(
            _frequencies(manifest.steps[0]), manifest.context
        ),
    }
    context = {
        "version": 1,
        "size": manifest.context,
        "n-vocab": manifest.vocabulary,
        # Chat templates write the start token themselves, and Genie would add a second.
        "bos-token": _NO_TOKEN,
        "eos-token": sorted(stop_tokens) or _NO_TOKEN,
    }
    engine = {
        "version": 1,
        "n-threads": 3,
        "backend": {"version": 1, "type": "QnnHtp", "QnnHtp": backend, "extensions": EXTENSIONS},
        "model": model,
    }
    return {
        "dialog": {
            "version": 1,
            "type": "basic",
            "context": context,
            "sampler": sampler(0, 0, 1, 0),
            "tokenizer": {"version": 1, "path": TOKENIZER},
            "engine": engine,
        }
    }


def _extensions(manifest: Manifest) -> dict[str, Any]:
    soc = find_soc(str(manifest.soc))
    core = {"core_id": 0, "perf_profile": "burst", "rpc_control_latency": 100}
    return {
        "devices": [{"soc_model": soc.model, "dsp_arch": f"v{soc.arch}", "cores": [core]}],
        "memory": {"mem_type": "shared_buffer"},
        "context": {"weight_sharing_enabled": soc.arch >= FIRST_TO_SHARE_WEIGHTS},
    }
