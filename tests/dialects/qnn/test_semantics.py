"""Every op's semantics against the vendor's emulator, on both kinds of HTP."""

import attrs
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from npuc.dialects.encodings import PerAxis, PerTensor
from npuc.dialects.qnn import semantics
from npuc.dialects.qnn.graph import DataType, Role, Scalar, Tensor
from npuc.ir.weights import from_array
from npuc.runtime.twin import run_graph
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.library import find_libraries
from tests.dialects.qnn.nodes import (
    activation,
    constant,
    graph_of,
    node,
    random_codes,
    result,
    weights,
)

U8, I32, F16, F32, BOOL = DataType.QU8, DataType.I32, DataType.F16, DataType.F32, DataType.BOOL
UNIT = (0, 65535 / 65536)


@attrs.frozen
class Draw:
    """What Hypothesis chose for one example, and shorthands for nodes of that size."""

    rows: int
    width: int
    low: float
    high: float
    rng: np.random.Generator = attrs.field(repr=False)

    @property
    def dims(self):
        return (1, 1, self.rows, self.width)

    def x(self, name="x", dims=None, dtype=DataType.QU16, span=None):
        return activation(name, dims or self.dims, *(span or (self.low, self.high)), dtype)

    def y(self, dims=None, dtype=DataType.QU16, span=None, name="y"):
        return result(dims or self.dims, *(span or (self.low, self.high)), dtype, name)

    def indices(self, dims, limit):
        return constant(self.x("at", dims, I32), self.rng.integers(0, limit, dims))

    def unary(self, op, span, of=None, dtype=DataType.QU16, **params):
        x, y = self.x(span=of, dtype=dtype), self.y(span=span, dtype=dtype)
        return node(op, [x], [y], **params)

    def binary(self, op, span, second=(-3, 2), of=None, dtype=DataType.QU16, **params):
        operands = [self.x(span=of, dtype=dtype), self.x("z", (self.width,), dtype, second)]
        return node(op, operands, [self.y(span=span, dtype=dtype if span else BOOL)], **params)

    def logical(self, op, count=2):
        return node(op, [self.x(name, dtype=BOOL) for name in "xz"[:count]], [self.y(dtype=BOOL)])

    def moved(self, op, dims, *others, **params):
        return node(op, [self.x(), *others], [self.y(dims)], **params)

    def reduced(self, op, span=None, dtype=DataType.QU16):
        y = self.y((1, 1, self.rows, 1), dtype, span)
        return node(op, [self.x(dtype=dtype)], [y], axes=[3], keep_dims=True)

    def ranked(self, op):
        x = self.x()
        return node(op, [x], [self.y((1, 1, self.rows), I32)], axis=3, keep_dims=False)

    def norm(self, op, dtype):
        gamma = self.x("gamma", (self.width,), dtype, (0, 1.5))
        gamma = constant(gamma, random_codes(gamma, self.rng))
        return node(op, [self.x(), gamma], [self.y(span=(-5, 5))], axes=[3], epsilon=1e-5)

    def projection(self, kind, op="Conv2d", dtype=DataType.QU16, bias_scale=None, span=None):
        weight, _ = weights(kind, 32, self.width, self.rng, op == "Conv2d")
        x = self.x(dims=self.dims if op == "Conv2d" else self.dims[2:], dtype=dtype, span=span)
        operands = [x, weight]
        if bias_scale:
            units = weight.encoding.scales.read() * np.float32(x.encoding.scale)
            encoding = PerAxis(0, from_array(units * np.float32(bias_scale)))
            bias = Tensor("bias", Role.CONSTANT, DataType.QS32, (32,), encoding)
            operands.append(constant(bias, self.rng.normal(size=32) / units))
        params = {"stride": [1, 1], "pad_amount": [[0, 0], [0, 0]]} if op == "Conv2d" else {}
        return node(op, operands, [self.y((*x.dims[:-1], 32), dtype, (-13, 15))], **params)

    def window(self, op, groups):
        w = self.x("w", (3, 3, 32 // groups, 32), U8, (-0.1, 0.1))
        operands = [self.x(dims=(1, 7, 7, 32)), constant(w, random_codes(w, self.rng))]
        params = {"stride": [2, 2], "pad_amount": [[1, 1], [1, 1]]}
        params |= {"group": groups} if op == "Conv2d" else {}
        return node(op, operands, [self.y((1, 4, 4, 32), span=(-20, 20))], **params)

    def matmul(self, dtype, transposed=False, span=(-4, 4)):
        dims = (1, 1, 32, self.width) if transposed else (1, 1, self.width, 32)
        operands = [
            self.x(dtype=F16 if dtype == F16 else DataType.QU16),
            self.x("k", dims, dtype, span),
        ]
        y = self.y((1, 1, self.rows, 32), operands[0].dtype, (-400, 450))
        return node("MatMul", operands, [y], transpose_in1=transposed)


def signed(value):
    return Scalar(I32, value)


# Each case is a node, and the most codes by which the twin may differ from the emulator. For a
# float result, that is in thousandths of the largest value.
CASES = {
    "add": (lambda d: d.binary("ElementWiseAdd", (-9, 8)), 1),
    "add-8-bit": (lambda d: d.binary("ElementWiseAdd", (-9, 8), dtype=U8), 1),
    "add-saturating": (lambda d: d.binary("ElementWiseAdd", (-2, 2)), 3),
    "add-float": (lambda d: d.binary("ElementWiseAdd", (0, 1), dtype=F16), 1),
    "subtract": (lambda d: d.binary("ElementWiseSubtract", (-9, 9)), 1),
    "multiply": (lambda d: d.binary("ElementWiseMultiply", (-18, 18)), 1),
    "divide": (lambda d: d.binary("ElementWiseDivide", (-6, 6), (0, 3)), 24),
    "maximum": (lambda d: d.binary("ElementWiseMaximum", (-6, 6)), 1),
    "minimum": (lambda d: d.binary("ElementWiseMinimum", (-6, 6)), 1),
    "power": (lambda d: d.binary("ElementWisePower", (0, 9), (0, 2), (0, 3), U8), 2),
    "squared-difference": (lambda d: d.binary("ElementWiseSquaredDifference", (0, 81)), 3),
    "floor-div": (lambda d: d.binary("ElementWiseFloorDiv", (-8, 8), (0, 3), dtype=U8), 16),
    "mod": (
        lambda d: node(
            "ElementWiseMod", [d.x(dtype=I32), constant(d.x("z", (1,), I32), [7])], [d.y(dtype=I32)]
        ),
        0,
    ),
    "binary": (lambda d: d.binary("ElementWiseBinary", (-9, 9), operation=18), 1),
    **{
        name: (lambda d, name=name: d.binary(f"ElementWise{name}", None, (-3, 2), (-3, 2), U8), 0)
        for name in ("Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual")
    },
    **{name: (lambda d, n=name: d.logical(f"ElementWise{n}"), 0) for name in ("And", "Or", "Xor")},
    "not": (lambda d: d.logical("ElementWiseNot", 1), 0),
    "select": (
        lambda d: node("ElementWiseSelect", [d.x("c", dtype=BOOL), d.x(), d.x("z")], [d.y()]),
        0,
    ),
    **{
        name: (lambda d, name=name: d.unary(f"ElementWise{name}", (-8, 8), dtype=U8), 1)
        for name in ("Abs", "Neg", "Sin", "Cos", "Atan", "Sign", "Floor", "Ceil", "Round")
    },
    "asin": (lambda d: d.unary("ElementWiseAsin", (-2, 2), (-0.9, 0.9), U8), 1),
    "exp": (lambda d: d.unary("ElementWiseExp", (0, 8), (-4, 2)), 8),
    "log": (lambda d: d.unary("ElementWiseLog", (-2, 2), (0, 4)), 8),
    "sqrt": (lambda d: d.unary("ElementWiseSquareRoot", (0, 2), (0, 4)), 128),
    "rsqrt": (lambda d: d.unary("ElementWiseRsqrt", (0, 2), (0, 4)), 8),
    "unary": (lambda d: d.unary("ElementWiseUnary", (0, 2), (0, 4), operation=15), 128),
    "sigmoid": (lambda d: d.unary("Sigmoid", UNIT), 3),
    "tanh": (lambda d: d.unary("Tanh", (-1, 1)), 8),
    "gelu": (lambda d: d.unary("Gelu", (-1, 6)), 24),
    "elu": (lambda d: d.unary("Elu", (-1, 6), dtype=U8, alpha=0.5), 1),
    "hard-swish": (lambda d: d.unary("HardSwish", (-1, 6)), 8),
    "relu": (lambda d: d.unary("Relu", None), 0),
    "relu6": (lambda d: d.unary("Relu6", None, dtype=U8), 1),
    "relu-min-max": (lambda d: d.unary("ReluMinMax", None, min_value=-0.5, max_value=1.0), 1),
    "prelu": (lambda d: d.binary("Prelu", (-6, 6), (0, 1), dtype=U8), 1),
    "hard-sigmoid": (
        lambda d: d.unary("ElementWiseNeuron", UNIT, operation=2, alpha=1 / 6, beta=0.5),
        8,
    ),
    "softplus": (lambda d: d.unary("ElementWiseNeuron", (0, 7), dtype=U8, operation=7), 1),
    "convert": (lambda d: node("Convert", [d.x()], [d.y(dtype=U8, span=(-3, 3))]), 1),
    "widen": (lambda d: node("Convert", [d.x(dtype=U8)], [d.y(span=(-7, 7))]), 1),
    "quantize": (lambda d: node("Quantize", [d.x(dtype=F32)], [d.y(dtype=U8)]), 1),
    "dequantize": (lambda d: node("Dequantize", [d.x()], [d.y(dtype=F32)]), 1),
    "cast": (lambda d: node("Cast", [d.x(dtype=U8)], [d.y(dtype=I32)]), 0),
    "reshape": (lambda d: d.moved("Reshape", (d.width, d.rows)), 0),
    "squeeze": (lambda d: d.moved("Squeeze", (1, d.rows, d.width), axes=[0]), 0),
    "expand-dims": (lambda d: d.moved("ExpandDims", (1, *d.dims), axis=0), 0),
    "transpose": (lambda d: d.moved("Transpose", (1, d.width, 1, d.rows), perm=[0, 3, 1, 2]), 0),
    "tile": (lambda d: d.moved("Tile", (1, 2, d.rows, 3 * d.width), multiples=[1, 2, 1, 3]), 0),
    "slice": (
        lambda d: d.moved(
            "StridedSlice",
            (1, d.rows, 8),
            ranges=[[0, 1, 1], [0, 1, 1], [0, d.rows, 1], [3, 19, 2]],
            shrink_axes=1,
        ),
        0,
    ),
    **{
        f"pad-{scheme}": (
            lambda d, scheme=scheme: d.moved(
                "Pad",
                (1, 1, d.rows, d.width + 5),
                pad_amount=[[0, 0], [0, 0], [0, 0], [2, 3]],
                scheme=scheme,
            ),
            0,
        )
        for scheme in (0, 2, 3)
    },
    "gather": (
        lambda d: d.moved("Gather", (1, 1, d.rows, 5), d.indices((5,), d.width), axis=signed(3)),
        0,
    ),
    "gather-elements": (
        lambda d: d.moved("GatherElements", d.dims, d.indices(d.dims, d.width), axis=3),
        0,
    ),
    "scatter": (
        lambda d: d.moved("ScatterNd", d.dims, d.indices((1, 3), 1), d.x("z", (1, d.width))),
        0,
    ),
    "concat": (
        lambda d: d.moved("Concat", (1, 1, 2 * d.rows, d.width), d.x("z", span=(-1, 1)), axis=2),
        1,
    ),
    "pack": (lambda d: d.moved("Pack", (1, 1, 2, d.rows, d.width), d.x("z"), axis=2), 0),
    "unpack": (
        lambda d: node("UnPack", [d.x(dims=(2, 32))], [d.y((32,), name=n) for n in "yz"], axis=0),
        0,
    ),
    "split": (
        lambda d: node(
            "Split",
            [d.x()],
            [d.y((1, 1, d.rows, 8)), d.y((1, 1, d.rows, d.width - 8), name="z")],
            axis=3,
            split_index=[8],
        ),
        0,
    ),
    "rms-norm": (lambda d: d.norm("RmsNorm", DataType.QU16), 1),
    "layer-norm": (lambda d: d.norm("LayerNorm", U8), 2),
    "softmax": (lambda d: d.unary("Softmax", UNIT, (-3 * d.high**2, 1), axis=3), 16),
    "softmax-beta": (lambda d: d.unary("Softmax", UNIT, axis=3, beta=0.5), 16),
    "log-softmax": (lambda d: d.unary("LogSoftmax", (-16, 0), dtype=U8, axis=3), 2),
    "sum": (lambda d: d.reduced("ReduceSum", (-400, 400)), 2),
    "mean": (lambda d: d.reduced("ReduceMean"), 2),
    "max": (lambda d: d.reduced("ReduceMax"), 0),
    "min": (lambda d: d.reduced("ReduceMin"), 0),
    "argmax": (lambda d: d.ranked("Argmax"), 0),
    "argmin": (lambda d: d.ranked("Argmin"), 0),
    "cumulative-sum": (
        lambda d: d.unary("CumulativeSum", None, dtype=F16, axis=3, exclusive=False, reverse=False),
        16,
    ),
    "top-k": (
        lambda d: node(
            "TopK", [d.x()], [d.y((1, 1, d.rows, 3)), d.y((1, 1, d.rows, 3), I32, name="z")], k=3
        ),
        0,
    ),
    "hadamard": (
        lambda d: node("HadamardTransform", [d.x(dims=(1, 1, 4, 64))], [d.y((1, 1, 4, 64))]),
        2,
    ),
    **{kind: (lambda d, kind=kind: d.projection(kind), 2) for kind in ("w8", "w4", "lpbq")},
    "w8a8": (lambda d: d.projection("w8", dtype=U8), 1),
    "fully-connected": (lambda d: d.projection("w8", "FullyConnected"), 2),
    "bias": (lambda d: d.projection("w8", bias_scale=1), 2),
    "bias-with-its-own-scale": (lambda d: d.projection("w8", bias_scale=3), 2),
    "convolution": (lambda d: d.window("Conv2d", 1), 2),
    "depthwise": (lambda d: d.window("DepthWiseConv2d", 32), 16),
    "matmul": (lambda d: d.matmul(U8), 2),
    "matmul-transposed": (lambda d: d.matmul(U8, transposed=True), 2),
    "matmul-16-bit": (lambda d: d.matmul(DataType.QU16), 24),
    "matmul-float": (lambda d: d.matmul(F16), 4),
}
AWAY_FROM_ZERO = {"divide", "floor-div", "power", "log", "sqrt", "rsqrt", "unary"}
# Products round by version, and the other ops don't.
ALSO_ON_V69 = {
    "w8",
    "w4",
    "lpbq",
    "w8a8",
    "bias",
    "fully-connected",
    "matmul",
    "softmax",
    "rms-norm",
}
# The backend refuses these under their own names, in the types tried.
NOT_ON_THE_HTP = {
    *(f"ElementWise{name}" for name in ("Fmod", "Reciprocal")),
    *("HardSigmoid", "ReduceProd", "ReduceSumSquare", "Softplus"),
}
DRAWS = st.builds(
    Draw,
    rows=st.integers(1, 9),
    width=st.sampled_from([64, 96, 128]),
    low=st.floats(-6, -1),
    high=st.floats(1, 6),
    rng=st.integers(0, 2**32).map(np.random.default_rng),
)


@pytest.fixture(scope="module")
def backend(request):
    if find_libraries() is None:
        pytest.skip("Qualcomm's libraries are not installed")
    with Backend(request.param) as opened:
        yield opened


@pytest.fixture(scope="module")
def emulate(backend, tmp_path_factory):
    path = tmp_path_factory.mktemp("semantics") / "graph.bin"

    def run(graph, inputs):
        backend.compile([graph], path)
        backend.load(path)
        return backend.run(graph.name, inputs)

    return run


@pytest.mark.parametrize(
    ("backend", "case"),
    [*(("SM8450", case) for case in sorted(ALSO_ON_V69)), *(("SM8650", case) for case in CASES)],
    indirect=["backend"],
)
@settings(max_examples=2, phases=[Phase.generate])
@given(draw=DRAWS)
def test_the_twin_agrees_with_the_emulator(backend, emulate, case, draw):
    make, tolerance = CASES[case]
    graph = graph_of(make(draw))
    inputs = {tensor.name: random_codes(tensor, draw.rng) for tensor in graph.inputs}
    if case in AWAY_FROM_ZERO:
        inputs = {
            name: codes | np.iinfo(codes.dtype).max // 2 + 1 for name, codes in inputs.items()
        }
    truth, twin = emulate(graph, inputs), run_graph(graph, inputs, backend.soc.arch)
    for tensor in graph.outputs:
        expected = truth[tensor.name].astype(np.float64)
        unit = np.abs(expected).max() / 1000 if tensor.dtype.is_float else 1
        assert twin[tensor.name].dtype == tensor.dtype.numpy
        assert np.abs(twin[tensor.name] - expected).max() <= tolerance * unit


@pytest.mark.parametrize("backend", ["SM8450", "SM8650"], indirect=True)
def test_a_product_of_small_codes_drops_what_the_emulator_drops(backend, emulate):
    """With a coarse input, the byte that the HTP drops from each sum is worth dozens of codes."""
    draw = Draw(8, 128, -3000, 5000, np.random.default_rng(0))
    graph = graph_of(draw.projection("w8"))
    zero = -graph.inputs[0].encoding.offset
    inputs = {"x": (zero + draw.rng.normal(0, 10, draw.dims)).astype(np.uint16)}
    truth = emulate(graph, inputs)["y"].astype(int)
    assert np.median(np.abs(run_graph(graph, inputs)["y"] - truth)) > 10
    assert np.median(np.abs(run_graph(graph, inputs, backend.soc.arch)["y"] - truth)) == 0


@pytest.mark.parametrize("backend", ["SM8650"], indirect=True)
def test_a_long_softmax_loses_the_tail_that_the_emulator_loses(backend, emulate):
    draw = Draw(8, 1024, -100, 30, np.random.default_rng(0))
    graph = graph_of(draw.unary("Softmax", UNIT, axis=3))
    encoding: PerTensor = graph.inputs[0].encoding
    codes = draw.rng.normal(0, 3, draw.dims) / encoding.scale - encoding.offset
    inputs = {"x": codes.astype(np.uint16)}
    truth = emulate(graph, inputs)["y"].astype(int)
    assert np.abs(run_graph(graph, inputs)["y"] - truth).max() > 30
    assert np.abs(run_graph(graph, inputs, backend.soc.arch)["y"] - truth).max() <= 8


@pytest.mark.parametrize("backend", ["SM8650"], indirect=True)
def test_top_k_breaks_ties_as_the_emulator_does(backend, emulate):
    draw = Draw(8, 32, -1, 1, np.random.default_rng(0))
    graph = graph_of(CASES["top-k"][0](draw))
    inputs = {"x": draw.rng.integers(0, 4, draw.dims, np.uint16)}
    assert np.array_equal(emulate(graph, inputs)["z"], run_graph(graph, inputs)["z"])


def test_every_op_that_the_backend_runs_has_a_case():
    draw = Draw(2, 64, -1, 1, np.random.default_rng(0))
    covered = {make(draw).type for make, _ in CASES.values()}
    covered.add("ElementWiseMux")  # it runs only among experts: see test_experts.py
    assert semantics.OP_TYPES - covered == NOT_ON_THE_HTP
