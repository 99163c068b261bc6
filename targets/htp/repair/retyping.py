"""Rewrites that change types and encodings, and convert at the edges so that nothing else moves."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from npuc.dialects.encodings import Blockwise, Encoding, PerAxis, PerTensor
from npuc.dialects.qnn.graph import DataType, Node, Role, Tensor
from npuc.dialects.qnn.nodes import real_values
from npuc.dialects.qnn.op_table import COMPARISONS, POOLS, RESIZES, operation_of, spec_of
from npuc.ir.arrays import Array
from npuc.ir.weights import from_array
from npuc.targets.htp.repair.revision import (
    NotApplicableError,
    Revision,
    Rewrite,
    covering,
    has_values,
    need,
    span_of,
)
from npuc.targets.htp.rules import facts
from npuc.targets.htp.rules.facts import PRODUCTS, TYPE_NAMES, TYPES_BY_NAME, centre
from npuc.targets.htp.rules.judge import Judge

_MOST_SIGNATURES = 6
_HALF_BITS = 11
_GUESS = 9.0
_WHOLE = PerTensor(1.0, 0)
_WAYPOINTS = (DataType.F32, DataType.QU16, DataType.I32, DataType.QU8, DataType.F16)
_MOVES = (
    *("Gather", "ScatterNd", "Reshape", "Transpose", "Concat", "Split", "StridedSlice", "Tile"),
    *(
        "Pad",
        "ElementWiseSelect",
        "GatherElements",
        "GatherNd",
        "ScatterElements",
        "Pack",
        "UnPack",
    ),
    *("Squeeze", "ExpandDims", "DepthToSpace", "SpaceToDepth", "BatchToSpace", "SpaceToBatch"),
    *("ChannelShuffle", "ExtractPatches"),
)
_LOGICAL = tuple(f"ElementWise{name}" for name in (*COMPARISONS, "And", "Or", "Xor", "Not"))
_CONVERSIONS = ("Convert", "Cast", "Quantize", "Dequantize")
_SAME_UNITS = (
    *(f"ElementWise{name}" for name in ("Add", "Subtract", "Maximum", "Minimum", "Select")),
    *("Concat", "ScatterNd"),
)


def _is_counted(dtype: DataType) -> bool:
    return not dtype.is_quantized and not dtype.is_float


def _conversion(revision: Revision, source: DataType, target: DataType) -> str | None:
    """The op that keeps the numbers' meaning. A Cast of codes would take them for numbers."""
    if source.is_quantized or target.is_quantized:
        ops = ["Dequantize"] * target.is_float + ["Quantize"] * source.is_float + ["Convert"]
    else:
        ops = ["Cast", "Convert"]
    types = (TYPE_NAMES[source], TYPE_NAMES[target])
    return next((op for op in ops if types in revision.judge.signatures(op)), None)


def convert_into(revision: Revision, tensor: Tensor, result: Tensor) -> Tensor:
    """Make `result` from `tensor` with one op, or with two by way of a type that loses nothing."""
    if op := _conversion(revision, tensor.dtype, result.dtype):
        return revision.add(op, [tensor], result)
    for dtype in _WAYPOINTS:
        is_finest = (
            dtype.is_quantized and result.dtype.is_quantized and dtype.bits >= result.dtype.bits
        )
        if _loss(tensor.dtype, dtype) == 0 or (is_finest and not _is_counted(tensor.dtype)):
            first, second = (
                _conversion(revision, tensor.dtype, dtype),
                _conversion(revision, dtype, result.dtype),
            )
            if first and second:
                like = tensor if tensor.dtype.is_quantized or not result.encoding else result
                middle = revision.inner(
                    tensor, "between", dtype=dtype, encoding=_carried(like, dtype)
                )
                return revision.add(second, [revision.add(first, [tensor], middle)], result)
    raise NotApplicableError


def _carried(tensor: Tensor, dtype: DataType, centred: bool = False) -> PerTensor | None:
    """The encoding in which `dtype` holds the tensor's whole range, exactly if it has the bits."""
    if not dtype.is_quantized:
        return None
    if tensor.dtype is DataType.BOOL:
        return _WHOLE
    span, encoding = span_of(tensor), tensor.encoding
    assert isinstance(encoding, PerTensor)
    is_centred = encoding.offset == centre(tensor.dtype)
    if is_centred or not (centred or dtype.numpy.kind == "i"):
        factor = 2.0 ** (tensor.dtype.bits - dtype.bits)
        shift = round((encoding.offset - centre(tensor.dtype)) / factor)
        return PerTensor(encoding.scale * factor, min(0, centre(dtype) + shift))
    return covering(dtype, *span, centred=True)


