"""A LoRA adapter that is to stay apart from its model, as what it does to the model's constants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from npuc.dialects import llm
from npuc.importers.checkpoint import Checkpoint, adapter_folder, with_adapters
from npuc.importers.hf import adapter
from npuc.importers.hf.multimodal import ImageOptions
from npuc.importers.model import open_model
from npuc.ir import remarks
from npuc.ir.diagnostics import InputError
from npuc.ir.locations import module_path
from npuc.ir.weights import Weight


@attrs.frozen
class Adapter:
    """Passes wrap a constant's expression, and never open it. So whatever they made of the base's
    constants, the same expression over the merged ones gives what they would have made of those."""

    folder: Path
    rank: int
    merged: Checkpoint
    changes: Mapping[Weight, Weight]
    """For each imported constant that it changes, the same with the adapter merged in."""
    modules: Mapping[Weight, str]
    """Where each of those is."""
    files: Mapping[str, Path]
    """The base's files by name, since they may have moved after a compile."""

    @staticmethod
    def open(name: str | Path, model: str | None, lora: Sequence[str] = ()) -> Adapter:
        """`lora` are the adapters that were merged into the model."""
        # What there was to say of the model, the compile has said.
        with ImageOptions(text_only=True).applied(), remarks.receiving(lambda _: None):
            base = open_model(model, lora) if model else None
        if not isinstance(base, Checkpoint):
            cause = f"{model} is IR" if model else "this model was not read from one"
            raise InputError(f"an adapter needs the model's checkpoint, and {cause}")
        rank = adapter.switchable_rank(base, folder := adapter_folder(name))
        merged = with_adapters(base, [folder])
        _check_tokenizer(base, merged, folder)
        changed = [
            (before, after.weight)
            for before, after in zip(_constants(base), _constants(merged), strict=True)
            if before.weight != after.weight
        ]
        changes = {op.weight: weight for op, weight in changed}
        modules = {op.weight: module_path(op) or "a constant" for op, _ in changed}
        return Adapter(folder, rank, merged, changes, modules, {p.name: p for p in base.files})

    def here(self, weight: Weight) -> Weight:
        """The expression over the base's files, wherever they now are."""
        if weight.function != "stored":
            return weight.with_parts(self.here)
        path, *others = weight.arguments
        return Weight("stored", (self.files.get(Path(str(path)).name, path), *others))

    def within(self, weight: Weight) -> Weight:
        """The expression with the adapter merged in."""
        return self.changes.get(weight) or weight.with_parts(self.within)


def _constants(checkpoint: Checkpoint) -> list[llm.WeightOp]:
    function = checkpoint.config.function(checkpoint.weights)
    return [op for op in function.body.ops if isinstance(op, llm.WeightOp)]


def _check_tokenizer(base: Checkpoint, merged: Checkpoint, folder: Path) -> None:
    if (ours := base.tokenizer) is None or (theirs := merged.tokenizer) is None or ours is theirs:
        return
    if ours.size != theirs.size:
        raise adapter.cannot_switch(folder, f"it has {theirs.size} tokens, not {ours.size}")
    if ours.chat_template != theirs.chat_template:
        remarks.warn(
            f"{folder} has a chat template of its own, but the bundle's will be used",
            help=f"if it was trained with its own, merge it: compile with --lora {folder}",
        )
