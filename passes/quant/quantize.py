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
from npuc.dialects.interfaces.quantization import (
    HasEncodings,
    HasMatrix,
    IndexedProjection,
    Lookup,
    MovesCodes,
    OperandRole,
    Projection,
    inner_tensors,
    role_of,
)
from npuc.dialects.interfaces.structure import Conversion
from npuc.dialects.model import ports
from npuc.dialects.model.entries import argument, generates
from npuc.dialects.qdq import QuantizedType
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.locations import source_of
from npuc.ir.parallel import Threads
from npuc.ir.rewriting import Build, erase_unused, replace, retype, set_name
from npuc.ir.tensors import element_of, is_quantized, shape_of, tensor
from npuc.ir.weights import Weight, from_array
from npuc.passes.quant import ranges
from npuc.passes.quant.constants import finite_values, set_constant
from npuc.passes.quant.couplings import forget_couplings
from npuc.passes.quant.gains import make_gains_exact
from npuc.passes.quant.grids import npu_grid, table_grid
from npuc.passes.quant.precision import forget_precision, precision_of
from npuc.passes.quant.ranges import Range, is_float
from npuc.passes.quant.repairs import WIDEN, Repair
from npuc.passes.quant.rescore_head import add_rescoring, is_rescored
from npuc.passes.quant.rounding import round_to_nearest
from npuc.passes.quant.scope import by_size, is_on_cpu, npu_functions
from npuc.targets.target import npu


@dataclass(frozen=True)
class Quantize(ModulePass):
    """Turns the ranges that `calibrate` found into quantized types, and rounds the weights.

    Activations get 16 bits, and keys and values are converted to `kv-bits` bits. A projection
    follows its `precision`, by default w8a16. Weights that are still floats are rounded to the
    nearest code. With `widen-caches`, attention marked `repair.widen_cache` keeps 16 bits.

    ```mlir
    %y = llm.add %a, %b {range = [-1.0, 1.0]} : tensor<?x8xf32>
    // becomes
    %y = llm.add %a, %b : tensor<?x8x!qdq.q<u16, scale 3.0518e-05, offset -32767>>
    ```
    """

    name = "quantize"
    kv_bits: int = 8
    widen_caches: bool = True

    def __post_init__(self) -> None:
        if self.kv_bits not in (8, 16):
            raise ValueError("kv-bits must be 8 or 16")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in by_size(npu_functions(op)):
            _Quantizer(self).convert(function)


