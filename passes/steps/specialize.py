"""`specialize`: one function with open rows becomes a static one for each kind of step."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import VerifyException

from npuc.dialects import llm
from npuc.dialects.interfaces.state import Stateful
from npuc.dialects.interfaces.structure import Normalization, RowWise
from npuc.dialects.model import ports
from npuc.dialects.model.entries import entry_of
from npuc.dialects.model.ports import Entry
from npuc.dialects.step import ops as step
from npuc.dialects.step.program import Kind
from npuc.dialects.step.variants import Variant, is_step, sequence_accesses, variant_of
from npuc.ir.diagnostics import InputError, unknown_name
from npuc.ir.locations import at_op
from npuc.ir.ops import TensorOp
from npuc.ir.rewriting import Build, erase_unused, functions, returned, retype, set_name
from npuc.ir.symbols import symbol_name
from npuc.ir.tensors import OPEN, Shape, element_of, is_static, shape_of, tensor

MOST_ROWS = 4096
_DEFAULT_CHUNK = 128
_USUAL_LENGTHS = (32, 128, 256, 512, 1024, 2048)


@dataclass(frozen=True)
class SpecializePass(ModulePass):
    """Replaces each function that has open rows with static clones over the same weights and cache.

    `prefill`, `decode` and `verify` list shapes as `ROWS` or `ROWSxCONTEXT`, where the context is
    by default the cache's. With no shapes, it makes `prefill=128 decode=1`. A step of N rows and
    context C reads C − N cached entries. With `one-layout`, a verify step reads C − 1, as a decode
    step does, so the host need not move the cache between them. With `head-rows`, a prefill step
    computes its final norm and logits only for the wanted rows, that many at a time. `universal`
    lists verify steps that can do all the work alone: they read C − 1, and skip the logits when
    none are wanted. `function` picks one function.

    An entry that reads whole texts gets a step for its longest text, and one for each shorter
    length in `encode`: by default 32, 128, and then each double. A length written as `NAME:N` is
    only for the entries whose open size has that name. Features of a fixed length get one step.
    If that only writes state, spare rows make it up to a multiple of `tile`.

    ```mlir
    func.func @forward(%tokens: tensor<?xi32>, %positions: tensor<?xi32>)
    // becomes, with prefill=8 decode=1 and a cache of 32
    func.func @prefill_8x32(%tokens: tensor<8xi32>, %positions: tensor<8xi32>)
    func.func @decode_1x32(%tokens: tensor<1xi32>, %positions: tensor<1xi32>)
    ```
    """

    name = "specialize"

    prefill: tuple[str, ...] = ()
    decode: tuple[str, ...] = ()
    verify: tuple[str, ...] = ()
    head_rows: int = 0
    function: str | None = None
    one_layout: bool = False
    universal: tuple[str, ...] = ()
    encode: tuple[str, ...] = ()
    tile: int = 1

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not 0 <= self.head_rows <= MOST_ROWS:
            raise InputError(f"head-rows must be from 0 to {MOST_ROWS}, not {self.head_rows}")
        sources = {f.sym_name.data: f for f in functions(op) if _has_open_rows(f)}
        if self.function is not None:
            if self.function not in sources:
                raise unknown_name("function with open rows", self.function, sources)
            sources = {self.function: sources[self.function]}
        taken = {symbol_name(each) for each in op.ops}
        for name, source in sources.items():
            entry = entry_of(source)
            if entry and not entry.generates:
                steps = {Variant("encode", n, n): (0, 0) for n in self._lengths(entry, source)}
            else:
                steps = dict(self._steps(_capacity(source)))
            for variant, (past, head_rows) in steps.items():
                clone = _static_clone(source, variant, past, head_rows)
                title = f"{variant.kind}_{variant.rows}x{variant.context}"
                clone.sym_name = StringAttr(f"{name}_{title}" if title in taken else title)
                taken.add(title)
                Rewriter.insert_op(clone, InsertPoint.before(source))
                _fix_shapes(clone, variant.rows, past)
            Rewriter.erase_op(source)

    def _lengths(self, entry: Entry, source: FuncOp) -> list[int]:
        is_unbound = any(isinstance(op, Stateful) for op in source.body.ops)
        if is_unbound or entry.port(ports.State) or not (longest := entry.first.longest):
            message = f"the entry {entry.name} is not ready to take texts of several lengths"
            raise InputError(message, help="run bind-kv-cache before specialize")
        if isinstance(entry.first, ports.Features) and entry.first.is_fixed:
            rows = longest + -longest % max(self.tile, 1) * entry.gives_state
            return text_lengths(rows, [rows])
        named = (each.rpartition(":") for each in self.encode)
        own = [shape for name, _, shape in named if name in ("", entry.first.open)]
        asked = [_parse_shape("encode", shape, None).rows for shape in own]
        block = entry.first.merge**2 if isinstance(entry.first, ports.Pixels) else 1
        return sorted({rows + -rows % block for rows in text_lengths(longest, asked)})

    def _steps(self, capacity: int | None) -> Iterator[tuple[Variant, tuple[int, int]]]:
        """Each with the cached entries that it reads, and the rows that its head takes at once."""
        lists: dict[Kind, tuple[str, ...]]
        lists = {"prefill": self.prefill, "decode": self.decode, "verify": self.verify}
        if not any(lists.values()) and not self.universal:
            chunk = min(_DEFAULT_CHUNK, capacity or _DEFAULT_CHUNK)
            lists = {"prefill": (str(chunk),), "decode": ("1",)}
        for kind, shapes in lists.items():
            for variant in (_parse_shape(kind, shape, capacity) for shape in shapes):
                past = variant.context - variant.rows
                if past and kind == "verify" and self.one_layout:
                    past = variant.context - 1
                yield variant, (past, self.head_rows if kind == "prefill" else 0)
        for variant in (_parse_shape("verify", shape, capacity) for shape in self.universal):
            yield variant, (variant.context - 1 if capacity else 0, variant.rows)


def text_lengths(longest: int, asked: Sequence[int] = ()) -> list[int]:
    """The rows of each step of an entry that reads whole texts."""
    if longest > MOST_ROWS:
        message = f"a step reads a text of at most {MOST_ROWS} tokens whole, not {longest}"
        raise InputError(message, help=f"use --context {MOST_ROWS} or less")
    return sorted({min(length, longest) for length in (*(asked or _USUAL_LENGTHS), longest)})


def _has_open_rows(function: FuncOp) -> bool:
    return variant_of(function) is None and not all(map(is_static, function.args))


def _capacity(function: FuncOp) -> int | None:
    uses = sequence_accesses(function)
    return min((use.buffer.describe().capacity for use in uses), default=None)


def _parse_shape(kind: Kind, shape: str, capacity: int | None) -> Variant:
    if not (match := re.fullmatch(r"(\d{1,9})(?:x(\d{1,9}))?", shape)):
        raise InputError(f"'{shape}' is not a {kind} shape", help="write ROWS or ROWSxCONTEXT")
    rows = int(match[1])
    context = int(match[2] or capacity or rows)
    if not 1 <= rows <= MOST_ROWS:
        raise InputError(f"a {kind} step takes from 1 to {MOST_ROWS} rows, not {rows}")
    if rows > context:
        raise InputError(f"a {kind} step of {rows} rows does not fit a context of {context}")
    if capacity is None and context > rows:
        message = f"a context of {context} for {rows} rows needs a KV cache"
        raise InputError(message, help="run bind-kv-cache before specialize")
    if capacity is not None and context > capacity:
        raise InputError(f"a context of {context} is more than the cache's {capacity} tokens")
    return Variant(kind, rows, context)


def _static_clone(source: FuncOp, variant: Variant, past: int, head_rows: int) -> FuncOp:
    clone = source.clone()
    if is_step(source) or entry_of(source):
        variant.mark(clone)
    if not past:
        for op in clone.body.ops:
            if isinstance(op, llm.CachedAttentionOp):
                op.operands = [op.query, op.key, op.value, op.mask]
        erase_unused(clone)
    if head_rows and (head := _head_start(clone)):
        hidden = head.operands[0]
        wanted = step.WantedRowsOp.make(hidden, types=[hidden.type], batch=head_rows)
        head.operands[0] = Build.before(head).insert(wanted).result
        set_name(wanted.result, "wanted_rows")
    return clone


def _head_start(function: FuncOp) -> Operation | None:
    """The final norm, if only row-by-row ops lead from it to the logits."""
    frontier, norms = list(returned(function).operands), set()
    while frontier:
        op = frontier.pop().owner
        if isinstance(op, Normalization):
            norms.add(op)
        elif isinstance(op, RowWise):
            frontier.append(op.operands[0])
        elif isinstance(op, llm.ConcatOp) and op.along > 0:
            frontier += op.operands
        else:
            return None
    return norms.pop() if len(norms) == 1 else None


def _fix_shapes(function: FuncOp, rows: int, past: int) -> None:
    for argument in function.args:
        _reshape(argument, _with_rows(argument, rows))
    for op in function.body.ops:
        try:
            for result in op.results:
                _reshape(result, _static_shape(result, rows, past))
        except VerifyException as error:
            raise InputError(at_op(op, f"with {rows} rows, {op.name}: {error}")) from None
    function.update_function_type()


def _static_shape(result: OpResult, rows: int, past: int) -> Shape:
    op = result.op
    if result.index and is_static(result):
        return shape_of(result)
    if isinstance(op, TensorOp):
        return op.result_shapes()[result.index]
    if isinstance(op, step.MaskOp):
        return (rows, op.columns(rows, past))
    if isinstance(op, step.CacheReadOp):
        return _with_rows(result, min(past, op.buffer.describe().entries))
    return _with_rows(result, OPEN if isinstance(op, step.WantedRowsOp | step.PoolOp) else rows)


def _with_rows(value: SSAValue, rows: int) -> Shape:
    return tuple(rows if size == OPEN else size for size in shape_of(value))


def _reshape(value: SSAValue, shape: Shape) -> None:
    if shape != shape_of(value):
        retype(value, tensor(shape, element_of(value)))
