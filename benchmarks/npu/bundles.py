"""Whole bundles: their cycles, their cost to build, their accuracy and the emulator's tokens."""

import dataclasses
import os
import re
import shlex
import subprocess
from typing import Any

import npuc
from benchmarks.npu.common import CHUNK, Setting, Tables, cycles_of, millions, workloads
from npuc.ir.pipeline import pipeline_text
from npuc.ir.sizes import size_text
from npuc.passes.specialize import SpecializePass
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.compile import Request
from npuc.tools.estimate import REPORT

TARGETS = {
    "900-token prompt": 0.55,
    "100-token prompt": 0.65,
    "full-context chunk": 0.85,
    "full-context decode": 0.95,
}
PROMPT, NEW_TOKENS = "What is the capital of France?", 3


def _compile(setting: Setting, lowering: str) -> tuple[Bundle, dict[str, Any]]:
    before = os.times()
    bundle = npuc.compile(
        setting.model, setting.work / lowering, soc=setting.soc, lowering=lowering
    )
    after, manifest = os.times(), bundle.manifest
    in_workers = sum(after[2:4]) - sum(before[2:4])
    return bundle, {
        "lowering": lowering,
        "graphs": len(manifest.graphs),
        "vendor's compiler, CPU s": round(in_workers),
        "context binary": size_text(sum(manifest.files[name].size for name in manifest.binaries)),
    }


def _confirmed(command: str, bundle: Bundle, name: str) -> int:
    file = bundle.path / str(bundle.manifest.graphs[name].file)
    printed = subprocess.run([*shlex.split(command), file], capture_output=True, text=True).stdout
    if not (found := re.search(r"exec cycles\)\W+(\d+)", printed)):
        raise SystemExit(f"{command} gave no cycles for {file}: {printed[:500]}")
    return int(found[1])


def steps(setting: Setting) -> Tables:
    building, graphs, totals = [], [], {}
    for lowering in ("baseline", "tuned"):
        bundle, cost = _compile(setting, lowering)
        building.append(cost)
        estimates = bundle.manifest.reports[REPORT]
        cycles = {name: estimate["cycles"] for name, estimate in estimates.items()}
        work = workloads(bundle.manifest.steps, lowering == "baseline")
        totals[lowering] = cycles_of(work, cycles.__getitem__)
        for name, estimate in estimates.items():
            row = {"lowering": lowering, "graph": name, "cycles": f"{cycles[name]:,}"}
            row["ops with no cost"] = estimate["uncosted_ops"]
            if setting.confirm and lowering == "tuned":
                row["confirmed"] = f"{_confirmed(setting.confirm, bundle, name):,}"
            graphs.append(row)
    ratios = [
        {
            "work": title,
            "baseline": millions(totals["baseline"][title]),
            "npuc": millions(totals["tuned"][title]),
            "ratio": f"{totals['tuned'][title] / totals['baseline'][title]:.3f}",
            "target": target,
        }
        for title, target in TARGETS.items()
    ]
    return {f"Cycles on {setting.soc}": ratios, "Graphs": graphs, "Building": building}


def accuracy(setting: Setting) -> Tables:
    path = setting.work / "tuned"
    result = npuc.evaluate(path if path.exists() else _compile(setting, "tuned")[0], setting.text)
    row = {"KL": f"{result.kl:.4f}", "perplexity": f"{result.perplexity:.2f}"}
    row |= {"in float": f"{result.float_perplexity:.2f}", "tokens": str(result.tokens)}
    return {"Accuracy on the twin": [row]}


def emulator(setting: Setting) -> Tables:
    """Only the graphs that a short prompt runs are built, since each holds its own weights here."""
    passes = Request.from_flags(soc=setting.soc, share_weights=False).passes()
    first_chunk = {"prefill": (f"{CHUNK}x{CHUNK}",), "verify": ()}
    passes = [
        dataclasses.replace(each, **first_chunk) if isinstance(each, SpecializePass) else each
        for each in passes
    ]
    bundle = npuc.compile(setting.model, setting.work / "unshared", pipeline=pipeline_text(passes))
    rows = []
    for place in ("twin", "emulator"):
        with npuc.load(bundle.path, on=place) as model:
            reply = model.generate(PROMPT, max_tokens=NEW_TOKENS)
        rows.append({"on": place, "tokens": reply.tokens, "text": repr(reply.text)})
    rows[1]["same"] = rows[0]["tokens"] == rows[1]["tokens"]
    return {"The tuned graphs on the emulator": rows}
