"""The targets, and where each keeps what it owns. General code reaches a target only through here.

A target has a folder of one name in each layer, and its parts are imported when first asked for.
"""

import importlib
from typing import Any

_FOLDERS = {"cpu": "cpu", "npu": "htp"}
NAMES = tuple(_FOLDERS)
"""What an op's `target` attribute may say. The CPU, which can take any op, comes first."""


def module_name(target: str, layer: str, name: str) -> str:
    return f"npuc.{layer}.{_FOLDERS[target]}.{name}"


def part(target: str, layer: str, name: str) -> Any:
    """The module `name` in the target's folder of a layer, such as `targets/htp/costs.py`."""
    return importlib.import_module(module_name(target, layer, name))
