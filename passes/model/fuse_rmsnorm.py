"""`fuse-rmsnorm`: turns RMSNorm written out in primitives into one op."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from npuc.ir import remarks
from npuc.ir.graphs import producers
from npuc.ir.rewriting import functions, replace
from npuc.passes.model.rmsnorm.in_llm import LlmReading
from npuc.passes.model.rmsnorm.matching import DeclinedError, match_norm

if TYPE_CHECKING:
    from npuc.passes.model.rmsnorm.in_qnn import QnnReading

_USUAL_EPSILON = 1e-6
_REDUCTIONS = ("llm.mean", "llm.sum", "qnn.reduce_mean", "qnn.reduce_sum")


@dataclass(frozen=True)
class FuseRmsNormPass(ModulePass):
    """Turns RMSNorm written out in primitives into one op, in the `llm` dialect or a QNN graph.

    The square may be a power or a product, the mean a sum with a division, and the root a square
    root, a reciprocal root or a power. Operands may come in any order, with casts between them,
    and with or without a weight and an epsilon. It declines, with a remark, if the axis is not the
    last or a value inside has another user. Results change only by the rounding that is removed.

    Dumps of QNN graphs often leave out their constants. The pass then takes them to be what a norm
    would have, and warns of it; `epsilon` gives the one that can't be known, by default 1e-6.

    ```mlir
    %square = llm.mul %x, %x : tensor<4x8xf32>
    %mean = llm.mean %square {axis = -1} : tensor<4x1xf32>
    %sum = llm.add %mean, %epsilon : tensor<4x1xf32>
    %scale = llm.rsqrt %sum : tensor<4x1xf32>
    %normal = llm.mul %x, %scale : tensor<4x8xf32>
    %y = llm.mul %normal, %weight : tensor<4x8xf32>
    // becomes
    %y = llm.rms_norm %x, %weight {epsilon = 1.0e-05} : tensor<4x8xf32>
    ```
    """

    name = "fuse-rmsnorm"
    epsilon: float | None = None

    def __post_init__(self) -> None:
        if self.epsilon is not None and not 0 <= self.epsilon < 1:
            raise ValueError("epsilon must be from 0 to 1")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        starts = [o for f in functions(op) for o in f.body.ops if o.name in _REDUCTIONS]
        guessed = sum(self._fuse(start) for start in starts if start.parent is not None)
        if guessed and self.epsilon is None:
            remarks.warn(
                f"the graph leaves out the constants of {guessed} fused "
                f"norm{'s' * (guessed > 1)}, so the usual ones were assumed",
                help="give the model's own epsilon, as in fuse-rmsnorm{epsilon=1e-5}",
            )

    def _fuse(self, reduction: Operation) -> bool:
        """Returns whether it fused on a guess."""
        reading = _reading_for(reduction)
        try:
            usual = _USUAL_EPSILON if self.epsilon is None else self.epsilon
            norm = match_norm(reduction, reading, usual)
        except DeclinedError as reason:
            remarks.remark(reduction, f"not fused: {reason}")
            return False
        if norm is None:
            return False
        last = norm.ops[-1]
        feeding = list(producers(last))
        replace(last, reading.fuse(norm))
        _erase_unused(feeding)
        return getattr(reading, "guessed", False)


def _reading_for(reduction: Operation) -> LlmReading | QnnReading:
    if reduction.dialect_name() == "llm":
        return LlmReading()
    from npuc.passes.model.rmsnorm.in_qnn import QnnReading  # that dialect is slow to import

    return QnnReading()


def _erase_unused(ops: list[Operation]) -> None:
    """Erase these if nothing uses them now, and so on with what they used."""
    while ops:
        op = ops.pop()
        if op.parent and is_trivially_dead(op):
            ops += producers(op)
            Rewriter.erase_op(op)
