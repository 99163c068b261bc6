"""Text to tokens and back, with the model's chat template and stop tokens."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import attrs
import numpy as np
import tokenizers

from npuc.importers.settings import Settings, read_limited_text
from npuc.importers.tokenizers.chat import Message, render_template
from npuc.importers.tokenizers.controls import turn_marks
from npuc.importers.tokenizers.frames import Frame
from npuc.importers.tokenizers.pieces import Piece, PieceEncoder, render_pieces, with_images
from npuc.ir import blobs
from npuc.ir.diagnostics import InputError
from npuc.ir.files import replacing

LARGEST_DEFINITION = 128 << 20
_DEFINITION_FILE = "tokenizer.json"
_SETTINGS_FILE = "tokenizer_config.json"
FILES = (_DEFINITION_FILE, _SETTINGS_FILE)


@attrs.frozen(slots=False)
class Tokenizer:
    """A `tokenizer.json`, and what a chat needs besides. It is parsed when first used."""

    definition: str = attrs.field(repr=False)
    chat_template: str | None = attrs.field(default=None, repr=False)
    special_tokens: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    """`bos_token`, `eos_token` and their like, which the template may use."""
    end_tokens: tuple[int, ...] = ()
    source: str = attrs.field(default=_DEFINITION_FILE, eq=False)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The text's tokens, after a start token if the model's tokenizer adds one."""
        try:
            encoding = self._compiled.encode(text, add_special_tokens=add_special_tokens)
        except Exception as error:
            raise InputError(f"cannot tokenize the text: {error}") from None
        return encoding.ids

    def frame(self, texts: int) -> Frame:
        """What goes around one text, or around a pair."""
        examples = ("a", "b")[:texts]
        compiled: Any = self._compiled
        is_older = not hasattr(tokenizers.Tokenizer, "compile")
        whole = compiled.encode(*examples if is_older or texts == 1 else [examples])
        bare = [self.encode(text, add_special_tokens=False) for text in examples]
        return Frame.around(bare, whole.ids, whole.type_ids)

    def lowercased(self) -> Tokenizer:
        """One that lowercases a text first, as sentence-transformers' `do_lower_case` asks."""
        document = json.loads(self.definition)
        steps = [{"type": "Lowercase"}, *filter(None, [document.get("normalizer")])]
        document["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return attrs.evolve(self, definition=json.dumps(document, ensure_ascii=False))

    def render_chats(
        self, chats: Sequence[Sequence[Message]], *, reply: bool = True, date: str | None = None
    ) -> list[str]:
        """Each chat as the model expects it. With `reply`, it ends where the assistant begins."""
        return self._render([{"messages": chat} for chat in chats], reply, date)

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        reply: bool = True,
        variables: Mapping[str, Any] | None = None,
        date: str | None = None,
        images: Sequence[str] = (),
        mark: str = "",
    ) -> list[int]:
        """A message's content stays text, even where it spells a control token. So do the
        template's `variables`, such as its tools. The template writes a `mark` for each part of
        type "image", and the texts of the `images` take their places."""
        pieces = self.chat_pieces(messages, reply=reply, variables=variables, date=date)
        return self.encode_pieces(with_images(pieces, mark, images) if images else pieces)

    def chat_pieces(
        self,
        messages: Sequence[Message],
        *,
        reply: bool = True,
        variables: Mapping[str, Any] | None = None,
        date: str | None = None,
    ) -> list[Piece]:
        render = functools.partial(self._render, reply=reply, date=date)
        return render_pieces(render, messages, variables or {}, self.control_tokens)

    def _render(
        self, each: Sequence[Mapping[str, Any]], reply: bool, date: str | None = None
    ) -> list[str]:
        if self.chat_template is None:
            raise InputError(
                "the model has no chat template", help="give it plain text instead, with --raw"
            )
        usual = {**self.special_tokens, "add_generation_prompt": reply}
        return render_template(self.chat_template, [usual | dict(own) for own in each], date)

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[int]:
        # The template writes the start token itself.
        joined = self.encode("".join(piece.text for piece in pieces), add_special_tokens=False)
        return self._piece_encoder.encode(pieces, joined)

    def decode(self, tokens: Iterable[int], *, with_special: bool = False) -> str:
        """The tokens' text, without special tokens or ids that only pad the vocabulary."""
        known = [int(t) for t in tokens if self._compiled.id_to_token(int(t)) is not None]
        return self._compiled.decode(known, skip_special_tokens=not with_special)

    def stream(self, prompt: Sequence[int] = (), shown: Iterable[str] = ()) -> TextStream:
        """A decoder for tokens as they come. Give `prompt` if they continue its text, and in
        `shown` any special tokens that are not to be left out."""
        return TextStream(self, prompt, shown)

    def decode_stream(self, tokens: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[str]:
        stream = self.stream(prompt)
        yield from filter(None, map(stream.push, tokens))
        yield from filter(None, [stream.finish()])

    @functools.cached_property
    def stop_tokens(self) -> frozenset[int]:
        """The tokens that end a reply."""
        named = self.token_id(self.special_tokens.get("eos_token", ""))
        return frozenset(self.end_tokens) | (set() if named is None else {named})

    @functools.cached_property
    def control_tokens(self) -> frozenset[str]:
        """What a message cannot spell: special tokens, stop tokens, and the marks of turns."""
        special = {text for text, is_special in self._added_tokens.items() if is_special}
        others = self._added_tokens.keys() - special if self.chat_template else set()
        return frozenset(special | turn_marks(others, lambda chat: self.render_chats([chat])[0]))

    def token_id(self, token: str) -> int | None:
        return self._compiled.token_to_id(token)

    @property
    def size(self) -> int:
        return self._compiled.get_vocab_size()

    def spellings(self) -> list[tuple[str | None, bool]]:
        """Each token's, by its id, and whether it is text: not unused, and not an added token."""
        found = map(self._compiled.id_to_token, range(self.size))
        return [(each, each is not None and each not in self._added_tokens) for each in found]

    def save(self, folder: Path) -> None:
        """Write `FILES`, which transformers and Genie can read too."""
        texts = (self.definition, json.dumps(self._settings(), indent=1))
        for name, text in zip(FILES, texts, strict=True):
            with replacing(folder / name) as partial:
                partial.write_text(text, encoding="utf-8")

    @staticmethod
    def load(folder: Path) -> Tokenizer:
        """Read what `save` wrote."""
        definition = read_limited_text(folder / _DEFINITION_FILE, LARGEST_DEFINITION)
        settings = Settings.read(folder / _SETTINGS_FILE)
        return _from_settings(definition, settings, str(folder / _DEFINITION_FILE))

    def to_blob(self) -> str:
        """Store all of this as one blob, and return its name."""
        text = f"{json.dumps(self._settings(), sort_keys=True)}\n{self.definition}"
        return blobs.store(np.frombuffer(text.encode(), np.uint8))

    @staticmethod
    def from_blob(name: str) -> Tokenizer:
        path = blobs.find(name)
        try:
            header, _, definition = blobs.load(name).tobytes().decode().partition("\n")
            settings = Settings(dict(json.loads(header)), path)
        except (ValueError, TypeError):
            raise InputError(f"{path} is not a tokenizer") from None
        return _from_settings(definition, settings, str(path))

    def _settings(self) -> dict[str, Any]:
        return {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **self.special_tokens,
            "chat_template": self.chat_template,
            "end_token_ids": list(self.end_tokens),
        }

    @functools.cached_property
    def _piece_encoder(self) -> PieceEncoder:
        added, controls = self._added_tokens, self.control_tokens
        return PieceEncoder(self.definition, self._compiled, _compile, added, controls)

    @functools.cached_property
    def _added_tokens(self) -> dict[str, bool]:
        """Whether each is special. Runs of whitespace, which some add as tokens, are just text."""
        compiled: Any = self._compiled
        if (added := getattr(compiled, "added_tokens", None)) is None:
            added = compiled.get_added_tokens_decoder()  # before tokenizers 1.0
        return {
            token.content: token.special or number in self.stop_tokens
            for number, token in added.items()
            if token.content.strip()
        }

    @functools.cached_property
    def _compiled(self) -> tokenizers.CompiledTokenizer:
        try:
            return _compile(self.definition)
        except Exception as error:
            message = f"the tokenizer {self.source} is damaged: {error}"
            raise InputError(message, help="download or copy it again") from None


def _compile(definition: str) -> tokenizers.CompiledTokenizer:
    """A file's own padding and truncation are for training, and would cut prompts short."""
    tokenizer = tokenizers.Tokenizer.from_str(definition)
    if hasattr(tokenizer, "compile"):
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    # Before 1.0, which transformers still holds its users to, there is only the one class.
    older: Any = tokenizer
    older.no_padding()
    older.no_truncation()
    return cast("tokenizers.CompiledTokenizer", older)


def _from_settings(definition: str, settings: Settings, source: str) -> Tokenizer:
    special_tokens = {key: settings.text(key) for key in settings.values if key.endswith("_token")}
    end_tokens = settings.get("end_token_ids", [])
    if not isinstance(end_tokens, list) or any(type(token) is not int for token in end_tokens):
        raise settings.wrong("end_token_ids", "must be a list of token ids")
    template = settings.text("chat_template", "") or None
    return Tokenizer(definition, template, special_tokens, tuple(end_tokens), source)


class TextStream:
    """Turns tokens into text one at a time, holding back a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], shown: Iterable[str]) -> None:
        self._decode = tokenizer.decode
        self._marks = {tokenizer.token_id(text): text for text in shown}
        # A token's text can depend on those before it: a leading space is dropped at the start.
        self._context = [int(token) for token in prompt]
        self._shown = self._decode(self._context)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        if token in self._marks and not self._decode([token]):
            return self.finish() + self._marks[token]
        self._held.append(token)
        text = self._new_text()
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._context, self._held = self._held, []
        self._shown = self._decode(self._context)
        return text

    def finish(self) -> str:
        """Whatever is still held back, when no more tokens will come."""
        text, self._held = self._new_text(), []
        return text

    def _new_text(self) -> str:
        text = self._decode([*self._context, *self._held])
        if text.startswith(self._shown):
            return text[len(self._shown) :]
        # A stray byte token spoils the whole run of bytes that it joins, shown ones included.
        return self._decode(self._held)
