"""Give every tensor a quantized type."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, f32
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import llm, qdq
from npuc.dialects.encodings import Blockwise, PerAxis, PerTensor
from npuc.dialects.qdq import QuantizedType
from npuc.dialects.step.ops import RopeTableOp
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.locations import source_of
from npuc.ir.rewriting import Build, erase_unused, replace, retype, set_name
from npuc.ir.tensors import element_of, is_quantized, shape_of, tensor
from npuc.ir.weights import from_array
from npuc.passes.quant import ranges
from npuc.passes.quant.constants import finite_values, set_constant
from npuc.passes.quant.gains import make_gains_exact, with_exact_gain
from npuc.passes.quant.grids import npu_grid, table_grid
from npuc.passes.quant.precision import forget_precision, precision_of
from npuc.passes.quant.ranges import Range, is_float
from npuc.passes.quant.rounding import GridMaker, round_to_nearest
from npuc.passes.quant.scope import is_on_cpu, npu_functions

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
        for op in function.body.block.ops:
            if isinstance(op, llm.AttentionOp):
                _share_query_and_key_ranges(op)
        for op in progress.track(list(function.body.block.ops)):
            if not isinstance(op, llm.WeightOp):
                self._convert_op(op)
        erase_unused(function)
        function.update_function_type()

    def _convert_op(self, op: Operation) -> None:
        if isinstance(op, llm.LinearOp):
            self._convert_projection(op)
            return
        if isinstance(op, llm.EmbeddingOp):
            _round_matrix(op, 0, partial(table_grid, precision_of(op)))
            forget_precision(op)
        elif isinstance(op, llm.AttentionOp):
            self._convert_attention(op)
        for index, operand in enumerate(op.operands):
            if is_float(operand) and isinstance(operand.owner, llm.WeightOp) and not is_on_cpu(op):
                _round_constant(op, index)
        if isinstance(op, llm.CastOp | qdq.DequantizeOp | qdq.QuantizeOp):
            self._convert_cast(op)
        elif not isinstance(op, ReturnOp):
            self._convert_results(op)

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
        if isinstance(op, llm.AttentionOp):
            return with_exact_gain(_wide(result, seen), op.value)
        if isinstance(op, llm.SigmoidOp | llm.SoftmaxOp):
            return _SIGMOID
        return _COSINE if isinstance(op, RopeTableOp) else _wide(result, seen)

    def _convert_projection(self, op: llm.LinearOp) -> None:
        precision = precision_of(op)
        if precision.activation_bits == 8 and op.input in self._narrow:
            self._convert_operand(op, 0, self._narrow[op.input].element(8))
        if is_float(op.input) and isinstance(op.input.owner, llm.WeightOp):
            _round_constant(op, 0)
        _round_matrix(op, 1, partial(npu_grid, precision))
        bias = op.bias.owner if op.bias is not None and is_float(op.bias) else None
        if isinstance(bias, llm.WeightOp) and not _bias_fits(op, finite_values(bias)):
            addition = _split_bias(op, finite_values(bias))
            self._convert_projection(op)
            self._convert_op(addition)
            return
        self._convert_results(op)
        make_gains_exact(op)
        if isinstance(bias, llm.WeightOp):
            element = QuantizedType.of("s32", PerAxis(0, from_array(_units_of_sums(op))))
            set_constant(op, 2, from_array(element.from_real(finite_values(bias))), element)
        forget_precision(op)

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
        elif is_float(op.result) and seen and not _can_stand_in(op.input, op.result):
            replace(op, build(qdq.ConvertOp, op.input, element=_wide(op.result, seen)))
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


def _can_stand_in(codes: SSAValue, floats: SSAValue) -> bool:
    """Only a projection's weight, and a table, can have a scale for each channel."""
    return isinstance(qdq.encoding_of(codes), PerTensor) or all(
        (type(use.operation), use.index) in ((llm.LinearOp, 1), (llm.EmbeddingOp, 0))
        for use in floats.uses
    )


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


def _share_query_and_key_ranges(attention: llm.AttentionOp) -> None:
    """One convolution can then make queries and keys together."""
    query, key = attention.query.owner, attention.key.owner
    if not (isinstance(query, llm.RopeOp) and isinstance(key, llm.RopeOp)):
        return
    ranges.share(query, key)
    splits = [rope.input.owner for rope in (query, key)]
    sources = [split.input.owner for split in splits if isinstance(split, llm.ReshapeOp)]
    if len(projections := [op for op in sources if isinstance(op, llm.LinearOp)]) == 2:
        ranges.share(*projections)


def _round_matrix(op: Operation, index: int, make_grid: GridMaker) -> None:
    if is_float(matrix := op.operands[index]) and isinstance(matrix.owner, llm.WeightOp):
        set_constant(op, index, *round_to_nearest(finite_values(matrix.owner), make_grid).stored())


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


def _units_of_sums(op: llm.LinearOp) -> Array:
    """The HTP takes a bias's codes in these, whatever its scale says. Zero if they are unknown."""
    x, weight = qdq.encoding_of(op.input), qdq.encoding_of(op.weight)
    units = np.zeros(shape_of(op.weight)[0], np.float32)
    if isinstance(x, PerTensor) and isinstance(weight, PerTensor):
        units += x.scale * weight.scale
    elif isinstance(x, PerTensor) and isinstance(weight, PerAxis | Blockwise) and weight.scales:
        units += x.scale * weight.scales.read()
    return units


def _bias_fits(op: llm.LinearOp, bias: Array) -> bool:
    return bool((np.abs(bias) < _units_of_sums(op) * 2**30).all())


def _split_bias(op: llm.LinearOp, bias: Array) -> Operation:
    """Give the bias an addition of its own, which is returned."""
    assert op.bias is not None
    name, whole, biases = op.result.name_hint, _needed(op, ranges.FULL), Range().including(bias)
    total = Build.after(op)(llm.AddOp, op.result, op.bias, name=name)
    op.result.replace_uses_with_if(total, lambda use: use.operation is not total.owner)
    set_name(op.result, name and f"{name}.product")
    op.operands = op.operands[:2]
    addition = total.owner
    assert isinstance(addition, Operation)
    whole.record(addition, ranges.FULL)
    Range(whole.low - biases.high, whole.high - biases.low).record(op, ranges.FULL)
    if narrow := Range.taken_from(op, ranges.NARROW):
        narrow.record(addition, ranges.NARROW)
    return addition
