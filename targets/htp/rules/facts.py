"""What the rules may ask about a node: named facts, each with one of a few values.

A node's tensors are its slots: `in0`, `in1`, `in2` and `out`. A fact about one is named like
`in1.offset`. A fact that does not apply is left out, and no condition on it holds.
"""

import math
import sys
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from npuc.dialects.encodings import Blockwise, Encoding, PerAxis, PerTensor
from npuc.dialects.qnn.graph import DataType, Graph, Node, Role, Tensor
from npuc.dialects.qnn.op_table import (
    CONVOLUTIONS,
    FAMILIES,
    MODES,
    POOLS,
    REDUCTIONS,
    RESIZES,
    SPECS,
    operation_of,
)
from npuc.dialects.qnn.shapes import spatial
from npuc.ir.arrays import Array
from npuc.targets.socs import Soc

Value: TypeAlias = str | int
Facts: TypeAlias = dict[str, Value]

PRODUCTS = ("MatMul", "FullyConnected", *CONVOLUTIONS)
NORMS = ("RmsNorm", "LayerNorm")
CHANNEL_NORMS = ("Batchnorm", "InstanceNorm", "GroupNorm")
WEIGHTED = (*PRODUCTS, *NORMS, *CHANNEL_NORMS, "Prelu", "Lstm", "Gru")
"""The ops whose later operands are, as a rule, constants."""
JOINS = ("Concat", "Pack")
# The parameters that are on or off, with their defaults.
_SWITCHES = {
    **dict.fromkeys(("count_pad_for_edges", "align_corners", "half_pixel_centers"), False),
    **dict.fromkeys(("exclude_outside", "antialias", "exclusive", "reverse", "aligned"), False),
    **dict.fromkeys(("interleaved", "linear_before_reset", "use_bg_in_nms"), False),
    **dict.fromkeys(("largest", "normalize_variance", "time_major", "onesided"), True),
    **dict.fromkeys(("centered", "normalized", "share_location", "output_background"), True),
}
FIRST_BY_DEFAULT = ("Gather", "Split", "GatherElements", "ScatterElements", "L2Norm")
_SPANS = {1.0: "1", 2.0: "2"}
ALL_FIT = 1 << 20

TYPE_NAMES: Mapping[DataType, str] = {
    dtype: dtype.name.lower().replace("u", "ui")
    if not dtype.is_quantized
    else dtype.name[1:].lower()
    for dtype in DataType
}
"""As the IR spells them: `u16` and `s8` are quantized, and `ui8` and `i32` are plain integers."""
TYPES_BY_NAME = {name: dtype for dtype, name in TYPE_NAMES.items()}
_KINDS = ("integer", "integer", "float", "signed", "unsigned", "bool")


@attrs.frozen
class Neighbours:
    """For each tensor of a graph, the op that makes it and the first that reads it.

    The backend sees through Reshapes, and so does this: a reshaped input has no maker.
    """

    makers: Mapping[str, str | None] = attrs.Factory(dict)
    readers: Mapping[str, str | None] = attrs.Factory(dict)

    @staticmethod
    def of(graph: Graph) -> "Neighbours":
        return Neighbours().around(graph.nodes)

    def around(self, nodes: Sequence[Node]) -> "Neighbours":
        """The neighbours once these nodes have been put in."""
        makers: dict[str, str | None] = {}
        readers: dict[str, str | None] = {}
        named = [(operation_of(node), node) for node in nodes]
        for op, node in named:
            for tensor in node.outputs:
                makers[tensor.name] = op
                if op == "Reshape" and node.inputs:
                    source = node.inputs[0].name
                    makers[tensor.name] = makers.get(source, self.makers.get(source))
        for op, node in reversed(named):
            for tensor in node.inputs:
                readers[tensor.name] = op
                if op == "Reshape" and node.outputs:
                    result = node.outputs[0].name
                    readers[tensor.name] = readers.get(result, self.readers.get(result))
        if not self.makers and not self.readers:
            return Neighbours(makers, readers)
        return Neighbours(ChainMap(makers, self.makers), ChainMap(readers, self.readers))  # type: ignore[arg-type]


