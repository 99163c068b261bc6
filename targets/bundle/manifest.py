"""A bundle's `manifest.json`, and opening a bundle with its files checked."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import attrs
import cattrs
import numpy as np
from cattrs.gen import make_dict_unstructure_fn

from npuc.dialects.model import ports
from npuc.dialects.model.ports import GENERATE, Entry
from npuc.dialects.step.lookahead import LookaheadShape
from npuc.dialects.step.program import Buffer, CacheBuffer, Instruction, Program
from npuc.ir.diagnostics import InputError
from npuc.ir.files import FileCheck
from npuc.targets.socs import CPU_ONLY, SOCS

FORMAT_VERSION = 3
VERSIONS = (1, 2, FORMAT_VERSION)
MANIFEST = "manifest.json"
DRAFT = "draft"
"""The folder of a bundle's draft model, which is a bundle itself."""
GRAPHS = "graphs"
IR_FILE = "model.mlir"
WEIGHTS = "model.weights"
_LARGEST_MANIFEST = 64 << 20
_LARGEST_BUFFER = 4 << 30
_ANY_TOKEN = 1 << 31
_CHECKSUM = "checksum"
_NOT_SUMMED = bytes([*range(ord("!")), *range(ord("~") + 1, 256)])
_converter = cattrs.Converter()
_converter.register_unstructure_hook(
    CacheBuffer, make_dict_unstructure_fn(CacheBuffer, _converter, _cattrs_omit_if_default=True)
)
_converter.register_unstructure_hook_func(
    lambda kind: kind in (ports.Input, ports.Output), ports.Port.fields
)
_converter.register_structure_hook(ports.Input, lambda fields, _: ports.read_input(fields))
_converter.register_structure_hook(ports.Output, lambda fields, _: ports.read_output(fields))
# Release 0.1.0 wrote no checksum. Its keys are known, so any other is a sign of damage.
_strict_converter = cattrs.Converter(forbid_extra_keys=True)
_FIRST_OPTIONS = {
    "call": ({"graph"}, {"graph", "batch"}),
    "rope_table": ({"frequencies"},),
    "cache_read": ({"cache"},),
    "cache_write": ({"cache"},),
}


@attrs.frozen
class GraphEntry:
    """A graph that steps call. An NPU graph has a QNN JSON `file`, and lives in a `binary`."""

    target: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    input_shapes: tuple[tuple[int, ...], ...]
    file: str | None = None
    binary: str | None = None


@attrs.frozen(kw_only=True)
class Manifest:
    """docs/reference/bundles.md describes each field."""

    format_version: int = FORMAT_VERSION
    npuc_version: str
    model: str | None = None
    soc: str | None = None
    sdk: str | None = None
    vtcm_mb: int | None = None
    lookahead: LookaheadShape | None = None
    reports: dict[str, Any] = attrs.Factory(dict)
    binaries: tuple[str, ...] = ()
    cpu: dict[str, Any] | None = None
    graphs: dict[str, GraphEntry]
    entries: tuple[Entry, ...] = ()
    caches: tuple[CacheBuffer, ...]
    held: dict[str, Buffer] = attrs.Factory(dict)
    steps: tuple[Program, ...]
    files: dict[str, FileCheck] = attrs.Factory(dict)

    @property
    def context(self) -> int:
        """That of the steps that generate, if there are any."""
        steps = [step for step in self.steps if step.kind != "encode"] or self.steps
        return max((step.context for step in steps), default=0)

    @property
    def vocabulary(self) -> int:
        """How many tokens it knows."""
        if entry := self.entry_giving(ports.Logits):
            return self.steps_of(entry)[0].output_size
        known = (entry.port(ports.Tokens) for entry in self.entries)
        return min((port.size or _ANY_TOKEN for port in known if port), default=0)

    def entry_giving(self, kind: type[ports.Output]) -> Entry | None:
        """The first entry with such an output, which is the one that a runtime uses for it."""
        return next((entry for entry in self.entries if entry.port(kind)), None)

    def steps_of(self, entry: Entry) -> tuple[Program, ...]:
        return tuple(step for step in self.steps if step.entry == entry.name)

    def write(self, folder: Path) -> None:
        """Write it beside the bundle's other files, with a size and a checksum for each."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {p.relative_to(folder).as_posix(): FileCheck.of(p) for p in paths}
        files.pop(MANIFEST, None)
        document = _converter.unstructure(attrs.evolve(self, files=files))
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
        (folder / MANIFEST).write_bytes(sealed("{\n " + ",\n ".join(lines) + "\n}"))


def sealed(text: str) -> bytes:
    """A JSON object, with the checksum of its text as one more member."""
    opening = f'{text.removesuffix("}").rstrip()},\n "{_CHECKSUM}": '.encode()
    return opening + f"{_checksum_of(opening)}\n}}\n".encode()


def _checksum_of(text: bytes) -> int:
    """Of the visible ASCII before the checksum's key, so that spacing may change."""
    visible = text.translate(None, _NOT_SUMMED)
    return zlib.crc32(visible.rpartition(f'"{_CHECKSUM}"'.encode())[0])