def _loss(source: DataType, target: DataType) -> float | None:
    """The bits that a value loses in another type; None if that would change what it means."""
    if source is target:
        return 0
    if source is DataType.BOOL:
        return 0 if target in (DataType.QU8, DataType.I32, DataType.U8) else None
    if _is_counted(source) or _is_counted(target):
        is_wide = target in (DataType.I32, DataType.U32)
        return 0 if _is_counted(source) and is_wide else None
    if source.is_float:
        return _GUESS if target.is_quantized else 0
    bits = _HALF_BITS if target.is_float else target.bits  # the HTP computes float32 in float16
    return max(0, source.bits - bits)


def _guessed_span(node: Node, tensor: Tensor) -> tuple[float, float]:
    """A range for a float or per-channel tensor, where the node's other tensors imply one."""
    if isinstance(tensor.encoding, PerAxis | Blockwise):
        largest = 2.0 ** (_code_bits(tensor) - 1)
        scales = tensor.encoding.scales
        peak = largest * float(scales.read().max()) if scales else 1.0
        return -peak, peak
    spans = [span_of(t) for t in (*node.inputs, *node.outputs) if isinstance(t.encoding, PerTensor)]
    need(spans and (operation_of(node) in _SAME_UNITS or tensor.role is Role.CONSTANT))
    peak = max(max(-low, high) for low, high in spans)
    return -peak, peak


def _code_bits(tensor: Tensor) -> int:
    return getattr(tensor.encoding, "bits", None) or tensor.dtype.bits


def _recoded_constant(
    revision: Revision, tensor: Tensor, dtype: DataType, centred: bool, axis: int | None
) -> Tensor:
    """The constant in another type: with a scale for each channel along `axis`, if one is given."""
    values = functools.cache(lambda: real_values(tensor)) if has_values(tensor) else None
    encoding: Encoding | None
    if not dtype.is_quantized:
        encoding = None
    elif axis is not None:
        scales = (
            None if revision.dry or not values else _channel_scales(tensor, values(), axis, dtype)
        )
        encoding = PerAxis(axis, scales if scales is None else from_array(scales))
    elif revision.node.type == "LayerNorm" and dtype is DataType.QU8 and values and not centred:
        # A gamma is seldom negative, so a centred encoding would leave it only 7 bits.
        encoding = covering(dtype, min(float(values().min()), 0), max(float(values().max()), 0))
    elif isinstance(tensor.encoding, PerTensor) or tensor.dtype is DataType.BOOL:
        encoding = _carried(tensor, dtype, centred)
    elif values:
        peak = 1.0 if revision.dry else float(np.abs(values()).max())
        encoding = covering(dtype, -peak, peak, centred=True)
    else:
        encoding = covering(dtype, *_guessed_span(revision.node, tensor), centred=True)
    return revision.constant(tensor, TYPE_NAMES[dtype], values, dtype=dtype, encoding=encoding)


def _keeps_scales(tensor: Tensor, axis: int) -> bool:
    """Whether its scales serve for 8-bit codes. LPBQ's codes times its multipliers fit a byte."""
    return tensor.dtype is DataType.QS8 and getattr(tensor.encoding, "axis", None) == axis


def _channel_scales(tensor: Tensor, values: Array, axis: int, dtype: DataType) -> Array:
    encoding = tensor.encoding
    if _keeps_scales(tensor, axis):
        assert isinstance(encoding, PerAxis | Blockwise) and encoding.scales  # noqa: PT018
        return encoding.scales.read().astype(np.float32).reshape(-1)
    peaks = np.abs(np.moveaxis(values, axis, 0)).reshape(tensor.dims[axis], -1).max(1)
    scales: Array = np.maximum(peaks, 1e-20) / (2 ** (dtype.bits - 1) - 1)
    return scales.astype(np.float32)


def converted(
    revision: Revision,
    tensor: Tensor,
    dtype: DataType,
    centred: bool = False,
    axis: int | None = None,
) -> Tensor:
    if tensor.role is Role.CONSTANT:
        return _recoded_constant(revision, tensor, dtype, centred, axis)
    need(axis is None and isinstance(tensor.encoding, PerTensor | None))
    encoding = _encoding_for(revision.node, tensor, dtype, centred)
    result = revision.inner(tensor, TYPE_NAMES[dtype], dtype=dtype, encoding=encoding)
    return convert_into(revision, tensor, result)


