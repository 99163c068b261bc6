"""`npuc run --audio`."""

import argparse
from contextlib import AbstractContextManager
from pathlib import Path

import attrs

from npuc.ir.diagnostics import InputError
from npuc.ir.options import declared
from npuc.tools.cli.support.arguments import add_flags, given_flags, print_json
from npuc.tools.running.hearing import Hearing, clock, samples_of
from npuc.tools.running.model import Model
from npuc.tools.running.settings import Settings


def add_speech_arguments(parser: argparse.ArgumentParser) -> None:
    about = "transcribe this WAV, FLAC, MP3 or Ogg file; --prompt then gives words to expect"
    parser.add_argument("--audio", type=Path, metavar="FILE", help=about)
    add_flags(parser, [Hearing], "transcribing")


def check_speech_flags(args: argparse.Namespace) -> None:
    kind = Settings if args.audio else Hearing
    idle = [
        declared(kind)[name].flag
        for name in given_flags(args, [kind])
        if vars(args)[name] is not False
    ]
    if idle := idle + ["--system"] * bool(args.audio and args.system is not None):
        raise InputError(f"{idle[0]} has no use {'with' if args.audio else 'without'} --audio")


def transcribe(args: argparse.Namespace, opened: AbstractContextManager[Model]) -> None:
    samples = samples_of(args.audio)  # a bad file is found before a model is compiled
    with opened as model:
        transcript = model.transcribe(
            samples, prompt=args.prompt or "", **given_flags(args, [Hearing])
        )
    if args.format == "json":
        print_json(attrs.asdict(transcript) | {"bundle": str(model.bundle.path)})
    elif "timestamps" in args:
        for each in transcript.segments:
            print(f"[{clock(each.start)} --> {clock(each.end)}] {each.text}")
    else:
        print(transcript.text)
