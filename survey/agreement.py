"""How often the rules give the backend's verdict, on graphs that they were not learned from."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from random import Random

import attrs

from npuc.dialects.qnn.graph import Graph
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.records import Verdict
from npuc.targets.htp.rules.judge import Judge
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

    @property
    def agrees(self) -> bool:
        return self.expected.ok == self.verdict.ok


def random_graphs(table: Table | None, seed: int, purpose: str = "test") -> Iterator[Graph]:
    """Chains of up to four ops, whose types are drawn from the table if one is given.

    Each `purpose` has seeds of its own, as the learner has.
    """
    random = Random(f"{purpose} {seed}")
    generator = Generator(table, _WILDNESS) if table else BlindGenerator()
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
        yield Trial(judge.soc, graph, judge.verdict(graph), backends[judge.soc].check(graph))


def summary(done: list[Trial]) -> Iterator[str]:
    def share(label: str, outcomes: list[bool]) -> str:
        percent = f"{sum(outcomes) / len(outcomes):.2%}" if outcomes else "-"
        return f"{label:<28}{sum(outcomes):>6} of {len(outcomes):<6}{percent:>8}"

    refused = [trial for trial in done if not trial.verdict.ok]
    yield share("accepted by the backend", [t.agrees for t in done if t.verdict.ok])
    yield share("refused by the backend", [t.agrees for t in refused])
    for stage in sorted(Counter(str(trial.verdict.stage) for trial in refused)):
        yield share(f"  in {stage}", [t.agrees for t in refused if t.verdict.stage == stage])
    named = [trial for trial in refused if trial.verdict.node]
    yield share("the same op is named", [t.expected.node == t.verdict.node for t in named])