def _encoding_for(node: Node, tensor: Tensor, dtype: DataType, centred: bool) -> PerTensor | None:
    if tensor.dtype.is_float and dtype.is_quantized:
        return covering(dtype, *_guessed_span(node, tensor), centred=True)
    return _carried(tensor, dtype, centred)


def keep_product(
    revision: Revision, inputs: list[Tensor], outputs: list[Tensor] | None = None
) -> None:
    """Keep the node. The HTP reads a 32-bit bias in the units of its sum, so that follows suit."""
    node = revision.node
    is_biased = node.type in PRODUCTS and len(inputs) == 3 and inputs[2].dtype is DataType.QS32
    if is_biased and tuple(inputs) != node.inputs:
        x, weight, bias = inputs[0].encoding, inputs[1].encoding, node.inputs[2]
        need(isinstance(x, PerTensor) and weight and bias.role is Role.CONSTANT)
        assert isinstance(x, PerTensor) and weight  # noqa: PT018
        encoding: Encoding
        if isinstance(weight, PerTensor):
            encoding = PerTensor(x.scale * weight.scale)
        else:
            encoding = PerAxis(len(bias.dims) - 1, weight.scales and weight.scales * x.scale)
        values = (lambda: real_values(bias)) if has_values(bias) else None
        inputs[2] = revision.constant(
            bias, "rescaled", values, dtype=DataType.QS32, encoding=encoding
        )
    revision.keep(inputs, outputs)


def _slot_types(node: Node, signature: tuple[str, ...]) -> list[DataType]:
    """A type for each of the node's operands and results."""
    types = [TYPES_BY_NAME[name] for name in signature]
    if node.type in ("Concat", "Split", "Pack", "UnPack"):
        return [types[-1]] * (len(node.inputs) + len(node.outputs))
    return types


def _retype(revision: Revision, signature: tuple[str, ...], per_channel: bool) -> None:
    node = revision.node
    types = _slot_types(node, signature)
    inputs = list(node.inputs)
    for index, (tensor, dtype) in enumerate(zip(node.inputs, types, strict=False)):
        if index == 1 and per_channel:
            axis = facts.channel_axis(node, "in1", len(tensor.dims))
            inputs[1] = converted(revision, tensor, dtype, axis=axis)
        elif dtype is not tensor.dtype:
            is_factor = node.type in PRODUCTS and index == 1 and dtype.bits == 16
            inputs[index] = converted(revision, tensor, dtype, centred=is_factor)
    outputs = [
        result
        if dtype is result.dtype
        else revision.inner(
            result,
            TYPE_NAMES[dtype],
            dtype=dtype,
            encoding=_encoding_for(node, result, dtype, False),
        )
        for result, dtype in zip(node.outputs, types[len(inputs) :], strict=True)
    ]
    keep_product(revision, inputs, outputs)
    for made, result in zip(outputs, node.outputs, strict=True):
        if made is not result:
            convert_into(revision, made, result)


def _roles(node: Node) -> list[str]:
    spec = spec_of(node)
    assert spec
    operands = [spec.operand_name(index) for index in range(len(node.inputs))]
    return [*operands, *["result"] * len(node.outputs)]


