"""`npuc-opt`: run passes on textual IR."""

import argparse
import difflib
import functools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc import __version__
from npuc.ir import blobs, registry, remarks
from npuc.ir.diagnostics import Diagnostic, InputError, NpucError, RefusalError, nearest
from npuc.ir.files import cache_root, read_text
from npuc.ir.pass_manager import Reproducing, run_pipeline
from npuc.ir.pipeline import parse_pipeline, pipeline_text
from npuc.ir.rewriting import functions
from npuc.ir.text import blob_names, parse_module, print_module, save_text
from npuc.tools.cli.support.arguments import add_dims, add_flags, given_dims, given_flags
from npuc.tools.cli.support.display import showing_progress
from npuc.tools.cli.support.streams import read_input, use_utf8
from npuc.tools.opt import expectations, reference
from npuc.tools.opt.picture import picture
from npuc.tools.opt.watching import STOPS, WatchOptions, until

_SEPARATOR = "// -----"
_STANDARD_STREAM = Path("-")
_GRAPH_FILES = (".json", ".onnx")


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="npuc-opt",
        description="Run passes on textual IR. A pass can also be given as a flag: --fuse-rmsnorm.",
        epilog="Flags may be spelled as for mlir-opt, with one dash or an mlir- prefix.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("input", nargs="?", type=Path, default=_STANDARD_STREAM, help="IR, QNN JSON or ONNX")
    add("-o", "--output", type=Path, default=_STANDARD_STREAM, help="IR or QNN JSON")
    add_dims(parser)
    add(
        *("--pipeline", "-p", "--passes", "--pass-pipeline"),
        action="append",
        default=[],
        metavar="TEXT",
        help="the passes to run, as in 'first,second{option=1}', or @FILE",
    )
    add("--load", type=Path, action="append", default=[], metavar="FILE.py", help="add a plugin")
    add("--version", action="version", version=f"npuc-opt {__version__}")

    add = parser.add_argument_group("looking things up").add_argument
    flag = functools.partial(add, action="store_true")
    flag("--list-passes", help="list the passes and pipelines, with their options")
    add("--help-pass", metavar="NAME", help="describe one of them, with an example")
    flag("--print-pipeline", "--dump-pass-pipeline", help="spell the pipeline out, and stop")

    add_flags(parser, [WatchOptions], "watching the passes, on standard error")
    add = parser.add_argument_group("other results").add_argument
    add("--statistics", "--pass-statistics", dest="timing", action="store_true", help="--timing")
    add("--compile-to", metavar="STOP", help=f"stop after {STOPS}")
    add("--view-op-graph", action="store_true", help="write a Graphviz picture in place of the IR")
    add("--reproducer", type=Path, metavar="FILE", help="where a failing pass leaves its input")

    add = parser.add_argument_group("text and tests").add_argument
    flag = functools.partial(add, action="store_true")
    add("--verify-each", action=argparse.BooleanOptionalAction, default=True)
    flag("--split-input-file", help=f"treat the parts between '{_SEPARATOR}' lines separately")
    flag("--verify-diagnostics", help="check diagnostics against expected-error comments")
    flag("--print-op-generic", help="print MLIR's generic form")
    flag("--print-debuginfo", help="print every op's location")
    flag("--allow-unregistered-dialect", help="accept unknown ops in generic form")
    return parser


def _respelled(words: Sequence[str], flags: Sequence[str]) -> Iterator[str]:
    """The arguments, with mlir-opt's spellings turned into ours."""
    for word in words:
        match = re.fullmatch(r"(?:--|-(?=\w\w))(?:mlir-)?([a-z][\w-]*)(?:=(.*))?", word, re.DOTALL)
        if not match:
            yield word
        elif match[1] == "verify-each" and match[2] is not None:
            yield "--no-verify-each" if match[2] in ("0", "false") else "--verify-each"
        elif f"--{match[1]}" in flags:
            yield f"--{match[1]}" if match[2] is None else f"--{match[1]}={match[2]}"
        elif flag := nearest(match[1], (flag[2:] for flag in flags if _is_slip(match[1], flag))):
            raise InputError(f"unknown option '{word}'", help=f"did you mean '--{flag}'?")
        else:
            yield f"--pipeline={match[1]}{{{(match[2] or '').strip('{}')}}}"


