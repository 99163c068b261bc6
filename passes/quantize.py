"""Give every tensor a quantized type."""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, f32
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import llm, qdq
from npuc.dialects.encodings import PerAxis, PerTensor
from npuc.dialects.qdq import QuantizedType
from npuc.dialects.step.ops import RopeTableOp
from npuc.ir import progress
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.locations import source_of
from npuc.ir.rewriting import Build, erase_unused, replace, retype
from npuc.ir.tensors import element_of, is_quantized, shape_of, tensor
from npuc.ir.weights import from_array
from npuc.passes.accuracy import ranges
from npuc.passes.accuracy.constants import finite_values, set_constant
from npuc.passes.accuracy.grids import choose_grid
from npuc.passes.accuracy.precision import forget_precision, precision_of
from npuc.passes.accuracy.ranges import Range, is_float
from npuc.passes.accuracy.samples import npu_functions

_SIGMOID = qdq.per_tensor("u16", 2**-16, 0)  # the HTP's own, for sigmoid and softmax
_COSINE = Range(-1, 1).element(16, centred=True)


@dataclass(frozen=True)
class Quantize(ModulePass):
    """Turns the ranges that `calibrate` found into quantized types, and rounds the weights.

    Activations get 16 bits, and keys and values are converted to `kv-bits` bits. A projection
    follows its `precision`, by default w8a16. Weights that are still floats are rounded to the
    nearest code.

    ```mlir
    %y = llm.add %a, %b {range = [-1.0, 1.0]} : tensor<?x8xf32>
    // becomes
    %y = llm.add %a, %b : tensor<?x8x!qdq.q<u16, scale 3.0518e-05, offset -32767>>
    ```
    """

    name = "quantize"
    kv_bits: int = 8

    def __post_init__(self) -> None:
        if self.kv_bits not in (8, 16):
            raise ValueError("kv-bits must be 8 or 16")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in npu_functions(op):
            _Quantizer(self).convert(function)


class _Quantizer:
    def __init__(self, options: Quantize) -> None:
        self._options = options
        self._narrow: dict[SSAValue, Range] = {}
        self._converted: dict[tuple[SSAValue, Attribute], SSAValue] = {}

    def convert(self, function: FuncOp) -> None:
        for argument in list(filter(is_float, function.args)):
            seen = _needed(function, ranges.argument_key(argument.index))
            self._narrow[_with_element(argument, _wide(argument, seen))] = seen
        for op in progress.track(list(function.body.block.ops)):
            if not isinstance(op, llm.WeightOp):
                self._convert_op(op)
        erase_unused(function)
        function.update_function_type()  # type: ignore[no-untyped-call]

    def _convert_op(self, op: Operation) -> None:
        if isinstance(op, llm.LinearOp):
            self._convert_projection(op)
        elif isinstance(op, llm.AttentionOp):
            self._convert_attention(op)
        for index, operand in enumerate(op.operands):
            if is_float(operand) and isinstance(operand.owner, llm.WeightOp):
                _round_constant(op, index)
        if isinstance(op, llm.CastOp | qdq.DequantizeOp | qdq.QuantizeOp):
            self._convert_cast(op)
        elif not isinstance(op, ReturnOp):
            self._convert_results(op)
        forget_precision(op)

    def _convert_results(self, op: Operation) -> None:
        if not any(map(is_float, op.results)):
            return
        seen = _needed(op, ranges.FULL)
        narrow = Range.taken_from(op, ranges.NARROW) or seen
        for result in list[SSAValue](filter(is_float, op.results)):
            wide = self._result_element(op, result, seen)
            if isinstance(op, llm.LinearOp) and precision_of(op).activation_bits == 8:
                result = _convert_all_uses(_with_element(result, narrow.element(8)), wide)
            self._narrow[_with_element(result, wide)] = narrow

    def _result_element(self, op: Operation, result: SSAValue, seen: Range) -> Attribute:
        if isinstance(op, llm.ReshapeOp | llm.TransposeOp | llm.SliceOp):
            return element_of(op.operands[0])
        if isinstance(op, llm.EmbeddingOp) and _is_16_bit(op.table):
            return element_of(op.table)
        if isinstance(op, llm.SigmoidOp | llm.SoftmaxOp):
            return _SIGMOID
        return _COSINE if isinstance(op, RopeTableOp) else _wide(result, seen)

    def _convert_projection(self, op: llm.LinearOp) -> None:
        precision = precision_of(op)
        if precision.activation_bits == 8 and op.input in self._narrow:
            self._convert_operand(op, 0, self._narrow[op.input].element(8))
        if is_float(op.weight) and isinstance(op.weight.owner, llm.WeightOp):
            weight = finite_values(op.weight.owner)
            grid = choose_grid(weight, precision)
            set_constant(op, 1, from_array(grid.nearest(weight)), grid.element())
        if op.bias is not None and is_float(op.bias) and isinstance(op.bias.owner, llm.WeightOp):
            _round_bias(op, op.bias.owner)

    def _convert_attention(self, op: llm.AttentionOp) -> None:
        if op.scores is None:
            op.attributes["scores"] = _needed(op, ranges.SCORES).element(16)
        for index in (1, 2):
            if self._options.kv_bits == 8 and (seen := self._narrow.get(op.operands[index])):
                self._convert_operand(op, index, seen.element(8, centred=True))

    def _convert_operand(self, op: Operation, index: int, element: Attribute) -> None:
        value = op.operands[index]
        if (value, element) not in self._converted:
            name = value.name_hint and f"{value.name_hint}.narrow"
            build = (
                Build.after(value.owner) if isinstance(value.owner, Operation) else Build.before(op)
            )
            self._converted[value, element] = build(
                qdq.ConvertOp, value, element=element, name=name
            )
        op.operands[index] = self._converted[value, element]

    def _convert_cast(self, op: llm.CastOp | qdq.DequantizeOp | qdq.QuantizeOp) -> None:
        """Floats of every width are now codes. Only casts to and from integers are left."""
        seen, build = Range.taken_from(op, ranges.FULL), Build.before(op)
        Range.taken_from(op, ranges.NARROW)
        if not is_quantized(op.input):
            if seen is not None:
                _convert_all_uses(op.result, _wide(op.result, seen))
        elif is_float(op.result):
            replace(op, op.input)
        elif is_quantized(op.result):
            replace(op, build(qdq.ConvertOp, op.input, element=element_of(op.result)))
        else:
            op.operands[0] = build(qdq.DequantizeOp, op.input, element=f32)


