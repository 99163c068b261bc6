"""What a module's entries give at any stage of compilation, by interpreting its IR."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from npuc.dialects.model import ports
from npuc.dialects.model.entries import entries
from npuc.dialects.model.ports import Entry
from npuc.dialects.step import host
from npuc.dialects.step import ops as step
from npuc.dialects.step.variants import caches, most_past, variant_of
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.interpreter import Context, run_function
from npuc.ir.rewriting import returned
from npuc.ir.tensors import OPEN, from_real, shape_of, to_real


def language_models(module: ModuleOp) -> list[FuncOp]:
    """The functions of the first entry that gives logits, less the graphs that they call."""
    called = {op.symbol for op in module.walk() if isinstance(op, step.CallOp)}
    found = next((each for entry, each in entries(module).items() if entry.generates), [])
    return [function for function in found if function.sym_name.data not in called]


def logits_of(
    module: ModuleOp,
    tokens: Sequence[int] | ports.Text,
    chunks: Sequence[int] | None = None,
    context: Context | None = None,
) -> Array:
    """Real logits, `[tokens, vocabulary]`, from an empty cache."""
    return Simulation(module, context).logits(tokens, chunks)


class Simulation:
    """One request: the state that its entries leave is there for those that run later."""

    def __init__(self, module: ModuleOp, context: Context | None = None) -> None:
        self.entries = entries(module)
        self._module, self._context = module, context or Context()
        self._cache = host.KvCache(op.describe() for op in caches(module))
        self.state: dict[str, Array] = {}
        """The real values at the `state` ports, until `bind-kv-cache` has made buffers of them."""

    def read(self, name: str, text: ports.Text) -> Array:
        """The row that this entry returns for a whole text: empty, if it gives state."""
        entry = next(each for each in self.entries if each.name == name)
        results = self._read(entry, text)
        if not entry.gives_state:
            return np.asarray(results[0][0])
        self._cache.keep_for_request(len(text.tokens))
        given = zip(entry.outputs, results, strict=True)
        self.state |= {port.name: x for port, x in given if isinstance(port, ports.State)}
        return np.zeros(0, np.float32)

    def see(self, view: ports.Text) -> list[Array]:
        """Each part of the rows that stand for a view of an image."""
        entry = next(each for each in self.entries if each.gives_rows)
        assert isinstance(entry.first, ports.Pixels)
        count = len(view.tokens) // entry.first.merge**2
        return [part[:count] for part in self._read(entry, view)]

    def _read(self, entry: Entry, text: ports.Text) -> list[Array]:
        count = len(text.tokens)
        fitting = [f for f in self.entries[entry] if _room(f, 0, count) >= count]
        if not fitting:
            raise InputError(f"no step of the entry {entry.name} takes {count} tokens")
        function = min(fitting, key=lambda f: shape_of(f.args[0])[0])
        return self._run(entry, function, text, [0], count)

    def logits(
        self,
        tokens: Sequence[int] | ports.Text,
        chunks: Sequence[int] | None = None,
        turns: Mapping[int, FuncOp | None] | None = None,
    ) -> Array:
        """`chunks` gives the number of tokens in each step, for a module that has a cache. By
        default each step takes as many as any function can. A step starts at each position in
        `turns`, and is that function's if it has room."""
        whole = tokens if isinstance(tokens, ports.Text) else ports.Text(tokens)
        tokens, turns, ahead = whole.tokens, turns or {}, whole.place("ahead")
        if not (candidates := language_models(self._module)):
            raise InputError("the module has no entry that gives logits")
        entry = next(entry for entry in self.entries if entry.generates)
        cache, sizes, pieces, done = self._cache, iter(chunks or ()), [], 0
        cache.clear()
        while done < len(tokens):
            asked = min(
                next(sizes, len(tokens)), *(at - done for at in (*turns, len(tokens)) if at > done)
            )
            rooms = {f: room for f in candidates if (room := min(asked, _room(f, done, asked))) > 0}
            if not rooms or (done and not cache.capacity) or 0 < cache.capacity < len(tokens):
                raise InputError(f"no step of the module reaches token {len(tokens)}")
            function = max(
                rooms, key=lambda f: (f is turns.get(done), rooms[f], -shape_of(f.args[0])[0])
            )
            # A step ends only where no row of it sees further.
            if not len(ends := np.flatnonzero(ahead[done : done + rooms[function]] == 0)):
                raise InputError("no step of the module holds all of an image's tokens")
            text = whole.run(slice(done, done + (count := int(ends[-1]) + 1)))
            pieces.append(self._run(entry, function, text, range(count), len(tokens))[0][:count])
            if cache.capacity:
                cache.commit(range(count))
            done += count
        return np.concatenate(pieces)

    def _run(
        self, entry: Entry, function: FuncOp, text: ports.Text, wanted: Sequence[int], length: int
    ) -> list[Array]:
        for port in entry.inputs:
            if isinstance(port, ports.State) and port.name not in self.state:
                raise InputError(f"no entry has written the state {port.name} yet")
        rows = host.Rows.in_line(text.tokens, text.first_position, wanted)
        self._context.host = step.Running(rows, self._cache, length)
        values = entry.arguments(attrs.evolve(text, state=self.state))
        arguments = [*map(_filling, values, function.args)]
        results = run_function(function, arguments, self._context)
        return [to_real(*pair) for pair in zip(results, returned(function).operands, strict=True)]


def _filling(values: Array, argument: SSAValue) -> Array:
    """With zeros in the spare rows."""
    spare = max(0, shape_of(argument)[0] - len(values))
    padded = np.pad(values, [(0, spare), *[(0, 0)] * (values.ndim - 1)])
    return padded if values.ndim == 1 else from_real(padded, argument)


def _room(function: FuncOp, cached: int, asked: int) -> int:
    """How many tokens the function can take after `cached` ones."""
    rows, variant = shape_of(function.args[0])[0], variant_of(function)
    if variant is None:
        return asked if rows == OPEN else rows
    return min(variant.rows, variant.context - cached) if cached <= most_past(function) else 0
