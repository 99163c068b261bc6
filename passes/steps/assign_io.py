"""`assign-io`: the roles, order, shapes and outside names of each graph's tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import attrs
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import BlockArgument, OpResult, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from npuc.dialects import llm
from npuc.dialects.model.entries import entry_of, with_each
from npuc.dialects.step import ops as step
from npuc.dialects.step.variants import (
    IO_NAME,
    has_another_role,
    target_of,
    variant_of,
)
from npuc.ir.graphs import users
from npuc.ir.rewriting import Build, functions, replace, returned, set_name
from npuc.ir.symbols import symbol_name
from npuc.ir.tensors import Shape, element_of, is_static, shape_of, tensor


@attrs.frozen
class _Rule:
    """A kind of tensor's name, and the places where axes of size 1 are added to its shape."""

    name: str
    unit_axes: tuple[int, ...] = ()


# Each convention lists the kinds of tensor in the order that a graph takes or returns them.
_CONVENTIONS = {
    "genie": {
        "tokens": _Rule("input_ids", (0,)),
        "positions": _Rule("position_ids", (0,)),
        "token_types": _Rule("token_type_ids", (0,)),
        "other": _Rule("{name}", (0,)),
        "mask": _Rule("attention_mask", (0, 1)),
        "cos": _Rule("position_ids_cos", (0, 1)),
        "sin": _Rule("position_ids_sin", (0, 1)),
        "past": _Rule("past_{holds}_{layer}_in", (1,)),
        "new": _Rule("past_{holds}_{layer}_out", (1,)),
        "logits": _Rule("logits", (0,)),
    },
    "plain": {
        **{kind: _Rule(kind) for kind in ("tokens", "positions", "token_types")},
        "other": _Rule("{name}"),
        **{kind: _Rule(kind) for kind in ("mask", "cos", "sin")},
        "past": _Rule("past_{holds}_{layer}"),
        "new": _Rule("new_{holds}_{layer}"),
        "logits": _Rule("logits"),
    },
}


@attrs.frozen
class _Port:
    """One input or output of a graph. `index` is where it stood before."""

    index: int
    name: str
    shape: Shape
    rank: tuple[int, int, str]


@dataclass(frozen=True)
class AssignIoPass(ModulePass):
    """Gives each graph's tensors their roles, their order and their outside names.

    A graph's arguments are its inputs and its results its outputs, weights are constants, and the
    rest are inner. QNN allows a tensor one role, so an output that is also an input, a constant or
    another output is copied. What a tensor is comes from the host op that feeds or takes it.

    `genie` is the convention of Qualcomm's runtime, which fixes the shapes and the graphs' names
    too. `plain` leaves those alone, and is always used for CPU functions.

    ```mlir
    func.func @decode_1x32_0(%tokens: tensor<1xi32>, %mask: tensor<1x32xf32>)
    // becomes
    func.func @token_ar1_cl32_1_of_1(%input_ids: tensor<1x1xi32> {io.name = "input_ids"},
        %attention_mask: tensor<1x1x1x32xf32> {io.name = "attention_mask"})
    ```
    """

    name = "assign-io"

    convention: Literal["genie", "plain"] = "genie"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        calls: dict[FuncOp, list[step.CallOp]] = {}
        for call in op.walk():
            if isinstance(call, step.CallOp):
                calls.setdefault(call.graph, []).append(call)
        for function in functions(op):
            if not any(isinstance(each, step.CallOp) for each in function.body.ops):
                convention = self.convention if target_of(function) == "npu" else "plain"
                _assign(function, calls.get(function, []), _CONVENTIONS[convention])
        if self.convention == "genie":
            _name_graphs_for_genie(op)


def _assign(graph: FuncOp, calls: list[step.CallOp], rules: dict[str, _Rule]) -> None:
    taken: set[str] = set()
    call = calls[0] if calls else None
    inputs = _ports(graph.args, call.inputs if call else None, rules, "input", taken)
    outputs = _ports(
        returned(graph).operands, call.outputs if call else None, rules, "output", taken
    )
    _rebuild(graph, inputs, outputs)
    for call in calls:
        reordered = step.CallOp.create(
            operands=[call.inputs[port.index] for port in inputs],
            result_types=[call.outputs[port.index].type for port in outputs],
            attributes=call.attributes,
        )
        by_index = {port.index: new for port, new in zip(outputs, reordered.results, strict=True)}
        Build.before(call).insert(reordered)
        replace(call, *(by_index[index] for index in range(len(outputs))))


