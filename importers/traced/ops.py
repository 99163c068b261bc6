"""ATen's ops as `llm`'s primitives. Each function takes a scope, then the op's own arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np
import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from npuc.dialects import blocks, llm
from npuc.importers.traced import moving
from npuc.importers.traced.known import FEW_ROWS, UNCHANGED
from npuc.importers.traced.program import UntranslatableError, layout_of, name_of, shape_at
from npuc.importers.traced.scope import Scope
from npuc.ir.ops import TensorOp
from npuc.ir.tensors import OPEN, is_integer, shape_of

_Translation = TypeVar("_Translation", bound=Callable[..., Any])
TRANSLATIONS: dict[str, Callable[..., Any]] = {}
LOOKUPS = ("embedding", "index_select", "index", "slice")
_ELEMENTWISE: dict[str, type[TensorOp]] = {
    "neg": llm.NegOp,
    "sqrt": llm.SqrtOp,
    "rsqrt": llm.RsqrtOp,
    "exp": llm.ExpOp,
    "sigmoid": llm.SigmoidOp,
    "tanh": llm.TanhOp,
    "pow": llm.PowOp,
    "maximum": llm.MaximumOp,
}
_REDUCTIONS: dict[str, type[TensorOp]] = {"mean": llm.MeanOp, "sum": llm.SumOp, "amax": llm.MaxOp}


def translates(*names: str) -> Callable[[_Translation], _Translation]:
    def register(function: _Translation) -> _Translation:
        TRANSLATIONS.update(dict.fromkeys(names, function))
        return function

    return register


@translates(*UNCHANGED)
def _unchanged(to: Scope, x: Node, *options: Any, **named: Any) -> Any:
    if to.node.meta["val"].is_floating_point() != x.meta["val"].is_floating_point():
        raise UntranslatableError("it converts between floats and integers")
    if name_of(to.node) == "dropout" and options[0] and options[1]:
        raise UntranslatableError("it drops values at random, even outside training")
    return to.values[x]


@translates(*moving.MOVES)
def _move(to: Scope, x: Node, *options: Any, **named: Any) -> Any:
    if x not in to.values and name_of(to.node) in LOOKUPS:
        return _lookup(to, x, *options)
    if isinstance(long := to.values.get(x), Overhanging):
        if name_of(to.node) != "slice" or options[1] or to.layout.axis != 2:
            raise UntranslatableError("it keeps rows past the end of the text")
        return long.value
    others = (each for each in to.node.all_input_nodes if each is not x)
    if not name_of(to.node).endswith("_as") and any(each in to.values for each in others):
        raise UntranslatableError("its indices depend on the text")
    layout = layout_of(x.meta["val"])
    value = to.values[x] if x in to.values else to.rows(x, (layout.count,))
    moved = to.known.at(to.node, FEW_ROWS, {x: moving.numbered(layout)})
    move = functools.partial(moving.rearranged, to.net.at(to.path), value, layout)
    example = to.node.meta["val"]
    return [*map(move, moved, example)] if isinstance(moved, list | tuple) else move(moved, example)


@translates("getitem")
def _one_result(to: Scope, results: Node, index: int) -> Any:
    return to.values[results][index]


@translates("cat", "concat", "concatenate")
def _concatenate(to: Scope, parts: Sequence[Node], dim: int = 0) -> SSAValue:
    filled = [part for part in parts if math.prod(shape_at(part.meta["val"], 2))]
    if len(filled) == 1:
        return to.rows(filled[0], (to.layout.count,))
    values, axes = zip(*(to.along(part, dim) for part in filled), strict=True)
    return to(llm.ConcatOp, *values, axis=axes[0])


@translates("copy")
def _copy(to: Scope, target: Node, x: Node, non_blocking: bool = False) -> Any:
    layout, example = layout_of(x.meta["val"]), to.node.meta["val"]
    spread = moving.numbered(layout).expand(shape_at(example, FEW_ROWS))
    value = to.rows(x, (layout.count,))
    return moving.rearranged(to.net.at(to.path), value, layout, spread, example)


@translates("slice_scatter")
def _assign(
    to: Scope, whole: Node, part: Node, dim: int = 0, start: Any = None, end: Any = None
) -> SSAValue:
    """As in `whole[..., start:end] = part`."""
    if shape_at(part.meta["val"], FEW_ROWS) == shape_at(whole.meta["val"], FEW_ROWS):
        return to.rows(part, (to.layout.count,))
    (old, axis), (new, _) = to.along(whole, dim), to.along(part, dim)
    run = range(size := shape_of(old)[axis])[start:end]
    pieces = (
        old.owner.inputs if isinstance(old.owner, llm.ConcatOp) and old.owner.along == axis else ()
    )
    ends = np.cumsum([0, *(shape_of(piece)[axis] for piece in pieces)])
    whole_pieces = {range(*ends[at : at + 2]): piece for at, piece in enumerate(pieces)}
    before, after = (
        [whole_pieces.get(kept) or llm.take(to.net.at(to.path), old, axis, kept)] if kept else []
        for kept in (range(run.start), range(run.stop, size))
    )
    return to(llm.ConcatOp, *before, new, *after, axis=axis)


@translates("stack")
def _stack(to: Scope, parts: Sequence[Node], dim: int = 0) -> SSAValue:
    sizes = to.layout.sizes
    dim %= len(sizes)
    before, after = ([size for size in run if size > 1] for run in (sizes[:dim], sizes[dim + 1 :]))
    values = (to.rows(part, (*before, 1, *after)) for part in parts)
    return to(llm.ConcatOp, *values, axis=1 + len(before))


@translates("embedding")
def _lookup(to: Scope, table: Node, *options: Any, **named: Any) -> SSAValue:
    shape = shape_at(table.meta["val"], 1)
    if len(shape) != 2 or to.layout.count != shape[1]:
        raise UntranslatableError("it looks up something other than one row for each token")
    chosen = [to.values[each] for each in to.node.all_input_nodes if each in to.values]
    if chosen:
        if name_of(to.node) != "embedding" or not is_integer(chosen[0]):
            raise UntranslatableError("its indices depend on the text")
        return to(llm.EmbeddingOp, to.constant(table, shape), *chosen)
    numbers = torch.arange(shape[0])[:, None]
    found = to.known.table(to.node, lambda rows: to.known.at(to.node, rows, {table: numbers}))
    rows, weight = np.resize(found[:, 0], to.known.longest), to.weight(table, shape)
    if not np.array_equal(rows, rows[0] + np.arange(len(rows))):
        return to.by_position(blocks.taken_rows(weight, rows.tolist()), shape[1])
    run = int(rows[0]), int(rows[-1]) + 1
    return to.by_position(weight if run == (0, shape[0]) else weight.slice(0, *run), shape[1])


def frequencies_of(to: Scope, angles: Node) -> list[float] | None:
    """One for each of a position's values, if those are the position times constants."""
    if angles in to.values or not to.known.varies(angles):
        return None
    table = to.known.table(angles)
    steady = np.arange(len(table), dtype=np.float32)[:, None] * table[1]
    return list(table[1].tolist()) if np.allclose(table, steady, rtol=1e-6, atol=0) else None


