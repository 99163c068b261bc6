"""The ops that the host runs around graphs: masks, rotations, the KV cache and calls.

A step is an entry's function for one shape. Once `outline` has moved its arithmetic into graphs,
only these ops are left in it, and it is the step's program.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Self, cast, get_args

import attrs
import numpy as np
from xdsl.dialects.builtin import (
    ArrayAttr,
    BoolAttr,
    FloatAttr,
    IntegerAttr,
    StringAttr,
    SymbolRefAttr,
    TensorType,
    i32,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Dialect, SSAValue
from xdsl.irdl import (
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    opt_operand_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure, SymbolOpInterface
from xdsl.utils.exceptions import VerifyException

from npuc.dialects.encodings import PerTensor
from npuc.dialects.interfaces.quantization import Encodings, HasEncodings, RelativePositions
from npuc.dialects.llm.layers import expect_axes, expect_shape
from npuc.dialects.model.ports import Lifetime
from npuc.dialects.qdq import QuantizedType
from npuc.dialects.step import host
from npuc.dialects.step.program import Buffer, CacheBuffer
from npuc.ir import tensors
from npuc.ir.arrays import Array
from npuc.ir.interpreter import Context, Runnable, run_function
from npuc.ir.ops import PlainOp, check_tensor_type, require
from npuc.ir.symbols import lookup
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import OPEN, describe, element_of, shape_of


@attrs.frozen
class Running:
    """The interpreter's `Context.host` during a step."""

    rows: host.Rows
    cache: host.KvCache
    length: int = 0
    """That of the whole text, if it goes on past these rows."""


def _running(context: Context) -> Running:
    if not isinstance(context.host, Running):
        raise ValueError("it runs only within a step of an entry")
    return context.host


def buffer_of(value: SSAValue | Attribute) -> Buffer:
    element = element_of(value)
    encoding = element.encoding if isinstance(element, QuantizedType) else None
    if encoding is not None and not isinstance(encoding, PerTensor):
        raise VerifyException("a tensor that the host holds must have a single scale")
    return Buffer(tensors.dtype_of(element).name, shape_of(value), encoding)


class HostOp(PlainOp, Runnable):
    """An op that stays in the step's program."""

    @classmethod
    def make(cls, *operands: SSAValue, types: Sequence[Attribute] = (), **attributes: Any) -> Self:
        named = {key: to_attribute(value) for key, value in attributes.items()}
        return cls.create(operands=operands, result_types=types, attributes=named)

    def instruction_options(self) -> dict[str, Any]:
        """What its instruction needs to know beyond its buffers."""
        return {}

    def verify_(self) -> None:
        for result in self.results:
            check_tensor_type(result)
            buffer_of(result)


class _WithSymbol(PlainOp):
    """Written with a symbol first: `name @symbol(%operands)`."""

    SYMBOL_ATTRIBUTE: ClassVar[str]

    @property
    def symbol(self) -> str:
        attribute = self.attributes[self.SYMBOL_ATTRIBUTE]
        assert isinstance(attribute, SymbolRefAttr)
        return attribute.root_reference.data

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        symbol = SymbolRefAttr(parser.parse_symbol_name())
        operands = parser.parse_optional_comma_separated_list(
            parser.Delimiter.PAREN, parser.parse_operand
        )
        attributes = {cls.SYMBOL_ATTRIBUTE: symbol, **parser.parse_optional_attr_dict()}
        types = cls.parse_results(parser) if cls.get_irdl_definition().results else []
        return cls.create(operands=operands or [], result_types=types, attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.symbol)
        if self.operands:
            printer.print_operands(self.operands)
        self.print_tail(printer, self.SYMBOL_ATTRIBUTE)


