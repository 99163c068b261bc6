"""Opening a model, whatever it is stored as. The result is plain data, checked and lazy."""

from pathlib import Path

from npuc.importers.config import ModelConfig
from npuc.importers.contents import Checkpoint
from npuc.importers.gguf import model as gguf_model
from npuc.importers.hf import folder as hf_folder
from npuc.importers.hf import hub
from npuc.importers.stored import is_gguf

__all__ = ["Checkpoint", "ModelConfig", "open_checkpoint", "read_config"]


def open_checkpoint(model: str | Path) -> Checkpoint:
    """Open a folder, a GGUF file or a hub name. Only headers are read.

    A name that is already in the Hugging Face cache needs no network.
    """
    path = hub.locate(model, hf_folder.ALL_FILES, hf_folder.has_weights)
    if _is_gguf(path):
        return gguf_model.open_file(path)
    return hf_folder.open_folder(hf_folder.folder_of(path))


def read_config(model: str | Path) -> ModelConfig:
    """The model's configuration. Its weights are neither needed nor downloaded."""
    path = hub.locate(model, [hf_folder.CONFIG], hf_folder.has_config)
    if _is_gguf(path):
        return gguf_model.read_config(path)
    return hf_folder.read_config(hf_folder.folder_of(path))


def _is_gguf(path: Path) -> bool:
    return path.is_file() and (path.suffix == ".gguf" or is_gguf(path))
