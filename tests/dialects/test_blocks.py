import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.dialects import blocks
from npuc.ir import weights
from npuc.ir.diagnostics import InputError

FORMATS = pytest.mark.parametrize("format", blocks.FORMATS)


def gguf_type(format):
    return gguf.GGMLQuantizationType[format.upper()]


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(0, 0.1, shape).astype(np.float32)


@FORMATS
def test_gguf_reads_our_blocks_and_we_read_its(format):
    matrix = normal(0, 5, 96)
    for packed in (blocks.to_blocks(matrix, format), gguf.quantize(matrix, gguf_type(format))):
        expected = gguf.dequantize(packed, gguf_type(format))
        np.testing.assert_array_equal(blocks.from_blocks(packed, format, 96), expected)
        np.testing.assert_array_equal(blocks.encode(*blocks.decode(packed, format), format), packed)


@pytest.mark.parametrize(("format", "share"), [("q8_0", 0.85), ("q4_0", 0.92)])
def test_the_scale_search_errs_less_than_llama_cpps_rounding(format, share):
    matrix = normal(1, 64, 256)
    ours = blocks.from_blocks(blocks.to_blocks(matrix, format), format, 256)
    theirs = gguf.dequantize(gguf.quantize(matrix, gguf_type(format)), gguf_type(format))
    assert np.square(ours - matrix).sum() < share * np.square(theirs - matrix).sum()


@FORMATS
@given(rows=st.integers(1, 5), width=st.integers(1, 100), size=st.sampled_from([0, 1e-2, 1, 1e4]))
def test_any_width_rounds_to_within_a_step(format, rows, width, size):
    matrix = normal(width, rows, width) * size
    restored = blocks.from_blocks(blocks.to_blocks(matrix, format), format, width)
    step = np.abs(matrix).max() / blocks.FORMATS[format].highest
    np.testing.assert_allclose(restored, matrix, rtol=0, atol=1.01 * step)


def test_nan_is_refused():
    broken = weights.Weight("full", ((2, 32), float("nan")))
    with pytest.raises(InputError, match="NaN"):
        blocks.rounded(broken, "q8_0", 32).read()
