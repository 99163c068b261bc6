"""Norms, RoPE and SwiGLU as QNN nodes."""

from __future__ import annotations

import math

import numpy as np

from npuc.dialects import llm
from npuc.dialects.qnn.elements import Element
from npuc.dialects.qnn.graph import DataType, Tensor
from npuc.ir.remarks import remark
from npuc.ir.tensors import shape_of
from npuc.passes.htp.lowering.projections import is_private_projection, projection
from npuc.passes.htp.lowering.rewriter import TILE_WIDTH, QnnRewriter, element
from npuc.targets.lowering import lowering

_LOWEST_SILU = -0.28


def _negated(to: QnnRewriter, x: Tensor, name: str) -> Tensor:
    """Both ways give the same codes. The backend subtracts one row sooner, and multiplies more."""
    same = Element.of(x)
    if x.dims[:3] == (1, 1, 1):
        return to.binary("Subtract", to.array("zero", np.zeros(1), same), x, name, same)
    return to.binary("Multiply", x, to.number("minus_one", -1, x.dtype), name, same)


def _normalized(to: QnnRewriter, op: llm.RmsNormOp, x: Tensor, name: str) -> Tensor:
    """The norm of an image's rows."""
    result, epsilon, width = element(op.result), float(op.option("epsilon")), x.dims[3]
    working, (x, *gamma) = to.unified(result, x, *map(to.shaped, op.operands[1:]))
    form = to.choices.norm
    if form != "native" and (gamma or not x.dtype.is_quantized):
        remark(op, f"not norm={form}: that takes a quantized norm with no weight")
    elif form == "mirror" and not Element.of(x).is_symmetric:
        remark(op, "not norm=mirror: its input's encoding cannot hold -x")
    elif form != "native":
        if form == "mirror":
            x = to.concat([x, _negated(to, x, f"{name}.negated")], 3, f"{name}.mirrored")
        # A 16-bit gamma would need HTP v73.
        operands = [x, to.ones(x.dims[3], DataType.QU8)]
        label = f"{name}.both" if form == "mirror" else name
        y = to.compute("LayerNorm", operands, label, working, epsilon=epsilon, axes=[3])
        return to.cast(to.slice(y, 3, 0, width, name), result)
    operands = [x, *(gamma or [to.ones(width, x.dtype)])]
    y = to.compute("RmsNorm", operands, name, working, epsilon=epsilon, axes=[3])
    return to.cast(y, result)


