"""The table against the vendor's backend, the codes' pages, and the tool that learns the table."""

import re
from itertools import islice
from random import Random

import numpy as np
import pytest

from npuc.dialects.qnn.builder import make_node as node
from npuc.dialects.qnn.graph import Graph
from npuc.dialects.qnn.json_format import save_graph
from npuc.dialects.qnn.op_table import operation_of
from npuc.targets.htp.explain import wording
from npuc.targets.htp.explain.pages import pages
from npuc.targets.htp.explain.report import Problems, judge_for
from npuc.targets.htp.library import find_libraries
from npuc.targets.htp.reduce import shrink
from npuc.targets.htp.rules import facts
from npuc.targets.htp.rules.judge import Judge, likeness
from npuc.targets.htp.rules.table import TABLE_FILE, Condition, Entry, Rule, Table, shipped_table
from npuc.targets.socs import SURVEYED, find_soc
from npuc.tools.explain.explaining import explain
from survey import agreement
from survey.audit import audited, best_rules
from survey.changes import changes
from survey.induce import induce
from survey.learner import Learner
from survey.refute import Refuter
from survey.signatures import learn_types
from tests.targets.htp.graphs import constant, graph, inner, needs_backend, output, tensor


def random_graphs(count):
    return islice(agreement.random_graphs(shipped_table(), seed=1), count)


@pytest.mark.extended
@needs_backend
def test_the_rules_agree_with_the_backend(backends):
    asked = {find_soc(name): backends(name) for name in SURVEYED}
    trials = list(agreement.trials(shipped_table(), asked, random_graphs(200)))
    for outcome in (True, False):
        agreed = [trial.agrees for trial in trials if trial.verdict.ok is outcome]
        assert len(agreed) >= 50
        assert agreed.count(False) <= 2


def test_the_table_prints_as_it_was_read():
    assert str(shipped_table()) == TABLE_FILE.read_text(encoding="utf-8")


def test_nodes_that_are_alike_have_the_same_facts():
    seen = {}
    for drawn in random_graphs(600):
        neighbours = facts.Neighbours.of(drawn)
        for each in drawn.nodes:
            known = facts.node_facts(each, neighbours)
            assert seen.setdefault(likeness(each, neighbours), known) == known


def test_every_fact_has_words():
    for drawn in random_graphs(400):
        for each in drawn.nodes:
            for fact, value in facts.node_facts(each, facts.Neighbours()).items():
                assert "{" not in wording.clause(each, Condition(fact, "=", value))


def test_every_finding_has_a_page_and_names_its_op():
    judge = judge_for(find_soc("SM7325"))
    for drawn in random_graphs(150):
        problems = Problems(judge)
        problems.add(drawn, judge.examine(drawn), {})
        for diagnostic in (problem.diagnostic() for problem in problems.all()):
            assert diagnostic.code in pages()
            assert diagnostic.op in [each.name for each in drawn.nodes]


def examples_of(code, folder):
    page = pages()[code]
    paths = []
    for index, (kind, text) in enumerate(re.findall(r"```(mlir|json)\n(.*?)```", page, re.DOTALL)):
        paths.append(folder / f"{index}.{kind}")
        paths[-1].write_text(text)
    return re.search(r"On (\w+), this gives", page)[1], *paths


GRAPH_CODES = [code for code, page in pages().items() if "this gives" in page]


@pytest.mark.parametrize("code", GRAPH_CODES)
def test_a_page_is_right_offline(code, tmp_path):
    soc, failing, repaired = examples_of(code, tmp_path)
    assert [each.code for each in explain(failing, soc, offline=True).diagnostics] == [code]
    answer = explain(repaired, soc, offline=True)
    assert (answer.ok, answer.diagnostics) == (True, [])


