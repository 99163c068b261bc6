"""Running an entry that reads whole texts: here, in the runner, and on the emulator."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npuc
from npuc.dialects.model import ports
from npuc.dialects.step.simulate import Simulation
from npuc.importers.model import import_model
from npuc.ir import progress
from npuc.runtime import samples as sampling
from npuc.runtime.library import Library
from tests.encoders import write_embedder, write_reranker

WRITERS = {"embed": functools.partial(write_embedder, dense=32), "rerank": write_reranker}
MODES = {
    "cpu": {"mode": "cpu", "quant": "f32"},
    "hybrid": {"soc": "SM8650", "calibration_tokens": 512, "share_weights": False},
}


def samples_of(lengths):
    random = np.random.RandomState(len(lengths))
    return [
        {"tokens": random.randint(97, 123, n), "token_types": np.arange(n) > n / 2} for n in lengths
    ]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    @functools.cache
    def of(name, mode="cpu"):
        model = WRITERS[name]((folder := tmp_path_factory.mktemp(name)) / "model")
        bundle = npuc.compile(model, folder / "bundle", length=(16, 64), gate=False, **MODES[mode])
        simulation, (entry,) = Simulation(import_model(model)), bundle.manifest.entries

        def exact(samples):
            texts = (ports.Text(each["tokens"], [*each["token_types"]]) for each in samples)
            return [entry.outputs[0].finished(simulation.read(name, text)) for text in texts]

        return bundle, exact

    return of


@pytest.mark.parametrize("name", WRITERS)
@given(lengths=st.lists(st.integers(1, 9) | st.integers(1, 64), min_size=1, max_size=5))
def test_a_text_gives_the_float_models_result_whatever_shares_its_step(compiled, name, lengths):
    (bundle, exact), samples = compiled(name), samples_of(lengths)
    with Library(bundle, threads=1) as library:
        np.testing.assert_allclose(library.run(name, samples), exact(samples), atol=2e-3)


def test_the_runner_gives_the_same_results_in_any_number_of_requests(compiled, monkeypatch):
    (bundle, _), samples, seen = compiled("embed"), samples_of([5, 64, 3, 30, 1]), []
    listener = progress.Listener()
    listener.advanced = lambda done, total: seen.append((done, total))
    with Library(bundle, threads=1) as library, npuc.Model(bundle, "npu", 1) as device:
        expected = library.run("embed", samples)
        monkeypatch.setattr(sampling, "_TOKENS_A_PART", 20)
        with progress.listening(listener):
            np.testing.assert_allclose(device._runtime.run("embed", samples), expected, atol=1e-6)
        assert device._runtime.run("embed", []).shape == (0, 32)
    assert (seen, seen[-1]) == (sorted(seen), (5, 5))


@pytest.mark.parametrize(
    ("entry", "sample", "cause"),
    [
        ("embd", {"tokens": [1]}, "did you mean 'embed'"),
        ("embed", {"tokens": []}, "a text has no tokens"),
        ("embed", {"tokens": [1] * 65}, "65 tokens, but the model takes 64"),
        ("embed", {"tokens": [9999]}, "token 9999 is not among"),
        ("rerank", {"tokens": [1], "token_types": [2]}, "token type 2 is not among"),
        ("embed", {"tokens": [1], "token_types": [0, 0]}, "1 tokens, but 2 token types"),
        ("embed", {"tokens": [1], "pixels": [0]}, "the field 'pixels'"),
    ],
)
def test_a_bad_sample_is_refused(compiled, entry, sample, cause):
    bundle, _ = compiled(entry if entry in WRITERS else "embed")
    with Library(bundle) as library, pytest.raises(npuc.InputError, match=cause):
        library.run(entry, [{"tokens": [1]}, sample])


@pytest.mark.extended
def test_on_the_npu_short_texts_share_a_step_or_take_a_short_one(compiled):
    (bundle, exact), samples, sizes = compiled("embed", "hybrid"), samples_of([20, 21, 22, 9]), []
    with npuc.Model(bundle) as model:
        twin = model._runtime.npu
        twin.run = lambda graph, x, run=twin.run: sizes.append(graph) or run(graph, x)
        here = model._runtime.run("embed", samples)
    short, long = (step.graphs()[0] for step in sorted(bundle.manifest.steps, key=lambda s: s.rows))
    assert (sizes.count(short), sizes.count(long)) == (1, 1)
    assert np.sum(here * exact(samples), axis=1).min() > 0.995
    for native in (False, True):
        with npuc.Model(bundle, "emulator", native=native) as model:
            assert np.sum(model._runtime.run("embed", samples) * here, axis=1).min() > 0.999
