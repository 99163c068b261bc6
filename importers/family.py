"""Families: what a `model_type` stands for. Each of npuc's own is a file under families/."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import attrs

from npuc.importers.config import ModelConfig
from npuc.importers.gguf.config import MODULES, Contents
from npuc.importers.settings import Settings
from npuc.importers.towers import Tower
from npuc.ir import registry
from npuc.ir.weights import Weight


@attrs.frozen
class InGguf:
    """How llama.cpp stores a family, whose `general.architecture` is `architecture`."""

    architecture: str
    read: Callable[[Contents], ModelConfig]
    modules: Mapping[str, str] = MODULES
    """GGUF's name for each module. Those of a layer are given without the layer's own path.
    A layer's tensor that belongs to no module is given whole."""
    restore: Callable[[Any, str, Weight], Weight] = lambda config, name, weight: weight
    """Undoes what the converter did to a tensor. It may be rows of blocks, and not of numbers."""


@attrs.frozen
class Family:
    """The checkpoints whose `model_type` is `name`, and whose class is `architecture`."""

    plugin_kind: ClassVar[str] = "family"

    name: str
    architecture: str
    read: Callable[[Settings], ModelConfig]
    """From `config.json`. It refuses the settings that it does not implement."""
    defaults: Mapping[str, Any] = attrs.Factory(dict)
    """What transformers assumes for the keys that are left out."""
    tensor_name: Callable[[str], str | None] = lambda name: name
    """The name that the model knows a stored tensor by, or None if it is not a weight."""
    gguf: InGguf | None = None

    @property
    def built_in_names(self) -> list[str]:
        return [*_built_in()]


@attrs.frozen
class Multimodal:
    """The checkpoints whose `model_type` is `name`. Their `text_config` is a family's."""

    plugin_kind: ClassVar[str] = "multimodal"

    name: str
    architecture: str
    text_family: str
    """The family, if `text_config` names none."""
    tied: bool = True
    """What transformers assumes for the outer `tie_word_embeddings`."""
    tower: Callable[[Settings, Settings], Tower] | None = None
    """From `config.json` and the text model's settings. With none, only text is taken."""


def multimodal_families() -> dict[str, Multimodal]:
    return {each.name: each for each in registry.built_in("npuc.importers.families", Multimodal)}


def families() -> dict[str, Family]:
    return _built_in() | registry.current().plugins(Family.plugin_kind)


def _built_in() -> dict[str, Family]:
    return {each.name: each for each in registry.built_in("npuc.importers.families", Family)}
