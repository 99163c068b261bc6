"""Running a model's IR on whole texts, as the reference for its embeddings and its scores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.model import ports
from npuc.dialects.model.entries import entries
from npuc.dialects.model.ports import Entry
from npuc.dialects.step.ops import MaskOp
from npuc.dialects.step.simulate import Simulation
from npuc.dialects.step.variants import variant_of
from npuc.importers.media.samples import feature_samples, held_out_showing
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.importers.whole_texts import whole_texts
from npuc.ir.arrays import Array
from npuc.ir.rewriting import returned
from npuc.passes.quant.sweep import Sweep
from npuc.tools.diff.measures import measure_of
from npuc.tools.gate.floats import TextSupply, kl_by_row

FEWEST_TOKENS = 256  # which make a dozen texts


class HeldOutTexts:
    """Texts that calibration never saw, cut to fit an entry. With no tokenizer they are seeded."""

    def __init__(self, tokenizer: Tokenizer | None, entry: Entry) -> None:
        self._tokenizer, self._entry = tokenizer, entry
        size = entry.first.size if isinstance(entry.first, ports.Tokens) else None
        self._supply = TextSupply(tokenizer, size or (1 << 31 if tokenizer else 2))

    def take(self, tokens: int, longest: int) -> list[ports.Text]:
        """About so many tokens in short texts, and last a text that is the `longest`."""
        if isinstance(port := self._entry.first, ports.Pixels):
            return [*held_out_showing(port, -1, longest).views]
        if isinstance(port, ports.Features):
            samples = feature_samples(port, held_out=True)
            return [each for each in samples if port.is_fixed or len(each.tokens) <= longest]
        sequence = self._supply.take(tokens)
        if self._tokenizer:
            return whole_texts(self._tokenizer, self._entry, [sequence], longest)
        short = (sequence[at : at + min(longest, 8 + at % 13)] for at in range(0, tokens, 20))
        return [*map(ports.Text, (*short, self._supply.take(longest)))]


def float_rows(
    model: ModuleOp, name: str, texts: Sequence[ports.Text], request: Simulation | None = None
) -> Array:
    """What a caller would get for each text. If it can, it reads each weight once for them all."""
    request = request or Simulation(model)
    entry, (function, *_) = next(each for each in entries(model).items() if each[0].name == name)
    if variant_of(function) or any(isinstance(op, MaskOp) for op in function.body.ops):
        return entry.outputs[0].finished(np.stack([request.read(name, text) for text in texts]))
    samples = [entry.arguments(attrs.evolve(text, state=request.state)) for text in texts]
    sweep, rows = Sweep(function, samples), list[Array]()
    for op in sweep.ops():
        sweep.run(op)
        if (output := returned(function).operands[0]) in op.results:
            rows = sweep[output]
    return entry.outputs[0].finished(np.concatenate(rows))


def distance_of_whole_texts(model: ModuleOp, most: int = 128) -> Callable[[ModuleOp], float]:
    """How far another form of the model is from it, in the entry where that is furthest."""
    blob = ModelInfo.of(model).tokenizer
    tokenizer, texts = Tokenizer.from_blob(blob) if blob else None, dict[Entry, list[ports.Text]]()
    for entry in entries(model):
        longest = min(entry.first.longest or most, most)
        texts[entry] = HeldOutTexts(tokenizer, entry).take(FEWEST_TOKENS, longest)

    # Passes rotate a tower's rows, so it is judged by what the model says of a picture.
    pixels = next((port for entry in texts if (port := entry.port(ports.Pixels))), None)
    showing = held_out_showing(pixels, -1) if pixels else None

    def outputs(module: ModuleOp) -> Iterator[tuple[Entry, Array]]:
        request = Simulation(module)
        for entry in sorted(texts, key=lambda entry: not entry.gives_state):
            if entry.gives_state:
                request.read(entry.name, texts[entry][-1])
            elif entry.generates and showing and tokenizer:
                tokens, seen = (
                    showing.tokens(tokenizer),
                    [(x, request.see(x)) for x in showing.views],
                )
                logits = request.logits(entry.showing(showing.port, tokens, seen))
                yield entry, logits[showing.port.end_in(tokens) :]
            elif entry.generates:
                yield entry, request.logits(texts[entry][-1].tokens)
            elif not entry.gives_rows:
                yield entry, float_rows(module, entry.name, texts[entry], request)

    exact = dict(outputs(model))

    def distance(module: ModuleOp) -> float:
        return max(
            float((kl_by_row if e.generates else measure_of(e).distances)(rows, exact[e]).mean())
            for e, rows in outputs(module)
        )

    return distance
