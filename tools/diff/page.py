"""A comparison as one self-contained HTML page."""

import math
from importlib import resources
from pathlib import Path

import jinja2

from npuc.ir.files import replacing
from npuc.tools.diff.findings import Comparison

_WIDTH, _HEIGHT, _MARGIN = 960, 340, 40
_HIGHEST = 100


def write_page(comparison: Comparison, title: str, path: Path) -> None:
    findings = comparison.findings
    ratios = [ratio for each in findings for ratio in (each.isolated, each.accumulated)]
    lowest = 10 * math.floor(max(min([0, *ratios]), -40) / 10)

    def across(index: int) -> float:
        return round(_MARGIN + (index + 0.5) * (_WIDTH - _MARGIN) / len(findings), 1)

    def down(ratio: float) -> float:
        share = (_HIGHEST - min(max(ratio, lowest), _HIGHEST)) / (_HIGHEST - lowest)
        return round(10 + share * (_HEIGHT - _MARGIN), 1)

    source = (resources.files("npuc.tools.diff") / "page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = template.render(
        title=title,
        comparison=comparison,
        departures=comparison.departures,
        departed={each.tensor for each in comparison.departures},
        width=_WIDTH,
        height=_HEIGHT,
        margin=_MARGIN,
        across=across,
        down=down,
        levels=range(lowest, _HIGHEST + 1, 10),
    )
    with replacing(path) as partial:
        partial.write_text(page, encoding="utf-8")
