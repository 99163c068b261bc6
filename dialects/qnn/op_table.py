"""The QNN ops that npuc knows: their operands, parameters and meaning, with an example of each."""

import re
from collections.abc import Mapping

import attrs

from npuc.dialects.qnn.graph import STOCK_PACKAGE, DataType, Node

MANY = 1 << 16


@attrs.frozen
class OpSpec:
    """`operands` and `params` are names, with `?` after optional ones and `...` after repeated.

    In the example, `%a` is a 2x4 tensor, and operands with other names are declared by `given`.
    An op with no `mnemonic` comes only in other tools' graphs: the IR writes it as `qnn.op`.
    """

    type: str
    mnemonic: str = ""
    meaning: str = ""
    operands: str = "input"
    params: str = ""
    example: str = "%a : tensor<2x4xf32>"
    given: str = ""
    results: tuple[int, int] = (1, 1)
    signed_params: tuple[str, ...] = ()

    @property
    def arity(self) -> tuple[int, int]:
        names = self.operands.split()
        required = sum(not name.endswith("?") for name in names)
        return required, MANY if "..." in names[-1] else len(names)

    @property
    def required_params(self) -> list[str]:
        return [name for name in self.params.split() if not name.endswith("?")]

    @property
    def param_names(self) -> list[str]:
        return [name.rstrip("?") for name in self.params.split()]

    def operand_name(self, index: int) -> str:
        names = self.operands.split()
        return names[min(index, len(names) - 1)].rstrip("?.").replace("_", " ")

    def integer_type(self, param: str) -> DataType:
        return DataType.I32 if param in self.signed_params else DataType.U32


# In the order of the `operation` parameter of the op that stands for all of a kind.
BINARY = (
    *("Add", "And", "Divide", "Equal", "FloorDiv", "Fmod", "Greater", "GreaterEqual", "Less"),
    *("LessEqual", "Maximum", "Minimum", "Mod", "Multiply", "NotEqual", "Or", "Power"),
    *("SquaredDifference", "Subtract", "Xor"),
)
UNARY = (
    *("Abs", "Asin", "Atan", "Ceil", "Cos", "Exp", "Floor", "Log", "Neg", "Not", "Reciprocal"),
    *("Round", "Rsqrt", "Sign", "Sin", "SquareRoot"),
)
NEURONS = (
    *("Elu", "Gelu", "HardSigmoid", "HardSwish", "Relu", "ReluMinMax", "Sigmoid", "Softplus"),
    "Tanh",
)
FAMILIES = {
    "ElementWiseBinary": tuple(f"ElementWise{name}" for name in BINARY),
    "ElementWiseUnary": tuple(f"ElementWise{name}" for name in UNARY),
    "ElementWiseNeuron": NEURONS,
}
COMPARISONS = ("Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual")
REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")

_SHORT = {"Multiply": "mul", "Subtract": "sub", "Divide": "div", "SquareRoot": "sqrt"}
_U16 = "!qdq.q<u16, scale 0.001, offset -32768>"
_SAME = "tensor<2x4xf32>"
_FLAGS = "%flags: tensor<2x4xi1>"
_CODES = f"%codes: tensor<2x4x{_U16}>"
_GAMMA = "%gamma: tensor<4xf32>"


def _snake(name: str) -> str:
    return _SHORT.get(name) or re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()


def _binary(name: str) -> OpSpec:
    meaning = f"`{name}` of each pair of elements, with NumPy's broadcasting."
    spec = OpSpec(f"ElementWise{name}", _snake(name), meaning, "first_operand second_operand")
    if name in ("And", "Or", "Xor"):
        return attrs.evolve(spec, example="%flags, %flags : tensor<2x4xi1>", given=_FLAGS)
    result = "tensor<2x4xi1>" if name in COMPARISONS else _SAME
    return attrs.evolve(spec, example=f"%a, %a : {result}")


def _unary(name: str) -> OpSpec:
    spec = OpSpec(f"ElementWise{name}", _snake(name), f"`{name}` of each element.")
    is_logical = name == "Not"
    return (
        attrs.evolve(spec, example="%flags : tensor<2x4xi1>", given=_FLAGS) if is_logical else spec
    )


