"""A chat as pieces of text, each the template's or a message's, and those pieces as tokens.

The pieces are tokenized as one text, by one rule: a control token counts only where it lies wholly
within the template's text. So nothing that a message says can end its turn, or begin another.
"""

from __future__ import annotations

import functools
import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs

from npuc.importers.tokenizers.chat import Message
from npuc.ir.diagnostics import InputError

_CONTENT_KEYS = ("content", "text")
_USE_RAW = "write out the whole prompt yourself, and give it with --raw"


@attrs.frozen
class Piece:
    text: str
    is_content: bool = False


def render_pieces(
    render: Callable[[Sequence[Mapping[str, Any]]], list[str]],
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    added_tokens: Mapping[str, bool],
) -> list[Piece]:
    """Follows the messages through the template, by marks that must change nothing else.

    `added_tokens` says of each whether it is special. Templates may take content apart, as Qwen3's
    does an assistant's reasoning. Then only the tokens within it are marked, and not all of it.
    """
    opening, closing = _nonce(), _nonce()
    every = _any_of(added_tokens)
    special = _any_of(text for text, is_special in added_tokens.items() if is_special)

    def marked(value: Any, tokens: re.Pattern[str], whole: bool, key: str = "") -> Any:
        if isinstance(value, Mapping):
            return {
                marked(name, tokens, False): marked(item, tokens, whole, name)
                for name, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [marked(item, tokens, whole, key) for item in value]
        if not isinstance(value, str):
            return value
        # Whitespace stays outside the marks, for templates that trim it.
        spans = re.compile(r"\S(?:.*\S)?", re.DOTALL) if whole and key in _CONTENT_KEYS else tokens
        return spans.sub(lambda span: f"{opening}{span[0]}{closing}", value)

    def by_role(for_others: Callable[[Message], Any]) -> list[Message]:
        return [
            marked(m, special, False) if m.get("role") == "assistant" else for_others(m)
            for m in messages
        ]

    chats = [
        (marked(messages, every, True), every),
        (by_role(lambda message: marked(message, every, True)), every),
        (by_role(lambda message: marked(message, every, False)), every),
        (marked(messages, special, False), special),
    ]
    plain, *texts = render(
        [
            {**variables, "messages": messages},
            *(marked(variables, tokens, False) | {"messages": chat} for chat, tokens in chats),
        ]
    )
    for text in texts:
        first, *rest = re.split(f"({opening}|{closing})", text)
        parts, marks = [first, *rest[1::2]], rest[::2]
        if "".join(parts) == plain and marks == [opening, closing] * (len(marks) // 2):
            return [Piece(part, place % 2 == 1) for place, part in enumerate(parts) if part]
    raise InputError(
        "a message holds a control token, and the chat template does not keep it as text",
        help=_USE_RAW,
    )


@attrs.frozen(slots=False)
class PieceEncoder:
    """`compile` makes a tokenizer of a definition, and `tokenizer` is the one made of this."""

    definition: str
    tokenizer: Any
    compile: Callable[[str], Any]
    stop_tokens: Collection[int]

    @functools.cached_property
    def added_tokens(self) -> dict[str, bool]:
        """Whether each is special. Runs of whitespace, which some add as tokens, are just text."""
        if (added := getattr(self.tokenizer, "added_tokens", None)) is None:
            added = self.tokenizer.get_added_tokens_decoder()  # before tokenizers 1.0
        return {
            token.content: token.special or number in self.stop_tokens
            for number, token in added.items()
            if token.content.strip()
        }

    def encode(self, pieces: Sequence[Piece], as_one_text: list[int]) -> list[int]:
        """`as_one_text` are the tokens of the pieces joined, which are nearly always right."""
        added = _any_of(self.added_tokens)
        written = [t for piece in pieces if not piece.is_content for t in added.findall(piece.text)]
        # Some models, such as DeepSeek's, don't call their marks for turns special.
        controls = {*written, *(text for text, special in self.added_tokens.items() if special)}
        numbers = {text: self.tokenizer.token_to_id(text) for text in controls}
        is_control = set(numbers.values()).__contains__
        if [*filter(is_control, as_one_text)] == [numbers[text] for text in written]:
            return as_one_text
        tokens, unknown = self._encode_with_aliases(pieces, controls)
        if sum(is_control(token) and token != unknown for token in tokens) > len(written):
            message = "a message holds a control token, which this tokenizer cannot spell as text"
            raise InputError(message, help=_USE_RAW)
        return tokens

    def _encode_with_aliases(
        self, pieces: Sequence[Piece], controls: set[str]
    ) -> tuple[list[int], int | None]:
        """The tokens, and the one for unknown letters, from a tokenizer with its controls renamed.

        Tokenizing the text between controls apart would add or drop the spaces beside them.
        """
        definition, prefix = json.loads(self.definition), _nonce()
        aliases = {text: f"<{prefix}{n}>" for n, text in enumerate(controls)}
        originals = {}
        for token in definition["added_tokens"]:
            number = self.tokenizer.token_to_id(token["content"])
            token["content"] = aliases.get(token["content"], token["content"])
            originals[token["content"]] = number
        renamed = self.compile(json.dumps(definition | {"post_processor": None}))
        numbers = {renamed.token_to_id(text): number for text, number in originals.items()}
        added = _any_of(self.added_tokens)
        text = "".join(
            piece.text if piece.is_content else added.sub(lambda t: aliases[t[0]], piece.text)
            for piece in pieces
        )
        tokens = renamed.encode(text, add_special_tokens=False).ids
        model = definition["model"]
        unknown = model.get("unk_id", self.tokenizer.token_to_id(model.get("unk_token") or ""))
        return [numbers.get(token, token) for token in tokens], unknown


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _nonce() -> str:
    """Digits come unchanged through JSON, escaping and changes of case."""
    return str(10**29 + secrets.randbelow(9 * 10**29))
