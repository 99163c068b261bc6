from pathlib import Path

import pytest

from npuc.ir import registry
from npuc.tools.manual.pages import pages
from npuc.tools.opt.reference import documentation, find_step

DOCS = Path(__file__).parents[3] / "docs" / "reference"


def test_every_pass_and_op_is_described():
    known = registry.Registry()
    assert [name for name in known.step_names() if not documentation(find_step(name))] == []
    ops = [op for load in known.dialects().values() for op in load().operations]
    assert [op.name for op in ops if op.name not in (op.__doc__ or "")] == []


@pytest.mark.extended
def test_the_pages_are_up_to_date():
    for name, text in pages().items():
        remedy = "run `python -m npuc.tools.manual.pages docs/reference`"
        assert (DOCS / name).read_text(encoding="utf-8") == text, remedy
