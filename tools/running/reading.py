"""Embedding and reranking: from a caller's texts to samples for an entry that reads them whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from npuc.dialects.model import ports
from npuc.dialects.model.ports import Entry
from npuc.importers.tokenizers.frames import Frame, cut_to
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError, unknown_name
from npuc.ir.options import OptionError, option, sort_options
from npuc.runtime.samples import Sample
from npuc.targets.bundle.manifest import Manifest

Text: TypeAlias = str | Sequence[int]
"""Text, or the ids that the model's tokenizer gives for it, with its marks such as [CLS]."""

LONGEST_TEXT = 1 << 22
# sentence-transformers takes these two for any model, and adds nothing if it has no such prompt.
_USUAL_PROMPTS = {"query": "", "document": ""}
_TASKS: dict[type[ports.Output], tuple[str, str]] = {
    ports.Logits: ("generate text", "`npuc run`, Model.generate or /v1/chat/completions"),
    ports.Embedding: ("embed texts", "`npuc embed`, Model.embed or /v1/embeddings"),
    ports.Score: ("rerank documents", "`npuc rerank`, Model.rerank or /v1/rerank"),
}


@attrs.frozen(kw_only=True)
class Reading:
    prompt_name: str | None = option(
        None,
        "which of the model's saved prompts goes before each text, such as query (default: the "
        "model's default prompt, if it has one)",
        metavar="NAME",
    )
    prompt: str | None = option(
        None, "a prompt of your own, in place of a saved one", metavar="TEXT", flag="--prefix"
    )
    truncate: bool = option(False, "cut off the end of a text that is too long for the model")
    dimensions: int | None = option(
        None,
        "keep only the first N numbers of each embedding, for a model that was trained to allow it",
        metavar="N",
        least=1,
    )

    @staticmethod
    def of(given: Mapping[str, Any]) -> Reading:
        return Reading(**sort_options(given, "setting", Reading)[0])

    def __attrs_post_init__(self) -> None:
        if self.prompt is not None and self.prompt_name is not None:
            raise InputError("give a prompt or a prompt's name, but not both")


class TooLongError(InputError):
    pass


@attrs.frozen
class Results:
    rows: Array
    tokens: int
    """How many the model read in all."""


def entry_for(manifest: Manifest, kind: type[ports.Output]) -> Entry:
    """The entry that gives such results, or an error that says what the model is for."""
    if any(entry.port(ports.Audio) for entry in manifest.entries):
        how = "`npuc run --audio FILE`, Model.transcribe or /v1/audio/transcriptions"
        raise InputError(
            f"this model cannot {_TASKS[kind][0]}", help=f"it can transcribe, with {how}"
        )
    if entry := manifest.entry_giving(kind):
        return entry
    own = (task for other, task in _TASKS.items() if manifest.entry_giving(other))
    remedy = "; ".join(f"it can {does}, with {how}" for does, how in own)
    raise InputError(f"this model cannot {_TASKS[kind][0]}", help=remedy or None)


def ranking(scores: Array) -> list[int]:
    """The documents' places in their list, from the best to the worst."""
    if scores.ndim > 1:
        raise InputError(
            f"the model gives {scores.shape[1]} scores for a document, so there is no one order",
            help="take them all from `npuc rerank --format json` or Model.rerank",
        )
    return [*map(int, np.argsort(-scores, kind="stable"))]


def longest_text(manifest: Manifest, entry: Entry) -> int:
    rows = max(step.rows for step in manifest.steps_of(entry))
    return min(rows, entry.tokens.longest or rows)


def prompt_for(entry: Entry, reading: Reading) -> str:
    if reading.prompt is not None:
        return reading.prompt
    name = entry.tokens.default_prompt if reading.prompt_name is None else reading.prompt_name
    if name is None:
        return ""
    if name not in (prompts := _USUAL_PROMPTS | entry.tokens.prompts):
        raise OptionError("prompt_name", *unknown_name("prompt", name, prompts).diagnostics)
    return prompts[name]


