"""`bind-kv-cache`: attention's state becomes static buffers."""

from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr, f16, f32
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from npuc.dialects import llm, qdq
from npuc.dialects.interfaces.state import BoundEntries, Stateful
from npuc.dialects.llm.attention import cache_shape
from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.step import ops as step
from npuc.dialects.step.variants import TARGET, caches, takes_tokens
from npuc.ir import remarks
from npuc.ir.diagnostics import InputError
from npuc.ir.graphs import users
from npuc.ir.rewriting import Build, functions, replace, set_name
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import OPEN, QuantizedElement, element_of, is_quantized, shape_of, tensor
from npuc.ir.verify import at_op
from npuc.passes.quant.reference import keep_reference

LONGEST_CONTEXT = 131_072
# Genie writes 65535 to attend and 0 not to. Here those mean 0 and about -1024.
_QUANTIZED_MASK = qdq.per_tensor("u16", 1 / 64, -65535)
_TOKEN_AXIS = {"rows": 1, "columns": 2}


@dataclass(frozen=True)
class BindKvCachePass(ModulePass):
    """Gives each layer's attention a static buffer for its keys, and one for its values.

    A function then reads the cached entries and a mask, and proposes only its new entries. A buffer
    takes the quantized type of the keys or values that go into it, or else `float-type`. `keys` and
    `values` say whether tokens are its rows or its columns. Attention of one `layer` in several
    functions shares one cache. A function whose rows are fixed is left as it is.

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
        unbound = {f: layers for f in functions(op) if (layers := _stateful_by_layer(f))}
        if not unbound:
            return
        check_context(self.context, ModelInfo.of(op))
        if self.float_type == "f16":
            keep_reference(op)
        for function in filter(takes_tokens, unbound):
            _check_position_tables(function, self.context)
        buffers = {(c.option("layer"), c.option("holds")): c for c in caches(op)}
        declare = Build(InsertPoint.before(next(functions(op))))
        wanted = [
            (layer, state)
            for layers in unbound.values()
            for layer, stateful in layers.items()
            for state in stateful.state()
        ]
        # Quantized entries go first, since a shared cache has their types.
        for layer, state in sorted(wanted, key=lambda each: not is_quantized(each[1].entries)):
            if (key := (layer, state.holds)) not in buffers:
                buffers[key] = declare.insert(self._buffer(*key, state.entries))
        for function, layers in unbound.items():
            mask = _mask(function, next(iter(layers.values())).operands[0])
            for layer, stateful in layers.items():
                build = Build.before(stateful)
                bound = [
                    _bind(stateful, state.entries, buffers[layer, state.holds])
                    for state in stateful.state()
                ]
                replace(stateful, stateful.bound(build, bound, mask))

    def _buffer(self, layer: int, holds: str, entries: SSAValue) -> step.CacheOp:
        _, heads, size = shape_of(entries)
        axis = _TOKEN_AXIS[self.keys if holds == "key" else self.values]
        floats = f16 if self.float_type == "f16" else f32
        element = element_of(entries) if is_quantized(entries) else floats
        fields = {
            "sym_name": f"{holds}.{layer}",
            "layer": layer,
            "holds": holds,
            "token_axis": axis,
            "type": tensor(cache_shape(heads, self.context, size, axis), element),
        }
        return step.CacheOp.create(attributes={k: to_attribute(v) for k, v in fields.items()})


def check_context(context: int, model: ModelInfo) -> None:
    if not 1 <= context <= LONGEST_CONTEXT:
        raise InputError(f"the context must be from 1 to {LONGEST_CONTEXT} tokens, not {context}")
    if model.sliding_window is not None and context > model.sliding_window:
        raise InputError(
            f"the model sets sliding_window = {model.sliding_window}, which is not implemented, "
            f"and a context of {context} would reach past it",
            help=f"use --context {model.sliding_window} or less, where the window changes nothing",
        )
    if model.longest_context is not None and context > model.longest_context:
        remarks.warn(
            f"a context of {context} is longer than the model's own, {model.longest_context}",
            help=f"expect worse text past that point, or use --context {model.longest_context}",
        )


def _check_position_tables(function: FuncOp, context: int) -> None:
    for op in users(function.args[1]):
        if isinstance(op, llm.EmbeddingOp) and (known := shape_of(op.table)[0]) < context:
            raise InputError(
                f"the model has learned {known} positions, too few for a context of {context}",
                help=f"use --context {known} or less",
            )


def _stateful_by_layer(function: FuncOp) -> dict[int, Stateful]:
    found = [op for op in function.body.ops if isinstance(op, Stateful)]
    layers: dict[int, Stateful] = {}
    for number, op in enumerate(op for op in found if shape_of(op.operands[0])[0] == OPEN):
        if "window" in op.attributes:
            raise InputError(at_op(op, "a cache for a sliding window is not implemented"))
        if layers.setdefault(layer := op.option("layer", number), op) is not op:
            raise InputError(at_op(op, f"another attention in this function is layer {layer} too"))
    return layers


def _mask(function: FuncOp, query: SSAValue) -> SSAValue:
    element = _QUANTIZED_MASK if is_quantized(query) else element_of(query)
    build = Build(InsertPoint.at_start(function.body.block))
    mask = build.insert(step.MaskOp.make(types=[tensor([OPEN, OPEN], element)])).result
    set_name(mask, "mask")
    return mask


def _bind(op: Stateful, entries: SSAValue, buffer: step.CacheOp) -> BoundEntries:
    build, placement = Build.before(op), {TARGET: op.option(TARGET)}
    symbol, name = SymbolRefAttr(buffer.sym_name), buffer.sym_name.data
    axis = buffer.option("token_axis")
    order = [1, 0, 2] if axis == 1 else [1, 2, 0]
    entries = _converted(build, entries, element_of(buffer.type), placement)
    new = build(llm.TransposeOp, entries, order=order, name=f"new_{name}", **placement)
    if new.type != buffer.holding(OPEN):
        raise InputError(at_op(op, f"this attention does not fit the cache @{name}"))
    build.insert(step.CacheWriteOp.make(new, cache=symbol))
    past = build.insert(step.CacheReadOp.make(types=[buffer.holding(OPEN)], cache=symbol)).result
    set_name(past, f"past_{name}")
    return BoundEntries(new, past, axis)


def _converted(
    build: Build, value: SSAValue, element: Attribute, placement: dict[str, str | None]
) -> SSAValue:
    if element_of(value) == element:
        return value
    sides = (is_quantized(value), isinstance(element, QuantizedElement))
    kind = qdq.conversion(*sides) if any(sides) else llm.CastOp
    return build(kind, value, element=element, **placement)
