"""Kernel calls that take their operands, shapes and meaning from another dialect's op."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, TypeVar

from xdsl.irdl import (
    OptionalDef,
    VariadicDef,
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    var_operand_def,
)

from npuc.dialects.cpu.base import KernelOp, expect_floats
from npuc.ir.arrays import Array
from npuc.ir.ops import TensorOp, require
from npuc.ir.tensors import Shape, shape_of


class Derived(KernelOp, TensorOp):
    """It is no subclass of its source, since passes must not take it for one."""

    SOURCE: ClassVar[type[TensorOp]]

    def check(self) -> None:
        """What its kernel asks, beyond what the source does."""
        expect_floats(*self.operands, self.result)
        has_rows = len(shape_of(self.operands[0])) >= 2
        require(has_rows, "the operand must have rows, and at least one more axis")

    def result_shape(self) -> Shape:
        self.check()
        return self.SOURCE.result_shape(self)

    def evaluate(self, *inputs: Array) -> Array:
        return self.SOURCE.evaluate(self, *inputs)


_Op = TypeVar("_Op", bound=Derived)


def derived_from(source: type[TensorOp]) -> Callable[[type[_Op]], type[_Op]]:
    """Defines the op, with the operands of `source` and the attributes that it cannot lack."""

    def define(kind: type[_Op]) -> type[_Op]:
        definition = source.get_irdl_definition()
        for name, operand in definition.operands:
            many = opt_operand_def if isinstance(operand, OptionalDef) else var_operand_def
            setattr(kind, name, many() if isinstance(operand, VariadicDef) else operand_def())
        for name, attribute in definition.attributes.items():
            if not isinstance(attribute, OptionalDef):
                setattr(kind, name, attr_def(attribute.constr))
        irdl_op_definition(kind).SOURCE = source
        return kind

    return define