@irdl_op_definition
class CacheOp(PlainOp):
    """A static buffer for one layer's keys, values or recurrent state, shared by every step.

    Its type gives the encoding and the layout: `[kv_heads, context, size]` where `token_axis` is
    1, and `[kv_heads, size, context]` where it is 2. With a `context`, it has room for only a
    window of those tokens, and is a ring. With no `token_axis`, it is a state: zeros at first, and
    then replaced whole by each step. With `lifetime = "request"`, one entry writes a whole text's
    entries into it, and other entries only read them.

    ```mlir
    step.cache @key.0 {layer = 0, holds = "key", token_axis = 2} : tensor<1x4x32xf32>
    ```
    """

    name = "step.cache"
    sym_name = attr_def(StringAttr)
    layer = attr_def(IntegerAttr)
    holds = attr_def(StringAttr)
    token_axis = opt_attr_def(IntegerAttr)
    context = opt_attr_def(IntegerAttr)
    lifetime = opt_attr_def(StringAttr)
    type = attr_def(TensorType)
    traits = traits_def(SymbolOpInterface())

    def describe(self) -> CacheBuffer:
        name, layer, holds, context = map(self.option, ("sym_name", "layer", "holds", "context"))
        axis, lifetime = self.option("token_axis", 0), self.option("lifetime", "sequence")
        return CacheBuffer(name, layer, holds, axis, buffer_of(self.type), context, lifetime)

    def holding(self, tokens: int) -> TensorType[Attribute]:
        """The type of so many of its entries."""
        shape = list(shape_of(self.type))
        if self.token_axis is not None:
            shape[self.option("token_axis")] = tokens
        return tensors.tensor(shape, element_of(self.type))

    def verify_(self) -> None:
        if self.token_axis is None:
            require(self.context is not None, "give a token_axis or, for a state, a context")
        else:
            require(
                self.option("holds") in ("key", "value", "hidden"),
                'holds must be "key", "value" or "hidden"',
            )
            require(self.option("token_axis") in (1, 2), "token_axis must be 1 or 2")
        require(self.option("context", 1) > 0, "the context must be at least 1")
        lifetime = self.option("lifetime", "sequence")
        require(lifetime in get_args(Lifetime), 'the lifetime must be "sequence" or "request"')
        require(lifetime == "sequence" or self.context is None, "a request's cache has no context")
        shape = shape_of(self.type)
        require(len(shape) == 3 and OPEN not in shape, "a cache has three axes of fixed sizes")
        check_tensor_type(self.type)
        buffer_of(self.type)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        attributes = {"sym_name": parser.parse_symbol_name(), **parser.parse_optional_attr_dict()}
        parser.parse_punctuation(":", " and the cache's type")
        return cls.create(attributes={**attributes, "type": parser.parse_type()})

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)
        self.print_tail(printer, "sym_name", "type")
        printer.print_string(" : ")
        printer.print_attribute(self.type)


class CacheAccessOp(_WithSymbol, HostOp):
    """Reads or writes a `step.cache`."""

    SYMBOL_ATTRIBUTE: ClassVar = "cache"
    cache = attr_def(SymbolRefAttr)

    @property
    def buffer(self) -> CacheOp:
        return lookup(self, self.symbol, CacheOp)

    def tokens_in(self, entries: SSAValue) -> int:
        shape = expect_axes("entries", entries, "kv_heads", "tokens or size", "size or tokens")
        return int(shape[axis]) if (axis := self.buffer.option("token_axis")) else 0

    def _check(self, entries: SSAValue) -> None:
        tokens, capacity = self.tokens_in(entries), self.buffer.describe().capacity
        expected = self.buffer.holding(tokens)
        require(entries.type == expected, f"entries of @{self.symbol} must be {expected}")
        has_spare_rows = self.buffer.describe().lifetime == "request"
        require(
            tokens <= capacity or has_spare_rows,
            f"@{self.symbol} holds {capacity} tokens, not {tokens}",
        )

    def instruction_options(self) -> dict[str, Any]:
        return {"cache": self.symbol}


@irdl_op_definition
class CacheReadOp(CacheAccessOp):
    """A cache's first entries: as many as the type says, or all that are filled if that is open.

    A state is read whole.

    ```mlir
    %past_keys = step.cache_read @key.0 : tensor<1x4x?xf32>
    ```
    """

    name = "step.cache_read"
    result = result_def()
    traits = traits_def(Pure())  # a step never changes the cache: it only proposes entries

    def verify_(self) -> None:
        self._check(self.result)
        room = self.buffer.describe().entries
        require(self.tokens_in(self.result) <= room, f"@{self.symbol} has only {room} entries")
        if self.buffer.describe().lifetime == "sequence" and self.parent:
            writes = (op for op in reversed(self.parent.ops) if isinstance(op, CacheWriteOp))
            is_written = any(op.symbol == self.symbol for op in writes)
            require(is_written, f"@{self.symbol} is read, and this step never writes it")

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        cache, tokens = _running(context).cache, self.tokens_in(self.result)
        return [cache.read(self.symbol, cache.length if tokens == OPEN else tokens)]


