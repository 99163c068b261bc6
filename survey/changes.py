"""What differs between two tables, such as those of two SDKs."""

from collections.abc import Iterable, Iterator, Sequence

from npuc.dialects.qnn.graph import Graph
from npuc.targets.htp.rules.facts import soc_facts
from npuc.targets.htp.rules.judge import Judge
from npuc.targets.htp.rules.table import Entry, Table
from npuc.targets.socs import Soc


def changes(old: Table, new: Table, socs: Sequence[Soc], graphs: Iterable[Graph]) -> Iterator[str]:
    """Types are compared outright. Rules can be worded in many ways, so by their verdicts."""
    for name in sorted({*old.entries, *new.entries}):
        before, after = old.entries.get(name, Entry()), new.entries.get(name, Entry())
        moved: dict[str, list[str]] = {}
        for soc in socs:
            was, now = (entry.signatures(soc_facts(soc)) for entry in (before, after))
            for verb, signatures in (("now takes", now - was), ("no longer takes", was - now)):
                for signature in sorted(signatures):
                    moved.setdefault(f"{verb} {' '.join(signature)}", []).append(soc.name)
        yield from (f"{name} {change} on {', '.join(where)}" for change, where in moved.items())
    judges, seen = [(Judge(soc, old), Judge(soc, new)) for soc in socs], set[str]()
    for index, graph in enumerate(graphs):
        earlier, later = judges[index % len(judges)]
        for verb, one, other in (("gone", earlier, later), ("new", later, earlier)):
            if other.verdict(graph).ok:
                found = (f for f in one.examine(graph) if f.rule)
                lines = {f"{verb}: [{finding.node.type}] {finding.rule}" for finding in found}
                yield from sorted(lines - seen)
                seen |= lines
