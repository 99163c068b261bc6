"""Comparing a bundle's tensors with the float model's, which have the same names."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs
import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.qnn.graph import Node
from npuc.dialects.qnn.semantics.kernels import Context
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.locations import source_of
from npuc.ir.rewriting import returned
from npuc.ir.tensors import OPEN, shape_of
from npuc.ir.weights import Weight
from npuc.passes.quant.precision import precision_of
from npuc.passes.quant.samples import token_sample
from npuc.passes.quant.sweep import Sweep
from npuc.runtime.saturation import clipped_values
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.diff.findings import (
    FLOOR,
    FLOOR_OF_ATTENTION,
    FLOOR_OF_COARSE,
    Divergence,
    signal_to_noise,
)
from npuc.tools.diff.tracing import trace

_HEAD = re.compile(r"(.*)\.h(\d+)")
_PURE, _FORCED = 0, 1


@attrs.frozen(order=True)
class _Clip:
    share: float = 0.0
    tensor: str = ""


class _Recorder:
    """Keeps the bundle's values of the float model's tensors, whole or head by head."""

    def __init__(self, function: FuncOp) -> None:
        results = (result for op in function.body.block.ops for result in op.results)
        self._shapes = {r.name_hint: shape_of(r) for r in results if shape_of(r)[:1] == (OPEN,)}
        self._step = defaultdict[str, list[Array]](list)
        self._rows = defaultdict[str, list[Array]](list)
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

    def end_step(self, count: int) -> None:
        for name, calls in self._step.items():
            self._rows[name].append(np.concatenate(calls)[:count].copy())
        self._step.clear()

    def take(self, value: SSAValue, rows: int) -> Array | None:
        name, shape = str(value.name_hint), shape_of(value)
        heads = [f"{name}.h{head}" for head in range(shape[1] if len(shape) == 3 else 0)]
        parts = [name] if name in self._rows or not heads else heads
        found = [np.concatenate(self._rows.pop(part)) for part in parts if part in self._rows]
        if len(found) < len(parts) or any(len(part) != rows for part in found):
            return None
        return np.concatenate(found, axis=1).reshape(shape)


def compare_with_float(
    function: FuncOp, bundle: Bundle, on: str, tokens: list[int]
) -> tuple[list[Divergence], Array, Array]:
    """A finding for each op whose result the bundle also holds, then both sides' logits.

    The float model runs twice, side by side. One run is left alone. The other has each such result
    replaced by the bundle's, so that the next op's error is that op's own.
    """
    recorder = _Recorder(function)
    with progress.stage(f"run on the {on}"):
        logits = trace(bundle, on, tokens, recorder, recorder.end_step)
    sweep, findings = Sweep(function, [token_sample(tokens)] * 2), []
    (last,), floors, exact = returned(function).operands, dict[SSAValue, float](), logits
    with progress.stage("run in float"):
        for op in sweep.ops():
            sweep.run(op)
            floor = min(_floors(op, floors))
            for result in op.results:
                name, both = str(result.name_hint), sweep[result]
                found = logits if result is last else recorder.take(result, len(tokens))
                if found is None:
                    floors[result] = floor
                    continue
                clip = recorder.clips[name]
                isolated, accumulated = (signal_to_noise(both[i], found) for i in (_FORCED, _PURE))
                place = (name, op.name, source_of(op))
                clipped = (clip.share, clip.tensor if clip.share else None)
                findings.append(Divergence(*place, isolated, accumulated, floor, *clipped))
                both[_FORCED] = found
                if result is last:
                    exact = both[_PURE]
    return findings, exact, logits


def _floors(op: Operation, unseen: dict[SSAValue, float]) -> Iterator[float]:
    """An op answers too for those before it whose results the bundle never holds."""
    yield from (unseen.get(operand, FLOOR) for operand in op.operands)
    yield FLOOR_OF_ATTENTION if isinstance(op, llm.AttentionOp) else FLOOR
    if precision_of(op).is_coarse:
        yield FLOOR_OF_COARSE
