"""The options that leave room for adapters, which are then switched at run time."""

from pathlib import Path

import attrs
from xdsl.dialects.func import FuncOp

from npuc.dialects.interfaces.quantization import Projection
from npuc.dialects.llm.low_rank import MOST_RANK
from npuc.ir.diagnostics import InputError
from npuc.ir.locations import module_path
from npuc.ir.options import option
from npuc.ir.pipeline import pass_text
from npuc.ir.tensors import shape_of
from npuc.passes.quant.recipes import matches


@attrs.frozen
class AdapterOptions:
    adapter_rank: int | None = option(
        None,
        "leave room for any LoRA adapter up to this rank, to be switched at run time",
        metavar="N",
        least=1,
        most=MOST_RANK,
    )
    adapter_module: tuple[str, ...] = option(
        (),
        "leave that room only in these projections, such as q_proj (default: all but the LM head)",
        metavar="PATTERN",
    )
    adapter_sample: tuple[Path, ...] = option(
        (), "calibrate under this PEFT adapter too, so that it is sure to fit", metavar="DIR"
    )

    def __attrs_post_init__(self) -> None:
        if self.adapter_rank is None and (self.adapter_module or self.adapter_sample):
            name = "--adapter-module" if self.adapter_module else "--adapter-sample"
            raise InputError(f"{name} needs --adapter-rank", help="add, say, --adapter-rank 16")

    def room(self, target: str) -> list[str]:
        """The passes that leave it in that target's functions."""
        if self.adapter_rank is None:
            return []
        modules = self._patterns or None
        return [pass_text("leave-room", rank=self.adapter_rank, modules=modules, target=target)]

    def numbers_held(self, function: FuncOp) -> int:
        """About how many the factors of one target have."""
        projections = [op for op in function.body.ops if isinstance(op, Projection)][:-1]
        return (self.adapter_rank or 0) * sum(
            sum(shape_of(op.weight))
            for op in projections
            if any(matches(module_path(op) or "", each) for each in self._patterns or ("*",))
        )

    @property
    def _patterns(self) -> tuple[str, ...]:
        return tuple(x.strip() for each in self.adapter_module for x in each.split(","))
