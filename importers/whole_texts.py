"""Samples for an entry that reads whole texts: queries, sentences, passages and pairs of them."""

import itertools
from collections.abc import Iterator, Sequence

from npuc.dialects.model import ports
from npuc.dialects.model.ports import Entry
from npuc.importers.tokenizers.frames import cut_to
from npuc.importers.tokenizers.tokenizer import Tokenizer

# In tokens. Most texts are short, and each gives what follows the pooling only one row to go by.
_LENGTHS = (6, 14, 30, 3, 70, 10, 22, 45)
_QUERY = 8


def whole_texts(
    tokenizer: Tokenizer, entry: Entry, sequences: Sequence[Sequence[int]], longest: int
) -> list[ports.Text]:
    """The sequences cut into texts of many lengths, and one more as long as the entry takes."""
    port, stream = entry.tokens, [token for sequence in sequences for token in sequence]
    runs = [*_runs(stream), [*itertools.islice(itertools.cycle(stream), longest + _QUERY)]]
    prompts = itertools.cycle(["", *filter(None, port.prompts.values())])
    texts = []
    for number, run in enumerate(runs):
        parts = [run]
        if entry.port(ports.Score):
            # Every other query is words from its own document, and so a good match.
            parts.insert(0, (runs[number // 2 - 1] if number % 2 else run)[:_QUERY])
        strings = [tokenizer.decode(part).strip() for part in parts]
        strings[0] = next(prompts) + strings[0]
        encoded = [tokenizer.encode(each, add_special_tokens=False) for each in strings]
        frame = tokenizer.frame(len(parts))
        tokens, types = frame.filled(cut_to(longest - frame.size, encoded))
        texts += [ports.Text(tokens, types)] if tokens else []
    return texts


def _runs(stream: list[int]) -> Iterator[list[int]]:
    start = 0
    for length in itertools.cycle(_LENGTHS):
        if start >= len(stream):
            return
        yield stream[start : start + length]
        start += length
