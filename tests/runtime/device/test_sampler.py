"""The library's sampler, which works on codes, against NumPy's, which sorts real numbers."""

import ctypes

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuc.dialects.encodings import PerTensor
from npuc.dialects.step.program import Buffer
from npuc.runtime.device.build import SOURCES
from npuc.runtime.sampling import Sampling
from npuc.targets.cpu.build import Compiler
from tests.runtime.device.stand_ins import HERE
from tests.runtime.plain_sampler import PlainSampler

ROWS = 6
ENCODINGS = {  # in the order of the C's Dtype
    "float32": None,
    "float16": None,
    "uint8": PerTensor(0.25, -100),
    "uint16": PerTensor(0.0011, -27000),
    "int8": PerTensor(0.25, 0),
    "int16": PerTensor(0.0009, 0),
}
CANDIDATE = np.dtype([("token", "i4"), ("logit", "f4"), ("weight", "f8")])


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    library = tmp_path_factory.mktemp("sampler") / "sampler.so"
    parts = ["tasks/sampler", "core/logits", "core/buffer", "text/chars"]
    sources = [*(SOURCES / f"{name}.c" for name in parts), *SOURCES.glob("system/*.c")]
    flags = ("-O2", "-ffp-contract=off", "-shared", "-fPIC", "-I", SOURCES)
    flags += ("-I", SOURCES.parents[1] / "targets/cpu", "-pthread")
    Compiler.of_host().write(library, *flags, HERE / "sampler_driver.c", *sources, "-lm")
    sample_rows = ctypes.CDLL(str(library)).sample_rows
    kinds = {"p": ctypes.c_void_p, "i": ctypes.c_int, "f": ctypes.c_float, "d": ctypes.c_double}
    kinds["q"] = ctypes.c_uint64
    sample_rows.argtypes = [kinds[letter] for letter in "piiffiididdqpipp"]

    def sample(codes, sampling, changes, allowed):
        tokens = np.zeros(ROWS, "i4")
        bits = np.packbits(np.pad(allowed, (0, 32)), bitorder="little")
        encoding = ENCODINGS[codes.dtype.name]
        sample_rows(
            *(codes.ctypes.data, [*ENCODINGS].index(codes.dtype.name), codes.itemsize),
            *((encoding.scale, encoding.offset) if encoding else (0, 0)),
            *(*codes.shape, sampling.temperature, sampling.top_k, sampling.top_p),
            *(sampling.min_p, sampling.seed, changes.ctypes.data, len(changes)),
            *(None if allowed.all() else bits.ctypes.data, tokens.ctypes.data),
        )
        return tokens.tolist()

    return sample


@settings(max_examples=300)
@given(
    dtype=st.sampled_from(["uint16", "uint16", *ENCODINGS]),
    vocabulary=st.sampled_from([1, 63, 64, 65, 1000, 1000, 9001, 9001, 151_936]),
    spread=st.sampled_from([0, 0.003, 2.5, 2.5, 30]),
    changed=st.sampled_from([0, 0, 3, 200]),
    share_allowed=st.sampled_from([1, 1, 0.999, 0.01]),
    sampling=st.builds(
        Sampling,
        temperature=st.sampled_from([0, 1e-30, 0.01, 0.7, 1, 4, 1e30]),
        top_k=st.sampled_from([0, 0, 1, 5, 40, 700, 50_000]),
        top_p=st.sampled_from([1, 1, 0.999, 0.9, 0.5, 0.01]),
        min_p=st.sampled_from([0, 0, 1e-9, 0.05, 1]),
        seed=st.integers(0, 2**64 - 1),
    ),
)
def test_it_draws_numpys_tokens(
    native, dtype, vocabulary, spread, changed, share_allowed, sampling
):
    random, buffer = np.random.default_rng(sampling.seed), Buffer(dtype, (), ENCODINGS[dtype])
    codes = buffer.holding(
        random.normal(random.normal(0, 4, (ROWS, 1)), spread, (ROWS, vocabulary))
    )
    changes = np.zeros(min(changed, vocabulary), CANDIDATE)
    changes["token"] = np.sort(random.choice(vocabulary, len(changes), replace=False))
    changes["logit"] = random.normal(0, 8, len(changes))
    allowed = random.random(vocabulary) < share_allowed
    allowed[random.integers(vocabulary)] = True

    reals = buffer.real(codes)
    reals[:, changes["token"]] = changes["logit"]
    reals[:, ~allowed] = -np.inf
    assert native(codes, sampling, changes, allowed) == [*map(PlainSampler(sampling), reals)]