def variant_of(node: Node) -> str:
    """The node's type, or for a family's member both names: `ElementWiseNeuron.Sigmoid`."""
    return f"{node.type}.{operation_of(node)}" if node.type in FAMILIES else node.type


def slots(node: Node) -> dict[str, Tensor]:
    """The tensors that rules look at. Of Concat's many parts, `in1` is the one least like `in0`."""
    inputs = [tensor for tensor in node.inputs if tensor.role is not Role.ABSENT]
    if node.type in JOINS:

        def oddness(part: Tensor) -> tuple[bool, ...]:
            is_plain = isinstance(part.encoding, PerTensor | None)
            return part.dtype != inputs[0].dtype, not is_plain, part.encoding != inputs[0].encoding

        inputs = [inputs[0], max(inputs[1:] or inputs, key=oddness)]
    found = {f"in{index}": tensor for index, tensor in enumerate(inputs[:3])}
    if node.type == "Reshape":
        found.pop("in1", None)
    return found | {"out": node.outputs[0]}


def signature(node: Node) -> tuple[str, ...]:
    """The types of the slots, and of TopK's indices."""
    indices = node.outputs[1:] if node.type == "TopK" else ()
    return tuple(TYPE_NAMES[tensor.dtype] for tensor in (*slots(node).values(), *indices))


def centre(dtype: DataType) -> int:
    """The offset that puts zero in the middle of the codes."""
    return -(1 << dtype.bits - 1) if dtype.numpy.kind == "u" else 0


def channel_axis(node: Node, slot: str, rank: int) -> int:
    """The axis along which a weight holds its op's output channels."""
    if slot == "in1" and node.type == "FullyConnected":
        return 0
    return rank - (2 if slot == "in1" and node.param("transpose_in1") else 1)


def has_bad_scale(tensor: Tensor) -> bool:
    return isinstance(tensor.encoding, PerTensor) and not 0 <= tensor.encoding.scale < math.inf


def _span(tensor: Tensor) -> str:
    """The width of a result's range, if it is one that the HTP fixes for some activations."""
    assert isinstance(tensor.encoding, PerTensor)
    return _SPANS.get(tensor.encoding.scale * (1 << 8 * tensor.dtype.numpy.itemsize), "other")


def _kept(encoding: PerTensor, result: Encoding | None) -> tuple[bool, bool]:
    """Whether the result has the same scale, and the same offset."""
    if not isinstance(result, PerTensor):
        return False, False
    return encoding.scale == result.scale, encoding.offset == result.offset


def encoding_class(tensor: Tensor, result: Encoding | None) -> Hashable:
    """All of a tensor's encoding that the facts depend on."""
    encoding = tensor.encoding
    if isinstance(encoding, PerTensor):
        offset = encoding.offset if encoding.offset in (0, -128, -32768, -(2**31)) else None
        return offset, _span(tensor), _kept(encoding, result), has_bad_scale(tensor)
    if isinstance(encoding, PerAxis):
        return "channels", encoding.axis, encoding.bits
    return encoding and (encoding.axis, encoding.blocks)


def _yes(condition: object) -> str:
    return "yes" if condition else "no"


def _encoding_facts(node: Node, slot: str, tensor: Tensor) -> Iterator[tuple[str, Value]]:
    encoding = tensor.encoding
    if isinstance(encoding, PerTensor):
        yield "encoding", "per-tensor"
        yield "centred", _yes(encoding.offset == centre(tensor.dtype))
        yield "zero_offset", _yes(encoding.offset == 0)
    elif encoding is not None:
        is_narrow = isinstance(encoding, PerAxis) and encoding.bits
        kind = "narrow" if is_narrow else "per-channel" if isinstance(encoding, PerAxis) else "lpbq"
        yield "encoding", kind
        yield "along_outputs", _yes(encoding.axis == channel_axis(node, slot, len(tensor.dims)))
        if isinstance(encoding, Blockwise):
            inputs = tensor.size // max(1, tensor.dims[encoding.axis])
            block, spare = divmod(inputs, encoding.blocks)
            yield "block", str(block) if not spare and block in (16, 32, 64, 128) else "other"
    elif tensor.dtype.is_quantized:
        yield "encoding", "missing"


