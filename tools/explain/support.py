"""The manual's table of what each HTP takes, written from the rules."""

from collections.abc import Iterator

from npuc.targets.htp.rules.facts import soc_facts
from npuc.targets.htp.rules.table import Entry, Signature, shipped_table
from npuc.targets.socs import SOCS

# The types of language models. The rules hold the other combinations too.
_COLUMNS = ("u8", "s8", "u16", "s16", "f16", "f32", "i32", "bool")
_PRODUCTS = ("MatMul", "FullyConnected", "Conv2d", "RmsNorm", "LayerNorm")
_WEIGHTS = ("u8", "s8", "u16", "s16", "f16", "f32")


def _where(entry: Entry, wanted: set[Signature]) -> str:
    """The SoCs that take any of these combinations, in a word."""
    takers = {soc for soc in SOCS if entry.signatures(soc_facts(soc)) & wanted}
    if takers in (set(), set(SOCS)):
        return "all" if takers else ""
    oldest, newest = min(soc.arch for soc in takers), max(soc.arch for soc in takers)
    words = [f"v{oldest}+"] * (oldest > SOCS[0].arch)
    words += [f"to v{newest}"] * (newest < SOCS[-1].arch)
    return " ".join(words + ["float"] * all(soc.has_float for soc in takers)) or "some"


def _table(heading: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def _data_type(op: str, signature: Signature) -> str:
    """The first operand of a Select or a Mux only chooses."""
    return signature[op in ("ElementWiseSelect", "ElementWiseMux")]


def support_page() -> Iterator[str]:
    table = shipped_table()
    yield (
        f"As QAIRT {table.sdk} answered. A cell names the SoCs that take the types: `all`, those "
        "from an HTP version\non, or `float`, those with a float unit (see `npuc socs`). "
        "An empty cell "
        "means none.\nRanks, offsets and sizes have [rules](rules.md) too, so ask "
        "`npuc explain GRAPH --soc all` about a real graph."
    )
    yield "## Products and norms, by their first two operands"
    rows = []
    for op in _PRODUCTS:
        entry = table.entries[op]
        for first in _COLUMNS:
            pairs = [{s for s in entry.signatures() if s[:2] == (first, w)} for w in _WEIGHTS]
            if any(pairs):
                rows.append([op, first, *(_where(entry, each) for each in pairs)])
    yield _table(["op", "input", *(f"× {name}" for name in _WEIGHTS)], rows)
    yield "## Other ops, by their input"
    rows, entries = [], dict(sorted(table.entries.items()))
    hollow = [op for op, entry in entries.items() if any(not r.conditions for r in entry.rules)]
    for op, entry in entries.items():
        if op not in (*_PRODUCTS, *hollow) and entry.types:
            known = entry.signatures()
            cells = [_where(entry, {s for s in known if _data_type(op, s) == t}) for t in _COLUMNS]
            rows.append([op, *cells])
    yield _table(["op", *_COLUMNS], rows)
    yield "## Ops that no SoC runs"
    taken = {op.rpartition(".")[2] for op, entry in entries.items() if entry.types}
    lacking = [op for op in entries if "." not in op and op not in taken]
    yield f"QNN defines these, and this backend takes them in no type: {', '.join(lacking)}."
    yield (
        "Qualcomm's manual lists MaskedSoftmax for the HTP. A well-formed one passes QNN's general "
        'checks, and\nthen the backend says "OpValidator not found". Added without validation, it '
        'fails in finalize with\n"No registered op found". Write it as an Add and a Softmax.'
    )
    yield f"These validate, and then fail in finalize: {', '.join(hollow)}."
