import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.dialects.hadamard import rotate


def matrix(size):
    return rotate(np.eye(size, dtype=np.float32), 1, size)


@pytest.mark.parametrize("size", [64, 128, 576, 896, 960, 1536])
def test_the_widths_of_real_models_get_a_true_hadamard_matrix(size):
    rotation = matrix(size)
    np.testing.assert_allclose(np.abs(rotation), size**-0.5, rtol=1e-5)
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(size), atol=1e-5)


@given(st.integers(1, 200))
def test_any_size_gets_a_rotation_that_spreads_each_channel(size):
    rotation = matrix(size)
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(size), atol=1e-5)
    assert np.abs(rotation).max() <= 2.001 * size**-0.5


@given(st.sampled_from([4, 12, 72, 130]), st.integers(1, 3), st.integers(1, 5))
def test_either_axis_applies_the_same_matrix_to_each_run(size, runs, rows):
    values = np.random.default_rng(size).normal(size=(rows, runs * size)).astype(np.float32)
    expected = values @ np.kron(np.eye(runs), matrix(size))
    np.testing.assert_allclose(rotate(values, 1, size), expected, atol=1e-5)
    np.testing.assert_allclose(rotate(values.T, 0, size), expected.T, atol=1e-5)
