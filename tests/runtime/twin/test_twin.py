import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.dialects.qnn.graph import Role
from npuc.ir.diagnostics import InputError
from npuc.runtime.twin import Twin, run_graph
from tests.dialects.qnn.nodes import (
    activation,
    graph_of,
    node,
    random_codes,
    real_values,
    result,
    weights,
)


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
