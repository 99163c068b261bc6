"""The lowering stage: which graphs to build, and how to write each for the NPU."""

from collections.abc import Sequence
from typing import Literal

import attrs

from npuc.ir.options import option

_WIDEST_CHUNK = 256  # more rows cost as much a token


@attrs.frozen
class LoweringOptions:
    lowering: Literal["tuned", "baseline"] = option(
        "tuned",
        "how to write the graphs: as `npuc tune` found fastest, or the usual way, to compare with",
    )


def prefill_shapes(
    options: LoweringOptions, chunk: int, context: int, rungs: Sequence[int] = ()
) -> list[str]:
    """The prefill steps to build, as `specialize` takes them.

    Beside the chunk at full context: one for a prompt's start, which reads no cache, and one of
    twice the rows, which reads the weights half as often. Each rung gets the widest that suits it.
    Prompts gain more from rungs than decode does, so a long context always has one for them.
    """

    def widest(length: int) -> tuple[int, int]:
        return 2 * chunk if 4 * chunk <= length and 2 * chunk <= _WIDEST_CHUNK else chunk, length

    shapes = [(chunk, context)]
    if options.lowering == "tuned":
        shapes += [(chunk, chunk), widest(context)]
        if not rungs and context >= max(2048, 8 * widest(context)[0]):
            rungs = [context // 4]
    return [f"{rows}x{length}" for rows, length in dict.fromkeys([*shapes, *map(widest, rungs)])]
