"""How a token is chosen from logits. `native/tasks/sampler.c` does it, by the same names."""

from __future__ import annotations

from typing import Any

import attrs

from npuc.ir.options import option

_HARSHEST = 100
_PENALTY: dict[str, Any] = {"metavar": "X", "least": -_HARSHEST, "most": _HARSHEST}


@attrs.frozen(kw_only=True)
class Sampling:
    """Penalties, temperature, top-k, top-p and min-p, in that order. By default each does nothing,
    and temperature 0 is greedy."""

    temperature: float = option(
        0.0, "above 0, tokens are drawn at random, the more so the higher", metavar="T", least=0
    )
    top_k: int = option(0, "draw among the K likeliest tokens; 0 for all", metavar="K", least=0)
    top_p: float = option(
        1.0, "draw among the likeliest tokens, up to a total of P", metavar="P", above=0, most=1
    )
    min_p: float = option(
        0.0, "draw among those at least P times as likely as the best", metavar="P", least=0, most=1
    )
    repetition_penalty: float = option(
        1.0,
        "as in transformers: divides the positive logits, and multiplies the negative, of tokens "
        "in the prompt or the reply",
        metavar="X",
        least=1 / _HARSHEST,
        most=_HARSHEST,
    )
    presence_penalty: float = option(
        0.0, "as at OpenAI: is taken from the logit of each token in the reply", **_PENALTY
    )
    frequency_penalty: float = option(
        0.0, "as at OpenAI: is taken from a token's logit for each time that it came", **_PENALTY
    )
    seed: int | None = option(None, "makes the draws repeatable", metavar="N", least=0)
