"""How a token is chosen from logits. `native/tasks/sampler.c` does it, by the same names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

import attrs

from npuc.ir.diagnostics import InputError
from npuc.ir.options import option

_HARSHEST, _MOST_BIASES = 100, 4096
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


def _biases(given: Any) -> dict[int, float] | None:
    """OpenAI's API gives the tokens as text."""
    if given is None:
        return None
    if not isinstance(given, Mapping) or len(given) > _MOST_BIASES:
        raise InputError(f"logit_bias must map at most {_MOST_BIASES} token ids to numbers")
    for token, bias in given.items():
        if not re.fullmatch(r"\d{1,9}", str(token), re.ASCII):
            raise InputError(f"logit_bias must name tokens by their ids, not {token!r:.40}")
        is_number: bool = isinstance(bias, Real) and not isinstance(bias, bool)
        if not (is_number and abs(bias) <= _HARSHEST):
            raise InputError(
                f"the bias of token {token} must be from -100 to 100, not {bias!r:.40}"
            )
    return {int(token): float(bias) for token, bias in given.items()}


@attrs.frozen(kw_only=True, slots=False)
class TokenOptions:
    """What is done to single tokens' logits, and what is told of them."""

    logit_bias: Mapping[int, float] | None = option(
        None,
        "is added to a token's logit, before the penalties: from -100, which bans it, to 100",
        metavar="ID=BIAS",
        converter=_biases,
    )
    logprobs: int | None = option(
        None,
        "give each token's log probability before any bias, penalty or temperature, and those of "
        "the N likeliest in its place",
        metavar="N",
        least=0,
        most=20,
    )
    prompt_logprobs: bool = option(False, "give them for the prompt too, which is then all read")

    def fields(self) -> dict[str, Any]:
        """As the library reads them."""
        return {
            "logit_bias": [number for pair in (self.logit_bias or {}).items() for number in pair],
            "logprobs": self.logprobs is not None or self.prompt_logprobs,
            "top_logprobs": int(self.logprobs or 0),
            "prompt_logprobs": bool(self.prompt_logprobs),
        }