def _reduction(name: str) -> OpSpec:
    meaning = f"The {name.removeprefix('Reduce').lower()} along `axes`, which `keep_dims` keeps."
    example = "%a {axes = [1], keep_dims = true} : tensor<2x1xf32>"
    return OpSpec(name, _snake(name), meaning, "input", "axes keep_dims?", example)


_SPECS = (
    *map(_binary, BINARY),
    *map(_unary, UNARY),
    *map(_reduction, REDUCTIONS),
    *(
        OpSpec(name, _snake(name), f"The {name} activation of each element.")
        for name in ("Gelu", "HardSwish", "Relu", "Sigmoid", "Tanh")
    ),
    OpSpec(
        "ElementWiseBinary",
        "binary",
        "The two-operand elementwise op with this number: 0 is Add and 13 is Multiply.",
        "first_operand second_operand",
        "operation",
        f"%a, %a {{operation = 13}} : {_SAME}",
    ),
    OpSpec(
        "ElementWiseUnary",
        "unary",
        "The one-operand elementwise op with this number: 5 is Exp and 15 is SquareRoot.",
        params="operation",
        example=f"%a {{operation = 5}} : {_SAME}",
    ),
    OpSpec(
        "ElementWiseNeuron",
        "neuron",
        "The activation with this number: 1 is Gelu and 6 is Sigmoid.",
        params="operation alpha? beta? min_value? max_value? threshold?",
        example=f"%a {{operation = 6}} : {_SAME}",
    ),
    OpSpec(
        "ElementWiseSelect",
        "select",
        "The second operand where the condition holds, and the third elsewhere.",
        "condition second_operand third_operand",
        example=f"%flags, %a, %a : {_SAME}",
        given=_FLAGS,
    ),
    OpSpec(
        "MatMul",
        "matmul",
        "The product of the last two axes. The axes before them are broadcast.",
        "first_operand second_operand bias?",
        "transpose_in0? transpose_in1?",
        "%a, %a {transpose_in1 = true} : tensor<2x2xf32>",
    ),
    OpSpec(
        "FullyConnected",
        "fully_connected",
        "Rows times a weight of shape [outputs, inputs], plus a bias.",
        "input weight bias?",
        "keep_dims?",
        "%a, %w : tensor<2x8xf32>",
        "%w: tensor<8x4xf32>",
    ),
    OpSpec(
        "Conv2d",
        "conv2d",
        "Convolves [batch, height, width, inputs] with [height, width, inputs, outputs].",
        "input weight bias?",
        "stride pad_amount dilation? group? reuse_sparse_indices?",
        "%x, %w {stride = [1, 1], pad_amount = [[0, 0], [0, 0]]} : tensor<1x1x2x8xf32>",
        "%x: tensor<1x1x2x4xf32>, %w: tensor<1x1x4x8xf32>",
    ),
    OpSpec(
        "RmsNorm",
        "rms_norm",
        "x / sqrt(mean(x²) + epsilon) × gamma + beta, with the mean along `axes`.",
        "input gamma? beta?",
        "axes epsilon?",
        f"%a, %gamma {{axes = [1], epsilon = 1.0e-05}} : {_SAME}",
        _GAMMA,
    ),
    OpSpec(
        "LayerNorm",
        "layer_norm",
        "`qnn.rms_norm` of the input less its mean.",
        "input gamma? beta?",
        "axes epsilon?",
        f"%a, %gamma {{axes = [1], epsilon = 1.0e-05}} : {_SAME}",
        _GAMMA,
    ),
    OpSpec(
        "Softmax",
        "softmax",
        "The softmax of beta × x along `axis`, by default the last.",
        params="axis? beta?",
    ),
    OpSpec("LogSoftmax", "log_softmax", "The logarithm of `qnn.softmax`.", params="axis? beta?"),
    OpSpec(
        "HadamardTransform",
        "hadamard",
        "The orthonormal Walsh-Hadamard transform of the last axis, times `scale`.",
        params="scale?",
    ),
    OpSpec(
        "TopK",
        "top_k",
        "The `k` largest elements along the last axis, and their indices.",
        params="k largest?",
        example="%a {k = 1} : tensor<2x1xf32>, tensor<2x1xui32>",
        results=(2, 2),
    ),
    OpSpec(
        "ElementWiseMux",
        "mux",
        "The choice that the selector's one number names. A product reads it with that choice's "
        "own scale for each channel, whatever the result's type says.",
        "selector choice...",
        example="%at, %a, %a : tensor<2x4xf32>",
        given="%at: tensor<1xi32>",
    ),
    OpSpec(
        "Gather",
        "gather",
        "The entries along `axis` at these indices.",
        "table indices",
        "axis",
        "%a, %at {axis = 0} : tensor<3x4xf32>",
        "%at: tensor<3xi32>",
        signed_params=("axis",),
    ),
    OpSpec(
        "ScatterNd",
        "scatter_nd",
        "The input, with the entries at these indices replaced by the updates.",
        "input indices updates",
        "reduction?",
        f"%a, %at, %row : {_SAME}",
        "%at: tensor<1x1xi32>, %row: tensor<1x4xf32>",
    ),
    OpSpec(
        "Reshape",
        "reshape",
        "The same elements in the result's shape.",
        "input shape?",
        example="%a : tensor<8xf32>",
    ),
    OpSpec(
        "Transpose",
        "transpose",
        "The input with its axes in the order `perm`.",
        params="perm",
        example="%a {perm = [1, 0]} : tensor<4x2xf32>",
    ),
    OpSpec(
        "Concat",
        "concat",
        "The operands joined along `axis`.",
        "part...",
        "axis",
        "%a, %a {axis = 0} : tensor<4x4xf32>",
    ),
    OpSpec(
        "Split",
        "split",
        "The input cut along `axis`, before each of `split_index`.",
        params="axis split_index",
        example="%a {axis = 1, split_index = [1]} : tensor<2x1xf32>, tensor<2x3xf32>",
        results=(1, MANY),
    ),
    OpSpec(
        "StridedSlice",
        "strided_slice",
        "A slice, with [begin, end, stride] for each axis. The masks have a bit for each axis.",
        params="ranges begin_mask? end_mask? shrink_axes? new_axes_mask?",
        example="%a {ranges = [[0, 2, 1], [1, 3, 1]]} : tensor<2x2xf32>",
        signed_params=("ranges",),
    ),
    OpSpec(
        "Tile",
        "tile",
        "The input repeated `multiples` times along each axis.",
        params="multiples",
        example="%a {multiples = [3, 1]} : tensor<6x4xf32>",
    ),
    OpSpec(
        "Pad",
        "pad",
        "Pads each axis before and after. Schemes 0 to 3: constant, symmetric, reflect, edge.",
        params="scheme pad_amount pad_constant_value?",
        example="%a {scheme = 0, pad_amount = [[0, 0], [1, 1]]} : tensor<2x6xf32>",
    ),
    OpSpec("Cast", "cast", "The same numbers in another type.", example="%a : tensor<2x4xf16>"),
    OpSpec(
        "Convert",
        "convert",
        "The nearest codes of another encoding.",
        params="dynamic_input_data? dynamic_output_data?",
        example="%codes : tensor<2x4x!qdq.q<u8, scale 0.25, offset -128>>",
        given=_CODES,
    ),
    OpSpec("Quantize", "quantize", "The nearest codes.", example=f"%a : tensor<2x4x{_U16}>"),
    OpSpec(
        "Dequantize",
        "dequantize",
        "The floats that codes stand for.",
        example=f"%codes : {_SAME}",
        given=_CODES,
    ),
)


