"""`place-on-cpu`: a whole model, or a copy of it, goes to the CPU."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from npuc.dialects import llm
from npuc.dialects.cpu.products import format_of
from npuc.dialects.model.entries import entry_of
from npuc.dialects.step.variants import target_of
from npuc.ir.rewriting import functions
from npuc.ir.symbols import symbol_name
from npuc.passes.steps.marks import place

COPY_SUFFIX = "_cpu"


@dataclass(frozen=True)
class PlaceOnCpuPass(ModulePass):
    """Marks every function to run on the CPU, where the quantization passes leave it in float.

    With `copy`, each function stays as it is, and a copy named `NAME_cpu` is marked. That is how
    `--mode npu-prefill` gets both of its halves from one float model. With `if-blocks`, only
    functions whose projections are mostly Q8_0 or Q4_0 blocks are taken: copied before any
    rewrite, they keep those unchanged.

    ```mlir
    func.func @forward(%tokens: tensor<?xi32>, %positions: tensor<?xi32>)
    // becomes
    func.func @forward(%tokens: tensor<?xi32>, %positions: tensor<?xi32>)
        attributes {target = "cpu", why = "the mode runs the whole model on the CPU"}
    ```
    """

    name = "place-on-cpu"

    copy: bool = False
    if_blocks: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        taken = {symbol_name(each) for each in op.ops}
        for function in functions(op):
            name = function.sym_name.data + COPY_SUFFIX
            if self.if_blocks and not _holds_blocks(function):
                continue
            if not self.copy:
                place(function, "cpu", "the mode runs the whole model on the CPU")
            elif (entry := entry_of(function)) and entry.gives_rows:
                continue  # an image is part of a prompt
            elif target_of(function) != "cpu" and name not in taken:
                copy = function.clone()
                copy.sym_name = StringAttr(name)
                place(copy, "cpu", "the mode decodes on the CPU")
                Rewriter.insert_op(copy, InsertPoint.after(function))


def _holds_blocks(function: FuncOp) -> bool:
    projections = [op for op in function.body.ops if isinstance(op, llm.LinearOp)]
    return 2 * sum(format_of(op.weight) != "f32" for op in projections) > len(projections)