@translates("cos", "sin")
def _rotation(to: Scope, angles: Node) -> SSAValue:
    if (each := frequencies_of(to, angles)) is None:
        raise UntranslatableError("its angles are not the positions times constants")
    places = {frequency: at for at, frequency in enumerate(dict.fromkeys(each))}
    tables = to.once(tuple(places), lambda: to.net.rope_table(to.path, [*places]))
    table = tables[name_of(to.node) == "sin"]
    return llm.take(to.net.at(to.path), table, 1, [places[frequency] for frequency in each])


@translates(*_ELEMENTWISE)
def _elementwise(to: Scope, *operands: Any) -> SSAValue:
    return to(_ELEMENTWISE[name_of(to.node)], *map(to.broadcast, operands))


@translates("add", "sub", "rsub")
def _sum(to: Scope, left: Any, right: Any, alpha: float = 1) -> SSAValue:
    name = name_of(to.node)
    left, right = (right, left) if name == "rsub" else (left, right)
    if to.known.number(right) == 0:
        return to.broadcast(left)
    first, second = to.broadcast(left), to.broadcast(right)
    second = second if alpha == 1 else to(llm.MulOp, second, to.number(alpha))
    return to(llm.AddOp if name == "add" else llm.SubOp, first, second)


@translates("mul", "multiply")
def _multiply(to: Scope, left: Any, right: Any) -> SSAValue:
    factors = [to.broadcast(each) for each in (left, right) if to.known.number(each) != 1]
    return to(llm.MulOp, *factors) if factors[1:] else factors[0]