def _foreign(
    types: str,
    operands: str = "input",
    params: str = "",
    results: tuple[int, int] = (1, 1),
    signed: str = "",
) -> list[OpSpec]:
    shape = OpSpec("", operands=operands, params=params, results=results)
    return [attrs.evolve(shape, type=t, signed_params=(*signed.split(),)) for t in types.split()]


_WEIGHTED, _WINDOW = "input weight bias?", "filter_size stride pad_amount"
_FOREIGN_SPECS = (
    *_foreign("Conv1d", _WEIGHTED, "stride pad_amount dilation? group?"),
    *_foreign("Conv3d", _WEIGHTED, "stride pad_amount dilation? group? reuse_sparse_indicies?"),
    *_foreign("DepthWiseConv1d DepthWiseConv2d", _WEIGHTED, "stride pad_amount dilation?"),
    *_foreign("TransposeConv1d", _WEIGHTED, "stride pad_amount group? output_padding?"),
    *_foreign(
        "TransposeConv2d TransposeConv3d",
        _WEIGHTED,
        "stride pad_amount dilation? group? output_padding?",
    ),
    *_foreign("PoolMax2d PoolMax3d L2Pool2d", params=f"{_WINDOW} rounding_mode?"),
    *_foreign("PoolAvg2d PoolAvg3d", params=f"{_WINDOW} rounding_mode? count_pad_for_edges?"),
    *_foreign(
        "Resize",
        params="interpolation_mode? transformation_mode? nearest_mode? exclude_outside? "
        "cubic_coeff?",
    ),
    *_foreign("ResizeBilinear", params="align_corners? half_pixel_centers? antialias?"),
    *_foreign("ResizeNearestNeighbor", params="align_corners? half_pixel_centers?"),
    *_foreign("GridSample", "input grid", "align_corners? mode? padding_mode?"),
    *_foreign("DepthToSpace SpaceToDepth", params="block_size mode?"),
    *_foreign("BatchToSpace", params="block_size crops?"),
    *_foreign("SpaceToBatch", params="block_size pad_amount?"),
    *_foreign("ChannelShuffle", params="num_groups axis?"),
    *_foreign("Batchnorm", "input gamma beta?"),
    *_foreign("InstanceNorm", "input gamma beta?", "epsilon? mode? normalize_variance? region?"),
    *_foreign("GroupNorm", "input gamma? beta?", "epsilon? group"),
    *_foreign("L2Norm", params="axis? axes? epsilon?"),
    *_foreign("Lrn", params="radius alpha? beta? bias? region?", signed="radius"),
    *_foreign("Prelu", "input slope"),
    *_foreign("Elu", params="alpha?"),
    *_foreign("ReluMinMax", params="min_value max_value"),
    *_foreign("Relu1 Relu6 IsNan NonZero Inverse"),
    *_foreign("IsInf", params="detect_negative? detect_positive?"),
    *_foreign("Argmax Argmin", params="axis keep_dims?"),
    *_foreign("ReduceProd ReduceSumSquare", params="axes keep_dims?"),
    *_foreign("Moments", params="axes keep_dims?", results=(2, 2), signed="axes"),
    *_foreign("CumulativeSum", params="axis exclusive? reverse?"),
    *_foreign("MaskedSoftmax", "input mask", "mode?"),
    *_foreign(
        "RotaryEmbedding", "input cosines sines positions?", "interleaved? rotary_embedding_dim?"
    ),
    *_foreign(
        "GroupQueryAttention",
        "query lengths total_length key? value? past_key? past_value? cosines? sines? positions?",
        "num_heads kv_num_heads do_rotary? scale?",
        (1, 3),
    ),
    *_foreign("ElementWiseSoftplus"),
    *_foreign("ConstantOfShape", "shape", "value"),
    *_foreign("ExpandDims", params="axis? axes?"),
    *_foreign("Squeeze", params="axes?"),
    *_foreign("Pack", "part...", "axis"),
    *_foreign("UnPack", params="axis", results=(1, MANY)),
    *_foreign("GatherElements", "table indices", "axis?"),
    *_foreign("GatherNd", "table indices", "batch_dims?"),
    *_foreign("ScatterElements", "input indices updates", "axis? reduction?"),
    *_foreign("OneHot", "indices", "depth axis? on_value? off_value?"),
    *_foreign("Shape", params="start? end?"),
    *_foreign("RandomUniformLike", "shape seed?", "low? high?"),
    *_foreign("RandomNormalLike", "shape seed?", "mean? scale?"),
    *_foreign("Stft", "signal window?", "frame_step frame_length? onesided?"),
    *_foreign("Buffer", "input reset?", "buffer_size buffer_dim stride? mode? buffer_padding?"),
    *_foreign(
        "Lstm",
        "input weight weight weight...",
        "direction? cell_clip_threshold? output_clip_threshold? time_major? input_gate_qscale? "
        "forget_gate_qscale? cell_gate_qscale? output_gate_qscale? hidden_state_offset? "
        "hidden_state_qscale?",
        (3, 8),
    ),
    *_foreign(
        "Gru",
        "input weight weight weight...",
        "direction? linear_before_reset? time_major?",
        (1, 2),
    ),
    *_foreign("ExtractPatches", params="size stride rate padding"),
    *_foreign("Im2Col Col2Im", params="kernel_size stride pad_amount dilation?"),
    *_foreign(
        "ExtractGlimpse", "input offsets", "size centered? normalized? noise?", signed="size noise"
    ),
    *_foreign("ImageProjectionTransform", "input transform", "interpolation_mode?"),
    *_foreign(
        "RoiAlign",
        "input boxes batch_indices",
        "img_size_ratio num_samples_y? num_samples_x? aligned? allow_invalid_roi?",
        signed="num_samples_y num_samples_x",
    ),
    *_foreign(
        "CropAndResize",
        "input boxes batch_indices",
        "resize_dims interpolation_mode? extrapolation_value?",
    ),
    *_foreign("ArgbToRgb", params="input_order? reverse_output?"),
    *_foreign("BatchPermutation", "input indices"),
    *_foreign(
        "Correlation1D", "first_operand second_operand", "displacement shift?", signed="shift"
    ),
    *_foreign("HeatMapMaxKeyPoint", "input boxes", results=(2, 2)),
    *_foreign(
        "NonMaxSuppression",
        "boxes scores",
        "iou_threshold score_threshold? max_boxes_selected?",
        (1, 2),
    ),
    *_foreign(
        "MultiClassNms",
        "boxes scores features...?",
        "iou_threshold score_threshold? soft_nms_sigma?",
        (3, MANY),
    ),
    *_foreign(
        "CombinedNms",
        "boxes scores",
        "max_boxes_per_class max_total_boxes iou_threshold? score_threshold? pad_per_class? "
        "clip_boxes?",
        (3, 4),
    ),
    *_foreign(
        "DetectionOutput",
        "scores boxes anchors",
        "delta_scaling_factors confidence_threshold iou_threshold nms_type? background_class_idx? "
        "use_bg_in_nms? output_background? share_location? nms_eta? detection_limit?",
        (4, 4),
        "detection_limit",
    ),
)
SPECS: Mapping[str, OpSpec] = {spec.type: spec for spec in (*_SPECS, *_FOREIGN_SPECS)}

