"""`fuse-rmsnorm`: turns RMSNorm written out in primitives into one op."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import llm, qdq
from npuc.ir import remarks
from npuc.ir.graphs import producers, users
from npuc.ir.rewriting import Build, set_name
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import dtype_of, element_of, is_quantized, shape_of, tensor
from npuc.ir.weights import from_array
from npuc.passes.patterns.reading import lineage, producer
from npuc.passes.patterns.rewrite import Match, Rewrite, apply_rewrites
from npuc.passes.patterns.terms import Ops, Term

_USUAL_EPSILON = 1e-6


@dataclass(frozen=True)
class FuseRmsNormPass(ModulePass):
    """Turns RMSNorm written out in primitives into one op, in the `llm` dialect or a QNN graph.

    The square may be a power or a product, the mean a sum with a division, and the root a square
    root, a reciprocal root or a power. Operands may come in any order, with casts between them,
    and with or without a weight and an epsilon. It declines, with a remark, if the axis is not the
    last or a value inside has another user. Results change only by the rounding that is removed.

    Dumps of QNN graphs often leave out their constants. The pass then takes them to be what a norm
    would have, and warns of it; `epsilon` gives the one that can't be known, by default 1e-6.

    ```mlir
    %square = llm.mul %x, %x : tensor<4x8xf32>
    %mean = llm.mean %square {axis = -1} : tensor<4x1xf32>
    %sum = llm.add %mean, %epsilon : tensor<4x1xf32>
    %scale = llm.rsqrt %sum : tensor<4x1xf32>
    %normal = llm.mul %x, %scale : tensor<4x8xf32>
    %y = llm.mul %normal, %weight : tensor<4x8xf32>
    // becomes
    %y = llm.rms_norm %x, %weight {epsilon = 1.0e-05} : tensor<4x8xf32>
    ```
    """

    name = "fuse-rmsnorm"
    epsilon: float | None = None

    def __post_init__(self) -> None:
        if self.epsilon is not None and not 0 <= self.epsilon < 1:
            raise ValueError("epsilon must be from 0 to 1")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not any(producer(value, "mean", "sum") for each in op.walk() for value in each.results):
            return
        rewrite = FuseRmsNorm(_USUAL_EPSILON if self.epsilon is None else self.epsilon)
        apply_rewrites(op, [rewrite])
        if (guessed := rewrite.guessed) and self.epsilon is None:
            remarks.warn(
                f"the graph leaves out the constants of {guessed} fused "
                f"norm{'s' * (guessed > 1)}, so the usual ones were assumed",
                help="give the model's own epsilon, as in fuse-rmsnorm{epsilon=1e-5}",
            )


@dataclass
class FuseRmsNorm(Rewrite):
    tolerance = 6e-4  # wide enough for 1/width rounded to float16
    usual_epsilon: float = _USUAL_EPSILON
    guessed: int = field(default=0, init=False)

    def pattern(self, op: Ops, x: Term, weight: Term, epsilon: Any, outside: Any) -> Term:
        root = op.sqrt(op.mean(x**2) + op.number(epsilon))
        return x / root * weight | x / root | x / (root + op.number(outside))

    def check(self, match: Match) -> str | None:
        shape = shape_of(match.x)
        if match.outside is not None:
            return "epsilon is added after the root, which is another function"
        if match.epsilon < 0:
            return "epsilon is negative"
        if match.weight is not None:
            own = shape_of(match.weight)
            if own[-1:] != shape[-1:] or set(own[:-1]) - {1} or shape[-1] < 0:
                return "the weight is not one row"
        return None if shape_of(match.result) == shape else "the result has another shape than x"

    def replacement(self, build: Build, match: Match) -> SSAValue:
        constants = (op for each in match.ops for op in producers(each) if not op.operands)
        self.guessed += any("value" not in op.attributes for op in constants)
        epsilon = self.usual_epsilon if math.isnan(match.epsilon) else match.epsilon
        weight = [] if match.weight is None else [_as_vector(match.weight, build)]
        if match.root.dialect_name() == "llm":
            return build(llm.RmsNormOp, match.x, *weight, epsilon=epsilon)
        x, result = match.x, match.result
        if is_quantized(x) != is_quantized(result):
            x = next(
                value
                for value in (each for user in users(x) for each in user.results)
                if producer(value, "cast") and is_quantized(value) == is_quantized(result)
            )
        gamma = weight or [_ones(result, shape_of(x)[-1], build)]
        options = {"axes": [len(shape_of(x)) - 1], "epsilon": epsilon}
        attributes = {name: to_attribute(value) for name, value in options.items()}
        return _add_qnn(build, "qnn.rms_norm", [x, *gamma], result.type, attributes)


def _as_vector(value: SSAValue, build: Build) -> SSAValue:
    value = lineage(value)[-1] if isinstance(value.owner, llm.CastOp) else value
    while (view := producer(value, "reshape")) and shape_of(view.operands[0])[-1:] == shape_of(
        value
    )[-1:]:
        value = view.operands[0]
    if len(shape := shape_of(value)) == 1:
        return value
    vector, op = tensor(shape[-1:], element_of(value)), value.owner
    if (
        not isinstance(op, Operation)
        or op.operands
        or (llm.weight_of(value) and is_quantized(value))
    ):
        if (last := build.point.insert_before) and last.dialect_name() == "qnn":
            return _add_qnn(build, "qnn.reshape", [value], vector, {})
        return build(llm.ReshapeOp, value, shape=shape[-1:])
    attributes = dict(op.attributes)
    if isinstance(data := attributes.get("value"), llm.WeightAttr):
        fills = data.data.function == "values" and not isinstance(data.data.arguments[1], tuple)
        attributes["value"] = data if fills else llm.WeightAttr(data.data.reshape(shape[-1:]))
    made = build.insert(type(op).create(result_types=[vector], attributes=attributes)).results[0]
    set_name(made, value.name_hint)
    return made


def _ones(result: SSAValue, width: int, build: Build) -> SSAValue:
    """QNN calls gamma optional, but the HTP backend needs it."""
    element = element_of(result)
    ones = np.ones(width, dtype_of(element))
    if is_quantized(result):
        element, ones = qdq.per_tensor("u8", 1 / 255), np.full(width, 255, np.uint8)
    attributes: dict[str, Attribute] = {"value": llm.WeightAttr(from_array(ones))}
    gamma = _add_qnn(build, "qnn.constant", [], tensor([width], element), attributes)
    set_name(gamma, f"{result.name_hint or 'norm'}.gamma")
    return gamma


def _add_qnn(
    build: Build, name: str, operands: list[SSAValue], type_: Attribute, more: dict[str, Attribute]
) -> SSAValue:
    from npuc.dialects.qnn.ops import DIALECT  # slow to import

    (kind,) = (kind for kind in DIALECT.operations if kind.name == name)
    made = kind.create(operands=operands, result_types=[type_], attributes=more)
    return build.insert(made).results[0]
