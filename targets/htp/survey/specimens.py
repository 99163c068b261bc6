"""Well-formed nodes of any known op, around a first operand of a given shape."""

import math
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import attrs

from npuc.dialects.qnn.builder import make_params
from npuc.dialects.qnn.graph import DataType, Node, Role, Tensor
from npuc.dialects.qnn.op_table import FAMILIES, REDUCTIONS, SPECS
from npuc.dialects.qnn.shapes import Dims, result_dims


@attrs.frozen
class Layout:
    """The shapes of the operands after the first, optional ones included, and the parameters."""

    others: Sequence[Dims] = ()
    params: dict[str, Any] = attrs.Factory(dict)
    result: Dims | None = None


class Plain(Random):
    """Makes the first choice every time: the most ordinary node there is."""

    def choice(self, seq: Any) -> Any:
        return seq[0]

    def randint(self, a: int, b: int) -> int:
        return a


_WIDTHS = (32, 64, 16, 8, 96, 128, 24, 5, 1)


def _any_axis(dims: Dims, random: Random) -> int:
    return random.choice([len(dims) - 1, *range(len(dims))])


def _broadcast_with(dims: Dims, random: Random) -> Dims:
    squashed = tuple(random.choice([size, 1]) for size in dims)
    return random.choice([dims, dims, dims[-1:], (1,), squashed])


def _matmul(dims: Dims, random: Random) -> Layout | None:
    if len(dims) < 2:
        return None
    flip_left, flip_right = random.choice([False] * 5 + [True]), random.choice([False, False, True])
    inner, columns = dims[-2 if flip_left else -1], random.choice(_WIDTHS)
    batch = random.choice([dims[:-2], dims[:-2], (), (1,) * (len(dims) - 2)])
    right = (*batch, columns, inner) if flip_right else (*batch, inner, columns)
    flips = {"transpose_in0": flip_left or None, "transpose_in1": flip_right or None}
    return Layout([right, (columns,)], flips)


def _fully_connected(dims: Dims, random: Random) -> Layout:
    outputs, keeps = random.choice(_WIDTHS), random.choice([None] * 8 + [False, True])
    return Layout([(outputs, dims[-1]), (outputs,)], {"keep_dims": keeps})


