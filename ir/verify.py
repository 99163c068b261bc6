"""Verifying a module op by op, so that each error names its culprit."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice

from xdsl.dialects.builtin import ModuleOp, UnregisteredOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, ErasedSSAValue, Operation, SSAValue
from xdsl.traits import IsolatedFromAbove
from xdsl.utils.exceptions import VerifyException

from npuc.ir.diagnostics import InputError, NpucError
from npuc.ir.locations import at_op
from npuc.ir.ops import PlainOp
from npuc.ir.symbols import symbol_name

_MOST_ERRORS = 20


def verify(module: ModuleOp, is_input: bool = False) -> None:
    """Raise `InputError` with the ops that break a rule.

    Input is refused for an undeclared attribute too. Between passes, one may be a plugin's note.
    """
    undeclared = _undeclared_attributes(module) if is_input else ()
    faults = islice(chain(undeclared, _faults(module, set())), _MOST_ERRORS)
    if problems := [at_op(op, f"{op.name}: {fault}") for op, fault in faults]:
        raise InputError(*problems)


def _undeclared_attributes(module: ModuleOp) -> Iterator[tuple[Operation, str]]:
    for op in module.walk():
        try:
            if isinstance(op, PlainOp):
                op.check_attributes(op.attributes)
        except VerifyException as error:
            yield op, str(error)


def _faults(op: Operation, defined: set[SSAValue]) -> Iterator[tuple[Operation, str]]:
    """One fault at most for each op. `defined` holds the values that `op` may use."""
    if fault := _operand_fault(op, defined) or _structure_fault(op):
        yield op, fault
    inner = list(_inner_faults(op, defined)) if op.regions else []
    yield from inner
    # xDSL's traits would say again, less exactly, what is wrong inside the op.
    if not fault and not inner and (fault := _own_fault(op)):
        yield op, fault


def _inner_faults(op: Operation, defined: set[SSAValue]) -> Iterator[tuple[Operation, str]]:
    for region in op.regions:
        visible = (
            set() if op.has_trait(IsolatedFromAbove, value_if_unregistered=False) else {*defined}
        )
        for block in region.blocks:
            visible.update(block.args)
            for inner in block.ops:
                yield from _faults(inner, visible)
                visible.update(inner.results)
            if isinstance(op, ModuleOp):
                yield from _repeated_symbols(block)


def _operand_fault(op: Operation, defined: set[SSAValue]) -> str | None:
    for number, operand in enumerate(op.operands):
        if isinstance(operand, ErasedSSAValue):
            return f"operand {number} is the result of an op that was erased"
        if operand not in defined:
            name = f" (%{operand.name_hint})" if operand.name_hint else ""
            return f"operand {number}{name} is not defined earlier in this function"
    return None


def _structure_fault(op: Operation) -> str | None:
    if isinstance(op, FuncOp) and len(op.regions) == 1 and op.regions[0].blocks:
        if len(op.body.blocks) > 1:
            return "a function must be a single block"
        if not isinstance(op.body.block.last_op, ReturnOp):
            return "a function must end with func.return"
    elif isinstance(op, ReturnOp):
        if not isinstance(function := op.parent_op(), FuncOp) or op.next_op is not None:
            return "it must be the last op of a function"
        declared = getattr(function.properties.get("function_type"), "outputs", None)
        if declared is not None and declared.data != tuple(op.operand_types):
            given, wanted = (
                ", ".join(map(str, t)) or "nothing" for t in (op.operand_types, declared)
            )
            return f"it returns {given}, but the function declares {wanted}"
    return None


def _own_fault(op: Operation) -> str | None:
    try:
        if not isinstance(op, UnregisteredOp):
            op.verify_()
    except VerifyException as error:
        return " ".join(str(error).split())
    except NpucError as error:
        return error.diagnostics[0].message
    except Exception as error:
        # A verifier may trip over a malformed neighbour before that is itself verified.
        return f"it is malformed ({type(error).__name__}: {error})"
    return None


def _repeated_symbols(block: Block) -> Iterator[tuple[Operation, str]]:
    seen = set()
    for op in block.ops:
        if (name := symbol_name(op)) is not None and name in seen:
            yield op, f"@{name} is already defined"
        seen.add(name)