@attrs.frozen(slots=False)
class Reader:
    """`run` gives a row for each sample, from the entry of that name."""

    manifest: Manifest
    tokenizer: Tokenizer | None
    run: Callable[[str, Sequence[Sample]], Array]

    def embed(self, texts: Iterable[Text], reading: Reading) -> Results:
        entry = entry_for(self.manifest, ports.Embedding)
        size, prompt = self.manifest.steps_of(entry)[0].output_size, prompt_for(entry, reading)
        if (kept := reading.dimensions or size) > size:
            raise OptionError("dimensions", f"--dimensions is {kept}, but the model gives {size}")

        def tokens(text: Text, name: str) -> list[list[int]]:
            if isinstance(text, str):
                return [self._encode(prompt + text, name)]
            if reading.prompt or reading.prompt_name:
                raise InputError(f"{name} is token ids, which cannot take a prompt")
            return [self._unframed(text, name)]

        results = self._read(entry, _listed(texts, "texts"), "text", tokens, reading)
        rows = results.rows[:, :kept]
        if kept < size and (port := entry.port(ports.Embedding)) and port.normalize:
            rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        return Results(rows, results.tokens)

    def rerank(self, query: str, documents: Iterable[str], reading: Reading) -> Results:
        entry = entry_for(self.manifest, ports.Score)
        if reading.dimensions:
            raise OptionError("dimensions", "--dimensions is for embeddings, and not for scores")
        prompt = prompt_for(entry, reading)
        first = self._encode(prompt + query if isinstance(query, str) else query, "the query")

        def tokens(document: str, name: str) -> list[list[int]]:
            return [first, self._encode(document, name)]

        results = self._read(entry, _listed(documents, "documents"), "document", tokens, reading)
        has_labels = results.rows.shape[1] > 1
        return results if has_labels else Results(results.rows[:, 0], results.tokens)

    def _read(
        self,
        entry: Entry,
        items: Sequence[Any],
        noun: str,
        tokens_of: Callable[[Any, str], list[list[int]]],
        reading: Reading,
    ) -> Results:
        longest, samples = longest_text(self.manifest, entry), list[Sample]()
        with progress.stage(f"tokenize the {noun}s"):
            for number, item in enumerate(progress.track(items), 1):
                name = f"{noun} {number} of {len(items)}"
                texts = tokens_of(item, name)
                frame = self._frame(len(texts))
                if (count := frame.size + sum(map(len, texts))) > longest and not reading.truncate:
                    whole = f"{name}, with the query," if texts[1:] else name
                    raise TooLongError(
                        f"{whole} has {count} tokens, but the model takes {longest}",
                        help="split it, or have its end cut off with --truncate",
                    )
                tokens, types = frame.filled(cut_to(max(longest - frame.size, 0), texts))
                if not tokens:
                    raise InputError(f"{name} is empty, and this model needs at least one token")
                samples.append({"tokens": tokens, "token_types": types})
        with progress.stage(f"read the {noun}s"):
            rows = self.run(entry.name, samples)
        return Results(rows, sum(len(sample["tokens"]) for sample in samples))

    def _encode(self, text: Any, name: str) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"{name} must be a string, not {text!r:.80}")
        if len(text) > LONGEST_TEXT:
            raise TooLongError(f"{name} is past npuc's limit of {LONGEST_TEXT:,} characters")
        if self.tokenizer is None:
            raise InputError(
                "the model has no tokenizer, so it cannot take text",
                help="put tokenizer.json beside its weights, and compile it again",
            )
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _unframed(self, ids: Any, name: str) -> list[int]:
        """Some clients send another tokenizer's ids, which the missing marks give away."""
        is_list = isinstance(ids, list | tuple | np.ndarray)
        if not is_list or not all(isinstance(n, int | np.integer) and 0 <= n < 2**31 for n in ids):
            raise InputError(f"{name} must be a string or a list of token ids, not {ids!r:.80}")
        frame, tokens = self._frame(1), [*map(int, ids)]
        before = frame.tokens.index(-1)
        bare = tokens[before : len(tokens) - frame.size + before]
        if frame.filled([bare])[0] != tokens:
            raise InputError(
                f"{name} is not this model's token ids: it lacks the tokenizer's marks",
                help="send text. In LangChain, set check_embedding_ctx_length=False",
            )
        return bare

    def _frame(self, texts: int) -> Frame:
        return self._frames[texts - 1]

    @functools.cached_property
    def _frames(self) -> list[Frame]:
        return [*map(self.tokenizer.frame, (1, 2))] if self.tokenizer else [Frame((-1,), (0,))]


def _listed(items: Any, name: str) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InputError(f"the {name} must be a list, not {items!r:.80}")
    return [*items]
