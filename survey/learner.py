"""Learning the rules: ask about random nodes, induce rules, then ask around their mistakes."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from random import Random

import attrs

from npuc.dialects.qnn.graph import Graph, Node, Role
from npuc.dialects.qnn.op_table import MODES, operation_of
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.records import Stage, Verdict
from npuc.targets.htp.reduce import culprit, shrink
from npuc.targets.htp.rules import facts
from npuc.targets.htp.rules.facts import Facts, Neighbours
from npuc.targets.htp.rules.judge import STAGES, Judge, Objection, likeness, verdict_from
from npuc.targets.htp.rules.table import Condition, Conditions, Entry, Rule, Table, all_hold
from npuc.targets.socs import Soc
from survey.blind import BlindGenerator
from survey.chains import Chain, Generator
from survey.induce import induce, is_plain
from survey.specimens import variants

_NEIGHBOURS = 12
_FAMILIAR = 0.25
_SIFTED = 2
_TESTS_OF_A_RULE = 4
_RECHECKED = 0.05
_RIGHT_FOR_EACH_WRONG = 25
_BORNE_OUT = 6
# What holds of nearly every op is taken to hold of each, until one is seen to break it.
_PRESUMED: dict[Stage, list[Conditions]] = {
    "validate": [(Condition("rank", ">=", 5),), (Condition("rank", ">=", 6),)],
    "addNode": [(Condition("channel_scales", "=", "yes"),)],
}
_Question = tuple[Soc, Chain]


@attrs.frozen
class Sample:
    """A node that passed this many stages, and then was `refused` or not asked further."""

    soc: Soc
    node: Node
    neighbours: Neighbours
    passed: int
    refused: bool

    def facts(self) -> Facts:
        return facts.facts_on(self.soc, self.node, facts.node_facts(self.node, self.neighbours))


def _sort_of(soc: Soc, node: Node) -> object:
    """Coarser than the facts: enough to tell whether anything like the node has been tried."""
    tensors = facts.slots(node).values()
    sorts = ((t.dtype, t.role is Role.CONSTANT, type(t.encoding)) for t in tensors)
    rank = max(len(tensor.dims) for tensor in tensors)
    detail = (rank, *(t.role for t in tensors)) if node.type in facts.PRODUCTS else max(rank, 4)
    is_float = any(tensor.dtype.is_float for tensor in tensors)
    modes = (node.param(name) for name in MODES.get(node.type, ()))
    return operation_of(node), is_float and soc.arch == 68, detail, *sorts, *modes


class Evidence:
    """The distinct samples of each op, as the facts that each stage can depend on."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.finalized = Counter[object]()
        self.changed: set[tuple[str, Stage]] = set()
        self._outcomes: dict[tuple[str, Stage, bool], dict[int, Facts]] = defaultdict(dict)

    def add(self, sample: Sample) -> None:
        known, operation = sample.facts(), operation_of(sample.node)
        del known["rows_in_vtcm"]  # it has a survey of its own
        # Only finalize sees a node's neighbours.
        local = {k: v for k, v in known.items() if not k.endswith(("maker", "reader"))}
        self.samples.append(sample)
        if sample.passed + sample.refused == len(STAGES):
            self.finalized[_sort_of(sample.soc, sample.node)] += 1
        for index, stage in enumerate(STAGES[: sample.passed + sample.refused]):
            seen = known if stage == "finalize" else local
            self._outcomes[operation, stage, index == sample.passed][hash((*seen.items(),))] = seen

    def rules(self, operation: str, stage: Stage, earlier: Sequence[Rule]) -> list[Rule]:
        """The `earlier` rules that still hold, and new ones for the refusals that they leave."""
        refused, accepted = (self._outcomes[operation, stage, no].values() for no in (True, False))

        @functools.cache
        def tally(rule: Rule) -> tuple[int, int]:
            right, wrong = (
                sum(all_hold(rule.conditions, known) for known in samples)
                for samples in (refused, accepted)
            )
            return right, wrong

        def holds(rule: Rule) -> bool:
            right, wrong = tally(rule)
            return wrong * _RIGHT_FOR_EACH_WRONG <= right

        def graded(rule: Rule) -> Rule:
            right, wrong = tally(rule)
            is_sound = right >= _BORNE_OUT and not wrong and is_plain(rule.conditions)
            return attrs.evolve(rule, basis="learned") if is_sound and rule.is_guess else rule

        presumed = filter(holds, (Rule(stage, each) for each in _PRESUMED.get(stage, ())))
        kept = list(filter(holds, earlier)) or list(presumed)[:1]
        left = [known for known in refused if not any(all_hold(r.conditions, known) for r in kept)]
        return [*map(graded, (*kept, *(Rule(stage, each) for each in induce(left, accepted))))]