def _signature_rewrite(node: Node, signature: tuple[str, ...], per_channel: bool) -> Rewrite | None:
    tensors, types = (*node.inputs, *node.outputs), _slot_types(node, signature)
    # A Reshape may also quantize, but then the HTP rounds negative values a code too low.
    keeps_type = node.type in ("Concat", "Pack", "Reshape")
    if len(types) != len(tensors) or (keeps_type and len(set(signature)) > 1):
        return None
    steps, costs, total = [], [], 0.0
    for index, (role, tensor, dtype) in enumerate(zip(_roles(node), tensors, types, strict=True)):
        is_weight = per_channel and index == 1
        if dtype is tensor.dtype and not is_weight:
            continue
        loss = _loss(tensor.dtype, dtype)
        is_logical = node.type in _MOVES or operation_of(node) in _LOGICAL
        if loss is None or (tensor.dtype is DataType.BOOL and not is_logical):
            return None
        name = TYPE_NAMES[dtype] + " with a scale for each channel" * is_weight
        steps.append(f"the {role} {'back from' if role == 'result' else 'to'} {name}")
        if loss == _GUESS and has_values(tensor):
            loss, cost = 17.0 - dtype.bits, f"the {role} is rounded to {dtype.bits} bits"
        elif loss == _GUESS:
            loss += 16 - min(16, dtype.bits)
            cost = (
                f"the {role}'s range is taken from the op's other tensors, and it clips beyond it"
            )
        elif isinstance(tensor.encoding, PerAxis | Blockwise) and not is_weight:
            loss = 0.5 if dtype.is_float else loss + 4.0
            cost = f"the {role} is rounded to half precision, and takes twice the memory or more"
            cost = cost if dtype.is_float else f"the {role}'s smaller channels lose precision"
        elif loss:
            kept = _HALF_BITS if dtype.is_float else dtype.bits
            cost = f"the {role} keeps {kept} of its {tensor.dtype.bits} bits"
        elif dtype.numpy.kind == "i" and _is_off_centre(tensor) and dtype.bits <= tensor.dtype.bits:
            loss, cost = 1.0, f"the {role} loses up to 1 bit"
        elif is_weight and not _keeps_scales(
            tensor, facts.channel_axis(node, "in1", len(tensor.dims))
        ):
            loss, cost = 1.0, f"the {role} is rounded again"
        costs += [cost] if loss else []
        total += loss * (0.9 if is_weight else 1) + 0.01 + 0.002 * (dtype.numpy.kind == "i")
    if not steps:
        return None
    action = f"convert {' and '.join(dict.fromkeys(steps))}"
    write = functools.partial(_retype, signature=signature, per_channel=per_channel)
    return Rewrite("types", action, write, total, "; ".join(dict.fromkeys(costs)) or "exact")


def _is_off_centre(tensor: Tensor) -> bool:
    return isinstance(tensor.encoding, PerTensor) and tensor.encoding.offset != centre(tensor.dtype)


def _other_signatures(node: Node, judge: Judge) -> list[Rewrite]:
    weight = node.inputs[1] if node.type in PRODUCTS else None
    can_split = weight and weight.role is Role.CONSTANT
    can_split = (
        weight and can_split and (has_values(weight) or not isinstance(weight.encoding, PerTensor))
    )
    found = (
        _signature_rewrite(node, signature, per_channel)
        for signature in sorted(judge.signatures(facts.variant_of(node)))
        for per_channel in (False, True)
        if not per_channel or (can_split and signature[1] == "s8")
    )
    return sorted(filter(None, found), key=lambda rewrite: rewrite.loss)[:_MOST_SIGNATURES]


def in_halves(node: Node) -> Iterator[Rewrite]:
    """The op in float16, whatever the rules think of it as it is."""
    names = facts.signature(node)
    halves = tuple("f16" if TYPES_BY_NAME[name].is_quantized else name for name in names)
    if node.type not in _CONVERSIONS:
        yield from filter(None, [_signature_rewrite(node, halves, per_channel=False)])


def _recentre(revision: Revision, index: int) -> None:
    inputs = list(revision.node.inputs)
    inputs[index] = converted(revision, inputs[index], inputs[index].dtype, centred=True)
    keep_product(revision, inputs)


def _one_scale(revision: Revision, index: int) -> None:
    """Give a per-channel constant one scale, in 16 bits where the op's other tensors have them."""
    inputs = list(revision.node.inputs)
    need(inputs[index].role is Role.CONSTANT)
    inputs[index] = converted(revision, inputs[index], inputs[index].dtype)
    keep_product(revision, inputs)


def _through(revision: Revision, encoding: Encoding | None) -> None:
    """Give the result this encoding, and convert it afterwards."""
    result = revision.result
    need(isinstance(result.encoding, PerTensor) and isinstance(encoding, PerTensor))
    need(encoding != result.encoding)
    made = revision.inner(result, "native", encoding=encoding)
    revision.keep(outputs=[made, *revision.node.outputs[1:]])
    convert_into(revision, made, result)


def _as_input(revision: Revision) -> None:
    need(revision.node.inputs[0].dtype is revision.result.dtype)
    _through(revision, revision.node.inputs[0].encoding)


def _as_unit(revision: Revision) -> None:
    dtype = revision.result.dtype
    need(dtype.is_quantized)
    if operation_of(revision.node) == "Tanh":
        _through(revision, PerTensor(2.0 ** (1 - dtype.bits), centre(dtype)))
    else:
        _through(revision, PerTensor(2.0**-dtype.bits, -int(np.iinfo(dtype.numpy).min)))


