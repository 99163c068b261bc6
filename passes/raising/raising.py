"""What the raising passes share."""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import f32
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.ir.ops import PlainOp
from npuc.ir.rewriting import Build
from npuc.ir.tensors import OPEN, Shape, element_of, shape_of
from npuc.passes.patterns.rewrite import Rewrite


class Raising(Rewrite):
    """A rewrite of float ops with open rows, tried only on ops of the kinds in `roots`."""

    verb = "raised"
    roots: ClassVar[tuple[type[Operation], ...]]

    def considers(self, root: Operation) -> bool:
        # An op that has been given a place or a precision of its own stays an op of its own.
        if not isinstance(root, self.roots) or root.attributes.keys() & PlainOp.MARKS:
            return False
        rows, *channels = shape_of(root.results[0]) or (1,)
        is_float = all(element_of(value) == f32 for value in (*root.operands, *root.results))
        return is_float and rows == OPEN and OPEN not in channels


def unreshaped(value: SSAValue) -> SSAValue:
    while isinstance(op := value.owner, llm.ReshapeOp):
        value = op.input
    return value


def reshaped(build: Build, value: SSAValue, shape: Shape) -> SSAValue:
    if shape_of(value) == shape:
        return value
    source = unreshaped(value)
    return source if shape_of(source) == shape else build(llm.ReshapeOp, source, shape=shape)
