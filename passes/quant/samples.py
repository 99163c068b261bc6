"""The inputs that a function is calibrated on."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias
from weakref import WeakKeyDictionary

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from npuc.dialects.interfaces.quantization import Lookup, RelativePositions
from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.model import ports
from npuc.dialects.model.entries import argument, entries, entry_of
from npuc.dialects.model.ports import Entry
from npuc.importers.calibration import calibration_sequences
from npuc.importers.drafts import recorded_texts
from npuc.importers.media import audio
from npuc.importers.media.samples import feature_samples, showings
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.importers.whole_texts import whole_texts
from npuc.ir import remarks
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.graphs import users
from npuc.ir.interpreter import run_function
from npuc.ir.rewriting import returned
from npuc.ir.syntax import to_python
from npuc.ir.tensors import OPEN, from_real, is_integer, shape_of, to_real

Sample: TypeAlias = list[Array]
"""A real value for each of a function's arguments."""

PROBES = "calibration.probes"
USUAL_CONTEXT = 2048
_PROBES_A_SAMPLE = 16
_LONGEST = 512
_REQUESTS = 8
_LONGEST_JOINED, _LATE_TOKENS, _MOST_LATE_TEXTS = 1024, 256, 4
_RANDOM_ROWS = 64
_MOST_RANDOM_SAMPLES = 16
_SWEPT: WeakKeyDictionary[FuncOp, tuple[ModulePass, list[Sample]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class SamplingPass(ModulePass):
    """A pass that runs the model on `tokens` tokens of `text`, or of the built-in text.

    Each input port makes its own values from those. An entry that reads whole texts gets them cut
    to many lengths, and in pairs if it gives a score. State comes from the entry that gives it.
    An entry that takes features gets samples of their kind, such as speech, and those in `media`.
    The pictures among those are also shown to the entry that generates, each in a turn of a chat.

    It runs the module's probe tokens too. Where only distances between positions matter, the
    samples are spread over `context` positions, since RoPE turns the keys further at later ones.
    Where positions are learned, each has keys of its own, so samples are joined to reach them all.
    """

    text: Path | None = None
    media: tuple[Path, ...] = ()
    tokens: int = 1024
    context: int = USUAL_CONTEXT

    def __post_init__(self) -> None:
        if self.tokens < 1:
            raise ValueError("tokens must be at least 1")

    def samples(self, module: ModuleOp, function: FuncOp, probed: bool = True) -> list[Sample]:
        blob, entry = ModelInfo.of(module).tokenizer, entry_of(function)
        if entry and isinstance(entry.first, ports.Features):
            return [*map(entry.arguments, feature_samples(entry.first, own=self.media))]
        if self.media and not any(each.port(ports.Features) for each in entries(module)):
            message = f"cannot calibrate on {self.media[0]}: this model takes only text"
            raise InputError(message, help="give text with --calibration")
        if blob is None or entry is None:
            return self._random_samples(function)
        probes = (probed and to_python(module.attributes.get(PROBES))) or []
        span, reach = self.span(module, function), self._reach(module, function)
        texts = recorded_texts(module)
        texts = texts or self._texts(_tokenizer(blob), entry, probes, 0 if span else reach)
        if (rows := shape_of(function.args[0])[0]) != OPEN:
            texts = [ports.Text(np.resize(each.tokens, rows).tolist()) for each in texts]
        states = self._states(module, entry)
        texts *= -(-len(states) // len(texts))
        # Steps of the golden ratio spread any number of samples evenly.
        starts = (at * 0.618 % 1 * max(0, span - len(each.tokens)) for at, each in enumerate(texts))
        samples = [
            _sample(entry, attrs.evolve(text, state=state), int(start))
            for text, start, state in zip(texts, starts, itertools.cycle(states))
        ]
        # The built-in speech comes last among the samples, and its transcripts are known.
        known = audio.replies(entries(module), _tokenizer(blob), held_out=False)
        samples += [
            entry.arguments(ports.Text(reply[:reach], state=state))
            for replies, state in zip(known[::-1], states, strict=False)
            for reply in replies
        ]
        return [*samples, *map(entry.arguments, self._with_images(module, entry, _tokenizer(blob)))]

    def _with_images(
        self, module: ModuleOp, reader: Entry, tokenizer: Tokenizer
    ) -> Iterator[ports.Text]:
        for entry, (function, *_) in entries(module).items():
            if reader.port(ports.Added) and (port := entry.port(ports.Pixels)):
                given = iter(self._results(module, function))
                for showing in showings(port, self.media):
                    views = [(view, next(given)) for view in showing.views]
                    yield reader.showing(port, showing.tokens(tokenizer), views)

    def _results(self, module: ModuleOp, function: FuncOp) -> list[Sample]:
        """What a function gives to another entry, for each of its samples."""
        if (swept := _SWEPT.pop(function, None)) and swept[0] is self:
            return swept[1]
        results, samples = returned(function).operands, self.samples(module, function, probed=False)
        given = (run_function(function, [*map(from_real, x, function.args)]) for x in samples)
        return [[*map(to_real, each, results)] for each in given]

    def note(self, function: FuncOp, values: Callable[[SSAValue], list[Array]]) -> None:
        """Say that this pass has run it on its samples, so that its readers need not again."""
        if (entry := entry_of(function)) and entry.serves:
            by_sample = zip(*map(values, returned(function).operands), strict=True)
            _SWEPT[function] = self, [*map(list, by_sample)]

    def _texts(
        self, tokenizer: Tokenizer, entry: Entry, probes: list[int], reach: int
    ) -> list[ports.Text]:
        sequences = calibration_sequences(tokenizer, self.tokens, self.text)
        marks = tokenizer.encode("")
        runs = [
            probes[at : at + _PROBES_A_SAMPLE] for at in range(0, len(probes), _PROBES_A_SAMPLE)
        ]
        if entry.generates:
            texts = _reaching(sequences, marks, reach) if reach else map(ports.Text, sequences)
            return [*texts, *(ports.Text([*marks, *run]) for run in runs)]
        longest = min(entry.tokens.longest or _LONGEST, reach or _LONGEST, _LONGEST_JOINED)
        probing = (ports.Text([*marks[:-1], *run, *marks[-1:]][:longest]) for run in runs)
        return [*whole_texts(tokenizer, entry, sequences, longest), *probing]

    def _states(self, module: ModuleOp, reader: Entry) -> list[dict[str, Array]]:
        """What the other entries give this one, for each of a few requests."""
        states: list[dict[str, Array]] = [{}]
        wanted = {port.name for port in reader.inputs if isinstance(port, ports.State)}
        for entry, (function, *_) in entries(module).items():
            names = [port.name for port in entry.outputs if isinstance(port, ports.State)]
            if entry != reader and not wanted.isdisjoint(names):
                results = self._results(module, function)[::-1][:_REQUESTS]
                given = [dict(zip(names, each, strict=True)) for each in results]
                count = max(len(states), len(given))
                states = [states[n % len(states)] | given[n % len(given)] for n in range(count)]
        if missing := wanted - states[0].keys():
            raise InputError(f"no entry gives the state '{min(missing)}'")
        return states

    def span(self, module: ModuleOp, function: FuncOp) -> int:
        """Over how many positions a text may be moved, or 0 if moving it would change it."""
        positions = argument(function, ports.Positions)
        if not (positions and all(isinstance(op, RelativePositions) for op in users(positions))):
            return 0
        return self._reach(module, function)

    def _reach(self, module: ModuleOp, function: FuncOp) -> int:
        """How many positions it may be given, or 0 if it reads none."""
        if not ((positions := argument(function, ports.Positions)) and positions.uses):
            return 0
        learned = (shape_of(op.table)[0] for op in users(positions) if isinstance(op, Lookup))
        return min(self.context, ModelInfo.of(module).longest_context or self.context, *learned)

    def _random_samples(self, function: FuncOp) -> list[Sample]:
        why = f"@{function.sym_name.data} does not take text through a tokenizer"
        if self.text is not None:
            raise InputError(f"cannot calibrate on {self.text}: {why}", help="leave the file out")
        remarks.warn(
            f"{self.name} uses seeded random inputs, because {why}",
            help="floats are drawn from N(0, 1); if yours differ, edit the ranges that it finds",
        )
        random = np.random.RandomState(0)
        count = min(-(-self.tokens // _RANDOM_ROWS), _MOST_RANDOM_SAMPLES)
        return [[random_argument(arg, random) for arg in function.args] for _ in range(count)]


def _reaching(sequences: list[list[int]], marks: list[int], reach: int) -> list[ports.Text]:
    """The same tokens in long texts, and a few short ones at the positions past those."""
    tokens = [token for each in sequences for token in each[len(marks) :]]
    size = max(1, min(reach, _LONGEST_JOINED) - len(marks))
    texts = [ports.Text([*marks, *tokens[at : at + size]]) for at in range(0, len(tokens), size)]
    covered = len(texts[0].tokens)
    late = texts[0].tokens[:_LATE_TOKENS]
    count = min(_MOST_LATE_TEXTS, -(-(reach - covered) // len(late)))
    ends = np.linspace(covered, reach, count + 1)[1:]
    return [*texts, *(ports.Text(late, first_position=int(end) - len(late)) for end in ends)]


def _sample(entry: Entry, text: ports.Text, start: int) -> Sample:
    sample = entry.arguments(attrs.evolve(text, first_position=text.first_position + start))
    for port, values in zip(entry.inputs, sample, strict=True):
        if text.first_position and isinstance(port, ports.Positions):
            values[0] = 0  # heads with nothing to look for attend to the first position
    return sample


def special_tokens(module: ModuleOp) -> list[int]:
    """Those that the model's tokenizer names, such as the ones that end a turn."""
    if (blob := ModelInfo.of(module).tokenizer) is None:
        return []
    named = map(_tokenizer(blob).token_id, _tokenizer(blob).special_tokens.values())
    return sorted({*_tokenizer(blob).end_tokens, *(token for token in named if token is not None)})


def random_argument(value: SSAValue, random: np.random.RandomState) -> Array:
    """Normal floats, any of an embedding's tokens, or positions that count up."""
    shape = [_RANDOM_ROWS if size == OPEN else size for size in shape_of(value)]
    if not is_integer(value):
        return random.standard_normal(shape).astype(np.float32)
    if sizes := [shape_of(op.table)[0] for op in users(value) if isinstance(op, Lookup)]:
        return random.randint(min(sizes), size=shape).astype(np.int32)
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


_tokenizer = functools.lru_cache(maxsize=1)(Tokenizer.from_blob)
