"""Linear layers as 1×1 convolutions, whole or a run of their channels at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeGuard

import attrs
import numpy as np
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.encodings import Blockwise, Encoding, PerAxis, PerTensor
from npuc.dialects.interfaces.quantization import Multiplies
from npuc.dialects.qnn.elements import CannotLowerError, Element, working_type
from npuc.dialects.qnn.graph import DataType, Tensor
from npuc.dialects.qnn.nodes import real_values
from npuc.ir import weights
from npuc.ir.graphs import users
from npuc.ir.weights import Weight
from npuc.passes.htp.lowering.rewriter import TILE_DEPTH, QnnRewriter, element
from npuc.targets.lowering import lowering


@attrs.frozen
class Channels:
    """A constant whose first axis counts output channels: a weight or a bias, with its scales."""

    data: Weight
    shape: tuple[int, ...]
    element: Element

    @staticmethod
    def of(constant: Tensor) -> Channels:
        assert constant.data is not None
        return Channels(constant.data, constant.dims, Element.of(constant))

    @property
    def kind(self) -> Element:
        """What constants must have in common to be joined."""
        return self._with_arrays(lambda _: None)

    def _with_arrays(self, change: Callable[[str], Weight | None]) -> Element:
        encoding = self.element.encoding
        if isinstance(encoding, PerAxis):
            encoding = attrs.evolve(encoding, scales=change("scales"))
        elif isinstance(encoding, Blockwise):
            encoding = Blockwise(0, encoding.blocks, change("scales"), change("multipliers"))
        return Element(self.element.dtype, encoding)

    def _array(self, name: str) -> Weight:
        array: Weight = getattr(self.element.encoding, name)
        return array

    def run(self, start: int, stop: int) -> Channels:
        if stop - start == self.shape[0]:
            return self
        sliced = self._with_arrays(lambda name: self._array(name).slice(0, start, stop))
        return Channels(self.data.slice(0, start, stop), (stop - start, *self.shape[1:]), sliced)

    def half_of_each(self, size: int, half: int) -> Channels:
        """The first or the second half of each run of `size` channels."""
        count = self.shape[0] // 2

        def take(array: Weight, tail: Sequence[int]) -> Weight:
            halves = array.reshape((self.shape[0] // size, 2, -1))
            return halves.slice(1, half, half + 1).reshape((count, *tail))

        taken = self._with_arrays(
            lambda name: take(self._array(name), [-1] if name == "multipliers" else [])
        )
        return Channels(take(self.data, self.shape[1:]), (count, *self.shape[1:]), taken)

    @staticmethod
    def joined(parts: Sequence[Channels]) -> Channels:
        first = parts[0]
        if len(parts) == 1:
            return first
        return Channels(
            weights.concat([part.data for part in parts], 0),
            (sum(part.shape[0] for part in parts), *first.shape[1:]),
            first._with_arrays(lambda name: weights.concat([p._array(name) for p in parts], 0)),
        )


@attrs.frozen
class Projection:
    """A linear layer's input and constants, in types that the backend's Conv2d takes together."""

    input: Tensor
    weight: Channels
    bias: Channels | None

    def _changed(self, change: Callable[[Channels], Channels]) -> Projection:
        return Projection(self.input, change(self.weight), self.bias and change(self.bias))

    def piece(self, index: int, count: int) -> Projection:
        size = self.weight.shape[0] // count
        return self._changed(lambda channels: channels.run(index * size, (index + 1) * size))

    def half_of_each(self, size: int, half: int) -> Projection:
        return self._changed(lambda channels: channels.half_of_each(size, half))

    def can_join(self, other: Projection) -> bool:
        mine, theirs = (
            (p.input.name, p.weight.kind, p.bias and p.bias.kind) for p in (self, other)
        )
        return mine == theirs

    @staticmethod
    def joined(parts: Sequence[Projection]) -> Projection:
        biases = [part.bias for part in parts if part.bias]
        weight = Channels.joined([part.weight for part in parts])
        return Projection(parts[0].input, weight, Channels.joined(biases) if biases else None)

    def filter(self, to: QnnRewriter, name: str) -> Tensor:
        """The weight, as a Conv2d takes it."""
        outputs, inputs = self.weight.shape
        dims, stored = (1, 1, inputs, outputs), self.weight.element
        if isinstance(stored.encoding, PerAxis | Blockwise):
            stored = Element(stored.dtype, attrs.evolve(stored.encoding, axis=3))
        return to.stored(f"{name}.weight", self.weight.data.transpose().reshape(dims), dims, stored)

    def emit(self, to: QnnRewriter, name: str, result: Element) -> Tensor:
        operands = [self.input, self.filter(to, name)]
        if bias := self.bias:
            operands.append(to.stored(f"{name}.bias", bias.data, bias.shape, bias.element))
        working = result.stored_as(self.input.dtype)
        y = to.convolve(operands, name if working == result else f"{name}.sum", working)
        return to.cast(y, result, name)


def _by_output_channel(encoding: Encoding | None) -> bool:
    return isinstance(encoding, PerTensor) or (encoding is not None and encoding.axis == 0)


def _in_units_of_the_sum(
    to: QnnRewriter, bias: Tensor, input_scale: float, weight: Tensor
) -> Tensor:
    """The backend ignores a bias's own encoding, and adds its codes to the integer products."""
    encoding = weight.encoding
    if isinstance(encoding, PerTensor):
        steps = np.full(bias.dims, input_scale * encoding.scale, np.float32)
        unit: Encoding = PerTensor(float(steps[0]))
    else:
        assert encoding is not None and encoding.scales is not None  # noqa: PT018
        steps = (input_scale * encoding.scales.read()).astype(np.float32).reshape(-1)
        unit = PerAxis(0, weights.from_array(steps))
    if np.abs(real_values(bias) / steps).max() >= 2**31:
        raise CannotLowerError(
            "its bias overflows 32 bits in the units of the input's scale times the weight's",
            "give the weight or the input a coarser scale",
        )
    return to.cast(bias, Element(DataType.QS32, unit), f"{bias.name}.sum")


