"""Opening a model, whatever it is stored as. The result is plain data, checked and lazy."""

from pathlib import Path

from npuc.importers import hf_folder, hub
from npuc.importers.config import DecoderConfig
from npuc.importers.contents import Checkpoint

__all__ = ["Checkpoint", "DecoderConfig", "open_checkpoint", "read_config"]


def open_checkpoint(model: str | Path) -> Checkpoint:
    """Open a folder or a hub name. Only headers are read, and a cached name needs no network."""
    path = hub.locate(model, hf_folder.ALL_FILES, hf_folder.has_weights)
    return hf_folder.open_folder(hf_folder.folder_of(path))


def read_config(model: str | Path) -> DecoderConfig:
    """The model's configuration. Its weights are neither needed nor downloaded."""
    path = hub.locate(model, [hf_folder.CONFIG], hf_folder.has_config)
    return hf_folder.read_config(hf_folder.folder_of(path))
