"""`quantize-blocks`: the CPU's matrices become Q8_0 or Q4_0 blocks."""

from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, f32
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from npuc.dialects import blocks, llm
from npuc.dialects.cpu.products import format_of
from npuc.dialects.interfaces.quantization import HasMatrix
from npuc.dialects.llm.mixtures import is_router
from npuc.dialects.model.entries import generates
from npuc.dialects.step.variants import target_of
from npuc.ir.rewriting import functions, returned
from npuc.ir.tensors import shape_of
from npuc.passes.quant.constants import float_weight, set_constant
from npuc.passes.quant.reference import keep_reference

_ROUNDED = llm.LinearOp | llm.IndexedLinearOp | llm.EmbeddingOp


@dataclass(frozen=True)
class QuantizeBlocksPass(ModulePass):
    """Rounds the float matrices of the CPU's projections and embeddings to blocks of 32.

    `format` is that of the projections. Without it they get q8_0, and those that are in blocks
    already, as a GGUF file's are, stay unchanged. The embedding and the LM head lose most by
    rounding: they get `tables`, unless they are in blocks already. A router of experts is small,
    and stays in floats. No weight is read yet.

    ```mlir
    %w = llm.weight stored(#file0, "up_proj.weight") : tensor<16x64xf32>
    // becomes
    %w = llm.weight from_blocks(to_blocks(stored(#file0, "up_proj.weight"), "q8_0"), "q8_0", 64)
        : tensor<16x64xf32>
    ```
    """

    name = "quantize-blocks"

    format: Literal["q8_0", "q4_0"] | None = None
    tables: Literal["q8_0", "q4_0"] = "q8_0"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        keep_reference(op)
        for function in functions(op):
            for each in function.body.ops:
                if isinstance(each, _ROUNDED) and target_of(each) == "cpu" and not is_router(each):
                    self._round(each, is_table(each, function))

    def _round(self, op: HasMatrix, is_table: bool) -> None:
        matrix, asked = op.matrix, None if is_table else self.format
        if (weight := float_weight(matrix)) is None:
            return
        if (held := format_of(matrix)) == "f32" or asked not in (None, held):
            format = self.tables if is_table else asked or "q8_0"
            set_constant(op, op.MATRIX, blocks.rounded(weight, format, shape_of(matrix)[1]), f32)


def is_table(op: Operation, function: FuncOp) -> bool:
    """Whether the op is a model's embedding or its LM head."""
    ends = returned(function).operands
    uncapped = (x.owner.input if isinstance(x.owner, llm.SoftCapOp) else x for x in ends)
    is_last = op.results[0] in uncapped
    return isinstance(op, llm.EmbeddingOp) or (is_last and generates(function))
