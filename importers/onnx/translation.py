"""The QNN node that ONNX Runtime's provider makes of a unit, less the reshapes around it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from npuc.dialects.encodings import PerAxis
from npuc.dialects.qnn.builder import make_node
from npuc.dialects.qnn.graph import Node, Role, Tensor
from npuc.dialects.qnn.op_table import MODES, NEURONS
from npuc.dialects.qnn.shapes import malformation
from npuc.importers.onnx.tensors import UnmodelledError, codes, permuted, tensor_of
from npuc.importers.onnx.units import DEQUANTIZE, QUANTIZE, Unit
from npuc.ir.weights import from_array

_ELEMENTWISE = {
    **{name: name for name in ("Abs", "Add", "And", "Asin", "Atan", "Ceil", "Cos", "Equal", "Exp")},
    **{name: name for name in ("Floor", "Greater", "Less", "Log", "Neg", "Not", "Or", "Round")},
    **{"Sign": "Sign", "Sin": "Sin", "Xor": "Xor", "Sub": "Subtract", "Mul": "Multiply"},
    **{"Div": "Divide", "Pow": "Power", "Max": "Maximum", "Min": "Minimum", "Where": "Select"},
    **{"GreaterOrEqual": "GreaterEqual", "LessOrEqual": "LessEqual", "Sqrt": "SquareRoot"},
}
SAME_OPERANDS = {
    **{onnx: f"ElementWise{qnn}" for onnx, qnn in _ELEMENTWISE.items()},
    **{name: name for name in ("Relu", "Sigmoid", "Tanh", "Gelu", "HardSwish", "Cast")},
    **{"PRelu": "Prelu", "IsNaN": "IsNan"},
}
"""The ops that differ only in name, ONNX's first."""
PAD_SCHEMES = ("constant", "symmetric", "reflect", "edge")


@attrs.frozen
class Translation:
    """`orders` has, by tensor, the order in which QNN holds its ONNX axes.

    If a tensor's shape is another `view` of it still, only the node's types may be changed.
    """

    unit: Unit
    node: Node
    orders: dict[str, Sequence[int]]
    is_view: bool


