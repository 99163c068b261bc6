"""Which added tokens mark a chat's turns, and so must never come from a message.

Some models, such as DeepSeek's, don't call those marks special. So the template is given a few
plain chats, to see what it writes. Tags such as `<think>` and `<tool_call>` belong within a turn.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress

from npuc.importers.tokenizers.chat import Message
from npuc.ir.diagnostics import InputError

_ASKED = "What is asked?"
_CONTENTS = {"system": _ASKED, "user": _ASKED, "assistant": "An answer.", "tool": "A result."}
_CHATS = (
    ("user", "assistant", "user"),
    ("system", "user", "assistant", "user"),
    ("user", "assistant", "tool"),
)


def turn_marks(added: Collection[str], render: Callable[[Sequence[Message]], str]) -> set[str]:
    """Those that the template writes, but for pairs of tags that never enclose what is asked."""
    texts = [*_plain_chats(render)] if added else []
    pattern = any_of(added)
    marks = {token for text in texts for token in pattern.findall(text)} if texts else {*added}
    for closing in added:
        opening = closing.replace("/", "", 1)
        if opening != closing and opening in added:
            parts = (part.partition(closing) for text in texts for part in text.split(opening)[1:])
            if not any(is_closed and _ASKED in within for within, is_closed, _ in parts):
                marks -= {opening, closing}
    return marks


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _plain_chats(render: Callable[[Sequence[Message]], str]) -> Iterator[str]:
    for roles in _CHATS:
        with suppress(InputError):  # many templates refuse a role
            yield render([{"role": role, "content": _CONTENTS[role]} for role in roles])