@irdl_op_definition
class CacheWriteOp(CacheAccessOp):
    """Proposes an entry for each row. The runtime then commits the rows that it accepts.

    For a state, it proposes the whole of it as it stands after the rows that `step.kept` counts.

    ```mlir
    step.cache_write @key.0(%new_keys)
    ```
    """

    name = "step.cache_write"
    entries = operand_def()

    def verify_(self) -> None:
        self._check(self.entries)

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        _running(context).cache.proposed[self.symbol] = inputs[0]
        return []


@irdl_op_definition
class HeldOp(HostOp):
    """A tensor that the host holds, and that graphs take as an input and not as a constant.

    So it can change after they are compiled. All the ops that name one `tensor` read the same
    memory, and no call copies it. It holds real zeros until a runtime loads an adapter.

    ```mlir
    %w = step.held {tensor = "w"} : tensor<8x16xf32>
    ```
    """

    name = "step.held"
    tensor = attr_def(StringAttr)
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        super().verify_()
        require(tensors.is_static(self.result), "its shape cannot have an open size")

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        return [tensors.from_real(np.zeros(shape_of(self.result), np.float32), self.result)]

    def instruction_options(self) -> dict[str, Any]:
        return {"tensor": self.tensor.data}


@irdl_op_definition
class HiddenOp(HostOp):
    """Keeps a row for each token, which a prediction head will take. `bind-kv-cache` makes that a
    cache which holds "hidden", and which only the runtime reads.

    ```mlir
    step.hidden %x
    ```
    """

    name = "step.hidden"
    input = operand_def()

    def verify_(self) -> None:
        expect_axes("operand", self.input, "rows", "width")

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        return []


@irdl_op_definition
class MaskOp(HostOp):
    """`[rows, past + rows]`: 0 where a row may attend, and the type's lowest value elsewhere.

    A row attends to the filled part of the cache, its ancestors in this step, and itself. In a
    float type the lowest value is -16384. With a `window`, the cache is a ring of that many
    entries, and a row attends to only that many tokens, itself among them. If `bidirectional`, a
    row attends to its whole text. With a request's `cache`, there is a column for each of that
    cache's entries, and every row attends to those that are filled. With an operand, each row also
    attends to so many of the rows after it.

    ```mlir
    %mask = step.mask : tensor<?x?xf32>
    ```
    """

    name = "step.mask"
    ahead = opt_operand_def()
    window = opt_attr_def(IntegerAttr)
    bidirectional = opt_attr_def(BoolAttr)
    cache = opt_attr_def(StringAttr)
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        super().verify_()
        rows, width = expect_axes("mask", self.result, "rows", "past + rows")
        require(len(self.instruction_options()) <= 1, "give one of window, bidirectional and cache")
        if self.ahead is not None:
            require(self.ahead.type == tensors.tensor([rows], i32), "it takes an i32 for each row")
            require(not (self.cache or self.bidirectional), "only a causal mask takes an operand")
        if self.cache is not None:
            buffer = lookup(self, self.cache.data, CacheOp).describe()
            require(buffer.lifetime == "request", f"@{buffer.name} does not live for a request")
            require(width == buffer.entries, f"it needs {buffer.entries} columns")
        elif OPEN not in (rows, width):
            require(rows <= width, "a mask has a column for each of its rows")
        require(self.option("window", 1) > 0, "the window must be at least 1")

    def columns(self, rows: int, past: int) -> int:
        if self.cache is not None:
            return shape_of(self.result)[1]
        return int(min(past, self.option("window", past))) + rows

    def instruction_options(self) -> dict[str, Any]:
        names = ("window", "bidirectional", "cache")
        return {name: self.option(name) for name in names if self.option(name)}

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        rows, buffer = _running(context).rows, buffer_of(self.result)
        if OPEN in buffer.shape:
            count = len(rows.tokens)
            buffer = attrs.evolve(buffer, shape=(count, self.columns(count, rows.past)))
        if self.cache is not None:
            filled = _running(context).cache.filled(self.cache.data)
            visible = np.broadcast_to(np.arange(buffer.shape[1]) < filled, buffer.shape)
        elif self.option("bidirectional"):
            visible = rows.in_one_text(buffer.shape[0])
        else:
            return [rows.mask(buffer, self.option("window"), *inputs)]
        return [host.as_mask(visible, buffer)]


