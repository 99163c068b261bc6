"""Samples for an entry that takes features, to calibrate on and to score on."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import attrs
import numpy as np

from npuc.dialects.model import ports
from npuc.importers.examples import DATE
from npuc.importers.media import audio, drawings, images
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError

_SEEDED_SAMPLES = 8
_MOST_OWN_SAMPLES = 16
_ANY_QUESTION = "What is in this picture?"
_T = TypeVar("_T")


@attrs.frozen(eq=False)
class Showing:
    """A turn of a chat about one picture. `text` stands for its `views` in the prompt."""

    port: ports.Pixels
    text: str
    views: Sequence[ports.Text]
    question: str
    answer: str = ""

    @staticmethod
    def of(port: ports.Pixels, pixels: Array, *turn: str, views: int = 1) -> "Showing":
        return Showing(port, *images.shown(port, pixels, views), *turn or [_ANY_QUESTION])

    def tokens(self, tokenizer: Tokenizer, most: int | None = None) -> list[int]:
        """Of the prompt and its answer."""
        if tokenizer.chat_template is None:
            asked = tokenizer.encode(f"{self.text}{self.question}\n")
        else:
            parts = [{"type": "image"}, {"type": "text", "text": self.question}]
            message, mark = {"role": "user", "content": parts}, images.tiling_of(self.port).mark
            asked = tokenizer.encode_chat([message], date=DATE, images=[self.text], mark=mark)
        if most and (end := self.port.end_in(asked)) >= most:
            fault = f"a picture ends at token {end}, so a context of {most} has no room after it"
            raise InputError(fault, help="use a longer --context, or --text-only")
        space = " " * (bool(self.answer) and not tokenizer.decode(asked[-1:]).isspace())
        return [*asked, *tokenizer.encode(space + self.answer, add_special_tokens=False)][:most]


def showings(port: ports.Pixels, own: tuple[Path, ...] = ()) -> Sequence[Showing]:
    """Those to calibrate on: of some of the user's `own` pictures, and of npuc's drawings."""
    given = (Showing.of(port, images.read_image(file)) for file in _some_files(own))
    return [*given, *(_drawn(port, each) for each in drawings.CALIBRATION)]


def held_out_showing(port: ports.Pixels, number: int, patches: int | None = None) -> Showing:
    """One that calibration never sees. It has one view, of at most so many patches."""
    if patches and not port.is_fixed:
        port = attrs.evolve(port, longest=min(patches, port.longest))
    return _drawn(port, drawings.HELD_OUT[number % len(drawings.HELD_OUT)])


def _drawn(port: ports.Pixels, drawing: drawings.Drawing) -> Showing:
    return Showing.of(port, drawing.pixels, drawing.question, drawing.answer, views=drawing.views)


def feature_samples(
    port: ports.Features, held_out: bool = False, own: tuple[Path, ...] = ()
) -> Sequence[ports.Text]:
    """The built-in samples, and some from the user's `own` files and folders."""
    if isinstance(port, ports.Pixels):
        shown = [held_out_showing(port, -1)] if held_out else showings(port, own)
        return [view for each in shown for view in each.views]
    if isinstance(port, ports.Audio):
        given = _some([each for file in _some_files(own) for each in audio.from_file(port, file)])
        return [*given, *audio.built_in(port, held_out)]
    if own:
        raise InputError(f"npuc cannot make this model's {port.kind} from {own[0]}")
    random, least = np.random.RandomState(held_out), port.longest if port.is_fixed else 1
    lengths = np.linspace(least, port.longest, _SEEDED_SAMPLES).astype(int)
    return [ports.Text.of_features(random.standard_normal((n, port.width))) for n in lengths]


def _some_files(own: Sequence[Path]) -> list[Path]:
    return _some([file for path in own for file in _files_in(path)])


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(file for file in path.glob("[!.]*") if file.is_file()):
        return files
    raise InputError(f"cannot calibrate on {path}: the folder holds no files")


def _some(items: list[_T]) -> list[_T]:
    """Spread evenly over them all."""
    count = min(len(items), _MOST_OWN_SAMPLES)
    return [items[at * len(items) // count] for at in range(count)]
