"""`merge-lora`: adds a PEFT LoRA adapter to a model's weights."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npuc.plugin import (
    Build,
    Context,
    InputError,
    ModuleOp,
    ModulePass,
    Weight,
    at_op,
    erase_unused,
    functions,
    llm,
    module_path,
    shape_of,
    stored,
    stored_shapes,
)

_FACTOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_[AB]\.weight")
_UNSUPPORTED = ("use_dora", "fan_in_fan_out", "layer_replication", "alora_invocation_tokens")


@dataclass(frozen=True)
class MergeLora(ModulePass):
    """Adds a LoRA adapter to the linear layers that it was trained for: W + strength × scale × B·A.

    `adapter` is the folder that PEFT saved. No weight is read: the sums are written as expressions,
    and computed one at a time when they are needed.
    """

    name = "merge-lora"
    run_after = "expand-ops"  # while the weights are still the checkpoint's own
    changes_model = True  # so the gate scores the bundle against the merged model

    adapter: Path
    strength: float = 1.0

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        adapter = Adapter(self.adapter.absolute())
        unmerged = set(adapter.modules)
        for function in functions(op):
            for linear in function.body.ops:
                if isinstance(linear, llm.LinearOp) and module_path(linear) in adapter.modules:
                    self._merge(linear, adapter)
                    unmerged.discard(str(module_path(linear)))
            erase_unused(function)
        if unmerged:
            raise InputError(
                f"the adapter changes {min(unmerged)}, which is not a linear layer of this model",
                help="check that it was trained on this model",
            )

    def _merge(self, linear: llm.LinearOp, adapter: "Adapter") -> None:
        weight, shape = llm.weight_of(linear.weight), shape_of(linear.weight)
        if weight is None:
            raise InputError(at_op(linear, "cannot merge into a weight that is not a constant"))
        merged = weight + adapter.change(str(module_path(linear)), shape) * self.strength
        # A new constant, because a tied LM head shares its old one with the embedding.
        linear.operands[1] = llm.constant(Build.before(linear), merged, shape)


class Adapter:
    """The files that PEFT's `save_pretrained` writes."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / "adapter_model.safetensors"
        self.shapes = stored_shapes(self.file)
        self.settings = _read_settings(folder / "adapter_config.json")
        self.modules = set()
        for name in self.shapes:
            if not (factor := _FACTOR.fullmatch(name)):
                raise InputError(f"{self.file} holds {name}, which is not a LoRA factor")
            self.modules.add(factor["module"])

    def change(self, module: str, shape: tuple[int, ...]) -> Weight:
        """What the adapter adds to the module's weight."""
        down, up = (f"base_model.model.{module}.lora_{letter}.weight" for letter in "AB")
        found = [self.shapes.get(down, (0,)), self.shapes.get(up)]
        rank = found[0][0]
        if found != [(rank, shape[1]), (shape[0], rank)]:
            message = f"the adapter's factors for {module} don't make a {list(shape)} matrix"
            raise InputError(message, help="check that it was trained on this model")
        special = (self.settings.get("alpha_pattern") or {}).items()
        alphas = (alpha for key, alpha in special if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(alphas, self.settings.get("lora_alpha", 8))
        scale = alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)
        return (stored(self.file, up) @ stored(self.file, down)) * scale


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if settings.get("peft_type", "LORA") != "LORA":
        raise InputError(f"{path} is for {settings['peft_type']}, not LoRA")
    for key in _UNSUPPORTED:
        if settings.get(key):
            raise InputError(f"{path} sets {key}, which merge-lora does not implement")
    return settings
