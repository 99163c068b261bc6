"""Runs the RUN lines of every .mlir file under tests/."""

from pathlib import Path

import pytest

from npuc.tools.opt.testing import check_file

TESTS = Path(__file__).parent
FILES = [path for path in sorted(TESTS.rglob("*.mlir")) if b"RUN:" in path.read_bytes()]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.relative_to(TESTS).as_posix())
def test_run_lines(path):
    check_file(path)