def is_bundle(path: Path) -> bool:
    """Whether it is a folder that a compile wrote, whole or not."""
    has_code = (path / GRAPHS).is_dir() or (path / "cpu").is_dir()
    return has_manifest(path) or (has_code and (path / IR_FILE).is_file())


def bundles_within(path: Path) -> dict[str, Path]:
    """What a compile for several SoCs left in this folder, by SoC. The CPU's comes last."""
    names = (*(soc.name for soc in SOCS), CPU_ONLY)
    return {name: path / name for name in names if has_manifest(path / name)}


def has_manifest(path: Path) -> bool:
    try:
        with (path / MANIFEST).open("rb") as file:
            return b'"format_version"' in (head := file.read(4096)) and b'"npuc_version"' in head
    except OSError:
        return False


@attrs.frozen
class Bundle:
    """A compiled model's folder."""

    path: Path
    manifest: Manifest = attrs.field(repr=False)

    @staticmethod
    def open(path: Path | str) -> Bundle:
        """Read the manifest. Use `check` on the files that you go on to read."""
        path = Path(path)
        if not (path / MANIFEST).is_file():
            if bundles := bundles_within(path):
                message = f"{path} holds a bundle for each of {', '.join(bundles)}"
                raise InputError(message, help=f"name one, such as {min(bundles.values())}")
            cause = f"it has no {MANIFEST}" if path.exists() else "there is no such folder"
            raise InputError(f"{path} is not a bundle: {cause}", help="`npuc compile` makes one")
        if (path / MANIFEST).stat().st_size > _LARGEST_MANIFEST:
            raise damaged(path, f"{MANIFEST} is larger than {_LARGEST_MANIFEST >> 20} MB")
        try:
            document = json.loads(text := (path / MANIFEST).read_bytes())
            _check_version(path, document["format_version"])
            is_sealed = _CHECKSUM in document
            manifest = (_converter if is_sealed else _strict_converter).structure(
                document, Manifest
            )
            manifest = _upgraded(manifest)
            _check_references(manifest)
            if not is_sealed:
                _check_first_keys(manifest)
            elif document[_CHECKSUM] != _checksum_of(text):
                raise damaged(path, f"{MANIFEST} does not match its checksum")
        except cattrs.BaseValidationError as error:
            raise damaged(path, f"{MANIFEST} has {cattrs.transform_error(error)[0]}") from None
        except KeyError as error:
            raise damaged(path, f"{MANIFEST} lacks {error}") from None
        except (ValueError, TypeError, IndexError, RecursionError) as error:
            raise damaged(path, f"{MANIFEST} is malformed: {error}") from None
        return Bundle(path, manifest)

    def check(self, names: Iterable[str], contents: bool = True) -> None:
        """Refuse the bundle unless these files are as they were written."""
        for name in names:
            path, expected = self.path / name, self.manifest.files.get(name)
            if expected is None or not path.is_file():
                raise damaged(self.path, f"{name} is missing")
            if (size := path.stat().st_size) != expected.size:
                raise damaged(self.path, f"{name} has {size:,} bytes, not {expected.size:,}")
            if contents and FileCheck.of(path) != expected:
                raise damaged(self.path, f"{name} does not match its checksum")

    @property
    def draft(self) -> Bundle | None:
        if (name := f"{DRAFT}/{MANIFEST}") not in self.manifest.files:
            return None
        self.check([name])
        return Bundle.open(self.path / DRAFT)

    @property
    def binaries(self) -> list[str]:
        """All that the NPU has to hold: its own, and its draft model's."""
        drafting = draft.manifest.binaries if (draft := self.draft) else ()
        return [*self.manifest.binaries, *(f"{DRAFT}/{name}" for name in drafting)]

    def files_under(self, *folders: str) -> list[str]:
        return [name for name in self.manifest.files if name.partition("/")[0] in folders]


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"the bundle {path} is damaged: {cause}", help="copy or compile it again")


