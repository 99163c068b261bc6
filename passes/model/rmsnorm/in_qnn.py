"""RMSNorm's primitives, and the fused node, in a QNN graph."""

import math
from collections.abc import Sequence

import numpy as np
from xdsl.ir import Attribute, Operation, SSAValue

from npuc.dialects import qdq
from npuc.dialects.encodings import PerTensor
from npuc.dialects.llm import WeightAttr, WeightOp
from npuc.dialects.qnn.op_table import operation_of
from npuc.dialects.qnn.ops import NODE_NAME, OPS, TENSOR_NAMES, ConstantOp, NodeOp
from npuc.ir.graphs import users
from npuc.ir.interpreter import Context
from npuc.ir.rewriting import Build, set_name
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import (
    dtype_of,
    element_of,
    is_integer,
    is_quantized,
    shape_of,
    tensor,
    to_real,
)
from npuc.ir.weights import Weight, from_array
from npuc.passes.model.rmsnorm.matching import Norm, Reading

# ONNX Runtime widens every range to this.
_NARROWEST_RANGE = 1e-4
_KINDS = {
    "ElementWiseAdd": "add",
    "ElementWiseMultiply": "mul",
    "ElementWiseDivide": "div",
    "ElementWisePower": "pow",
    "ElementWiseSquareRoot": "sqrt",
    "ElementWiseRsqrt": "rsqrt",
    "ElementWiseReciprocal": "reciprocal",
    "ReduceMean": "mean",
    "ReduceSum": "sum",
    "Reshape": "reshape",
    **dict.fromkeys(("Cast", "Convert", "Quantize", "Dequantize"), "cast"),
}


class QnnReading(Reading):
    """`guessed` is set when a constant whose values the graph leaves out had to be assumed."""

    guessed = False

    def kind(self, op: Operation) -> str | None:
        if not isinstance(op, NodeOp) or op.SPEC is None:
            return None
        kind = _KINDS.get(operation_of(op.alone()))
        values = (*op.operands, *op.results)
        # Cast takes a quantized tensor's codes, not the numbers that they stand for.
        casts_codes = op.op_type == "Cast" and any(map(is_quantized, values))
        return None if casts_codes or is_integer(values[0]) or is_integer(values[-1]) else kind

    def axes(self, reduction: Operation) -> Sequence[int]:
        assert isinstance(reduction, NodeOp)
        return [int(axis) for axis in np.ravel(reduction.alone().param("axes"))]

    def is_scalar(self, value: SSAValue) -> bool:
        return isinstance(value.owner, ConstantOp | WeightOp) and math.prod(shape_of(value)) == 1

    def scalar(self, value: SSAValue, usual: float | None) -> float | None:
        op, encoding = value.owner, qdq.encoding_of(value)
        assert isinstance(op, ConstantOp | WeightOp)
        self.guessed = self.guessed or op.value is None
        step = encoding.scale if isinstance(encoding, PerTensor) else 0.0
        if op.value is not None:
            number = float(str(to_real(op.run([], Context())[0], value).flat[0]))
        elif not step:
            return usual
        else:
            # A lone number is quantized to an end of its range, unless it is very small.
            codes = np.iinfo(dtype_of(element_of(value)))
            ends = to_real(np.array([codes.min, codes.max], codes.dtype), value).tolist()
            number = float(f"{max(ends, key=abs):.4g}")
            if usual is not None and usual <= number <= _NARROWEST_RANGE:
                return usual
        # A quantized 2 is seldom exactly 2.
        return usual if usual and abs(number - usual) <= min(step, usual) / 2 else number

    def keeps_values(self, cast: Operation) -> bool:
        before, after = cast.operands[0], cast.results[0]
        if not is_quantized(after):
            return is_quantized(before) or _width(after) >= _width(before)
        return is_quantized(before) and _width(after) > _width(before)

    def fuse(self, norm: Norm) -> SSAValue:
        last = norm.ops[-1]
        build, result = Build.before(last), last.results[0]
        shape = shape_of(norm.input)
        x = norm.input
        if is_quantized(x) != is_quantized(result):
            conversion = "Dequantize" if is_quantized(x) else "Quantize"
            x = next(op.results[0] for op in users(x) if getattr(op, "op_type", "") == conversion)
        gamma = self._gamma(norm, build) if norm.weight else _ones(result, shape[-1], build)
        kept = (NODE_NAME, TENSOR_NAMES, "target", "part", "binary")
        attributes = {key: value for key, value in last.attributes.items() if key in kept}
        attributes["axes"] = to_attribute([len(shape) - 1])
        attributes["epsilon"] = to_attribute(float(norm.epsilon))
        fused = OPS["RmsNorm"].create(
            operands=[x, gamma], result_types=[result.type], attributes=attributes
        )
        return build.insert(fused).results[0]

    def _gamma(self, norm: Norm, build: Build) -> SSAValue:
        """The backend takes only a gamma of rank 1."""
        assert norm.weight is not None
        value, width = norm.weight, shape_of(norm.input)[-1]
        while isinstance(op := value.owner, NodeOp) and self.kind(op) == "reshape":
            value = op.operands[0]
        if shape_of(value) == (width,):
            return value
        vector = tensor([width], element_of(value))
        if not isinstance(op, ConstantOp):
            reshape = OPS["Reshape"].create(operands=[value], result_types=[vector])
            return build.insert(reshape).results[0]
        attributes = dict(op.attributes)
        if op.value:
            attributes["value"] = WeightAttr(op.value.data.reshape([width]))
        return _constant(vector, attributes, value.name_hint, build)


def _width(value: SSAValue) -> int:
    return dtype_of(element_of(value)).itemsize


def _ones(result: SSAValue, width: int, build: Build) -> SSAValue:
    """QNN calls gamma optional, but the HTP backend needs it."""
    element = element_of(result)
    weight: Weight = from_array(np.ones(width, dtype_of(element)))
    if is_quantized(result):
        element, weight = qdq.per_tensor("u8", 1 / 255), from_array(np.full(width, 255, np.uint8))
    name = f"{result.name_hint or 'norm'}.gamma"
    return _constant(tensor([width], element), {"value": WeightAttr(weight)}, name, build)


def _constant(
    type_: Attribute, attributes: dict[str, Attribute], name: str | None, build: Build
) -> SSAValue:
    value = build.insert(ConstantOp.create(result_types=[type_], attributes=attributes)).result
    set_name(value, name)
    return value
