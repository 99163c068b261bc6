"""`llm.rescore` as QNN nodes. TopK would take as long as a 4-bit LM head saves, so it has lanes."""

import numpy as np

from npuc.dialects import llm
from npuc.dialects.qnn.elements import Element
from npuc.dialects.qnn.graph import DataType, Tensor
from npuc.ir.tensors import shape_of
from npuc.passes.htp.lowering.rewriter import QnnRewriter, element
from npuc.targets.lowering import lowering

_INDICES = Element(DataType.I32)


@lowering("npu", llm.RescoreOp)
def lower_rescore(to: QnnRewriter, op: llm.RescoreOp) -> Tensor:
    name, result, lanes = to.name, element(op.result), op.option("lanes")
    (rows, tokens), width = shape_of(op.logits), shape_of(op.input)[1]

    def indices(kind: str, left: Tensor, right: object, label: str) -> Tensor:
        constant = to.array(f"{name}.{label}.with", np.asarray(right), _INDICES)
        return to.binary(kind, left, constant, f"{name}.{label}", _INDICES)

    logits = to.cast(to.whole(op.logits), result)
    by_lane = to.reshape(logits, (1, rows, tokens // lanes, lanes))
    best = to.compute("ReduceMax", [by_lane], f"{name}.best", axes=[2], keep_dims=True)
    places = to.compute("Argmax", [by_lane], f"{name}.places", _INDICES, axis=2, keep_dims=True)
    chosen = indices("Add", indices("Multiply", places, [lanes], "first"), range(lanes), "tokens")
    # Looked up as a taller image, the backend would first copy the whole table.
    lookup = [to.whole(op.table), to.reshape(chosen, (1, 1, rows * lanes))]
    found = to.compute("Gather", lookup, f"{name}.rows", axis=0)
    x = to.stored_as(to.reshape(to.whole(op.input), (1, 1, rows, width)), result.dtype)
    reach = max(map(abs, result.range)) / 2
    # Each row meets every row's tokens: on v69, a batch of one-row products is miscompiled.
    every = to.compute(
        "MatMul", [x, found], f"{name}.changes", result.spanning(-reach, reach), transpose_in1=True
    )
    if rows > 1:
        own = to.array(f"{name}.own", np.arange(rows) * (rows + 1), _INDICES)
        by_pair = to.reshape(every, (rows * rows, lanes))
        every = to.compute("Gather", [by_pair, own], f"{name}.change", axis=0)
    change = to.reshape(every, best.dims)
    exact = to.binary("Add", best, change, f"{name}.exact", result)
    # The last axis must fit in VTCM several times over, so it is the lanes'.
    lines = indices("Add", places, np.c_[:rows][None, ..., None] * (tokens // lanes), "lines")
    lane = to.array(f"{name}.lane", np.tile(np.arange(lanes), rows)[:, None], _INDICES)
    pair = [to.reshape(lines, (rows * lanes, 1)), lane]
    operands = [
        to.reshape(logits, (rows * tokens // lanes, lanes)),
        to.compute("Concat", pair, f"{name}.pairs", _INDICES, axis=1),
        to.reshape(exact, (rows * lanes,)),
    ]
    return to.compute("ScatterNd", operands, name)
