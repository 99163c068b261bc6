"""The gate's readings, for any steps that a bundle may have, and its reference over copies."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from npuc.dialects import llm
from npuc.dialects.step.program import Program
from npuc.importers.model import import_model
from npuc.ir.interpreter import Context
from npuc.ir.syntax import to_attribute
from npuc.tools.gate.floats import Text, float_logits
from npuc.tools.gate.schedule import schedule
from tests.checkpoints import PlainModel


def step(kind, rows, context):
    past = context - (rows if kind == "prefill" else 1)
    return Program(f"{kind}_{rows}x{context}", kind, rows, past, context, "npu", (), ())


def steps(context, chunk, verify, rungs=(), extra=True):
    chunk, lengths = min(chunk, context), [context, *(r for r in rungs if chunk < r < context)]
    shapes = [("prefill", chunk), ("decode", 1), ("verify", min(verify, context // 2))]
    found = [step(kind, rows, length) for kind, rows in shapes if rows for length in lengths]
    if extra and 4 * chunk <= context:
        found += [step("prefill", chunk, chunk), step("prefill", 2 * chunk, context)]
    return found


STEPS = st.builds(
    steps,
    st.sampled_from([2, 7, 64, 100, 1000, 1024, 1100, 4096, 32768]),
    st.sampled_from([1, 5, 16, 128]),
    st.sampled_from([0, 2, 4, 16]),
    st.sets(st.sampled_from([40, 256, 300, 2048, 8192]), max_size=3),
    st.booleans(),
)


@given(STEPS)
@example(steps(1024, 128, 16, [256]))
@example(steps(32768, 128, 16, [512, 2048, 8192]))
@example([step("verify", 32, 256), step("verify", 32, 4096)])
def test_every_step_is_read_at_both_ends_of_its_context(programs):
    readings, context = schedule(programs, 1024), max(each.context for each in programs)
    assert 1024 <= sum(each.tokens for each in readings) <= 1024 + 130 * len(programs)
    assert readings[0].length == context
    visits = [visit for reading in readings for visit in reading.visits]
    assert all(visit.count and visit.program.fits(visit.start, visit.count) for visit in visits)
    for reading in readings:
        assert reading.visits[0].start == 0
        for before, after in zip(reading.visits, reading.visits[1:], strict=False):
            assert after.start >= before.rows.stop
            assert (after.start - before.start) % before.count == 0
    for program in programs:
        own = [visit for visit in visits if visit.program is program]
        assert max(visit.rows.stop for visit in own) > program.context / 2 or context < 8
        assert min(visit.start for visit in own) < program.context / 2 or program.context < 16
        if program.kind == "prefill":
            assert max(visit.count for visit in own) == program.rows


@given(STEPS)
def test_nothing_is_copied_within_a_reach(programs):
    readings = schedule(programs, 300, reach=300)
    assert all(each.tokens == each.length <= 300 for each in readings)
    assert {v.program.name for each in readings for v in each.visits} == {p.name for p in programs}


@pytest.mark.parametrize("window", [None, 11])
def test_attention_over_copies_is_attention_over_a_longer_text(small_model, window):
    op = next(o for o in import_model(small_model).walk() if isinstance(o, llm.AttentionOp))
    op.attributes |= {"window": to_attribute(window)} if window else {}
    text = Text(range(9), sources=np.array([0, 1, *[2, 3, 4] * 5, 5, 6, 7, 8]))
    random = np.random.RandomState(0)
    operands = [random.standard_normal((9, heads, 16)).astype(np.float32) for heads in (4, 2, 2)]
    (whole,) = op.run([each[text.sources] for each in operands], Context())
    found = op.over_copies(*operands, text.copies_seen(window))
    np.testing.assert_allclose(found, whole[text.positions()], atol=1e-5)


def test_texts_read_together_give_what_each_does_alone(small_model):
    texts, plain = [Text([5, 9, 200, 7]), Text([1, 2, 3], first=2)], PlainModel(small_model)
    for text, found in zip(texts, float_logits(import_model(small_model), texts), strict=True):
        np.testing.assert_allclose(found, plain.logits(text.tokens)[text.first :], atol=1e-4)