def _slot_facts(
    node: Node, slot: str, tensor: Tensor, neighbours: Neighbours
) -> Iterator[tuple[str, Value]]:
    yield "type", TYPE_NAMES[tensor.dtype]
    yield "kind", _KINDS[tensor.dtype >> 8]
    yield "bits", tensor.dtype.bits
    yield "rank", len(tensor.dims)
    yield "scalar", _yes(tensor.size == 1)
    yield from _encoding_facts(node, slot, tensor)
    if slot == "out":
        yield "reader", neighbours.readers.get(tensor.name) or "none"
        if isinstance(tensor.encoding, PerTensor):
            yield "span", _span(tensor)
        return
    maker = neighbours.makers.get(tensor.name)
    yield "source", "constant" if tensor.role is Role.CONSTANT else "computed" if maker else "input"
    yield "maker", maker or "none"
    result = node.outputs[0]
    yield "retyped", _yes(tensor.dtype is not result.dtype)
    if isinstance(tensor.encoding, PerTensor) and result.encoding:
        same_scale, same_offset = _kept(tensor.encoding, result.encoding)
        yield "recoded", _yes(not (same_scale and same_offset))
        yield "same_offset", _yes(same_offset)
    if node.type.startswith("ElementWise") and len(node.inputs) > 1:
        yield "broadcast", _yes(tensor.size != result.size)


def _axes_facts(node: Node) -> Facts:
    rank = len(node.inputs[0].dims)
    given = node.param("axes", node.param("axis", 0 if node.type in FIRST_BY_DEFAULT else -1))
    axes = sorted(axis % max(1, rank) for axis in np.ravel(given).tolist())
    facts = _position_facts(axes, rank)
    if node.type in NORMS and len(node.inputs) > 1:
        facts["in1.matches_axes"] = _yes(len(node.inputs[1].dims) == len(axes))
    if "keep_dims" in SPECS[node.type].param_names:
        facts["keep_dims"] = _yes(node.param("keep_dims"))
    if node.type in ("Softmax", "LogSoftmax", "L2Norm", "ChannelShuffle", "OneHot"):
        facts["axis_given"] = _yes("axis" in node.params)
        facts["scaled"] = _yes(node.param("beta", 1) != 1)
    if node.type == "Gather":
        facts["in1.size"] = node.inputs[1].size
        facts["negative_axis"] = _yes(given < 0)
    return facts


def _position_facts(axes: list[int], rank: int) -> Facts:
    return {
        "axes": len(axes),
        "last_axis": _yes(rank - 1 in axes),
        "first_axis": _yes(0 in axes),
        "axis_depth": rank - 1 - min(axes, default=rank - 1),
    }


def _product_facts(node: Node) -> Facts:
    x, weight, result = node.inputs[0], node.inputs[1], node.outputs[0]
    facts: Facts = {"columns": result.dims[-1], "columns_aligned": _yes(result.dims[-1] % 32 == 0)}
    if node.type == "MatMul":
        flipped = node.param("transpose_in0")
        facts["transpose_in0"] = _yes(flipped)
        facts["transpose_in1"] = _yes(node.param("transpose_in1"))
        facts["in1.batched"] = _yes(math.prod(weight.dims[:-2]) > 1)
        facts["in1.heads"] = _yes(math.prod(weight.dims[-3:-2]) > 1)
        facts["in1.groups"] = _yes(math.prod(weight.dims[-4:-3]) > 1)
        for slot, operand in (("in0", x), ("in1", weight)):
            for name, end in (("broadcast", -2), ("fifth_broadcast", -4)):
                own, whole = math.prod(operand.dims[:end]), math.prod(result.dims[:end])
                facts[f"{slot}.{name}"] = _yes(own < whole)
        facts["rows_by_eight"] = _yes(result.dims[-2] % 8 == 0)
        facts["ranks_equal"] = _yes(len(x.dims) == len(weight.dims))
        facts["inner"] = x.dims[-2 if flipped else -1]
    elif node.type == "FullyConnected":
        facts["keep_dims"] = _yes(node.param("keep_dims"))
    else:
        groups = x.dims[-1] if node.type.startswith("DepthWise") else node.param("group", 1)
        facts["grouped"] = _yes(groups > 1)
        facts["depthwise"] = _yes(groups == x.dims[-1])
        facts["channels_kept"] = _yes(result.dims[-1] == x.dims[-1])
        facts |= _window_facts(node, np.array(weight.dims[:-2]))
    return facts


