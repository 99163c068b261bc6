"""`expand-ops`: lowers the ops that plugins bring to the ops that npuc knows."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from npuc.ir.diagnostics import InputError
from npuc.ir.locations import at_op
from npuc.ir.rewriting import Build, functions, replace

_MOST_ROUNDS = 32


@dataclass(frozen=True)
class ExpandOpsPass(ModulePass):
    """Replaces each op that has an `expand` method with the ops that the method builds.

    It is the easy way for a plugin's op to compile. `npuc compile` runs it before calibration, so
    what the op expands to is quantized, placed and lowered like any other part of the model.

    ```mlir
    %y = demo.square %x : tensor<4x8xf32>
    // becomes, if its `expand` returns build(llm.MulOp, self.input, self.input)
    %y = llm.mul %x, %x : tensor<4x8xf32>
    ```
    """

    name = "expand-ops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for _ in range(_MOST_ROUNDS):
            waiting = [o for f in functions(op) for o in f.body.ops if hasattr(o, "expand")]
            if not waiting:
                return
            for each in waiting:
                _expand(each)
        raise InputError(at_op(waiting[0], f"{waiting[0].name} expands without end"))


def _expand(op: Operation) -> None:
    built = op.expand(Build.before(op))  # type: ignore[attr-defined]
    values = [built] if isinstance(built, SSAValue) else list(built or ())
    if tuple(value.type for value in values) != tuple(op.result_types):
        given, wanted = (", ".join(str(v.type) for v in group) for group in (values, op.results))
        raise InputError(at_op(op, f"{op.name} expands to {given or 'nothing'}, not to {wanted}"))
    replace(op, *values)
