"""`plan-buffers`: every tensor of a CPU function gets a place in one arena."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import cpu
from npuc.dialects.cpu.buffers import ALIGNMENT, ARENA, AT, bytes_of, lifetimes
from npuc.dialects.step.variants import graphs
from npuc.ir.syntax import to_attribute


@dataclass(frozen=True)
class PlanBuffersPass(ModulePass):
    """Gives each kernel's results their offsets in the function's arena, reusing what is dead.

    The arena's size therefore follows a layer and not the model, and it stays in the processor's
    cache. Outputs are written straight to the caller's buffers, and have the offset -1.

    ```mlir
    %y = cpu.matmul %x, %w : tensor<4x16xf32>
    // becomes, in a function with {cpu.arena = 512}
    %y = cpu.matmul %x, %w {at = [256]} : tensor<4x16xf32>
    ```
    """

    name = "plan-buffers"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in graphs(op, "cpu"):
            places = _places(function)
            function.attributes[ARENA] = to_attribute(
                max((p.stop for p in places.values()), default=0)
            )
            for call in function.body.ops:
                if isinstance(call, cpu.KernelOp):
                    starts = [places[r].start if r in places else -1 for r in call.results]
                    call.attributes[AT] = to_attribute(starts)


def _places(function: FuncOp) -> dict[SSAValue, range]:
    """Each tensor, in the order that they are written, takes the first gap that holds it."""
    places: dict[SSAValue, range] = {}
    alive: dict[SSAValue, int] = {}
    for value, (written, last_read) in lifetimes(function).items():
        alive = {other: end for other, end in alive.items() if end >= written}
        start, size = 0, -(-bytes_of(value) // ALIGNMENT) * ALIGNMENT
        for taken in sorted((places[other] for other in alive), key=lambda span: span.start):
            if start + size <= taken.start:
                break
            start = taken.stop
        places[value], alive[value] = range(start, start + size), last_read
    return places
