"""Trying rules on fresh graphs, to merge tables: keep the rules that hold, and drop the others.

The learner tests a rule near the samples that it came from. This tests it where it would fire.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from npuc.dialects.qnn.graph import Graph
from npuc.dialects.qnn.op_table import operation_of
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.rules import facts
from npuc.targets.htp.rules.judge import STAGES, Judge
from npuc.targets.htp.rules.table import Entry, Rule, Table
from npuc.targets.socs import Soc

OpRule: TypeAlias = tuple[str, Rule]
Trial: TypeAlias = tuple[frozenset[OpRule], bool]
"""The rules that fire on a graph, and whether the backend refuses it."""

_TRIALS_OF_A_RULE = 16
_WRONG_REFUSAL = 2
_LEAST_GAIN = 2


def rules_of(table: Table) -> list[OpRule]:
    return [(name, rule) for name, entry in table.entries.items() for rule in entry.rules]


def with_rules(table: Table, rules: Iterable[OpRule]) -> Table:
    """The types of `table`, and these rules."""
    entries = {name: Entry(entry.types) for name, entry in table.entries.items()}
    for name, rule in sorted(dict.fromkeys(rules), key=lambda pair: STAGES.index(pair[1].stage)):
        entries.setdefault(name, Entry()).rules.append(rule)
    return Table(table.sdk, entries)


def _fired(judge: Judge, graph: Graph) -> Iterator[OpRule]:
    neighbours = facts.Neighbours.of(graph)
    for node in graph.nodes:
        known = facts.facts_on(judge.soc, node, facts.node_facts(node, neighbours))
        name = operation_of(node)
        yield from ((name, rule) for rule in judge.broken_rules(name, known))


def _trials(
    table: Table, offered: list[OpRule], backends: Mapping[Soc, Backend], graphs: Iterable[Graph]
) -> Iterator[Trial]:
    """Only graphs that break at most one of the table's rules, since others can't judge any."""
    own, tried = set(rules_of(table)), Counter[OpRule]()
    everything = with_rules(table, [*own, *offered])
    judges = [Judge(soc, everything) for soc in backends]
    for index, graph in enumerate(graphs):
        judge = judges[index % len(judges)]
        if {finding.kind for finding in judge.examine(graph)} != {"rule"}:
            continue
        fired = frozenset(_fired(judge, graph))
        judged = (fired & own) or fired
        if len(fired & own) <= 1 and min(tried[rule] for rule in judged) < _TRIALS_OF_A_RULE:
            tried.update(judged)
            yield fired, not backends[judge.soc].check(graph).ok


def best_rules(own: list[OpRule], offered: list[OpRule], trials: list[Trial]) -> list[OpRule]:
    """Add or drop one rule at a time, while that mends more verdicts than it spoils."""
    kept = dict.fromkeys(own)
    fired_in = {rule: [t for t in trials if rule in t[0]] for rule in (*own, *offered)}

    def gain_of_change(rule: OpRule) -> int:
        decided = (no for fired, no in fired_in[rule] if kept.keys().isdisjoint(fired - {rule}))
        worth = sum(1 if refused else -_WRONG_REFUSAL for refused in decided)
        # One accepted graph is too little to drop a rule that was learned from refused ones.
        return -worth - _WRONG_REFUSAL if rule in kept else worth

    while gain_of_change(rule := max(fired_in, key=gain_of_change)) >= _LEAST_GAIN:
        if rule in kept:
            del kept[rule]
        else:
            kept[rule] = None
    return list(kept)


def audited(
    table: Table, others: Iterable[Table], backends: Mapping[Soc, Backend], graphs: Iterable[Graph]
) -> Table:
    """`table` without the rules that fail on `graphs`, and with those of `others` that hold."""
    offered = [rule for other in others for rule in rules_of(other)]
    trials = list(_trials(table, offered, backends, graphs))
    return with_rules(table, best_rules(rules_of(table), offered, trials))
