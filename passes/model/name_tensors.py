"""`name-tensors`: stable, unique names from the source modules."""

from collections import Counter
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import OpResult, SSAValue
from xdsl.irdl import IRDLOperation
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.dialects.interfaces.structure import WholeModule
from npuc.ir.locations import module_path
from npuc.ir.rewriting import functions, set_name, valid_name


@dataclass(frozen=True)
class NameTensorsPass(ModulePass):
    """Names each tensor after the module that computes it, uniquely within its function.

    A name depends only on the ops of its own module, so an edit elsewhere doesn't change it.
    Tensors that have no module keep the names that they were given. The names go on into the QNN
    graphs and every report.

    ```mlir
    %0 = llm.linear %x, %w : tensor<?x8xf32> loc("mlp.up_proj")
    // becomes
    %mlp.up_proj = llm.linear %x, %w : tensor<?x8xf32> loc("mlp.up_proj")
    ```
    """

    name = "name-tensors"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            _name_all(function)


def _name_all(function: FuncOp) -> None:
    values: list[SSAValue] = [*function.args]
    values += [result for op in function.body.walk() for result in op.results]
    taken: set[str | None] = set()
    repeats = Counter[str]()
    # Names that already fit go first, so that a new tensor never displaces an old one.
    for value in sorted(values, key=lambda value: not _fits(value)):
        stem = str(value.name_hint) if _fits(value) else _stem(value)
        set_name(value, stem)
        while value.name_hint in taken:
            repeats[stem] += 1
            set_name(value, f"{stem}.{repeats[stem]}")
        taken.add(value.name_hint)


def _fits(value: SSAValue) -> bool:
    path = module_path(value.op) if isinstance(value, OpResult) else None
    return value.name_hint is not None and value.name_hint.startswith(valid_name(path or ""))


def _stem(value: SSAValue) -> str:
    if not isinstance(value, OpResult):
        return "input"
    op, path = value.op, module_path(value.op)
    kind = op.name.partition(".")[2]
    if len(op.results) > 1 and isinstance(op, IRDLOperation):
        declared = op.get_irdl_definition().results
        kind = declared[value.index][0] if len(declared) == len(op.results) else kind
    if any(isinstance(use.operation, llm.LinearOp) and use.index == 2 for use in value.uses):
        kind = "bias"
    if path is None:
        return kind
    return path if isinstance(op, WholeModule) else f"{path}.{kind}"