class _Quantizer:
    def __init__(self, options: Quantize) -> None:
        self._options = options
        self._narrow: dict[SSAValue, Range] = {}
        self._converted: dict[tuple[SSAValue, Attribute], SSAValue] = {}

    def convert(self, function: FuncOp) -> None:
        for given in list(filter(is_float, function.args)):
            seen = _needed(function, ranges.argument_key(given.index))
            self._narrow[_with_element(given, _wide(given, seen))] = seen
        for op in function.body.block.ops:
            for alike in npu().quicker_if_alike(op):
                ranges.share(alike)
        _round_matrices(function)
        for op in list(function.body.block.ops):
            if not isinstance(op, llm.WeightOp):
                self._convert_op(op)
        erase_unused(function)
        function.update_function_type()

    def _convert_op(self, op: Operation) -> None:
        if isinstance(op, Projection):
            self._convert_projection(op)
            return
        if isinstance(op, Lookup | IndexedProjection):
            forget_precision(op)
        elif isinstance(op, HasEncodings):
            self._convert_inside(op)
            self._narrow_cache(op)
        for index, operand in enumerate(op.operands):
            if is_float(operand) and isinstance(operand.owner, llm.WeightOp) and not is_on_cpu(op):
                _round_constant(op, index)
        if isinstance(op, Conversion) and not isinstance(op, qdq.ConvertOp):
            self._convert_cast(op)
        elif not isinstance(op, ReturnOp):
            self._convert_results(op)
        if isinstance(op, IndexedProjection):
            make_gains_exact(op)

    def _convert_results(self, op: Operation) -> None:
        taken: dict[str, tuple[Range, Range | None]] = {}
        for given in list(filter(is_float, op.results)):
            if (key := ranges.result_key(given)) not in taken:
                narrow_key = ranges.result_key(given, ranges.NARROW)
                taken[key] = _needed(op, key), Range.taken_from(op, narrow_key)
            seen, narrow = taken[key][0], taken[key][1] or taken[key][0]
            result: SSAValue = given
            wide = self._result_element(op, result, seen)
            if isinstance(op, Projection) and precision_of(op).activation_bits == 8:
                result = _convert_all_uses(_with_element(result, narrow.element(8)), wide)
            self._narrow[_with_element(result, wide)] = narrow

    def _result_element(self, op: Operation, result: SSAValue, seen: Range) -> Attribute:
        usual = _wide(result, seen)
        return op.result_element(usual, npu()) if isinstance(op, HasEncodings) else usual

    def _convert_projection(self, op: Projection) -> None:
        precision = precision_of(op)
        if precision.activation_bits == 8 and op.input in self._narrow:
            self._convert_operand(op, 0, self._narrow[op.input].element(8))
        if is_float(op.input) and isinstance(op.input.owner, llm.WeightOp):
            _round_constant(op, 0)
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
        forget_couplings(op)
        if is_rescored(op):
            add_rescoring(op, precision.weight_bits)

    def _convert_inside(self, op: Operation) -> None:
        for name in inner_tensors(op):
            if name not in op.attributes:
                op.attributes[name] = _needed(op, ranges.inner_key(name)).element(16)

    def _narrow_cache(self, op: HasEncodings) -> None:
        repair = Repair.taken_from(op, WIDEN)
        if self._options.kv_bits == 16:
            return
        if repair and self._options.widen_caches:
            repair.record(op, "cache widened to 16 bits")
            return
        for index, operand in enumerate(op.operands):
            if op.operand_role(index) is OperandRole.CACHED and (seen := self._narrow.get(operand)):
                is_centred = OperandRole.CACHED in npu().centred_roles
                self._convert_operand(op, index, seen.element(8, is_centred))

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

    def _convert_cast(self, op: Conversion) -> None:
        """Floats of every width are now codes. Only casts to and from integers are left."""
        seen, build = Range.taken_from(op, ranges.FULL), Build.before(op)
        Range.taken_from(op, ranges.NARROW)
        if not is_quantized(op.operands[0]):
            if seen is not None:
                _convert_all_uses(op.result, _wide(op.result, seen))
        elif is_float(op.result) and seen and not _can_stand_in(op.operands[0], op.result):
            replace(op, build(qdq.ConvertOp, op.operands[0], element=_wide(op.result, seen)))
        elif is_float(op.result):
            replace(op, op.operands[0])
        elif is_quantized(op.result):
            replace(op, build(qdq.ConvertOp, op.operands[0], element=element_of(op.result)))
        else:
            op.operands[0] = build(qdq.DequantizeOp, op.operands[0], element=f32)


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
        isinstance(use.operation, HasMatrix) and use.index == use.operation.MATRIX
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
    return any(
        role_of(use) in npu().centred_roles
        or (isinstance(use.operation, MovesCodes) and _wants_centre(use.operation.result))
        for use in value.uses
    )


def keeps_16_bits(op: HasMatrix) -> bool:
    """An encoder's small tables do. One scale then serves all their rows, which is quicker."""
    function = op.parent_op()
    if not (isinstance(op, Lookup) and isinstance(function, FuncOp)) or generates(function):
        return False
    return op.tokens in (argument(function, ports.Positions), argument(function, ports.TokenTypes))


def _round_matrices(function: FuncOp) -> None:
    def rounded(op: HasMatrix) -> tuple[Weight, Attribute]:
        assert isinstance(op.matrix.owner, llm.WeightOp)
        make_grid = partial(table_grid if isinstance(op, Lookup) else npu_grid, precision_of(op))
        return round_to_nearest(finite_values(op.matrix.owner), make_grid).stored()

    ops = [op for op in function.body.block.ops if isinstance(op, HasMatrix)]
    ops = [op for op in ops if not keeps_16_bits(op)]
    floats = [op for op in ops if is_float(op.matrix) and llm.weight_of(op.matrix)]
    with Threads() as threads:
        begun = [threads.start(rounded, op) for op in floats]
        results = [each.result() for each in progress.track(begun)]
    for op, result in zip(floats, results, strict=True):
        set_constant(op, op.MATRIX, *result)


def _round_constant(op: Operation, index: int) -> None:
    constant = op.operands[index].owner
    assert isinstance(constant, llm.WeightOp)
    values = finite_values(constant)
    element = _wide(constant.result, Range().including(values))
    set_constant(op, index, from_array(element.from_real(values)), element)


def _units_of_sums(op: Projection) -> Array:
    """A bias's codes are added to the sums, in these units. Zero if they are unknown."""
    x, weight = qdq.encoding_of(op.input), qdq.encoding_of(op.weight)
    units = np.zeros(shape_of(op.weight)[0], np.float32)
    if isinstance(x, PerTensor) and isinstance(weight, PerTensor):
        units += x.scale * weight.scale
    elif isinstance(x, PerTensor) and isinstance(weight, PerAxis | Blockwise) and weight.scales:
        units += x.scale * weight.scales.read()
    return units


def _bias_fits(op: Projection, bias: Array) -> bool:
    return bool((np.abs(bias) < _units_of_sums(op) * npu().largest_bias_code).all())


def _split_bias(op: Projection, bias: Array) -> Operation:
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
