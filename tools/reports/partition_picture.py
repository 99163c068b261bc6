"""A step's partition as an SVG picture: a lane for each target, with time running down."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator
from xml.etree import ElementTree

from rich.filesize import decimal

from npuc.tools.reports.partition import Flow, Region, StepPartition

_LEFT = {"npu": 130, "cpu": 590}
_COLOURS = {"npu": ("#dbeafe", "#1d4ed8"), "cpu": ("#ffedd5", "#c2410c")}
_WIDTH, _BOX, _TOP, _GAP, _LINE, _COLUMNS = 1090, 370, 76, 26, 16, 56


def kinds_of(region: Region) -> str:
    counts = Counter(op.op.partition(".")[2] for op in region.ops)
    return ", ".join(kind if n == 1 else f"{kind} ×{n}" for kind, n in counts.items())


def span_of(region: Region) -> str:
    sources = [op.source for op in region.ops if op.source]
    return " … ".join(dict.fromkeys(sources[:1] + sources[-1:]))


def _lines(region: Region) -> Iterator[str]:
    reasons = (f"• {why}" for why in dict.fromkeys(op.why for op in region.ops))
    for paragraph in (span_of(region), kinds_of(region), *reasons):
        yield from textwrap.wrap(paragraph, _COLUMNS, max_lines=4, placeholder=" …")


def _add(
    parent: ElementTree.Element, tag: str, text: str | None = None, **settings: object
) -> ElementTree.Element:
    named = {key.replace("_", "-"): str(value) for key, value in settings.items()}
    element = ElementTree.SubElement(parent, tag, named)
    element.text = text
    return element


def picture(step: StepPartition) -> str:
    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
    _add(svg, "rect", width="100%", height="100%", fill="white")
    head = _add(
        svg, "marker", id="head", orient="auto", refX=8, refY=4, markerWidth=8, markerHeight=8
    )
    _add(head, "path", d="M0 0L8 4L0 8z", fill="#555")
    _add(svg, "text", f"{step.name}: {len(step.crossings)} tensors cross", x=20, y=28, font_size=16)
    for target, left in _LEFT.items():
        colour = _COLOURS[target][1]
        _add(svg, "text", target.upper(), x=left, y=_TOP - 12, fill=colour, font_size=15)

    spans, top = [], _TOP
    for region in step.regions:
        spans.append((top, bottom := _draw_region(svg, region, top)))
        top = bottom + _GAP
    by_ends: dict[tuple[int, int], list[Flow]] = {}
    for flow in step.flows:
        by_ends.setdefault((flow.source, flow.reader), []).append(flow)
    for (source, reader), flows in by_ends.items():
        _draw_flows(svg, flows, step.regions[source].target, spans[source][1], spans[reader][0])

    size = {"width": str(_WIDTH), "height": str(top), "viewBox": f"0 0 {_WIDTH} {top}"}
    svg.attrib |= {**size, "font-family": "sans-serif", "font-size": "12"}
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def _draw_region(svg: ElementTree.Element, region: Region, top: int) -> int:
    """Returns the box's bottom."""
    lines, left, (fill, ink) = list(_lines(region)), _LEFT[region.target], _COLOURS[region.target]
    height, box = (len(lines) + 2) * _LINE, _add(svg, "g")
    _add(box, "rect", x=left, y=top, width=_BOX, height=height, rx=6, fill=fill, stroke=ink)
    _add(box, "text", region.graph, x=left + 10, y=top + 20, fill=ink, font_weight="bold")
    for number, line in enumerate(lines, 1):
        _add(box, "text", line, x=left + 10, y=top + 20 + number * _LINE)
    return top + height


def _draw_flows(
    svg: ElementTree.Element, flows: list[Flow], target: str, bottom: int, top: int
) -> None:
    """A crossing goes between the lanes, and what stays on one target goes round the outside."""
    crosses, start, end = flows[0].crosses, bottom - _LINE, top + _LINE
    rightwards = (target == "npu") == crosses
    edge, bend = (_LEFT[target] + _BOX, 45) if rightwards else (_LEFT[target], -45)
    other = edge + 2 * bend if crosses else edge
    curve = f"M{edge} {start}C{edge + bend} {start} {edge + bend} {end} {other} {end}"
    arrow = _add(svg, "path", d=curve, fill="none", stroke="#555", marker_end="url(#head)")
    _add(arrow, "title", ", ".join(flow.tensor for flow in flows))
    size, anchor = decimal(sum(flow.bytes for flow in flows)), "start" if rightwards else "end"
    x, y = (edge + bend // 8, start - 6) if crosses else (edge + bend, (start + end) // 2)
    _add(svg, "text", size, x=x, y=y, text_anchor=anchor, fill="#555")
