"""A bundle's tokenizer, and prompts as its tokens."""

from collections.abc import Mapping
from typing import Any

from npuc.importers.tokenizers.tokenizer import FILES as TOKENIZER_FILES
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import remarks
from npuc.ir.diagnostics import InputError
from npuc.targets.bundle.manifest import Bundle


def load_tokenizer(bundle: Bundle) -> Tokenizer | None:
    if TOKENIZER_FILES[0] not in bundle.manifest.files:
        return None
    bundle.check(TOKENIZER_FILES)
    return Tokenizer.load(bundle.path)


def encode_prompt(prompt: Any, tokenizer: Tokenizer | None, raw: bool) -> tuple[list[int], bool]:
    """The prompt's tokens, and whether the chat template made them."""
    if not isinstance(prompt, str) and not any(isinstance(item, Mapping) for item in prompt):
        return [int(token) for token in prompt], False
    if tokenizer is None:
        raise InputError(
            "the model has no tokenizer, so it cannot take text",
            help="put tokenizer.json beside its weights, and compile it again",
        )
    if isinstance(prompt, str) and not raw and tokenizer.chat_template is None:
        remarks.warn("the model has no chat template, so it continues the prompt as with --raw")
        raw = True
    if isinstance(prompt, str) and raw:
        return tokenizer.encode(prompt), False
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return tokenizer.encode_chat(messages), True
