"""The report that someone with a device can send: its speed, and its agreement with the twin.

It holds no serial number, no path and no text of the user's.
"""

from __future__ import annotations

import platform
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import npuc
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import progress
from npuc.runtime.decoding import Record, Request
from npuc.runtime.device.places import DeviceDecoder, open_decoder
from npuc.runtime.device.sites import OnPhone
from npuc.runtime.executors import open_npu
from npuc.runtime.stepper import Stepper
from npuc.targets import genie
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.running.prompts import load_tokenizer

REPORT_VERSION = 1
_REPLY_TOKENS = 32
_LONGEST_PROMPT = 512
_PHONE_PROPERTIES = {
    "manufacturer": "ro.product.manufacturer",
    "model": "ro.product.model",
    "soc": "ro.soc.model",
    "android": "ro.build.version.release",
}
# Model-written. Each starts differently, so that none finds another's tokens in the KV cache.
_TEXTS = (
    "The keeper of the lighthouse wrote in her log every night. On the third of March she noted",
    'def merge(left, right):\n    """Merge two sorted lists into one."""\n    result = []\n',
    "A river carries sand from the hills to the sea. Where it slows, the heaviest grains settle "
    "first, and over many years they build a delta. Farmers prize that soil, and ships dread it. ",
)


def write_up(bundle: Bundle, on: str, serial: str | None = None) -> dict[str, Any]:
    manifest, runs = bundle.manifest, []
    prompts = _prompts(bundle, load_tokenizer(bundle))
    with open_decoder(bundle, on, serial=serial) as decoder:
        for prompt in prompts:
            record, most = Record(), min(_REPLY_TOKENS, manifest.context - len(prompt))
            with progress.stage("generate on the device"):
                [*decoder.generate(Request(prompt, most), record)]
            runs.append(_Run(prompt, record, decoder.logits))
        device = _describe_device(decoder)
    with ExitStack() as stack, progress.stage("compare with the twin"):
        twin = stack.enter_context(Stepper(bundle, open_npu(bundle, "twin", stack)))
        rows = [run.compared_with(twin) for run in progress.track(runs)]
    logit_errors = [
        row["largest_logit_error"] for row in rows if row["largest_logit_error"] is not None
    ]
    return {
        "report_version": REPORT_VERSION,
        "npuc_version": npuc.__version__,
        "on": on,
        "device": device,
        "bundle": {
            "model": Path(manifest.model or "").name,
            "soc": manifest.soc,
            "qnn": manifest.sdk,
            "binary_bytes": [manifest.files[name].size for name in bundle.binaries],
            "steps": [f"{s.kind} {s.rows}x{s.context} {s.target}" for s in manifest.steps],
        },
        "load_s": decoder.load_seconds,
        "prefill_tokens_per_s": runs[-1].record.prefill_rate,
        "decode_tokens_per_s": statistics.median(run.record.decode_rate for run in runs),
        "tokens": sum(len(row["tokens"]) for row in rows),
        "tokens_as_the_twin": sum(row["tokens_as_the_twin"] for row in rows),
        "largest_shortfall": max(row["largest_shortfall"] for row in rows),
        "largest_logit_error": max(logit_errors, default=None),
        "runs": rows,
    }


def _prompts(bundle: Bundle, tokenizer: Tokenizer | None) -> list[list[int]]:
    """Two short ones, and a long one to time prefill by."""
    manifest = bundle.manifest
    room = min(_LONGEST_PROMPT, max(1, manifest.context // 2))
    if genie.is_for_genie(manifest):
        room = min(room, genie.longest_prompt(manifest))
    texts = (*_TEXTS[:-1], _TEXTS[-1] * (room // 16 + 1))
    if tokenizer:
        return [tokenizer.encode(text)[:room] for text in texts]
    return [[byte % manifest.vocabulary for byte in text.encode()[:room]] for text in texts]


def _describe_device(decoder: DeviceDecoder) -> dict[str, str]:
    if isinstance(site := decoder.site, OnPhone):
        system = {name: site.phone.property(key) for name, key in _PHONE_PROPERTIES.items()}
        return system | {"runtime": "genie" if site.layout.uses_genie else "npuc"} | decoder.facts
    return {"system": platform.system(), "machine": platform.machine()} | decoder.facts


@attrs.frozen
class _Run:
    prompt: Sequence[int]
    record: Record
    logits: Sequence[float]

    def compared_with(self, twin: Stepper) -> dict[str, Any]:
        """The twin is fed the device's tokens, so that one early difference counts only once."""
        tokens = self.record.tokens
        twin.start(len(self.prompt))
        text, expected = [*self.prompt], [twin.prefill(self.prompt, len(self.prompt) - 1)[0]]
        for token in tokens[:-1]:
            text.append(token)
            twin.expect(len(text))
            if twin.cached:
                expected.append(twin.step([token], [twin.cached], [-1], [0])[0])
                twin.commit([0])
            else:
                expected.append(twin.prefill(text, len(text) - 1)[0])
        of_chosen = np.array([row[token] for row, token in zip(expected, tokens, strict=False)])
        shortfalls = np.max(expected, axis=1)[: len(tokens)] - of_chosen
        errors = np.abs(of_chosen - self.logits) if self.logits else None
        return {
            "prompt_tokens": len(self.prompt),
            "first_token_s": self.record.first_token_s,
            "decode_tokens_per_s": self.record.decode_rate,
            "tokens": tokens,
            "tokens_as_the_twin": int(np.sum(shortfalls == 0)),
            "largest_shortfall": float(shortfalls.max(initial=0)),
            "largest_logit_error": None if errors is None else float(errors.max()),
        }
