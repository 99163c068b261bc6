"""What a context binary or a bundle holds, and whether it will load on a SoC."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from npuc.dialects.encodings import PerTensor
from npuc.dialects.model.ports import Port
from npuc.dialects.qnn.graph import Tensor
from npuc.importers.containers import Container, Region, container_of
from npuc.importers.formats import readable_format
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.sizes import size_text
from npuc.targets.bundle.manifest import MANIFEST, Bundle
from npuc.targets.htp import limits, loadability
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.library import find_libraries
from npuc.targets.htp.metadata import HTP_BACKEND
from npuc.targets.htp.records import BinaryInfo, GraphInfo
from npuc.targets.htp.rules.facts import TYPE_NAMES
from npuc.targets.socs import SOCS, Soc, find_soc, soc_with_model

_MOST_TENSORS = 6
_MOST_LISTED = 4
_OF_A_STEP = ("name", "entry", "kind", "rows", "context", "target")


@attrs.frozen
class Inspection:
    """`binaries` are by file name. `soc` is the one that was asked about, if any."""

    path: Path
    bundle: Bundle | None
    binaries: dict[str, BinaryInfo]
    soc: Soc | None
    diagnostics: list[Diagnostic]
    is_in_doubt: bool = False

    @property
    def ok(self) -> bool | None:
        """None if the metadata cannot tell."""
        if any(diagnostic.severity == "error" for diagnostic in self.diagnostics):
            return False
        return None if self.is_in_doubt else True

    def entries(self) -> list[dict[str, Any]]:
        return [
            {
                "name": entry.name,
                "inputs": [port.fields() for port in entry.inputs],
                "outputs": [port.fields() for port in entry.outputs],
            }
            for entry in (self.bundle.manifest.entries if self.bundle else ())
        ]

    def steps(self) -> list[dict[str, Any]]:
        if self.bundle is None:
            return []
        graphs = self.bundle.manifest.graphs
        return [
            {
                **{key: getattr(step, key) for key in _OF_A_STEP},
                "graphs": [graphs[name].file for name in step.graphs() if graphs[name].file],
            }
            for step in self.bundle.manifest.steps
        ]

    def to_json(self) -> dict[str, Any]:
        binaries = [_binary_json(name, info) for name, info in self.binaries.items()]
        first = binaries[0] if binaries else {}
        return {
            "ok": self.ok,
            **{
                key: first.get(key) for key in ("sdk", "soc", "soc_model", "htp_version", "vtcm_mb")
            },
            "model": self.bundle and self.bundle.manifest.model,
            "entries": self.entries(),
            "steps": self.steps(),
            "binaries": binaries,
            "diagnostics": [diagnostic.to_json() for diagnostic in self.diagnostics],
        }

    def lines(self) -> Iterator[str]:
        if self.bundle:
            yield f"{self.path}: a bundle of {self.bundle.manifest.model or 'a model'}"
            for entry in self.bundle.manifest.entries:
                given = ", ".join(map(_port_text, entry.outputs)) or "state for another entry"
                taken = ", ".join(map(_port_text, entry.inputs))
                yield f"  entry {entry.name}: from {taken} to {given}"
            for step in self.steps():
                shape = f"{step['rows']:>5} rows, context {step['context']:<6}"
                yield f"  {step['kind']:<8}{shape} on the {step['target'].upper()}"
        for name, info in self.binaries.items():
            yield f"{name}: {size_text(info.size)}, for {loadability.built_for(info)}"
            yield f"  built by QAIRT {info.sdk}; a device needs that version's libraries, or later"
            yield f"  about {size_text(loadability.memory_needed(info))} of memory once loaded"
            for graph in info.graphs:
                yield from _graph_lines(graph)
        yield from (f"\n{diagnostic.render()}" for diagnostic in self.diagnostics)
        if self.soc:
            verdict = {True: "will", None: "may or may not", False: "will not"}[self.ok]
            yield f"\nit {verdict} load on {self.soc}, by its metadata"


def _port_text(port: Port) -> str:
    settings = [f"{key} {_brief(x)}" for key, x in port.fields().items() if key != "kind"]
    return f"{port.kind} ({', '.join(settings)})" if settings else port.kind


def _brief(setting: object) -> str:
    if isinstance(setting, dict | list | tuple) and len(setting) > _MOST_LISTED:
        return f"[{len(setting)} of them]"
    return repr(setting)


def _tensor_json(tensor: Tensor) -> dict[str, Any]:
    encoding = attrs.asdict(tensor.encoding) if isinstance(tensor.encoding, PerTensor) else {}
    return {"name": tensor.name, "type": TYPE_NAMES[tensor.dtype], "dims": tensor.dims, **encoding}


def _binary_json(name: str, info: BinaryInfo) -> dict[str, Any]:
    soc = soc_with_model(info.soc_model or 0)
    return {
        "file": name,
        "size": info.size,
        "sdk": info.sdk,
        "soc": soc and soc.name,
        "soc_model": info.soc_model,
        "htp_version": info.arch,
        "vtcm_mb": max((graph.vtcm_mb or 0 for graph in info.graphs), default=0) or None,
        "shares_weights": info.shares_weights,
        "memory_bytes": loadability.memory_needed(info),
        "graphs": [
            attrs.asdict(graph, recurse=False)
            | {key: [*map(_tensor_json, getattr(graph, key))] for key in ("inputs", "outputs")}
            for graph in info.graphs
        ],
    }


def _graph_lines(graph: GraphInfo) -> Iterator[str]:
    settings = f": {graph.vtcm_mb} MB of VTCM, optimisation level {graph.optimization_level}"
    yield f"  graph {graph.name}{settings if graph.vtcm_mb else ''}"
    sizes = (f"{part} {size_text(size)}" for part, size in graph.memory_bytes.items() if size)
    if memory := ", ".join(sizes).replace("_", " "):
        yield f"    memory  {memory}"
    for label, tensors in (("in", graph.inputs), ("out", graph.outputs)):
        for tensor in tensors[:_MOST_TENSORS]:
            yield f"    {label:<7} {tensor.name}: {TYPE_NAMES[tensor.dtype]} {list(tensor.dims)}"
        if len(tensors) > _MOST_TENSORS:
            yield f"    {label:<7} and {len(tensors) - _MOST_TENSORS} more"


def _from_manifest(bundle: Bundle, name: str) -> BinaryInfo:
    """What a bundle says of its binary, for hosts that lack the vendor's reader."""
    manifest, soc = bundle.manifest, find_soc(str(bundle.manifest.soc))
    held = (graph for graph, entry in manifest.graphs.items() if entry.binary == name)
    graphs = tuple(GraphInfo(graph, (), (), manifest.vtcm_mb) for graph in held)
    size = manifest.files[name].size
    return BinaryInfo(size, str(manifest.sdk), HTP_BACKEND, soc.model, soc.arch, graphs)


