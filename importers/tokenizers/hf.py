"""The tokenizer of a Hugging Face checkpoint, as transformers 4 or 5 saves it."""

import json
import re
from pathlib import Path
from typing import Any

from npuc.importers.settings import Settings, read_limited_text
from npuc.importers.tokenizers.tokenizer import LARGEST_DEFINITION, Tokenizer
from npuc.importers.tokenizers.vocabulary import bert_normalizing, surrounding

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "merges.txt", "vocab.txt")
FILES = (
    *VOCABULARY_FILES,
    "vocab.json",
    "added_tokens.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)
_ADDS_A_START = re.compile(r'"single"\s*:\s*\[\s*\{\s*"SpecialToken"')
_READS_PARTS = re.compile(r"""content(['"]\])?\[0\](\[['"]|\.)type""")
_STRINGS_TO_PARTS = (
    "{% set given = namespace(all=[]) %}{% for each in messages %}"
    "{% set parts = [{'type': 'text', 'text': each.content}] %}"
    "{% set given.all = given.all + [{'role': each.role, 'content': parts} "
    "if each.content is string else each] %}{% endfor %}{% set messages = given.all %}"
)


def read_tokenizer(folder: Path, model: Settings | None = None) -> Tokenizer | None:
    """The folder's tokenizer, if it has one. `model` is its config.json."""
    source = next((folder / name for name in VOCABULARY_FILES if (folder / name).exists()), None)
    if source is None:
        return None
    settings = Settings.read_if_present(folder / "tokenizer_config.json")
    generation = Settings.read_if_present(folder / "generation_config.json")
    if settings.get("split_special_tokens"):
        raise settings.wrong("split_special_tokens", "is not implemented")
    special_tokens = _special_tokens(Settings.read_if_present(folder / "special_tokens_map.json"))
    special_tokens |= _special_tokens(settings)
    return Tokenizer(
        _definition(source, settings, special_tokens),
        chat_template=_taking_strings(_chat_template(folder, settings)),
        special_tokens=special_tokens,
        end_tokens=_end_tokens(generation) or (_end_tokens(model) if model else ()),
        source=str(source),
    )


def _definition(source: Path, settings: Settings, special_tokens: dict[str, str]) -> str:
    if source.name == "tokenizer.json":
        definition = _with_steps_as_set(read_limited_text(source, LARGEST_DEFINITION), settings)
        starts = bool(_ADDS_A_START.search(definition))
        if settings.flag("add_bos_token", starts) == starts or "bos_token" not in special_tokens:
            return definition
        return _with_start_as_set(definition, settings, special_tokens)
    from npuc.importers.tokenizers import hf_slow  # seldom needed

    return hf_slow.definition(source, settings, special_tokens)


def _with_steps_as_set(definition: str, settings: Settings) -> str:
    """transformers' classes for BERT and RoBERTa go by their settings, where the file differs."""
    kind = settings.text("tokenizer_class", "")
    if kind.startswith(("Roberta", "GPT2")) and settings.flag("add_prefix_space"):
        key, changes = "pre_tokenizer", {"add_prefix_space": True}
    elif '"BertNormalizer"' in definition and not kind.startswith(("PreTrained", "Tokenizers")):
        key, changes = "normalizer", bert_normalizing(settings)
    else:
        return definition
    try:
        document = json.loads(definition)
        step = document[key]
        if all(step[name] == value for name, value in changes.items()):
            return definition
    except (ValueError, TypeError, KeyError, RecursionError):
        return definition
    return json.dumps(document | {key: step | changes}, ensure_ascii=False)


def _with_start_as_set(definition: str, settings: Settings, special_tokens: dict[str, str]) -> str:
    """DeepSeek's distills keep Qwen's tokenizer.json, and ask for a start only in settings."""
    try:
        document = json.loads(definition)
        ids = dict(document["model"]["vocab"])
        ids |= {token["content"]: token["id"] for token in document.get("added_tokens", ())}
        tokens = dict(zip(ids.values(), ids, strict=True))
    except (ValueError, TypeError, KeyError, RecursionError):
        return definition  # the tokenizer's own parser will say what is wrong

    def wanted(role: str) -> int | None:
        if not settings.flag(key := f"add_{role}"):
            return None
        if type(number := ids.get(special_tokens.get(role))) is not int:
            raise settings.wrong(key, f"asks for a {role} that tokenizer.json does not have")
        return number

    document["post_processor"] = surrounding(tokens, wanted("bos_token"), wanted("eos_token"))
    return json.dumps(document, ensure_ascii=False)


def _special_tokens(settings: Settings) -> dict[str, str]:
    """`bos_token` and its like, each saved as a string or as an added token."""
    tokens = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.values.items()
        if key.endswith("_token")
    }
    return {key: token for key, token in tokens.items() if isinstance(token, str)}


def _end_tokens(settings: Settings) -> tuple[int, ...]:
    value = settings.get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        raise settings.wrong("eos_token_id", "must be a token's id or a list of them")
    return tuple(tokens)


def _taking_strings(template: str | None) -> str | None:
    """SmolVLM's first template reads every message as parts, and would leave a string out."""
    if template and _READS_PARTS.search(template) and "string" not in template:
        return _STRINGS_TO_PARTS + template
    return template


def _chat_template(folder: Path, settings: Settings) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_limited_text(folder / "chat_template.jinja")
    if settings.get("chat_template") is None:
        settings = Settings.read_if_present(folder / "chat_template.json")
    template: Any = settings.get("chat_template")
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict))
        template = next((e.get("template") for e in named if e.get("name") == "default"), template)
    if not isinstance(template, str | None):
        raise settings.wrong("chat_template", "must be a template, or a list with a default one")
    return template or None