class _Draft:
    def __init__(self, unit: Unit, with_data: bool) -> None:
        self.unit, self.setting, self._with_data = unit, unit.setting, with_data
        self.op, self.is_view = unit.node.op_type, False
        self.orders: dict[str, Sequence[int]] = {}

    def operands(self, count: int | None = None) -> list[Tensor]:
        names = filter(None, self.unit.node.input[:count])
        return [tensor_of(self.unit, name, self._with_data) for name in names]

    def results(self) -> list[Tensor]:
        return [tensor_of(self.unit, name, False) for name in self.unit.node.output if name]

    @property
    def rank(self) -> int:
        return len(self.unit.values.shape(self.unit.node.input[0]) or (1,))

    def axis(self, default: int) -> int:
        return int(self.setting("axis", default)) % self.rank

    def node(self, op: str, count: int | None = 1, **params: Any) -> Node:
        return make_node(op, self.operands(count), *self.results(), **params)

    def turned(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        self.orders[tensor.name] = order
        return permuted(tensor, order)

    def viewed(self, tensor: Tensor, dims: Sequence[int]) -> Tensor:
        self.is_view |= tuple(dims) != tensor.dims
        encoding = tensor.encoding
        if isinstance(encoding, PerAxis):
            axis = max(0, encoding.axis + len(dims) - len(tensor.dims))
            encoding = attrs.evolve(encoding, axis=axis)
        return attrs.evolve(tensor, dims=tuple(dims), encoding=encoding)

    def image(self, tensor: Tensor) -> Tensor:
        """With its channels last. A line of values is an image of one row."""
        if (rank := len(tensor.dims)) < 3:
            return tensor
        image = self.turned(tensor, [0, *range(2, rank), 1])
        return self.viewed(image, (image.dims[0], 1, *image.dims[1:])) if rank == 3 else image

    def on_images(self, op: str, others: Sequence[Tensor] = (), **params: Any) -> Node:
        x, result = self.image(self.operands(1)[0]), self.image(self.results()[0])
        return make_node(op, [x, *others], result, **params)


def _window(draft: _Draft, window: Sequence[int], is_transposed: bool = False) -> dict[str, Any]:
    count, sizes = len(window), (draft.operands(1)[0].dims[2:], draft.results()[0].dims[2:])
    strides, dilations = (draft.setting(name, [1] * count) for name in ("strides", "dilations"))
    pads = np.reshape(draft.setting("pads", [0] * 2 * count), (2, count)).T
    if (mode := draft.setting("auto_pad", "")).startswith("SAME") or draft.setting("output_shape"):
        large, small = sizes[::-1] if is_transposed else sizes
        spans = (np.array(window) - 1) * dilations + 1 + draft.setting("output_padding", 0)
        total = np.maximum((np.array(small) - 1) * strides + spans - large, 0)
        pads = np.stack([total // 2, total - total // 2][:: 1 if mode == "SAME_UPPER" else -1], 1)
    row = [1] * (count == 1)
    params = {"stride": row + strides, "pad_amount": [[0, 0]] * len(row) + pads.tolist()}
    return params | {"dilation": row + dilations if max(dilations) > 1 else None}


def _convolution(draft: _Draft) -> Node:
    x, weight, *bias = draft.operands()
    rank, groups, is_transposed = len(x.dims), draft.setting("group", 1), draft.op != "Conv"
    params = _window(draft, weight.dims[2:], is_transposed) | {"group": groups}
    weight = draft.turned(weight, [*range(2, rank), *((0, 1) if is_transposed else (1, 0))])
    weight = draft.viewed(weight, (1, *weight.dims)) if rank == 3 else weight
    op = f"{'Transpose' * is_transposed}Conv{max(2, rank - 2)}d"
    if is_transposed:
        params["output_padding"] = [0] * (rank == 3) + draft.setting(
            "output_padding", [0] * (rank - 2)
        )
    elif op == "Conv2d" and groups == x.dims[1] == weight.dims[-1] > 1:
        op, params["group"] = "DepthWiseConv2d", None
    if rank > 5:
        raise UnmodelledError
    return draft.on_images(op, [weight, *bias], **params)


def _pool(draft: _Draft) -> Node:
    sizes = draft.operands(1)[0].dims[2:]
    window = list(draft.setting("kernel_shape", sizes))
    params = _window(draft, window) | {"filter_size": [1] * (len(window) == 1) + window}
    if params.pop("dilation") or len(draft.results()) > 1 or not 0 < len(window) <= 3:
        raise UnmodelledError
    params["rounding_mode"] = draft.setting("ceil_mode") or None
    if "Average" in draft.op:
        params["count_pad_for_edges"] = bool(draft.setting("count_include_pad"))
    return draft.on_images(
        f"Pool{'Max' if 'Max' in draft.op else 'Avg'}{max(2, len(window))}d", (), **params
    )


def _mode(draft: _Draft, op: str, param: str, name: str) -> int:
    if name not in MODES[op][param]:
        raise UnmodelledError
    return MODES[op][param].index(name)


def _resize(draft: _Draft) -> Node:
    mode = draft.setting("mode", "nearest")
    names = {
        "interpolation_mode": mode,
        "transformation_mode": draft.setting("coordinate_transformation_mode", "half_pixel"),
        **(
            {"nearest_mode": draft.setting("nearest_mode", "round_prefer_floor")}
            if mode == "nearest"
            else {}
        ),
    }
    is_cubic = mode == "cubic" and draft.setting("cubic_coeff_a", -0.75) != -0.75
    before, after = draft.operands(1)[0].dims, draft.results()[0].dims
    # QNN takes its factors from the two shapes.
    scales = draft.setting("scales", [], 2)
    axes = draft.setting("axes", range(len(scales)))
    is_even = all(abs(before[a] * s - after[a]) < 1e-3 for a, s in zip(axes, scales, strict=False))
    is_even &= draft.setting("keep_aspect_ratio_policy", "stretch") == "stretch"
    if draft.setting("antialias") or draft.setting("exclude_outside") or is_cubic or not is_even:
        raise UnmodelledError
    params = {param: _mode(draft, "Resize", param, name) for param, name in names.items()}
    return draft.on_images("Resize", (), **params)


def _grid_sample(draft: _Draft) -> Node:
    mode = {"linear": "bilinear"}.get(name := draft.setting("mode", "linear"), name)
    return draft.on_images(
        "GridSample",
        draft.operands()[1:],
        align_corners=bool(draft.setting("align_corners")),
        mode=_mode(draft, "GridSample", "mode", mode),
        padding_mode=_mode(
            draft, "GridSample", "padding_mode", draft.setting("padding_mode", "zeros")
        ),
    )


def _blocks(draft: _Draft) -> Node:
    mode = _mode(draft, draft.op, "mode", draft.setting("mode", "DCR").lower())
    return draft.on_images(draft.op, block_size=[draft.setting("blocksize")] * 2, mode=mode)


def _matmul(draft: _Draft) -> Node:
    (x, weight), (result,) = draft.operands(), draft.results()
    if min(len(x.dims), len(weight.dims)) < 2:
        raise UnmodelledError
    if weight.role is not Role.CONSTANT or len(weight.dims) > 2:
        return draft.node("MatMul", 2)
    rows = math.prod(x.dims[:-1])
    x, result = (draft.viewed(each, (rows, each.dims[-1])) for each in (x, result))
    return make_node("FullyConnected", [x, draft.turned(weight, [1, 0])], result)


def _gemm(draft: _Draft) -> Node:
    x, weight, *bias = draft.operands()
    weight = weight if draft.setting("transB") else draft.turned(weight, [1, 0])
    is_plain = draft.setting("alpha", 1) == draft.setting("beta", 1) == 1
    if not is_plain or draft.setting("transA") or any(t.size != weight.dims[0] for t in bias):
        raise UnmodelledError
    bias = [draft.viewed(each, weight.dims[:1]) for each in bias]
    return make_node("FullyConnected", [x, weight, *bias], *draft.results())


def _norm(draft: _Draft) -> Node:
    op = "LayerNorm" if draft.op == "LayerNormalization" else "RmsNorm"
    axes, epsilon = [*range(draft.axis(-1), draft.rank)], draft.setting("epsilon", 1e-5)
    if len(draft.results()) > 1:
        raise UnmodelledError
    return draft.node(op, 3, axes=axes, epsilon=epsilon)


def _reduce(draft: _Draft) -> Node:
    if not (given := draft.setting("axes", [], 1)) and draft.setting("noop_with_empty_axes"):
        return draft.node("Reshape")
    axes = sorted(axis % draft.rank for axis in given or range(draft.rank))
    return draft.node(draft.op, axes=axes, keep_dims=bool(draft.setting("keepdims", 1)))


def _slice(draft: _Draft) -> Node:
    dims, starts = draft.operands(1)[0].dims, draft.setting("starts", operand=1)
    ends, axes = draft.setting("ends", operand=2), draft.setting("axes", range(len(starts)), 3)
    ranges, steps = [[0, size, 1] for size in dims], draft.setting("steps", [1] * len(starts), 4)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        ranges[axis] = list(slice(start, end, step).indices(dims[axis]))
    return draft.node("StridedSlice", ranges=ranges)


def _split(draft: _Draft) -> Node:
    axis = draft.axis(0)
    cuts = np.cumsum([result.dims[axis] for result in draft.results()[:-1]], dtype=int).tolist()
    return draft.node("Split", axis=axis, split_index=cuts) if cuts else draft.node("Reshape")


def _pad(draft: _Draft) -> Node:
    pads, mode = (
        np.reshape(draft.setting("pads", operand=1), (2, -1)).T,
        draft.setting("mode", "constant"),
    )
    if mode not in PAD_SCHEMES or pads.min() < 0 or draft.setting("axes", None, 3):
        raise UnmodelledError
    value = float(np.ravel(draft.setting("value", 0, 2))[0]) or None
    scheme = PAD_SCHEMES.index(mode)
    return draft.node("Pad", scheme=scheme, pad_amount=pads.tolist(), pad_constant_value=value)


def _clip(draft: _Draft) -> Node:
    low, high = (
        float(np.ravel(draft.setting(*given))[0]) for given in (("min", -3e38, 1), ("max", 3e38, 2))
    )
    return draft.node("ReluMinMax", min_value=low, max_value=high)


def _gather(draft: _Draft) -> Node:
    node = draft.node("Gather", 2, axis=(axis := draft.axis(0)))
    (table, indices), (result,) = node.inputs, node.outputs
    dims = (*table.dims[:axis], *indices.dims, *table.dims[axis + 1 :])
    if indices.data and (places := indices.data.read()).min(initial=0) < 0:
        indices = attrs.evolve(indices, data=from_array(places % table.dims[axis]))
    return attrs.evolve(node, inputs=(table, indices), outputs=(draft.viewed(result, dims),))


def _arg_extreme(draft: _Draft) -> Node:
    if draft.setting("select_last_index"):
        raise UnmodelledError
    keeps = bool(draft.setting("keepdims", 1))
    return draft.node(draft.op.title(), axis=draft.axis(0), keep_dims=keeps)


def _top_k(draft: _Draft) -> Node:
    if draft.axis(-1) != draft.rank - 1:
        raise UnmodelledError
    largest = bool(draft.setting("largest", 1))
    return draft.node("TopK", k=draft.setting("k", operand=1)[0], largest=largest)


def _lrn(draft: _Draft) -> Node:
    if (size := draft.setting("size")) % 2 == 0:
        raise UnmodelledError
    alpha, beta = draft.setting("alpha", 1e-4) / size, draft.setting("beta", 0.75)
    return draft.on_images(
        "Lrn", radius=size // 2, alpha=alpha, beta=beta, bias=draft.setting("bias", 1.0)
    )


def _edge(draft: _Draft) -> Node:
    unit, node = draft.unit, draft.unit.node
    if draft.op == DEQUANTIZE:
        return make_node(
            "Dequantize", [codes(node.input[0], node, unit.values, True)], *draft.results()
        )
    result = codes(node.output[0], node, unit.values, False)
    return make_node("Convert" if unit.is_quantized else "Quantize", draft.operands(1), result)


def _activation(draft: _Draft, **defaults: float) -> Node:
    given = {name: draft.setting(name, default) for name, default in defaults.items()}
    return draft.node("ElementWiseNeuron", operation=NEURONS.index(draft.op), **given)


def _channel_norm(op: str, **params: Any) -> Callable[[_Draft], Node]:
    return lambda draft: draft.on_images(
        op, draft.operands(3)[1:], **{qnn: draft.setting(*onnx) for qnn, onnx in params.items()}
    )


_EPSILON = ("epsilon", 1e-5)
_TRANSLATORS: dict[str, Callable[[_Draft], Node]] = {
    **dict.fromkeys(SAME_OPERANDS, lambda d: d.node(SAME_OPERANDS[d.op], None)),
    **dict.fromkeys((QUANTIZE, DEQUANTIZE), _edge),
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), _pool),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _blocks),
    **dict.fromkeys(
        ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), _norm
    ),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceProd"), _reduce),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda d: d.node("Reshape")),
    **dict.fromkeys(("Softmax", "LogSoftmax"), lambda d: d.node(d.op, axis=d.axis(-1))),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    "Resize": _resize,
    "GridSample": _grid_sample,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "Clip": _clip,
    "Gather": _gather,
    "Elu": lambda d: _activation(d, alpha=1.0),
    "HardSigmoid": lambda d: _activation(d, alpha=0.2, beta=0.5),
    "Softplus": _activation,
    "BatchNormalization": _channel_norm("Batchnorm"),
    "InstanceNormalization": _channel_norm("InstanceNorm", epsilon=_EPSILON),
    "GroupNormalization": _channel_norm("GroupNorm", epsilon=_EPSILON, group=("num_groups",)),
    "LRN": _lrn,
    "Concat": lambda d: d.node("Concat", None, axis=d.axis(0)),
    "Transpose": lambda d: d.node("Transpose", perm=d.setting("perm", [*range(d.rank)][::-1])),
    "Tile": lambda d: d.node("Tile", multiples=d.setting("repeats", operand=1)),
    "GatherElements": lambda d: d.node("GatherElements", 2, axis=d.axis(0)),
    "GatherND": lambda d: d.node("GatherNd", 2, batch_dims=d.setting("batch_dims", 0)),
    "ScatterND": lambda d: d.node(
        "ScatterNd", 3, reduction=_mode(d, "ScatterNd", "reduction", d.setting("reduction", "none"))
    ),
    "ScatterElements": lambda d: d.node(
        d.op,
        3,
        axis=d.axis(0),
        reduction=_mode(d, d.op, "reduction", d.setting("reduction", "none")),
    ),
    "CumSum": lambda d: d.node(
        "CumulativeSum",
        axis=int(np.ravel(d.setting("axis", operand=1))[0]) % d.rank,
        exclusive=bool(d.setting("exclusive")),
        reverse=bool(d.setting("reverse")),
    ),
    "TopK": _top_k,
}
KNOWN_OPS = frozenset(_TRANSLATORS)


def translate(unit: Unit, with_data: bool = False) -> Translation | None:
    """None if npuc cannot tell. Only `with_data` does a large constant get its values."""
    draft, translator = _Draft(unit, with_data), _TRANSLATORS.get(unit.node.op_type)
    if translator is None or unit.open_sized:
        return None
    try:
        node = attrs.evolve(translator(draft), name=unit.node.name)
    except UnmodelledError:
        return None
    is_empty = any(not tensor.size for tensor in (*node.inputs, *node.outputs))
    if is_empty or malformation(node):
        return None
    return Translation(unit, node, draft.orders, draft.is_view)