def _container(path: Path) -> Container:
    kind = readable_format(path)
    if container := container_of(path, kind):
        return container
    raise InputError(
        f"{path} holds no QNN context binary: it looks like {kind.value}",
        help=f"try `npuc explain {path}`",
    )


def inspect(path: str | Path, soc: str | Soc | None = None) -> Inspection:
    """Read a bundle, any tool's context binary, a file that holds some, or a folder of binaries."""
    path, chip = Path(path).expanduser(), None if soc is None else find_soc(soc)
    if not path.exists():
        raise InputError(f"cannot read {path}: there is no such file or folder")
    loose = sorted(path.glob("*.bin")) if path.is_dir() else [path]
    is_loose = path.is_file() or (loose and not (path / MANIFEST).exists())
    bundle = None if is_loose else Bundle.open(path)
    held = _container(path) if path.is_file() else Container({f.name: Region(f) for f in loose})
    files = held.binaries
    if bundle:
        bundle.check(bundle.manifest.files, contents=False)
        bundle.check(bundle.binaries)
        files = {name: Region(path / name) for name in bundle.binaries}
    with Backend(SOCS[0]) as reader:
        binaries = {
            name: _from_manifest(bundle, name)
            if bundle and find_libraries() is None
            else reader.read_metadata(file.path, file.offset, file.size)
            for name, file in files.items()
        }
    found = (loadability.obstacles(info, chip, name) for name, info in binaries.items() if chip)
    diagnostics = [each for some in found for each in some]
    is_in_doubt = bool(diagnostics)
    if target := chip or (find_soc(str(bundle.manifest.soc)) if bundle and binaries else None):
        sizes = [*map(loadability.memory_needed, binaries.values())]
        diagnostics += limits.session_warnings(sizes, target)
    if held.on_cpu:
        message = f"some ops are outside the binaries, and run on the CPU: {', '.join(held.on_cpu)}"
        diagnostics.append(Diagnostic(message, "warning", "H005", path.name))
    return Inspection(path, bundle, binaries, chip, diagnostics, is_in_doubt)