@lowering("npu", llm.RmsNormOp)
def lower_rms_norm(to: QnnRewriter, op: llm.RmsNormOp) -> Tensor:
    x, name = to.rows(op.input), to.name
    _, height, width, _ = x.dims
    count = math.gcd(to.choices.norm_pieces, width // TILE_WIDTH)
    if height == 1 or width % TILE_WIDTH or count == 1 or llm.is_by_head(op.result):
        return _normalized(to, op, x, name)
    pieces = [
        _normalized(to, op, to.piece(x, 2, index, count, f"{name}.in{index}"), f"{name}.p{index}")
        for index in range(count)
    ]
    return to.concat(pieces, 2, name)


@lowering("npu", llm.LayerNormOp)
def lower_layer_norm(to: QnnRewriter, op: llm.LayerNormOp) -> Tensor:
    working, (x, *affine) = to.unified(
        element(op.result), to.rows(op.input), *map(to.shaped, op.affine)
    )
    operands = [x, *(affine or [to.ones(x.dims[3], DataType.QU8 if x.encoding else x.dtype)])]
    epsilon = float(op.option("epsilon"))
    return to.compute("LayerNorm", operands, to.name, working, epsilon=epsilon, axes=[3])


def turned(
    to: QnnRewriter, low: Tensor, high: Tensor, cos: Tensor, sin: Tensor, name: str, result: Element
) -> list[Tensor]:
    """RoPE's two halves, from the two halves of its input."""
    products = Element.of(low).symmetric()

    def product(x: Tensor, table: Tensor, label: str) -> Tensor:
        return to.binary("Multiply", x, table, f"{name}.{label}", products)

    low_cos, high_sin = product(low, cos, "low_cos"), product(high, sin, "high_sin")
    low_sin, high_cos = product(low, sin, "low_sin"), product(high, cos, "high_cos")
    return [
        to.binary("Subtract", low_cos, high_sin, f"{name}.low", result),
        to.binary("Add", low_sin, high_cos, f"{name}.high", result),
    ]


def rotated(
    to: QnnRewriter, x: Tensor, cos: Tensor, sin: Tensor, name: str, result: Element
) -> Tensor:
    """RoPE on the heads that lie side by side in x's last axis."""
    working, (x, cos, sin) = to.unified(result, x, cos, sin)
    halves = x.dims[3] // cos.dims[3]
    parts = [to.piece(x, 3, index, halves, f"{name}.half{index}") for index in range(halves)]
    if halves == 2 and to.choices.rope != "swap":
        y = to.concat(turned(to, parts[0], parts[1], cos, sin, name, working), 3, name)
        return to.cast(y, result)
    swapped = to.concat([parts[index ^ 1] for index in range(halves)], 3, f"{name}.swapped")
    negated = to.compute("ElementWiseNeg", [sin], f"{sin.name}.negated")
    cosines = to.repeated(cos, halves)
    sines = to.repeated(to.concat([negated, sin], 3, f"{sin.name}.signed"), halves // 2)
    products = Element.of(x).symmetric()
    straight = to.binary("Multiply", x, cosines, f"{name}.cos", products)
    crossed = to.binary("Multiply", swapped, sines, f"{name}.sin", products)
    return to.cast(to.binary("Add", straight, crossed, name, working), result)


@lowering("npu", llm.RopeOp)
def lower_rope(to: QnnRewriter, op: llm.RopeOp) -> Tensor:
    if llm.is_by_head(op.result):
        x, cos, sin = map(to.rows, op.operands)
    else:
        rows, half = shape_of(op.cos)
        cos, sin = (to.reshape(to.whole(table), (1, rows, 1, half)) for table in (op.cos, op.sin))
        x = to.shaped(op.input, 4)
    return rotated(to, x, cos, sin, to.name, element(op.result))


def _gated(to: QnnRewriter, gate: Tensor, up: Tensor, name: str, result: Element) -> Tensor:
    working, (gate, up) = to.unified(result, gate, up)
    sigmoid = to.compute("Sigmoid", [gate], f"{name}.sigmoid", element=working.probabilities())
    silus = working.spanning(_LOWEST_SILU, Element.of(gate).range[1])
    silu = to.binary("Multiply", gate, sigmoid, f"{name}.silu", silus)
    return to.cast(to.binary("Multiply", silu, up, name, working), result)


@lowering("npu", llm.SwiGluOp)
def lower_swiglu(to: QnnRewriter, op: llm.SwiGluOp) -> Tensor:
    """In pieces, it computes its projections again, and nothing then needs the whole ones."""
    name, result, count = to.name, element(op.result), to.choices.mlp_pieces
    layers = [x.owner for x in op.operands if is_private_projection(x.owner)]
    if count == 1 or len(layers) < 2 or shape_of(op.up)[-1] % count:
        return _gated(to, to.rows(op.gate), to.rows(op.up), name, result)

    def piece(layer: llm.LinearOp, index: int) -> Tensor:
        with to.at(layer) as layer_name:
            part = projection(to, layer).piece(index, count)
            return part.emit(to, f"{layer_name}.p{index}", element(layer.result))

    pieces = [
        _gated(to, piece(layers[0], index), piece(layers[1], index), f"{name}.p{index}", result)
        for index in range(count)
    ]
    return to.concat(pieces, 3, name)
