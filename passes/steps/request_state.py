"""Binding the `state` ports between entries to buffers that live for a request."""

from collections.abc import Callable
from typing import TypeAlias

import attrs
from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, SSAValue
from xdsl.rewriter import InsertPoint

from npuc.dialects import llm, qdq
from npuc.dialects.interfaces.state import Appended, Appending, BoundEntries
from npuc.dialects.interfaces.structure import Conversion
from npuc.dialects.llm.attention import cache_shape
from npuc.dialects.model import ports
from npuc.dialects.model.entries import declare, entries
from npuc.dialects.model.ports import Entry
from npuc.dialects.step import ops as step
from npuc.ir.diagnostics import InputError
from npuc.ir.locations import at_op
from npuc.ir.rewriting import Build, erase_unused, functions, replace, returned, set_name
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import QuantizedElement, element_of, is_quantized, shape_of, tensor

Layout: TypeAlias = Callable[[Appended], tuple[int, Attribute]]
"""Gives the axis that counts some entries' tokens in a buffer, and their element there."""
_MaskType: TypeAlias = Callable[[SSAValue, int], Attribute]


def laid_out(
    build: Build, value: SSAValue, axis: int, element: Attribute, name: str, target: str | None
) -> SSAValue:
    """`[rows, heads, size]` as a buffer holds it."""
    if element_of(value) != element:
        sides = (is_quantized(value), isinstance(element, QuantizedElement))
        kind = qdq.conversion(*sides) if any(sides) else llm.CastOp
        value = build(kind, value, element=element, target=target)
    order = [1, 0, 2] if axis == 1 else [1, 2, 0]
    return build(llm.TransposeOp, value, order=order, name=name, target=target)


def bind_request_state(module: ModuleOp, layout: Layout, mask_type: _MaskType) -> None:
    """A buffer has the type that its readers attend in, so its writer does all the converting."""
    declared = {entry: each for entry, each in entries(module).items() if entry.port(ports.State)}
    binder = _Binder(module, layout, mask_type)
    for entry in declared:
        binder.writers |= {p.name: entry for p in entry.outputs if isinstance(p, ports.State)}
    for entry, group in sorted(declared.items(), key=lambda each: each[0].gives_state):
        inputs = tuple(port for port in entry.inputs if not isinstance(port, ports.State))
        for function in group:
            binder.bind_reads(function, entry)
            if entry.gives_state:
                binder.bind_writes(function, entry)
            function.update_function_type()
            outputs = () if entry.gives_state else entry.outputs
            declare(function, Entry(entry.name, inputs, outputs))


@attrs.define
class _Binder:
    module: ModuleOp
    layout: Layout
    mask_type: _MaskType
    writers: dict[str, Entry] = attrs.Factory(dict)
    buffers: dict[str, step.CacheOp] = attrs.Factory(dict)

    def bind_reads(self, function: FuncOp, entry: Entry) -> None:
        pairs = zip(function.args, entry.inputs, strict=True)
        given = {arg: port for arg, port in pairs if isinstance(port, ports.State)}
        origins = dict[SSAValue, ports.State](given.items())
        masks: dict[str, SSAValue] = {}
        for op in list(function.body.ops):
            if isinstance(op, Conversion) and op.operands[0] in origins:
                origins[op.result] = origins[op.operands[0]]
            elif isinstance(op, Appending) and all(x.entries in origins for x in op.state()):
                self._bind_attention(op, [origins[x.entries] for x in op.state()], masks)
            elif not origins.keys().isdisjoint(op.operands):
                raise InputError(at_op(op, "state can only be the keys and values of attention"))
        erase_unused(function)
        for arg in given:
            function.body.block.erase_arg(arg)

    def _bind_attention(
        self, op: Appending, read: list[ports.State], masks: dict[str, SSAValue]
    ) -> None:
        if not op.option("bidirectional"):
            raise InputError(at_op(op, "attention to another entry's keys must be bidirectional"))
        build, bound = Build.before(op), []
        for port, state in zip(read, op.state(), strict=True):
            buffer = self._buffer(port, state, op.option("layer", 0))
            whole = step.CacheReadOp.make(types=[buffer.type], cache=SymbolRefAttr(port.name))
            set_name(build.insert(whole).result, port.name)
            bound.append(BoundEntries(whole.result, None, buffer.option("token_axis")))
        # All that one entry writes is of one length, and so needs one mask.
        if (writer := self.writers[port.name].name) not in masks:
            type_ = self.mask_type(op.operands[0], buffer.describe().entries)
            masks[writer] = build.insert(step.MaskOp.make(types=[type_], cache=port.name)).result
            set_name(masks[writer], f"mask.{port.open}")
        replace(op, op.bound(build, bound, masks[writer]))

    def _buffer(self, port: ports.State, state: Appended, layer: int) -> step.CacheOp:
        if (writer := self.writers.get(port.name)) is None:
            raise InputError(f"no entry gives the state '{port.name}'")
        if port.open != writer.first.open:
            raise InputError(
                f"the state '{port.name}' is read with the open size '{port.open}', "
                f"but the entry {writer.name} calls it '{writer.first.open}'"
            )
        if port.name not in self.buffers:
            (_, heads, size), (axis, element) = shape_of(state.entries), self.layout(state)
            assert writer.first.longest is not None
            type_ = tensor(cache_shape(heads, writer.first.longest, size, axis), element)
            fields = {"layer": layer, "holds": state.holds, "token_axis": axis, "type": type_}
            fields |= {"sym_name": port.name, "lifetime": "request"}
            buffer = step.CacheOp.create(attributes={k: to_attribute(v) for k, v in fields.items()})
            start = InsertPoint.before(next(functions(self.module)))
            self.buffers[port.name] = Build(start).insert(buffer)
        return self.buffers[port.name]

    def bind_writes(self, function: FuncOp, entry: Entry) -> None:
        end = returned(function)
        for port, value in zip(entry.outputs, end.operands, strict=True):
            assert isinstance(port, ports.State)
            if (buffer := self.buffers.get(port.name)) is None:
                raise InputError(f"no entry reads the state '{port.name}'")
            build = Build(InsertPoint.before(end), getattr(value.owner, "location", end.location))
            axis, element = buffer.option("token_axis"), element_of(buffer.type)
            new = laid_out(build, value, axis, element, f"new_{port.name}", None)
            build.insert(step.CacheWriteOp.make(new, cache=SymbolRefAttr(port.name)))
        end.operands = []