@needs_backend
@pytest.mark.parametrize("code", GRAPH_CODES)
def test_the_backend_agrees_with_a_page(code, tmp_path, backends, monkeypatch):
    soc, failing, repaired = examples_of(code, tmp_path)
    shared = backends(soc)
    monkeypatch.setattr("npuc.targets.htp.backend.Backend", lambda _: shared)
    monkeypatch.setattr(type(shared), "__exit__", lambda *_: None)
    answer = explain(failing, soc)
    assert code in [each.code for each in answer.diagnostics]
    assert answer.ok is (code in ("H003", "H024", "H025"))
    assert explain(repaired, soc).ok


@needs_backend
@pytest.mark.parametrize(
    "lacking",
    [
        node("Gather", [tensor("x", "u8", (8, 8)), tensor("i", "i32", (2,))], output("u8", (2, 8))),
        node("ElementWiseNeuron", [tensor("x", "u8", (8,))], output("u8", (8,)), operation=5),
    ],
    ids=["Gather's axis", "ReluMinMax's bounds"],
)
def test_a_parameter_that_looks_optional_is_needed(lacking, backends):
    (finding,) = Judge(find_soc("SM8650")).findings(lacking)
    assert "it needs the parameter" in finding.detail
    assert backends("SM8650").check(graph(lacking)).stage == finding.stage == "validate"


def test_induction_finds_a_planted_rule():
    random = Random(0)
    samples = [
        {"rank": random.randint(1, 6), "type": random.choice("abcd"), "noise": random.choice("xy")}
        for _ in range(300)
    ]
    refused = [each for each in samples if each["rank"] >= 5 and each["type"] != "c"]
    (rule,) = induce(refused, [each for each in samples if each not in refused])
    assert list(map(str, rule)) == ["rank>=5", "type!=c"]


@needs_backend
def test_the_survey_learns_softmax_again(backends):
    asked = {find_soc(name): backends(name) for name in ("SM7325", "SM8650")}
    table = Table("", {"Softmax": Entry(learn_types("Softmax", asked))})
    assert table.entries["Softmax"].types == shipped_table().entries["Softmax"].types
    learner = Learner(table, asked, Random(0))
    for _ in range(2):
        learner.graph_round(60, ["Softmax"])
    judge, x = Judge(find_soc("SM8650"), table), tensor("x", "u16", (2, 8, 32))
    accepted = [
        judge.accepts(node("Softmax", [x], output("u16", x.dims), axis=a)) for a in (0, 1, 2)
    ]
    assert accepted == [False, False, True]


def test_changes_between_tables_are_reported():
    old, new = shipped_table(), Table.parse(str(shipped_table()))
    (where,) = (key for key in new.entries["Sigmoid"].types if not key)
    new.entries["Sigmoid"].types[where] -= {("s8", "s8")}
    new.entries["Softmax"].rules.clear()
    x = tensor("x", "u16", (8, 32))
    graphs = [Graph.of("g", [node("Softmax", [x], output("u16", x.dims), axis=0)])]
    assert list(changes(old, new, [find_soc("SM8650")], graphs)) == [
        "Sigmoid no longer takes s8 s8 on SM8650",
        "gone: [Softmax] validate, learned: last_axis=no",
    ]


def test_shrinking_keeps_only_the_ops_that_fail_together():
    ops = ["Relu"] * 9 + ["Tanh", "Gelu"] + ["Relu", "Tanh"] * 8
    values = [tensor("x", "u16", (8,)), *(inner(f"t{i}", "u16", (8,)) for i in range(len(ops)))]
    whole = Graph.of("g", [node(op, [values[i]], values[i + 1]) for i, op in enumerate(ops)])

    def fails(part):
        makers = facts.Neighbours.of(part).makers
        return any(n.type == "Gelu" and makers.get(n.inputs[0].name) == "Tanh" for n in part.nodes)

    small = shrink(whole, fails)
    assert list(map(operation_of, small.nodes)) == ["Tanh", "Gelu"]
    assert [t.name for t in (*small.inputs, *small.outputs)] == ["t8", "t10"]


