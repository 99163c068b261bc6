"""Interprets step programs. It knows no mode and no tensor's name."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from npuc.dialects.step import host
from npuc.dialects.step.host import KvCache, Rows
from npuc.dialects.step.program import Instruction, Program
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.runtime.executors import Executor
from npuc.runtime.planning import cheapest, plan_prefill
from npuc.targets.bundle.manifest import Manifest

_Values: TypeAlias = list[Any]
_Action: TypeAlias = Callable[[Rows, _Values], Sequence[Array]]

_USUAL_EDIT = 16
"""The next prompt tends to part from this one within so many tokens of its end, if not after."""


class Stepper:
    """One sequence's KV cache, and the steps that extend it."""

    def __init__(self, manifest: Manifest, executors: Mapping[str, Executor]) -> None:
        if not manifest.steps:
            raise InputError("this bundle holds graphs, but no language model to run")
        self.manifest, self.programs, self.context = manifest, manifest.steps, manifest.context
        self.vocabulary = manifest.vocabulary
        self.cache = KvCache(manifest.caches)
        self.calls: list[str] = []
        """The graphs called so far, in order. Clear it as you please."""
        self._executors = executors
        self._prepared: dict[str, _Prepared] = {}
        self._kept = 0

    @property
    def cached(self) -> int:
        return self.cache.length

    def step(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        parents: Sequence[int],
        wanted: Sequence[int],
        program: Program | None = None,
        kept: int | None = None,
    ) -> Array:
        """Float32 logits for the wanted rows. The cache is unchanged until `commit`.

        With recurrent state, the rows must be in one line, and `commit` must be given the first
        `kept`, which by default are all.
        """
        if self.cache.has_state and list(parents) != list(range(-1, len(tokens) - 1)):
            raise InputError("a model with recurrent state takes tokens in one line, not a tree")
        program = program or cheapest(self.programs, self.cached, len(tokens))
        if program is None or not program.fits(self.cached, len(tokens)):
            raise InputError(f"no step takes {len(tokens)} tokens after {self.cached} cached ones")
        if program.name not in self._prepared:
            self._prepared[program.name] = _Prepared(program, self)
        self._kept = kept or len(tokens)
        rows = Rows(tokens, positions, parents, wanted, self.cached, self._kept)
        return self._prepared[program.name].run(rows)

    def commit(self, rows: Sequence[int]) -> None:
        """Keep these rows of the last step: a path from a root, in order."""
        if self.cache.has_state and len(rows) != self._kept:
            raise ValueError(f"the step's state took in {self._kept} rows, not {len(rows)}")
        self.cache.commit(rows)

    def rewind(self, tokens: int) -> None:
        """Forget all but the first so many tokens. Read `cached` afterwards: where a ring or a
        state has moved on, it goes back to a snapshot, or to the start."""
        self.cache.rewind(tokens)

    def prefill(self, tokens: Sequence[int], wanted_from: int) -> Array:
        """Append tokens by the cheapest steps. Gives the logits of those from `wanted_from` on."""
        pieces = [*self.prefill_by_steps(tokens, wanted_from)]
        return np.concatenate([piece for piece in pieces if len(piece)] or pieces)

    def prefill_by_steps(self, tokens: Sequence[int], wanted_from: int) -> Iterator[Array]:
        """The same, with a pause after each step."""
        done = 0
        plan = plan_prefill(self.programs, self.cached, len(tokens))
        settled = max(0, len(tokens) - _USUAL_EDIT)
        for program, count in progress.track(plan):
            if done <= settled < done + count:
                self.cache.take_snapshot()
            wanted = range(max(0, wanted_from - done), count)
            rows = Rows.in_line(tokens[done : done + count], self.cached, wanted)
            logits = self.step(rows.tokens, rows.positions, rows.parents, wanted, program)
            self.commit(range(count))
            done += count
            yield logits

    def call_each(self, graph: str, calls: Sequence[Sequence[Array]]) -> Iterator[list[Array]]:
        """Run a graph on each list of inputs."""
        entry = self.manifest.graphs[graph]
        executor = self._executors[entry.target]
        named = [
            {
                name: array if array.shape == shape else array.reshape(shape)
                for name, shape, array in zip(entry.inputs, entry.input_shapes, inputs, strict=True)
            }
            for inputs in calls
        ]
        self.calls += [graph] * len(calls)
        if len(calls) > 1 and hasattr(executor, "run_many"):
            results = executor.run_many(graph, named)
        else:
            results = (executor.run(graph, inputs) for inputs in named)
        return ([outputs[name] for name in entry.outputs] for outputs in results)


