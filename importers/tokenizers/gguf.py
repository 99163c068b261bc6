"""The tokenizer and the chat template in a GGUF file's header."""

from typing import Any

import attrs

from npuc.importers.settings import Settings
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.importers.tokenizers.vocabulary import SPLITTINGS, Kind, SpacePrefix, Vocabulary
from npuc.ir import remarks

_PREFIX = "tokenizer.ggml"
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file has room for one end token, so llama.cpp also stops at these wherever it finds them.
_ENDINGS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>")
_ENDINGS_OF_GEMMA = ("<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>")
_KNOWN = (
    *("model", "pre", "tokens", "token_type", "scores", "merges", "*_token_id", "*_token_ids"),
    *("add_bos_token", "add_eos_token", "add_space_prefix", "normalizer.nfc"),
    # These bear only on other kinds of tokenizer, on pairs of texts, or on what a reply may say.
    *("remove_extra_whitespaces", "precompiled_charsmap", "token_type_count", "add_sep_token"),
    *("add_padding_token", "add_unknown_token", "added_tokens", "clean_spaces", "suppress_tokens"),
)


def read_tokenizer(settings: Settings) -> Tokenizer | None:
    model = settings.text(f"{_PREFIX}.model", "none")
    if model in ("none", "no_vocab"):
        return None
    if model not in ("gpt2", "llama", "gemma4"):
        remedy = 'npuc implements "gpt2" (byte-level BPE), "llama" (SentencePiece) and "gemma4"'
        raise settings.wrong(f"{_PREFIX}.model", "is not implemented", remedy)
    own = {key: value for key, value in settings.values.items() if key.startswith(_PREFIX)}
    scheme = f"{_PREFIX}.metaspace.prepend_scheme"
    Settings(own, settings.source).only(
        (f"{_PREFIX}.{name}" for name in _KNOWN),
        "use the original checkpoint",
        {scheme: ("never", "always", "first") if model == "llama" else ["never"]},
    )
    tokens = _list(settings, "tokens", str)
    listed = _list(settings, "token_type", int, [Kind.NORMAL] * len(tokens))
    # Some converters left the ends of turns as plain text, which llama.cpp overrules too.
    kinds = [
        Kind.CONTROL if kind == Kind.NORMAL and token in (*_ENDINGS, "<end_of_turn>") else kind
        for token, kind in zip(tokens, listed, strict=True)
    ]
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if model == "llama" else {}
    ids = {
        role: number
        for role in (*_NAMED.values(), "eot", "eom")
        if (number := _token_id(settings, role, len(tokens), defaults.get(role))) is not None
    }

    def vocabulary(usually_starts: bool) -> Vocabulary:
        starts = settings.flag(f"{_PREFIX}.add_bos_token", usually_starts)
        ends = settings.flag(f"{_PREFIX}.add_eos_token")
        start, end = (ids.get("bos") if starts else None), (ids.get("eos") if ends else None)
        nfc = settings.flag(f"{_PREFIX}.normalizer.nfc")
        return Vocabulary(tokens, kinds, start, end, nfc, _stripping(settings, tokens))

    if model == "llama":
        scores = _list(settings, "scores", float, [0.0] * len(tokens))
        prefix: SpacePrefix = "first" if settings.get(scheme) == "first" else "always"
        prefixed = settings.flag(f"{_PREFIX}.add_space_prefix", True)
        definition = vocabulary(True).sentencepiece(scores, prefix if prefixed else "never")
    elif model == "gemma4":
        # Its first files said not to add a start token, which llama.cpp overrules too.
        start = attrs.evolve(vocabulary(True), start=ids.get("bos"))
        definition = start.by_character(_list(settings, "merges", str), "never")
    else:
        splitting = SPLITTINGS[_splitting_name(settings)]
        merges = _list(settings, "merges", str)
        definition = vocabulary(splitting.usually_starts).byte_level(merges, splitting)
    endings = {
        number for number, token in enumerate(tokens) if token in _ENDINGS + _ENDINGS_OF_GEMMA
    }
    endings |= {ids[role] for role in ("eos", "eot", "eom") if role in ids}
    return Tokenizer(
        definition,
        chat_template=settings.text("tokenizer.chat_template", "") or None,
        special_tokens={name: tokens[ids[role]] for name, role in _NAMED.items() if role in ids},
        end_tokens=tuple(sorted(endings)),
        source=f"in {settings.source}",
    )


def _stripping(settings: Settings, tokens: list[str]) -> set[str]:
    """GGUF cannot say which tokens take in whitespace, so llama.cpp knows Phi-3 by its name."""
    name = str(settings.get("general.name", "")).lower()
    is_phi3 = "phi-3" in name or "phi3" in name
    return {*tokens} - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set()


def _splitting_name(settings: Settings) -> str:
    key = f"{_PREFIX}.pre"
    if settings.get(key) is None:
        remarks.warn(
            f"{settings.source} has no {key}, so its text is split by llama.cpp's default rule",
            help="convert the model again with a current llama.cpp",
        )
    if (name := settings.text(key, "default")) not in SPLITTINGS:
        remedy = f"npuc implements {', '.join(sorted(SPLITTINGS))}; or use the original checkpoint"
        raise settings.wrong(key, "is a way of splitting text that is not implemented", remedy)
    return name


def _list(settings: Settings, name: str, kind: type, default: list[Any] | None = None) -> list[Any]:
    """An array of the header. One with a default has an item for each token."""
    key = f"{_PREFIX}.{name}"
    items = settings.get(key, default)
    if not isinstance(items, list) or not all(isinstance(item, kind) for item in items[:1]):
        raise settings.error(f"{key} is missing, or is not an array of {kind.__name__}")
    if default is not None and len(items) != len(default):
        raise settings.error(f"{key} has {len(items)} items for {len(default)} tokens")
    return items


def _token_id(settings: Settings, role: str, count: int, default: int | None) -> int | None:
    key = f"{_PREFIX}.{role}_token_id"
    number = settings.get(key, default)
    # Old converters wrote -1, as an unsigned number, for a token that the model lacks.
    if number in (None, -1, 2**32 - 1):
        return None
    if type(number) is not int or not 0 <= number < count:
        raise settings.wrong(key, f"is not one of the {count} tokens")
    return number
