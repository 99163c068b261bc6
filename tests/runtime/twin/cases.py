"""Strategies for graphs that the twin runs in C, and the NumPy semantics to hold them to."""

import attrs
import numpy as np
from hypothesis import strategies as st

from npuc.dialects.encodings import Blockwise, PerAxis, PerTensor
from npuc.dialects.qnn import semantics
from npuc.dialects.qnn.graph import DataType, Graph, Role, Tensor
from npuc.dialects.qnn.semantics.kernels import code_range
from npuc.ir.weights import from_array
from npuc.runtime.twin import Constants
from tests.dialects.qnn.nodes import constant, node

U8, S8, U16, S16 = DataType.QU8, DataType.QS8, DataType.QU16, DataType.QS16


def in_numpy(graph, inputs, version):
    """The codes of every tensor, a node at a time."""
    values = {t.name: Constants().codes(t) for t in graph.tensors().values() if t.data} | inputs
    with np.errstate(all="ignore"):
        for each in graph.nodes:
            results = semantics.prepare(each, version)(*(values[t.name] for t in each.inputs))
            values.update(zip((t.name for t in each.outputs), results, strict=True))
    return values


class Maker:
    """Draws a graph's parts from one seed, which spreads wider than Hypothesis's own numbers."""

    def __init__(self, seed):
        self.rng, self.nodes, self.count = np.random.default_rng(seed), [], 0
        self.version = self.pick(None, 68, 69, 73, 75, 75)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def tensor(self, dims, dtype=None, span=8.0, role=Role.INPUT, offset=None):
        dtype, self.count = dtype or self.pick(U16, U16, U16, U8, S8, S16), self.count + 1
        low, high = code_range(dtype)
        if offset is None:
            offset = (
                0 if low else -self.pick(0, high, high // 2 + 1, *self.rng.integers(0, high, 3))
            )
        encoding = PerTensor(span * self.rng.uniform(0.5, 2) / (high - low), int(offset))
        return Tensor(f"t{self.count}", role, dtype, tuple(map(int, dims)), encoding)

    def codes(self, tensor):
        """Anywhere in the range, or only at its ends; and perhaps with rows that repeat."""
        low, high = (0, 1) if tensor.dtype is DataType.BOOL else code_range(tensor.dtype)
        codes = self.rng.integers(low, high, tensor.dims, endpoint=True)
        if (kind := self.rng.integers(8)) == 0:
            codes = np.where(codes > low + (high - low) * self.pick(-1, 0.5, 2), high, low)
        elif kind == 1 and codes.ndim > 1:
            rows = codes.reshape(-1, codes.shape[-1])
            rows[len(rows) // 3 : -1] = rows[len(rows) // 3]
        return codes.astype(tensor.dtype.numpy)

    def constant(self, *arguments, **options):
        tensor = self.tensor(*arguments, **options)
        return constant(tensor, self.codes(tensor))

    def add(self, op_type, inputs, like, **params):
        self.count += 1
        result = attrs.evolve(like, name=f"t{self.count}", role=Role.INNER, data=None)
        self.nodes.append(node(op_type, inputs, [result], **params))
        return result

    def strided(self, x):
        """A tensor like x, which may be a slice or a transpose of an input."""
        kind, rank = self.pick("whole", "whole", "slice", "transpose"), len(x.dims)
        if kind == "slice":
            step = self.pick(1, 1, 2)
            whole = attrs.evolve(x, dims=tuple(step * size + 3 for size in x.dims))
            ranges = [[2, 2 + step * size, step] for size in x.dims]
            return self.add("StridedSlice", [whole], x, ranges=ranges)
        if kind == "transpose":
            order = self.rng.permutation(rank)
            whole = attrs.evolve(x, dims=tuple(x.dims[axis] for axis in np.argsort(order)))
            return self.add("Transpose", [whole], x, perm=order.tolist())
        return x

    def finish(self, *results, **given):
        inputs = Graph.of("graph", self.nodes).inputs
        codes = {tensor.name: self.codes(tensor) for tensor in inputs} | given
        return Graph("graph", inputs, results, tuple(self.nodes)), codes, self.version


def _weights(make, kind, outputs, inputs, is_by_input):
    """Stored with a row for each output, as bundles have them, or with one for each input."""
    rng, top = make.rng, 127 if kind == "w8" else 7
    codes = rng.integers(-top - (kind != "lpbq"), top + 1, (outputs, inputs), np.int8)
    if make.rng.integers(6) == 0:
        codes[:] = -top - (kind != "lpbq")
    scales = from_array((rng.uniform(0.1, 1, outputs) / (top * inputs**0.5)).astype(np.float32))
    encoding = PerAxis(0, scales, 4 if kind == "w4" else None)
    if kind == "lpbq":
        blocks = inputs // make.pick(*(size for size in (16, 32, 64) if inputs % size == 0))
        multipliers = from_array(rng.integers(1, 17, (outputs, blocks), np.uint8))
        encoding = Blockwise(0, blocks, scales * 0.1, multipliers)
    data = from_array(codes.T).transpose() if is_by_input else from_array(codes)
    return Tensor("w", Role.CONSTANT, S8, codes.shape, encoding, data)


def projection(make):
    kind = make.pick("w8", "w8", "w4", "lpbq")
    inputs = (
        make.pick(32, 80, 320, 576) if kind == "lpbq" else make.pick(1, 7, 64, 130, 576, 1030, 4224)
    )
    outputs, image = make.pick(1, 5, 16, 64, 77, 200), (1, *make.pick((1, 1), (1, 5), (9, 15)))
    x = make.strided(make.tensor((*image, inputs)))
    w = _weights(make, kind, outputs, inputs, make.pick(False, False, True))
    op_type, dims = make.pick("Conv2d", "FullyConnected"), (*image, outputs)
    if op_type == "Conv2d":
        shape, encoding = (1, 1, inputs, outputs), attrs.evolve(w.encoding, axis=3)
        w = attrs.evolve(w, dims=shape, encoding=encoding, data=w.data.transpose().reshape(shape))
    sums = Tensor("b", Role.CONSTANT, DataType.QS32, (outputs,), PerTensor(1e-6))
    sums = constant(sums, make.rng.integers(-(10**5), 10**5, outputs))
    bias = make.pick([], [sums], [make.constant((outputs,), U8)])
    y = make.tensor(dims, span=make.pick(2, 20, 200))
    return make.finish(make.add(op_type, [x, w, *bias], y))


def matmul(make):
    rows, depth, columns = make.pick(1, 3, 14), make.pick(2, 64, 67, 300), make.pick(1, 33, 130)
    ours, theirs = make.pick(((), ()), ((1, 2), (1, 1)), ((2, 3), (2, 1)), ((1, 1), (3,)))
    flips = make.pick(False, False, True), make.pick(False, True)
    a = make.tensor((*ours, *(rows, depth)[:: -1 if flips[0] else 1]))
    b = make.tensor((*theirs, *(depth, columns)[:: -1 if flips[1] else 1]), make.pick(U8, None))
    dims = (*np.broadcast_shapes(ours, theirs), rows, columns)
    y = make.tensor(dims, span=make.pick(10, 60) * depth)
    operands = [make.strided(a), make.strided(b)]
    return make.finish(
        make.add("MatMul", operands, y, transpose_in0=flips[0], transpose_in1=flips[1])
    )


def _dims(make):
    return make.pick((1,), (5,), (7, 1), (1, 3, 4, 33), (2, 3, 2100), (1, 8, 16, 150), (3, 576))


def elementwise(make):
    dims = _dims(make)

    def operand():
        narrow = [make.pick(size, size, 1) for size in dims][make.rng.integers(len(dims)) :]
        return make.pick(make.constant(narrow), make.strided(make.tensor(narrow)))

    x, y = make.strided(make.tensor(dims)), make.tensor(dims, span=make.pick(2, 30))
    results = [make.add("Convert", [x], y)]
    for name in ("Add", "Subtract", "Multiply"):
        results.append(make.add(f"ElementWise{name}", [x, operand()][:: make.pick(1, -1)], y))
    results.append(make.add(make.pick("Sigmoid", "Tanh", "Relu", "ElementWiseExp"), [x], y))
    truth = Tensor("", Role.INNER, DataType.BOOL, dims)
    same = make.add(
        "ElementWiseEqual", [x, constant(attrs.evolve(x, name="c"), make.codes(x))], truth
    )
    condition = make.pick(same, attrs.evolve(truth, name="condition", role=Role.INPUT))
    results += [same, make.add("ElementWiseSelect", [condition, operand(), x], y)]
    return make.finish(*results)


def along_rows(make):
    dims = _dims(make)
    x, last = make.strided(make.tensor(dims, span=make.pick(1, 80))), [len(dims) - 1]
    affine = [make.constant(dims[-1:], span=2) for _ in range(make.pick(0, 1, 2))]
    shares = make.tensor(dims, make.pick(U16, U16, U8), span=1, offset=0)
    one = make.tensor((*dims[:-1], 1), span=80)
    return make.finish(
        make.add("RmsNorm", [x, *affine], make.tensor(dims), axes=last, epsilon=1e-5),
        make.add("LayerNorm", [x, *affine], make.tensor(dims), axes=last),
        make.add("Softmax", [x], shares, beta=make.pick(1.0, 0.37)),
        make.add("ReduceMin", [x], one, axes=last, keep_dims=True),
        make.add("ReduceMax", [x], one, axes=last, keep_dims=True),
    )


def movement(make):
    dims = _dims(make)
    x, axis = make.tensor(dims), int(make.rng.integers(len(dims)))
    parts = [make.strided(x), make.strided(make.tensor(dims)), make.constant(dims)]
    wide = attrs.evolve(x, dims=(*dims[:axis], 3 * dims[axis], *dims[axis + 1 :]))
    joined = make.add("Concat", parts, wide, axis=axis)
    flat = make.add("Reshape", parts[:1], attrs.evolve(make.pick(x, parts[1]), dims=(x.size,)))
    thirds = [
        attrs.evolve(like, name=f"third{at}", role=Role.INNER, data=None)
        for at, like in enumerate(parts)
    ]
    cuts = [dims[axis], 2 * dims[axis]]
    make.nodes.append(node("Split", [joined], thirds, axis=axis, split_index=cuts))
    return make.finish(joined, flat, *thirds)


def attention(make):
    """As lowering writes it. With a small drop or scores that saturate, hidden entries do count."""
    make.version = make.pick(69, 75)
    image = (1, *make.pick((1, 1), (1, 3), (4, 10), (1, 70)))
    size, rows = make.pick(8, 64, 72), image[1] * image[2]
    counts, cached = make.pick((50,), (200, 1), (301, 40), (64, 64, 3)), make.pick(U8, U8, U16)
    entries, flips = sum(counts), (make.pick(False, True), make.pick(False, True))

    def segments(is_flipped):
        axis, like = 2 + is_flipped, make.tensor((), cached, span=2)
        shapes = [
            (1, 1, *(count, size)[:: -1 if is_flipped else 1]) for count in (*counts, entries)
        ]
        *parts, whole = (
            attrs.evolve(like, name=f"{like.name}.{at}", dims=d) for at, d in enumerate(shapes)
        )
        return parts, make.add("Concat", parts, whole, axis=axis)

    query = make.strided(make.tensor((*image, size), U16, span=make.pick(1, 8)))
    (parts, keys), (_, values) = segments(not flips[0]), segments(flips[1])
    scores = make.tensor((*image, entries), U16, span=make.pick(10, 100, 100, 400))

    def score(k, count):
        like = attrs.evolve(scores, dims=(*image, count))
        return make.add("MatMul", [query, k], like, transpose_in1=flips[0])

    apart = make.pick(False, True)
    scores = (
        make.add("Concat", [*map(score, parts, counts)], scores, axis=3)
        if apart
        else score(keys, entries)
    )
    column = attrs.evolve(scores, dims=(*image, 1))
    lowest = make.add("ReduceMin", [scores], column, axes=[3], keep_dims=True)
    drop = constant(make.tensor((1,), U16, make.pick(3, 40, 40), offset=-65535), [0])
    floor = make.add("ElementWiseAdd", [lowest, drop], column)
    visible = Tensor(
        "visible", Role.INPUT, DataType.BOOL, make.pick(scores.dims, (1, 1, 1, entries))
    )
    masked = make.add("ElementWiseSelect", [visible, scores, floor], scores)
    shares = attrs.evolve(scores, encoding=PerTensor(2**-16))
    weights = make.add("Softmax", [masked], shares, axis=3, beta=make.pick(1.0, 1.0, 0.125))
    y = make.add(
        "MatMul", [weights, values], make.tensor(query.dims, U16, 4), transpose_in1=flips[1]
    )
    places, (first, end) = np.arange(entries), np.sort(make.rng.integers(0, counts[0], 2))
    newest = entries - counts[-1] + np.arange(rows)[:, None]
    mask = (places >= first) & (places < end) | (places >= newest[0]) & (places <= newest)
    mask &= make.rng.random(mask.shape) < make.pick(1, 1, 0.5)
    return make.finish(
        y, visible=mask[: visible.size // entries].reshape(visible.dims).astype(np.uint8)
    )


def tangle(make):
    """Many nodes that share values and views, among them some that only NumPy has."""
    size = make.pick(4, 4, 140)
    live = [make.tensor((size, size), U16) for _ in range(2)]
    for _ in range(30):
        a, b = make.pick(*live[-4:]), make.pick(*live)
        y = make.tensor(a.dims, span=make.pick(6, 60))
        op_type, inputs, like, params = make.pick(
            ("ElementWiseAdd", [a, b], y, {}),
            ("ElementWiseMaximum", [a, b], y, {}),
            ("MatMul", [a, b], y, {}),
            ("RmsNorm", [a], y, {"axes": [make.pick(0, 1)]}),
            ("Transpose", [a], a, {"perm": [1, 0]}),
            ("Reshape", [a], a, {}),
        )
        live.append(make.add(op_type, inputs, like, **params))
    return make.finish(live[-1], live[-2], live[10])


KINDS = (projection, matmul, elementwise, along_rows, movement, attention)
makers = st.integers(0, 2**32).map(Maker)
