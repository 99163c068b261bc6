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
from npuc.importers.traced import extra, trust
from npuc.ir.diagnostics import InputError

__all__ = [
    "Checkpoint",
    "ModelConfig",
    "adapter_folder",
    "open_checkpoint",
    "read_config",
    "with_adapters",
]

_T = TypeVar("_T")
_WHOLE = hf_folder.ALL_FILES, hf_folder.has_weights
_CONFIG_ALONE = hf_folder.CONFIG_FILES, hf_folder.has_config


def open_checkpoint(model: str | Path) -> Checkpoint:
    """Open a folder, a GGUF file or a hub name. Only headers are read.

    A name that is already in the Hugging Face cache needs no network.
    """
    path = _locate(model, (*hf_folder.ALL_FILES, *adapter.FILES), hf_folder.has_weights)
    if not (folder := _as_adapter(path)):
        return _open(path)
    base = _from_base(folder, lambda name: _open(_base(name, *_WHOLE)))
    return attrs.evolve(adapter.merged(base, folder, _name(model, folder)), path=path)


def adapter_folder(name: str | Path) -> Path:
    return hf_folder.folder_of(_locate(name, adapter.FILES, lambda _: False))


def with_adapters(checkpoint: Checkpoint, lora: Sequence[str | Path]) -> Checkpoint:
    for each in lora:
        folder = adapter_folder(each)
        checkpoint = attrs.evolve(
            adapter.merged(checkpoint, folder, _name(each, folder)),
            adapters=(*checkpoint.adapters, folder),
        )
    return checkpoint


def read_config(model: str | Path) -> ModelConfig:
    """The model's configuration. Its weights are neither needed nor downloaded."""
    path = _locate(
        model, (*hf_folder.CONFIG_FILES, adapter.CONFIG, adapter.TENSORS), hf_folder.has_config
    )
    if not (folder := _as_adapter(path)):
        return _config(path)
    return _from_base(folder, lambda name: _config(_base(name, *_CONFIG_ALONE)))


def _is_gguf(path: Path) -> bool:
    return path.is_file() and (path.suffix == ".gguf" or is_gguf(path))


def _open(path: Path) -> Checkpoint:
    if _is_gguf(path):
        return gguf_model.open_file(path)
    opened = hf_folder.open_folder(folder := hf_folder.folder_of(path))
    # Where an adapter lies beside the weights, only their own file names them again.
    return attrs.evolve(opened, path=path) if adapter.is_adapter(folder) else opened


def _config(path: Path) -> ModelConfig:
    if _is_gguf(path):
        return gguf_model.read_config(path)
    return hf_folder.read_config(hf_folder.folder_of(path))


def _locate(model: str | Path, files: Sequence[str], is_whole: Callable[[Path], bool]) -> Path:
    def is_there(folder: Path) -> bool:
        return (is_whole(folder) and not extra.lacks_code(folder)) or adapter.is_adapter(folder)

    return hub.locate(model, [*files, *[extra.CODE_FILES] * trust.is_trusted()], is_there)


def _name(model: str | Path, folder: Path) -> str:
    """An adapter's name, without the path to it."""
    found = hub.hub_name(model)
    return found.repository if found else folder.resolve().name


def _as_adapter(path: Path) -> Path | None:
    """The adapter's folder, if the path stands for an adapter and not for whole weights."""
    if _is_gguf(path) or not adapter.is_adapter(folder := hf_folder.folder_of(path)):
        return None
    if path.name in (adapter.CONFIG, adapter.TENSORS) or not (
        whole := hf_folder.weights_in(folder)
    ):
        return folder
    if path.is_file() and path.name != hf_folder.CONFIG:
        return None
    raise InputError(
        f"{folder} holds both whole weights and a LoRA adapter, which they may already include",
        help=f"name {whole} for the weights alone, and add --lora {folder} to merge the adapter",
    )


def _base(name: str | Path, files: Sequence[str], is_whole: Callable[[Path], bool]) -> Path:
    if _as_adapter(path := _locate(name, files, is_whole)):
        raise InputError(f"{path} is an adapter too")
    return path


def _from_base(folder: Path, read: Callable[[str | Path], _T]) -> _T:
    """Read the model that an adapter was trained on."""
    base = adapter.base_of(folder)
    try:
        return read(base)
    except InputError as error:
        first, *others = error.diagnostics
        note = f"{folder} is a LoRA adapter, and names {base} as its base"
        remedy = f"to use another base, give both: BASE --lora {folder}"
        first = attrs.evolve(first, notes=(*first.notes, note), help=(*first.help, remedy))
        raise InputError(first, *others) from None
