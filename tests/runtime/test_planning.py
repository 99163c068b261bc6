import functools
import math

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.dialects.step.program import Buffer, Instruction, Program
from npuc.runtime.planning import cheapest, plan_prefill
from npuc.targets.bundle.step_costs import step_costs


def program(kind, rows, context, target="npu"):
    past = context if target == "cpu" else context - rows
    body = (Buffer("uint16", (rows, 49152)),), (Instruction("logits", (0,)),)
    step = Program(f"{kind}_{rows}x{context}", kind, rows, past, context, target, *body)
    return attrs.evolve(step, costs=step_costs(step, [], weight_bytes=135 * 10**6))


USUAL = [
    program("prefill", 128, 1024),
    program("prefill", 128, 128),
    program("prefill", 256, 1024),
    program("decode", 1, 1024),
    program("verify", 16, 1024),
]


def names(plan):
    return [(step.name, rows) for step, rows in plan]


@pytest.mark.parametrize(
    ("cached", "count", "expected"),
    [
        (0, 100, [("prefill_128x128", 100)]),
        (0, 1024, [("prefill_256x1024", 256)] * 4),
        (500, 1, [("decode_1x1024", 1)]),
        (850, 174, [("prefill_128x1024", 46), ("prefill_128x1024", 128)]),
    ],
)
def test_the_usual_steps(cached, count, expected):
    assert names(plan_prefill(USUAL, cached, count)) == expected


def test_a_prompt_stays_on_the_npu_and_decoding_on_the_cpu():
    steps = [program("prefill", 8, 32), program("decode", 1, 32, "cpu")]
    assert names(plan_prefill(steps, 0, 9)) == [("prefill_8x32", 8), ("prefill_8x32", 1)]
    assert names(plan_prefill(steps, 30, 1)) == [("decode_1x32", 1)]
    assert cheapest(steps, 3, 1).target == "cpu"
    assert cheapest(steps, 3, 2) is None


@given(
    st.lists(st.tuples(st.integers(2, 12), st.integers(12, 24)), max_size=3),
    st.integers(0, 23),
    st.integers(1, 24),
)
def test_a_plan_fits_and_no_other_is_cheaper(shapes, cached, count):
    steps = [program("decode", 1, 24), *(program("prefill", *shape) for shape in shapes)]
    end = min(24, cached + count)

    @functools.cache
    def least(start):
        moves = ((s, n) for s in steps for n in range(1, end - start + 1) if s.fits(start, n))
        return min((s.cost(n) + least(start + n) for s, n in moves), default=0)

    at, cost = cached, 0
    for step, rows in plan_prefill(steps, cached, end - cached):
        assert step.fits(at, rows)
        at, cost = at + rows, cost + step.cost(rows)
    assert at == end
    assert math.isclose(cost, least(cached))
