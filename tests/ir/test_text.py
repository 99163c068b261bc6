import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuc.dialects import llm
from npuc.ir.diagnostics import InputError
from npuc.ir.locations import module_path
from npuc.ir.text import load_module, parse_module, print_module, save_module
from npuc.ir.verify import verify
from npuc.tools.opt.results import Results
from npuc.tools.opt.testing import assert_same_results
from tests.ir.modules import modules

FLOAT_PASSES = [
    *("fuse-rmsnorm", "decompose-rmsnorm", "expand-ops", "name-tensors", "clean-up", "fold-norms"),
    *("rotate-residual", "rotate-values", "canonicalize", "cse", "dce"),
]
SLIPS = st.sampled_from(
    [*'%@#!"\\(){}[]<>,:=?x-.0\n', "", "f16", "i1", "-1", "1e999", "9" * 30, "tensor", "é", "^bb0:"]
)


def test_generated_modules_survive_text_in_both_forms():
    seen = set()

    @settings(max_examples=60)
    @given(modules(quantized=True))
    def survives(sample):
        module = sample.module
        verify(module)
        seen.update(op.name for op in module.walk())
        for generic in (False, True):
            text = print_module(module, generic)
            again = parse_module(text)
            assert again.is_structurally_equivalent(module)
            assert [*map(module_path, again.walk())] == [*map(module_path, module.walk())]
            assert print_module(again, generic) == text

    survives()
    # The tests that cut the compile pipeline cover the ops that only its passes make.
    assert len(seen & {op.name for op in llm.DIALECT.operations}) >= 25
    assert {"qdq.quantize", "qdq.convert", "qdq.dequantize"} <= seen


@pytest.mark.extended
@settings(max_examples=60)
@given(modules(), st.permutations(FLOAT_PASSES))
def test_each_float_pass_keeps_the_results(sample, passes):
    assert_same_results(sample.module, ",".join(passes))


@pytest.mark.extended
@settings(max_examples=30)
@given(
    modules(quantized=True),
    st.booleans(),
    st.randoms(use_true_random=True),
    st.lists(SLIPS, min_size=8),
)
def test_damaged_text_parses_or_gets_a_located_error(sample, generic, random, slips):
    words = re.findall(r"\w+|\W", print_module(sample.module, generic))
    for slip in slips:
        damaged, at = list(words), random.randrange(len(words))
        damaged[at : at + random.choice([0, 1, 1, 3])] = random.choice([slip, random.choice(words)])
        try:
            parsed = parse_module("".join(damaged), name="damaged.mlir")
        except InputError as error:
            places = [(each.place or "", each.excerpt) for each in error.diagnostics]
        else:
            assert parse_module(print_module(parsed)).is_structurally_equivalent(parsed)
            continue
        assert all(re.fullmatch(r"damaged.mlir:\d+:\d+", place) and line for place, line in places)


def test_an_error_shows_its_file_line_column_and_remedy(tmp_path):
    path = tmp_path / "slip.mlir"
    path.write_bytes(
        b"\xef\xbb\xbffunc.func @f(%x: tensor<8xf32>) -> tensor<8xf32> {\r\n"
        b"  %y = llm.rmsnorm %x {epsilon = 1e-5} : tensor<8xf32>\r\n"
    )
    with pytest.raises(InputError) as caught:
        load_module(path)
    assert str(caught.value) == (
        "error: unknown op 'llm.rmsnorm'\n"
        f"  --> {path}:2:8\n"
        "   |    %y = llm.rmsnorm %x {epsilon = 1e-5} : tensor<8xf32>\n"
        "   |         ^^^^^^^^^^^\n"
        "   = help: did you mean 'llm.rms_norm'?"
    )


def doubling(definition):
    lines = (f"#a{n + 1} = {definition.format(f'#a{n}')}" for n in range(200))
    return "\n".join(["#a0 = 1", *lines, "builtin.module attributes {a = #a200} {}"])


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("builtin.module {" * 100_000, "nested past the limit of 64"),
        ("%w = llm.weight " + "add(" * 100_000, "nested past the limit of 64"),
        (doubling("[{0}, {0}]"), "expand past the limit"),
        (doubling("[{0}]"), "expand past the limit"),
        ("%w = llm.weight 1.0 : tensor<1000000x1000000xf32>", "limit of 68719476736 elements"),
        (f"%w = llm.weight 1.0 : tensor<{'1x' * 17}f32>", "limit of 16 axes"),
        ("builtin.module attributes {a = dense<1.0> : tensor<9999999999xf32>} {}", "limited to"),
        ("builtin.module attributes {a = 1 : i99999999999} {}", "cannot be this wide"),
        ("builtin.module attributes {a = dense<1> : tensor<2xi99999999999>} {}", "this wide"),
        ('%w = llm.weight stored("' + "a" * 1000, "not closed"),
        ("\x1b[1mfunc.func", r"U\+001B \(a control character\)"),
        ("%w = llm.weight 1e999 : tensor<f32>", "too large"),
        (f"%w = llm.weight {'9' * 100_000} : tensor<f32>", "malformed"),
    ],
    ids=lambda value: value[:20],
)
def test_hostile_text_is_refused(text, named):
    with pytest.raises(InputError, match=named):
        parse_module(text)


@settings(max_examples=5)
@given(modules())
def test_saved_ir_outlives_the_cache(tmp_path_factory, sample):
    module = sample.module
    folder, expected = tmp_path_factory.mktemp("saved"), Results.of(module)
    save_module(module, folder / "module.mlir")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPUC_CACHE", str(folder / "empty"))
        assert Results.of(load_module(folder / "module.mlir")).change_from(expected)[0] == 0
