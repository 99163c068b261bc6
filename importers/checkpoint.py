"""Opening a model, whatever it is stored as. The result is plain data, checked and lazy."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import attrs

from npuc.importers.config import ModelConfig
from npuc.importers.contents import Checkpoint
from npuc.importers.gguf import model as gguf_model
from npuc.importers.hf import adapter, hub
from npuc.importers.hf import folder as hf_folder
from npuc.importers.stored import is_gguf
from npuc.ir.diagnostics import InputError

__all__ = ["Checkpoint", "ModelConfig", "open_checkpoint", "read_config", "with_adapters"]

_T = TypeVar("_T")


def open_checkpoint(model: str | Path) -> Checkpoint:
    """Open a folder, a GGUF file or a hub name. Only headers are read.

    A name that is already in the Hugging Face cache needs no network.
    """
    path = _locate(model, (*hf_folder.ALL_FILES, *adapter.FILES), hf_folder.has_weights)
    if adapter.is_adapter(path):
        base = _from_base(path, lambda name: _open(_locate_whole(name)))
        return attrs.evolve(adapter.merged(base, path), path=path)
    return _open(path)


def with_adapters(checkpoint: Checkpoint, lora: Sequence[str | Path]) -> Checkpoint:
    for each in lora:
        folder = _locate(each, adapter.FILES, lambda _: False)
        checkpoint = attrs.evolve(
            adapter.merged(checkpoint, folder), adapters=(*checkpoint.adapters, folder)
        )
    return checkpoint


def read_config(model: str | Path) -> ModelConfig:
    """The model's configuration. Its weights are neither needed nor downloaded."""
    path = _locate(model, (hf_folder.CONFIG, adapter.CONFIG, adapter.TENSORS), hf_folder.has_config)
    if adapter.is_adapter(path):
        files = [hf_folder.CONFIG]
        return _from_base(path, lambda name: _config(_locate(name, files, hf_folder.has_config)))
    return _config(path)


def _open(path: Path) -> Checkpoint:
    return hf_folder.open_folder(path) if path.is_dir() else gguf_model.open_file(path)


def _config(path: Path) -> ModelConfig:
    return hf_folder.read_config(path) if path.is_dir() else gguf_model.read_config(path)


def _locate_whole(model: str | Path) -> Path:
    return _locate(model, hf_folder.ALL_FILES, hf_folder.has_weights)


def _locate(model: str | Path, files: Sequence[str], is_whole: Callable[[Path], bool]) -> Path:
    """A GGUF file, or a folder."""
    path = hub.locate(model, files, lambda folder: is_whole(folder) or adapter.is_adapter(folder))
    if path.is_file() and (path.suffix == ".gguf" or is_gguf(path)):
        return path
    return path.parent if path.name == adapter.CONFIG else hf_folder.folder_of(path)


def _from_base(folder: Path, read: Callable[[str | Path], _T]) -> _T:
    """Read the model that an adapter was trained on, which may lie in the same folder."""
    if hf_folder.has_config(folder) and any(folder.glob("model*.safetensors")):
        return read(folder)
    base = adapter.base_of(folder)
    try:
        return read(base)
    except InputError as error:
        first, *others = error.diagnostics
        note = f"{folder} is a LoRA adapter, and names {base} as its base"
        remedy = f"to use another base, give both: BASE --lora {folder}"
        first = attrs.evolve(first, notes=(*first.notes, note), help=(*first.help, remedy))
        raise InputError(first, *others) from None
