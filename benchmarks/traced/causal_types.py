"""Traces, checks and compiles a small model of every causal type in transformers.

    python -m benchmarks.traced.causal_types results.jsonl [TYPE ...] [--stage trace] [--page FILE]

Each result is a line of the file, and a type that has one is not tried again unless it is named.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.traced.small_models import CAUSAL_TYPES, LAYERS, VOCABULARY, WINDOW, small_model
from npuc.dialects.step.simulate import logits_of
from npuc.importers.contents import Checkpoint
from npuc.importers.family import families, multimodal_families
from npuc.importers.model import in_memory, open_model
from npuc.importers.traced.check import check_traced
from npuc.importers.traced.program import first_line
from npuc.importers.traced.running import quietly
from npuc.ir import remarks
from npuc.ir.diagnostics import NpucError
from npuc.ir.pass_manager import run_pipeline
from npuc.passes.pipelines import RAISING
from npuc.tools.compiling.compile import Request, compile_all

STAGES = ("trace", "compile")
TOLERANCE = 1e-4
_CHUNKS = (23, 16, 1, 1, 1, 18)
_SIZES: dict[str, Any] = {"context": 64, "chunk": 16, "extra_graphs": False}
_TARGETS: dict[str, dict[str, Any]] = {
    "SM8650": {"soc": "SM8650", "emulator_check": "none"},
    "CPU": {"mode": "cpu"},
}


def imported(model: Any, folder: Path) -> Checkpoint:
    """From the folder that it saves, unless a family would read that, or transformers couldn't."""
    saved_as = model.config.model_type
    if saved_as in families() | multimodal_families() or saved_as not in CAUSAL_TYPES:
        return in_memory(model, None)
    model.save_pretrained(folder)
    opened = open_model(folder)
    assert isinstance(opened, Checkpoint)
    return opened


def difference(model: Any, checkpoint: Checkpoint) -> float:
    """Between the model as it stands, and the raised import in steps over a KV cache."""
    tokens = np.random.RandomState(1).randint(8, 256, sum(_CHUNKS))
    model.set_attn_implementation("eager")
    wanted = model(input_ids=torch.from_numpy(tokens)[None], use_cache=False).logits[0].numpy()
    module = checkpoint.to_module(None)
    run_pipeline(module, ",".join([*RAISING, "expand-ops", "bind-kv-cache{context=64}"]))
    return float(np.abs(logits_of(module, tokens.tolist(), _CHUNKS) - wanted).max())


def result_of(model_type: str, stage: str) -> dict[str, Any]:
    result: dict[str, Any] = {"type": model_type}
    with quietly(), remarks.receiving(lambda _: None), tempfile.TemporaryDirectory() as scratch:
        try:
            model = small_model(model_type)
            model(input_ids=torch.arange(8, 24)[None], use_cache=False)
        except Exception as error:  # a configuration may be invalid in any way
            return result | {"not_built": first_line(error)}
        try:
            checkpoint = imported(model, Path(scratch, "model"))
            check_traced(checkpoint)
            result["difference"] = difference(model, checkpoint)
            if stage == "compile":
                requests = {
                    Path(scratch, name): Request.from_flags(**_SIZES, **flags)
                    for name, flags in _TARGETS.items()
                }
                for bundle in compile_all(checkpoint, requests):
                    result[bundle.path.name] = bundle.manifest.reports["gate"]["kl"]
        except NpucError as error:
            result["refused"] = [*dict.fromkeys(each.message for each in error.diagnostics)]
    return result


def _append(file: Path, model_type: str, stage: str) -> None:
    line = json.dumps(result_of(model_type, stage))
    with file.open("a") as results:
        print(line, file=results)
    print(line[:200], flush=True)


def _read(file: Path) -> dict[str, dict[str, Any]]:
    lines = file.read_text().splitlines() if file.exists() else []
    return {result["type"]: result for result in map(json.loads, lines)}