def _conv2d(dims: Dims, random: Random) -> Layout | None:
    if len(dims) != 4:
        return None
    outputs, size = random.choice(_WIDTHS), random.choice([1] * 5 + [3])
    stride = random.choice([1] * 7 + [2])
    params = {
        "stride": [stride] * 2,
        "pad_amount": [[size // 2] * 2] * 2,
        "dilation": random.choice([[1, 1], None]),
        "group": random.choice([1, None]),
    }
    return Layout([(size, size, dims[3], outputs), (outputs,)], params)


def _norm(dims: Dims, random: Random) -> Layout:
    last = len(dims) - 1
    axes = random.choice([[last]] * 8 + [[_any_axis(dims, random)], [*range(len(dims))][-2:]])
    gamma = tuple(dims[axis] for axis in axes)
    gamma = random.choice([gamma] * 9 + [(1,) * axes[0] + gamma])
    return Layout([gamma, gamma], {"axes": axes, "epsilon": random.choice([1e-5, 1e-6, None])})


def _softmax(dims: Dims, random: Random) -> Layout:
    axis = random.choice([len(dims) - 1] * 3 + [None, _any_axis(dims, random)])
    return Layout(params={"axis": axis, "beta": random.choice([None, None, 1.0, 0.125])})


def _reduce(dims: Dims, random: Random) -> Layout:
    axes = sorted({_any_axis(dims, random) for _ in range(random.choice([1, 1, 2]))})
    keeps = len(axes) == len(dims) or random.choice([True, True, False])
    return Layout(params={"axes": axes, "keep_dims": keeps})


def _gather(dims: Dims, random: Random) -> Layout:
    indices = random.choice([(4,), (4,), (1, 8), (1,), (2, 3)])
    return Layout([indices], {"axis": random.choice([0, 0, _any_axis(dims, random)])})


def _scatter(dims: Dims, random: Random) -> Layout:
    depth, count = random.randint(1, len(dims)), random.choice([(2,), (1,), (1, 2)])
    return Layout([(*count, depth), (*count, *dims[depth:])])


def _reshape(dims: Dims, random: Random) -> Layout:
    merged = (*dims[:-2], math.prod(dims[-2:]))
    halved = (*dims[:-1], 2, dims[-1] // 2) if dims[-1] % 2 == 0 else dims
    return Layout(
        result=random.choice([dims[::-1], merged, halved, (1, *dims), (math.prod(dims),)])
    )


def _transpose(dims: Dims, random: Random) -> Layout:
    order = [*range(len(dims))]
    swapped = order[:-2] + order[-2:][::-1]
    return Layout(params={"perm": random.choice([swapped, random.sample(order, len(order))])})


def _concat(dims: Dims, random: Random) -> Layout:
    axis = _any_axis(dims, random)
    other = (*dims[:axis], random.choice([dims[axis], 1, 7]), *dims[axis + 1 :])
    return Layout([other] * 2, {"axis": axis})


def _split(dims: Dims, random: Random) -> Layout | None:
    axis = _any_axis(dims, random)
    cuts = sorted({max(1, dims[axis] // parts) for parts in (2, random.choice([2, 2, 4]))})
    return Layout(params={"axis": axis, "split_index": cuts}) if dims[axis] > 1 else None


def _strided_slice(dims: Dims, random: Random) -> Layout:
    ranges, axis = [[0, size, 1] for size in dims], _any_axis(dims, random)
    begin = random.choice([dims[axis] // 2, 0])
    end = random.choice([dims[axis], random.randint(begin + 1, dims[axis])])
    ranges[axis] = [begin, end, random.choice([1, 1, 1, 2])]
    shrunk = random.choice([None] * 7 + [1 << axis]) if len(dims) > 1 else None
    return Layout(params={"ranges": ranges, "shrink_axes": shrunk})


def _tile(dims: Dims, random: Random) -> Layout:
    multiples = [1] * len(dims)
    multiples[_any_axis(dims, random)] = random.choice([2, 3, 4])
    return Layout(params={"multiples": multiples})


def _pad(dims: Dims, random: Random) -> Layout:
    amounts, axis = [[0, 0] for _ in dims], _any_axis(dims, random)
    scheme = random.choice([0] * 5 + [1, 2, 3]) if dims[axis] > 3 else 0
    amounts[axis] = random.choice([[0, 2], [1, 1], [3, 0]])
    return Layout(params={"scheme": scheme, "pad_amount": amounts})


def _top_k(dims: Dims, random: Random) -> Layout:
    return Layout(params={"k": min(dims[-1], random.choice([2, 1, 8, 40]))})


def _elementwise(dims: Dims, random: Random) -> Layout:
    return Layout([_broadcast_with(dims, random), _broadcast_with(dims, random)])


_LAYOUTS: dict[str, Callable[[Dims, Random], Layout | None]] = {
    "MatMul": _matmul,
    "FullyConnected": _fully_connected,
    "Conv2d": _conv2d,
    "RmsNorm": _norm,
    "LayerNorm": _norm,
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    **dict.fromkeys(REDUCTIONS, _reduce),
    "Gather": _gather,
    "ScatterNd": _scatter,
    "Reshape": _reshape,
    "Transpose": _transpose,
    "Concat": _concat,
    "Split": _split,
    "StridedSlice": _strided_slice,
    "Tile": _tile,
    "Pad": _pad,
    "TopK": _top_k,
    "HadamardTransform": lambda _, random: Layout(
        params={"scale": random.choice([1.0, None, 0.5])}
    ),
}
_NEURON_PARAMS = {"ReluMinMax": {"min_value": 0.0, "max_value": 6.0}}


def variants() -> list[str]:
    """Every op to ask about. A family's member is written `ElementWiseNeuron.Sigmoid`."""
    members = [f"{family}.{member}" for family, names in FAMILIES.items() for member in names]
    return [*(op for op in SPECS if op not in FAMILIES), *members]


def operand_counts(variant: str) -> range:
    op = variant.partition(".")[0]
    low, high = SPECS[op].arity
    return range(2, 3) if op == "Concat" else range(low, (low if op == "Reshape" else high) + 1)


def outline(variant: str, dims: Dims, operands: int, random: Random) -> Node | None:
    """A float32 node whose tensors have only their shapes right, if the op can take `dims`."""
    op, _, member = variant.partition(".")
    if (layout := _LAYOUTS.get(op, _elementwise)(dims, random)) is None:
        return None
    params = dict(layout.params)
    if member:
        params |= {"operation": FAMILIES[op].index(member), **_NEURON_PARAMS.get(member, {})}

    def tensors(stem: str, role: Role, shapes: Sequence[Dims]) -> tuple[Tensor, ...]:
        return tuple(Tensor(f"{stem}{i}", role, DataType.F32, s) for i, s in enumerate(shapes))

    inputs = tensors("input", Role.INPUT, [dims, *layout.others][:operands])
    outputs = tensors("output", Role.OUTPUT, [layout.result or dims])
    node = Node("node", op, inputs, outputs, make_params(op, **params))
    return attrs.evolve(node, outputs=tensors("output", Role.OUTPUT, result_dims(node)))
