"""`clean-up`: removes the work that other passes leave behind. It is exact."""

from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.traits import Pure
from xdsl.transforms.common_subexpression_elimination import OperationInfo

from npuc.dialects import llm
from npuc.dialects.interfaces.structure import Conversion
from npuc.dialects.step.variants import has_another_role
from npuc.ir.graphs import users
from npuc.ir.rewriting import erase_unused, functions, replace, returned
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import element_of


@dataclass(frozen=True)
class CleanUpPass(ModulePass):
    """Removes unused and repeated ops, joins chains of reshapes and of transposes, and drops the
    reshapes, transposes and conversions that change nothing. No result changes by a bit.

    ```mlir
    %a = llm.reshape %x : tensor<2x16xf32>
    %b = llm.reshape %a : tensor<32xf32>
    // becomes
    %b = llm.reshape %x : tensor<32xf32>
    ```
    """

    name = "clean-up"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            _simplify(function)
            erase_unused(function)


def _simplify(function: FuncOp) -> None:
    """xDSL's own `cse` would also merge the constants and the copies that must stay apart."""
    seen: dict[Hashable, Operation] = {}
    for op in function.body.ops:
        if len(op.results) != 1 or op.regions or not op.has_trait(Pure):
            continue
        _join_with_producer(op)
        if _changes_nothing(op):
            same = op.operands[0]
        else:
            # Equal constants of two modules stay apart, so that each keeps its source.
            place = None if op.operands else op.location
            same = seen.setdefault((OperationInfo(op), place), op).results[0]
        if same is not op.results[0] and not _keeps_a_role_apart(op.results[0], same, function):
            replace(op, same)


def _join_with_producer(op: Operation) -> None:
    if not isinstance(op, llm.ReshapeOp | llm.TransposeOp):
        return
    inner = op.input.owner
    # A change of element type on the way would round.
    if type(inner) is not type(op) or element_of(inner.input) != element_of(op.input):
        return
    if isinstance(op, llm.TransposeOp):
        first = inner.option("order")
        op.attributes["order"] = to_attribute([first[axis] for axis in op.option("order")])
    op.operands = [inner.input]


def _changes_nothing(op: Operation) -> bool:
    if isinstance(op, llm.TransposeOp):
        if op.option("order") != sorted(op.option("order")):
            return False
    elif not isinstance(op, llm.ReshapeOp | Conversion):
        return False
    return op.operands[0].type == op.result.type


def _keeps_a_role_apart(value: SSAValue, same: SSAValue, function: FuncOp) -> bool:
    """Whether `value` is the copy that `assign-io` made so that an output has only that role."""
    return (
        function.res_attrs is not None
        and any(isinstance(user, ReturnOp) for user in users(value))
        and has_another_role(same, returned(function).operands)
    )
