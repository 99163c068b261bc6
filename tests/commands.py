"""Running `npuc` from tests: in this process, or in one of its own."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

from npuc.tools.cli.main import main

# One prefill graph and one decode graph: the quickest compile that still has both.
SMALL = ("--soc", "SM8650", "--context", "64", "--chunk", "16", "--no-extra-graphs")
SMALL += ("--emulator-check", "none")


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def npuc(*words, stdin=""):
    with (
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        mock.patch("sys.stdin", io.StringIO(stdin)),
    ):
        status = main([str(word) for word in words])
    return Result(status, out.getvalue(), err.getvalue())


def succeeds(*words):
    result = npuc(*words)
    assert result.status == 0, result.err
    return result


def refusal(*words, status=2):
    """What the command says as it fails."""
    result = npuc(*words)
    assert result.status == status, result
    return result.err


def start_npuc(*words, prelude="", **options):
    """A process of its own, which first runs the Python in `prelude`."""
    program = f"{prelude}\nimport sys, npuc.tools.cli.main as cli\nsys.exit(cli.main())"
    command = [sys.executable, "-c", program, *map(str, words)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
