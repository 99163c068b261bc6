"""Learn the HTP's rules from the installed SDK, or test them against it.

python -m survey learn -o targets/htp/rules/rules.txt
python -m survey audit MORE_RULES.txt -o targets/htp/rules/rules.txt
python -m survey refute -o targets/htp/rules/rules.txt
python -m survey test --graphs 5000
"""

import argparse
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from random import Random

from rich.console import Console
from rich.progress import track

from npuc.dialects.qnn import json_format
from npuc.ir.diagnostics import NpucError, unknown_name
from npuc.ir.files import read_text, replacing
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.rules.facts import WEIGHTED
from npuc.targets.htp.rules.table import TABLE_FILE, Basis, Entry, Table, shipped_table
from npuc.targets.socs import SURVEYED, Soc, find_soc
from survey import agreement
from survey.audit import audited
from survey.changes import changes
from survey.learner import Learner
from survey.refute import Refuter
from survey.signatures import learn_types
from survey.specimens import variants
from survey.specimens.layout import Unusual
from survey.vtcm import learn_vtcm

_CPU_SECONDS_A_GRAPH = 4
_CPU_SECONDS_TO_OVERFLOW = 0.7
_INTRICATE = (*WEIGHTED, "MatMul", "Conv2d", "Gather", "Gather", "Resize", "HadamardTransform")
_KINDS = ("validate", "sweep", "pairs", "products", "ops", "chains", "recipes")


def _say(*words: object) -> None:
    print(*words, file=sys.stderr, flush=True)


def _with_every_op(table: Table, backends: Mapping[Soc, Backend]) -> Table:
    """The table, with the types and the needs for VTCM of the ops that it lacks."""
    # Overflow shows at once, so a graph that is still being compiled after that has fitted.
    with Backend("SM8650", _CPU_SECONDS_TO_OVERFLOW) as impatient:
        for variant in (
            name
            for name in variants()
            if name not in table.entries or not table.entries[name].types
        ):
            _say("types of", variant)
            entry = table.entries.setdefault(variant, Entry())
            entry.types = learn_types(variant, backends)
            if "." not in variant and entry.types:
                entry.rules += learn_vtcm(variant, entry, impatient)
    return table


def _learn(args: argparse.Namespace, backends: Mapping[Soc, Backend]) -> int:
    start = Table.parse(read_text(args.start))
    sdk = next(iter(backends.values())).sdk()
    if start.sdk != sdk:
        start = Table(sdk, {name: Entry({}, e.documented()) for name, e in start.entries.items()})
    table = _with_every_op(start, backends)
    learner = Learner(table, backends, Random(f"learn {args.seed}"))
    if args.evidence and args.evidence.exists():
        for sample in pickle.loads(args.evidence.read_bytes()):
            learner.evidence.add(sample)
    learner.revise(everything=True)
    for path in args.given:
        learner.take_as_given(json_format.read_graph(path))
    taken = [name for name, entry in table.entries.items() if entry.types]
    rounds: dict[str, Callable[[], object]] = {
        "validate": lambda: learner.validation_round(15000),
        "sweep": learner.sweep_round,
        "pairs": learner.pair_round,
        "products": lambda: learner.graph_round(1500, _INTRICATE),
        "ops": lambda: learner.graph_round(4000, [name for name in taken if "." not in name]),
        "chains": lambda: learner.graph_round(3000),
        "recipes": lambda: learner.recipe_round(8000),
    }
    for kind in args.rounds:
        _say(f"{kind}: asked and wrong", rounds[kind]())
    learner.revise(everything=True)
    if args.evidence:
        with replacing(args.evidence) as partial:
            partial.write_bytes(pickle.dumps(learner.evidence.samples))
    return _write(table, args, backends)


def _audit(args: argparse.Namespace, backends: Mapping[Soc, Backend]) -> int:
    others = [Table.parse(read_text(path)) for path in args.tables]
    graphs = islice(agreement.random_graphs(shipped_table(), args.seed, "audit"), args.graphs)
    counted = track(graphs, "graphs", args.graphs, console=Console(stderr=True))
    return _write(audited(shipped_table(), others, backends, counted), args, backends)


