"""An option is declared once, and everything else follows from that."""

from pathlib import Path
from typing import Literal

import attrs
import numpy as np
import pytest

import npuc
from npuc.ir.options import option
from npuc.tools.cli.support.arguments import Parser, add_flags, given_flags
from npuc.tools.compiling import typed_flags
from npuc.tools.compiling.compile import Request
from npuc.tools.manual import options as manual


def test_the_keywords_types_are_up_to_date():
    assert Path(typed_flags.__file__).read_text() == manual.typed_flags(), manual.COMMAND


@attrs.frozen
class Made:
    bits: Literal[4, 8] | None = option(None, "how many")
    share: float = option(0.5, "how much", above=0, most=1)
    files: tuple[Path, ...] = option((), "which")
    check: bool = option(True, "leave it unchecked")


def test_a_declaration_gives_its_flag_and_its_checks():
    add_flags(parser := Parser(), [Made], "options")
    args = parser.parse_args(["--bits", "4", "--files", "a", "--files", "b", "--no-check"])
    assert Made(**given_flags(args, [Made])) == Made(4, 0.5, (Path("a"), Path("b")), False)
    assert "how much (default 0.5)" in parser.format_help()
    assert Made(np.int64(8), np.float32(1), ["a"], np.False_).bits == 8
    for wrong, cause in [
        ({"bits": 5}, "unknown --bits '5'"),
        ({"share": 0}, "--share must be above 0"),
        ({"share": float("nan")}, "--share must be a number"),
        ({"share": True}, "must be of the type number"),
    ]:
        with pytest.raises(npuc.InputError, match=cause):
            Made(**wrong)


def test_python_may_give_a_size_in_bytes_and_none_for_a_default():
    request = Request.from_flags(max_memory=10**9, context=None)
    assert (request.host.memory_limit, request.options.context) == (10**9, 1024)


@pytest.mark.parametrize("option", [{"context": "64"}, {"pin": "rope=cpu"}, {"gate": "no"}])
def test_a_value_of_the_wrong_type_is_refused_by_name(tmp_path, option):
    with pytest.raises(npuc.InputError, match=f"the option {next(iter(option))} must be"):
        npuc.compile(tmp_path / "model", tmp_path / "bundle", soc="SM8650", **option)