def _ports(
    inner: Sequence[SSAValue],
    outer: Sequence[SSAValue] | None,
    rules: dict[str, _Rule],
    role: str,
    taken: set[str],
) -> list[_Port]:
    """`outer` are the caller's values. With no caller, order and shapes must stay as they are."""
    ports = []
    for index, (own, seen) in enumerate(zip(inner, outer or inner, strict=True)):
        kind, cache = _meaning(seen, role)
        kind = kind if kind in rules else "other"
        layer, holds = (cache.option("layer"), cache.option("holds")) if cache else (0, "")
        stem = rules[kind].name.format(name=seen.name_hint or role, layer=layer, holds=holds)
        names = (f"{stem}.{number}" if number else stem for number in range(len(taken) + 1))
        taken.add(name := next(name for name in names if name not in taken))
        shape = list(shape_of(own))
        if outer is not None and is_static(own) and len(shape) == len(shape_of(seen)):
            for axis in rules[kind].unit_axes if kind != "other" or len(shape) == 2 else ():
                shape.insert(axis, 1)
        ports.append(_Port(index, name, tuple(shape), (list(rules).index(kind), layer, holds)))
    return ports if outer is None else sorted(ports, key=lambda port: port.rank)


def _meaning(value: SSAValue, role: str) -> tuple[str, step.CacheOp | None]:
    holder = value.owner.parent_op()
    entry = entry_of(holder) if isinstance(holder, FuncOp) else None
    if role == "output":
        for user in users(value):
            if isinstance(user, step.CacheWriteOp):
                return "new", user.buffer
            if isinstance(user, ReturnOp) and entry:
                return entry.outputs[0].kind, None
    elif isinstance(value, BlockArgument) and entry:
        return entry.inputs[value.index].kind, None
    elif isinstance(value.owner, step.CacheReadOp):
        return "past", value.owner.buffer
    elif isinstance(value.owner, step.MaskOp) and not (value.owner.window or value.owner.cache):
        return "mask", None
    elif isinstance(value, OpResult) and isinstance(value.op, step.RopeTableOp):
        return ("cos", "sin")[value.index], None
    return "other", None


def _rebuild(graph: FuncOp, inputs: list[_Port], outputs: list[_Port]) -> None:
    block = graph.body.block
    old_arguments, first = block.args, block.first_op
    assert first is not None
    for port in inputs:
        old = old_arguments[port.index]
        new: SSAValue = block.insert_arg(tensor(port.shape, element_of(old)), len(block.args))
        set_name(new, port.name)
        if port.shape != shape_of(old):
            new = Build(InsertPoint.before(first))(llm.ReshapeOp, new, shape=shape_of(old))
            new.name_hint = old.name_hint
        old.replace_all_uses_with(new)
    for old in old_arguments:
        block.erase_arg(old)

    end, results = returned(graph), list[SSAValue]()
    for port in outputs:
        value = end.operands[port.index]
        if port.shape != shape_of(value) or has_another_role(value, results):
            build = Build.after(value.op) if isinstance(value, OpResult) else Build.before(end)
            value = build(llm.ReshapeOp, value, shape=port.shape, name=port.name)
        results.append(value)
    Rewriter.replace_op(end, ReturnOp(*results))
    graph.update_function_type()
    graph.arg_attrs = with_each(graph.arg_attrs, IO_NAME, [port.name for port in inputs])
    graph.res_attrs = with_each(graph.res_attrs, IO_NAME, [port.name for port in outputs])


def _name_graphs_for_genie(module: ModuleOp) -> None:
    """Genie reads a graph's rows, its context and its place among the shards from its name.

    It sorts the names as text, so the places are padded.
    """
    taken = {symbol_name(op) for op in module.ops}
    renamed: set[FuncOp] = set()
    calls = {op: op.graph for op in module.walk() if isinstance(op, step.CallOp)}
    for function in functions(module):
        if (variant := variant_of(function)) is None:
            continue
        chains: dict[str, list[FuncOp]] = {}
        for op in function.body.ops:
            if isinstance(op, step.CallOp) and target_of(calls[op]) == "npu":
                word = {"prefill": "prompt", "decode": "token"}.get(variant.kind, variant.kind)
                batch = op.option("batch")
                stem = (
                    f"head_ar{batch}" if batch else f"{word}_ar{variant.rows}_cl{variant.context}"
                )
                chains.setdefault(stem, []).append(calls[op])
        for stem, chain in chains.items():
            for number, graph in enumerate(chain, 1):
                name = f"{stem}_{number:0{len(str(len(chain)))}}_of_{len(chain)}"
                if graph not in renamed and name not in taken:
                    taken.add(name)
                    renamed.add(graph)
                    graph.sym_name = StringAttr(name)
    for call, graph in calls.items():
        call.callee = SymbolRefAttr(graph.sym_name)
