import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from npuc.dialects import qdq
from npuc.dialects.encodings import Blockwise, PerAxis
from npuc.ir import weights
from npuc.ir.text import parse_module

scales = st.floats(2.0**-40, 2.0**20, width=32)


@given(st.sampled_from(["u8", "u16"]), scales, st.integers(-255, 0), st.floats(-300, 300))
def test_a_value_gets_the_nearest_code_or_saturates(storage, scale, offset, steps):
    element = qdq.per_tensor(storage, scale, offset)
    (code,) = element.from_real(np.array([steps * scale]))
    reachable = np.clip(steps - offset, 0, np.iinfo(element.storage).max)
    assert abs(int(code) - reachable) <= 0.5001
    np.testing.assert_allclose(
        element.to_real(np.array([code])), scale * (int(code) + offset), 1e-6
    )


@given(scales, st.integers(-65535, 0))
def test_a_scale_survives_the_text_to_the_bit(scale, offset):
    element = qdq.per_tensor("u16", scale, offset)
    (function,) = parse_module(f"func.func private @f(tensor<1x{element}>)").ops
    assert function.function_type.inputs.data[0].element_type == element


def test_per_channel_codes_keep_to_their_bits():
    encoding = PerAxis(1, weights.from_array(np.array([1, 0.5], "f4")), bits=4)
    codes = qdq.QuantizedType.of("s8", encoding).from_real(np.array([[3.2, 3.2], [-20, 20]]))
    assert codes.tolist() == [[3, 6], [-8, 7]]


def test_an_lpbq_block_is_worth_its_channel_times_its_multiplier():
    channels, multipliers = np.array([0.5, 2], "f4"), np.array([[1, 4], [16, 3]], "u1")
    encoding = Blockwise(0, 2, weights.from_array(channels), weights.from_array(multipliers))
    real = qdq.QuantizedType.of("s8", encoding).to_real(np.array([[1, -7, 1, 2], [1, 0, 1, 7]]))
    assert real.tolist() == [[0.5, -3.5, 2, 4], [32, 0, 6, 42]]