def projection(to: QnnRewriter, op: Multiplies) -> Projection:
    x, weight = to.rows(op.input), to.whole(op.weight)
    bias = to.whole(op.parameters[1]) if op.parameters[1:] else None
    dtype = working_type(x.dtype, element(op.result).dtype)
    if dtype.is_quantized and not _by_output_channel(weight.encoding):
        dtype = DataType.F32
    x = to.stored_as(x, dtype)
    if not dtype.is_quantized:
        weight, bias = to.stored_as(weight, dtype), bias and to.stored_as(bias, dtype)
    elif bias:
        bias = _in_units_of_the_sum(to, bias, Element.of(x).affine.scale, weight)
    if weight.dtype is DataType.QS4 and isinstance(weight.encoding, PerAxis | Blockwise):
        # The backend takes narrow codes a byte each, with their width in the encoding.
        narrow = weight.encoding
        narrow = attrs.evolve(narrow, bits=4) if isinstance(narrow, PerAxis) else narrow
        weight = attrs.evolve(weight, dtype=DataType.QS8, encoding=narrow)
    offsets = Channels.of(bias) if bias else None
    return Projection(x, Channels.of(weight), offsets)


def is_private_projection(op: Operation | Block) -> TypeGuard[llm.LinearOp]:
    """Whether it is a linear layer that its one reader may compute in pieces."""
    return isinstance(op, llm.LinearOp) and op.has_constant_weights and op.result.has_one_use()


def _only_leaves(value: SSAValue) -> bool:
    return all(
        isinstance(user, ReturnOp)
        or (isinstance(user, llm.ReshapeOp) and _only_leaves(user.result))
        for user in users(value)
    )


def _in_pieces(to: QnnRewriter, layer: Projection, name: str, result: Element) -> Tensor:
    """One row of outputs in runs, each written to memory while the next one's weights arrive.

    They are joined along the batch, since the backend would merge runs of channels again.
    """
    outputs, most = layer.weight.shape[0], to.choices.logit_pieces
    count = next((n for n in range(most, 1, -1) if outputs % (n * TILE_DEPTH) == 0), 1)
    if count == 1:
        return layer.emit(to, name, result)
    pieces = [layer.piece(at, count).emit(to, f"{name}.p{at}", result) for at in range(count)]
    return to.concat(pieces, 0, name)


@lowering("npu", llm.LinearOp)
def lower_linear(to: QnnRewriter, op: llm.LinearOp) -> Tensor:
    name, result = to.name, element(op.result)
    if op.has_constant_weights:
        layer = projection(to, op)
        if layer.input.dims[:3] == (1, 1, 1) and _only_leaves(op.result):
            return _in_pieces(to, layer, name, result)
        return layer.emit(to, name, result)
    operands = [to.rows(op.input), to.shaped(op.weight, 4), *map(to.shaped, op.operands[2:])]
    working, (x, weight, *bias) = to.unified(result, *operands)
    # Before the bias is added, the product may lie outside the result's range by as much.
    low, high = Element.of(bias[0]).range if bias else (0, 0)
    product = working.spanning(working.range[0] - high, working.range[1] - low) if bias else working
    y = to.compute("MatMul", [x, weight], f"{name}.product", product, transpose_in1=True)
    return to.cast(to.binary("Add", y, bias[0], name, working) if bias else y, result, name)
