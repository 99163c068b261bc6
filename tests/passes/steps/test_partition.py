"""Partitioning random graphs."""

import itertools

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.dialects.step.ops import CallOp
from npuc.dialects.step.variants import graphs, io_names, target_of
from npuc.ir import remarks
from npuc.ir.diagnostics import RefusalError
from npuc.ir.graphs import producers
from npuc.ir.interpreter import run_function
from npuc.ir.locations import module_path
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.pipeline import pass_text
from npuc.ir.rewriting import functions
from npuc.ir.text import parse_module, print_module
from npuc.passes.cpu.stages import LOWERING
from npuc.passes.steps import placement_costs
from npuc.passes.steps.marks import placeable_ops, reason_for
from npuc.targets.htp.rules.judge import Judge
from npuc.targets.htp.rules.table import Rule, Table, shipped_table

KINDS = {"sigmoid": 1, "neg": 1, "add": 2, "sub": 2, "swiglu": 2}


@st.composite
def pinned_graphs(draw, most_ops, sizes=("2x8",)):
    """A function's text, and a target for some of its ops' modules: at least one is the CPU."""
    type_, lines, unread = f"tensor<{draw(st.sampled_from(sizes))}xf32>", [], []
    count = draw(st.integers(2, most_ops))
    for number in range(1, count + 1):
        kind = draw(st.sampled_from(list(KINDS)))
        operands = [f"%v{draw(st.integers(0, number - 1))}" for _ in range(KINDS[kind])]
        lines.append(f'%v{number} = llm.{kind} {", ".join(operands)} : {type_} loc("op{number}")')
        unread = [*(name for name in unread if name not in operands), f"%v{number}"]
    types = ", ".join([type_] * len(unread))
    lines.append(f"func.return {', '.join(unread)} : {types}")
    modules = st.sampled_from([f"op{number}" for number in range(1, count + 1)])
    pins = draw(st.dictionaries(modules, st.sampled_from(["cpu", "npu"]), max_size=count))
    body = "\n".join(lines)
    return f"func.func @f(%v0: {type_}) -> ({types}) {{\n{body}\n}}", pins | {draw(modules): "cpu"}


def partitioned(text, pins):
    module = parse_module(text)
    run_pipeline(module, pass_text("partition", pin=tuple(map("=".join, pins.items()))))
    return module


def main_of(module):
    return next(f for f in functions(module) if f.sym_name.data == "f")


@given(pinned_graphs(most_ops=25))
def test_regions_form_no_cycle_obey_the_pins_and_compute_the_same(graph):
    text, pins = graph
    module = partitioned(text, pins)
    assert all(op.attributes["why"].data == reason_for(op) for op in placeable_ops(main_of(module)))
    run_pipeline(module, "outline,assign-io")

    calls = [op for op in main_of(module).body.ops if isinstance(op, CallOp)]
    flows = nx.DiGraph((source, call) for call in calls for source in producers(call))
    assert nx.is_directed_acyclic_graph(flows)
    assert all(calls.index(source) < calls.index(call) for source, call in flows.edges)
    assert len(placeable_ops(main_of(module))) == 0
    for region in graphs(module):
        inputs, outputs = io_names(region)
        assert len({*inputs, *outputs}) == len(inputs) + len(outputs)
        for op in placeable_ops(region):
            if op.name != "llm.reshape":
                assert pins.get(module_path(op), target_of(region)) == target_of(region)

    run_pipeline(module, ",".join(LOWERING))
    x = [np.random.default_rng(0).normal(size=(2, 8)).astype(np.float32)]
    ours = run_function(main_of(parse_module(print_module(module))), x)
    np.testing.assert_allclose(ours, run_function(main_of(parse_module(text)), x), 1e-5, 1e-6)


@given(pinned_graphs(most_ops=8, sizes=("2x8", "256x1024")))
def test_no_placement_that_obeys_the_pins_costs_less(graph):
    text, pins = graph
    ops = placeable_ops(main_of(partitioned(text, pins)))
    choices = [[pins[path]] if (path := module_path(op)) in pins else ["cpu", "npu"] for op in ops]
    every_cost = (
        placement_costs.total_cost(dict(zip(ops, targets, strict=True)))
        for targets in itertools.product(*choices)
    )
    assert placement_costs.total_cost({op: target_of(op) for op in ops}) == min(every_cost)


