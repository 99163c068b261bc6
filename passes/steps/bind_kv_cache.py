"""`bind-kv-cache`: what layers keep of earlier tokens becomes static buffers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import attrs
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr, f16, f32, i32
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from npuc.dialects import llm, qdq
from npuc.dialects.interfaces.state import Appended, Appending, BoundEntries, Recurrent, Stateful
from npuc.dialects.llm.attention import cache_shape
from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.model import ports
from npuc.dialects.model.entries import argument, declare, entries, entry_of
from npuc.dialects.model.ports import Entry
from npuc.dialects.step import ops as step
from npuc.dialects.step.variants import TARGET, caches
from npuc.ir import remarks
from npuc.ir.diagnostics import InputError
from npuc.ir.graphs import users
from npuc.ir.locations import at_op
from npuc.ir.rewriting import Build, functions, replace, returned, set_name
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import OPEN, element_of, is_quantized, shape_of, tensor
from npuc.passes.quant.reference import keep_reference
from npuc.passes.steps.request_state import Layout, bind_request_state, laid_out

LONGEST_CONTEXT = 131_072
# Genie writes 65535 to attend and 0 not to. Here those mean 0 and about -1024.
_QUANTIZED_MASK = qdq.per_tensor("u16", 1 / 64, -65535)
_TOKEN_AXIS = {"rows": 1, "columns": 2}
_Layers: TypeAlias = dict[Stateful, int]
_Key: TypeAlias = tuple[int, str]


@dataclass(frozen=True)
class BindKvCachePass(ModulePass):
    """Gives each layer's attention a static buffer for its keys, and one for its values.

    A function then reads the cached entries and a mask, and proposes only its new entries. A buffer
    takes the quantized type of the keys or values that go into it, or else `float-type`. `keys` and
    `values` say whether tokens are its rows or its columns. Attention of one `layer` in several
    functions shares one cache. A function whose rows are fixed is left as it is.

    Attention with a `window` shorter than the context gets rings of that many entries, and a mask
    of its own. Layers that attend to the very same keys and values share their buffers. A recurrent
    op gets one buffer, which each step reads and replaces.

    An entry that reads whole texts keeps nothing, and gets only its mask. Its texts are limited to
    `context` tokens. The `state` ports between entries become buffers that live for a request.

    ```mlir
    %y = llm.attention %q, %k, %v : tensor<?x2x4xf32>
    // becomes
    step.cache_write @key.0(%new_keys)
    %past_keys = step.cache_read @key.0 : tensor<1x4x?xf32>
    %y = llm.cached_attention %q, %new_keys, %new_values, %mask, %past_keys, %past_values
        {key_axis = 2, value_axis = 1} : tensor<?x2x4xf32>
    ```
    """

    name = "bind-kv-cache"

    context: int = 1024
    keys: Literal["rows", "columns"] = "columns"
    values: Literal["rows", "columns"] = "rows"
    float_type: Literal["f32", "f16"] = "f32"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.float_type == "f16" and any(map(_layers_of_stateful, functions(op))):
            keep_reference(op)
        if others := [entry.name for entry in entries(op) if entry.generates][1:]:
            raise InputError(f"only one entry can give logits, and '{others[0]}' is a second")
        readers = [f for entry, each in entries(op).items() if not entry.generates for f in each]
        for function in readers:
            self._limit_texts(function, ModelInfo.of(op))
        bind_request_state(op, self._layout, _mask_type)
        for function in readers:
            binder = _Binder(function, {})
            for each in _layers_of_stateful(function):
                binder.bind_whole_texts(each, self._layout, self._window(each))
        unbound = {f: layers for f in functions(op) if (layers := _layers_of_stateful(f))}
        if not unbound:
            return
        check_context(self.context, ModelInfo.of(op))
        for function in unbound:
            _check_position_tables(function, self.context)
        layers = self._with_shared_entries(list(unbound.values()))
        buffers = {(c.option("layer"), c.option("holds")): c for c in caches(op) if not c.lifetime}
        declare = Build(InsertPoint.before(next(functions(op))))
        for key, buffer in [*self._for_entries(layers), *self._for_states(layers)]:
            if key not in buffers:
                buffers[key] = declare.insert(buffer)
        for function, ops in unbound.items():
            binder = _Binder(function, buffers)
            for each in ops:
                if isinstance(each, Appending):
                    binder.bind_entries(each, layers[each], self._window(each))
                elif isinstance(each, Recurrent):
                    binder.bind_state(each, layers[each])
        kept = [each for each in op.walk() if isinstance(each, step.HiddenOp)]
        for rows in sorted(kept, key=lambda each: not is_quantized(each.input)):
            type_ = tensor([1, self.context, shape_of(rows.input)[1]], element_of(rows.input))
            key, buffer = _buffer((0, "hidden"), type_, token_axis=1)
            if key not in buffers:
                buffers[key] = declare.insert(buffer)
            _keep_hidden(rows, buffers[key])

    def _limit_texts(self, function: FuncOp, model: ModelInfo) -> None:
        entry = entry_of(function)
        assert entry is not None
        longest = entry.first.longest or self.context
        if isinstance(entry.first, ports.Tokens):
            check_context(longest := min(longest, self.context), model)
        _check_position_tables(function, longest)
        _check_pooled(function, entry)
        inputs = (attrs.evolve(entry.first, longest=longest), *entry.inputs[1:])
        declare(function, attrs.evolve(entry, inputs=inputs))

    def _layout(self, state: Appended) -> tuple[int, Attribute]:
        """The axis that counts these entries' tokens in a buffer, and their element there."""
        floats = f16 if self.float_type == "f16" else f32
        element = element_of(state.entries) if is_quantized(state.entries) else floats
        return _TOKEN_AXIS[self.keys if state.holds == "key" else self.values], element

    def _window(self, op: Stateful) -> int | None:
        """A window that the context never outgrows is none."""
        window: int = op.option("window", self.context)
        return window if window < self.context else None

    def _with_shared_entries(self, by_function: list[_Layers]) -> _Layers:
        """Gives a layer an earlier one's number, if it has that one's entries in every function."""
        sources = defaultdict[int, set[int]](set)
        for layers in by_function:
            first: dict[object, int] = {}
            for op, layer in layers.items():
                if isinstance(op, Appending):
                    sources[layer].add(first.setdefault((*op.state(), self._window(op)), layer))
        shared = {layer: min(found) for layer, found in sources.items() if len(found) == 1}
        return {
            op: shared.get(layer, layer) if isinstance(op, Appending) else layer
            for layers in by_function
            for op, layer in layers.items()
        }

    def _for_entries(self, layers: _Layers) -> Iterator[tuple[_Key, step.CacheOp]]:
        wanted = [(op, state) for op in layers if isinstance(op, Appending) for state in op.state()]
        # Quantized entries go first, since a shared cache has their types.
        for op, state in sorted(wanted, key=lambda each: not is_quantized(each[1].entries)):
            (_, heads, size), window = shape_of(state.entries), self._window(op)
            axis, element = self._layout(state)
            type_ = tensor(cache_shape(heads, window or self.context, size, axis), element)
            ring = {"context": self.context} if window else {}
            yield _buffer((layers[op], state.holds), type_, token_axis=axis, **ring)

    def _for_states(self, layers: _Layers) -> Iterator[tuple[_Key, step.CacheOp]]:
        # Floats go first, since their results then don't depend on where steps end.
        ops = (op for op in layers if isinstance(op, Recurrent))
        for op in sorted(ops, key=lambda each: is_quantized(each.operands[0])):
            state = op.state()
            type_ = tensor(state.shape, state.element if is_quantized(op.operands[0]) else f32)
            yield _buffer((layers[op], state.holds), type_, context=self.context)


