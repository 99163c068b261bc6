"""Specimens of the ops that take tensors of any rank, as language models have them."""

import math
from random import Random
from typing import Any

from npuc.dialects.qnn.graph import DataType, Node
from npuc.dialects.qnn.op_table import REDUCTIONS
from npuc.dialects.qnn.shapes import Dims
from survey.specimens.layout import (
    Layout,
    Maker,
    Unusual,
    any_axis,
    any_width,
    divisor,
    switch,
)


def _broadcast_with(dims: Dims, random: Random) -> Dims:
    squashed = tuple(random.choice([size, 1]) for size in dims)
    return random.choice([dims, dims, dims[-1:], (1,), squashed] * 4 + [()])


def _matmul(dims: Dims, random: Random) -> Layout | None:
    if len(dims) < 2:
        return None
    flip_left, flip_right = random.choice([False] * 5 + [True]), random.choice([False, False, True])
    inner, columns = dims[-2 if flip_left else -1], any_width(random)
    batch = random.choice([dims[:-2], dims[:-2], (), (1,) * (len(dims) - 2)])
    if isinstance(random, Unusual) and random.random() < 0.5:
        batch = tuple(random.choice([size, size, 1 if size > 1 else 2]) for size in dims[:-2])
    right = (*batch, columns, inner) if flip_right else (*batch, inner, columns)
    flips = {"transpose_in0": flip_left or None, "transpose_in1": flip_right or None}
    return Layout([right, (columns,)], flips)


def _fully_connected(dims: Dims, random: Random) -> Layout:
    outputs, keeps = any_width(random), random.choice([None] * 8 + [False, True])
    return Layout([(outputs, dims[-1]), (outputs,)], {"keep_dims": keeps})


def _norm(dims: Dims, random: Random) -> Layout:
    last = len(dims) - 1
    axes = random.choice([[last]] * 8 + [[any_axis(dims, random)], [*range(len(dims))][-2:]])
    gamma = tuple(dims[axis] for axis in axes)
    gamma = random.choice([gamma] * 9 + [(1,) * axes[0] + gamma])
    return Layout([gamma, gamma], {"axes": axes, "epsilon": random.choice([1e-5, 1e-6, None])})


def _softmax(dims: Dims, random: Random) -> Layout:
    axis = random.choice([len(dims) - 1] * 3 + [None, any_axis(dims, random)])
    return Layout(params={"axis": axis, "beta": random.choice([None, None, 1.0, 0.125])})


def _reduce(dims: Dims, random: Random) -> Layout:
    axes = sorted({any_axis(dims, random) for _ in range(random.choice([1, 1, 2]))})
    keeps = len(axes) == len(dims) or random.choice([True, True, False])
    return Layout(params={"axes": axes, "keep_dims": keeps})


def _gather(dims: Dims, random: Random) -> Layout:
    indices = random.choice([(4,), (4,), (1, 8), (1,), (2, 3), (16,), (2,), (1, 2, 3)])
    axis = random.choice([0, *[any_axis(dims, random)] * 2])
    return Layout([indices], {"axis": random.choice([axis] * 11 + [axis - len(dims)])})


def _scatter(dims: Dims, random: Random) -> Layout:
    depth, count = random.randint(1, len(dims)), random.choice([(2,), (1,), (1, 2)])
    reduction = random.choice([None] * 4 + [0, 0, 1, 2])
    return Layout([(*count, depth), (*count, *dims[depth:])], {"reduction": reduction})