def _refute(args: argparse.Namespace, backends: Mapping[Soc, Backend]) -> int:
    table, verbs = Table.parse(read_text(args.start)), Counter[str]()
    if unknown := set(args.ops) - set(table.entries):
        raise unknown_name("op", min(unknown), table.entries)
    refuter = Refuter(table, backends, args.seed, args.patience)
    bases: list[Basis] = ["guessed"] if args.guesses else ["guessed", "learned"]
    for name in track(args.ops or list(table.entries), "ops", console=Console(stderr=True)):
        for rule, outcome in refuter.revise(name, bases):
            verbs[outcome.verb] += 1
            print(f"[{name}] {rule}: {outcome.verb}, in {outcome.trials} trials", flush=True)
    print(", ".join(f"{count} {verb}" for verb, count in verbs.most_common()))
    with replacing(args.output) as partial:
        partial.write_text(str(table), encoding="utf-8")
    return 0


def _write(table: Table, args: argparse.Namespace, backends: Mapping[Soc, Backend]) -> int:
    before = shipped_table()
    with replacing(args.output) as partial:
        partial.write_text(str(table), encoding="utf-8")
    print(f"changes from QAIRT {before.sdk} to {table.sdk}:")
    graphs = islice(agreement.random_graphs(table, args.seed), 3000)
    print(*changes(before, table, list(backends), graphs), sep="\n")
    return 0


def _test(args: argparse.Namespace, backends: Mapping[Soc, Backend]) -> int:
    done = []
    source, dice = shipped_table() if args.from_table else None, Unusual if args.unusual else Random
    graphs = agreement.random_graphs(source, args.seed, dice=dice)
    for trial in agreement.trials(shipped_table(), backends, islice(graphs, args.graphs)):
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
    parser = argparse.ArgumentParser(prog="python -m survey")
    commands = parser.add_subparsers(required=True)
    learn = commands.add_parser("learn", help="write a new table, and say what changed")
    learn.add_argument("-o", "--output", type=Path, required=True)
    learn.add_argument("--start", type=Path, default=TABLE_FILE, help="the table to improve")
    learn.add_argument(
        "--rounds",
        nargs="*",
        choices=_KINDS,
        default=["validate"] * 3 + [*_KINDS] * 5,
        help="what to ask about, in order; a round takes under a CPU minute",
    )
    learn.add_argument(
        "--evidence", type=Path, metavar="FILE", help="keep the answers here, for the next run"
    )
    learn.add_argument(
        "--given", type=Path, nargs="*", default=[], help="real graphs to learn from"
    )
    learn.set_defaults(run=_learn)
    audit = commands.add_parser("audit", help="keep the rules that hold, of ours and of others")
    audit.add_argument("tables", type=Path, nargs="*", help="more rules to try")
    audit.add_argument("-o", "--output", type=Path, required=True)
    audit.add_argument("--graphs", type=int, default=120_000, help="to look through for trials")
    audit.set_defaults(run=_audit)
    refute = commands.add_parser("refute", help="try each rule on shapes that `learn` never draws")
    refute.add_argument("ops", nargs="*", help="whose rules to try (default: all)")
    refute.add_argument("-o", "--output", type=Path, required=True)
    refute.add_argument("--start", type=Path, default=TABLE_FILE, help="the table to try")
    refute.add_argument("--guesses", action="store_true", help="try only the guessed rules")
    refute.add_argument("--patience", type=int, default=120, help="graphs to draw for one trial")
    refute.set_defaults(run=_refute)
    test = commands.add_parser("test", help="compare the rules with the backend on random graphs")
    test.add_argument("--graphs", type=int, default=5000)
    test.add_argument("--from-table", action="store_true", help="draw types as the learner does")
    test.add_argument("--unusual", action="store_true", help="draw shapes as `refute` does")
    test.add_argument("--save", type=Path, metavar="DIR", help="keep the graphs they disagree on")
    test.set_defaults(run=_test)
    for command in (learn, audit, refute, test):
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
