"""Estimates come from the real backend, and add up over the graphs that a step runs."""

import attrs
import pytest

import npuc
from npuc.dialects.qnn.convert import graph_of
from npuc.dialects.step.variants import graphs
from npuc.importers.model import import_model
from npuc.passes.options import CompileOptions
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.library import find_libraries
from npuc.targets.socs import find_soc
from npuc.tools.explain.sketch import sketch
from npuc.tools.speed.breakdown import breakdown, breakdown_lines, bundle_breakdown
from npuc.tools.speed.estimate import (
    BundleCosts,
    Estimator,
    estimating_soc,
    prompt_graphs,
    speed_lines,
    speed_report,
)
from npuc.tools.speed.layers import last_layers, layers_of
from tests.checkpoints import write_checkpoint
from tests.importers.families import write_case

pytestmark = pytest.mark.skipif(find_libraries() is None, reason="needs Qualcomm's libraries")
DECODE = "token_ar1_cl64_1_of_1"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("estimate")
    model = write_checkpoint(folder / "model", num_hidden_layers=8, num_attention_heads=2)
    options = {"context": 64, "chunk": 8, "verify_rows": 0, "calibration_tokens": 64}
    return npuc.compile(model, folder / "bundle", soc="SM8650", **options)


@pytest.fixture(scope="module")
def costs(bundle):
    with Estimator("SM8650") as estimator:
        yield BundleCosts(bundle, estimator)


@pytest.mark.parametrize(
    ("soc", "lender"),
    [("SM8450", "SA8540"), ("SM8650", "SA8255"), ("SM8750", "SA8797"), ("SA8255", "SA8255")],
)
def test_a_soc_borrows_the_nearest_estimator(soc, lender):
    assert estimating_soc(find_soc(soc)).name == lender


@pytest.mark.extended
def test_a_few_layers_predict_the_backends_estimate_for_all(costs):
    graph = costs.graph(DECODE)
    assert layers_of(last_layers(graph, 3)) == [5, 6, 7]
    assert layers_of(last_layers(graph, 2, skipped=5)) == [1, 2]
    with Backend("SA8255") as backend:
        assert costs(DECODE).cycles == pytest.approx(backend.estimate(graph).cycles, rel=0.1)


def test_a_sketch_streams_every_layers_weights(tmp_path):
    module = import_model(write_checkpoint(tmp_path, num_hidden_layers=3))
    sketch(module, CompileOptions.from_flags(soc="SM8650", context=64, extra_graphs=False))
    (decode,) = (graph_of(f) for f in graphs(module) if f.sym_name.data == DECODE)
    outputs = [n for n in decode.nodes if n.type == "Conv2d" and n.source.endswith("o_proj")]
    assert len({node.inputs[1].name for node in outputs}) == 3


@pytest.mark.extended
def test_unlike_layers_are_each_counted(tmp_path):
    model = write_case(
        tmp_path,
        "gemma3",
        num_hidden_layers=8,
        sliding_window_pattern=4,
        max_position_embeddings=16384,
    )
    options = CompileOptions.from_flags(soc="SA8255", context=16384, extra_graphs=False)
    sketch(module := import_model(model), options, legalize=True)
    (graph,) = (graph_of(f) for f in graphs(module) if f.sym_name.data.startswith("token"))
    with Estimator("SA8255") as estimator:
        whole = estimator.whole(graph).cycles
        assert estimator.extrapolated(graph).cycles == pytest.approx(whole, rel=0.3)


def test_an_answer_is_asked_for_once(costs, monkeypatch):
    first = costs(DECODE)
    monkeypatch.delattr(Backend, "estimate")
    with Estimator("SM8650") as again:
        assert again.extrapolated(costs.graph(DECODE)) == first


def test_a_prompt_pays_for_one_lm_head_and_its_start_for_no_cache(bundle):
    assert prompt_graphs(bundle.manifest.steps, 8) == ["prompt_ar8_cl8_1_of_1", "head_ar1_1_of_1"]
    long = prompt_graphs(bundle.manifest.steps, 48)
    assert [name.startswith("head") for name in long] == [False] * (len(long) - 1) + [True]


def test_the_report_says_whose_estimate_it_is(bundle, costs):
    report = speed_report(bundle)
    assert (report["soc"], report["borrowed"]) == ("SA8255", True)
    host = report["decode"]["host_microseconds"]
    assert host > 0
    rate = 1e6 / (costs(DECODE).microseconds + host)
    assert report["decode"]["tokens_per_s"] == pytest.approx(rate, rel=1e-3)
    first_token, decode, whose = speed_lines(report)
    assert "first token after 8 tokens of prompt" in first_token
    assert "tokens/s" in decode
    assert "estimate for SA8255, the nearest" in whose


def test_estimates_from_compiling_are_used_as_they_are(bundle, costs, monkeypatch):
    with Backend("SA8255") as backend:
        estimate = backend.estimate(last_layers(costs.graph(DECODE), 1))
    recorded = dict.fromkeys(bundle.manifest.graphs, attrs.asdict(estimate))
    manifest = attrs.evolve(bundle.manifest, soc="SA8255", reports={"estimates": recorded})
    monkeypatch.delattr(Backend, "estimate")
    report = speed_report(attrs.evolve(bundle, manifest=manifest))
    assert not report["borrowed"]
    assert report["first_token"][0]["cycles"] == 2 * estimate.cycles


def test_the_parts_add_up_to_the_graph(costs):
    report = breakdown(costs.graph(DECODE), costs.estimator)
    parts = {part["part"]: part for part in report["parts"]}
    assert sum(p["cycles"] for p in parts.values()) == pytest.approx(report["cycles"], abs=20)
    assert parts["mlp.*"]["weight_bytes"] == 8 * 3 * 64 * 128
    assert parts["lm_head"]["weight_bytes"] == 288 * 64
    assert parts["self_attn"]["io_bytes"] >= 8 * 2 * 64 * 64  # the cache, old and new


def test_a_bundles_breakdown_has_every_graph(bundle):
    text = "\n".join(breakdown_lines(bundle_breakdown(bundle)))
    assert "SM8650 has no estimator" in text
    assert all(f"{name}: " in text for name in bundle.manifest.graphs)


@pytest.mark.extended
def test_one_shard_answers_for_those_of_its_shape(tmp_path, monkeypatch):
    model = write_checkpoint(tmp_path / "model", num_hidden_layers=7)
    options = {"context": 64, "chunk": 8, "extra_graphs": False, "max_shard_size": "60kB"}
    sharded = npuc.compile(model, tmp_path / "bundle", soc="SM8650", gate=False, **options)
    names = [name for name in sharded.manifest.graphs if name.startswith("token")]
    with Estimator("SM8650") as estimator:
        asked, ask = [], estimator.extrapolated
        monkeypatch.setattr(estimator, "extrapolated", lambda g, _: asked.append(g) or ask(g))
        costs = BundleCosts(sharded, estimator)
        shared = [costs(name).cycles for name in names]
        assert len(asked) < len(names)
        assert shared == pytest.approx([ask(costs.graph(n)).cycles for n in names], rel=0.05)
