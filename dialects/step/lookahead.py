"""The settings of lookahead decoding, which a compile and a run must agree on."""

import attrs

from npuc.ir.diagnostics import InputError
from npuc.ir.options import declared, option

NEEDS_TREES = "lookahead checks a tree of guesses, and recurrent state can follow only one line"


@attrs.frozen
class LookaheadShape:
    """`window` n-grams are grown side by side, and up to `gcap` earlier ones are checked."""

    ngram: int = 3
    window: int = 2
    gcap: int = 2

    def __attrs_post_init__(self) -> None:
        for name, least in (("ngram", 2), ("window", 1), ("gcap", 1)):
            if (value := getattr(self, name)) < least:
                raise InputError(f"--{name} must be at least {least}, not {value}")

    @property
    def rows(self) -> int:
        return (self.window + self.gcap) * (self.ngram - 1)

    @property
    def graph_rows(self) -> int:
        return 1 << (self.rows - 1).bit_length()

    def __str__(self) -> str:
        return f"(window {self.window} + gcap {self.gcap}) × (ngram {self.ngram} − 1) = {self.rows}"


@attrs.frozen(kw_only=True, slots=False)
class LookaheadOptions:
    """What a compile, or a reply, changes of the shape."""

    ngram: int | None = option(None, "lookahead: tokens in a guess (default 3)", metavar="N")
    window: int | None = option(None, "lookahead: guesses grown at once (default 2)", metavar="N")
    gcap: int | None = option(None, "lookahead: guesses checked at once (default 2)", metavar="N")

    @property
    def given_shape(self) -> dict[str, int]:
        values = {name: getattr(self, name) for name in declared(LookaheadOptions)}
        return {name: value for name, value in values.items() if value is not None}
