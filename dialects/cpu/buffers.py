"""Where a CPU function's tensors live: in its caller's buffers, in the weights, or in its arena."""

from __future__ import annotations

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from npuc.dialects.blocks import BLOCK
from npuc.dialects.cpu.base import KernelOp, storage_of
from npuc.dialects.cpu.products import BlocksType
from npuc.ir.rewriting import returned
from npuc.ir.tensors import element_of, shape_of, size_in_bytes

AT = "at"
"""On a kernel call: for each result, its offset in the arena, or -1 if it is an output."""
ARENA = "cpu.arena"
"""On a function: its arena's size in bytes."""
ALIGNMENT = 64
_BLOCK_PAIR_BYTES = 80  # two rows' codes, scales and sums


def bytes_of(value: SSAValue) -> int:
    if element_of(value) != BlocksType():
        return size_in_bytes(value)
    rows, width = shape_of(value)
    return -(-rows // 2) * -(-width // BLOCK) * _BLOCK_PAIR_BYTES


def lifetimes(function: FuncOp) -> dict[SSAValue, tuple[int, int]]:
    """For each tensor in the arena, the numbers of the ops that write it and that last read it."""
    outputs = {storage_of(value)[0] for value in returned(function).operands}
    found: dict[SSAValue, tuple[int, int]] = {}
    for number, op in enumerate(function.body.ops):
        if isinstance(op, KernelOp):
            for buffer, _ in map(storage_of, op.operands):
                if buffer in found:
                    found[buffer] = (found[buffer][0], number)
            found |= {result: (number, number) for result in op.results if result not in outputs}
    return found
