"""Which of a module's functions each kind of pass may change."""

import math
from collections.abc import Iterator, Sequence

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from npuc.dialects import llm
from npuc.dialects.blocks import blocks_of
from npuc.dialects.model.entries import entry_of
from npuc.ir import progress
from npuc.ir.rewriting import functions
from npuc.ir.tensors import shape_of


def is_on_cpu(op: Operation) -> bool:
    return op.attributes.get("target") == StringAttr("cpu")


def is_tower(function: FuncOp) -> bool:
    return (entry := entry_of(function)) is not None and entry.gives_rows


def npu_functions(module: ModuleOp) -> list[FuncOp]:
    return [function for function in functions(module) if not is_on_cpu(function)]


def by_size(chosen: Sequence[FuncOp]) -> Iterator[FuncOp]:
    """Each has a share of the stage's progress, in proportion to its constants."""

    def size(function: FuncOp) -> int:
        constants = (op for op in function.walk() if isinstance(op, llm.WeightOp))
        return sum(math.prod(shape_of(op.result)) for op in constants)

    return progress.track(chosen, size)


def rewritable_functions(module: ModuleOp) -> list[FuncOp]:
    """All but the CPU's that hold a GGUF file's blocks, which a rewrite would spoil."""
    return [function for function in functions(module) if not _keeps_blocks(function)]


def cache_is_fixed(module: ModuleOp) -> bool:
    """Whether a function that is left alone will read the others' keys and values."""
    return any(map(_keeps_blocks, functions(module)))


def _keeps_blocks(function: FuncOp) -> bool:
    weights = (op.weight for op in function.body.block.ops if isinstance(op, llm.WeightOp))
    return is_on_cpu(function) and any(map(blocks_of, weights))