class Learner:
    """Improves the rules of `table`, whose types are already known, one round at a time."""

    def __init__(self, table: Table, backends: Mapping[Soc, Backend], random: Random) -> None:
        self.table, self.evidence = table, Evidence()
        self._backends, self._random = backends, random
        self._earlier = {name: list(entry.rules) for name, entry in table.entries.items()}
        self._generator = Generator(table, wildness=0)
        self._surprises: list[_Question] = []
        self._judges = {soc: Judge(soc, table) for soc in backends}

    def record(
        self, soc: Soc, graph: Graph, nodes: Iterable[Node], passed: int, refused: bool = False
    ) -> None:
        neighbours, judge = Neighbours.of(graph), self._judges[soc]
        for node in nodes:
            found = judge.findings(node, neighbours)
            if found and found[0].kind != "rule":
                continue
            expected = STAGES.index(found[0].stage) if found and found[0].stage else len(STAGES)
            if expected < passed or (refused and expected > passed):
                self.evidence.changed.add((operation_of(node), STAGES[min(expected, passed)]))
            near = Neighbours(
                {t.name: op for t in node.inputs if (op := neighbours.makers.get(t.name))},
                {t.name: op for t in node.outputs if (op := neighbours.readers.get(t.name))},
            )
            self.evidence.add(Sample(soc, node, near, passed, refused))

    def revise(self, everything: bool = False) -> None:
        """Induce again wherever the rules have been wrong."""
        entries = self.table.entries
        if everything:
            operations = {name.rpartition(".")[2] for name in entries if entries[name].types}
            self.evidence.changed = {(op, stage) for op in operations for stage in STAGES}
        for operation, stage in sorted(self.evidence.changed):
            entry = entries.setdefault(operation, Entry())
            kept = [rule for rule in entry.rules if rule.stage != stage or rule.is_about_vtcm]
            earlier = self._earlier.get(operation, ())
            earlier = [rule for rule in earlier if rule.stage == stage and not rule.is_about_vtcm]
            rules = [*kept, *self.evidence.rules(operation, stage, earlier)]
            entry.rules = sorted(rules, key=lambda rule: STAGES.index(rule.stage))
        self.evidence.changed.clear()
        self._judges = {soc: Judge(soc, self.table) for soc in self._backends}

    def _questions(
        self, fresh: Iterable[Chain]
    ) -> Iterator[tuple[Soc, Chain, Graph, list[Objection]]]:
        """New chains, and neighbours of the last round's surprises, with the rules' findings."""
        random, socs = self._random, list(self._backends)
        questions = [(random.choice(socs), chain) for chain in fresh]
        for soc, chain in self._surprises:
            others = random.sample(socs, min(3, len(socs)))
            questions += [(other, chain) for other in others if other != soc]
            for _ in range(_NEIGHBOURS):
                near = chain.mutated(random)
                questions.append((soc, near.mutated(random) if random.random() < 0.5 else near))
        self._surprises = []
        for soc, chain in dict.fromkeys(questions):
            if graph := self._generator.graph(chain):
                findings = list(self._judges[soc].examine(graph))
                if all(finding.kind == "rule" for finding in findings):
                    yield soc, chain, graph, findings

    def _keep_some_surprises(self, most: int) -> int:
        count = len(self._surprises)
        self._surprises = self._random.sample(self._surprises, min(most, count))
        return count

    def validation_round(self, count: int) -> tuple[int, int]:
        """Ask the first stage about single ops. Returns how many were asked, and mispredicted."""
        random = self._random
        names = [*variants(), *[None] * len(variants())]
        fresh = (self._generator.chain(random, 1, random.choice(names)) for _ in range(count))
        batches = defaultdict(list)
        for soc, chain, graph, findings in self._questions(fresh):
            passes = all(f.stage != "validate" for f in findings if f.node is graph.nodes[-1])
            if passes or random.random() < 8 * _RECHECKED:
                batches[soc].append((chain, graph, passes))
        for soc, batch in batches.items():
            answers = self._backends[soc].validate([graph.nodes[-1] for _, graph, _ in batch])
            for (chain, graph, expected), passes in zip(batch, answers, strict=True):
                self.record(soc, graph, graph.nodes[-1:], int(passes), refused=not passes)
                self._surprises += [(soc, chain)] * (passes != expected)
        self.revise()
        return sum(map(len, batches.values())), self._keep_some_surprises(count // 50)

    def graph_round(self, count: int, focus: Sequence[str | None] = (None,)) -> tuple[int, int]:
        """Take chains through every stage. Returns how many were asked, and mispredicted.

        Many more are made than asked, to find those that test the finalize rules. Each chain
        starts with one of the ops in `focus`, where None is any.
        """
        random, lengths = self._random, [1, 2, 3, 3, 4] if None in focus else [1, 1, 1, 2]

        def chains(count: int) -> list[Chain]:
            made = range(count)
            return [
                self._generator.chain(random, random.choice(lengths), random.choice(focus))
                for _ in made
            ]

        return self._round(chains(count), chains(_SIFTED * count))

    def sweep_round(self) -> tuple[int, int]:
        """A round with every op on every type that it takes, at every rank."""
        return self._round(list(self._generator.sweep(self._random)))

    def pair_round(self) -> tuple[int, int]:
        return self._round(list(self._generator.pairs(self._random)))

    def recipe_round(self, count: int) -> tuple[int, int]:
        """Ask about chains with the types that quantizers give, and then around the mistakes."""
        usual, self._generator = self._generator, BlindGenerator()
        waiting, self._surprises = self._surprises, []
        lengths = (self._random.choice([1, 1, 2, 3]) for _ in range(count))
        asked = wrong = 0
        for fresh in ([self._generator.chain(self._random, length) for length in lengths], []):
            for soc, chain, graph, findings in self._questions(fresh):
                self._ask(soc, chain, graph, verdict_from(findings))
                asked += 1
            wrong = wrong or len(self._surprises)
            self.revise()
        self._generator, self._surprises = usual, waiting
        return asked, wrong

    def _round(self, fresh: Sequence[Chain], spare: Sequence[Chain] = ()) -> tuple[int, int]:
        random, asked, tested = self._random, 0, Counter[object]()
        new = set(fresh)
        for soc, chain, graph, findings in self._questions(fresh):
            expected = verdict_from(findings)
            is_novel = any(self.evidence.finalized[_sort_of(soc, n)] < 2 for n in graph.nodes)
            is_open = expected.ok and (is_novel or chain not in new or random.random() < _FAMILIAR)
            if is_open or expected.stage in STAGES[1:] or random.random() < _RECHECKED:
                asked += 1
                self._ask(soc, chain, graph, expected)
        found, self._surprises = self._surprises, []
        for soc, chain, graph, findings in self._questions(spare):
            if len(findings) == 1 and findings[0].stage == "finalize":
                tested[rule := (operation_of(findings[0].node), findings[0].rule)] += 1
                if tested[rule] <= _TESTS_OF_A_RULE:
                    asked += 1
                    self._ask(soc, chain, graph, verdict_from(findings))
        self._surprises += found
        self.revise()
        return asked, self._keep_some_surprises(len(fresh) // 25)

    def _ask(self, soc: Soc, chain: Chain, graph: Graph, expected: Verdict) -> None:
        backend = self._backends[soc]
        verdict = backend.check(graph)
        names = [node.name for node in graph.nodes]
        at_fault = [expected.node or ""]
        if verdict.ok:
            self.record(soc, graph, graph.nodes, len(STAGES))
        elif verdict.stage and verdict.node:
            place = names.index(verdict.node)
            self.record(soc, graph, graph.nodes[:place], STAGES.index("finalize"))
            self.record(soc, graph, [graph.nodes[place]], STAGES.index(verdict.stage), True)
            at_fault = [verdict.node]
        elif verdict.stage == "finalize" and (expected.stage != "finalize" or len(names) == 1):
            part = shrink(graph, lambda part: not backend.check(part).ok)
            node, last = culprit(part), STAGES.index("finalize")
            self.record(soc, graph, graph.nodes, last)
            self.record(soc, part, [node], last, refused=True)
            if len(part.nodes) < len(names):
                self.record(soc, graph, [graph.nodes[names.index(node.name)]], last, refused=True)
            at_fault = [node.name for node in part.nodes]
        elif verdict.stage == "finalize":
            node = graph.nodes[names.index(at_fault[0])]
            self.record(soc, graph, [node], STAGES.index("finalize"), refused=True)
        if verdict.stage != expected.stage:
            self._surprises.append((soc, _trimmed(chain, graph, at_fault)))

    def take_as_given(self, graph: Graph) -> None:
        """Learn from a real graph, on every SoC that accepts it."""
        neighbours = Neighbours.of(graph)
        distinct = {likeness(node, neighbours): node for node in graph.nodes}
        for soc, backend in self._backends.items():
            if backend.check(graph).ok:
                self.record(soc, graph, distinct.values(), len(STAGES))


def _trimmed(chain: Chain, graph: Graph, names: Sequence[str]) -> Chain:
    """The part of the chain that makes these nodes."""
    places = [int(name.partition(".")[0]) for name in names if name]
    if not places:
        return chain
    first = next(node for node in graph.nodes if node.name == str(min(places)))
    start = attrs.evolve(first.inputs[0], name="start", role=Role.INPUT)
    return Chain(start, chain.links[min(places) : max(places) + 1])
