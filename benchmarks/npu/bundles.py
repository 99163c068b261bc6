"""Whole bundles: their cycles, their cost to build, their accuracy and the emulator's tokens."""

import dataclasses
import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import Any

import npuc
from benchmarks.npu.common import CHUNK, Setting, Tables, cycles_of, millions, workloads
from npuc.dialects.qnn.json_format import read_graph
from npuc.ir.files import read_text
from npuc.ir.pipeline import pipeline_text
from npuc.ir.sizes import size_text
from npuc.passes.steps.specialize import SpecializePass
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.compiling.compile import Request
from npuc.tools.speed.estimate import REPORT, Estimator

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


def _confirmed(command: str, file: Path) -> int:
    printed = subprocess.run([*shlex.split(command), file], capture_output=True, text=True).stdout
    if not (found := re.search(r"exec cycles\)\W+(\d+)", printed)):
        raise SystemExit(f"{command} gave no cycles for {file}: {printed[:500]}")
    return int(found[1])


def _ratios(totals: dict[str, dict[str, float]]) -> list[dict[str, Any]]:
    return [
        {
            "work": title,
            "baseline": millions(totals["baseline"][title]),
            "npuc": millions(totals["tuned"][title]),
            "ratio": f"{totals['tuned'][title] / totals['baseline'][title]:.3f}",
            "target": target,
        }
        for title, target in TARGETS.items()
    ]


def _bundle(setting: Setting, lowering: str) -> Bundle:
    path = setting.work / lowering
    return Bundle.open(path) if path.exists() else _compile(setting, lowering)[0]


def steps(setting: Setting) -> Tables:
    """The estimates that compiling gave, with the graphs sharing their weights."""
    building, totals = [], {}
    for lowering in ("baseline", "tuned"):
        bundle, cost = _compile(setting, lowering)
        building.append(cost)
        cycles = {name: each["cycles"] for name, each in bundle.manifest.reports[REPORT].items()}
        work = workloads(bundle.manifest.steps, lowering == "baseline")
        totals[lowering] = cycles_of(work, cycles.__getitem__)
    return {f"Cycles on {setting.soc}": _ratios(totals), "Building": building}


def alone(setting: Setting) -> Tables:
    """Each emitted JSON graph finalized by itself, as other tools' graphs are compared."""
    graphs, totals = [], {}
    with Estimator(setting.soc) as estimator:
        for lowering in ("baseline", "tuned"):
            bundle, cycles = _bundle(setting, lowering), {}
            work = workloads(bundle.manifest.steps, lowering == "baseline")
            for name in dict.fromkeys(name for names in work.values() for name in names):
                file = bundle.path / str(bundle.manifest.graphs[name].file)
                if setting.confirm:
                    cycles[name] = _confirmed(setting.confirm, file)
                else:
                    cycles[name] = round(estimator.whole(read_graph(file)).cycles)
                shared = bundle.manifest.reports[REPORT][name]
                row = {"lowering": lowering, "graph": name, "alone": f"{cycles[name]:,}"}
                row["sharing weights"] = f"{shared['cycles']:,}"
                graphs.append(row | {"ops with no cost": shared["uncosted_ops"]})
            totals[lowering] = cycles_of(work, cycles.__getitem__)
    return {f"Cycles on {setting.soc}, each graph alone": _ratios(totals), "Graphs": graphs}


def accuracy(setting: Setting) -> Tables:
    result = npuc.evaluate(_bundle(setting, "tuned"), read_text(setting.text))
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