def _buffer(key: _Key, type_: Attribute, **layout: int) -> tuple[_Key, step.CacheOp]:
    layer, holds = key
    fields = {"sym_name": f"{holds}.{layer}", "layer": layer, "holds": holds, **layout}
    attributes = {name: to_attribute(value) for name, value in fields.items()}
    return key, step.CacheOp.create(attributes={**attributes, "type": type_})


def check_context(context: int, model: ModelInfo) -> None:
    if not 1 <= context <= LONGEST_CONTEXT:
        raise InputError(f"the context must be from 1 to {LONGEST_CONTEXT} tokens, not {context}")
    if model.sliding_window is not None and context > model.sliding_window:
        raise InputError(
            f"the import holds for at most {model.sliding_window} tokens, and not for a context of "
            f"{context}: past that, the model has no positions, or a window or code that it lacks",
            help=f"use --context {model.sliding_window} or less",
        )
    if model.longest_context is not None and context > model.longest_context:
        remarks.warn(
            f"a context of {context} is longer than the model's own, {model.longest_context}",
            help=f"expect worse text past that point, or use --context {model.longest_context}",
        )


def _check_position_tables(function: FuncOp, context: int) -> None:
    positions = argument(function, ports.Positions)
    for op in users(positions) if positions else ():
        if isinstance(op, llm.EmbeddingOp) and (known := shape_of(op.table)[0]) < context:
            raise InputError(
                f"the model has learned {known} positions, too few for a context of {context}",
                help=f"use --context {known} or less",
            )


