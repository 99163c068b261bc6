"""A chat as pieces of text, each the template's or a message's, and those pieces as tokens.

The pieces are tokenized as one text, by one rule: a control token counts only where it lies wholly
within the template's text. So nothing that a message says can end its turn, or begin another.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs

from npuc.importers.tokenizers.chat import Message
from npuc.importers.tokenizers.controls import any_of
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
    controls: Collection[str],
) -> list[Piece]:
    """Follows the messages through the template, by marks that must change nothing else.

    Templates may take content apart, as Qwen3's does an assistant's reasoning. Then only the
    control tokens within it are marked, and not all of it.
    """
    opening, closing, tokens = _nonce(), _nonce(), any_of(controls)

    def marked(value: Any, whole: bool, key: str = "") -> Any:
        if isinstance(value, Mapping):
            return {marked(name, False): marked(item, whole, name) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [marked(item, whole, key) for item in value]
        if not isinstance(value, str):
            return value
        # Whitespace stays outside the marks, for templates that trim it.
        spans = re.compile(r"\S(?:.*\S)?", re.DOTALL) if whole and key in _CONTENT_KEYS else tokens
        return spans.sub(lambda span: f"{opening}{span[0]}{closing}", value)

    chats = [
        marked(messages, True),
        [marked(message, message.get("role") != "assistant") for message in messages],
        marked(messages, False),
    ]
    plain, *texts = render(
        [
            {**variables, "messages": messages},
            *(marked(variables, False) | {"messages": chat} for chat in chats),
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


def with_images(pieces: Sequence[Piece], mark: str, texts: Sequence[str]) -> list[Piece]:
    """Only the template's own marks count, so that no message can take an image's place."""
    marks = sum(piece.text.count(mark) for piece in pieces if not piece.is_content)
    if marks != len(texts):
        raise InputError(
            f"the chat template made room for {marks} of the {len(texts)} images",
            help="put the images in the user's messages",
        )
    pattern, remaining = any_of([mark]), iter(texts)
    return [
        piece if piece.is_content else Piece(pattern.sub(lambda _: next(remaining), piece.text))
        for piece in pieces
    ]


@attrs.frozen
class PieceEncoder:
    """`compile` makes a tokenizer of a definition, and `tokenizer` is the one made of this."""

    definition: str
    tokenizer: Any
    compile: Callable[[str], Any]
    added: Collection[str]
    controls: Collection[str]

    def encode(self, pieces: Sequence[Piece], as_one_text: list[int]) -> list[int]:
        """`as_one_text` are the tokens of the pieces joined, which are nearly always right."""
        added = any_of(self.added)
        found = (t for piece in pieces if not piece.is_content for t in added.findall(piece.text))
        numbers = {text: self.tokenizer.token_to_id(text) for text in self.controls}
        written = [text for text in found if text in numbers]
        is_control = set(numbers.values()).__contains__
        if [*filter(is_control, as_one_text)] == [numbers[text] for text in written]:
            return as_one_text
        tokens, unknown = self._encode_with_aliases(pieces)
        if sum(is_control(token) and token != unknown for token in tokens) > len(written):
            message = "a message holds a control token, which this tokenizer cannot spell as text"
            raise InputError(message, help=_USE_RAW)
        return tokens

    def _encode_with_aliases(self, pieces: Sequence[Piece]) -> tuple[list[int], int | None]:
        """The tokens, and the one for unknown letters, from a tokenizer with its controls renamed.

        Tokenizing the text between controls apart would add or drop the spaces beside them.
        """
        definition, prefix = json.loads(self.definition), _nonce()
        aliases = {text: f"<{prefix}{n}>" for n, text in enumerate(self.controls)}
        originals = {}
        for token in definition["added_tokens"]:
            number = self.tokenizer.token_to_id(token["content"])
            token["content"] = aliases.get(token["content"], token["content"])
            originals[token["content"]] = number
        renamed = self.compile(json.dumps(definition | {"post_processor": None}))
        numbers = {renamed.token_to_id(text): number for text, number in originals.items()}
        added = any_of(self.added)
        text = "".join(
            piece.text
            if piece.is_content
            else added.sub(lambda t: aliases.get(t[0], t[0]), piece.text)
            for piece in pieces
        )
        tokens = renamed.encode(text, add_special_tokens=False).ids
        model = definition["model"]
        unknown = model.get("unk_id", self.tokenizer.token_to_id(model.get("unk_token") or ""))
        return [numbers.get(token, token) for token in tokens], unknown


def _nonce() -> str:
    """Digits come unchanged through JSON, escaping and changes of case."""
    return str(10**29 + secrets.randbelow(9 * 10**29))
