"""Taking a bundle's steps one at a time, for the tools that score and compare them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from ctypes import c_double
from pathlib import Path
from typing import Any

import numpy as np

from npuc.dialects.model import ports
from npuc.dialects.step.host import Rows
from npuc.dialects.step.program import CacheBuffer, Program
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.runtime.binding import native
from npuc.runtime.library import Library
from npuc.runtime.planning import plan_prefill


class Stepper(Library):
    """One sequence's KV cache, and the steps that extend it."""

    @property
    def programs(self) -> Sequence[Program]:
        return [step for step in self.manifest.steps if step.kind != "encode"]

    @property
    def vocabulary(self) -> int:
        return self.manifest.vocabulary

    @property
    def cached(self) -> int:
        return int(native().npuc_host_cached(self._lender.model))

    @property
    def calls(self) -> list[str]:
        """The graphs called so far, in order. Clear it as you please."""
        return self._lender.record.prefill_graphs

    def step(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        parents: Sequence[int],
        wanted: Sequence[int],
        program: Program | None = None,
        shown: ports.Text | None = None,
    ) -> Array:
        """Float32 logits for the wanted rows. The cache is unchanged until `commit`.

        With recurrent state, the rows must be in one line, and all of them must be committed.
        `shown` is these rows' own part of a prompt with images.
        """
        count, first = len(tokens), min(wanted, default=len(tokens))
        if not count == len(positions) == len(parents) or not 0 <= first <= count:
            raise ValueError("each token needs a position and a parent")
        lists = map(_list, (tokens, positions, parents))
        places = added = None
        if shown and shown.added:
            places = _list([shown.place(name) for name in ("y", "x", "ahead")])
            added = np.hstack(shown.added, dtype=np.float32).copy().ctypes
            if len(shown.tokens) != count:
                raise ValueError("what is shown must have a row for each token")
        self.call("npuc_host_step", self._number_of(program), *lists, count, first, places, added)
        logits = self._lender.logits(count - first)
        is_all = [*wanted] == [*range(first, count)]
        return logits if is_all else logits[[row - first for row in wanted]]

    def see(self, view: ports.Text, program: Program | None = None) -> list[Array]:
        """Each part of the rows that stand for a view of an image."""
        entry = next(each for each in self.manifest.entries if each.gives_rows)
        port, part, count = entry.first, entry.outputs[0], len(view.tokens)
        assert isinstance(port, ports.Pixels)
        assert isinstance(part, ports.Added)
        features = np.ascontiguousarray(port.values(view), np.float32).reshape(count, port.width)
        places = _list(np.stack([view.place("y"), view.place("x")], axis=1))
        added = np.empty((count // port.merge**2, len(entry.outputs), part.width), np.float32)
        step = self._number_of(program)
        self.call("npuc_host_see", step, features.ctypes, places, count, added.ctypes)
        return [*added.swapaxes(0, 1)]

    def commit(self, rows: Sequence[int]) -> None:
        """Keep these rows of the last step: a path from a root, in order. It may be repeated."""
        self.call("npuc_host_commit", _list(rows), len(rows))

    def rewind(self, tokens: int) -> None:
        """Forget all but the first so many tokens, or all if a ring or a state has moved on."""
        self.call("npuc_host_rewind", tokens)

    def adapt(self, file: Path | None, strength: float = 1) -> None:
        """Empty the cache, and take later steps under the adapter in this file, or under none."""
        self.call("npuc_host_adapt", file and os.fsencode(file), c_double(strength))

    def start(self, length: int) -> None:
        """Empty the cache, for a text of so many tokens."""
        self.rewind(0)
        self.expect(length)

    def expect(self, length: int) -> None:
        """Say how long the text will be. If that takes it across LongRoPE's limit, the cache is
        emptied. A step that passes the limit unannounced is refused."""
        self.call("npuc_host_expect", length)

    def prefill(self, tokens: Sequence[int], wanted_from: int) -> Array:
        """Append tokens by the cheapest steps. Gives the logits of those from `wanted_from` on."""
        pieces, done = [], 0
        for step, count in progress.track(plan_prefill(self.programs, self.cached, len(tokens))):
            wanted = range(max(0, wanted_from - done), count)
            rows = Rows.in_line(tokens[done : done + count], self.cached, wanted)
            pieces.append(self.step(rows.tokens, rows.positions, rows.parents, wanted, step))
            self.commit(range(count))
            done += count
        return np.concatenate(pieces)

    def entries(self, cache: CacheBuffer) -> Array:
        """A copy of the filled part of a cache, as it is stored."""
        shape = [*cache.type.shape]
        if not cache.is_state:
            shape[cache.token_axis] = min(self.cached, cache.entries)
        entries = np.zeros(shape, cache.type.dtype)
        self.call("npuc_host_entries", cache.name.encode(), entries.ctypes)
        return entries


def _list(numbers: Sequence[Any] | Array) -> Any:
    return np.array(numbers, np.int32, order="C").ctypes
