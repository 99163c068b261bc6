"""The raising passes find an op however it is spelled, keep every result, and say what is left."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects import llm
from npuc.dialects.step.simulate import logits_of
from npuc.importers.blocks import Blocks
from npuc.importers.checkpoint import open_checkpoint
from npuc.ir import remarks
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.text import parse_module, print_module
from npuc.ir.weights import Weight, from_array
from npuc.passes.pipelines import RAISING
from tests.importers.families import TYPICAL, write_case

HEADS, SIZE, WIDTH, POSITIONS = 2, 8, 16, 64
TOKENS = [*range(3, 30)]


class Net(Blocks):
    def __init__(self):
        super().__init__(None)
        self.x = self.embedding("embed", self.tokens, 32, WIDTH)

    def __call__(self, kind, *operands, **options):
        numbers = (self.array(x) if isinstance(x, float | np.ndarray) else x for x in operands)
        return self.op("layer", kind, *numbers, **options)

    def array(self, values):
        values = np.asarray(values, np.float32)
        return self.constant("layer", from_array(values), *values.shape)

    def weight(self, name, *shape):
        self.shapes[name] = shape
        return Weight("random", (len(self.shapes), shape, 0.4))

    def take(self, x, axis, indices):
        return llm.take(self.at("layer"), x, axis, indices)

    def raised(self, result):
        """The ops that are left but for weights and reshapes, and the remarks."""
        module = parse_module(print_module(ModuleOp([self.returning(result)])))
        before, said = logits_of(module, TOKENS), []
        with remarks.receiving(said.append):
            run_pipeline(module, ",".join(RAISING))
        kinds = Counter(op.name[4:] for op in module.walk() if op.name.startswith("llm."))
        run_pipeline(module, "expand-ops")
        np.testing.assert_allclose(logits_of(module, TOKENS), before, atol=1e-4)
        del kinds["weight"], kinds["reshape"]
        return kinds, " ".join(each.message for each in said)


def attention(net, order, pairs, sign=1.0, gain=1.0, stored=False, warp=1.0):
    """Elements `order[i]` and `order[pairs + i]` of a head turn together."""
    rates = 0.9 * 0.3 ** np.arange(pairs)
    if stored:
        angles = np.outer(np.arange(POSITIONS) ** warp, rates)
        tables = [net(llm.EmbeddingOp, f(angles), net.positions) for f in (np.cos, np.sin)]
    else:
        tables = net.rope_table("rotary", rates.tolist())
    cos, sin = (net.heads("layer", net(llm.MulOp, table, gain), 1) for table in tables)
    joined = net.heads("layer", net.linear("qkv", net.x, 3 * WIDTH, bias=True), HEADS)
    query, key, value = (net.take(joined, 2, range(at, at + SIZE)) for at in (0, SIZE, 2 * SIZE))

    def turned(x):
        low, high = (net.take(x, 2, order[at : at + pairs]) for at in (0, pairs))
        crossed = [net(llm.MulOp, net(llm.MulOp, each, sin), sign) for each in (high, low)]
        first = net(llm.SubOp, net(llm.MulOp, low, cos), crossed[0])
        second = net(llm.AddOp, crossed[1], net(llm.MulOp, cos, high))
        still = [net.take(x, 2, order[2 * pairs :])] if 2 * pairs < SIZE else []
        return net(llm.ConcatOp, first, second, *still, axis=2)

    normal = net.rms_norm("q_norm", query, 1e-5)
    return net.attention("layer", 0, turned(normal), turned(key), value)


@pytest.mark.extended
@given(
    order=st.permutations(range(SIZE)),
    pairs=st.integers(1, SIZE // 2),
    sign=st.sampled_from([1.0, -1.0]),
    gain=st.sampled_from([1.0, 1.25]),
    stored=st.booleans(),
)
def test_rope_on_any_pairs_becomes_the_op_and_nothing_else(order, pairs, sign, gain, stored):
    net = Net()
    kinds, said = net.raised(attention(net, order, pairs, sign, gain, stored))
    assert kinds == {"embedding": 1, "linear": 3, "rms_norm": 1, "rope": 2, "attention": 1}
    assert "primitive" not in said


def test_angles_that_do_not_grow_steadily_stay_primitives():
    net = Net()
    kinds, said = net.raised(attention(net, range(SIZE), SIZE // 2, stored=True, warp=1.01))
    assert "rope" not in kinds
    assert "not raised: it does not turn every head steadily by position" in said
    assert "stay primitive" in said


def gelu(net, x, cubic=0.044715):
    inner = net(llm.AddOp, x, net(llm.MulOp, net(llm.PowOp, x, 3.0), cubic))
    bend = net(llm.TanhOp, net(llm.MulOp, inner, 0.7978845608))
    return net(llm.MulOp, net(llm.MulOp, x, 0.5), net(llm.AddOp, bend, 1.0))


def layer_norm(net, x):
    centred = net(llm.SubOp, x, net(llm.MeanOp, x, axis=1))
    variance = net(llm.MeanOp, net(llm.PowOp, centred, 2.0), axis=1)
    normal = net(llm.DivOp, centred, net(llm.SqrtOp, net(llm.AddOp, variance, 1e-3)))
    return net(llm.AddOp, np.linspace(-1, 1, WIDTH), net(llm.MulOp, normal, np.arange(1.0, 17)))


def unit_length(net, x):
    square = net(llm.SumOp, net(llm.MulOp, x, x), axis=1)
    return net(llm.MulOp, x, net(llm.RsqrtOp, net(llm.AddOp, square, 1e-4)))


def gated(net, x):
    both = net.linear("both", x, 2 * WIDTH)
    gate, up = net.take(both, 1, range(0, 32, 2)), net.take(both, 1, range(1, 32, 2))
    return net(llm.MulOp, up, net(llm.MulOp, net(llm.SigmoidOp, gate), gate))


def capped(net, x, limit=4.0):
    return net(llm.MulOp, net(llm.TanhOp, net(llm.DivOp, x, 4.0)), limit)


def overlapping(net, x):
    y = net.linear("shared", x, WIDTH)
    return net(llm.AddOp, net.take(y, 1, range(12)), net.take(y, 1, range(15, 3, -1)))


@pytest.mark.parametrize(
    ("build", "left", "remark"),
    [
        (gelu, {"gelu": 1}, ""),
        (layer_norm, {"layer_norm": 1}, ""),
        (unit_length, {"rms_norm": 1}, ""),
        (gated, {"linear": 2, "swiglu": 1}, ""),
        (capped, {"soft_cap": 1}, ""),
        (lambda net, x: capped(net, x, 3.0), {"div": 1, "tanh": 1, "mul": 1}, "what it divided by"),
        (
            lambda net, x: gelu(net, x, 0.05),
            {"pow": 1, "mul": 4, "add": 2, "tanh": 1},
            "not raised",
        ),
        (overlapping, {"linear": 1, "slice": 1, "take": 1, "add": 1}, "computed twice"),
        (lambda net, x: net(llm.MaximumOp, x, 0.0), {"maximum": 1}, "writes 16 more values"),
    ],
)
def test_what_is_raised_and_why_the_rest_is_not(build, left, remark):
    net = Net()
    kinds, said = net.raised(build(net, net.x))
    assert kinds == left | {"embedding": 1}
    assert remark in said if remark else not said


@pytest.mark.parametrize("family", TYPICAL)
def test_a_family_has_nothing_to_raise(tmp_path, family):
    module = open_checkpoint(write_case(tmp_path, family)).to_module(family)
    before = print_module(module)
    run_pipeline(module, ",".join(RAISING))
    assert print_module(module) == before
