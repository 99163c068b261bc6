"""Norms, RoPE and SwiGLU as QNN nodes."""

from __future__ import annotations

import math
from typing import TypeGuard

import numpy as np
from xdsl.ir import Block, Operation

from npuc.dialects import llm
from npuc.dialects.qnn.elements import Element
from npuc.dialects.qnn.graph import DataType, Tensor
from npuc.ir.remarks import remark
from npuc.ir.tensors import shape_of
from npuc.passes.htp.lowering.projections import has_constant_weights, projection
from npuc.passes.htp.lowering.state import TILE_WIDTH, Lowering, element, has_one_use

_LOWEST_SILU = -0.28


def _negated(to: Lowering, x: Tensor, name: str) -> Tensor:
    """Both ways give the same codes. The backend subtracts one row sooner, and multiplies more."""
    same = Element.of(x)
    if x.dims[:3] == (1, 1, 1):
        return to.binary("Subtract", to.array("zero", np.zeros(1), same), x, name, same)
    return to.binary("Multiply", x, to.number("minus_one", -1, x.dtype), name, same)


def normalized(to: Lowering, op: llm.RmsNormOp, x: Tensor, name: str) -> Tensor:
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


def lower_rms_norm(to: Lowering, op: llm.RmsNormOp, name: str) -> Tensor:
    x = to.rows(op.input)
    _, height, width, _ = x.dims
    count = math.gcd(to.choices.norm_pieces, width // TILE_WIDTH)
    if height == 1 or width % TILE_WIDTH or count == 1:
        return normalized(to, op, x, name)
    pieces = [
        normalized(to, op, to.piece(x, 2, index, count, f"{name}.in{index}"), f"{name}.p{index}")
        for index in range(count)
    ]
    return to.concat(pieces, 2, name)


def turned(
    to: Lowering, low: Tensor, high: Tensor, cos: Tensor, sin: Tensor, name: str, result: Element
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
    to: Lowering, x: Tensor, cos: Tensor, sin: Tensor, name: str, result: Element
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


def lower_rope(to: Lowering, op: llm.RopeOp, name: str) -> Tensor:
    """RoPE that no attention reads, and so is not wanted head by head."""
    rows, half = shape_of(op.cos)
    cos, sin = (to.reshape(to.whole(table), (1, rows, 1, half)) for table in (op.cos, op.sin))
    return rotated(to, to.shaped(op.input, 4), cos, sin, name, element(op.result))


def _gated(to: Lowering, gate: Tensor, up: Tensor, name: str, result: Element) -> Tensor:
    working, (gate, up) = to.unified(result, gate, up)
    sigmoid = to.compute("Sigmoid", [gate], f"{name}.sigmoid", element=working.probabilities())
    silus = working.spanning(_LOWEST_SILU, Element.of(gate).range[1])
    silu = to.binary("Multiply", gate, sigmoid, f"{name}.silu", silus)
    return to.cast(to.binary("Multiply", silu, up, name, working), result)


def is_private_projection(op: Operation | Block) -> TypeGuard[llm.LinearOp]:
    """Whether it is a linear layer that its one reader may compute in pieces."""
    return isinstance(op, llm.LinearOp) and has_constant_weights(op) and has_one_use(op.result)


def layers_cut_by(to: Lowering, op: llm.SwiGluOp) -> list[llm.LinearOp]:
    """The gate and up projections, if the SwiGLU computes them itself."""
    layers = [x.owner for x in op.operands if is_private_projection(x.owner)]
    count = to.choices.mlp_pieces
    return layers if count > 1 and len(layers) == 2 and shape_of(op.up)[-1] % count == 0 else []


def lower_swiglu(to: Lowering, op: llm.SwiGluOp, name: str) -> Tensor:
    result, count = element(op.result), to.choices.mlp_pieces
    if not (layers := layers_cut_by(to, op)):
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
