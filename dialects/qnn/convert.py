"""Between functions of `qnn` ops and plain graphs."""

from collections.abc import Iterable, MutableMapping

import attrs
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, OpResult, Region, SSAValue
from xdsl.rewriter import InsertPoint
from xdsl.utils.exceptions import VerifyException

from npuc.dialects.llm.weight import WeightAttr, WeightOp
from npuc.dialects.qnn.attributes import tensor_of, type_for
from npuc.dialects.qnn.builder import Names
from npuc.dialects.qnn.graph import Graph, Node, Role, Tensor
from npuc.dialects.qnn.ops import NODE_NAME, TENSOR_NAMES, ConstantOp, NodeOp, op_for
from npuc.dialects.step.variants import IO_NAME, io_names
from npuc.ir import weights
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.locations import module_location, source_of
from npuc.ir.rewriting import Build, returned, set_name
from npuc.ir.syntax import to_attribute

__all__ = ["FunctionGraph", "append_node", "function_of", "graph_of", "is_lowered", "tensor_of"]


def _name_results(op: Operation, tensors: tuple[Tensor, ...], exact: bool) -> None:
    for result, tensor in zip(op.results, tensors, strict=True):
        set_name(result, tensor.name)
    names = [tensor.name for tensor in tensors]
    if exact and names != [result.name_hint for result in op.results]:
        op.attributes[TENSOR_NAMES] = to_attribute(names)


def append_node(
    build: Build, node: Node, values: MutableMapping[str, SSAValue], exact: bool = False
) -> NodeOp:
    """Add the node's op, after any of its constants that `values` lacks; `values` gains them all.

    The ops are located at the node's source, or else at the builder's. With `exact`, names that an
    SSA name cannot spell are kept in attributes.
    """
    if node.source:
        build = Build(build.point, module_location(node.source))
    for tensor in node.inputs:
        if tensor.name not in values:
            attributes = {"value": WeightAttr(tensor.data)} if tensor.data else {}
            constant = ConstantOp.create(result_types=[type_for(tensor)], attributes=attributes)
            if tensor.role is Role.ABSENT:
                constant.attributes["absent"] = to_attribute(True)
            _name_results(build.insert(constant), (tensor,), exact)
            values[tensor.name] = constant.result
    operands = [values[tensor.name] for tensor in node.inputs]
    op = build.insert(op_for(node, operands, [type_for(tensor) for tensor in node.outputs]))
    _name_results(op, node.outputs, exact)
    if exact and not (node.outputs and node.name == node.outputs[0].name):
        op.attributes[NODE_NAME] = StringAttr(node.name)
    values.update(zip((tensor.name for tensor in node.outputs), op.results, strict=True))
    return op


def function_of(graph: Graph) -> FuncOp:
    """The graph as a function from which `graph_of` gives it back, names and all."""
    block = Block(arg_types=[type_for(tensor) for tensor in graph.inputs])
    values: dict[str, SSAValue] = {}
    for argument, tensor in zip(block.args, graph.inputs, strict=True):
        set_name(argument, tensor.name)
        values[tensor.name] = argument
    for node in graph.nodes:
        append_node(Build.at_end(block), node, values, exact=True)
    results = [values[tensor.name] for tensor in graph.outputs]
    block.add_op(ReturnOp(*results))

    def outside(tensors: tuple[Tensor, ...]) -> ArrayAttr[DictionaryAttr]:
        return ArrayAttr(DictionaryAttr({IO_NAME: StringAttr(t.name)}) for t in tensors)

    signature = (block.arg_types, [result.type for result in results])
    names = {"arg_attrs": outside(graph.inputs), "res_attrs": outside(graph.outputs)}
    return FuncOp(graph.name, signature, Region(block), None, **names)


def is_lowered(function: FuncOp) -> bool:
    """Whether the function is a QNN graph."""
    ops = function.body.block.ops
    return any(isinstance(op, NodeOp) for op in ops) and all(
        isinstance(op, NodeOp | ConstantOp | WeightOp | ReturnOp) for op in ops
    )


def _constant(op: ConstantOp | WeightOp, name: str) -> Tensor:
    if isinstance(op, ConstantOp):
        role = Role.ABSENT if op.option("absent") else Role.CONSTANT
        return tensor_of(op.result, name, role, op.value.data if op.value else None)
    values, codes = op.weight.read(), op.stored()
    is_stored = (values.dtype, values.shape) == (codes.dtype, codes.shape)
    data = op.weight if is_stored else weights.from_array(codes)
    return tensor_of(op.result, name, Role.CONSTANT, data)