@translates("div", "true_divide")
def _divide(to: Scope, left: Any, right: Any, rounding_mode: str | None = None) -> SSAValue:
    if rounding_mode:
        raise UntranslatableError("it rounds")
    if number := to.known.number(right):
        return _multiply(to, left, 1 / number)
    return to(llm.DivOp, to.broadcast(left), to.broadcast(right))


@translates("reciprocal")
def _reciprocal(to: Scope, x: Node) -> SSAValue:
    return _divide(to, 1, x)


@translates("square")
def _square(to: Scope, x: Node) -> SSAValue:
    return _multiply(to, x, x)


def _minimum(to: Scope, x: SSAValue, bound: Any) -> SSAValue:
    number = to.known.number(bound)
    negated = to(llm.NegOp, to.broadcast(bound)) if number is None else to.number(-number)
    return to(llm.NegOp, to(llm.MaximumOp, to(llm.NegOp, x), negated))


@translates("clamp", "clip", "clamp_min", "hardtanh")
def _clamp(to: Scope, x: Node, min: Any = None, max: Any = None) -> SSAValue:
    if name_of(to.node) == "hardtanh":
        min, max = -1 if min is None else min, 1 if max is None else max
    y = to.broadcast(x) if min is None else to(llm.MaximumOp, to.broadcast(x), to.broadcast(min))
    return y if max is None else _minimum(to, y, max)


@translates("minimum", "clamp_max")
def _at_most(to: Scope, x: Node, bound: Any) -> SSAValue:
    return _minimum(to, to.broadcast(x), bound)


@translates("relu", "relu6")
def _relu(to: Scope, x: Node) -> SSAValue:
    return _clamp(to, x, 0, 6 if name_of(to.node) == "relu6" else None)


@translates("leaky_relu", "abs")
def _bent(to: Scope, x: Node, negative_slope: float = 0.01) -> SSAValue:
    slope = -1 if name_of(to.node) == "abs" else negative_slope
    if slope > 1:
        raise UntranslatableError("its slope is over 1")
    return to(llm.MaximumOp, to.broadcast(x), _multiply(to, x, slope))


@translates("silu")
def _silu(to: Scope, x: Node) -> SSAValue:
    return to(llm.MulOp, to.broadcast(x), to(llm.SigmoidOp, to.broadcast(x)))


@translates("gelu")
def _gelu(to: Scope, x: Node, approximate: str = "none") -> SSAValue:
    return to(llm.GeluOp, to.broadcast(x), approximate="tanh" if approximate == "tanh" else None)


@translates("where", "masked_fill")
def _choose(to: Scope, *operands: Any) -> Any:
    """Only where the choice is the same for every element, as when padding is masked."""
    is_fill = name_of(to.node) == "masked_fill"
    condition, *choices = (operands[1], operands[2], operands[0]) if is_fill else operands
    if condition in to.values or len(truths := np.unique(to.known.table(condition))) > 1:
        raise UntranslatableError("it chooses element by element")
    chosen = choices[0 if truths[0] else 1]
    if chosen not in to.values or layout_of(chosen.meta["val"]) != to.layout:
        raise UntranslatableError("it replaces every element")
    return to.values[chosen]


@translates("index_put")
def _put(to: Scope, x: Node, indices: Sequence[Node], values: Any, accumulate: bool = False) -> Any:
    """Only where nothing is chosen, as with the places of images."""
    (mask, *others) = indices
    is_mask = not others and mask not in to.values and mask.meta["val"].dtype == torch.bool
    if not is_mask or to.known.table(mask).any():
        raise UntranslatableError("it chooses element by element")
    return to.values[x]


@attrs.frozen
class Overhanging:
    """A causal convolution's result, with rows after the text's that are still to be cut off."""

    value: SSAValue


