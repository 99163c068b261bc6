"""`fit-context`: settles what a model does differently in long texts."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.dialects.step.ops import RopeTableOp
from npuc.ir.remarks import remark
from npuc.ir.rewriting import Build, erase_unused, functions


@dataclass(frozen=True)
class FitContextPass(ModulePass):
    """Removes each `llm.by_length`, for texts of up to `context` tokens.

    If the context is within the limit, the short operand is all that is needed. Past it, LongRoPE's
    two tables become one that has both sets of frequencies, and the runtime chooses between them.
    Of any other pair the long one is kept, so it must be right for short texts too.

    ```mlir
    %cos = llm.by_length %short_cos, %long_cos, %positions {limit = 4096} : tensor<?x1xf32>
    // becomes, with context=8192
    %cos, %sin = step.rope_table %positions
        {frequencies = [1.0], long_frequencies = [0.25], limit = 4096}
        : tensor<?x1xf32>, tensor<?x1xf32>
    ```
    """

    name = "fit-context"
    context: int = 1024

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            choices = [each for each in function.body.ops if isinstance(each, llm.ByLengthOp)]
            tables: dict[object, RopeTableOp] = {}
            for choice in choices:
                is_short = self.context <= choice.option("limit")
                settled = choice.short if is_short else _for_any_length(choice, tables)
                choice.result.replace_all_uses_with(settled)
            if choices:
                erase_unused(function)


def _for_any_length(choice: llm.ByLengthOp, tables: dict[object, RopeTableOp]) -> SSAValue:
    """The cosines and the sines share one of the `tables`."""
    short, long, limit = key = choice.short.owner, choice.long.owner, choice.option("limit")
    if not (isinstance(short, RopeTableOp) and isinstance(long, RopeTableOp)):
        return choice.long
    if key not in tables:
        remark(choice, f"a text is read again when it passes {limit} tokens")
        table = RopeTableOp.make(
            short.positions,
            types=short.result_types,
            frequencies=short.option("frequencies"),
            long_frequencies=long.option("frequencies"),
            limit=limit,
        )
        tables[key] = Build.before(choice).insert(table)
    return tables[key].cos if choice.short is short.cos else tables[key].sin
