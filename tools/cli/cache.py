"""Show what the cache holds, or clear it."""

import argparse

import attrs

from npuc.ir.eviction import LIMIT_VARIABLE, size_limit
from npuc.ir.files import cache_root
from npuc.ir.sizes import size_text
from npuc.tools.cli.support.arguments import add_format, print_json
from npuc.tools.compiling import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    add_format(parser)


def run(args: argparse.Namespace) -> int:
    limit = size_limit()
    parts = cache.clear() if args.action == "clear" else cache.contents()
    total = sum(part.bytes for part in parts)
    if args.format == "json":
        sizes = {"bytes": total, "limit_bytes": limit}
        print_json({"path": str(cache_root()), **sizes, "parts": [*map(attrs.asdict, parts)]})
    elif args.action == "clear":
        print(f"removed {size_text(total)} from {cache_root()}")
    else:
        print(f"{cache_root()}: {size_text(total)} of {size_text(limit)} ({LIMIT_VARIABLE})")
        for part in parts:
            print(f"  {part.name:12}{size_text(part.bytes):>10}  {part.holds}")
    return 0
