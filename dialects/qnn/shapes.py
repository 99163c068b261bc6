"""What makes a node well formed on any backend: its operand count, parameters and shapes."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from npuc.dialects.qnn.graph import Node, Scalar, Tensor
from npuc.dialects.qnn.op_table import FAMILIES, MANY, REDUCTIONS, OpSpec, operation_of, spec_of
from npuc.ir.diagnostics import nearest

Dims = tuple[int, ...]
_LIST_PARAMS = frozenset(
    {"axes", "perm", "ranges", "multiples", "split_index", "stride", "dilation", "pad_amount"}
)


class MalformedError(Exception):
    """A node that means nothing."""


def _need(condition: object, message: str) -> None:
    if not condition:
        raise MalformedError(message)


def _axis(axis: int, dims: Dims) -> int:
    _need(-len(dims) <= axis < len(dims), f"shape {list(dims)} has no axis {axis}")
    return axis % len(dims)


def _with(dims: Dims, axis: int, size: int) -> Dims:
    return (*dims[:axis], size, *dims[axis + 1 :])


def _broadcast(*shapes: Dims) -> Dims:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise MalformedError(f"shapes {listed} do not broadcast") from None


def _per_axis(node: Node, name: str, width: int) -> list[list[int]]:
    values, rank = np.ravel(node.param(name)), len(node.inputs[0].dims)
    _need(values.size == rank * width, f"`{name}` needs {width} for each of the {rank} axes")
    rows: list[list[int]] = values.reshape(rank, width).tolist()
    return rows


def _matmul(node: Node) -> list[Dims]:
    left, right = node.inputs[0].dims, node.inputs[1].dims
    _need(len(left) >= 2 and len(right) >= 2, "both operands need two axes or more")
    rows, inner = left[-2:][:: -1 if node.param("transpose_in0") else 1]
    other, columns = right[-2:][:: -1 if node.param("transpose_in1") else 1]
    _need(inner == other, f"it cannot multiply {inner} columns by {other} rows")
    return [(*_broadcast(left[:-2], right[:-2]), rows, columns)]


def _fully_connected(node: Node) -> list[Dims]:
    x, weight = node.inputs[:2]
    _need(len(weight.dims) == 2, "the weight must have two axes")
    outputs, inputs = weight.dims
    _need(inputs and x.size % inputs == 0, f"shape {list(x.dims)} is not rows of {inputs}")
    keeps = node.param("keep_dims")
    return [(*x.dims[:-1], outputs) if keeps else (x.size // inputs, outputs)]


def _conv2d(node: Node) -> list[Dims]:
    x, weight = node.inputs[0].dims, node.inputs[1].dims
    _need(len(x) == len(weight) == 4, "the input and the weight must have four axes")
    inputs = weight[2] * node.param("group", 1)
    _need(x[3] == inputs, f"the input has {x[3]} channels, and the weight takes {inputs}")
    strides, dilations = np.ravel(node.param("stride")), np.ravel(node.param("dilation", [1, 1]))
    pads = np.ravel(node.param("pad_amount"))
    _need((strides.size, dilations.size, pads.size) == (2, 2, 4), "its parameters need two axes")
    _need(strides.all(), "a stride cannot be 0")
    spans = (np.array(weight[:2]) - 1) * dilations + 1
    height, width = ((x[1:3] + pads.reshape(2, 2).sum(1) - spans) // strides + 1).tolist()
    return [(x[0], height, width, weight[3])]


def _along_axes(node: Node) -> list[Dims]:
    dims = node.inputs[0].dims
    for axis in np.ravel(node.param("axes", node.param("axis", -1))).tolist():
        _axis(axis, dims)
    return [dims]


def _reduce(node: Node) -> list[Dims]:
    dims = node.inputs[0].dims
    axes = {_axis(axis, dims) for axis in np.ravel(node.param("axes")).tolist()}
    if node.param("keep_dims"):
        return [tuple(1 if axis in axes else size for axis, size in enumerate(dims))]
    return [tuple(size for axis, size in enumerate(dims) if axis not in axes)]


def _gather(node: Node) -> list[Dims]:
    table, indices = node.inputs[0].dims, node.inputs[1].dims
    axis = _axis(node.param("axis", 0), table)
    return [(*table[:axis], *indices, *table[axis + 1 :])]


def _scatter(node: Node) -> list[Dims]:
    data, indices, updates = (tensor.dims for tensor in node.inputs)
    _need(indices and indices[-1] <= len(data), "an index names more axes than the input has")
    expected = (*indices[:-1], *data[indices[-1] :])
    _need(updates == expected, f"the updates must have shape {list(expected)}")
    return [data]


def _reshape(node: Node) -> list[Dims]:
    x, result = node.inputs[0], node.outputs[0]
    _need(x.size == result.size, f"{x.size} elements cannot take shape {list(result.dims)}")
    return [result.dims]


def _transpose(node: Node) -> list[Dims]:
    dims, order = node.inputs[0].dims, np.ravel(node.param("perm")).tolist()
    _need(sorted(order) == [*range(len(dims))], f"{order} is not an order of {len(dims)} axes")
    return [tuple(dims[axis] for axis in order)]


def _concat(node: Node) -> list[Dims]:
    parts = [tensor.dims for tensor in node.inputs]
    axis = _axis(node.param("axis"), parts[0])
    alike = {(len(part), _with(part, axis, 0)) for part in parts}
    _need(len(alike) == 1, f"the parts may differ only along axis {axis}")
    return [_with(parts[0], axis, sum(part[axis] for part in parts))]


def _split(node: Node) -> list[Dims]:
    dims = node.inputs[0].dims
    axis = _axis(node.param("axis"), dims)
    cuts = [0, *np.ravel(node.param("split_index")).tolist(), dims[axis]]
    _need(all(a < b for a, b in pairwise(cuts)), f"`split_index` must rise within {dims[axis]}")
    return [_with(dims, axis, stop - start) for start, stop in pairwise(cuts)]


def _strided_slice(node: Node) -> list[Dims]:
    if node.param("new_axes_mask"):
        return [node.outputs[0].dims]
    from_start, to_end = node.param("begin_mask", 0), node.param("end_mask", 0)
    sizes = []
    for axis, (begin, end, stride) in enumerate(_per_axis(node, "ranges", 3)):
        _need(stride, "a stride cannot be 0")
        is_open = to_end >> axis & 1 or (stride < 0 and end == -1)
        part = slice(None if from_start >> axis & 1 else begin, None if is_open else end, stride)
        if not node.param("shrink_axes", 0) >> axis & 1:
            sizes.append(len(range(node.inputs[0].dims[axis])[part]))
    return [tuple(sizes)]


def _grown(node: Node, name: str, width: int, grow: Callable[..., int]) -> list[Dims]:
    rows = zip(node.inputs[0].dims, _per_axis(node, name, width), strict=True)
    return [tuple(grow((size, *row)) for size, row in rows)]


def _top_k(node: Node) -> list[Dims]:
    dims, count = node.inputs[0].dims, node.param("k")
    _need(dims and 0 < count <= dims[-1], f"shape {list(dims)} has no top {count}")
    return [(*dims[:-1], count)] * 2


def _elementwise(node: Node) -> list[Dims]:
    if members := FAMILIES.get(node.type):
        number = node.param("operation")
        _need(number in range(len(members)), f"there is no operation {number}")
    return [_broadcast(*(tensor.dims for tensor in node.inputs))]


_RESULT_DIMS: dict[str, Callable[[Node], list[Dims]]] = {
    "MatMul": _matmul,
    "FullyConnected": _fully_connected,
    "Conv2d": _conv2d,
    **dict.fromkeys(("RmsNorm", "LayerNorm", "Softmax", "LogSoftmax"), _along_axes),
    **dict.fromkeys(REDUCTIONS, _reduce),
    "Gather": _gather,
    "ScatterNd": _scatter,
    "Reshape": _reshape,
    "Transpose": _transpose,
    "Concat": _concat,
    "Split": _split,
    "StridedSlice": _strided_slice,
    "Tile": lambda node: _grown(node, "multiples", 1, math.prod),
    "Pad": lambda node: _grown(node, "pad_amount", 2, sum),
    "TopK": _top_k,
    "HadamardTransform": _along_axes,
}


def is_elementwise(node: Node) -> bool:
    """Whether a known op works on each element alone, broadcasting its operands."""
    return node.type not in _RESULT_DIMS


def result_dims(node: Node) -> list[Dims]:
    """The shapes that a known op's operands and parameters imply."""
    return _RESULT_DIMS.get(node.type, _elementwise)(node)


