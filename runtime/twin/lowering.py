"""From a QNN node to views and to the C kernels' instructions.

What a node means stays in dialects/qnn/semantics: its views and its tables are found by running
that code.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from npuc.dialects.encodings import PerAxis
from npuc.dialects.qnn import semantics
from npuc.dialects.qnn.graph import DataType, Node, Role, Tensor
from npuc.dialects.qnn.semantics import elementwise
from npuc.dialects.qnn.semantics.kernels import Context, keeps_codes
from npuc.dialects.qnn.semantics.movement import selected
from npuc.dialects.qnn.semantics.reductions import epsilon_of
from npuc.dialects.qnn.semantics.rounding import ROUNDS_DOWN
from npuc.ir.arrays import Array
from npuc.runtime.twin import instructions
from npuc.runtime.twin.instructions import (
    RAW,
    Coding,
    Instruction,
    Op,
    UnsupportedError,
    over,
    reading,
    writing,
)
from npuc.runtime.twin.library import numpy_exp
from npuc.runtime.twin.memory import Constants, View, dense_strides, windows_of
from npuc.runtime.twin.schedule import Schedule

_Found = TypeVar("_Found")
_VIEWING = ("ExpandDims", "Reshape", "Split", "Squeeze", "StridedSlice", "Transpose", "UnPack")
_ARITHMETIC = {
    "Convert": (Op.CONVERT, 1),
    "ElementWiseAdd": (Op.ADD, 2),
    "ElementWiseEqual": (Op.EQUAL, 2),
    "ElementWiseMultiply": (Op.MULTIPLY, 2),
    "ElementWiseSelect": (Op.SELECT, 3),
    "ElementWiseSubtract": (Op.SUBTRACT, 2),
}


class Shared:
    """What all of a twin's graphs have in common, each found once."""

    def __init__(self, htp_version: int | None) -> None:
        self.constants = Constants()
        self.context = Context(htp_version, self.constants.read)
        self._found: dict[Hashable, Any] = {}

    def once(self, key: Hashable, find: Callable[[], _Found]) -> _Found:
        try:
            found: _Found = self._found[key]
        except KeyError:
            found = self._found[key] = find()
        return found

    def kernel(self, node: Node) -> semantics.Kernel:
        return semantics.prepare(node, self.context.htp_version, self.constants.read)


