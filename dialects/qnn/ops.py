"""The `qnn` dialect: one op for each QNN node, with its parameters as attributes.

Plain integers are uint32 (int32 where QNN wants that) and plain floats are float32. Any other
parameter is written with its type, as in `0 : i32`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute, Dialect, SSAValue
from xdsl.irdl import (
    attr_def,
    irdl_op_definition,
    opt_attr_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from npuc.dialects.llm.weight import WeightAttr
from npuc.dialects.qnn import semantics
from npuc.dialects.qnn.attributes import attribute_for, param_for, tensor_of
from npuc.dialects.qnn.graph import STOCK_PACKAGE, DataType, Node, Tensor
from npuc.dialects.qnn.op_table import SPECS, OpSpec, spec_of
from npuc.dialects.qnn.shapes import malformation
from npuc.ir.arrays import Array
from npuc.ir.interpreter import Context, Runnable
from npuc.ir.locations import source_of
from npuc.ir.ops import PlainOp
from npuc.ir.syntax import parse_weight, print_weight

NODE_NAME = "qnn.name"
"""On an op: its node's name, if that is not its first result's."""
TENSOR_NAMES = "qnn.tensors"
"""On an op: its results' names, where an SSA name cannot spell them."""
_PLACEMENT = ("target", "part", "binary")


class NodeOp(PlainOp, Runnable):
    """A QNN node. Attributes with a dot in their name, and placement, are not parameters."""

    SPEC: ClassVar[OpSpec | None] = None

    inputs = var_operand_def()
    outputs = var_result_def()
    traits = traits_def(Pure())

    @property
    def op_type(self) -> str:
        """QNN's name for the op, such as `ElementWiseAdd`."""
        return self.SPEC.type if self.SPEC else str(self.option("qnn.type"))

    def to_node(self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Node:
        params = {
            key: param_for(value, self.SPEC.integer_type(key) if self.SPEC else DataType.U32)
            for key, value in self.attributes.items()
            if "." not in key and key not in _PLACEMENT
        }
        package = self.option("qnn.package", STOCK_PACKAGE)
        return Node(name, self.op_type, (*inputs,), (*outputs,), params, package, source_of(self))

    def alone(self) -> Node:
        """The node, taking each operand for an inner tensor."""
        inputs = [tensor_of(value, f"input{index}") for index, value in enumerate(self.operands)]
        outputs = [tensor_of(value, f"output{index}") for index, value in enumerate(self.results)]
        return self.to_node(self.op_type, inputs, outputs)

    def verify_(self) -> None:
        if problem := malformation(self.alone()):
            raise VerifyException(problem)

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        return semantics.prepare(self.alone())(*inputs)


@irdl_op_definition
class GenericOp(NodeOp):
    """A node of a type that only other tools write, or of another package. NumPy cannot run it.

    ```mlir
    %y = qnn.op "CumulativeSum" %a {axis = 1} : tensor<2x4xf32>
    ```
    """

    name = "qnn.op"
    type_name = attr_def(StringAttr, attr_name="qnn.type")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        type_name = StringAttr(parser.parse_str_literal("a QNN op's type, in quotes"))
        op = super().parse(parser)
        op.attributes["qnn.type"] = type_name
        return op

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_string_literal(self.op_type)
        printer.print_string(" " if self.operands else "")
        printer.print_list(self.operands, printer.print_operand)
        self.print_tail(printer, "qnn.type")

    def verify_(self) -> None:
        self.alone()


@irdl_op_definition
class ConstantOp(PlainOp, Runnable):
    """A static tensor's stored codes. Another tool's dump leaves them out.

    With `absent = true` it stands for an optional operand that is not given.

    ```mlir
    %gamma = qnn.constant values("uint8", [255, 128]) : tensor<2x!qdq.q<u8, scale 0.01, offset 0>>
    %unknown = qnn.constant : tensor<8x4xf32>
    ```
    """

    name = "qnn.constant"
    value = opt_attr_def(WeightAttr)
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        tensor_of(self.result, "")

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        if self.value is None:
            raise ValueError("the graph leaves out its values")
        tensor = tensor_of(self.result, "")
        return [np.asarray(self.value.data.read(), tensor.dtype.numpy).reshape(tensor.dims)]

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        attributes: dict[str, Attribute] = {}
        if parser.lexer.input.content[parser.pos : parser.pos + 1] not in (":", "{"):
            attributes["value"] = WeightAttr(parse_weight(parser))
        attributes |= parser.parse_optional_attr_dict()
        return cls.create(result_types=cls.parse_results(parser), attributes=attributes)

    def print(self, printer: Printer) -> None:
        if self.value:
            printer.print_string(" ")
            print_weight(printer, self.value.data)
        self.print_tail(printer, "value")


def example_of(spec: OpSpec) -> str:
    """A whole function that shows the op."""
    uses_a = "%a" in spec.example.replace("%at", "")
    arguments = ", ".join(filter(None, ["%a: tensor<2x4xf32>" * uses_a, spec.given]))
    results = "%y, %z" if spec.results[1] > 1 else "%y"
    types = spec.example.rpartition(" : ")[2]
    return (
        f"func.func @example({arguments}) -> ({types}) {{\n"
        f"  {results} = qnn.{spec.mnemonic} {spec.example}\n"
        f"  func.return {results} : {types}\n}}"
    )


def _define(spec: OpSpec) -> type[NodeOp]:
    usage = f"Operands: {', '.join(spec.operands.split())}."
    if spec.params:
        usage += f" Parameters: {', '.join(spec.params.split())}."
    doc = f"{spec.meaning}\n\nQNN's `{spec.type}`. {usage}\n\n```mlir\n{example_of(spec)}\n```"
    members = {"name": f"qnn.{spec.mnemonic}", "__doc__": doc, "__module__": __name__}
    op: type[NodeOp] = irdl_op_definition(type(f"{spec.type}Op", (NodeOp,), members))
    op.SPEC = spec
    return op


OPS = {op_type: _define(spec) for op_type, spec in SPECS.items() if spec.mnemonic}
"""The class of each known op, by QNN's name for it."""


def op_for(node: Node, operands: Sequence[SSAValue], result_types: Sequence[Attribute]) -> NodeOp:
    spec = spec_of(node) if node.type in OPS else None
    attributes = {
        key: attribute_for(value, spec.integer_type(key) if spec else DataType.U32)
        for key, value in node.params.items()
    }
    if spec is None:
        attributes["qnn.type"] = StringAttr(node.type)
        if node.package != STOCK_PACKAGE:
            attributes["qnn.package"] = StringAttr(node.package)
    kind = OPS[node.type] if spec else GenericOp
    return kind.create(operands=operands, result_types=result_types, attributes=attributes)


DIALECT = Dialect("qnn", [ConstantOp, *OPS.values(), GenericOp])