@irdl_op_definition
class RopeTableOp(HostOp, HasEncodings, RelativePositions):
    """The cosine and sine of each position times each frequency, for `llm.rope`.

    LongRoPE also has a `limit`. A text of more tokens than that takes the `long_frequencies` from
    its first token on, so a runtime reads a text again when it grows past the limit.

    Where rows have positions along several axes, as in M-RoPE, it takes a list for each. `axes`
    then says which of those each frequency multiplies.

    ```mlir
    %cos, %sin = step.rope_table %positions {frequencies = [1.0, 0.01]}
        : tensor<?x2xf32>, tensor<?x2xf32>
    ```
    """

    name = "step.rope_table"
    positions = operand_def()
    other_axes = var_operand_def()
    frequencies = attr_def(ArrayAttr[FloatAttr])
    axes = opt_attr_def(ArrayAttr[IntegerAttr])
    long_frequencies = opt_attr_def(ArrayAttr[FloatAttr])
    limit = opt_attr_def(IntegerAttr)
    cos = result_def()
    sin = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        super().verify_()
        (rows,) = expect_axes("positions", self.positions, "rows")
        require(tensors.is_integer(self.positions), "the positions must be integers")
        require(len({x.type for x in self.operands}) == 1, "its operands must have one type")
        if self.other_axes or self.axes is not None:
            axes = self.option("axes", ())
            fits = len(axes) == len(self.frequencies) and {*axes} <= {*range(len(self.operands))}
            require(fits, "`axes` must give an operand's number for each frequency")
        expect_shape("cosines", self.cos, (rows, len(self.frequencies)))
        expect_shape("sines", self.sin, (rows, len(self.frequencies)))
        count = len(self.frequencies) if self.option("limit", 0) > 0 else None
        has_long = self.limit is not None or self.long_frequencies is not None
        fits = not has_long or len(self.option("long_frequencies", ())) == count
        require(fits, "a positive limit goes with a long frequency for each frequency")

    def short_span(self) -> int | None:
        return cast("int | None", self.option("limit"))

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        length = context.host.length if isinstance(context.host, Running) else 0
        is_long = (limit := self.short_span()) and max(length, inputs[0].max() + 1) > limit
        frequencies = self.option("long_frequencies" if is_long else "frequencies")
        positions = np.stack(inputs, axis=1)[:, self.option("axes", [0])]
        table = host.rope_table(positions, np.array(frequencies))
        return [tensors.from_real(*pair) for pair in zip(table, self.results, strict=True)]

    def instruction_options(self) -> dict[str, Any]:
        names = ("frequencies", "axes", "long_frequencies", "limit")
        return {name: self.option(name) for name in names if name in self.attributes}

    def result_element(self, usual: Attribute, target: Encodings) -> Attribute:
        return target.activation_type(-1, 1, 16, centred=True)


class _RowFactsOp(HostOp):
    """A list of integers about the step's rows."""

    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        expect_axes("result", self.result, "count")
        require(element_of(self.result) == i32, "the result's elements must be i32")


@irdl_op_definition
class ParentsOp(_RowFactsOp):
    """Each row's parent among this step's rows, or -1. Spare rows have -1.

    ```mlir
    %parents = step.parents : tensor<4xi32>
    ```
    """

    name = "step.parents"

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        return [host.padded(_running(context).rows.parents, buffer_of(self.result), -1)]


@irdl_op_definition
class WantedOp(_RowFactsOp):
    """The numbers of the rows whose logits are wanted, then zeros.

    ```mlir
    %wanted = step.wanted : tensor<4xi32>
    ```
    """

    name = "step.wanted"

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        return [host.padded(_running(context).rows.wanted, buffer_of(self.result))]


@irdl_op_definition
class ExtentOp(_RowFactsOp):
    """Three counts: the rows in use, the tokens in the cache, and the wanted rows.

    ```mlir
    %extent = step.extent : tensor<3xi32>
    ```
    """

    name = "step.extent"

    def verify_(self) -> None:
        super().verify_()
        expect_shape("result", self.result, (3,))

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        return [_running(context).rows.extent()]


@irdl_op_definition
class KeptOp(_RowFactsOp):
    """How many of the step's first rows go into recurrent state, and then the numbers after that.

    The others are spare, or guesses. So for n rows of history followed by the step's rows, a list
    of n numbers says where the next history is.

    ```mlir
    %kept = step.kept : tensor<3xi32>
    ```
    """

    name = "step.kept"

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        return [_running(context).rows.kept_counts(buffer_of(self.result))]


