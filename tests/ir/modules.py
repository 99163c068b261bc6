"""Hypothesis strategies for valid modules, whose values stay near 1 and can be compared."""

import attrs
import numpy as np
from hypothesis import strategies as st
from xdsl.dialects.builtin import ModuleOp, f16, f32, f64, i32
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

from npuc.dialects import llm, qdq
from npuc.dialects.encodings import PerAxis
from npuc.ir.locations import module_location
from npuc.ir.rewriting import Build, set_name
from npuc.ir.tensors import OPEN, shape_of, tensor
from npuc.ir.text import print_module
from npuc.ir.weights import Weight, from_array

NAMES = st.none() | st.sampled_from(["x", "x_1", "x_1_2", "7up", "a.b-c"]) | st.text(max_size=4)
PATHS = st.sampled_from(["model.norm", "model.layers.0.mlp"]) | st.text(max_size=4)


class Sample:
    """A module that Hypothesis shows as its text, and not as a web of objects."""

    def __init__(self, functions):
        self.module = ModuleOp(functions)

    def __repr__(self):
        return print_module(self.module)


@attrs.define
class Builder:
    """Each step takes a `[rows, width]` value and gives another."""

    draw: object
    build: Build
    tokens: object
    values: list

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def op(self, kind, *operands, **options):
        return self.build(kind, *operands, name=self.draw(NAMES), **options)

    def either_way(self, kind, left, right):
        return self.op(kind, *self.pick((left, right), (right, left)))

    def number(self, value):
        return llm.constant(self.build, Weight("values", ("float32", value)), self.pick((), (1,)))

    def weight(self, *shape, mean=0.0):
        deviation = 0.2 if mean else shape[-1] ** -0.5
        weight = Weight("random", (self.draw(st.integers(0, 3)), shape, deviation, mean))
        weight = self.pick(weight, weight * 1.25, from_array(weight.read()))
        return llm.constant(self.build, weight, shape)

    def partner(self, x):
        return self.pick(*(value for value in self.values if value.type == x.type))

    def elementwise(self, x):
        return self.op(self.pick(llm.AddOp, llm.SubOp, llm.MulOp, llm.SwiGluOp), x, self.partner(x))

    def unary(self, x):
        kind = self.pick(llm.NegOp, llm.ExpOp, llm.SqrtOp, llm.RsqrtOp)
        return self.op(kind, self.op(llm.AddOp, self.op(llm.SigmoidOp, x), self.number(0.5)))

    def reduce(self, x):
        shares = self.op(llm.SoftmaxOp, self.op(llm.SigmoidOp, x), axis=self.pick(0, 1, -1))
        part = self.op(
            self.pick(llm.MeanOp, llm.SumOp, llm.MaxOp), shares, axis=self.pick(0, 1, -1)
        )
        return self.op(llm.DivOp, x, self.op(llm.AddOp, part, self.number(1.0)))

    def linear(self, x):
        outputs, inputs = self.pick(4, 8, 12), shape_of(x)[1]
        if self.pick(False, False, True):
            turned = self.op(llm.TransposeOp, self.weight(outputs, inputs), order=[1, 0])
            return self.op(llm.MatMulOp, x, turned)
        bias = [self.weight(outputs)] if self.pick(False, True) else []
        return self.op(llm.LinearOp, x, self.weight(outputs, inputs), *bias)

    def norm(self, x):
        weight = [self.weight(shape_of(x)[1], mean=1.0)] if self.pick(True, False) else []
        normal = self.op(llm.RmsNormOp, x, *weight, epsilon=self.pick(1e-5, 0.25))
        self.values.append(normal)
        return self.linear(normal)

    def spelled_norm(self, x, axis=None):
        """RMSNorm in one of its spellings. Its inner values may later gain other users."""
        width, axis = shape_of(x)[1], self.pick(-1, 1, 0) if axis is None else axis
        wide = self.op(llm.CastOp, x, element=f64) if self.pick(False, True) else x
        if self.pick(True, False):
            square = self.op(llm.MulOp, wide, wide)
        else:
            square = self.op(llm.PowOp, wide, self.number(2.0))
        mean = self._mean(square, axis, width)
        total = self.either_way(llm.AddOp, mean, self.number(self.pick(1e-5, 0.25)))
        rows, weight = self.pick(x, wide), self.weight(*self.pick((width,), (1, width)), mean=1.0)
        weighted = self.pick("after", "before", "never")
        rows = self.either_way(llm.MulOp, rows, weight) if weighted == "before" else rows
        y = self.op(llm.CastOp, self._over_root(rows, total), element=f32)
        self.values += [value for value in (square, rows) if value.type == x.type]
        return self.either_way(llm.MulOp, y, weight) if weighted == "after" else y

    def _mean(self, square, axis, width):
        how = self.pick("mean", "divide", "multiply")
        if how == "mean":
            return self.op(llm.MeanOp, square, axis=axis)
        total = self.op(llm.SumOp, square, axis=axis)
        if how == "divide":
            return self.op(llm.DivOp, total, self.number(float(width)))
        return self.either_way(llm.MulOp, total, self.number(1 / width))

    def _over_root(self, rows, total):
        def power(exponent):
            return self.op(llm.PowOp, total, self.number(exponent))

        def root():
            return self.op(llm.SqrtOp, total) if self.pick(True, False) else power(0.5)

        how = self.pick("rsqrt", "divide", "reciprocal", "power")
        if how == "divide":
            return self.op(llm.DivOp, rows, root())
        if how == "reciprocal":
            return self.either_way(llm.MulOp, rows, self.op(llm.DivOp, self.number(1.0), root()))
        scale = self.op(llm.RsqrtOp, total) if how == "rsqrt" else power(-0.5)
        return self.either_way(llm.MulOp, rows, scale)

    def attention(self, x):
        rows, width = shape_of(x)
        query, key, value = (
            self.op(llm.ReshapeOp, each, shape=(rows, 2, width // 2))
            for each in (x, self.partner(x), self.partner(x))
        )
        angles = self.op(llm.SliceOp, x, axis=1, start=0, stop=width // 4)
        query = self.op(llm.RopeOp, query, angles, self.op(llm.SigmoidOp, angles))
        mixed = self.op(llm.AttentionOp, query, key, value, scale=self.pick(None, 0.3))
        return self.op(llm.ReshapeOp, mixed, shape=(rows, width))

    def embed(self, x):
        looked_up = self.op(llm.EmbeddingOp, self.weight(6, 4), self.tokens)
        return self.op(llm.ConcatOp, x, looked_up, axis=1)

    def rounded(self, x):
        smallest = float(np.float32(1e-30))
        scale = self.draw(st.floats(smallest, 1000, width=32))
        codes = self.op(qdq.QuantizeOp, x, element=qdq.per_tensor("u16", scale, -32768))
        scales = from_array(np.full(shape_of(x)[1], 0.1, np.float32))
        codes = self.op(
            qdq.ConvertOp, codes, element=qdq.QuantizedType.of("s8", PerAxis(1, scales=scales))
        )
        narrow = self.op(qdq.DequantizeOp, codes, element=self.pick(f16, f32))
        return self.op(llm.CastOp, narrow, element=f32)


_FLOAT_STEPS = (
    "elementwise",
    "unary",
    "reduce",
    "linear",
    "norm",
    "spelled_norm",
    "attention",
    "embed",
)


def _start(draw):
    rows, width = draw(st.sampled_from([OPEN, 1, 4])), draw(st.sampled_from([4, 8, 12]))
    block = Block(arg_types=[tensor([rows, width]), tensor([rows], i32)])
    set_name(block.args[0], draw(NAMES))
    return block, Builder(draw, Build.at_end(block), block.args[1], [block.args[0]])


def _finish(block, results, name="main"):
    block.add_op(ReturnOp(*results))
    return FuncOp(name, (block.arg_types, [value.type for value in results]), Region(block))


@st.composite
def modules(draw, quantized=False):
    """One or two functions of `llm` ops, and with `quantized` of `qdq` ops too."""
    functions = []
    for name in draw(
        st.lists(st.text(min_size=1, max_size=3), min_size=1, max_size=2, unique=True)
    ):
        block, builder = _start(draw)
        for _ in range(draw(st.integers(1, 6))):
            if draw(st.booleans()):
                builder.build.location = module_location(draw(PATHS))
            step = getattr(builder, builder.pick(*_FLOAT_STEPS, *["rounded"] * quantized))
            builder.values.append(step(builder.pick(*reversed(builder.values))))
        functions.append(_finish(block, [builder.values[-1], builder.pick(*builder.values)], name))
    return Sample(functions)


@st.composite
def spelled_norms(draw):
    """A function that is one RMSNorm over the last axis, and nothing else."""
    block, builder = _start(draw)
    return Sample([_finish(block, [builder.spelled_norm(block.args[0], axis=-1)])])
