"""Rewrites that are written as a pattern, a check and a replacement."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xdsl.pattern_rewriter import RewritePattern

from npuc.ir import remarks
from npuc.ir.interpreter import Context
from npuc.plugin import (
    InputError,
    Rewrite,
    apply_patterns,
    apply_rewrites,
    functions,
    llm,
    parse_module,
    print_module,
    run_function,
)

ROWS = "tensor<3x4xf32>"


def module_of(*lines):
    """Each line is `name = op operands`, or `name = number`. The last one is returned."""
    body = []
    for line in lines:
        name, kind, *operands = line.replace("= ", "").split()
        made = f"{kind} {', '.join(f'%{each}' for each in operands)} : {ROWS}"
        made = made if operands else f"weight {float(kind):.8e} : tensor<f32>"
        body.append(f"%{name} = llm.{made.replace('f32', 'f16') if name == 'half' else made}")
    body = "\n".join([*body, f"return %{name} : {ROWS}"])
    return parse_module(f"func.func @f(%a: {ROWS}, %b: {ROWS}) -> {ROWS} {{\n{body}\n}}")


def rewritten(module, rewrite):
    said = []
    with remarks.receiving(said.append):
        apply_rewrites(module, [rewrite])
    return [op.name for op in module.walk() if op.name.startswith("llm")], [d.message for d in said]


class Gated(Rewrite):
    def pattern(self, op, gate, up):
        return gate * op.sigmoid(gate) * up

    def replacement(self, build, match):
        return build(llm.SwiGluOp, match.gate, match.up)


@pytest.mark.parametrize(
    "lines",
    [
        ("s = sigmoid a", "g = mul a s", "y = mul g b"),
        ("s = sigmoid a", "g = mul s b", "y = mul a g"),
        ("s = sigmoid a", "half = cast s", "w = cast half", "g = mul b a", "y = mul w g"),
        ("c = 2", "s = sigmoid a", "g = mul s c", "h = mul g b", "k = div a c", "y = mul h k"),
    ],
)
def test_order_casts_and_cancelling_constants_do_not_matter(lines):
    module = module_of(*lines)
    assert rewritten(module, Gated()) == (["llm.swiglu"], [])
    assert "%y = llm.swiglu %a, %b" in print_module(module)


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (("s = sigmoid a", "g = mul a s", "y = div g b"), "%b has the power -1, not 1"),
        (("s = sigmoid a", "g = mul a s", "h = mul g b", "y = add h s"), "%s has another user"),
        (("n = exp a", "s = sigmoid n", "g = mul a s", "y = mul g b"), "and %n in another"),
    ],
)
def test_a_near_miss_says_why_once(lines, reason):
    names, (said,) = rewritten(module_of(*lines), Gated())
    assert "llm.swiglu" not in names
    assert said.startswith("not fused: ")
    assert reason in said


@dataclass
class Noting(Rewrite):
    """Notes each match's formula for the result, and changes nothing."""

    written: object
    found: list

    def pattern(self, op, x, y, k):
        return self.written(x, y, op.number(k))

    def check(self, match):
        self.found.append(match)
        return "only looking"

    def replacement(self, build, match):
        raise AssertionError


FORMULAS = [
    lambda x, y, k: k * x * y**-0.5,
    lambda x, y, k: x - y + k,
    lambda x, y, k: k * x**2 * y,
    lambda x, y, k: (x + k) / y,
    lambda x, y, k: k * (x + 2) ** 0.5 * y,
]
KINDS = ["add", "sub", "mul", "mul", "div", "neg", "sqrt", "rsqrt"]


@st.composite
def programs(draw):
    lines, names = ["c = 2", "d = -0.5"], ["a", "b"]
    for step in range(draw(st.integers(2, 5))):
        operands, kind = [names[-1]], draw(st.sampled_from([*KINDS, "pow"]))
        if kind not in ("neg", "sqrt", "rsqrt"):
            others = ["c", "d", *(() if kind == "pow" else names)]
            operands.insert(kind == "pow" or draw(st.booleans()), draw(st.sampled_from(others)))
        lines.append(f"v{step} = {kind} {' '.join(operands)}")
        names.append(f"v{step}")
    return lines


@settings(max_examples=150)
@given(programs())
def test_whatever_matches_has_the_patterns_value(lines):
    (function,) = functions(module := module_of(*lines))
    arguments = list(np.random.RandomState(0).uniform(-2, 2, (2, 3, 4)).astype(np.float32))
    values = dict(zip(function.args, arguments, strict=True))
    run_function(function, arguments, Context(on_result=values.__setitem__))
    for formula in FORMULAS:
        rewritten(module, noting := Noting(formula, []))
        for match in noting.found:
            with np.errstate(all="ignore"):
                claimed = formula(values[match.x], values[match.y], match.k)
            is_defined = np.isfinite(true := values[match.result]) & (np.abs(true) < 1e4)
            claimed = np.broadcast_to(claimed, true.shape)
            np.testing.assert_allclose(claimed[is_defined], true[is_defined], rtol=1e-3, atol=1e-4)


def test_a_pattern_that_never_settles_is_named():
    class Restless(RewritePattern):
        def match_and_rewrite(self, op, rewriter):
            if isinstance(op, llm.AddOp):
                rewriter.replace(op, llm.AddOp.make(op.right, op.left))

    with pytest.raises(InputError, match="the pattern Restless never settles"):
        apply_patterns(module_of("y = add a b"), [Restless()])


def test_a_replacement_of_another_shape_is_refused():
    class Wrong(Gated):
        def replacement(self, build, match):
            return build(llm.SumOp, match.up, axis=1)

    with pytest.raises(InputError, match=r"the pattern Wrong failed.*its replacement has shape"):
        rewritten(module_of("s = sigmoid a", "g = mul a s", "y = mul g b"), Wrong())
