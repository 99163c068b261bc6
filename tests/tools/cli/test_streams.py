"""Text is UTF-8 on every stream, whatever Python would have chosen."""

import os
import subprocess
import sys

import pytest

from tests.commands import npuc, refusal


def chat(bundle, given):
    command = [sys.executable, "-m", "npuc.tools.cli.main", "run", bundle, "--max-tokens", "8"]
    variables = os.environ | {"PYTHONIOENCODING": "cp1252"}
    return subprocess.run(command, input=given, env=variables, capture_output=True)


def test_a_windows_pipe_with_a_byte_order_mark_gives_the_same_reply(small_bundle):
    expected = npuc("run", small_bundle, "--max-tokens", "8", stdin="héllo ✓\n").out
    with pytest.raises(UnicodeEncodeError):
        expected.encode("cp1252")
    assert chat(small_bundle, "héllo ✓\r\n".encode("utf-8-sig")).stdout == expected.encode()


def test_input_that_does_not_decode_is_named(small_bundle):
    done = chat(small_bundle, "café\n".encode("latin-1"))
    assert (done.returncode, done.stdout) == (2, b"")
    assert done.stderr.startswith(b"error: standard input is not UTF-8 text")
    assert "NUL bytes" in npuc("run", small_bundle, stdin="h\0i\0\n").err
    assert "--prompt: it is not UTF-8" in refusal("run", small_bundle, "--prompt", "caf\udce9")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_wide_text_with_no_mark_is_not_scored(small_bundle, tmp_path, encoding):
    (text := tmp_path / "text.txt").write_text("a rose is a rose " * 20, encoding)
    assert "text.txt is not UTF-8" in refusal("eval", small_bundle, "--text", text)
