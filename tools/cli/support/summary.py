"""What `compile` and `emit` say of the bundles that they wrote."""

from collections.abc import Mapping, Sequence
from typing import Any

from npuc.ir.sizes import size_text
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.cli.support.arguments import print_json
from npuc.tools.estimate import speed_lines, speed_report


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
        "context": manifest.context,
        "bytes": sum(file.size for file in manifest.files.values()),
        "binaries": {name: manifest.files[name].size for name in manifest.binaries},
        "speed": speed_report(bundle),
        **manifest.reports,
    }


def _text(bundle: Bundle, document: dict[str, Any]) -> str:
    manifest = bundle.manifest
    rows = {
        "binaries": [f"{name}, {size_text(size)}" for name, size in document["binaries"].items()],
        "steps": [
            f"{step.kind} {step.rows}×{step.context} on the {step.target.upper()}"
            for step in manifest.steps
        ],
        "estimated": speed_lines(document["speed"]) if document["speed"] else [],
    }
    place = f"{manifest.soc} (QNN {manifest.sdk})" if manifest.soc else "the CPU"
    return titled_rows(f"{bundle.path}: {size_text(document['bytes'])}, for {place}", rows)


def titled_rows(heading: str, rows: Mapping[str, Sequence[str]]) -> str:
    lines = [heading]
    for title, entries in rows.items():
        lines += [f"  {'' if n else title:10} {entry}" for n, entry in enumerate(entries)]
    return "\n".join(lines)
