"""Helpers for testing passes under pytest: RUN lines with FileCheck, and same results."""

import importlib
import io
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.ir.diagnostics import RefusalError
from npuc.ir.files import read_text
from npuc.ir.pass_manager import Reproducing, run_pipeline
from npuc.ir.text import parse_module

_PROGRAMS = {
    "npuc-opt": "npuc.tools.cli.opt",
    "npuc": "npuc.tools.cli.main",
    "filecheck": "filecheck.main",
    "FileCheck": "filecheck.main",
}


def assert_same_results(
    module: ModuleOp | str,
    pipeline: str | Sequence[ModulePass],
    tolerance: float | None = None,
) -> ModuleOp:
    """Check that each pass keeps a module's results on seeded inputs, and return the new module.

    `module` may be text, and is left as it was. `tolerance` bounds the difference's root mean
    square over the results' own: by default 1e-4, or 0.1 once anything is quantized.
    """
    from npuc.tools.opt.checking import ResultChecker

    changed = parse_module(module) if isinstance(module, str) else module.clone()
    checker = ResultChecker(tolerance, verbose=False)
    try:
        run_pipeline(changed, pipeline, [checker], reproducing=Reproducing(crashes=False))
    except RefusalError as error:
        raise AssertionError(str(error)) from None
    return changed


def check_file(path: Path | str) -> None:
    """Run a file's `// RUN:` lines in this process, and fail if any command does.

    A line pipes `npuc-opt`, `npuc` and `filecheck`, and may use `not`, `2>&1`, and `%s`, `%S` and
    `%t` for the file, its folder and a scratch path. It needs the `filecheck` package.
    """
    path = Path(path).absolute()
    lines = re.findall(r"//\s*RUN:(.*)", read_text(path))
    if not lines:
        raise AssertionError(f"{path} has no RUN line")
    with tempfile.TemporaryDirectory() as scratch:
        values = {"s": str(path), "S": str(path.parent), "t": f"{scratch}/scratch", "%": "%"}
        for line in re.sub(r"\\[ \t]*\n", " ", "\n".join(lines)).splitlines():
            piped = ""
            for command in _commands(line):
                words = [re.sub(r"%([sSt%])", lambda m: values[m[1]], word) for word in command]
                piped = _run(words, piped)


def _commands(line: str) -> Iterator[list[str]]:
    words = [*shlex.split(line), "|"]
    while words:
        end = words.index("|")
        yield words[:end]
        words = words[end + 1 :]


def _run(words: list[str], given: str) -> str:
    """One command's output."""
    must_fail, merged = words[:1] == ["not"], "2>&1" in words
    program, *arguments = (word for word in words[must_fail:] if word != "2>&1")
    if program not in _PROGRAMS:
        raise AssertionError(f"a RUN line can run {', '.join(_PROGRAMS)}, but not '{program}'")
    if program.lower() == "filecheck":
        arguments.insert(0, program)
    output = io.StringIO()
    errors = output if merged else io.StringIO()
    main = importlib.import_module(_PROGRAMS[program]).main
    standard_input, sys.stdin = sys.stdin, io.TextIOWrapper(io.BytesIO(given.encode()), "utf-8")
    try:
        with redirect_stdout(output), redirect_stderr(errors):
            status = main(arguments)
    except SystemExit as stop:
        status = stop.code
    finally:
        sys.stdin = standard_input
    if bool(status) != must_fail:
        raise AssertionError(
            f"`{shlex.join(words)}` exited with status {status or 0}\n{errors.getvalue()}"
            + (f"\nIts input was:\n{given}" if given else "")
        )
    return output.getvalue()