def _check_count(found: Sequence[Tensor], bounds: tuple[int, int], what: str) -> None:
    low, high = bounds
    wanted = low if low == high else f"{low} or more" if high == MANY else f"{low} to {high}"
    _need(low <= len(found) <= high, f"it takes {wanted} {what}, not {len(found)}")


def _check_params(node: Node, spec: OpSpec) -> None:
    for name, value in node.params.items():
        if name not in spec.param_names:
            match = nearest(name, spec.param_names)
            hint = f": did you mean `{match}`?" if match else ""
            raise MalformedError(f"it has no parameter `{name}`{hint}")
        is_list = name in _LIST_PARAMS
        kind = "a list of whole numbers" if is_list else "a single value"
        _need(isinstance(value, Scalar) != is_list, f"`{name}` must be {kind}")
        _need(not (is_list and value.dtype.is_float), f"`{name}` must be {kind}")
    bounds = ("min_value", "max_value") if operation_of(node) == "ReluMinMax" else ()
    for name in (*spec.required_params, *bounds):
        _need(name in node.params, f"it needs the parameter `{name}`")


def malformation(node: Node) -> str | None:
    """Why the node means nothing, if so. Unknown ops are taken on trust."""
    if (spec := spec_of(node)) is None:
        return None
    try:
        _check_count(node.inputs, spec.arity, "operands")
        _check_count(node.outputs, spec.results, "results")
        _check_params(node, spec)
        expected = result_dims(node)
    except MalformedError as error:
        return str(error)
    except TypeError:
        return "a parameter that counts or names axes must be a whole number"
    if len(expected) != len(node.outputs):
        return f"it gives {len(expected)} results, not {len(node.outputs)}"
    for dims, result in zip(expected, node.outputs, strict=True):
        if (dims or (1,)) != (result.dims or (1,)):  # QNN writes a scalar either way
            return f"the result must have shape {list(dims)}, not {list(result.dims)}"
    return None
