"""`split-heads`: the ops between a projection and its attention work on each head apart."""

from dataclasses import dataclass
from typing import TypeGuard

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from npuc.dialects import llm, qdq
from npuc.dialects.interfaces.structure import HeadWise
from npuc.dialects.llm.heads import PAIR, ByHeadAttr, hold_by_head, token_axis_after
from npuc.dialects.qnn.graph import DataType
from npuc.dialects.step.variants import graphs
from npuc.ir.ops import TensorOp
from npuc.ir.rewriting import Build, retype
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import element_of, is_static, shape_of
from npuc.passes.htp.lowering.projections import is_private_projection
from npuc.passes.htp.lowering.rewriter import element, name_of


@dataclass(frozen=True)
class SplitHeadsPass(ModulePass):
    """In NPU graphs, holds attention's queries, keys and values a head at a time.

    Moving heads between axes is slow on the NPU. So from each attention, the pass walks back
    through the ops that work head by head, and gives their results `#llm.by_head` types. The walk
    ends at a projection, which then makes the heads apart, or else at an `llm.split_heads`. Any
    other reader gets an `llm.join_heads`.

    Queries and keys that one convolution could make together get the same `heads.pair`, and one
    encoding that covers both. Nothing else changes a result. `lower-to-qnn` does all this itself
    to a graph that has not been through the pass.

    ```mlir
    %q = llm.linear %x, %w : tensor<4x8xf32, #llm.by_head>
    %heads = llm.reshape %q : tensor<4x2x4xf32, #llm.by_head>
    %turned = llm.rope %heads, %cos, %sin : tensor<4x2x4xf32, #llm.by_head>
    %y = llm.attention %turned, %k, %v : tensor<4x2x4xf32>
    ```
    """

    name = "split-heads"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in graphs(op, "npu"):
            split_heads(function)


def split_heads(function: FuncOp) -> None:
    attentions = [op for op in function.body.ops if isinstance(op, llm.AttendingOp)]
    for number, op in enumerate(attentions):
        if is_static(op.result) and not llm.is_by_head(op.query):
            axes = op.token_axes if isinstance(op, llm.CachedAttentionOp) else (None, None)
            queries, keys, _ = (_split(op, *each) for each in enumerate((None, *axes)))
            _pair(queries, keys, number)


def _split(attention: Operation, index: int, token_axis: int | None) -> list[TensorOp]:
    """Hold one operand by head, and return the ops that now make it so, in order.

    `token_axis` is the operand's in a cache's layout. With none, it is `[rows, heads, size]`.
    """
    value, chain = attention.operands[index], list[TensorOp]()
    if llm.is_by_head(value):
        return []
    if token_axis is not None:
        move = value.owner
        if not (_only_moves(move) and token_axis_after(move) == token_axis):
            return []  # its heads are a batch already, as the cache's are
        chain, value = [move], move.operands[0]
    while (not chain or value.has_one_use()) and _keeps_heads_apart(op := value.owner):
        chain, value = [op, *chain], op.operands[0]
    if (not chain or value.has_one_use()) and (projection := _projection_of(value)):
        chain = [*projection, *chain]
    else:
        reader, place = (chain[0], 0) if chain else (attention, index)
        split = Build.before(reader).insert(llm.SplitHeadsOp.make(value))
        split.result.name_hint, reader.operands[place] = name_of(value), split.result
        chain = [split, *chain]
    _join_for_others(chain[-1], attention, index)
    for each in chain:
        hold_by_head(each.result)
    return chain


def _keeps_heads_apart(op: object) -> TypeGuard[HeadWise]:
    return (
        isinstance(op, HeadWise)
        and op.works_by_head()
        and shape_of(op.operands[0]) == shape_of(op.result)
    )


def _only_moves(op: object) -> TypeGuard[TensorOp]:
    if not isinstance(op, llm.ReshapeOp | llm.TransposeOp):
        return False
    return element_of(op.input) == element_of(op.result)


def _projection_of(heads: SSAValue) -> list[TensorOp]:
    """The linear layer and the reshape that give these heads, if nothing else needs that layer."""
    reshape, (_, count, size) = heads.owner, shape_of(heads)
    if isinstance(reshape, llm.ReshapeOp) and _only_moves(reshape):
        linear = reshape.operands[0].owner
        if is_private_projection(linear) and shape_of(linear.weight)[0] == count * size:
            return [linear, reshape]
    return []


def _join_for_others(last: TensorOp, attention: Operation, index: int) -> None:
    value = last.result
    others = {use for use in value.uses if (use.operation, use.index) != (attention, index)}
    if others and (block := attention.parent):
        readers = {use.operation for use in others}
        point = InsertPoint.before(next(op for op in block.ops if op in readers))
        joined = Build(point, last.location)(llm.JoinHeadsOp, value, name=name_of(value))
        value.replace_uses_with_if(joined, others.__contains__)


def _pair(queries: list[TensorOp], keys: list[TensorOp], number: int) -> None:
    """They share encodings whether or not they are then joined, so that choice changes no code.

    At 16 bits, a range wide enough for both costs nothing that the cache's 8 bits would keep.
    """
    starts = queries[:3], keys[:3]
    if any(list(map(type, ops)) != [llm.LinearOp, llm.ReshapeOp, llm.RopeOp] for ops in starts):
        return
    inputs = {(linear.operands[0], *rope.operands[1:]) for linear, _, rope in starts}
    dtypes = {element(op.result).dtype for ops in starts for op in ops}
    if len(inputs) > 1 or dtypes != {DataType.QU16}:
        return
    for ops in zip(*starts, strict=True):
        both = element(ops[0].result).covering(element(ops[1].result))
        shared = qdq.QuantizedType.of("u16", both.affine)
        for op in ops:
            retype(op.result, TensorType(shared, shape_of(op.result), ByHeadAttr()))
    for linear, *_ in starts:
        linear.attributes[PAIR] = to_attribute(number)