def _window_facts(node: Node, window: Array) -> Facts:
    strides, dilations = spatial(node, "stride"), spatial(node, "dilation")
    pads = np.reshape(node.param("pad_amount"), (-1, 2)).max(1)
    facts: Facts = {
        "pointwise": _yes(window.max() == 1),
        "window": int(window.max()),
        "window_square": _yes(np.ptp(window) == 0),
        "window_covers": _yes((window >= node.inputs[0].dims[1:-1]).all()),
        "strided": _yes(strides[-2:].max() > 1),
        "stride": int(strides.max()),
        "strides_equal": _yes(np.ptp(strides) == 0),
        "stride_over_window": _yes((strides > window).any()),
        "dilated": _yes(dilations.max() > 1),
        "dilation_is_stride": _yes((dilations == strides).all()),
        "padded": _yes(pads.any()),
        "pad_over_window": _yes((pads >= (window - 1) * dilations + 1).any()),
    }
    if len(window) == 3:
        facts["depth_strided"] = _yes(strides[0] > 1)
        facts["depth_dilated"] = _yes(dilations[0] > 1)
    if node.type.startswith("Transpose"):
        facts["output_padded"] = _yes(spatial(node, "output_padding", 0).any())
    return facts


def _resize_facts(node: Node) -> Facts:
    pairs = list(zip(node.inputs[0].dims, node.outputs[0].dims, strict=True))
    axes = [axis for axis, (before, after) in enumerate(pairs) if before != after]
    return _position_facts(axes, len(pairs)) | {
        "reduces": _yes(any(after < before for before, after in pairs)),
        "whole_factor": _yes(all(after % before == 0 for before, after in pairs)),
    }


def _block_facts(node: Node) -> Facts:
    block = spatial(node, "block_size")
    edges = spatial(node, "pad_amount", 0, 2) + spatial(node, "crops", 0, 2)
    return {
        "window": int(block.max()),
        "window_square": _yes(np.ptp(block) == 0),
        "padded": _yes(edges.any()),
    }


def _index_facts(node: Node) -> Facts:
    depth = node.inputs[1].dims[-1]
    return {"index_depth": depth, "batch_dims": node.param("batch_dims", 0)}


def _mode_facts(node: Node) -> Facts:
    """Facts with their parameters' own names. A mode that is left out is `unset`."""
    facts: Facts = {
        name: _yes(node.param(name, _SWITCHES[name]))
        for name in SPECS[node.type].param_names
        if name in _SWITCHES
    }
    for name, modes in MODES.get(node.type, {}).items():
        is_unset = name == "nearest_mode" and name not in node.params
        facts[name] = "unset" if is_unset else modes[int(node.param(name, 0))]
    return facts


def _along(
    is_changed: Callable[[Any, int], Any], param: str, width: int
) -> Callable[[Node], Facts]:
    def facts(node: Node) -> Facts:
        dims = node.inputs[0].dims
        rows = np.reshape(node.param(param), (-1, width)).tolist()
        axes = [axis for axis, size in enumerate(dims) if is_changed(rows[axis], size)]
        extra: Facts = {}
        if node.type == "Pad":
            extra["scheme"] = str(node.param("scheme"))
        elif node.type == "StridedSlice":
            extra["strided"] = _yes(any(row[2] != 1 for row in rows))
            extra["shrinks"] = _yes(node.param("shrink_axes"))
        return _position_facts(axes, len(dims)) | extra

    return facts


def _transpose_facts(node: Node) -> Facts:
    order = np.ravel(node.param("perm")).tolist()
    return _position_facts([axis for axis, came in enumerate(order) if came != axis], len(order))


