"""Importing whatever a user names: a checkpoint, a GGUF file, IR, or a plugin's own format."""

from collections.abc import Sequence
from pathlib import Path

import attrs
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.llm.model import ModelInfo
from npuc.importers.checkpoint import Checkpoint, open_checkpoint, with_adapters
from npuc.importers.stored import FLOAT_TYPES, open_stored
from npuc.importers.tokenizers.hf import read_tokenizer
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import blobs, cache, registry
from npuc.ir.diagnostics import InputError
from npuc.ir.plugins import Importer, blaming
from npuc.ir.text import blob_names, load_module, weights_in
from npuc.ir.verify import verify


def open_model(model: str | Path, lora: Sequence[str | Path] = ()) -> Checkpoint | ModuleOp:
    """The model as its importer gives it, with these adapters. Plugins are asked first."""
    path = Path(model).expanduser()
    if path.exists() and (importer := registry.current().importer_for(path)):
        opened = _load_with(importer, path.absolute())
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


def import_model(model: str | Path, lora: Sequence[str | Path] = ()) -> ModuleOp:
    """The model as IR. A checkpoint's weights are read once, to refuse NaN and infinity."""
    opened = open_model(model, lora)
    if isinstance(opened, ModuleOp):
        # So that its text still means the same when it is printed and parsed again.
        beside = blobs.folder_beside(Path(model).expanduser())
        near = (name for name in blob_names(opened) if (beside / f"{name}.npy").is_file())
        blobs.export(near, cache.folder("blobs"))
        return opened
    opened.check_values()
    is_local = Path(model).expanduser().exists()
    return opened.to_module(str(opened.path if is_local else model))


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
