"""Genie's configuration. tests/runtime/device runs whole bundles under libGenie.so."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.importers.config import as_float32_tuple, plain_frequencies
from npuc.targets import genie
from tests.checkpoints import write_checkpoint
from tests.commands import SMALL, refusal, succeeds


def as_genie_computes(encoding):
    """From settings that have been through JSON, with theta cut to an integer as Genie cuts it."""
    encoding = json.loads(json.dumps(encoding))
    pairs, scaling = encoding["rope-dim"], encoding.get("rope-scaling", {"short-factor": 1})
    return np.int32(encoding["rope-theta"]) ** -(np.arange(pairs) / pairs) / scaling["short-factor"]


@pytest.mark.parametrize("theta", [10_000, 100_000, 130_000, 500_000, 1_000_000, 5_000_000])
@pytest.mark.parametrize("size", [16, 64, 128])
def test_plain_rope_is_given_by_its_theta(theta, size):
    frequencies = as_float32_tuple(plain_frequencies(theta, size))
    expected = {"type": "rope", "rope-dim": size // 2, "rope-theta": theta}
    assert genie.positional_encoding(frequencies, 1024) == expected


@given(
    theta=st.floats(0.5, 1e12),
    divisors=st.lists(st.sampled_from([1, 1, 3.7, 8, 32]), min_size=1, max_size=64),
)
def test_any_frequencies_survive(theta, divisors):
    frequencies = as_float32_tuple(plain_frequencies(theta, 2 * len(divisors)) / divisors)
    got = as_genie_computes(genie.positional_encoding(frequencies, 1024))
    np.testing.assert_allclose(got, frequencies, rtol=4e-7)


@pytest.mark.extended
def test_what_genie_cannot_run_is_refused_and_nothing_is_written(small_model, tmp_path):
    words = (*SMALL, "--runtime=genie", "--calibration-tokens=256", "-o", tmp_path / "bundle")
    pipeline = succeeds("compile", *words, "--print-pipeline").out.strip()
    plain = pipeline.replace("assign-io", "assign-io{convention=plain}")
    said = refusal("compile", small_model, f"--pipeline={plain}", *words[-2:], status=1)
    assert "Genie cannot run this model: its graphs' inputs are not named" in said
    bare = write_checkpoint(tmp_path / "bare")
    for path in bare.glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in refusal("compile", bare, *words)
    assert not (tmp_path / "bundle").exists()
