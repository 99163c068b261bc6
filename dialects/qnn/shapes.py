"""What makes a node well formed on any backend: its operand count, parameters and shapes."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from npuc.dialects.qnn.graph import Node, Scalar, Tensor
from npuc.dialects.qnn.op_table import (
    CONVOLUTIONS,
    FAMILIES,
    MANY,
    MODES,
    POOLS,
    REDUCTIONS,
    RESIZES,
    OpSpec,
    operation_of,
    spec_of,
)
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import nearest

Dims = tuple[int, ...]
_LIST_PARAMS = frozenset(
    {"axes", "perm", "ranges", "multiples", "split_index", "stride", "dilation", "pad_amount"}
    | {"filter_size", "output_padding", "block_size", "crops", "size", "rate", "kernel_size"}
    | {"resize_dims"}
)
_FLOAT_LIST_PARAMS = ("img_size_ratio", "delta_scaling_factors")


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


def spatial(node: Node, name: str, default: int = 1, width: int = 1) -> Array:
    """A parameter that has `width` numbers for each axis between the batch and the channels."""
    count = len(node.inputs[0].dims) - 2
    values = np.ravel(node.param(name, [default] * count * width))
    _need(values.size == count * width, f"`{name}` needs {width} for each of {count} axes")
    _need(default == 0 or values.all(), f"`{name}` cannot be 0")
    return np.asarray(values.reshape(count, width).sum(1))


def _image(node: Node, rank: int = 4) -> Dims:
    dims = node.inputs[0].dims
    _need(len(dims) == rank, f"the input must have {rank} axes")
    return dims


def _slid(node: Node, window: Array, channels: int) -> list[Dims]:
    """The places that a window takes as it slides over the padded input."""
    dims, strides = node.inputs[0].dims, spatial(node, "stride")
    room = dims[1:-1] + spatial(node, "pad_amount", 0, 2) - (window - 1) * spatial(node, "dilation")
    _need(room.min() > 0, "its window is larger than the padded input")
    rounds_up = node.param("rounding_mode") == 1
    sizes = (room - 1 + rounds_up * (strides - 1)) // strides + 1
    return [(dims[0], *sizes.tolist(), channels)]


def _convolution(node: Node) -> list[Dims]:
    x, weight = _image(node, int(node.type[-2]) + 2), node.inputs[1].dims
    _need(len(weight) == len(x), f"the weight must have {len(x)} axes")
    window, groups = np.array(weight[:-2]), node.param("group", 1)
    _need(groups > 0, "`group` cannot be 0")
    if node.type.startswith("DepthWise"):
        _need(weight[-2] == 1 and x[-1] and weight[-1] % x[-1] == 0, "the weight does not fit")
        return _slid(node, window, weight[-1])
    is_transposed = node.type.startswith("Transpose")
    inputs = weight[-2] * (1 if is_transposed else groups)
    _need(x[-1] == inputs, f"the input has {x[-1]} channels, and the weight takes {inputs}")
    if not is_transposed:
        return _slid(node, window, weight[-1])
    sizes = (np.array(x[1:-1]) - 1) * spatial(node, "stride") + 1
    sizes += (window - 1) * spatial(node, "dilation") + spatial(node, "output_padding", 0)
    return [(x[0], *(sizes - spatial(node, "pad_amount", 0, 2)).tolist(), weight[-1] * groups)]


def _pool(node: Node) -> list[Dims]:
    channels = _image(node, int(node.type[-2]) + 2)[-1]
    (dims,) = _slid(node, spatial(node, "filter_size"), channels)
    # When rounding up, exporters differ on whether a last window that is all padding counts.
    given = node.outputs[0].dims
    is_near = len(given) == len(dims) and set(np.subtract(dims, given)) <= {0, 1}
    return [given if node.param("rounding_mode") == 1 and is_near and all(given) else dims]


def _as_given(node: Node) -> list[Dims]:
    """For the ops whose results' shapes are themselves what says what to do."""
    return [result.dims for result in node.outputs]


def _resize(node: Node) -> list[Dims]:
    dims, result = node.inputs[0].dims, node.outputs[0].dims
    _need(len(dims) == len(result), "the result must have as many axes as the input")
    if node.type != "Resize":
        is_both = node.param("align_corners") and node.param("half_pixel_centers")
        _need(not is_both, "`align_corners` and `half_pixel_centers` cannot both be set")
        return [(_image(node)[0], *result[1:3], dims[3])]
    return [result]


def _grid_sample(node: Node) -> list[Dims]:
    x, grid = (tensor.dims for tensor in node.inputs)
    _need(len(x) in (4, 5), "the input must have four axes or five")
    _need(len(grid) == len(x) and grid[-1] == len(x) - 2, "the grid does not fit the input")
    return [(x[0], *grid[1:-1], x[-1])]