def test_an_audit_drops_a_wrong_rule_and_takes_a_right_one():
    def rule(text):
        return "Softmax", Rule("finalize", (Condition.parse(text),))

    wrong, sound, right, loose = map(rule, ("rank>=4", "rank>=6", "rows>=64", "rows>=8"))
    trials = [
        *[(frozenset({wrong}), False)] * 3,
        (frozenset({sound}), False),
        *[(frozenset({right, loose}), True)] * 4,
        *[(frozenset({loose}), False)] * 3,
    ]
    assert best_rules([wrong, sound], [loose, right], trials) == [sound, right]


@needs_backend
def test_an_audit_restores_a_rule_that_was_lost(backends):
    lost = Table.parse(str(shipped_table()))
    lost.entries["Softmax"].rules.clear()
    x = tensor("x", "u16", (8, 32))
    softmax = node("Softmax", [x], output("u16", x.dims), axis=0)
    asked = {find_soc("SM8650"): backends("SM8650")}
    table = audited(lost, [shipped_table()], asked, [graph(softmax)] * 2)
    assert list(map(str, table.entries["Softmax"].rules)) == ["validate, learned: last_axis=no"]


@needs_backend
@pytest.mark.parametrize(
    ("batch", "stage"), [((1, 2), "finalize"), ((3,), "finalize"), ((2, 1), None), ((), None)]
)
def test_a_product_of_two_inputs_with_signed_heads_fails_late(batch, stage, backends):
    operands = tensor("q", "u16", (*batch, 32, 64)), tensor("k", "s16", (*batch, 64, 32))
    product = graph(node("MatMul", operands, output("u16", (*batch, 32, 32))))
    assert backends("SM8650").check(product).stage == stage
    assert Judge(find_soc("SM8650")).verdict(product).stage == stage


@needs_backend
@pytest.mark.parametrize(("axis", "stage"), [({}, "addNode"), ({"axis": 1}, None)])
def test_one_hot_needs_its_axis(axis, stage, backends):
    indices, result = tensor("i", "i32", (24,)), output("u8", (24, 8))
    hot = graph(node("OneHot", [indices], result, depth=8, **axis))
    assert backends("SM8650").check(hot).stage == stage
    assert Judge(find_soc("SM8650")).verdict(hot).stage == stage


@needs_backend
@pytest.mark.parametrize("type_name", ["f32", "f16", "u8"])
@pytest.mark.parametrize(("window", "stride"), [(7, 2), (3, 2), (4, 4), (16, 16)])
def test_the_first_layers_of_vision_models_lower(type_name, window, stride, backends):
    image = tensor("image", type_name, (1, 48, 48, 3))
    weight = constant("weight", type_name, (window, window, 3, 64))
    side = (48 - window) // stride + 1
    settings = {"stride": np.uint32([stride] * 2), "pad_amount": np.zeros((2, 2), np.uint32)}
    result = output(type_name, (1, side, side, 64))
    stem = graph(node("Conv2d", [image, weight], result, **settings))
    assert backends("SM8650").check(stem).stage is None
    assert Judge(find_soc("SM8650")).verdict(stem).stage is None


def softmax_table(*lines):
    types = [line for line in shipped_table().entries["Softmax"].lines() if "types" in line]
    return Table.parse("\n".join(["[Softmax]", *types, *lines]))


@needs_backend
@pytest.mark.parametrize(
    ("given", "verb", "left"),
    [
        ("validate, guessed: last_axis=no", "promoted", ["validate, learned: last_axis=no"]),
        ("validate, learned: last_axis=yes rank<=2 out.type=f16", "dropped", []),
    ],
)
def test_refuting_promotes_a_right_guess_and_drops_a_wrong_rule(given, verb, left, backends):
    table = softmax_table(given)
    refuter = Refuter(table, {find_soc("SM8650"): backends("SM8650")}, seed=0, patience=200)
    (_, outcome), *_ = list(refuter.revise("Softmax", ["guessed", "learned"]))
    assert (outcome.verb, list(map(str, table.entries["Softmax"].rules))) == (verb, left)


