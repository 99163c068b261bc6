"""Text to calibrate on and text to score on, as sequences of tokens."""

import itertools
import tomllib
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path

from npuc.importers.examples import (
    DATE,
    LARGEST_FILE,
    holds_examples,
    read_examples,
    split_examples,
)
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.diagnostics import InputError
from npuc.ir.files import read_text

FEWEST_TOKENS = 32
_LONGEST_SEQUENCE = 512
_SHORTEST_SEQUENCE = 192
_LONGEST_EXAMPLE = 1024
# More than any tokenizer needs, so that only the part of a large file that is used is tokenized.
_CHARACTERS_PER_TOKEN = 12


def calibration_sequences(
    tokenizer: Tokenizer, tokens: int, file: Path | None = None
) -> list[list[int]]:
    """At most `tokens` tokens of the user's file, or of the built-in prose, chat and code.

    Of a file of examples it takes only the half that the gate does not, then the built-in text.
    """
    usual = _built_in("calibration.toml", tokenizer)
    if file is None:
        return list(_limited(usual, tokens))
    if holds_examples(text := _read(file), file):
        examples, _ = split_examples(read_examples(file))
        own = (each.encode(tokenizer).tokens[:_LONGEST_EXAMPLE] for each in examples)
        return list(_limited(itertools.chain(own, usual), tokens))
    sequences = list(_limited(_excerpts(text, tokenizer, tokens), tokens))
    if (found := sum(map(len, sequences))) < min(tokens, FEWEST_TOKENS):
        raise InputError(
            f"{file} is too short to calibrate on: {found} tokens, of at least {FEWEST_TOKENS}",
            help="give a few pages of text like your prompts, or leave out --calibration",
        )
    return sequences


def held_out_sequences(tokenizer: Tokenizer, tokens: int) -> list[list[int]]:
    """At most `tokens` tokens of prose, chat and code that calibration never sees."""
    return list(_limited(_built_in("held_out.toml", tokenizer), tokens))


def held_out_passages(tokenizer: Tokenizer) -> list[list[int]]:
    """The same passages one by one, with no start token but those that a chat template writes."""
    texts = (text for text, _ in _passages("held_out.toml", tokenizer))
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


def _read(file: Path) -> str:
    if file.is_file() and file.stat().st_size > LARGEST_FILE:
        raise InputError(
            f"{file} is larger than {LARGEST_FILE >> 20} MB", help="a few pages of it are enough"
        )
    return read_text(file).strip()


def _excerpts(text: str, tokenizer: Tokenizer, tokens: int) -> Iterator[list[int]]:
    """Sequences from places spread over the whole text."""
    span = _LONGEST_SEQUENCE * _CHARACTERS_PER_TOKEN
    count = -(-tokens // _LONGEST_SEQUENCE)
    if len(text) > count * span:
        for start in range(0, len(text), len(text) // count):
            yield tokenizer.encode(text[start : start + span])[:_LONGEST_SEQUENCE]
        return
    opening, ids = tokenizer.encode(""), tokenizer.encode(text, add_special_tokens=False)
    for start in range(0, len(ids), max(_LONGEST_SEQUENCE, len(ids) // count)):
        yield [*opening, *ids[start : start + _LONGEST_SEQUENCE]][:_LONGEST_SEQUENCE]


def _passages(name: str, tokenizer: Tokenizer) -> Iterator[tuple[str, bool]]:
    """Each, and whether a chat template has written its start token."""
    source = resources.files("npuc.importers") / "texts" / name
    passages = tomllib.loads(source.read_text(encoding="utf-8"))["passage"]
    chats = iter(_render([each["chat"] for each in passages if "chat" in each], tokenizer))
    for passage in passages:
        text = passage["text"] if "text" in passage else next(chats)
        yield f"{text.rstrip()}\n\n", "chat" in passage and tokenizer.chat_template is not None


def _built_in(name: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """The passages, a few to a sequence."""
    sequence: list[int] = []
    for text, is_opened in _passages(name, tokenizer):
        sequence += tokenizer.encode(text, add_special_tokens=not (sequence or is_opened))
        if len(sequence) >= _SHORTEST_SEQUENCE:
            yield sequence[:_LONGEST_SEQUENCE]
            sequence = []
    if sequence:
        yield sequence


def _render(chats: list[list[str]], tokenizer: Tokenizer) -> list[str]:
    roles = ("user", "assistant")
    messages = [
        [{"role": roles[turn % 2], "content": text} for turn, text in enumerate(chat)]
        for chat in chats
    ]
    if tokenizer.chat_template is None:
        return ["\n".join(f"{m['role'].title()}: {m['content']}" for m in c) for c in messages]
    return tokenizer.render_chats(messages, reply=False, date=DATE)


def _limited(sequences: Iterable[list[int]], tokens: int) -> Iterator[list[int]]:
    for sequence in sequences:
        if tokens <= 0:
            return
        yield sequence[:tokens]
        tokens -= len(sequence)
