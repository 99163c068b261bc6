"""`npuc run --image`, and `/image` in a chat."""

import argparse
import shlex
from contextlib import suppress
from pathlib import Path

from npuc.importers.media.images import read_image
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError


def add_image_argument(parser: argparse.ArgumentParser) -> None:
    about = "show the model this image, before the prompt or the chat's first turn; may be repeated"
    parser.add_argument("--image", type=Path, action="append", metavar="FILE", help=about)


def given_images(args: argparse.Namespace) -> list[Array]:
    """They are read at once, so that a bad file is found before a model is compiled."""
    if args.image and (args.raw or args.audio):
        cause = "--audio" if args.audio else "--raw, since it needs the chat template"
        raise InputError(f"--image cannot go with {cause}")
    return [*map(read_image, args.image or ())]


def typed_image(name: str) -> Array:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    if not name:
        raise InputError("/image needs the name of a file")
    with suppress(ValueError, OSError):
        if not Path(name).expanduser().exists():
            [name] = shlex.split(name)
    return read_image(name)
