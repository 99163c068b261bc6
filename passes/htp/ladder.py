"""Choosing rungs: the shorter contexts that get steps of their own, over the same cache."""

import itertools
import math
from collections.abc import Callable

from npuc.targets.htp.costs import decode_time

_SHORTEST_TEXT, _LOWEST_RUNG = 128, 256
_MOST_RUNGS = 3
_LEAST_GAIN = 0.03
"""Of a full-context step. A rung that saves less is not worth the time to compile its graphs."""


def ladders(
    context: int, weight_bytes: int, cache_bytes: Callable[[int], int]
) -> list[tuple[int, ...]]:
    """The lists of rungs that are better than none, the best first.

    `cache_bytes` is what a step of that context reads. A text is taken to be as likely to end
    between 256 and 512 tokens as between 2,048 and 4,096.
    """
    powers = (_LOWEST_RUNG << doubling for doubling in range(context.bit_length()))
    candidates = [rung for rung in powers if 2 * rung <= context]
    time = {each: decode_time(weight_bytes, cache_bytes(each)) for each in (*candidates, context)}

    def cost(rungs: tuple[int, ...]) -> float:
        spans = itertools.pairwise((_SHORTEST_TEXT, *rungs, context))
        spent = sum(math.log(high / low) * time[high] for low, high in spans)
        usual = spent / math.log(context / _SHORTEST_TEXT)
        return usual / time[context] + _LEAST_GAIN * len(rungs)

    counts = range(1, _MOST_RUNGS + 1)
    choices = (rungs for count in counts for rungs in itertools.combinations(candidates, count))
    return sorted((rungs for rungs in choices if cost(rungs) < 1), key=cost)
