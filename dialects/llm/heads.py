"""Tensors that are held a head at a time, as `split-heads` leaves them."""

from __future__ import annotations

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Operation, ParametrizedAttribute, SSAValue
from xdsl.irdl import irdl_attr_definition, irdl_op_definition, operand_def

from npuc.dialects.llm.primitives import ReshapeOp, TransposeOp
from npuc.ir.arrays import Array
from npuc.ir.ops import TensorOp, require
from npuc.ir.rewriting import retype
from npuc.ir.tensors import Shape, element_of, shape_of

PAIR = "heads.pair"
"""On the projections of queries and keys that can be made together: a number that they share."""


@irdl_attr_definition
class ByHeadAttr(ParametrizedAttribute):
    """In a tensor's type: each head is a tensor of its own on the device. Values are unchanged.

    ```mlir
    tensor<8x2x4xf32, #llm.by_head>
    ```
    """

    name = "llm.by_head"


def is_by_head(value: SSAValue) -> bool:
    return isinstance(getattr(value.type, "encoding", None), ByHeadAttr)


def hold_by_head(value: SSAValue) -> SSAValue:
    return retype(value, TensorType(element_of(value), shape_of(value), ByHeadAttr()))


def token_axis_after(op: Operation) -> int | None:
    """If the op moves `[rows, heads, size]` into a cache's layout, the axis that counts tokens."""
    if isinstance(op, TransposeOp):
        return {(1, 0, 2): 1, (1, 2, 0): 2}.get(tuple(op.option("order")))
    if isinstance(op, ReshapeOp) and len(shape := shape_of(op.input)) == 3 and shape[0] == 1:
        return {(*shape[1:], 1): 2, (shape[1], 1, shape[2]): 1}.get(shape_of(op.result))
    return None


class _Regrouping(TensorOp):
    input = operand_def()

    def result_shape(self) -> Shape:
        require(len(shape_of(self.input)) == 3, "a tensor of heads has three axes")
        return shape_of(self.input)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0]


@irdl_op_definition
class SplitHeadsOp(_Regrouping):
    """Slices `[rows, heads, size]` into its heads.

    ```mlir
    %heads = llm.split_heads %x : tensor<8x2x4xf32, #llm.by_head>
    ```
    """

    name = "llm.split_heads"


@irdl_op_definition
class JoinHeadsOp(_Regrouping):
    """Puts a tensor's heads together, for an op that reads them all at once.

    ```mlir
    %x = llm.join_heads %heads : tensor<8x2x4xf32>
    ```
    """

    name = "llm.join_heads"
