"""`dequantize-cpu`: a CPU function computes in float32, between its quantized ends."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, f16, f32
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Operation, OpResult, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from npuc.dialects import blocks, cpu, llm, qdq
from npuc.dialects.interfaces.quantization import HasMatrix
from npuc.dialects.interfaces.structure import Conversion
from npuc.dialects.step.variants import graphs
from npuc.ir.graphs import users
from npuc.ir.ops import is_index
from npuc.ir.rewriting import Build, erase_unused, replace, retype
from npuc.ir.tensors import element_of, is_integer, is_quantized, shape_of, tensor
from npuc.ir.weights import Weight, from_array
from npuc.passes.cpu.lowering.rewriter import is_held_as_float, why_not_on_cpu
from npuc.passes.quant.constants import finite_values
from npuc.passes.steps.marks import marks_of


@dataclass(frozen=True)
class DequantizeCpuPass(ModulePass):
    """Makes the tensors inside each CPU function float32, and converts only at its ends.

    The roundings that the NPU would have made in between are dropped, so results change within the
    quantization's error. The cache keeps its type. A quantized matrix becomes Q8_0 blocks.

    ```mlir
    %y = llm.neg %x : tensor<4x!qdq.q<u16, scale 0.5, offset -100>>
    // becomes
    %real = qdq.dequantize %x : tensor<4xf32>
    %negated = llm.neg %real : tensor<4xf32>
    %y = qdq.quantize %negated : tensor<4x!qdq.q<u16, scale 0.5, offset -100>>
    ```
    """

    name = "dequantize-cpu"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        constants: _Constants = {}
        for function in graphs(op, "cpu"):
            _Converter(constants).convert(function)


_Constants = dict[tuple[Weight, Attribute, bool], Weight]


def _keeps_type(op: Operation, index: int) -> bool:
    """Whether the op reads this operand as it is stored."""
    if isinstance(op, ReturnOp) or why_not_on_cpu(op) or is_integer(op.operands[index]):
        return True
    if isinstance(op, cpu.KernelOp) and op.STORED is not None:
        return index in op.STORED
    return op.dialect_name() == "cpu" or (isinstance(op, qdq.DequantizeAddOp) and index == 0)


def _wanted(op: Operation, index: int) -> Attribute:
    if isinstance(op, llm.LowRankOp) and index >= op.FIRST_FACTOR:
        return f16
    return element_of(op.operands[index]) if _keeps_type(op, index) else f32


def _becomes_float(op: Operation) -> bool:
    if op.dialect_name() == "cpu":
        is_early = isinstance(op, cpu.KernelOp) and op.STORED is not None
        return is_early and not isinstance(op, cpu.CacheEntriesOp)
    return bool(op.operands) and not why_not_on_cpu(op)


class _Converter:
    def __init__(self, constants: _Constants) -> None:
        self._constants = constants
        self._converted: dict[tuple[SSAValue, Attribute], SSAValue] = {}

    def convert(self, function: FuncOp) -> None:
        needed = {op: [_wanted(op, i) for i in range(len(op.operands))] for op in function.body.ops}
        changing = set(filter(_becomes_float, needed))
        for op, elements in needed.items():
            if op in changing and isinstance(op, Conversion):
                replace(op, op.operands[0])
                continue
            op.operands = [self._as(*pair, op) for pair in zip(op.operands, elements, strict=True)]
            if op in changing:
                op.attributes.pop("scores", None)
                for result in op.results:
                    if is_held_as_float(result) or not is_index(result):
                        retype(result, tensor(shape_of(result)))
        erase_unused(function)

    def _as(self, value: SSAValue, element: Attribute, user: Operation) -> SSAValue:
        if element_of(value) == element:
            return value
        if (value, element) not in self._converted:
            self._converted[value, element] = self._conversion(value, element, user)
        return self._converted[value, element]

    def _conversion(self, value: SSAValue, element: Attribute, user: Operation) -> SSAValue:
        source = value.op if isinstance(value, OpResult) else user
        build = Build(InsertPoint.before(user), source.location)
        if element != f32:
            value = self._as(value, f32, user)
        elif isinstance(source, llm.WeightOp):
            return llm.constant(
                build, self._float_weight(source), shape_of(value), f32, value.name_hint
            )
        sides = is_quantized(value), is_quantized(tensor([], element))
        name = value.name_hint and f"{value.name_hint}.{'real' if element == f32 else 'stored'}"
        kind = qdq.conversion(*sides) if any(sides) else llm.CastOp
        return build(kind, value, element=element, name=name, **marks_of(source))

    def _float_weight(self, op: llm.WeightOp) -> Weight:
        is_matrix = len(shape_of(op.result)) == 2 and all(
            isinstance(user, HasMatrix) for user in users(op.result)
        )
        key = (op.weight, op.result.type, is_matrix)
        if key not in self._constants:
            values = finite_values(op)
            if is_matrix and is_quantized(op.result):
                packed = from_array(blocks.to_blocks(values, "q8_0"))
                self._constants[key] = blocks.as_blocks(packed, "q8_0", values.shape[1])
            else:
                self._constants[key] = from_array(values)
        return self._constants[key]