def _needed(op: Operation, key: str) -> Range:
    if (found := Range.taken_from(op, key)) is None:
        remedy = "run the calibrate pass first, after any pass that adds ops"
        message = f"cannot quantize {op.name}: it has no `{key}`"
        raise InputError(Diagnostic(message, place=source_of(op), help=(remedy,)))
    return found


def _with_element(value: SSAValue, element: Attribute) -> SSAValue:
    return retype(value, tensor(shape_of(value), element))


def _wide(value: SSAValue, seen: Range) -> QuantizedType:
    return seen.element(16, _wants_centre(value))


def _is_16_bit(value: SSAValue) -> bool:
    element = element_of(value)
    return isinstance(element, QuantizedType) and element.storage_name == "u16"


def _convert_all_uses(value: SSAValue, element: Attribute) -> SSAValue:
    assert isinstance(value.owner, Operation)
    kind = qdq.conversion(is_quantized(value), to_quantized=True)
    name = value.name_hint and f"{value.name_hint}.wide"
    converted = Build.after(value.owner)(kind, value, element=element, name=name)
    value.replace_uses_with_if(converted, lambda use: use.operation is not converted.owner)
    return converted


def _wants_centre(value: SSAValue) -> bool:
    """The HTP needs zero at the middle code of a product's second operand, and norms prefer it."""
    return any(
        isinstance(use.operation, llm.RmsNormOp | llm.RopeOp)
        or (isinstance(use.operation, llm.MatMulOp | llm.AttentionOp | llm.LinearOp) and use.index)
        or (
            isinstance(use.operation, llm.ReshapeOp | llm.TransposeOp | llm.SliceOp)
            and _wants_centre(use.operation.result)
        )
        for use in value.uses
    )


def _round_constant(op: Operation, index: int) -> None:
    constant = op.operands[index].owner
    assert isinstance(constant, llm.WeightOp)
    values = finite_values(constant)
    element = (
        Range()
        .including(values)
        .element(16, not isinstance(op, llm.RmsNormOp) and _wants_centre(constant.result))
    )
    set_constant(op, index, from_array(element.from_real(values)), element)


def _round_bias(op: llm.LinearOp, bias: llm.WeightOp) -> None:
    """A bias is counted in the units of the sum that it joins, unless that would overflow."""
    values = finite_values(bias)
    scales = np.maximum(np.abs(values), 1e-20) / 2**30
    x, weight = qdq.encoding_of(op.input), qdq.encoding_of(op.weight)
    if isinstance(x, PerTensor) and weight and not isinstance(weight, PerTensor) and weight.scales:
        scales = np.maximum(scales, x.scale * weight.scales.read())
    element = QuantizedType.of("s32", PerAxis(0, from_array(scales.astype(np.float32))))
    set_constant(op, 2, from_array(element.from_real(values)), element)