class Lowering:
    def __init__(self, schedule: Schedule, shared: Shared) -> None:
        self.schedule, self.shared = schedule, shared
        self.views: dict[str, View] = {}
        self.terms: dict[Hashable, Any] = {}
        """Those of the products so far, which the heads of a layer share."""
        self.muxes: dict[str, Node] = {}
        """By their results, those that choose among constants with scales of their own."""

    def view(self, tensor: Tensor) -> View:
        if tensor.name not in self.views:
            self.views[tensor.name] = self.schedule.fixed(self.shared.constants.codes(tensor))
        return self.views[tensor.name]

    def new(self, tensor: Tensor) -> View:
        self.views[tensor.name] = view = self.schedule.new(tensor.dims, tensor.dtype.numpy)
        return view

    def lower(self, node: Node) -> None:
        """Raises UnsupportedError for a node that is left to NumPy."""
        if node.type not in _LOWERINGS:
            raise UnsupportedError
        _LOWERINGS[node.type](self, node)

    def copy(self, source: View, target: View) -> None:
        copying = over(Op.COPY, [(target, RAW), (source, RAW)])
        self.schedule.add(copying._replace(depth=source.dtype.itemsize))

    def dense(self, view: View) -> View:
        self.copy(view, copy := self.schedule.new(view.dims[1:], view.dtype))
        return copy

    def rows(self, view: View) -> View:
        """The view, or a copy if the kernels could not step along its rows."""
        return view if view.has_rows else self.dense(view)

    def _input(self, tensor: Tensor) -> tuple[View, Coding]:
        if not tensor.dims:
            return self.view(tensor).through((0, (1,), (0,))), reading(tensor)
        return self.rows(self.view(tensor)), reading(tensor)

    def seen(
        self, node: Node, index: int, function: Callable[[], Callable[[Array], Sequence[Array]]]
    ) -> list[View]:
        """The views that a NumPy function makes of an input, or else of a dense copy of it."""
        view = self.view(node.inputs[index])
        shapes = [tensor.dims for tensor in (*node.inputs, *node.outputs)]
        kind = (node.type, *node.params.items(), index, *shapes, view.dtype)
        if 0 in view.dims:
            raise UnsupportedError
        if found := self.shared.once((kind, view.strides), lambda: windows_of(view, function())):
            return [view.through(window) for window in found]
        dense = view._replace(strides=dense_strides(view.dims, view.dtype.itemsize))
        if not (found := windows_of(dense, function())):
            raise UnsupportedError
        view = self.dense(view)
        return [view.through(window) for window in found]

    def _move(self, source: Tensor, view: View, result: Tensor, target: View) -> None:
        if keeps_codes(source, result):
            self.copy(view, target)
        else:
            operands = [(target, writing(result)), (self.rows(view), reading(source))]
            self.schedule.add(over(Op.CONVERT, operands))

    def _viewing(self, node: Node) -> None:
        source = node.inputs[0]
        if source.encoding is not None:
            reading(source)

        def on_codes() -> semantics.Kernel:
            alike = tuple(attrs.evolve(source, dims=result.dims) for result in node.outputs)
            return self.shared.kernel(attrs.evolve(node, outputs=alike))

        for result, view in zip(node.outputs, self.seen(node, 0, on_codes), strict=True):
            if keeps_codes(source, result):
                self.views[result.name] = view
            else:
                self._move(source, view, result, self.new(result))

    def _concat(self, node: Node) -> None:
        (result,), start = node.outputs, 0
        axis, whole = concat_axis(node) + 1, self.new(result)
        for part in node.inputs:
            view = self.view(part)
            self._move(part, view, result, whole.run(axis, start, view.dims[axis]))
            start += view.dims[axis]

    def switched(self, mux: Node, arrays: Sequence[Array]) -> View:
        """Of an array for each of the Mux's choices, the one that it has chosen."""
        selector = self.view(mux.inputs[0])
        return self.schedule.switched(arrays, selector, functools.partial(selected, mux))

    def _mux(self, node: Node) -> None:
        (_, *choices), result = node.inputs, node.outputs[0]
        if not all(each.role is Role.CONSTANT for each in choices):
            raise UnsupportedError
        if all(isinstance(each.encoding, PerAxis) for each in choices):
            self.muxes[result.name] = node
        elif not all(keeps_codes(each, result) for each in choices):
            raise UnsupportedError
        key = ("choices", *(each.data for each in choices), result.dims, result.dtype)
        arrays = self.shared.once(key, lambda: [*map(self.shared.constants.codes, choices)])
        self.views[result.name] = self.switched(node, arrays)

    def _arithmetic(self, node: Node) -> None:
        (op, count), result = _ARITHMETIC[node.type], node.outputs[0]
        has_numbers = (x.dtype.is_quantized for x in node.inputs[op is Op.SELECT :])
        if len(node.inputs) != count or not result.dims or not all(has_numbers):
            raise UnsupportedError
        if op is Op.EQUAL and result.dtype is not DataType.BOOL:
            raise UnsupportedError
        operands = [(self.new(result), writing(result)), *map(self._input, node.inputs)]
        self.schedule.add(over(op, operands))

    def _look_up(self, node: Node) -> None:
        x, y = node.inputs[0], node.outputs[0]
        if not (len(node.inputs) == 1 and y.dims and x.dims == y.dims):
            raise UnsupportedError
        operands = [(self.new(y), writing(y)), self._input(x)]

        def tabulate() -> Array:
            codes = np.arange(2**x.dtype.bits).astype(x.dtype.numpy)
            every, each = (attrs.evolve(tensor, dims=codes.shape) for tensor in (x, y))
            with np.errstate(all="ignore"):
                return self.shared.kernel(attrs.evolve(node, inputs=(every,), outputs=(each,)))(
                    codes
                )[0]

        key = (node.type, *node.params.items(), x.dtype, x.encoding, y.dtype, y.encoding)
        table = self.schedule.fixed(self.shared.once(key, tabulate))
        self.schedule.add(over(Op.LOOK_UP, [*operands, (table.through((0, (1,), (0,))), RAW)]))

    def _by_rows(self, node: Node, op: Op, axes: Sequence[int], lean: float = 0) -> Instruction:
        """An op along the last axis. Further inputs have a row, or one number."""
        (x, *others), y = node.inputs, node.outputs[0]
        rank, reduces = len(x.dims), op in (Op.MINIMUM, Op.MAXIMUM)
        if not rank or [axis % rank for axis in axes] != [rank - 1]:
            raise UnsupportedError
        if not all(tensor.dtype.is_quantized for tensor in (*node.inputs, y)):
            raise UnsupportedError
        if any(each.size not in (1, x.dims[-1]) or each.size != each.dims[-1] for each in others):
            raise UnsupportedError
        dims = (*x.dims[:-1], 1) if reduces else x.dims
        result = shaped(self.new(y), dims)
        coding = writing(y, lean if self.shared.context.is_16_bit(y) else 0)
        operands = [(result, coding), *map(self._input, node.inputs)]
        return over(op, operands, operands[1][0].dims)

    def _norm(self, node: Node) -> None:
        op, lean = (Op.RMS_NORM, ROUNDS_DOWN) if node.type == "RmsNorm" else (Op.LAYER_NORM, 0)
        if len(node.inputs) > 3 or min(node.param("axes")) < 0:
            raise UnsupportedError
        made = self._by_rows(node, op, node.param("axes"), lean)
        self.schedule.add(made._replace(real=epsilon_of(node)))

    def _softmax(self, node: Node) -> None:
        if (beta := node.param("beta", 1.0)) <= 0 or not numpy_exp():
            raise UnsupportedError
        made = self._by_rows(node, Op.SOFTMAX, [node.param("axis", -1)], ROUNDS_DOWN)
        flags = instructions.IS_FIXED_POINT * self.shared.context.is_16_bit(node.outputs[0])
        self.schedule.add(made._replace(real=beta, flags=flags))

    def _extreme(self, node: Node) -> None:
        op = Op.MINIMUM if node.type == "ReduceMin" else Op.MAXIMUM
        self.schedule.add(self._by_rows(node, op, node.param("axes") or [node.param("axis")]))