class _Prepared:
    """A program with its names resolved, since a CPU step lasts only milliseconds."""

    def __init__(self, program: Program, stepper: Stepper) -> None:
        self.program, self.stepper = program, stepper
        self.constants: _Values = [None] * len(program.buffers)
        self.actions: list[tuple[Instruction, _Action, bool]] = []
        self.writes: list[tuple[str, int]] = []
        self.logits = -1
        axes = {cache.name: cache.token_axis for cache in stepper.manifest.caches}
        for instruction in program.instructions:
            cache = instruction.options.get("cache", "")
            if instruction.op == "cache_read":
                (slot,) = instruction.outputs
                tokens = program.buffers[slot].shape[axes[cache]]
                self.constants[slot] = stepper.cache.read(cache, tokens)
            elif instruction.op == "cache_write":
                self.writes.append((cache, instruction.inputs[0]))
            elif instruction.op == "logits":
                (self.logits,) = instruction.inputs
            else:
                only_for_logits = program.is_on_wanted_rows(instruction)
                self.actions.append((instruction, self._action(instruction), only_for_logits))
        ops = {instruction.op for instruction in program.instructions}
        self.selects_rows = not ops.isdisjoint(("wanted", "wanted_rows"))

    def run(self, rows: Rows) -> Array:
        values = self.constants.copy()
        for instruction, action, only_for_logits in self.actions:
            if rows.wanted or not only_for_logits:
                results = action(rows, [values[slot] for slot in instruction.inputs])
                for slot, result in zip(instruction.outputs, results, strict=True):
                    values[slot] = result
        self.stepper.cache.proposed = {name: values[slot] for name, slot in self.writes}
        buffer = self.program.buffers[self.logits]
        if not rows.wanted:
            return np.empty((0, buffer.shape[-1]), np.float32)
        chosen = slice(len(rows.wanted)) if self.selects_rows else list(rows.wanted)
        return buffer.real(values[self.logits][chosen])

    def _action(self, instruction: Instruction) -> _Action:
        buffers = [self.program.buffers[slot] for slot in instruction.outputs]
        match instruction.op:
            case "tokens" | "positions" | "wanted" | "parents" as name:
                filler = -1 if name == "parents" else 0
                return lambda rows, _: [host.padded(getattr(rows, name), buffers[0], filler)]
            case "extent":
                return lambda rows, _: [rows.extent()]
            case "mask":
                window = instruction.options.get("window")
                return lambda rows, _: [rows.mask(buffers[0], window)]
            case "kept":
                return lambda rows, _: [rows.kept_counts(buffers[0])]
            case "wanted_rows":
                return lambda rows, inputs: [inputs[0][list(rows.wanted)]]
            case "rope_table":
                frequencies = np.array(instruction.options["frequencies"])
                return lambda _, inputs: [
                    buffer.holding(table)
                    for buffer, table in zip(
                        buffers, host.rope_table(inputs[0], frequencies), strict=True
                    )
                ]
            case "call":
                return self._call(instruction, [buffer.shape for buffer in buffers])
        raise InputError(
            f"the bundle's steps use '{instruction.op}', which this npuc does not know",
            help="upgrade npuc",
        )

    def _call(self, instruction: Instruction, shapes: list[tuple[int, ...]]) -> _Action:
        call = functools.partial(self.stepper.call_each, instruction.options["graph"])
        batch = instruction.options.get("batch")

        def action(_: Rows, inputs: _Values) -> list[Array]:
            outputs = host.call_by_rows(call, inputs, batch) if batch else next(call([inputs]))
            return [
                array if array.shape == shape else array.reshape(shape)
                for array, shape in zip(outputs, shapes, strict=True)
            ]

        return action