@irdl_op_definition
class WantedRowsOp(HostOp):
    """The rows of a tensor whose logits are wanted. What follows it runs for those alone.

    An NPU graph that takes them is built for `batch` rows, and is called as often as it takes.

    ```mlir
    %sampled = step.wanted_rows %x {batch = 1} : tensor<?x8xf32>
    ```
    """

    name = "step.wanted_rows"
    input = operand_def()
    batch = attr_def(IntegerAttr)
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        super().verify_()
        _, width = expect_axes("operand", self.input, "rows", "width")
        expected = tensors.tensor((OPEN, width), element_of(self.input))
        require(self.result.type == expected, f"the result must be {expected}")
        require(self.option("batch") > 0, "batch must be at least 1")

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        return [inputs[0][list(_running(context).rows.wanted)]]


@irdl_op_definition
class PoolOp(HostOp):
    """A row for each text, from `[rows, width]`. What follows it runs on those rows alone.

    By its `mode`, that is the "mean" or the "max" of the text's rows, or its "first" or "last".

    ```mlir
    %pooled = step.pool %x {mode = "mean"} : tensor<?x8xf32>
    ```
    """

    name = "step.pool"
    input = operand_def()
    mode = attr_def(StringAttr)
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        super().verify_()
        _, width = expect_axes("operand", self.input, "rows", "width")
        expect_shape("result", self.result, (OPEN, width))
        require(self.mode.data in host.POOLINGS, f"the modes are {', '.join(host.POOLINGS)}")

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        x = tensors.to_real(inputs[0], self.input)
        texts = context.host.rows.texts() if isinstance(context.host, Running) else [slice(None)]
        pooled = np.stack([(self._shares(x[text]) * x[text]).sum(axis=0) for text in texts])
        return [tensors.from_real(pooled, self.result)]

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        return [self._shares(inputs[0]) * gradient]

    def _shares(self, text: Array) -> Array:
        return np.asarray(host.POOLINGS[self.mode.data](text), np.float32)

    def instruction_options(self) -> dict[str, Any]:
        return {"mode": self.mode.data}


@irdl_op_definition
class CallOp(_WithSymbol, HostOp):
    """Runs a graph. Buffers are flat, so a shape need only have as many elements as the graph's.

    Operands with open rows go through the graph `batch` rows at a time.

    ```mlir
    %y = step.call @graph(%x) : tensor<4x8xf32>
    ```
    """

    name = "step.call"
    SYMBOL_ATTRIBUTE: ClassVar = "callee"
    callee = attr_def(SymbolRefAttr)
    batch = opt_attr_def(IntegerAttr)
    inputs = var_operand_def()
    outputs = var_result_def()

    @property
    def graph(self) -> FuncOp:
        return lookup(self, self.symbol, FuncOp)

    def verify_(self) -> None:
        super().verify_()
        graph = self.graph
        require(
            graph.body.blocks and not any(isinstance(op, CallOp) for op in graph.body.ops),
            f"@{self.symbol} is not a graph: it must have a body, and call nothing",
        )
        batch = self.option("batch", OPEN)
        require(isinstance(batch, int) and batch != 0, "batch must be a count of rows")
        for role, values, types in (
            ("operands", self.inputs, graph.function_type.inputs),
            ("results", self.outputs, graph.function_type.outputs),
        ):
            require(len(values) == len(types), f"@{self.symbol} has {len(types)} {role}")
            for value, type_ in zip(values, types, strict=True):
                shape = [batch if size == OPEN else size for size in shape_of(value)]
                if element_of(value) != element_of(type_):
                    raise VerifyException(f"@{self.symbol} has {type_} where this has {value.type}")
                require(
                    math.prod(shape) == math.prod(shape_of(type_)),
                    f"shape {describe(shape)} does not fill {describe(shape_of(type_))}",
                )

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        graph = self.graph

        def call(arrays: Sequence[Array]) -> list[Array]:
            pairs = zip(arrays, graph.args, strict=True)
            return run_function(graph, [a.reshape(shape_of(arg)) for a, arg in pairs], context)

        batch = self.option("batch")
        outputs = host.call_by_rows(partial(map, call), inputs, batch) if batch else call(inputs)
        return [a.reshape(shape_of(value)) for a, value in zip(outputs, self.outputs, strict=True)]

    def instruction_options(self) -> dict[str, Any]:
        batch = {"batch": self.option("batch")} if "batch" in self.attributes else {}
        return {"graph": self.symbol, **batch}


DIALECT = Dialect(
    "step",
    [
        CacheOp,
        CacheReadOp,
        CacheWriteOp,
        HeldOp,
        HiddenOp,
        MaskOp,
        RopeTableOp,
        ParentsOp,
        WantedOp,
        ExtentOp,
        KeptOp,
        WantedRowsOp,
        PoolOp,
        CallOp,
    ],
)
