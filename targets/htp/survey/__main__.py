"""Learn the HTP's rules from the installed SDK, or test them against it.

python -m npuc.targets.htp.survey learn -o targets/htp/rules/rules.txt
python -m npuc.targets.htp.survey audit MORE_RULES.txt -o targets/htp/rules/rules.txt
python -m npuc.targets.htp.survey test --graphs 5000
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from random import Random

from rich.console import Console
from rich.progress import track

from npuc.dialects.qnn import json_format
from npuc.ir.diagnostics import NpucError
from npuc.ir.files import read_text, replacing
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.rules.facts import NORMS, PRODUCTS
from npuc.targets.htp.rules.table import Entry, Table, shipped_table
from npuc.targets.htp.socs import SURVEYED, Soc, find_soc
from npuc.targets.htp.survey import agreement
from npuc.targets.htp.survey.audit import audited
from npuc.targets.htp.survey.changes import changes
from npuc.targets.htp.survey.learner import Learner
from npuc.targets.htp.survey.signatures import learn_types
from npuc.targets.htp.survey.specimens import variants
from npuc.targets.htp.survey.vtcm import learn_vtcm

_CPU_SECONDS_A_GRAPH = 4
_CPU_SECONDS_TO_OVERFLOW = 0.7
_INTRICATE = ("MatMul", *PRODUCTS, *NORMS, "Gather", "HadamardTransform")


def _say(*words: object) -> None:
    print(*words, file=sys.stderr, flush=True)


def _learn(args: argparse.Namespace, backends: Mapping[Soc, Backend]) -> int:
    table = Table(next(iter(backends.values())).sdk(), {})
    # Overflow shows at once, so a graph that is still being compiled after that has fitted.
    with Backend("SM8650", _CPU_SECONDS_TO_OVERFLOW) as impatient:
        for variant in variants():
            _say("types of", variant)
            entry = table.entries[variant] = Entry(learn_types(variant, backends))
            if "." not in variant and entry.types:
                entry.rules += learn_vtcm(variant, entry, impatient)
    learner = Learner(table, backends, Random(f"learn {args.seed}"))
    learner.revise(everything=True)
    for _ in range(3):
        _say("validate: asked and wrong", learner.validation_round(15000))
    for path in args.given:
        json_format.search_weights_near(path)
        learner.take_as_given(json_format.read_graph(path))
    for _ in range(args.rounds):
        for kind, ask in (
            ("every op", learner.sweep_round),
            ("pairs", learner.pair_round),
            ("products and norms", lambda: learner.graph_round(1200, _INTRICATE)),
            ("chains", lambda: learner.graph_round(4000)),
        ):
            _say(f"{kind}: asked and wrong", ask())
    learner.revise(everything=True)
    return _write(table, args, backends)


def _audit(args: argparse.Namespace, backends: Mapping[Soc, Backend]) -> int:
    others = [Table.parse(read_text(path)) for path in args.tables]
    graphs = islice(agreement.random_graphs(shipped_table(), args.seed, "audit"), args.graphs)
    counted = track(graphs, "graphs", args.graphs, console=Console(stderr=True))
    return _write(audited(shipped_table(), others, backends, counted), args, backends)


def _write(table: Table, args: argparse.Namespace, backends: Mapping[Soc, Backend]) -> int:
    before = shipped_table()
    with replacing(args.output) as partial:
        partial.write_text(str(table), encoding="utf-8")
    print(f"changes from QAIRT {before.sdk} to {table.sdk}:")
    graphs = islice(agreement.random_graphs(table, args.seed), 20000)
    print(*changes(before, table, list(backends), graphs), sep="\n")
    return 0


def _test(args: argparse.Namespace, backends: Mapping[Soc, Backend]) -> int:
    done = []
    for trial in agreement.trials(shipped_table(), backends, args.graphs, args.seed):
        done.append(trial)
        if not trial.agrees:
            ops = ", ".join(node.type for node in trial.graph.nodes)
            expected, found = (v.stage or "ok" for v in (trial.expected, trial.verdict))
            _say(f"{len(done)}: {ops} on {trial.soc.name}: expected {expected}, and got {found}")
            if args.save:
                args.save.mkdir(parents=True, exist_ok=True)
                json_format.write_graph(
                    trial.graph, args.save / f"{len(done)}.{trial.soc.name}.json"
                )
    print(*agreement.summary(done), sep="\n")
    return 0


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m npuc.targets.htp.survey")
    commands = parser.add_subparsers(required=True)
    learn = commands.add_parser("learn", help="write a new table, and say what changed")
    learn.add_argument("-o", "--output", type=Path, required=True)
    learn.add_argument("--rounds", type=int, default=6, help="about 4 CPU minutes each")
    learn.add_argument(
        "--given", type=Path, nargs="*", default=[], help="real graphs to learn from"
    )
    learn.set_defaults(run=_learn)
    audit = commands.add_parser("audit", help="keep the rules that hold, of ours and of others")
    audit.add_argument("tables", type=Path, nargs="*", help="more rules to try")
    audit.add_argument("-o", "--output", type=Path, required=True)
    audit.add_argument("--graphs", type=int, default=120_000, help="to look through for trials")
    audit.set_defaults(run=_audit)
    test = commands.add_parser("test", help="compare the rules with the backend on random graphs")
    test.add_argument("--graphs", type=int, default=5000)
    test.add_argument("--save", type=Path, metavar="DIR", help="keep the graphs they disagree on")
    test.set_defaults(run=_test)
    for command in (learn, audit, test):
        command.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(words)
    try:
        with ExitStack() as stack:
            socs = map(find_soc, SURVEYED)
            backends = {s: stack.enter_context(Backend(s, _CPU_SECONDS_A_GRAPH)) for s in socs}
            status: int = args.run(args, backends)
    except NpucError as error:
        _say(error)
        return error.exit_status
    return status


if __name__ == "__main__":
    sys.exit(main())
