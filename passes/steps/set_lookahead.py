"""`set-lookahead`: makes lookahead decoding a bundle's default."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.dialects.step.lookahead import NEEDS_TREES, LookaheadShape
from npuc.dialects.step.variants import caches
from npuc.ir.diagnostics import InputError
from npuc.targets.bundle.settings import LOOKAHEAD, write_setting


@dataclass(frozen=True)
class SetLookaheadPass(ModulePass):
    """Records lookahead decoding's settings, which `npuc run` then uses unless told otherwise.

    They need a verify step of (window + gcap) × (ngram − 1) rows, which `specialize` makes.

    ```mlir
    builtin.module attributes {step.lookahead = {ngram = 3, window = 2, gcap = 2}} {
    ```
    """

    name = "set-lookahead"

    ngram: int = 3
    window: int = 2
    gcap: int = 2

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(cache.describe().is_state for cache in caches(op)):
            raise InputError(NEEDS_TREES, help="use --speculate retrieval")
        write_setting(op, LOOKAHEAD, LookaheadShape(self.ngram, self.window, self.gcap))
