import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.dialects.qnn.graph import Role
from npuc.ir.diagnostics import InputError
from npuc.runtime.executors import graph_loader
from npuc.runtime.saturation import Saturation
from npuc.runtime.twin import Twin, run_graph
from npuc.runtime.twin.instructions import INSTRUCTION, Op
from npuc.runtime.twin.lowering import Shared
from npuc.runtime.twin.program import Plan
from npuc.targets.bundle.manifest import Bundle
from tests.dialects.qnn.nodes import (
    activation,
    graph_of,
    node,
    random_codes,
    real_values,
    result,
    weights,
)
from tests.runtime.twin.cases import Maker, attention, in_numpy, makers, tangle


def projection(kind, rows, outputs=300, inputs=256):
    weight, real = weights(kind, outputs, inputs, np.random.default_rng(0))
    x, y = activation("x", (rows, inputs), -3, 5), result((rows, outputs), -8, 8)
    return graph_of(node("FullyConnected", [x, weight], [y])), real


@pytest.mark.parametrize("kind", ["w8", "w4", "lpbq"])
def test_a_product_gives_the_nearest_code(kind):
    graph, real = projection(kind, rows=3)
    x = random_codes(graph.inputs[0], np.random.default_rng(1))
    y = real_values(graph.outputs[0], run_graph(graph, {"x": x})["y"])
    error = y - real_values(graph.inputs[0], x) @ real.T
    assert np.abs(error).max() <= 0.501 * graph.outputs[0].encoding.scale


@given(st.sampled_from(["w8", "lpbq"]), st.integers(2, 40), st.sampled_from([69, 75]))
def test_a_row_does_not_depend_on_the_rows_beside_it(kind, rows, version):
    (together, _), (alone, _) = projection(kind, rows), projection(kind, 1)
    x = random_codes(together.inputs[0], np.random.default_rng(rows))
    last = run_graph(alone, {"x": x[-1:]}, version)["y"]
    assert (run_graph(together, {"x": x}, version)["y"][-1:] == last).all()


def test_dead_values_are_freed():
    dims = (256, 256)
    chain = [activation(f"t{i}", dims, role=Role.INNER) for i in range(100)]
    chain = [activation("x", dims), *chain, result(dims)]
    graph = graph_of(*(node("Relu", [a], [b]) for a, b in itertools.pairwise(chain)))
    x = random_codes(chain[0], np.random.default_rng(0))
    tracemalloc.start()
    Twin(lambda _: graph, threads=1).run("graph", {"x": x})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20 * x.nbytes


def test_a_graph_is_loaded_once_and_only_when_run():
    graph, loaded = projection("w8", 1)[0], []
    twin = Twin(lambda name: loaded.append(name) or graph)
    assert loaded == []
    for _ in range(2):
        twin.run("decode", {"x": np.zeros((1, 256), np.uint16)})
    assert loaded == ["decode"]


def test_a_wrong_input_is_named():
    with pytest.raises(InputError, match=r"takes x as uint16\[1, 256\], and was given float32"):
        run_graph(projection("w8", 1)[0], {"x": np.zeros((1, 256), np.float32)})


def test_an_unknown_op_is_named():
    graph = graph_of(node("Lstm", [activation("x", (2,))], [result((2,))]))
    with pytest.raises(InputError, match=r"no semantics for qti\.aisw's Lstm"):
        run_graph(graph, {"x": np.zeros(2, np.uint16)})


def test_a_node_whose_shapes_disagree_is_named_before_any_memory_is_touched():
    a, b = activation("a", (2, 8)), activation("b", (9, 4))
    inputs = {"a": np.zeros((2, 8), np.uint16), "b": np.zeros((9, 4), np.uint16)}
    for op_type, params in (("MatMul", {}), ("ElementWiseAdd", {}), ("Concat", {"axis": 0})):
        graph = graph_of(node(op_type, [a, b], [result((2, 4))], **params))
        with pytest.raises(InputError, match=f"cannot simulate {op_type}_y"):
            run_graph(graph, inputs)


@given(makers)
def test_nodes_in_c_and_in_numpy_share_the_arena(make):
    graph, inputs, version = tangle(make)
    others = {tensor.name: make.codes(tensor) for tensor in graph.inputs}
    twin = Twin(lambda _: graph, version, 3)
    calls = [inputs, others] if graph.inputs[0].size < 100 else [inputs]
    for given_codes, found in zip(calls, twin.run_many("graph", calls), strict=True):
        expected = in_numpy(graph, given_codes, version)
        assert all((codes == expected[name]).all() for name, codes in found.items())


@given(st.sampled_from([tangle, attention]), makers)
def test_an_observer_sees_every_node_in_order_and_may_keep_what_it_sees(kind, make):
    (graph, inputs, version), seen = kind(make), []
    twin = Twin(lambda _: graph, version)
    twin.run("graph", inputs)
    twin.observer = lambda *told: seen.append(told)
    twin.run("graph", inputs)
    assert [told[0] for told in seen] == list(graph.nodes)
    expected = in_numpy(graph, inputs, version)
    for each, reads, writes in seen:
        for tensor, codes in zip((*each.inputs, *each.outputs), (*reads, *writes), strict=True):
            np.testing.assert_array_equal(codes, expected[tensor.name], strict=True)


@pytest.mark.parametrize("kind", [tangle, attention])
def test_saturation_is_counted_as_if_every_node_had_been_seen(kind):
    shares = []
    for seed in range(8):
        graph, inputs, version = kind(Maker(seed))
        twin, every = Twin({"graph": graph}.__getitem__, version), Saturation()
        twin.observer, values = Saturation(), in_numpy(graph, inputs, version)
        for _ in range(2):
            twin.run("graph", inputs)
            every.ran(graph, 1)
            for each in graph.nodes:
                every(each, *([values[t.name] for t in ts] for ts in (each.inputs, each.outputs)))
        assert twin.observer.report(100) == every.report(100)
        shares.append(every.report().share)
    assert max(shares) > 0.01


def test_a_compiled_model_runs_in_c_and_every_head_skips_hidden_entries(small_bundle):
    bundle = Bundle.open(small_bundle)
    for graph in map(graph_loader(bundle), bundle.manifest.graphs):
        plan = Plan(graph, Shared(75), 1, None)
        assert {each.type for each in plan.in_numpy} <= {"Gather"}
        ops = [INSTRUCTION.unpack(each)[0] for each in plan.schedule.instructions]
        assert ops.count(Op.ATTENTION) == sum(each.type == "Softmax" for each in graph.nodes)
