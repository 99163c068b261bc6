"""Comparing a bundle's tensors with the float model's, which have the same names."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects.interfaces.quantization import Attends
from npuc.dialects.interfaces.state import Appending
from npuc.dialects.interfaces.structure import Chooses
from npuc.dialects.model.entries import entries
from npuc.dialects.model.ports import Added, Output, State, Text
from npuc.dialects.qnn.graph import Node
from npuc.dialects.qnn.semantics.kernels import Context
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.graphs import users
from npuc.ir.locations import source_of
from npuc.ir.rewriting import returned
from npuc.ir.tensors import OPEN, shape_of
from npuc.ir.weights import Weight
from npuc.passes.quant.precision import precision_of
from npuc.passes.quant.repairs import is_helper
from npuc.passes.quant.statistics import noise_by_row
from npuc.passes.quant.sweep import Sweep
from npuc.runtime.saturation import clipped_values
from npuc.runtime.stepper import Stepper
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.diff.choices import Following
from npuc.tools.diff.findings import (
    FLOOR,
    FLOOR_OF_ATTENTION,
    FLOOR_OF_COARSE,
    Divergence,
    signal_to_noise,
)
from npuc.tools.diff.tracing import Source, shown, trace
from npuc.tools.diff.visits import Visit

_HEAD = re.compile(r"(.*)\.h(\d+)")
_PURE, _FORCED = 0, 1
_FEW_TOKENS = 4
ON_THE_CPU = "whatever ran on the CPU"
"""The op that answers for the logits, when what led to them could not be seen."""


@attrs.frozen(order=True)
class _Clip:
    share: float = 0.0
    tensor: str = ""


class _Recorder:
    """Keeps the bundle's values of the float model's tensors, whole or head by head."""

    def __init__(self, model: ModuleOp) -> None:
        results = (result for op in model.walk() for result in op.results)
        self._shapes = {r.name_hint: shape_of(r) for r in results if shape_of(r)[:1] == (OPEN,)}
        self._step = defaultdict[str, list[Array]](list)
        self._rows = defaultdict[str, dict[Visit, Array]](dict)
        self._cached: dict[tuple[int, str], Array] = {}
        self._behind: dict[str, _Clip] = {}
        self.clips = defaultdict[str, _Clip](_Clip)
        """For each tensor, the worst clipping since the float model's tensors that it reads."""

    def __call__(self, node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        result, codes = node.outputs[0], outputs[0]
        own = _Clip(clipped_values(node, inputs, outputs) / codes.size, result.name)
        worst = max([own, *(self._behind.get(tensor.name, own) for tensor in node.inputs)])
        head = _HEAD.fullmatch(result.name)
        whole = head[1] if head and len(self._shapes.get(head[1], ())) == 3 else result.name
        self._behind[result.name] = self.clips[whole] = max(worst, self.clips[whole])
        if (shape := self._shapes.get(whole)) is None:
            return
        width = math.prod(shape[1:]) if whole == result.name else shape[2]
        if codes.size % width == 0:
            real = Context(None, Weight.read).decoder(result)(codes)
            self._step[result.name].append(real.reshape(-1, width))
            del self._behind[result.name]

    def end_step(self, visit: Visit, stepper: Stepper) -> None:
        for name, calls in self._step.items():
            self._rows[name][visit] = np.concatenate(calls)[: visit.count].copy()
        self._step.clear()
        for cache in stepper.manifest.caches:
            is_whole = cache.lifetime == "sequence" and stepper.cached <= cache.entries
            if cache.type.encoding is None and is_whole:
                kept = cache.type.real(stepper.entries(cache))
                self._cached[cache.layer, cache.holds] = np.moveaxis(kept, cache.token_axis, 0)

    def take(self, value: SSAValue, exact: Array, visits: Sequence[Visit]) -> dict[Visit, Array]:
        """The value's rows in each visit whose graphs hold it, or else in a float cache."""
        name, shape = str(value.name_hint), shape_of(value)
        heads = [
            self._rows.pop(f"{name}.h{h}", {}) for h in range(shape[1] if len(shape) == 3 else 0)
        ]
        whole, found = self._rows.pop(name, {}), {}
        for visit in visits:
            parts = [whole[visit]] if visit in whole else [h[visit] for h in heads if visit in h]
            parts = [part[: len(exact[visit.rows])] for part in parts]  # a projector has fewer rows
            if sum(part.size for part in parts) == exact[visit.rows].size:
                found[visit] = np.concatenate(parts, axis=1).reshape(exact[visit.rows].shape)
        for op in (op for op in users(value) if isinstance(op, Appending) and not found):
            for key in ((op.option("layer"), s.holds) for s in op.state() if s.entries is value):
                if (cached := self._cached.get(key)) is not None and cached.shape == exact.shape:
                    lost = float(np.mean(np.abs(exact) > np.finfo(np.float16).max))
                    self.clips[name] = _Clip(lost, f"the {key[1]} cache of layer {key[0]}")
                    found = {visit: cached[visit.rows] for visit in visits}
        return found


def compare_with_float(
    model: ModuleOp,
    bundle: Bundle,
    on: str,
    text: Text,
    visits: Sequence[Visit],
    sources: Sequence[Source],
    ties: Following,
) -> tuple[list[Divergence], Array, Array]:
    """A finding for each op whose result the bundle also holds, then both sides' outputs.

    The float model runs twice, side by side. One run is left alone, but for near ties. The other
    has each such result replaced by the bundle's, so that the next op's error is that op's own.
    """
    by_name = {entry.name: (entry, each[0]) for entry, each in entries(model).items()}
    recorder, findings = _Recorder(model), list[Divergence]()
    with progress.stage(f"run on the {on}"):
        logits = trace(bundle, on, text, visits, recorder, recorder.end_step, sources)
    states: list[dict[str, Array]] = [{}, {}]
    added: list[Array | None] = [None, None]
    with progress.stage("run in float"):
        for own, steps in (*((each.text, [each.visit]) for each in sources), (text, visits)):
            entry, function = by_name[steps[0].program.entry]
            sides = (shown(entry, own, sources, rows) if entry.generates else own for rows in added)
            pairs = zip(sides, states, strict=True)
            sweep = Sweep(function, [entry.arguments(attrs.evolve(x, state=s)) for x, s in pairs])
            outputs = dict(zip(returned(function).operands, entry.outputs, strict=True))
            findings += _findings(sweep, outputs, recorder, own, steps, logits, ties)
            if entry.gives_rows:
                added = [*map(np.hstack, zip(*(sweep[value] for value in outputs), strict=True))]
            for value, port in outputs.items():
                for state, rows in zip(states, sweep[value], strict=True):
                    state[port.name if isinstance(port, State) else port.kind] = rows
    return findings, states[_PURE][entry.outputs[0].kind], logits


def _findings(
    sweep: Sweep,
    outputs: Mapping[SSAValue, Output],
    recorder: _Recorder,
    text: Text,
    visits: Sequence[Visit],
    logits: Array,
    ties: Following,
) -> Iterator[Divergence]:
    floors = dict[SSAValue, float]()
    for op in sweep.ops():
        sweep.run(op)
        if isinstance(op, Chooses):
            ties.follow(op, sweep, [sweep[op.results[1]][_FORCED]] * 2)
        floor = min(_floors(op, floors))
        for result in op.results:
            name, both, port = str(result.name_hint), sweep[result], outputs.get(result)
            last = None if isinstance(port, State | Added) else port
            if last:
                both = sweep[result] = [*map(last.finished, both)]
                found = {visit: logits[visit.rows] for visit in visits}
            elif is_helper(op) or not (found := recorder.take(result, both[_PURE], visits)):
                floors[result] = floor
                continue
            worst, isolated = _worst_step(both[_FORCED], found)
            place: tuple[str, str, str | None] = (name, op.name, source_of(op))
            if last and worst[0].program.target == "cpu":
                place = (last.kind, ON_THE_CPU, None)
            rows = [row for visit in worst for row in range(len(both[_PURE]))[visit.rows]]
            theirs, clip = np.concatenate([found[v] for v in worst]), recorder.clips[name]
            accumulated = signal_to_noise(both[_PURE][rows], theirs)
            noise = noise_by_row(both[_FORCED][rows], theirs)
            tokens = [text.tokens[row] for row in rows]
            culprits = _culprits(noise, tokens) if text.features is None else ()
            clipped = (clip.share, clip.tensor if clip.share else None)
            yield Divergence(*place, isolated, accumulated, floor, *clipped, culprits)
            both[_FORCED] = both[_FORCED].copy()
            for visit, values in found.items():
                both[_FORCED][visit.rows] = values


def _worst_step(expected: Array, found: dict[Visit, Array]) -> tuple[list[Visit], float]:
    """The visits of the step that is furthest off, and their signal-to-noise ratio."""
    by_step = defaultdict[str, list[Visit]](list)
    for visit in found:
        by_step[visit.program.name].append(visit)

    def ratio(visits: list[Visit]) -> float:
        wanted = np.concatenate([expected[visit.rows] for visit in visits])
        return signal_to_noise(wanted, np.concatenate([found[visit] for visit in visits]))

    return min(((each, ratio(each)) for each in by_step.values()), key=lambda pair: pair[1])


def _culprits(noise: Array, tokens: list[int]) -> tuple[int, ...]:
    ids = sorted({t for t, n in zip(tokens, noise, strict=True) if n > 100 * np.median(noise)})
    return tuple(ids) if len(ids) <= _FEW_TOKENS else ()


def _floors(op: Operation, unseen: dict[SSAValue, float]) -> Iterator[float]:
    """An op answers too for those before it whose results the bundle never holds."""
    yield from (unseen.get(operand, FLOOR) for operand in op.operands)
    yield FLOOR_OF_ATTENTION if isinstance(op, Attends) else FLOOR
    if precision_of(op).is_coarse:
        yield FLOOR_OF_COARSE
