"""What a specimen needs beyond its first operand, and the choices that several ops share."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import attrs

from npuc.dialects.qnn.shapes import Dims

_WIDTHS = (32, 64, 16, 8, 96, 128, 24, 5, 1)


@attrs.frozen
class Layout:
    """The shapes of the operands after the first, optional ones included, and the parameters.

    `results` are given only where those do not imply them.
    """

    others: Sequence[Dims] = ()
    params: dict[str, Any] = attrs.Factory(dict)
    results: Sequence[Dims] = ()


Maker = Callable[[Dims, Random], Layout | None]


class Plain(Random):
    """Makes the first choice every time: the most ordinary node there is."""

    def choice(self, seq: Any) -> Any:
        return seq[0]

    def randint(self, a: int, b: int) -> int:
        return a


class Unusual(Random):
    """Makes specimens draw sizes, ranks and broadcasts that the learner's never do."""


def any_width(random: Random) -> int:
    if isinstance(random, Unusual):
        return random.choice([random.randint(2, 130)] * 2 + [random.choice([12, 40, 48, 160])])
    return random.choice(_WIDTHS)


def any_axis(dims: Dims, random: Random) -> int:
    return random.choice([len(dims) - 1, *range(len(dims))])


def switch(random: Random) -> bool | None:
    return random.choice([False, True, None])


def divisor(size: int, random: Random) -> int:
    return random.choice([n for n in (2, 4, 8, 3, 32, 1, size) if size % n == 0])
