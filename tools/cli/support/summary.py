"""What `compile` and `emit` say of the bundles that they wrote."""

from collections.abc import Sequence
from typing import Any

from npuc.ir.sizes import size_text
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.cli.support.arguments import print_json


def print_bundles(bundles: Sequence[Bundle], output_format: str) -> None:
    if output_format == "json":
        documents = [_document(bundle) for bundle in bundles]
        print_json(documents[0] if len(documents) == 1 else {"bundles": documents})
    else:
        print("\n\n".join("\n".join(_lines(bundle)) for bundle in bundles))


def _document(bundle: Bundle) -> dict[str, Any]:
    manifest = bundle.manifest
    return {
        "path": str(bundle.path),
        "soc": manifest.soc,
        "context": manifest.context,
        "bytes": sum(file.size for file in manifest.files.values()),
        "binaries": {name: manifest.files[name].size for name in manifest.binaries},
        **manifest.reports,
    }


def _lines(bundle: Bundle) -> list[str]:
    manifest, document = bundle.manifest, _document(bundle)
    lines = [f"{bundle.path}: {size_text(document['bytes'])}, for {manifest.soc or 'the CPU'}"]
    if binaries := document["binaries"]:
        sizes = ", ".join(f"{name} ({size_text(size)})" for name, size in binaries.items())
        lines.append(f"  context binaries  {sizes}, QNN {manifest.sdk}")
    if manifest.steps:
        steps = (f"{s.kind} {s.rows}×{s.context} on {s.target.upper()}" for s in manifest.steps)
        lines.append(f"  steps             {', '.join(steps)}")
    return lines
