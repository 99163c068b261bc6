"""What `compile` and `emit` say of the bundles that they write."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from npuc.importers.contents import MERGED
from npuc.ir.diagnostics import NpucError
from npuc.ir.sizes import size_text
from npuc.passes.quant.repairs import REPAIRS, repair_lines
from npuc.passes.quant.rooms import RANK
from npuc.runtime.device.maven import maven_version
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.cli.support.arguments import print_json
from npuc.tools.compiling.drafts import draft_lines
from npuc.tools.compiling.plan import Plan
from npuc.tools.gate.emulation import emulator_summary
from npuc.tools.gate.gate import gate_lines
from npuc.tools.speed.estimate import speed_lines, speed_report


def print_bundles(bundles: Sequence[Bundle], output_format: str) -> None:
    documents = [_document(bundle) for bundle in bundles]
    if output_format == "json":
        print_json(documents[0] if len(documents) == 1 else {"bundles": documents})
    else:
        print("\n\n".join(map(_text, bundles, documents)))


def _document(bundle: Bundle) -> dict[str, Any]:
    manifest = bundle.manifest
    return {
        "path": str(bundle.path),
        "soc": manifest.soc,
        "sdk": manifest.sdk,
        "context": manifest.context,
        "bytes": sum(file.size for file in manifest.files.values()),
        "binaries": {name: manifest.files[name].size for name in bundle.binaries},
        "speed": speed_report(bundle),
        **manifest.reports,
    }


def _text(bundle: Bundle, document: dict[str, Any]) -> str:
    manifest = bundle.manifest
    is_universal = [step.kind for step in manifest.steps] == ["verify"]
    rows = {
        "binaries": [f"{name}, {size_text(size)}" for name, size in document["binaries"].items()],
        "steps": [
            f"{step.kind} {step.rows}×{step.context} on the {step.target.upper()}"
            + (", which reads prompts and decodes too" if is_universal else "")
            for step in manifest.steps
        ],
        "draft": draft_lines(bundle),
        "runtime": _runtime_lines(manifest.sdk) if manifest.sdk else [],
        "adapters": [
            *(f"{name}, merged into the weights" for name in document.get(MERGED, [])),
            *([f"room for one of rank up to {document[RANK]}"] if RANK in document else []),
        ],
        "repairs": repair_lines(document.get(REPAIRS, [])),
        "gate": gate_lines(document["gate"]),
        "emulator": emulator_summary(document["emulator"]) if "emulator" in document else [],
        "estimated": speed_lines(document["speed"]) if document["speed"] else [],
    }
    place = f"{manifest.soc} (QNN {manifest.sdk})" if manifest.soc else "the CPU"
    return titled_rows(f"{bundle.path}: {size_text(document['bytes'])}, for {place}", rows)


def _runtime_lines(sdk: str) -> list[str]:
    return [
        f"a device or an app needs QNN {sdk} or later "
        f"(Maven: com.qualcomm.qti:qnn-runtime:{maven_version(sdk)})",
        "for an older one, compile with QNN_SDK_ROOT set to that version's SDK",
    ]


def print_plan(plan: Plan, output_format: str, refusal: NpucError | None) -> None:
    if output_format == "json":
        faults = [each.to_json() for each in refusal.diagnostics] if refusal else []
        print_json({"ok": refusal is None, **attrs.asdict(plan), "diagnostics": faults})
    else:
        time = f"{plan.seconds} s" if plan.seconds < 120 else f"{plan.seconds / 60:.0f} minutes"
        rows = {
            "shards": [
                f"{number}: {size_text(shard.binary)}, {shard.first} to {shard.last}"
                for number, shard in enumerate(plan.shards, 1)
            ],
            "bundle": [size_text(plan.bundle)],
            "phone": [
                f"{size_text(plan.phone_memory)} of memory, "
                f"with {size_text(plan.kv_cache)} of KV cache",
                *([f"{plan.sessions} sessions of the NPU"] if plan.sessions > 1 else []),
            ],
            "host": [
                f"{size_text(plan.host_memory)} of memory for one job",
                f"{size_text(plan.host_disk)} of disk, the cache included",
                f"roughly {time} on one core",
            ],
        }
        active = f", {plan.active / 1e6:,.1f}M of them active" * (plan.active < plan.parameters)
        heading = f"Estimates for {plan.parameters / 1e6:,.1f}M parameters{active}:"
        print(titled_rows(heading, rows), flush=True)
    if refusal:
        print(refusal, file=sys.stderr)


def titled_rows(heading: str, rows: Mapping[str, Sequence[str]]) -> str:
    lines = [heading]
    for title, entries in rows.items():
        lines += [f"  {'' if n else title:10} {entry}" for n, entry in enumerate(entries)]
    return "\n".join(lines)
