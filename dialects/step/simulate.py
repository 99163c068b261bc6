"""The logits of a module at any stage of compilation, by interpreting its IR."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from npuc.dialects.step import host
from npuc.dialects.step import ops as step
from npuc.dialects.step.variants import caches, most_past, takes_tokens, variant_of
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.interpreter import Context, run_function
from npuc.ir.rewriting import functions, returned
from npuc.ir.tensors import OPEN, shape_of, to_real


def language_models(module: ModuleOp) -> list[FuncOp]:
    """The functions from tokens and positions to logits, other than the graphs that they call."""
    called = {op.symbol for op in module.walk() if isinstance(op, step.CallOp)}
    return [f for f in functions(module) if f.sym_name.data not in called and takes_tokens(f)]


def logits_of(
    module: ModuleOp,
    tokens: Sequence[int],
    chunks: Sequence[int] | None = None,
    context: Context | None = None,
) -> Array:
    """Real logits, `[tokens, vocabulary]`, from an empty cache.

    `chunks` gives the number of tokens in each step, for a module that has a cache. By default
    each step takes as many as any function can.
    """
    candidates = language_models(module)
    if not candidates:
        raise InputError("the module has no function from tokens and positions to logits")
    cache = host.KvCache(op.describe() for op in caches(module))
    context, sizes, pieces, done = context or Context(), iter(chunks or ()), [], 0
    while done < len(tokens):
        asked = min(next(sizes, len(tokens)), len(tokens) - done)
        rooms = {f: room for f in candidates if (room := min(asked, _room(f, done, asked))) > 0}
        if not rooms or (done and not cache.capacity) or 0 < cache.capacity < len(tokens):
            raise InputError(f"no step of the module reaches token {len(tokens)}")
        function = max(rooms, key=lambda f: (rooms[f], -shape_of(f.args[0])[0]))
        count = rooms[function]
        rows = host.Rows.in_line(tokens[done : done + count], done, range(count))
        context.host = step.Running(rows, cache)
        buffer = step.buffer_of(function.args[0])
        arguments = [host.padded(rows.tokens, buffer), host.padded(rows.positions, buffer)]
        (logits,) = run_function(function, arguments, context)
        pieces.append(to_real(logits[:count], returned(function).operands[0]))
        if cache.capacity:
            cache.commit(range(count))
        done += count
    return np.concatenate(pieces)


def _room(function: FuncOp, cached: int, asked: int) -> int:
    """How many tokens the function can take after `cached` ones."""
    rows, variant = shape_of(function.args[0])[0], variant_of(function)
    if variant is None:
        return asked if rows == OPEN else rows
    return min(variant.rows, variant.context - cached) if cached <= most_past(function) else 0