class FunctionGraph:
    """A function as a graph, with each node's op and each value's tensor."""

    def __init__(self, function: FuncOp) -> None:
        self.function = function
        self.ops: dict[str, NodeOp] = {}
        self.tensors: dict[SSAValue, Tensor] = {}
        input_names, output_names = io_names(function)
        self._names, self._node_names = Names([*input_names, *output_names]), Names()
        results = list(zip(returned(function).operands, output_names, strict=True))
        self._outside = dict(reversed(results))
        op: Operation = function
        try:
            for argument, name in zip(function.args, input_names, strict=True):
                self.tensors[argument] = tensor_of(argument, name, Role.INPUT)
            nodes = []
            for op in function.body.block.ops:
                if not isinstance(op, ReturnOp) and (node := self._add(op)):
                    nodes.append(node)
        except (VerifyException, ValueError) as error:
            raise InputError(Diagnostic(f"{op.name}: {error}", place=source_of(op))) from None
        outputs = []
        for value, name in results:
            outputs.append(tensor_of(value, name, Role.OUTPUT))
            if self.tensors[value] != outputs[-1]:  # each output must be some node's own
                copy = self._node_names.fresh(name)
                nodes.append(Node(copy, "Reshape", (self.tensors[value],), (outputs[-1],)))
        inputs = tuple(self.tensors[argument] for argument in function.args)
        self.graph = Graph(function.sym_name.data, inputs, tuple(outputs), tuple(nodes))

    def update(self, graph: Graph) -> None:
        """Make the function a changed form of its graph. The ops of unchanged nodes are kept."""
        end, block = returned(self.function), self.function.body.block
        before, old = {node.name: node for node in self.graph.nodes}, list(block.ops)[:-1]
        known = {tensor.name: (tensor, value) for value, tensor in self.tensors.items()}
        values = {tensor.name: known[tensor.name][1] for tensor in graph.inputs}
        places = {source_of(op): op.location for op in self.ops.values()}
        exact, kept = any(NODE_NAME in op.attributes for op in old), set[Operation]()

        def keep(op: Operation, names: Iterable[str]) -> None:
            op.detach()
            block.insert_op_before(op, end)
            kept.add(op)
            values.update(zip(names, op.results, strict=True))

        for node in graph.nodes:
            for tensor in node.inputs:
                was, value = known.get(tensor.name, (None, None))
                if tensor.name not in values and was == tensor and isinstance(value, OpResult):
                    keep(value.op, [tensor.name])
            if before.get(node.name) == node and (op := self.ops.get(node.name)):
                op.operands = [values[tensor.name] for tensor in node.inputs]
                keep(op, (tensor.name for tensor in node.outputs))
                continue
            build = Build(InsertPoint.before(end), places.get(node.source, end.location))
            made = append_node(build, attrs.evolve(node, source=None), values, exact)
            for result, tensor in zip(made.results, node.outputs, strict=True):
                if tensor.role is Role.OUTPUT and tensor.name in known and not exact:
                    result.name_hint = known[tensor.name][1].name_hint
        end.operands = [values[tensor.name] for tensor in graph.outputs]
        for stale in reversed(old):
            if stale not in kept:
                block.erase_op(stale)

    def _name(self, op: NodeOp | ConstantOp | WeightOp, index: int) -> str:
        exact = op.option(TENSOR_NAMES, ())
        hint = exact[index] if index < len(exact) else op.results[index].name_hint
        return self._names.fresh(str(hint or op.name.partition(".")[2]))

    def _add(self, op: Operation) -> Node | None:
        if isinstance(op, ConstantOp | WeightOp):
            self.tensors[op.result] = _constant(op, self._name(op, 0))
            return None
        if not isinstance(op, NodeOp):
            raise VerifyException("this is not a QNN op: run `lower-to-qnn` first")
        for index, result in enumerate(op.results):
            if result in self._outside:
                self.tensors[result] = tensor_of(result, self._outside[result], Role.OUTPUT)
            else:
                self.tensors[result] = tensor_of(result, self._name(op, index))
        outputs = [self.tensors[result] for result in op.results]
        name = self._node_names.fresh(str(op.option(NODE_NAME) or outputs[0].name))
        self.ops[name] = op
        return op.to_node(name, [self.tensors[operand] for operand in op.operands], outputs)


def graph_of(function: FuncOp) -> Graph:
    """The graph of a function of `qnn` ops. Nodes keep the ops' order, and tensors their names."""
    return FunctionGraph(function).graph
