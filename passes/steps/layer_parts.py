"""Finding the parts of a layer by its data flow, whatever they are called."""

from xdsl.ir import Operation

from npuc.dialects import llm
from npuc.ir.graphs import producers
from npuc.ir.ops import TensorOp


def before_attention(attention: Operation) -> tuple[list[Operation], list[llm.LinearOp]]:
    """The ops between the Q, K and V projections and this attention, and those projections."""
    between: dict[Operation, None] = {}
    projections: dict[llm.LinearOp, None] = {}
    pending = list(producers(attention))
    while pending:
        op = pending.pop()
        if isinstance(op, llm.LinearOp):
            projections[op] = None
        elif isinstance(op, llm.LowRankOp):  # it belongs with its projection
            pending += [*producers(op)][:1]
        elif isinstance(op, TensorOp) and op.operands and op not in between:
            between[op] = None
            pending += producers(op)
    return list(between), list(projections)
