"""How often the rules give the backend's verdict, on graphs that they were not learned from."""

from collections.abc import Iterable, Iterator, Mapping
from random import Random

import attrs

from npuc.dialects.qnn.graph import Graph
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.records import Verdict
from npuc.targets.htp.rules.judge import Judge, verdict_from
from npuc.targets.htp.rules.table import Table
from npuc.targets.socs import Soc
from survey.blind import BlindGenerator
from survey.chains import Generator

_WILDNESS = 0.1


@attrs.frozen
class Trial:
    soc: Soc
    graph: Graph
    expected: Verdict
    verdict: Verdict
    is_unchecked: bool
    """Whether only a guess speaks against the graph."""

    @property
    def agrees(self) -> bool:
        return self.expected.ok == self.verdict.ok


def random_graphs(
    table: Table | None, seed: int, purpose: str = "test", dice: type[Random] = Random
) -> Iterator[Graph]:
    """Chains of up to four ops, whose types are drawn from the table if one is given.

    Each `purpose` has seeds of its own, as the learner has.
    """
    random = dice(f"{purpose} {seed}")
    generator = Generator(table, _WILDNESS, dice) if table else BlindGenerator(dice)
    while True:
        if graph := generator.graph(generator.chain(random, random.choice([1, 1, 2, 3, 4]))):
            yield graph


def trials(
    table: Table, backends: Mapping[Soc, Backend], graphs: Iterable[Graph]
) -> Iterator[Trial]:
    """Each graph goes to the next SoC in turn."""
    judges = [Judge(soc, table) for soc in backends]
    for index, graph in enumerate(graphs):
        judge = judges[index % len(judges)]
        found = list(judge.examine(graph))
        expected, verdict = verdict_from(found), backends[judge.soc].check(graph)
        is_unchecked = not expected.ok and not any(finding.is_refusal for finding in found)
        yield Trial(judge.soc, graph, expected, verdict, is_unchecked)


def summary(done: list[Trial]) -> Iterator[str]:
    def row(label: str, group: list[Trial]) -> str:
        unchecked = sum(trial.is_unchecked for trial in group)
        right = sum(trial.agrees and not trial.is_unchecked for trial in group)
        counts = (right, unchecked, len(group) - right - unchecked)
        cells = (f"{count:>8} {count / max(1, len(group)):>7.2%}" for count in counts)
        return f"{label:<16}{len(group):>7}{''.join(cells)}"

    refused = [trial for trial in done if not trial.verdict.ok]
    yield f"{'the backend':<16}{'graphs':>7}{'right':>16}{'unchecked':>16}{'wrong':>16}"
    yield row("accepts", [trial for trial in done if trial.verdict.ok])
    yield row("refuses", refused)
    for stage in sorted({str(trial.verdict.stage) for trial in refused}):
        yield row(f"  in {stage}", [trial for trial in refused if trial.verdict.stage == stage])
    same = [t.expected.node == t.verdict.node for t in refused if t.verdict.node]
    yield f"the same op is named in {sum(same)} of {len(same)}"