def _reshape(dims: Dims, random: Random) -> Layout:
    merged = (*dims[:-2], math.prod(dims[-2:]))
    halved = (*dims[:-1], 2, dims[-1] // 2) if dims[-1] % 2 == 0 else dims
    return Layout(
        results=[random.choice([dims[::-1], merged, halved, (1, *dims), (math.prod(dims),)])]
    )


def _transpose(dims: Dims, random: Random) -> Layout:
    order = [*range(len(dims))]
    swapped = order[:-2] + order[-2:][::-1]
    return Layout(params={"perm": random.choice([swapped, random.sample(order, len(order))])})


def _concat(dims: Dims, random: Random) -> Layout:
    axis = any_axis(dims, random)
    sizes = [random.randint(2, 12)] if isinstance(random, Unusual) else [dims[axis], 1, 7]
    other = (*dims[:axis], random.choice(sizes), *dims[axis + 1 :])
    return Layout([other] * 2, {"axis": axis})


def _split(dims: Dims, random: Random) -> Layout | None:
    axis = any_axis(dims, random)
    cuts = sorted({max(1, dims[axis] // parts) for parts in (2, random.choice([2, 2, 4]))})
    return Layout(params={"axis": axis, "split_index": cuts}) if dims[axis] > 1 else None


def _strided_slice(dims: Dims, random: Random) -> Layout:
    ranges, axis = [[0, size, 1] for size in dims], any_axis(dims, random)
    begin = random.choice([dims[axis] // 2, 0])
    end = random.choice([dims[axis], random.randint(begin + 1, dims[axis])])
    ranges[axis] = [begin, end, random.choice([1, 1, 1, 2, 3])]
    shrunk = random.choice([None] * 7 + [1 << axis]) if len(dims) > 1 else None
    return Layout(params={"ranges": ranges, "shrink_axes": shrunk})


def _tile(dims: Dims, random: Random) -> Layout:
    multiples = [1] * len(dims)
    multiples[any_axis(dims, random)] = random.choice([2, 3, 4])
    return Layout(params={"multiples": multiples})


def _pad(dims: Dims, random: Random) -> Layout:
    amounts, axis = [[0, 0] for _ in dims], any_axis(dims, random)
    scheme = random.choice([0] * 3 + [1, 2, 3]) if dims[axis] > 3 else 0
    amounts[axis] = random.choice([[0, 2], [1, 1], [3, 0]])
    if len(dims) > 2 and min(dims[-3:-1]) > 3 and random.choice([False, False, True]):
        amounts[-3:-1] = [[1, 1], [1, 1]]
    return Layout(params={"scheme": scheme, "pad_amount": amounts})


def _top_k(dims: Dims, random: Random) -> Layout:
    count = min(dims[-1], random.choice([2, 1, 8, 40, 100]))
    return Layout(params={"k": count, "largest": random.choice([None, None, True, True, False])})


def elementwise(dims: Dims, random: Random) -> Layout:
    return Layout([_broadcast_with(dims, random), _broadcast_with(dims, random)])


def _along(dims: Dims, random: Random, **params: Any) -> Layout:
    return Layout(params={"axis": any_axis(dims, random), **params})


def _l2_norm(dims: Dims, random: Random) -> Layout:
    axis, last_two = any_axis(dims, random), [*range(len(dims))][-2:]
    where = random.choice([{"axis": axis}] * 4 + [{"axes": [axis]}, {"axes": last_two}])
    return Layout(params={**where, "epsilon": random.choice([1e-12, None])})


def _shuffle(dims: Dims, random: Random) -> Layout:
    axis = random.choice([len(dims) - 1, None, any_axis(dims, random)])
    size = dims[-1 if axis is None else axis]
    return Layout(params={"axis": axis, "num_groups": divisor(size, random)})


def _expand_dims(dims: Dims, random: Random) -> Layout:
    axis = random.randint(0, len(dims))
    ways: list[dict[str, Any]] = [{"axis": axis}, {"axis": axis}, {"axes": [axis]}]
    return Layout(params=random.choice(ways), results=[(*dims[:axis], 1, *dims[axis:])])


def _squeeze(dims: Dims, random: Random) -> Layout | None:
    units = [axis for axis, size in enumerate(dims) if size == 1]
    axes = random.choice([units, units[:1]])
    result = tuple(size for axis, size in enumerate(dims) if axis not in axes)
    given = random.choice([axes, None]) if axes == units else axes
    return Layout(params={"axes": given}, results=[result]) if axes and result else None


def _unpack(dims: Dims, random: Random) -> Layout | None:
    short = [axis for axis, size in enumerate(dims) if size <= 8]
    if not short or len(dims) < 2:
        return None
    axis = random.choice(short[::-1])
    return Layout(params={"axis": axis}, results=[dims] * dims[axis])


def _by_elements(dims: Dims, random: Random, **params: Any) -> Layout:
    axis = any_axis(dims, random)
    indices = (*dims[:axis], random.choice([dims[axis], 1, min(3, dims[axis])]), *dims[axis + 1 :])
    return Layout([indices] * 2, {"axis": axis, **params})


def _gather_nd(dims: Dims, random: Random) -> Layout:
    shared = random.choice([0, 0, 0, 1]) if len(dims) > 1 else 0
    indices = (*dims[:shared], *random.choice([(4,), (1,), (2, 3)]))
    depth = random.randint(1, len(dims) - shared)
    return Layout([(*indices, depth)], {"batch_dims": shared or random.choice([0, None])})


def _rotary(dims: Dims, random: Random) -> Layout | None:
    half = (dims[0], dims[2], dims[3] // 2)
    params = {"interleaved": switch(random), "rotary_embedding_dim": dims[3]}
    return None if dims[3] % 2 else Layout([half, half], params)


def _grouped_attention(dims: Dims, random: Random) -> Layout | None:
    """Queries, keys and values side by side in one operand, with no cache."""
    size, spare = divmod(dims[2], 4)
    params = {"num_heads": 2, "kv_num_heads": 1}
    return None if spare else Layout([dims[:1], ()], params, [(*dims[:2], 2 * size)])


def _mux(dims: Dims, random: Random) -> Layout | None:
    choice = (*random.choice([(), (1, 1), (2,), (1, 2, 3)]), any_width(random), any_width(random))
    return Layout([choice, choice], results=[choice]) if dims == (1,) else None


def _stft(dims: Dims, random: Random) -> Layout:
    length, is_half = min(dims[1], random.choice([8, 16])), random.choice([True, False])
    params = {"frame_step": 4, "frame_length": length, "onesided": is_half}
    frames, bins = (dims[1] - length) // 4 + 1, length // 2 + 1 if is_half else length
    return Layout([(length,)], params, [(dims[0], frames, bins, 2)])


def _buffer(dims: Dims, random: Random) -> Layout:
    axis = any_axis(dims, random)
    params = {"buffer_size": 2 * dims[axis], "buffer_dim": axis, "stride": dims[axis]}
    return Layout([()], params, [(*dims[:axis], 2 * dims[axis], *dims[axis + 1 :])])


def _lstm(dims: Dims, random: Random) -> Layout | None:
    """Every operand but the norms, the peepholes and the projection, whose shape is (0,)."""
    units, is_major = random.choice([16, 32, 5]), random.choice([True, False])
    state = (dims[len(dims) == 3 and is_major], units)
    inward, around, bias, absent = (units, dims[-1]), (units, units), (units,), (0,)
    others = [*[inward] * 3, *[around] * 3, *[bias] * 3, state, state, *[absent] * 4]
    others += [inward, around, *[absent] * 3, bias, absent, absent]
    params: dict[str, Any] = {"direction": random.choice([0, 0, 1]), "time_major": is_major}
    params |= {f"{gate}_gate_qscale": 2.0**-12 for gate in ("input", "forget", "cell", "output")}
    is_short = math.prod(dims[:-1]) <= _MOST_STEPS
    return Layout(others, params, [(*dims[:-1], units), state, state]) if is_short else None


def _gru(dims: Dims, random: Random) -> Layout | None:
    units, is_major = random.choice([16, 32, 5]), random.choice([True, False])
    state = (1, dims[is_major], units)
    others = [*[(units, dims[-1])] * 3, *[(units, units)] * 3, *[(units,)] * 6, state]
    params = {"direction": random.choice([0, 0, 1]), "time_major": is_major}
    params["linear_before_reset"] = random.choice([1, 0])
    is_short = math.prod(dims[:-1]) <= _MOST_STEPS
    return Layout(others, params, [(*dims[:-1], units), state]) if is_short else None


def recurrent_types(
    node: Node, inputs: list[DataType], outputs: list[DataType]
) -> tuple[list[DataType], list[DataType]]:
    """Quantized, biases have 32 bits and an LSTM's cell 16. The state is like the input."""
    x = inputs[0]
    bias, cell = (DataType.QS32, DataType.QS16) if x.is_quantized else (x, x)
    if node.type == "Gru":
        return [*inputs[:7], *[bias] * 6, x], outputs
    fixed = {7: bias, 8: bias, 9: bias, 21: bias, 23: bias, 10: x, 11: cell}
    fixed |= dict.fromkeys((12, 13, 14, 15, 18, 19, 20), cell)
    return [fixed.get(i, each) for i, each in enumerate(inputs)], [outputs[0], cell, outputs[0]]


_MOST_STEPS = 16
LAYOUTS: dict[str, Maker] = {
    "MatMul": _matmul,
    "FullyConnected": _fully_connected,
    **dict.fromkeys(("RmsNorm", "LayerNorm"), _norm),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys((*REDUCTIONS, "ReduceProd", "ReduceSumSquare", "Moments"), _reduce),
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
    **dict.fromkeys(
        ("Argmax", "Argmin"), lambda dims, random: _along(dims, random, keep_dims=switch(random))
    ),
    "CumulativeSum": lambda dims, random: _along(
        dims, random, exclusive=switch(random), reverse=switch(random)
    ),
    "L2Norm": _l2_norm,
    "ChannelShuffle": _shuffle,
    "Prelu": lambda dims, random: Layout(
        [random.choice([dims[-1:], (1,), _broadcast_with(dims, random)])]
    ),
    "MaskedSoftmax": lambda dims, _: Layout([(dims[0], dims[3])], {"mode": 0}),
    "RotaryEmbedding": _rotary,
    "GroupQueryAttention": _grouped_attention,
    "ElementWiseMux": _mux,
    "ConstantOfShape": lambda dims, _: Layout((), {"value": 1.0}, [(2,) * min(dims[0], 4)]),
    "ExpandDims": _expand_dims,
    "Squeeze": _squeeze,
    "Pack": lambda dims, random: Layout([dims], {"axis": random.randint(0, len(dims))}),
    "UnPack": _unpack,
    "GatherElements": _by_elements,
    "ScatterElements": lambda dims, random: _by_elements(
        dims, random, reduction=random.choice([None, 0, 0, 1, 2, 3])
    ),
    "GatherNd": _gather_nd,
    "OneHot": lambda dims, random: Layout(
        params={"depth": 8, "axis": random.choice([len(dims), None, any_axis(dims, random)])}
    ),
    "NonZero": lambda dims, _: Layout(results=[(math.prod(dims), len(dims))]),
    "Shape": lambda dims, _: Layout(results=[(len(dims),)]),
    **dict.fromkeys(
        ("RandomUniformLike", "RandomNormalLike"),
        lambda dims, _: Layout([(1,)], results=[(2,) * min(dims[0], 4)]),
    ),
    "Stft": _stft,
    "Buffer": _buffer,
    "Lstm": _lstm,
    "Gru": _gru,
}
RANKS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("MaskedSoftmax", "RotaryEmbedding"), (4,)),
    **dict.fromkeys(("Stft", "Gru", "GroupQueryAttention"), (3,)),
    **dict.fromkeys(("RandomUniformLike", "RandomNormalLike"), (1,)),
    **dict.fromkeys(("ElementWiseMux", "ConstantOfShape"), (1,)),
    "Lstm": (2, 3),
    "OneHot": (2, 1, 2, 3, 4),
    "Pack": (3, 3, 2, 2, 1, 4, 4, 5),
    "ExpandDims": (3, 3, 2, 2, 1, 4, 4, 5),
}
SETTINGS: dict[str, dict[str, Any]] = {"ReluMinMax": {"min_value": 0.0, "max_value": 6.0}}
