"""Back-propagation through a model's ops, to learn how much each tensor's error matters."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.interfaces.gradients import Differentiable
from npuc.dialects.interfaces.quantization import HasMatrix, Projection
from npuc.dialects.llm.primitives import softmax
from npuc.dialects.model.entries import entry_of
from npuc.dialects.step.ops import PoolOp
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.locations import source_of
from npuc.ir.rewriting import returned
from npuc.passes.quant.products import Factor, is_worthwhile
from npuc.passes.quant.ranges import is_float
from npuc.passes.quant.samples import Sample
from npuc.passes.quant.statistics import rows_of
from npuc.passes.quant.streams import is_sum
from npuc.passes.quant.sweep import Sweep

_FORWARD = 0.2  # of the time
_LONGEST_RUN = 64


def backward(
    function: FuncOp, samples: Sequence[Sample]
) -> Iterator[tuple[Operation, list[Sample], list[Array]]]:
    """From the last op to the first: each one's operands and its result's gradient, by sample.

    For logits, the loss is that of tokens drawn from the model's own predictions. Half the square
    of its change is then, on average, the KL that a small error causes. For other outputs it is
    half the square of the error, relative to their size. Between layers, activations wait on
    disk; within one, they are computed again.
    """
    outputs, random = returned(function).operands, np.random.RandomState(0)
    is_pooled = (entry := entry_of(function)) is not None and not entry.generates
    start = _to_any_output if is_pooled else _to_logits
    gradients: dict[SSAValue, list[Array]] = {}
    weighted = _from_matrices(function)  # only these need a gradient
    runs = _runs(function, weighted)
    needed = {x for run in runs for op in run for x in op.operands if x.owner not in run}
    with tempfile.TemporaryDirectory() as folder, np.errstate(over="ignore"):
        sweep, files = Sweep(function, samples, may_be_rough=True), dict[SSAValue, Path]()
        for op in progress.within(0, _FORWARD, sweep.ops()):
            for value in op.operands:
                if value in needed and value not in files and not llm.weight_of(value):
                    files[value] = Path(folder, f"{len(files)}.npz")
                    np.savez(files[value], *sweep[value])
            if op not in runs[-1]:
                sweep.run(op)
        for run in progress.within(_FORWARD, 1, progress.track(runs[::-1])):
            sweep = Sweep(function, samples, may_be_rough=True)
            with sweep.threads:
                for op in run:
                    for value in files.keys() & op.operands:
                        if value.owner not in run:
                            with np.load(files[value]) as arrays:
                                sweep[value] = list(arrays.values())
                    sweep.run(op)
                    for output in (result for result in op.results if result in outputs):
                        gradients[output] = start(sweep[output], random)
                for op in reversed(run):
                    if any(is_float(x) and x in gradients for x in op.results[1:]):
                        raise _opaque(op)  # `gradients` is told of the first result's alone
                    if op.results and (arriving := gradients.pop(op.results[0], None)) is not None:
                        inputs = [
                            *map(list, zip(*map(sweep.__getitem__, op.operands), strict=True))
                        ]
                        yield op, inputs, arriving
                        if not weighted.isdisjoint(op.operands):
                            leaving = _leaving(op, arriving, inputs, sweep)
                            _add(gradients, op, leaving, weighted)


def _from_matrices(function: FuncOp) -> set[SSAValue]:
    found = set[SSAValue]()
    for op in function.body.block.ops:
        if isinstance(op, HasMatrix) or not found.isdisjoint(op.operands):
            found.update(op.results)
    return found


def _runs(function: FuncOp, weighted: set[SSAValue]) -> list[list[Operation]]:
    """The ops that compute, cut where two branches join."""
    ops = [op for op in function.body.block.ops if not isinstance(op, llm.WeightOp | ReturnOp)]
    runs: list[list[Operation]] = [[]]
    for op in ops:
        runs[-1].append(op)
        is_join = is_sum(op) and weighted.issuperset(op.operands)
        if op is not ops[-1] and (is_join or len(runs[-1]) == _LONGEST_RUN):
            runs.append([])
    return runs


def _leaving(
    op: Operation, arriving: list[Array], inputs: list[Sample], sweep: Sweep
) -> list[list[Array]]:
    """Its first operands' gradients, by sample."""
    if isinstance(op, Projection) and llm.weight_of(op.weight):
        weight, rows = inputs[0][1], [*map(rows_of, arriving)]
        is_rough = is_worthwhile(sum(map(len, rows)), *weight.shape)
        factor = Factor.of(weight.T, is_rough)
        found = sweep.threads.map(lambda x: Factor.of(x, is_rough).times(factor), rows)
        return [[x.reshape(each[0].shape)] for x, each in zip(found, inputs, strict=True)]
    return sweep.threads.map(lambda pair: _through(op, *pair), zip(arriving, inputs, strict=True))


def _add(
    gradients: dict[SSAValue, list[Array]],
    op: Operation,
    leaving: list[list[Array]],
    wanted: set[SSAValue],
) -> None:
    for value, parts in zip(op.operands, zip(*leaving, strict=True), strict=False):
        if value in gradients:
            gradients[value] = [a + b for a, b in zip(gradients[value], parts, strict=True)]
        elif value in wanted:
            gradients[value] = list(parts)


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