def _is_slip(name: str, flag: str) -> bool:
    return difflib.SequenceMatcher(None, name, flag[2:]).ratio() > 0.85


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        use_utf8()
    try:
        parser = argument_parser()
        words = _respelled(sys.argv[1:] if argv is None else argv, [*parser._option_string_actions])
        args = parser.parse_args(list(words))
        with registry.loaded(args.load), showing_progress():
            return run(args)
    except NpucError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    except MemoryError:
        print("error: this machine ran out of memory", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        sys.stdout = None
        return 141
    except OSError as error:
        print(f"error: {error.filename or 'standard output'}: {error.strerror}", file=sys.stderr)
        return 2


def run(args: argparse.Namespace) -> int:
    if args.list_passes or args.help_pass:
        print(reference.describe_step(args.help_pass) if args.help_pass else reference.list_steps())
        return 0
    texts = (read_text(Path(text[1:])) if text.startswith("@") else text for text in args.pipeline)
    passes = [step for text in texts for step in parse_pipeline(text)]
    passes = until(args.compile_to, passes) if args.compile_to else passes
    if args.print_pipeline:
        print(pipeline_text(passes))
        return 0
    name, text = _read(args.input)
    if not text.strip() and args.input.suffix.lower() not in _GRAPH_FILES:
        remarks.warn(f"{name} is empty")
    modules, failures = [], []
    for part in _parts(text) if args.split_input_file else [text]:
        try:
            transform = _transform_expecting if args.verify_diagnostics else _transform
            modules += transform(part, name, passes, args)
        except NpucError as error:
            failures.append(error)
    if not failures or (args.split_input_file and args.output == _STANDARD_STREAM):
        _write(modules, args)
    if failures:
        print(*failures, sep="\n\n", file=sys.stderr)
    return max((error.exit_status for error in failures), default=0)


def _read(path: Path) -> tuple[str, str]:
    if path.suffix.lower() in _GRAPH_FILES:
        return str(path), ""
    if path != _STANDARD_STREAM:
        return str(path), read_text(path)
    if sys.stdin.isatty():
        print("npuc-opt: reading IR from the terminal; end it with Ctrl-D", file=sys.stderr)
    return "<stdin>", read_input(sys.stdin.read)


def _parts(text: str) -> Iterator[str]:
    """Each part, after enough blank lines to keep its line numbers."""
    lines_before = 0
    for part in re.split(rf"(?m)^[ \t]*{_SEPARATOR}[ \t\r]*$", text):
        yield "\n" * lines_before + part
        lines_before += part.count("\n")


def _renderer(args: argparse.Namespace) -> Callable[[ModuleOp], str]:
    return functools.partial(
        print_module, generic=args.print_op_generic, locations=args.print_debuginfo
    )


def _parse(text: str, name: str, args: argparse.Namespace) -> ModuleOp:
    if args.input.suffix.lower() == ".onnx":
        from npuc.importers.onnx.graphs import import_onnx

        return import_onnx(args.input, given_dims(args.dim))
    if args.dim:
        raise InputError("--dim applies only to an ONNX file")
    if args.input.suffix.lower() == ".json":
        from npuc.importers.qnn_json import import_qnn_json

        return import_qnn_json(args.input)
    context = registry.current().context()
    context.allow_unregistered = args.allow_unregistered_dialect
    return parse_module(text, context, name)


def _transform(
    text: str,
    name: str,
    passes: list[ModulePass],
    args: argparse.Namespace,
    receiver: Callable[[Diagnostic], None] | None = None,
) -> list[ModuleOp]:
    module = _parse(text, name, args)
    keep = not args.verify_diagnostics
    reproducing = Reproducing(crashes=keep, refusals=keep, path=args.reproducer)
    watch = WatchOptions(**given_flags(args, [WatchOptions]))
    with (
        remarks.receiving(receiver or functools.cache(remarks.show_warnings)),
        attrs.evolve(watch, remarks=watch.remarks and keep).watching(
            passes, _renderer(args)
        ) as observers,
    ):
        if passes and any(op.dialect_name() == "llm" for op in module.walk()):
            from npuc.tools.gate.recorder import Recorder

            observers.append(Recorder())
        run_pipeline(
            module, passes, observers, verify_each=args.verify_each, reproducing=reproducing
        )
    return [module]


def _transform_expecting(
    text: str, name: str, passes: list[ModulePass], args: argparse.Namespace
) -> list[ModuleOp]:
    modules, produced = [], list[Diagnostic]()
    try:
        modules = _transform(text, name, passes, args, produced.append)
    except NpucError as error:
        produced += error.diagnostics
    if problems := expectations.mismatches(text, name, list(dict.fromkeys(produced))):
        raise RefusalError(*problems)
    return modules


def _write_graph(modules: list[ModuleOp], path: Path) -> None:
    from npuc.importers.qnn_json import export_qnn_json

    graphs = [function for module in modules for function in functions(module)]
    if len(graphs) != 1:
        message = f"{path} can hold one QNN graph, but there are {len(graphs)} functions"
        raise InputError(message, help="`npuc emit` writes each graph of a model")
    export_qnn_json(graphs[0], path)


def _write(modules: list[ModuleOp], args: argparse.Namespace) -> None:
    if args.output.suffix.lower() == ".onnx":
        raise InputError("npuc-opt does not write ONNX", help="name OUT.mlir or OUT.json")
    if args.output.suffix == ".json":
        _write_graph(modules, args.output)
        return
    is_picture = args.view_op_graph or args.output.suffix == ".dot"
    text = f"\n{_SEPARATOR}\n".join(map(picture if is_picture else _renderer(args), modules))
    names = {name for module in modules for name in blob_names(module) if not is_picture}
    if args.output != _STANDARD_STREAM:
        save_text(text, names, args.output)
        return
    # The next command in a pipe can't know the input's folder, but it does look in the cache.
    beside = blobs.folder_beside(args.input)
    blobs.export([n for n in names if (beside / f"{n}.npy").is_file()], cache_root() / "blobs")
    sys.stdout.write(text)
    sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
