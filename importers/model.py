"""Importing whatever a user names: a checkpoint, a GGUF or ONNX file, IR, or a plugin's format."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.llm.model import ModelInfo
from npuc.importers.checkpoint import Checkpoint, open_checkpoint, with_adapters
from npuc.importers.hf import hub
from npuc.importers.hf.folder import CONFIG
from npuc.importers.settings import Settings
from npuc.importers.stored import FLOAT_TYPES, open_stored
from npuc.importers.tokenizers import hf as hf_tokenizer
from npuc.importers.tokenizers.hf import read_tokenizer
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.importers.traced import extra
from npuc.ir import blobs, cache, registry
from npuc.ir.diagnostics import InputError
from npuc.ir.plugins import Importer, blaming
from npuc.ir.text import blob_names, load_module, weights_in
from npuc.ir.verify import verify


class InMemory(Protocol):
    """A model of transformers, which may not be installed."""

    def named_parameters(self) -> Iterable[tuple[str, Any]]: ...


def open_model(
    model: str | Path | Checkpoint,
    lora: Sequence[str | Path] = (),
    dims: Mapping[str, int | Sequence[int]] | None = None,
) -> Checkpoint | ModuleOp:
    """The model as its importer gives it, with these adapters. Plugins are asked first.

    `dims` fixes the open sizes of an ONNX file.
    """
    if isinstance(model, Checkpoint):
        return with_adapters(model, lora)
    path = Path(model).expanduser()
    if path.exists() and (importer := registry.current().importer_for(path)):
        opened = _load_with(importer, path.absolute())
    elif path.is_file() and path.suffix.lower() == ".onnx":
        from npuc.importers.onnx.graphs import import_onnx

        opened = import_onnx(path, dims or {})
    elif dims:
        raise InputError("--dim applies only to an ONNX file")
    else:
        opened = load_module(path) if path.suffix == ".mlir" else open_checkpoint(model)
    if isinstance(opened, Checkpoint):
        return with_adapters(opened, lora)
    if lora:
        raise InputError(
            f"--lora needs a checkpoint, and {model} gives IR",
            help="give --lora to the `npuc import` that writes the IR",
        )
    return opened


def import_model(
    model: str | Path | InMemory,
    lora: Sequence[str | Path] = (),
    dims: Mapping[str, int | Sequence[int]] | None = None,
) -> ModuleOp:
    """The model as IR. A checkpoint's weights are checked, and with torch its import too."""
    given = named_or_traced(model)
    opened = open_model(given, lora, dims)
    if isinstance(opened, ModuleOp):
        # So that its text still means the same when it is printed and parsed again.
        beside = blobs.folder_beside(Path(str(given)).expanduser())
        near = (name for name in blob_names(opened) if (beside / f"{name}.npy").is_file())
        blobs.export(near, cache.folder("blobs"))
        return opened
    opened.check_values()
    extra.compare_with_torch(opened)
    return opened.to_module(source_name(given, opened))


def named_or_traced(
    model: str | Path | InMemory, tokenizer: str | Path | None = None
) -> str | Path | Checkpoint:
    if not isinstance(model, str | os.PathLike):
        return in_memory(model, tokenizer)
    if tokenizer is not None:
        raise InputError(f"tokenizer= is for a model in memory, and {model} brings its own")
    return model if isinstance(model, str) else Path(model)


def in_memory(model: object, tokenizer: str | Path | None) -> Checkpoint:
    """A model of transformers, with the tokenizer in that folder or of that name on the hub."""
    extra.require_torch("a model that is not a name or a path")
    from npuc.importers.traced.checkpoints import from_memory

    found = None
    if tokenizer is not None:
        folder = hub.locate(tokenizer, [CONFIG, *hf_tokenizer.FILES], _has_tokenizer)
        if (found := read_tokenizer(folder, Settings.read_if_present(folder / CONFIG))) is None:
            raise InputError(
                f"{tokenizer} has no tokenizer", help="name a folder with tokenizer.json"
            )
    return from_memory(model, found)


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in hf_tokenizer.VOCABULARY_FILES)


def source_name(model: str | Path | Checkpoint, opened: Checkpoint) -> str | None:
    """What opens the model again. One that was in memory has no such name."""
    if isinstance(model, Checkpoint):
        return None
    return str(opened.path if Path(model).expanduser().exists() else model)


def block_types(module: ModuleOp) -> list[str]:
    """The quantized types, such as Q4_K or 4-bit AWQ, that the module's weights are read from."""
    parts = [part for weight in weights_in(module) for part in weight.walk()]
    decoded = (part for part in parts if part.function in ("from_codes", "from_table"))
    if named := {str(part.arguments[0]) for part in decoded}:
        return sorted(named)
    places = {part.arguments[:2] for part in parts if part.function == "stored"}
    tensors = (open_stored(Path(str(file))).tensors.get(str(name)) for file, name in places)
    return sorted({tensor.type for tensor in tensors if tensor} - FLOAT_TYPES.keys())


def _load_with(importer: Importer, path: Path) -> Checkpoint | ModuleOp:
    with blaming(f"the importer '{importer.name}' failed on {path}"):
        loaded: object = importer.load(path)
    match loaded:
        case Checkpoint():
            return loaded
        case ModuleOp() if ModelInfo.of(loaded).tokenizer:
            return _with_tokenizer(loaded, None)
        case ModuleOp():
            return _with_tokenizer(loaded, read_tokenizer(path if path.is_dir() else path.parent))
        case (ModuleOp() as module, Tokenizer() | None as tokenizer):
            return _with_tokenizer(module, tokenizer)
    kind = type(loaded).__name__
    raise InputError(f"the importer '{importer.name}' gave a {kind}, not a Checkpoint or IR")


def _with_tokenizer(module: ModuleOp, tokenizer: Tokenizer | None) -> ModuleOp:
    verify(module, is_input=True)
    if tokenizer:
        attrs.evolve(ModelInfo.of(module), tokenizer=tokenizer.to_blob()).attach(module)
    return module
