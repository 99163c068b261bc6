"""The `npuc` command. Each module beside this one is a subcommand, imported only if named."""

import argparse
import ctypes
import importlib
import os
import pkgutil
import platform
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import npuc
from npuc.importers.traced.trust import trusting
from npuc.ir.diagnostics import InputError, NpucError, unknown_name
from npuc.tools.cli.support.arguments import Parser, print_json
from npuc.tools.cli.support.display import showing_progress
from npuc.tools.cli.support.streams import use_utf8

_NOT_SUBCOMMANDS = ("main", "opt")


def main(argv: Sequence[str] | None = None) -> int:
    args = argparse.Namespace()
    try:
        if argv is None:
            # So that a polite kill cleans up as Ctrl-C does.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            use_utf8()
            _reuse_large_allocations()
        return _dispatch(list(sys.argv[1:] if argv is None else argv), args)
    except NpucError as error:
        return _report(error, args)
    except KeyboardInterrupt:
        print("\nerror: interrupted; finished stages are cached", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _report(InputError(f"{place}{error.strerror or error}"), args)
    except MemoryError:
        return _report(InputError("this machine ran out of memory"), args)


def _reuse_large_allocations() -> None:
    """glibc maps each large array afresh, and the page faults cost a third of calibration."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 128 << 20)


def _report(error: NpucError, args: argparse.Namespace) -> int:
    print(error, file=sys.stderr)
    if getattr(args, "format", None) == "json" and error.exit_status == 1:
        print_json({"ok": False, "diagnostics": [each.to_json() for each in error.diagnostics]})
    return error.exit_status


def _subcommands() -> dict[str, str]:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    names = (m.name for m in modules if not m.ispkg and m.name not in _NOT_SUBCOMMANDS)
    return {name.removesuffix("_"): f"npuc.tools.cli.{name}" for name in names}


def _dispatch(words: list[str], args: argparse.Namespace) -> int:
    subcommands = _subcommands()
    if words[:1] == ["--version"]:
        print(f"npuc {npuc.__version__}")
        return 0
    if not words or words[0] in ("-h", "--help", "help"):
        print(_overview(subcommands), file=sys.stdout if words else sys.stderr)
        return 0 if words else 2
    if words[0] not in subcommands:
        raise unknown_name("command", words[0], subcommands)
    module = importlib.import_module(subcommands[words[0]])
    parser = Parser(prog=f"npuc {words[0]}", description=module.__doc__, allow_abbrev=False)
    module.add_arguments(parser)
    parser.parse_args(words[1:], args)
    with showing_progress(), trusting(getattr(args, "trust_remote_code", False)):
        status: int = module.run(args)
    sys.stdout.flush()
    return status


def _overview(subcommands: dict[str, str]) -> str:
    lines = ["usage: npuc COMMAND [--help]", "", str(npuc.__doc__).partition("\n")[0], ""]
    for name, module in subcommands.items():
        summary = str(importlib.import_module(module).__doc__).partition("\n")[0]
        lines.append(f"  {name:9} {summary}")
    return "\n".join([*lines, "", "To run passes on textual IR, use npuc-opt."])


if __name__ == "__main__":
    sys.exit(main())