def _check_pooled(function: FuncOp, entry: Entry) -> None:
    """Several texts may share a step, so only the host knows which rows are whose."""
    by_row: set[SSAValue] = {*function.args}
    for op in function.body.ops:
        if not isinstance(op, step.PoolOp) and not by_row.isdisjoint(op.operands):
            by_row.update(op.results)
    if not entry.serves and returned(function).operands[0] in by_row:
        kind = entry.outputs[0].kind
        message = f"the entry {entry.name} gives a row for each token, not one {kind} for each text"
        raise InputError(message, help="pool the rows first, with `step.pool` or `Blocks.pool`")


def _mask_type(query: SSAValue, columns: int = OPEN) -> Attribute:
    return tensor([OPEN, columns], _QUANTIZED_MASK if is_quantized(query) else element_of(query))


def _layers_of_stateful(function: FuncOp) -> _Layers:
    found = [op for op in function.body.ops if isinstance(op, Stateful)]
    layers: _Layers = {}
    taken: set[tuple[int, str]] = set()
    for number, op in enumerate(op for op in found if shape_of(op.operands[0])[0] == OPEN):
        layer = layers[op] = op.option("layer", number)
        kind = op.state().holds if isinstance(op, Recurrent) else "attention"
        if (layer, kind) in taken:
            raise InputError(at_op(op, f"another {kind} in this function is layer {layer} too"))
        taken.add((layer, kind))
    return layers


