"""Back-propagation through a decoder's ops, to learn how much each tensor's error matters."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.llm.primitives import sigmoid, softmax
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.locations import source_of
from npuc.ir.rewriting import returned
from npuc.passes.quant.constants import finite_values
from npuc.passes.quant.samples import Sample
from npuc.passes.quant.sweep import Sweep

_Rule: TypeAlias = Callable[..., Sequence[Array]]
"""From an op, its result's gradient and its operands, to its first operands' gradients."""


def _add(op: Operation, g: Array, *inputs: Array) -> list[Array]:
    """An operand that was broadcast is a bias or the like, and gets none."""
    return [g if x.shape == g.shape else np.zeros_like(x) for x in inputs]


def _rms_norm(op: llm.RmsNormOp, g: Array, x: Array, gamma: Array | float = 1.0) -> list[Array]:
    inverse = (np.mean(x * x, axis=-1, keepdims=True) + op.option("epsilon")) ** -0.5
    g, normal = g * gamma, x * inverse
    return [inverse * (g - normal * np.mean(g * normal, axis=-1, keepdims=True))]


def _swiglu(op: Operation, g: Array, gate: Array, up: Array) -> list[Array]:
    opening = sigmoid(gate)
    return [g * up * opening * (1 + gate * (1 - opening)), g * gate * opening]


def _attention(op: llm.AttentionOp, g: Array, query: Array, key: Array, value: Array) -> Any:
    to_query, to_key, to_value = (np.zeros_like(x) for x in (query, key, value))
    causal, group = np.tri(len(query), dtype=bool), query.shape[1] // key.shape[1]
    for head in range(query.shape[1]):
        q, k, v = query[:, head] * op.score_scale, key[:, head // group], value[:, head // group]
        weights, to_weights = softmax(np.where(causal, q @ k.T, -np.inf)), g[:, head] @ v.T
        to_scores = weights * (to_weights - (weights * to_weights).sum(axis=1, keepdims=True))
        to_query[:, head] = to_scores @ k * op.score_scale
        to_key[:, head // group] += to_scores.T @ q
        to_value[:, head // group] += weights.T @ g[:, head]
    return to_query, to_key, to_value


_RULES: dict[type[Operation], _Rule] = {
    llm.AddOp: _add,
    llm.AttentionOp: _attention,
    llm.EmbeddingOp: lambda op, g, *inputs: [],
    llm.LinearOp: lambda op, g, x, weight, *bias: [g @ weight],
    llm.ReshapeOp: lambda op, g, x: [g.reshape(x.shape)],
    llm.RmsNormOp: _rms_norm,
    llm.RopeOp: lambda op, g, x, cos, sin: [op.evaluate(g, cos, -sin)],
    llm.SwiGluOp: _swiglu,
}


def backward(
    function: FuncOp, samples: Sequence[Sample]
) -> Iterator[tuple[Operation, list[Sample], list[Array]]]:
    """From the last op to the first: each one's operands and its result's gradient, by sample.

    The loss is that of tokens drawn from the model's own predictions. Half the square of its
    change is then, on average, the KL that a small error causes. Activations wait on disk.
    """
    logits, random = returned(function).operands[0], np.random.RandomState(0)
    gradients: dict[SSAValue, list[Array]] = {}
    with tempfile.TemporaryDirectory() as folder, np.errstate(over="ignore"):
        sweep, ops, files = Sweep(function, samples), [], dict[SSAValue, Path]()
        for op in sweep.ops():
            ops.append(op)
            for value in op.operands:
                if value not in files and not isinstance(value.owner, llm.WeightOp):
                    files[value] = Path(folder, f"{len(files)}.npz")
                    np.savez(files[value], *sweep[value])
            sweep.run(op)
            if logits in op.results:
                gradients[logits] = [_to_logits(each, random) for each in sweep[logits]]
        for op in progress.track(ops[::-1]):
            if not op.results or (arriving := gradients.pop(op.results[0], None)) is None:
                continue
            by_operand = [_recall(value, files, len(samples)) for value in op.operands]
            inputs = [list(each) for each in zip(*by_operand, strict=True)]
            yield op, inputs, arriving
            rule = _rule_for(op)
            leaving = [rule(op, g, *each) for g, each in zip(arriving, inputs, strict=True)]
            for value, parts in zip(op.operands, zip(*leaving, strict=True), strict=False):
                earlier: Sequence[Any] = gradients.get(value, [np.float32(0)] * len(parts))
                gradients[value] = [a + b for a, b in zip(earlier, parts, strict=True)]


def _to_logits(logits: Array, random: np.random.RandomState) -> Array:
    chances = softmax(logits.reshape(-1, logits.shape[-1]))
    drawn = (chances.cumsum(axis=1) < random.random_sample((len(chances), 1))).sum(axis=1)
    chances[np.arange(len(chances)), np.minimum(drawn, chances.shape[1] - 1)] -= 1
    return chances.reshape(logits.shape)


def _recall(value: SSAValue, files: dict[SSAValue, Path], count: int) -> list[Array]:
    if isinstance(value.owner, llm.WeightOp):
        return [finite_values(value.owner)] * count
    with np.load(files[value]) as arrays:
        return list(arrays.values())


def _rule_for(op: Operation) -> _Rule:
    if type(op) not in _RULES:
        message = f"cannot tell how errors pass through {op.name}, so cannot share out the bits"
        remedy = "name each layer's precision in a recipe file instead of --quant auto"
        raise InputError(Diagnostic(message, place=source_of(op), help=(remedy,)))
    return _RULES[type(op)]
