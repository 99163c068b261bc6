"""Back-propagation through a model's ops, to learn how much each tensor's error matters."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.interfaces.gradients import Differentiable
from npuc.dialects.interfaces.quantization import HasMatrix
from npuc.dialects.llm.primitives import softmax
from npuc.dialects.model.entries import entry_of
from npuc.dialects.step.ops import PoolOp
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.locations import source_of
from npuc.ir.rewriting import returned
from npuc.passes.quant.constants import finite_values
from npuc.passes.quant.ranges import is_float
from npuc.passes.quant.samples import Sample
from npuc.passes.quant.sweep import Sweep

_FORWARD = 0.25  # of the time


def backward(
    function: FuncOp, samples: Sequence[Sample]
) -> Iterator[tuple[Operation, list[Sample], list[Array]]]:
    """From the last op to the first: each one's operands and its result's gradient, by sample.

    For logits, the loss is that of tokens drawn from the model's own predictions. Half the square
    of its change is then, on average, the KL that a small error causes. For other outputs it is
    half the square of the error, relative to their size. Activations wait on disk.
    """
    outputs, random = returned(function).operands, np.random.RandomState(0)
    is_pooled = (entry := entry_of(function)) is not None and not entry.generates
    start = _to_any_output if is_pooled else _to_logits
    gradients: dict[SSAValue, list[Array]] = {}
    weighted: set[SSAValue] = set()  # only what comes of a matrix needs a gradient
    with tempfile.TemporaryDirectory() as folder, np.errstate(over="ignore"):
        sweep, ops, files = Sweep(function, samples), [], dict[SSAValue, Path]()
        for op in progress.within(0, _FORWARD, sweep.ops()):
            ops.append(op)
            if isinstance(op, HasMatrix) or not weighted.isdisjoint(op.operands):
                weighted.update(op.results)
            for value in op.operands:
                if value not in files and not isinstance(value.owner, llm.WeightOp):
                    files[value] = Path(folder, f"{len(files)}.npz")
                    np.savez(files[value], *sweep[value])
            sweep.run(op)
            for output in (result for result in op.results if result in outputs):
                gradients[output] = start(sweep[output], random)
        for op in progress.within(_FORWARD, 1, progress.track(ops[::-1])):
            if any(is_float(x) and x in gradients for x in op.results[1:]):
                raise _opaque(op)  # `gradients` is told of the first result's alone
            if not op.results or (arriving := gradients.pop(op.results[0], None)) is None:
                continue
            by_operand = [_recall(value, files, len(samples)) for value in op.operands]
            inputs = [list(each) for each in zip(*by_operand, strict=True)]
            yield op, inputs, arriving
            if not any(x in weighted for x in op.operands):
                continue
            leaving = [_through(op, g, each) for g, each in zip(arriving, inputs, strict=True)]
            for value, parts in zip(op.operands, zip(*leaving, strict=True), strict=False):
                if value not in weighted:
                    continue
                earlier: Sequence[Any] = gradients.get(value, [np.float32(0)] * len(parts))
                gradients[value] = [a + b for a, b in zip(earlier, parts, strict=True)]


def _to_any_output(samples: list[Array], random: np.random.RandomState) -> list[Array]:
    size = np.sqrt(np.mean([np.square(x).sum() for x in samples])) + 1e-30
    return [np.asarray(random.choice([-1, 1], x.shape) / size, np.float32) for x in samples]


def _to_logits(samples: list[Array], random: np.random.RandomState) -> list[Array]:
    return [_of_drawn_tokens(logits, random) for logits in samples]


def _of_drawn_tokens(logits: Array, random: np.random.RandomState) -> Array:
    chances = softmax(logits.reshape(-1, logits.shape[-1]))
    drawn = (chances.cumsum(axis=1) < random.random_sample((len(chances), 1))).sum(axis=1)
    chances[np.arange(len(chances)), np.minimum(drawn, chances.shape[1] - 1)] -= 1
    return chances.reshape(logits.shape)


def _recall(value: SSAValue, files: dict[SSAValue, Path], count: int) -> list[Array]:
    if isinstance(value.owner, llm.WeightOp):
        return [finite_values(value.owner)] * count
    with np.load(files[value]) as arrays:
        return list(arrays.values())


def _opaque(op: Operation) -> InputError:
    message = f"cannot tell how errors pass through {op.name}, so cannot share out the bits"
    remedies = (
        "name each layer's precision in a recipe file instead of --quant auto",
        "or derive the op from Elementwise, or from Differentiable with a `gradients` method, "
        "and use no float result of it but the first",
    )
    return InputError(Diagnostic(message, place=source_of(op), help=remedies))


def _through(op: Operation, gradient: Array, inputs: Sample) -> list[Array]:
    if not isinstance(op, Differentiable | PoolOp):
        raise _opaque(op)
    found = op.gradients(gradient, *inputs)
    return [_unbroadcast(each, x.shape) for each, x in zip(found, inputs, strict=False)]


def _unbroadcast(gradient: Array, shape: tuple[int, ...]) -> Array:
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    spread = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return np.asarray(gradient.sum(spread) if spread else gradient).reshape(shape)