@needs_backend
def test_refuting_narrows_a_rule_that_overreaches(backends):
    table = softmax_table("validate, learned: rank>=5 out.type=u8")
    refuter = Refuter(table, {(soc := find_soc("SM8650")): backends(soc.name)}, 0, patience=200)
    assert next(iter(list(refuter.revise("Softmax", ["learned"]))))[1].verb == "narrowed"
    refused = []
    for rank in (5, 6):
        x = tensor("x", "u8", (1,) * (rank - 1) + (32,))
        found = Judge(soc, table).findings(node("Softmax", [x], output("u8", x.dims)))
        refused.append(any(finding.is_refusal for finding in found))
    assert refused == [False, True]


@pytest.mark.parametrize(
    ("basis", "ok", "code"), [("learned", False, "H031"), ("guessed", None, "H003")]
)
def test_a_guess_alone_leaves_an_op_unchecked(basis, ok, code, tmp_path, monkeypatch):
    judge = Judge(find_soc("SM8650"), softmax_table(f"validate, {basis}: last_axis=no"))
    monkeypatch.setattr("npuc.tools.explain.explaining.judge_for", lambda _: judge)
    x = tensor("x", "u16", (8, 32))
    save_graph(graph(node("Softmax", [x], output("u16", x.dims), axis=0)), tmp_path / "g.json")
    answer = explain(tmp_path / "g.json", "SM8650", offline=True)
    assert (answer.ok, [each.code for each in answer.diagnostics]) == (ok, [code])
    if find_libraries():  # the backend's refusal confirms the guess
        answer = explain(tmp_path / "g.json", "SM8650")
        assert [(each.code, each.severity) for each in answer.diagnostics] == [("H031", "error")]


def concat_of(first, second):
    parts = [tensor("a", first, (6, 20)), tensor("b", second, (6, 9))]
    return node("Concat", parts, output(first, (6, 29)), axis=1)


def product_of(type_name, batch):
    operands = [tensor("a", type_name, (2, 3, 2, 6, 32)), tensor("b", type_name, (*batch, 32, 24))]
    return node("MatMul", operands, output(type_name, (2, 3, 2, 6, 24)))


def mux_of(role):
    choices = [role(name, "u8", (16, 32)) for name in "ab"]
    return node("ElementWiseMux", [tensor("at", "i32", (1,)), *choices], output("u8", (16, 32)))


@needs_backend
@pytest.mark.parametrize(
    ("asked", "stage"),
    [
        (concat_of("u8", "u16"), None),
        (concat_of("f16", "u8"), "finalize"),
        (product_of("u16", (2, 3, 2)), None),
        (product_of("f32", (1, 3, 2)), "finalize"),
        (mux_of(constant), None),
        (mux_of(tensor), "finalize"),
    ],
    ids=["codes", "codes in floats", "five axes", "broadcast", "mux", "mux of inputs"],
)
def test_a_rule_stops_where_its_cause_does(asked, stage, backends):
    assert backends("SM8650").check(graph(asked)).stage == stage
    found = Judge(find_soc("SM8650")).findings(asked)
    assert {(f.stage, f.is_refusal) for f in found} == ({(stage, True)} if stage else set())


@needs_backend
def test_the_backend_lacks_masked_softmax_however_well_formed(backends):
    def log(mask):
        operands = [tensor("x", "u16", (1, 2, 8, 32)), tensor("mask", "u16", mask)]
        masked = node("MaskedSoftmax", operands, output("u16", (1, 2, 8, 32)), mode=0)
        return " ".join(backends("SM8650").check(graph(masked)).log)

    assert "incorrect Rank" in log((1, 1, 1, 32))
    assert "OpValidator not found" in log((1, 32))