class _Binder:
    """Binds one function's ops, which share their masks and their accesses to one buffer."""

    def __init__(self, function: FuncOp, buffers: dict[_Key, step.CacheOp]) -> None:
        self._block, self._buffers = function.body.block, buffers
        self._facts: dict[str, SSAValue] = {}
        self._bound: dict[_Key, BoundEntries] = {}

    def bind_entries(self, op: Appending, layer: int, window: int | None) -> None:
        if op.option("bidirectional"):
            message = "bidirectional attention needs its whole text, so it cannot generate one"
            raise InputError(at_op(op, message))
        mask = self._mask(op, window)
        for state in op.state():
            if (key := (layer, state.holds)) not in self._bound:
                self._bound[key] = _bind(op, state.entries, self._buffers[key], window)
        bound = [self._bound[layer, state.holds] for state in op.state()]
        replace(op, op.bound(Build.before(op), bound, mask))

    def bind_whole_texts(self, op: Stateful, layout: Layout, window: int | None) -> None:
        if not isinstance(op, Appending):
            message = f"{op.name} carries state from token to token, so texts cannot share a step"
            raise InputError(at_op(op, f"{message}: it can only be in an entry that generates"))
        build, bound = Build.before(op), []
        for state in op.state():
            axis, element = layout(state)
            name = f"{state.holds}s.{op.option('layer', 0)}"
            new = laid_out(build, state.entries, axis, element, name, op.option(TARGET))
            bound.append(BoundEntries(new, None, axis))
        replace(op, op.bound(build, bound, self._mask(op, window)))

    def _mask(self, op: Appending, window: int | None) -> SSAValue:
        type_ = _mask_type(op.operands[0])
        if op.option("bidirectional"):
            return self._fact("mask.whole", step.MaskOp, type_, bidirectional=True)
        if (ahead := op.sees_ahead()) and ahead.owner is not self._block:
            raise InputError(at_op(op, "only a port can say how far ahead a row sees"))
        name, operands = "mask.ahead" if ahead else "mask", [ahead] if ahead else []
        if window:
            return self._fact(
                f"{name}.window{window}", step.MaskOp, type_, *operands, window=window
            )
        return self._fact(name, step.MaskOp, type_, *operands)

    def bind_state(self, op: Recurrent, layer: int) -> None:
        build, buffer = Build.before(op), self._buffers[layer, op.state().holds]
        if shape_of(buffer.type) != op.state().shape:
            raise _misfit(op, buffer)
        counts = op.kept_counts()
        kept = self._fact(f"kept.of{counts}", step.KeptOp, tensor([counts], i32))
        result, state = op.bound(build, _read(build, buffer), kept)
        set_name(state, f"new_{buffer.sym_name.data}")
        build.insert(step.CacheWriteOp.make(state, cache=SymbolRefAttr(buffer.sym_name)))
        replace(op, result)

    def _fact(
        self,
        name: str,
        kind: type[step.HostOp],
        type_: Attribute,
        *operands: SSAValue,
        **options: int,
    ) -> SSAValue:
        if name not in self._facts:
            op = kind.make(*operands, types=[type_], **options)
            self._facts[name] = Build(InsertPoint.at_start(self._block)).insert(op).results[0]
            set_name(self._facts[name], name)
        return self._facts[name]


def _bind(
    op: Stateful, entries: SSAValue, buffer: step.CacheOp, window: int | None
) -> BoundEntries:
    build = Build.before(op)
    axis, name = buffer.option("token_axis"), f"new_{buffer.sym_name.data}"
    new = laid_out(build, entries, axis, element_of(buffer.type), name, op.option(TARGET))
    ring = buffer.describe().entries if buffer.describe().forgets else None
    if new.type != buffer.holding(OPEN) or ring != window:
        raise _misfit(op, buffer)
    build.insert(step.CacheWriteOp.make(new, cache=SymbolRefAttr(buffer.sym_name)))
    return BoundEntries(new, _read(build, buffer), axis)


def _keep_hidden(op: step.HiddenOp, buffer: step.CacheOp) -> None:
    build, target, element = Build.before(op), op.option(TARGET), element_of(buffer.type)
    rows = build(llm.ReshapeOp, op.input, shape=[OPEN, 1, shape_of(op.input)[1]], target=target)
    new = laid_out(build, rows, 1, element, "new_hidden", target)
    build.insert(step.CacheWriteOp.make(new, cache=SymbolRefAttr(buffer.sym_name)))
    replace(op)


def _read(build: Build, buffer: step.CacheOp) -> SSAValue:
    read = step.CacheReadOp.make(types=[buffer.holding(OPEN)], cache=SymbolRefAttr(buffer.sym_name))
    set_name(build.insert(read).result, f"past_{buffer.sym_name.data}")
    return read.result


def _misfit(op: Stateful, buffer: step.CacheOp) -> InputError:
    kind = op.name.partition(".")[2]
    return InputError(at_op(op, f"this {kind} does not fit the cache @{buffer.sym_name.data}"))
