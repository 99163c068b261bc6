"""The inputs that a function is calibrated on."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from npuc.dialects.interfaces.quantization import Lookup, RelativePositions
from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.step.variants import takes_tokens
from npuc.importers.calibration import calibration_sequences
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import remarks
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.graphs import users
from npuc.ir.syntax import to_python
from npuc.ir.tensors import OPEN, is_integer, shape_of

Sample: TypeAlias = list[Array]
"""A real value for each of a function's arguments."""

PROBES = "calibration.probes"
USUAL_CONTEXT = 2048
_PROBES_A_SAMPLE = 16
_RANDOM_ROWS = 64
_MOST_RANDOM_SAMPLES = 16


@dataclass(frozen=True)
class SamplingPass(ModulePass):
    """A pass that runs the model on `tokens` tokens of `text`, or of the built-in text.

    It runs the module's probe tokens too. Where only distances between positions matter, the
    samples are spread over `context` positions, since RoPE turns the keys further at later ones.
    """

    text: Path | None = None
    tokens: int = 1024
    context: int = USUAL_CONTEXT

    def __post_init__(self) -> None:
        if self.tokens < 1:
            raise ValueError("tokens must be at least 1")

    def samples(self, module: ModuleOp, function: FuncOp, probed: bool = True) -> list[Sample]:
        blob = ModelInfo.of(module).tokenizer
        if blob is None or not takes_tokens(function):
            return self._random_samples(function)
        sequences = calibration_sequences(_tokenizer(blob), self.tokens, self.text)
        opening = _tokenizer(blob).encode("")
        probes = (probed and to_python(module.attributes.get(PROBES))) or []
        for first in range(0, len(probes), _PROBES_A_SAMPLE):
            sequences.append([*opening, *probes[first : first + _PROBES_A_SAMPLE]])
        if (rows := shape_of(function.args[0])[0]) != OPEN:
            sequences = [np.resize(sequence, rows).tolist() for sequence in sequences]
        span = self.span(module, function)
        # Steps of the golden ratio spread any number of samples evenly.
        return [
            token_sample(each, int(at * 0.618 % 1 * max(0, span - len(each))))
            for at, each in enumerate(sequences)
        ]

    def span(self, module: ModuleOp, function: FuncOp) -> int:
        """Over how many positions a text may be moved, or 0 if moving it would change it."""
        readers = users(function.args[1]) if takes_tokens(function) else [None]
        if not all(isinstance(op, RelativePositions) for op in readers):
            return 0
        return min(self.context, ModelInfo.of(module).longest_context or self.context)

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


def special_tokens(module: ModuleOp) -> list[int]:
    """Those that the model's tokenizer names, such as the ones that end a turn."""
    if (blob := ModelInfo.of(module).tokenizer) is None:
        return []
    named = map(_tokenizer(blob).token_id, _tokenizer(blob).special_tokens.values())
    return sorted({*_tokenizer(blob).end_tokens, *(token for token in named if token is not None)})


def token_sample(tokens: list[int], first_position: int = 0) -> Sample:
    return [np.array(tokens, np.int32), np.arange(len(tokens), dtype=np.int32) + first_position]


def random_argument(argument: SSAValue, random: np.random.RandomState) -> Array:
    """Normal floats, any of an embedding's tokens, or positions that count up."""
    shape = [_RANDOM_ROWS if size == OPEN else size for size in shape_of(argument)]
    if not is_integer(argument):
        return random.standard_normal(shape).astype(np.float32)
    if sizes := [shape_of(op.table)[0] for op in users(argument) if isinstance(op, Lookup)]:
        return random.randint(min(sizes), size=shape).astype(np.int32)
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


_tokenizer = functools.lru_cache(maxsize=1)(Tokenizer.from_blob)
