"""The page for each diagnostic code."""

import functools
import re
from pathlib import Path

from npuc.ir.diagnostics import unknown_name

PAGES_FILE = Path(__file__).with_name("codes.md")


@functools.cache
def pages() -> dict[str, str]:
    sections = re.split(r"^(?=## H)", PAGES_FILE.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return {section[3:7]: section.strip() for section in sections[1:]}


def is_code(text: str) -> bool:
    return bool(re.fullmatch(r"[Hh]\d{1,4}", text))


def page_for(code: str) -> str:
    if code.upper() not in pages():
        raise unknown_name("code", code, pages())
    return pages()[code.upper()]