# SM8635 has no float unit. SM8650 has one.
FLOAT_ISLAND = """
!codes = !qdq.q<u16, scale 0.001, offset -32768>
func.func @f(%x: tensor<4x8x!codes>) -> tensor<4x8x!codes> {
  %first = llm.add %x, %x : tensor<4x8x!codes>
  %real = qdq.dequantize %first : tensor<4x8xf32>
  %a = llm.exp %real : tensor<4x8xf32> loc("layers.0.act")
  %b = llm.exp %a : tensor<4x8xf32> loc("layers.1.act")
  %codes = qdq.quantize %b : tensor<4x8x!codes>
  %w = llm.weight values("int8", [[1, 2, 3, 4, 5, 6, 7, 8]])
    : tensor<1x8x!qdq.q<s8, axis 0, scales [0.01]>>
  %gate = llm.linear %codes, %w : tensor<4x1x!codes>
  %y = llm.mul %codes, %gate : tensor<4x8x!codes>
  func.return %y : tensor<4x8x!codes>
}
"""


def warnings_of(module, pipeline):
    found = []
    with remarks.receiving(found.append):
        run_pipeline(module, pipeline)
    return [each.render() for each in found if each.severity == "warning"]


def test_an_op_that_the_soc_cannot_run_goes_to_the_cpu_with_one_warning():
    module = parse_module(FLOAT_ISLAND)
    warnings = warnings_of(module, "partition{soc=SM8635}")
    (warning,) = (text for text in warnings if "llm.exp" in text)
    assert "SM8635 (HTP v73) cannot run llm.exp; it will run on the CPU" in warning
    assert "<stdin>:6:3, and 1 more" in warning
    placed = {op.name: op for op in placeable_ops(main_of(module))}
    assert reason_for(placed["llm.exp"]).startswith("the NPU refuses it: ")
    assert [target_of(placed[name]) for name in ("llm.exp", "llm.linear")] == ["cpu", "npu"]
    rest = ["outline", *LOWERING, "lower-to-qnn", "legalize{soc=SM8635}"]
    run_pipeline(module, ",".join(rest))


@pytest.mark.parametrize(
    "options",
    ["soc=SM8650 strict=true", 'soc=SM8635 pin="exp=cpu","dequantize=cpu","quantize=cpu"'],
)
def test_no_warning_where_the_soc_can_run_it_or_the_user_pinned_it(options):
    assert warnings_of(parse_module(FLOAT_ISLAND), f"partition{{{options}}}") == []


@pytest.mark.parametrize(
    ("option", "cause"),
    [("strict=true", "cannot run llm.exp"), ('pin="exp=npu"', "and it is pinned by exp=npu")],
)
def test_strict_or_a_pin_to_the_npu_stops_instead(option, cause):
    with pytest.raises(RefusalError, match=cause):
        run_pipeline(parse_module(FLOAT_ISLAND), f"partition{{soc=SM8635 {option}}}")


@pytest.mark.parametrize(
    ("option", "target"), [("", "cpu"), ("strict=true", "npu"), ('pin="exp=npu"', "npu")]
)
def test_a_guess_moves_an_op_but_stops_nothing(option, target, monkeypatch):
    table = Table.parse(str(shipped_table()))
    table.entries["ElementWiseExp"].rules = [Rule("finalize", (), "guessed")]
    for user in ("refusals", "legalize"):
        monkeypatch.setattr(f"npuc.passes.htp.{user}.judge_for", lambda soc: Judge(soc, table))
    module = parse_module(FLOAT_ISLAND)
    rest = ",".join(["outline", *LOWERING, "lower-to-qnn", "legalize{soc=SM8650}"])
    warnings = warnings_of(module, f"partition{{soc=SM8650 {option}}},{rest}")
    expected = "may not run llm.exp" if target == "cpu" else "Exp is unchecked"
    assert {expected in warning for warning in warnings} == {True}, warnings
    assert ("qnn.exp" in print_module(module)) == (target == "npu")