def _parts_as_result(revision: Revision) -> None:
    result = revision.result
    need(isinstance(result.encoding, PerTensor))

    def alike(part: Tensor) -> Tensor:
        if part.encoding == result.encoding or not isinstance(part.encoding, PerTensor):
            return part
        if part.role is Role.CONSTANT:
            values = (lambda: real_values(part)) if has_values(part) else None
            return revision.constant(part, "alike", values, encoding=result.encoding)
        return convert_into(revision, part, revision.inner(part, "alike", encoding=result.encoding))

    parts = tuple(map(alike, revision.node.inputs))
    need(parts != revision.node.inputs)
    revision.keep(parts)


def _reconvert(revision: Revision) -> None:
    """A conversion by another op, or in two steps. One of a constant is done here and now."""
    (x,), result = revision.node.inputs, revision.result
    is_cast_of_codes = revision.node.type == "Cast" and (x.encoding or result.encoding)
    need(not is_cast_of_codes)
    if x.role is Role.CONSTANT:
        values = (lambda: real_values(x)) if has_values(x) else None
        folded = revision.constant(result, "folded", values)
        revision.add("Reshape", [folded], result)
    elif isinstance(x.encoding, PerAxis):
        convert_into(revision, _read_channels(revision, x), result)
    else:
        convert_into(revision, x, result)


def _read_channels(revision: Revision, x: Tensor) -> Tensor:
    """Only a product takes a per-channel input, as its weight: so multiply it by the identity."""
    assert isinstance(x.encoding, PerAxis)
    need(len(x.dims) == 2 and x.encoding.axis == 0 and x.dims[1] <= 256)
    channels, width = x.dims
    codes = {"dtype": DataType.QU16, "dims": (width, width), "encoding": PerTensor(2.0**-15, 0)}
    identity = revision.constant(x, "identity", lambda: np.eye(width), **codes)
    encoding = covering(DataType.QU16, *_guessed_span(revision.node, x), centred=True)
    turned = revision.inner(
        x, "read", dtype=DataType.QU16, dims=(width, channels), encoding=encoding
    )
    revision.add("FullyConnected", [identity, x], turned)
    return revision.compute("Transpose", [turned], perm=[1, 0])


def rewrites(node: Node, judge: Judge) -> Iterator[Rewrite]:
    roles, operation = _roles(node), operation_of(node)
    if node.type in _CONVERSIONS:
        x = node.inputs[0]
        if isinstance(x.encoding, PerAxis) and x.role is not Role.CONSTANT:
            cost = "values are rounded to 16 bits"
            if not x.encoding.scales:
                cost += " over ±1, as the graph leaves out its scales: widen that to fit them"
            yield Rewrite("route", "read the channels through a product", _reconvert, 1, cost)
        else:
            action = "convert the constant now" if x.role is Role.CONSTANT else "convert in steps"
            yield Rewrite("route", action, _reconvert)
        return
    yield from _other_signatures(node, judge)
    for index, (role, tensor) in enumerate(zip(roles, node.inputs[:3], strict=False)):
        if _is_off_centre(tensor):
            low, high = span_of(tensor)
            bits = math.log2(2 * max(-low, high) / (high - low)) if high > low else 0
            cost = f"the {role} loses up to 1 bit"
            write = functools.partial(_recentre, index=index)
            yield Rewrite(f"centre {index}", f"re-centre the {role}", write, 0.5 + bits / 2, cost)
        elif isinstance(tensor.encoding, PerAxis | Blockwise):
            cost = f"the {role}'s smaller channels lose precision"
            write = functools.partial(_one_scale, index=index)
            yield Rewrite(f"scale {index}", f"give the {role} one scale", write, 4, cost)
    rounding = "one more rounding of the result"
    if node.type in (*_MOVES, "TopK", *POOLS, *RESIZES, "GridSample", "RoiAlign"):
        action = "keep the input's encoding, and convert the result"
        yield Rewrite("result", action, _as_input, 0.02)
    if operation in _SAME_UNITS[-3:]:
        yield Rewrite("parts", "convert each part to the result's encoding", _parts_as_result, 0.03)
    if operation in ("Tanh", "Sigmoid", "Softmax"):
        action = "compute it in the encoding that the HTP fixes, and convert the result"
        yield Rewrite("result", action, _as_unit, 0.1, rounding)
