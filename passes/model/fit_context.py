"""`fit-context`: settles what a model does differently in long texts."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.ir.remarks import remark
from npuc.ir.rewriting import erase_unused, functions


@dataclass(frozen=True)
class FitContextPass(ModulePass):
    """Replaces each `llm.by_length` with what it gives in a text of `context` tokens.

    Cached keys cannot be turned again when a text grows. So a bundle whose context is past
    LongRoPE's limit uses the long frequencies from its first token, as llama.cpp does.

    ```mlir
    %cos = llm.by_length %short, %long, %positions {limit = 4096} : tensor<?x2xf32>
    %y = llm.rope %x, %cos, %sin : tensor<?x2x4xf32>
    // becomes, with context=1024
    %y = llm.rope %x, %short, %sin : tensor<?x2x4xf32>
    ```
    """

    name = "fit-context"
    changes_model = True
    context: int = 1024

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            choices = [each for each in function.body.ops if isinstance(each, llm.ByLengthOp)]
            for choice in choices:
                is_long = self.context > (limit := choice.option("limit"))
                if is_long:
                    remark(choice, f"every text is treated as one of more than {limit} tokens")
                choice.result.replace_all_uses_with(choice.long if is_long else choice.short)
            if choices:
                erase_unused(function)
