import re
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from npuc.ir.diagnostics import InputError
from npuc.ir.weights import from_array
from npuc.targets.cpu import folder
from npuc.targets.cpu.build import CACHE_VARIABLE, Compiler
from tests.targets.cpu.cases import function, t
from tests.targets.cpu.native import Native

CHAIN = """
func.func @f(%x: tensor<4x16xf32>) -> tensor<4x16xf32> attributes {cpu.arena = 512} {
  %a = cpu.add %x, %x {at = [0]} : tensor<4x16xf32>
  %b = cpu.add %a, %a {at = [256]} : tensor<4x16xf32>
  %y = cpu.add %a, %b : tensor<4x16xf32>
  func.return %y : tensor<4x16xf32>
}
"""
ONES = [np.ones((4, 16), np.float32)]
AS_WRITTEN = ["place-on-cpu"]


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_gguf_blocks_reach_the_kernels_unchanged(tmp_path, format):
    kind = gguf.GGMLQuantizationType[format.upper()]
    packed = gguf.quantize(np.random.default_rng(0).normal(size=(1100, 64)).astype("f"), kind)
    (blob,) = from_array(packed).blob_names()
    text = function(
        "f",
        {"tokens": t(1100, element="i32")},
        f'%w = llm.weight from_blocks(blob("{blob}"), "{format}", 64) : {t(1100, 64)}',
        f"%y = llm.embedding %w, %tokens : {t(1100, 64)}",
    )
    native = Native(text, tmp_path)
    with native.executor() as executor:
        (table,) = native.run(executor, "f", [np.arange(1100, dtype=np.int32)])
    np.testing.assert_array_equal(table, gguf.dequantize(packed, kind))


def test_names_and_locations_stay_text(tmp_path):
    hostile = "*/ #error injected \\0A \\22 ??/ \\C3\\A9"
    text = CHAIN.replace("@f", f'@"{hostile}"').replace("%a", "%return").replace("%b", "%context")
    text = text.replace(
        "{at = [0]} : tensor<4x16xf32>", f'{{at = [0]}} : tensor<4x16xf32> loc("{hostile}")'
    )
    native = Native(text, tmp_path, AS_WRITTEN)
    with native.executor() as executor:
        np.testing.assert_array_equal(native.run(executor, *native.functions, ONES)[0], 6)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("at = [256]", "at = [192]", "overwrites a tensor that is still needed"),
        ("at = [256]", "at = [320]", "no aligned place in 512 bytes"),
        ("{at = [256]}", "", "no aligned place"),
        ("cpu.arena = 512", "other = 1", "has no cpu.arena"),
        ("%y = cpu.add", "%y = llm.add", "llm.add is not a kernel call"),
        ("return %y", "return %x", "each output needs a buffer of its own"),
        ("at = [256]", 'at = [256], live = "rows"', "on an op over the rows of a step"),
    ],
)
def test_edited_ir_that_would_corrupt_memory_is_refused(tmp_path, old, new, cause):
    with pytest.raises(InputError, match=cause):
        Native(CHAIN.replace(old, new), tmp_path, AS_WRITTEN)
    assert not list(tmp_path.iterdir())


def test_a_missing_compiler_is_named_with_the_way_out(tmp_path, monkeypatch):
    native = Native(CHAIN, tmp_path, AS_WRITTEN)
    monkeypatch.setenv("CC", "no-such-cc -O1")
    with pytest.raises(InputError, match="'no-such-cc', which CC names, was not found"):
        native.executor()
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"(?s)needs a C compiler.*apt install gcc"):
        native.executor()


def test_the_compilers_own_complaint_is_shown(tmp_path):
    (source := tmp_path / "main.c").write_text("#error cut short\n")
    with pytest.raises(InputError, match=r"(?s)could not make.*cut short"):
        Compiler.of_host().objects([source], "it")


def test_an_object_is_built_again_only_if_what_it_includes_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "builds"))
    texts = {"a.c": '#include "a.h"', "a.h": '#include "deep.h"', "deep.h": "", "b.c": "int b;"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)

    def build(*flags):
        objects = Compiler.of_host().objects([tmp_path / name for name in texts], "it", *flags)
        return [(path, path.stat().st_mtime_ns) for path in objects]

    with ThreadPoolExecutor(3) as pool:
        a, b = first = next(together := pool.map(lambda _: build(), range(3)))
    assert [*together] == [first, first]
    (tmp_path / "deep.h").write_text("int deep;")
    assert [each == before for each, before in zip(build(), first, strict=True)] == [False, True]
    assert not {a, b} & {*build("-DOTHER")}


def test_the_executor_refuses_what_would_crash_it(tmp_path):
    native = Native(CHAIN, tmp_path, AS_WRITTEN)
    with native.executor() as executor:
        for wrong in (np.ones((4, 15), np.float32), np.ones((4, 16))):
            with pytest.raises(InputError, match=re.escape("must be float32 [4, 16]")):
                native.run(executor, "f", [wrong])
    with pytest.raises(InputError, match="--threads must be from 1 to 256, not 0"):
        native.executor(threads=0)
    with pytest.raises(InputError, match="did you mean 'portable'"):
        native.executor(variant="portible")
    (tmp_path / folder.WEIGHTS).write_bytes(b"extra")
    with pytest.raises(InputError, match="is for 0 bytes of weights, not 5"):
        native.executor()


def test_an_input_with_gaps_is_read_afresh_each_time(tmp_path):
    native, wide = Native(CHAIN, tmp_path, AS_WRITTEN), np.zeros((4, 32), np.float32)
    gapped = wide[:, ::2]
    with native.executor() as executor:
        for value in (1, 2):
            gapped[:] = value
            np.testing.assert_array_equal(native.run(executor, "f", [gapped])[0], 6 * value)
