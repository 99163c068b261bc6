"""Trying to refute each rule: finding nodes that it alone refuses, of shapes that the learner never
draws, and asking the backend about them.

A rule that falls is narrowed to where it still holds, or dropped. A guess that stands is promoted.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

import attrs

from npuc.dialects.qnn.graph import Graph
from npuc.dialects.qnn.op_table import operation_of
from npuc.dialects.qnn.subgraphs import with_tensors
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.records import Stage
from npuc.targets.htp.rules import facts
from npuc.targets.htp.rules.facts import Facts, Neighbours
from npuc.targets.htp.rules.judge import Judge
from npuc.targets.htp.rules.table import Basis, Entry, Rule, Signature, Table, all_hold
from npuc.targets.socs import Soc
from survey.chains import Chain, Generator, Link, channel_encoding
from survey.induce import induce
from survey.signatures import dressed
from survey.specimens import plain
from survey.specimens.layout import Unusual

# Finalize is the slow stage.
_TRIALS: dict[Stage, int] = {"validate": 24, "addNode": 12, "finalize": 12}
_TRIALS_TO_NARROW = 36
_LEAST_SUPPORT = 3
_MOST_WRONG_FOR_EACH_RIGHT = 3
_ABOUT_TYPES = ("type", "kind", "bits", "retyped", "operands", "family")


@attrs.frozen
class Case:
    soc: Soc
    graph: Graph
    known: Facts


@attrs.frozen
class Outcome:
    """What became of a rule. `rules` stand in its place."""

    verb: str
    trials: int
    rules: Sequence[Rule]


class Refuter:
    """`patience` is how many graphs it draws in search of a rule's next trial."""

    def __init__(
        self, table: Table, backends: Mapping[Soc, Backend], seed: int, patience: int
    ) -> None:
        self._table, self._backends, self._patience = table, backends, patience
        self._random = Unusual(f"refute {seed}")
        self._judges: dict[Soc, Judge] = {}

    def revise(self, operation: str, bases: Collection[Basis]) -> Iterator[tuple[Rule, Outcome]]:
        """Try the op's rules, and change the table. Those about VTCM are left as measured."""
        rules = self._table.entries[operation].rules
        waiting = [(rule, True) for rule in rules if rule.basis in bases and not rule.is_about_vtcm]
        while waiting:
            rule, may_narrow = waiting.pop(0)
            self._judges = {soc: Judge(soc, self._table) for soc in self._backends}
            outcome, place = self._try(operation, rule, may_narrow), rules.index(rule)
            fresh = [each for each in outcome.rules if each == rule or each not in rules]
            rules[place : place + 1] = fresh
            waiting += [(each, False) for each in fresh if each != rule]
            yield rule, outcome

    def _try(self, operation: str, rule: Rule, may_narrow: bool) -> Outcome:
        cases, wanted = self._cases(operation, rule), _TRIALS[rule.stage]
        refused, accepted = self._ask(rule, list(islice(cases, wanted)))
        if not accepted:
            if len(refused) < wanted:
                return Outcome("too rare to judge", len(refused), [rule])
            if rule.is_guess:
                return Outcome("promoted", wanted, [attrs.evolve(rule, basis="learned")])
            return Outcome("stood", wanted, [rule])
        if may_narrow:
            more = self._ask(rule, list(islice(cases, _TRIALS_TO_NARROW - wanted)))
            refused, accepted = refused + more[0], accepted + more[1]
        trials = len(refused) + len(accepted)
        narrower = _narrowed(rule, refused, accepted) if may_narrow else []
        left = [k for k in refused if not any(all_hold(each.conditions, k) for each in narrower)]
        is_worth_a_warning = len(left) * _MOST_WRONG_FOR_EACH_RIGHT >= len(accepted)
        guesses = [attrs.evolve(rule, basis="guessed")] * is_worth_a_warning
        verb = "narrowed" if narrower else "left a guess" if guesses else "dropped"
        return Outcome(verb, trials, [*narrower, *guesses])

    def _ask(self, rule: Rule, cases: Sequence[Case]) -> tuple[list[Facts], list[Facts]]:
        """The cases that the backend refuses at the rule's stage, and those that it accepts."""
        refused: list[Facts] = []
        accepted: list[Facts] = []
        for case in cases:
            backend = self._backends[case.soc]
            is_invalid = rule.stage == "validate" and not all(backend.validate(case.graph.nodes))
            stage = "validate" if is_invalid else backend.check(case.graph).stage
            if stage in (rule.stage, None):
                (refused if stage else accepted).append(case.known)
        return refused, accepted

    def _cases(self, operation: str, rule: Rule) -> Iterator[Case]:
        """Graphs that no other rule is sure to refuse, no two of one shape, while any are found.

        A random walk climbs towards the rule's conditions, and starts afresh now and then.
        """
        random, seen = self._random, set[object]()
        entries = self._suited_types(operation, rule)
        generator = Generator(Table("", self._table.entries | entries), wildness=0, dice=Unusual)
        variants = [name for name, entry in entries.items() if entry.signatures()]
        chain, height, idle = None, -1, 0
        while variants and (idle := idle + 1) < self._patience:
            if chain is None or random.random() < 0.3:
                near = self._with_neighbours(
                    generator.chain(random, 1, random.choice(variants)), rule
                )
            else:
                near = chain.mutated(random)
            if not (graph := generator.graph(near)):
                continue
            graph = self._with_channels(graph, operation, rule)
            met, case = self._nearest_case(graph, operation, rule)
            if case is not None and met == len(rule.conditions):
                if not self._decides(rule, case):
                    continue
                shape = tuple(tensor.dims for tensor in graph.tensors().values())
                if shape not in seen:
                    seen.add(shape)
                    idle = 0
                    yield case
            if met >= height:
                chain, height = near, met

    def _suited_types(self, operation: str, rule: Rule) -> dict[str, Entry]:
        """Each way to write the op, with just the types that the rule is about."""
        wanted = tuple(each for each in rule.conditions if each.fact.endswith(_ABOUT_TYPES))

        def suited(name: str, entry: Entry) -> Entry:
            kept = (types for types in entry.signatures() if all_hold(wanted, _plain(name, types)))
            return Entry({(): frozenset(kept)})

        entries = self._table.entries.items()
        return {name: suited(name, e) for name, e in entries if name.split(".")[-1] == operation}

    def _with_neighbours(self, chain: Chain, rule: Rule) -> Chain:
        named = {c.fact: str(c.value) for c in rule.conditions if c.relation == "="}
        before = "ElementWiseAdd" if named.get("in0.source") == "computed" else "none"
        makers, readers = (
            [Link.random(self._random, op)] if op != "none" else []
            for op in (named.get("in0.maker", before), named.get("out.reader", "none"))
        )
        return Chain(chain.start, (*makers, *chain.links, *readers))

    def _with_channels(self, graph: Graph, operation: str, rule: Rule) -> Graph:
        """Scales by channel are rare but on weights, so a rule about them is given some."""
        random = self._random
        topics = ("channel_scales", "encoding", "along_outputs")
        is_about_them = any(condition.fact.endswith(topics) for condition in rule.conditions)
        if not is_about_them or random.random() < 0.3:
            return graph
        nodes = (node for node in graph.nodes if operation_of(node) == operation)
        tensors = [t for node in nodes for t in facts.slots(node).values() if t.encoding and t.dims]
        if not tensors:
            return graph
        tensor = random.choice(tensors)
        axis = random.choice([len(tensor.dims) - 1, random.randrange(len(tensor.dims))])
        encoding = channel_encoding(tensor.dtype, tensor.dims, random, axis)
        changed = {tensor.name: attrs.evolve(tensor, encoding=encoding)}
        return Graph.of(graph.name, with_tensors(graph.nodes, changed))

    def _nearest_case(self, graph: Graph, operation: str, rule: Rule) -> tuple[int, Case | None]:
        """The op's first node on a SoC that takes its types, and how many conditions it meets."""
        node = next((each for each in graph.nodes if operation_of(each) == operation), None)
        if node is None:
            return -2, None
        socs = [
            soc
            for soc, judge in self._judges.items()
            if rule in judge.rules_for(operation)
            and facts.signature(node) in judge.signatures(facts.variant_of(node))
        ]
        if not socs:
            return -2, None
        soc = self._random.choice(socs)
        known = facts.facts_on(soc, node, facts.node_facts(node, Neighbours.of(graph)))
        del known["rows_in_vtcm"]
        return sum(condition.holds(known) for condition in rule.conditions), Case(soc, graph, known)

    def _decides(self, rule: Rule, case: Case) -> bool:
        judge, neighbours, broken = self._judges[case.soc], Neighbours.of(case.graph), []
        for node in case.graph.nodes:
            if facts.signature(node) not in judge.signatures(facts.variant_of(node)):
                return False
            known = facts.facts_on(case.soc, node, facts.node_facts(node, neighbours))
            broken += judge.broken_rules(operation_of(node), known)
        return all(each == rule or (each.is_guess and each.stage == rule.stage) for each in broken)


@functools.cache
def _plain(variant: str, types: Signature) -> Facts:
    operands = len(types) - (2 if variant == "TopK" else 1)
    return facts.node_facts(dressed(plain(variant, operands), types), Neighbours())


def _narrowed(rule: Rule, refused: list[Facts], accepted: list[Facts]) -> list[Rule]:
    """The rule with further conditions that tell its right cases from its wrong ones."""
    found = (Rule(rule.stage, (*rule.conditions, *more)) for more in induce(refused, accepted))
    return [
        each
        for each in found
        if each != rule
        and sum(all_hold(each.conditions, known) for known in refused) >= _LEAST_SUPPORT
    ]