def _check_version(path: Path, version: object) -> None:
    if version not in VERSIONS:
        raise InputError(
            f"the bundle {path} has format version {version}, "
            f"and this npuc reads up to {max(VERSIONS)}",
            help="upgrade npuc, or compile the model again with this one",
        )


def _upgraded(manifest: Manifest) -> Manifest:
    """Formats 1 and 2 name no entries. All their steps belong to `generate`."""
    if manifest.format_version < 3 and manifest.steps:
        return attrs.evolve(manifest, entries=(GENERATE,))
    return manifest


def _check_references(manifest: Manifest) -> None:
    """Raise ValueError or KeyError unless every name and number in it leads somewhere."""
    named = [*manifest.binaries, *(g.file for g in manifest.graphs.values() if g.file)]
    for name in (*manifest.files, *named):
        if PurePosixPath(name).is_absolute() or ".." in name or "\\" in name or ":" in name:
            raise ValueError(f"the file '{name}' lies outside the bundle")
    caches = {cache.name: cache for cache in manifest.caches}
    for cache in manifest.caches:
        _check_buffer(cache.type)
        if len(cache.type.shape) != 3 or cache.token_axis not in (0, 1, 2):
            raise ValueError(f"the cache {cache.name} has no layout")
    entries = {entry.name: entry for entry in manifest.entries}
    if idle := entries.keys() - {step.entry for step in manifest.steps}:
        raise ValueError(f"the entry {min(idle)} has no steps")
    for step in manifest.steps:
        for port in entries[step.entry].outputs:
            if [(last.op, len(last.inputs)) for last in step.instructions[-1:]] != [(port.kind, 1)]:
                raise ValueError(f"the step {step.name} does not end with its {port.kind}")
        for buffer in step.buffers:
            _check_buffer(buffer)
        for instruction in step.instructions:
            if not all(
                0 <= i < len(step.buffers) for i in instruction.inputs + instruction.outputs
            ):
                raise ValueError(f"the step {step.name} uses a buffer that it does not have")
            if instruction.op == "call":
                _check_call(step, instruction, manifest.graphs[instruction.options["graph"]])
            elif instruction.op == "held":
                name = instruction.options["tensor"]
                if [step.buffers[slot] for slot in instruction.outputs] != [manifest.held[name]]:
                    raise ValueError(f"the step {step.name} gives {name} another type")
            elif instruction.op.startswith("cache_"):
                cache = caches[instruction.options["cache"]]
                if cache.lifetime == "sequence" and cache.capacity < step.context:
                    raise ValueError(f"the cache {cache.name} is shorter than the context")


def _check_first_keys(manifest: Manifest) -> None:
    """Raise ValueError or KeyError unless its free-form parts have the first release's keys."""
    for instruction in (each for step in manifest.steps for each in step.instructions):
        if set(instruction.options) not in _FIRST_OPTIONS.get(instruction.op, (set(),)):
            raise ValueError(f"{instruction.op} has the options {sorted(instruction.options)}")
    for function in manifest.cpu["functions"] if manifest.cpu else ():
        manifest.graphs[function["name"]]
        for port in (*function["inputs"], *function["outputs"]):
            _check_buffer(Buffer(port["dtype"], tuple(port["shape"])))
            port["name"]


def _check_buffer(buffer: Buffer) -> None:
    size = np.dtype(buffer.dtype).itemsize * abs(math.prod(buffer.shape))
    if not 0 < size <= _LARGEST_BUFFER or min(buffer.shape[1:], default=1) < 1:
        raise ValueError(f"a buffer cannot have shape {list(buffer.shape)}")


def _check_call(step: Program, call: Instruction, graph: GraphEntry) -> None:
    batch = call.options.get("batch", 1)
    shapes = (step.buffers[slot].shape for slot in call.inputs)
    sizes = [math.prod(batch if size < 0 else size for size in shape) for shape in shapes]
    if sizes != [*map(math.prod, graph.input_shapes)] or len(call.outputs) != len(graph.outputs):
        raise ValueError(f"the buffers of {step.name} do not fit {call.options['graph']}")
