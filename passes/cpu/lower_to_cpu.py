"""`lower-to-cpu`: llm and qdq ops become calls of the CPU's kernels."""

import itertools
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, f32, i32
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import cpu, llm, qdq
from npuc.dialects.cpu.base import is_dense
from npuc.dialects.cpu.checks import has_own_buffer, takes_strided
from npuc.dialects.interfaces.structure import Conversion
from npuc.dialects.step.variants import graphs
from npuc.ir.diagnostics import Diagnostic, RefusalError
from npuc.ir.locations import at_op
from npuc.ir.rewriting import erase_unused, returned
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import element_of, is_integer, is_static
from npuc.passes.cpu.lowering.rewriter import CpuRewriter, why_not_on_cpu
from npuc.targets.lowering import lower

_MOST_ROUNDS = 32


@dataclass(frozen=True)
class LowerToCpuPass(ModulePass):
    """Writes each CPU function's ops as kernel calls, and keeps its signature.

    Reshapes and slices of rows become views. A product with Q8_0 or Q4_0 weights rounds its input
    to 8-bit blocks, as llama.cpp does; the rest is exact but for the order of sums. If any op has
    no kernel, all such ops are listed and nothing changes.

    ```mlir
    %y = llm.linear %x, %w : tensor<4x16xf32>
    // becomes, if %w is from_blocks(…)
    %x.blocks = cpu.quantize_rows %x : tensor<4x8x!cpu.blocks>
    %y = cpu.matmul %x.blocks, %w : tensor<4x16xf32>
    ```
    """

    name = "lower-to-cpu"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        chosen = graphs(op, "cpu")
        # A plugin's lowering may build llm ops, which the next round lowers.
        for rounds in itertools.count():
            pending = [each for f in chosen for each in f.body.ops if _needs_lowering(each)]
            if not pending:
                break
            if rounds == _MOST_ROUNDS:
                raise RefusalError(_refusal(pending[0], "its lowering never ends"))
            _lower_all(pending)
        for function in chosen:
            _give_outputs_buffers(function)
            _copy_strided_operands(function)
            erase_unused(function)


def _lower_all(ops: list[Operation]) -> None:
    if failures := [_refusal(op, obstacle) for op in ops if (obstacle := _obstacle(op))]:
        raise RefusalError(*dict.fromkeys(failures))
    for op in ops:
        if not lower(op, "cpu", CpuRewriter(op)):
            raise RefusalError(_refusal(op, "each of its lowerings declined"))


def _refusal(op: Operation, obstacle: str) -> Diagnostic:
    return at_op(op, f"{op.name} cannot run on the CPU: {obstacle}")


def _needs_lowering(op: Operation) -> bool:
    return op.dialect_name() != "cpu" and not isinstance(op, llm.WeightOp | ReturnOp)


def _obstacle(op: Operation) -> str | None:
    if reason := why_not_on_cpu(op):
        return reason
    values = [*op.operands, *op.results]
    if not all(map(is_static, values)):
        return "its sizes are open; run specialize and outline first"
    if isinstance(op, llm.LowRankOp):  # its kernel checks the factors
        del values[op.FIRST_FACTOR : -1]
    others = [value for value in values if element_of(value) not in (f32, i32)]
    if len(others) > isinstance(op, (Conversion, qdq.DequantizeAddOp)):
        return "its tensors are not float32; run dequantize-cpu first"
    return None


def _copy(value: SSAValue, user: Operation) -> SSAValue:
    """A copy with adjacent rows. Codes go by way of their real values, which is exact."""
    if is_integer(value):
        raise RefusalError(at_op(user, "the CPU has no kernel that copies plain integers"))
    calls = CpuRewriter(user)
    real = value if element_of(value) == f32 else calls(cpu.DequantizeOp, value)
    return calls(cpu.QuantizeOp, real, element=element_of(value))


def _give_outputs_buffers(function: FuncOp) -> None:
    end = returned(function)
    for index, value in enumerate(end.operands):
        if not has_own_buffer(function, index):
            end.operands[index] = _copy(value, end)


def _copy_strided_operands(function: FuncOp) -> None:
    for op in function.body.ops:
        if isinstance(op, cpu.ViewOp) and op.keeps_rows and not is_dense(op.input):
            op.attributes.setdefault("start", to_attribute(0))
        for index, value in enumerate(op.operands):
            if not is_dense(value) and not takes_strided(op, index):
                op.operands[index] = _copy(value, op)