def concat_axis(node: Node) -> int:
    """The axis along which it joins its inputs, which must add up to its result."""
    dims = node.outputs[0].dims
    axis: int = node.param("axis", -1) % len(dims)
    rest = {(*x.dims[:axis], *x.dims[axis + 1 :]) for x in (*node.inputs, node.outputs[0])}
    if len(rest) > 1 or sum(x.dims[axis] for x in node.inputs) != dims[axis]:
        raise ValueError(f"its inputs do not join into {list(dims)}")
    return axis


def shaped(dense: View, dims: tuple[int, ...]) -> View:
    if math.prod(dims) != math.prod(dense.dims[1:]):
        raise ValueError(f"it gives {list(dims)}, and not {list(dense.dims[1:])}")
    return dense.through((0, dims, dense_strides(dims, dense.dtype.itemsize)))


_LOWERINGS: dict[str, Callable[[Lowering, Node], None]] = {
    **dict.fromkeys(_VIEWING, Lowering._viewing),
    **dict.fromkeys(_ARITHMETIC, Lowering._arithmetic),
    **dict.fromkeys(elementwise.FUNCTIONS_OF_ONE, Lowering._look_up),
    "Concat": Lowering._concat,
    "ElementWiseMux": Lowering._mux,
    "LayerNorm": Lowering._norm,
    "ReduceMax": Lowering._extreme,
    "ReduceMin": Lowering._extreme,
    "RmsNorm": Lowering._norm,
    "Softmax": Lowering._softmax,
}
