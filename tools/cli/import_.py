"""Write a model as textual IR: the first step of `compile`."""

import argparse
import sys
from pathlib import Path

from npuc.importers.hf.multimodal import ImageOptions
from npuc.importers.model import import_model
from npuc.importers.traced import trust
from npuc.ir import registry
from npuc.ir.text import print_module, save_module
from npuc.tools.cli.support.arguments import add_dims, add_flags, given_dims, given_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a checkpoint, a GGUF file or an ONNX file")
    add_dims(parser)
    add_flags(parser, [ImageOptions], "a model that sees")
    parser.add_argument("--trust-remote-code", action="store_true", help=trust.HELP)
    parser.add_argument("-o", "--output", metavar="FILE.mlir", help="by default, standard output")
    parser.add_argument(
        "--lora", action="append", default=[], metavar="DIR", help="merge this PEFT adapter"
    )
    parser.add_argument(
        "--load", type=Path, action="append", default=[], metavar="FILE", help="a plugin's file"
    )


def run(args: argparse.Namespace) -> int:
    with registry.loaded(args.load), ImageOptions(**given_flags(args, [ImageOptions])).applied():
        module = import_model(args.model, args.lora, given_dims(args.dim))
    if args.output in (None, "-"):
        sys.stdout.write(print_module(module))
    else:
        save_module(module, Path(args.output))
    return 0
