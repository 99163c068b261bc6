"""The weights that a step holds and does not read: those of the experts that no row chose."""

from collections import Counter

from xdsl.ir import Operation

from npuc.dialects import cpu
from npuc.dialects.qnn.slots import MUX
from npuc.ir.tensors import shape_of, size_in_bytes


def unread_bytes(ops: list[Operation], rows: int) -> list[float]:
    """With 1, 2, ... rows in use. Rows are taken to choose at random."""
    muxes = (op for op in ops if op.name == f"qnn.{MUX}")
    fixed = sum(
        size_in_bytes(choices[0]) * max(0, len(choices) - slots)
        for choices, slots in Counter(tuple(op.operands[1:]) for op in muxes).items()
    )
    by_chance = Counter[float]()
    for op in ops:
        if isinstance(op, cpu.IndexedMatMulOp):
            passed_over = 1 - shape_of(op.indices)[1] / op.option("experts")
            by_chance[passed_over] += sum(map(size_in_bytes, op.matrices))
    return [
        fixed + sum(size * chance**count for chance, size in by_chance.items())
        for count in range(1, rows + 1)
    ]
