"""The vendor's log, without its noise, and its refusals as diagnostics."""

import re
from collections.abc import Iterable

from npuc.dialects.qnn.graph import Graph
from npuc.ir.diagnostics import Diagnostic
from npuc.targets.htp.records import Verdict
from npuc.targets.socs import Soc

_MOST_REASONS = 4
_LONGEST_REASON = 300
_HARMLESS = re.compile(r"GraphHtpSettings option 66|Sanitizing the value|LIBNATIVE|^\s*$")
_NO_REASON = re.compile(
    r"^\s|^<W>|WARNING|validateOpConfig failed|Failed to validate op|Op specific validation"
    r"|op validator|I/O datatype set|Failed to (add node|construct common|finalize)|^[^<]*: \d+ us$"
)


def lines(output: str) -> tuple[str, ...]:
    kept = (line for line in output.splitlines() if not _HARMLESS.search(line))
    return tuple(line.lstrip() if line.startswith(" <") else line for line in kept)


def reasons(log: Iterable[str]) -> tuple[str, ...]:
    """The first few lines that say why, each once."""
    telling = (line.removeprefix("<E> ") for line in log if not _NO_REASON.search(line))
    distinct = list(dict.fromkeys(telling))[:_MOST_REASONS]
    return tuple(f"the backend says: {line[:_LONGEST_REASON]}" for line in distinct)


def diagnose(verdict: Verdict, graph: Graph, soc: Soc) -> Diagnostic:
    node = next((node for node in graph.nodes if node.name == verdict.node), None)
    subject = f"{node.type} '{node.name}'" if node else f"the graph '{graph.name}'"
    verb = "crashed on" if verdict.crashed else "refused"
    code = "" if verdict.crashed else f" (error {verdict.code})"
    return Diagnostic(
        f"Qualcomm's compiler for {soc} {verb} {subject} in {verdict.stage}{code}",
        code="H060",
        help=(f"`npuc explain` with --soc {soc.name} names the cause, and may repair it",),
        place=node.source if node else None,
        op=verdict.node,
        notes=reasons(verdict.log),
    )