def _why(result: dict[str, Any]) -> str:
    """The first refusal, or the op that chooses experts wherever that comes."""
    if any("translate topk" in message for message in result["refused"]):
        return "cannot translate topk: it chooses experts, or tokens to attend to"
    return str(result["refused"][0].rpartition(" cannot be traced: ")[2]).replace("|", "/")


def page(results: dict[str, dict[str, Any]]) -> str:
    compiled = [each for each in results.values() if all(name in each for name in _TARGETS)]
    refused: dict[str, list[str]] = defaultdict(list)
    for name, each in sorted(results.items()):
        if "refused" in each:
            refused[_why(each)].append(f"`{name}`")
    unbuilt = [f"`{name}`" for name, each in sorted(results.items()) if "not_built" in each]
    waiting = [f"`{name}`" for name in CAUSAL_TYPES if name not in results]
    counts = Counter(each["difference"] <= TOLERANCE for each in compiled)
    lines = [
        "# Traced model types",
        "",
        "Generated by `python -m benchmarks.traced.causal_types results.jsonl --page FILE`.",
        "[Tracing](../guides/tracing.md) explains how these models are read.",
        "",
        f"transformers {transformers.__version__} has {len(CAUSAL_TYPES)} causal types. Of those, "
        f"**{counts[True]} compile**, match it to {TOLERANCE:.0e}, and pass the gate for SM8650 "
        f"and for the CPU. {counts[False]} compile with a larger difference, and "
        f"{sum(map(len, refused.values()))} are refused. Each is traced, even if it has a family.",
        "",
        f"The models are small and seeded: {LAYERS} layers, {VOCABULARY} tokens, windows of "
        f"{WINDOW}, and biases, multipliers and caps off their defaults. A real checkpoint may "
        "have other settings, and has outliers that these lack, so read its own gate's score.",
        "",
        "## These compile",
        "",
        f"The difference is the largest in any logit, over {sum(_CHUNKS)} tokens in {len(_CHUNKS)} "
        "steps. The KLs are the gate's, on random tokens; SM8650's is simulated on the twin.",
        "",
        "| `model_type` | difference | KL, SM8650 | KL, CPU |",
        "|---|---|---|---|",
        *(
            f"| `{x['type']}` | {x['difference']:.0e} | {x['SM8650']:.4f} | {x['CPU']:.4f} |"
            for x in sorted(compiled, key=lambda each: each["type"])
        ),
        "",
        "## These are refused",
        "",
        "| why | `model_type` |",
        "|---|---|",
        *(
            f"| {why} | {', '.join(names)} |"
            for why, names in sorted(refused.items(), key=lambda item: -len(item[1]))
        ),
        "",
        f"The benchmark could not build a small model of these, so they are untried: "
        f"{', '.join(unbuilt) or 'none'}.",
    ]
    lines += [f"It has not been run on these: {', '.join(waiting)}."] * bool(waiting)
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--stage", choices=STAGES, default="compile", help="the last one to run")
    parser.add_argument("--page", type=Path, help="write the table for the docs here")
    parser.add_argument("--only-page", action="store_true", help="from the results so far")
    args = parser.parse_args()
    done = _read(args.results)
    if args.stage == "compile":
        done = {k: v for k, v in done.items() if v.keys() & {"CPU", "refused", "not_built"}}
    if args.page and args.only_page:
        args.page.write_text(page(_read(args.results)), encoding="utf-8")
        return
    waiting = args.types or [each for each in CAUSAL_TYPES if each not in done]
    transformers.logging.disable_progress_bar()
    if waiting[1:]:
        result_of("llama", args.stage)  # so that each process starts with everything imported
    for model_type in waiting:
        # A process for each, so that a crash or a leak ends only that one.
        process = multiprocessing.get_context("fork").Process(
            target=_append, args=(args.results, model_type, args.stage)
        )
        process.start()
        process.join()
    results = _read(args.results)
    if crashed := [each for each in waiting if each not in results]:
        raise SystemExit(f"no result for {', '.join(crashed)}")
    if args.page:
        args.page.write_text(page(results), encoding="utf-8")


if __name__ == "__main__":
    main()