CONVOLUTIONS = tuple(name for name in SPECS if re.search(r"Conv\dd", name))
POOLS = tuple(name for name in SPECS if "Pool" in name)
RESIZES = tuple(name for name in SPECS if name.startswith("Resize"))

_BLOCK_ORDER, _DIRECTION = {"mode": ("dcr", "crd")}, {"direction": ("forward", "reverse")}
_REDUCTION = {"reduction": ("none", "add", "mul", "max", "min")}
MODES: Mapping[str, Mapping[str, tuple[str, ...]]] = {
    **{pool: {"rounding_mode": ("floor", "ceil")} for pool in POOLS},
    "Resize": {
        "interpolation_mode": ("nearest", "linear", "cubic"),
        "transformation_mode": ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"),
        "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    },
    "GridSample": {
        "mode": ("bilinear", "nearest"),
        "padding_mode": ("zeros", "border", "reflection"),
    },
    "DepthToSpace": _BLOCK_ORDER,
    "SpaceToDepth": _BLOCK_ORDER,
    "InstanceNorm": {"mode": ("mu_sigma", "rms"), "region": ("spatial", "channel", "all")},
    "Lrn": {"region": ("across_channel", "within_channel")},
    "MaskedSoftmax": {"mode": ("uncompressed", "compressed")},
    "ScatterElements": _REDUCTION,
    "ScatterNd": _REDUCTION,
    "Lstm": _DIRECTION,
    "Gru": _DIRECTION,
    "ExtractPatches": {"padding": ("valid", "same")},
    "ExtractGlimpse": {"noise": ("uniform", "gaussian", "zeros")},
    "ImageProjectionTransform": {"interpolation_mode": ("bilinear", "nearest")},
    "DetectionOutput": {"nms_type": ("fast", "regular")},
}
"""The parameters that pick one of a few ways to work, with the name of each number."""


def spec_of(node: Node) -> OpSpec | None:
    return SPECS.get(node.type) if node.package == STOCK_PACKAGE else None


def operation_of(node: Node) -> str:
    """The node's type; for an op that stands for a family, the member's, as in `Sigmoid`."""
    members, number = FAMILIES.get(node.type, ()), node.param("operation")
    return members[number] if type(number) is int and 0 <= number < len(members) else node.type