def _blocks(node: Node) -> list[Dims]:
    batch, height, width, depth = _image(node)
    block, sizes = spatial(node, "block_size"), np.array([height, width])
    area, uses_batch = int(block.prod()), "Batch" in node.type
    if node.type.startswith("SpaceTo"):
        sizes, spare = np.divmod(sizes + spatial(node, "pad_amount", 0, 2), block)
        _need(not spare.any(), "the height and the width must be whole blocks")
        batch, depth = (batch * area, depth) if uses_batch else (batch, depth * area)
    else:
        _need((batch if uses_batch else depth) % area == 0, "the input must be whole blocks")
        sizes = sizes * block - spatial(node, "crops", 0, 2)
        batch, depth = (batch // area, depth) if uses_batch else (batch, depth // area)
    return [(batch, *sizes.tolist(), depth)]


def _grouped(node: Node, name: str) -> list[Dims]:
    dims, groups = node.inputs[0].dims, node.param(name)
    size = dims[_axis(node.param("axis", -1), dims)]
    _need(groups and size % groups == 0, f"{size} channels do not make {groups} groups")
    return [dims]


def _arg_extreme(node: Node) -> list[Dims]:
    dims = node.inputs[0].dims
    axis = _axis(node.param("axis"), dims)
    return [(*dims[:axis], *[1] * bool(node.param("keep_dims")), *dims[axis + 1 :])]


def _inserted(node: Node, size: int) -> list[Dims]:
    dims = node.inputs[0].dims
    _need(all(part.dims == dims for part in node.inputs), "the parts must have one shape")
    axis = _axis(node.param("axis", -1), (*dims, size))
    return [(*dims[:axis], size, *dims[axis:])]


def _unpack(node: Node) -> list[Dims]:
    dims = node.inputs[0].dims
    axis = _axis(node.param("axis"), dims)
    _need(dims[axis] == len(node.outputs), f"it gives {dims[axis]} results")
    return [(*dims[:axis], *dims[axis + 1 :])] * dims[axis]


def _by_elements(node: Node) -> list[Dims]:
    data, indices, *updates = (tensor.dims for tensor in node.inputs)
    _axis(node.param("axis", 0), data)
    _need(len(indices) == len(data), "the indices must have as many axes as the input")
    _need(updates in ([], [indices]), "the updates must have the indices' shape")
    return [data if updates else indices]


def _gather_nd(node: Node) -> list[Dims]:
    table, indices = (tensor.dims for tensor in node.inputs)
    _need(indices, "the indices need an axis")
    named = node.param("batch_dims", 0) + indices[-1]
    _need(named <= len(table), "an index names more axes than the table has")
    return [(*indices[:-1], *table[named:])]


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
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(POOLS, _pool),
    **dict.fromkeys(RESIZES, _resize),
    "GridSample": _grid_sample,
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth", "BatchToSpace", "SpaceToBatch"), _blocks),
    "ChannelShuffle": lambda node: _grouped(node, "num_groups"),
    "GroupNorm": lambda node: _grouped(node, "group"),
    **dict.fromkeys(("Batchnorm", "InstanceNorm", "L2Norm", "Lrn", "Inverse"), _along_axes),
    **dict.fromkeys(("CumulativeSum", "MaskedSoftmax", "RotaryEmbedding"), _along_axes),
    **dict.fromkeys(("Argmax", "Argmin"), _arg_extreme),
    **dict.fromkeys(("ReduceProd", "ReduceSumSquare"), _reduce),
    "Moments": lambda node: _reduce(node) * 2,
    **dict.fromkeys(("ExpandDims", "Squeeze"), _reshape),
    "Pack": lambda node: _inserted(node, len(node.inputs)),
    "OneHot": lambda node: _inserted(node, node.param("depth")),
    "UnPack": _unpack,
    **dict.fromkeys(("GatherElements", "ScatterElements"), _by_elements),
    "GatherNd": _gather_nd,
    **dict.fromkeys(("NonZero", "Shape", "Stft", "Buffer", "Lstm", "Gru"), _as_given),
    **dict.fromkeys(("RandomUniformLike", "RandomNormalLike", "Im2Col", "Col2Im"), _as_given),
    **dict.fromkeys(("ExtractPatches", "ExtractGlimpse", "ImageProjectionTransform"), _as_given),
    **dict.fromkeys(("RoiAlign", "CropAndResize", "HeatMapMaxKeyPoint"), _as_given),
    **dict.fromkeys(("NonMaxSuppression", "MultiClassNms", "CombinedNms"), _as_given),
    **dict.fromkeys(("DetectionOutput", "GroupQueryAttention"), _as_given),
    "ElementWiseMux": lambda node: [node.inputs[1].dims],
    **dict.fromkeys(("ConstantOfShape", "ArgbToRgb", "BatchPermutation"), _as_given),
    "Correlation1D": _as_given,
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
        has_one_axis = node.type.endswith("1d") or node.type == "Buffer"
        is_list = name in _LIST_PARAMS and (name == "pad_amount" or not has_one_axis)
        kind = "a list of whole numbers" if is_list else "a single value"
        is_right = isinstance(value, Scalar) != is_list and not (is_list and value.dtype.is_float)
        _need(is_right or name in _FLOAT_LIST_PARAMS, f"`{name}` must be {kind}")
    for name, modes in MODES.get(node.type, {}).items():
        number = node.param(name, 0)
        _need(number in range(len(modes)), f"`{name}` is {number}, not 0 to {len(modes) - 1}")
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