_OP_FACTS: dict[str, Callable[[Node], Facts]] = {
    **dict.fromkeys(PRODUCTS, _product_facts),
    **dict.fromkeys((*NORMS, *REDUCTIONS, "Softmax", "LogSoftmax"), _axes_facts),
    **dict.fromkeys((*FIRST_BY_DEFAULT, *JOINS, "UnPack", "Argmax", "Argmin"), _axes_facts),
    **dict.fromkeys(("CumulativeSum", "ChannelShuffle", "OneHot", "ReduceSumSquare"), _axes_facts),
    **dict.fromkeys(POOLS, lambda node: _window_facts(node, spatial(node, "filter_size"))),
    **dict.fromkeys(RESIZES, _resize_facts),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth", "BatchToSpace", "SpaceToBatch"), _block_facts),
    **dict.fromkeys(("ScatterNd", "GatherNd"), _index_facts),
    "Prelu": lambda node: {"in1.per_channel": _yes(math.prod(node.inputs[1].dims[:-1]) == 1)},
    "StridedSlice": _along(lambda row, size: row != [0, size, 1], "ranges", 3),
    "Tile": _along(lambda row, _: row != [1], "multiples", 1),
    "Pad": _along(lambda row, _: any(row), "pad_amount", 2),
    "Transpose": _transpose_facts,
    "NonMaxSuppression": lambda node: {
        "spare_results": _yes(node.outputs[0].dims[0] > node.inputs[1].size)
    },
    "TopK": lambda node: {"k": node.param("k")},
    "HadamardTransform": lambda node: {"scaled": _yes(node.param("scale", 1) != 1)},
}


def _has_channels(tensor: Tensor) -> bool:
    return isinstance(tensor.encoding, PerAxis | Blockwise)


def node_facts(node: Node, neighbours: Neighbours) -> Facts:
    """The facts about a well-formed node that are the same on every SoC."""
    tensors, dims = slots(node), node.inputs[0].dims or (1,)
    facts: Facts = {
        sys.intern(f"{slot}.{name}"): value
        for slot, tensor in tensors.items()
        for name, value in _slot_facts(node, slot, tensor, neighbours)
    }
    facts |= {
        "channel_scales": _yes(any(map(_has_channels, node.inputs))),
        "family": _yes(node.type in FAMILIES),
        "operands": min(len(node.inputs), 3),
        "rank": max(len(tensor.dims) for tensor in tensors.values()),
        "width": dims[-1],
        "width_aligned": _yes(dims[-1] % 32 == 0),
        "width_by_four": _yes(dims[-1] % 4 == 0),
        "width_power_of_two": _yes(dims[-1].bit_count() == 1),
        "rows": math.prod(dims[-2:-1]),
        "batched": _yes(math.prod(dims[:-2]) > 1),
        "outer_batched": _yes(math.prod(dims[:-3]) > 1),
        "leading_one": _yes(dims[0] == 1),
        **_mode_facts(node),
    }
    return facts | _OP_FACTS[node.type](node) if node.type in _OP_FACTS else facts


def rows_that_fit(tensor: Tensor, soc: Soc) -> int:
    """How many of the tensor's rows VTCM holds, or `ALL_FIT` if it holds its last two axes."""
    rows, width = (1, 1, *tensor.dims)[-2:]
    count = (soc.vtcm_mb << 20) // max(1, width * tensor.dtype.numpy.itemsize)
    return count if count < rows else ALL_FIT


def widest(node: Node, soc: Soc) -> Tensor:
    """The operand that is hardest to fit in VTCM. A product tiles its weight freely."""
    tensors = node.inputs[:1] if node.type in PRODUCTS else node.inputs
    streamed = [tensor for tensor in tensors if tensor.role is not Role.CONSTANT] or tensors
    return min(streamed, key=lambda tensor: rows_that_fit(tensor, soc))


def soc_facts(soc: Soc) -> Facts:
    return {"arch": soc.arch, "float": _yes(soc.has_float)}


def facts_on(soc: Soc, node: Node, facts: Facts) -> Facts:
    """`node_facts`, with those that depend on the SoC."""
    return facts | soc_facts(soc) | {"rows_in_vtcm": rows_that_fit(widest(node, soc), soc)}