@translates("conv1d")
def _convolve(
    to: Scope,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Overhanging:
    width, inputs, taps = shape_at(weight.meta["val"], 1)
    is_causal = to.is_causal and [*stride, *dilation, *padding] == [1, 1, taps - 1]
    if not is_causal or (groups, inputs) != (width, 1) or layout_of(x.meta["val"]).axis != 2:
        raise UntranslatableError("it is not a causal convolution of each channel by itself")
    y = to(llm.CausalConvOp, to.rows(x, (width,)), to.constant(weight, (width, taps)))
    return Overhanging(to(llm.AddOp, y, to.constant(bias, (width,))) if bias else y)


@translates(*_REDUCTIONS)
def _reduce(to: Scope, x: Node, dim: Any = None, keepdim: bool = False, **_: Any) -> SSAValue:
    value, axis = to.along(x, dim)
    return to(_REDUCTIONS[name_of(to.node)], value, axis=axis)


@translates("linalg_vector_norm")
def _length(to: Scope, x: Node, ord: float = 2, dim: Any = None, *_: Any, **__: Any) -> SSAValue:
    if ord != 2:
        raise UntranslatableError("it is not the Euclidean norm")
    value, axis = to.along(x, dim)
    return to(llm.SqrtOp, to(llm.SumOp, to(llm.MulOp, value, value), axis=axis))


@translates("var")
def _variance(
    to: Scope, x: Node, dim: Any = None, unbiased: bool = True, *_: Any, **named: Any
) -> SSAValue:
    value, axis = to.along(x, dim)
    centred, count = to(llm.SubOp, value, to(llm.MeanOp, value, axis=axis)), shape_of(value)[axis]
    mean = to(llm.MeanOp, to(llm.MulOp, centred, centred), axis=axis)
    lost = int(unbiased) if named.get("correction") is None else named["correction"]
    return to(llm.MulOp, mean, to.number(count / (count - lost))) if lost else mean


@translates("softmax", "_softmax")
def _softmax(to: Scope, x: Node, dim: int, *_: Any, **__: Any) -> SSAValue:
    value, axis = to.along(x, dim)
    return to(llm.SoftmaxOp, value, axis=axis)


@translates("layer_norm")
def _layer_norm(
    to: Scope,
    x: Node,
    shape: Sequence[int],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> SSAValue:
    value, size = to.along(x, range(-len(shape), 0))[0], (math.prod(shape),)
    weights = [weight or np.ones(size), bias] if bias else [weight] if weight else []
    affine = (to.constant(each, size) for each in weights)
    return to(llm.LayerNormOp, value, *affine, epsilon=float(eps))


@translates("rms_norm")
def _rms_norm(
    to: Scope, x: Node, shape: Sequence[int], weight: Node | None = None, eps: float | None = None
) -> SSAValue:
    gain = [to.constant(weight, (math.prod(shape),))] if weight else []
    epsilon = float(np.finfo(np.float32).eps if eps is None else eps)
    return to(llm.RmsNormOp, to.along(x, range(-len(shape), 0))[0], *gain, epsilon=epsilon)


@translates("linear")
def _linear(to: Scope, x: Node, weight: Node, bias: Node | None = None) -> SSAValue:
    return _project(to, x, to.constant(weight, shape_at(weight.meta["val"], 1)), bias)


@translates("matmul", "mm")
def _matmul(to: Scope, x: Node, matrix: Node, bias: Node | None = None) -> SSAValue:
    shape = shape_at(matrix.meta["val"], 1)
    if len(shape) != 2:
        raise UntranslatableError("it is neither attention nor a product by one constant matrix")
    weight = to.weight(matrix, shape)
    is_transposed = weight.function == "transpose"
    weight = weight.arguments[0] if is_transposed else weight.transpose()  # type: ignore[assignment]
    return _project(to, x, to.net.constant(to.path, weight, *shape[::-1]), bias)


@translates("addmm")
def _addmm(to: Scope, bias: Node, x: Node, matrix: Node, beta: float = 1, alpha: float = 1) -> Any:
    if (beta, alpha) != (1, 1):
        raise UntranslatableError("it scales its terms")
    return _matmul(to, x, matrix, bias)


def _project(to: Scope, x: Node, weight: SSAValue, bias: Node | None) -> SSAValue:
    if OPEN in shape_of(weight) or len(shape_of(weight)) != 2:
        raise UntranslatableError("its weight is not a matrix")
    added = [to.constant(bias, shape_of(weight)[:1])] if bias else []
    return to(llm.LinearOp, to.along(x, -1)[0], weight, *added)
