"""Rotate the residual stream, so that no channel of it stands out."""

from dataclasses import dataclass

import networkx as nx
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.ir.locations import source_of
from npuc.ir.remarks import remark
from npuc.ir.tensors import OPEN, shape_of
from npuc.passes.quant import channels
from npuc.passes.quant.constants import float_weight
from npuc.passes.quant.ranges import is_float
from npuc.passes.quant.scope import rewritable_functions


@dataclass(frozen=True)
class RotateResidual(ModulePass):
    """Multiplies the residual stream by a Hadamard matrix R, within the weights. Exact in float.

    A few channels of the stream hold values thousands of times the rest, and one scale must cover
    them all. R spreads them over every channel. Sums and norms with no weight commute with R, so
    whatever writes the stream is multiplied by R, and whatever reads it by its transpose. Run
    `fold-norms` first.

    ```mlir
    %table = llm.weight random(1, [32, 8]) : tensor<32x8xf32>
    // becomes
    %table = llm.weight rotate(random(1, [32, 8]), 1, 8, 0) : tensor<32x8xf32>
    ```
    """

    name = "rotate-residual"
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise ValueError("the seed must be from 0 to 2**32 - 1")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in rewritable_functions(op):
            for stream in _streams(function):
                self._rotate(stream, list(function.body.block.ops))

    def _rotate(self, stream: set[SSAValue], ops: list[Operation]) -> None:
        norm = next(
            (op for op in ops if isinstance(op, llm.RmsNormOp) and op.result in stream), None
        )
        if norm is None:
            return
        if obstacle := min(filter(None, map(_obstacle, stream)), default=None):
            remark(norm, f"the residual stream is not rotated: {obstacle}")
            return
        width = shape_of(norm.result)[-1]
        for op in ops:
            if isinstance(op, llm.LinearOp) and op.input in stream:
                channels.rotate_inputs(op, width, self.seed)
            if isinstance(op, llm.LinearOp | llm.EmbeddingOp) and op.result in stream:
                channels.rotate_outputs(op, width, self.seed)


def _commutes(op: object) -> bool:
    if isinstance(op, llm.AddOp | llm.SubOp):
        return shape_of(op.left)[-1:] == shape_of(op.right)[-1:]
    return isinstance(op, llm.RmsNormOp) and op.weight is None


def _streams(function: FuncOp) -> list[set[SSAValue]]:
    """The sets of tensors that must all be rotated if one is."""
    links: nx.Graph[SSAValue] = nx.Graph()
    for op in filter(_commutes, function.body.block.ops):
        links.add_edges_from((operand, op.results[0]) for operand in op.operands)
    return list(nx.connected_components(links))


def _obstacle(value: SSAValue) -> str | None:
    writer = value.owner
    if not isinstance(writer, Operation):
        return "it is an argument of the function"
    if not is_float(value) or shape_of(value)[-1] == OPEN:
        return "it is not a float tensor of a fixed width"
    is_table = isinstance(writer, llm.EmbeddingOp) and float_weight(writer.table) is not None
    if not (is_table or _commutes(writer) or channels.is_adjustable(writer)):
        return f"{writer.name} writes it, at {source_of(writer)}"
    for reader in (use.operation for use in value.uses):
        if not (_commutes(reader) or channels.is_adjustable(reader)):
            return f"{reader.name} reads it, at {source_of(reader)}"
    return None
