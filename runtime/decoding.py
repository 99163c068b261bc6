"""Generating tokens: prefill what the cache lacks, then step, with or without drafts."""

from __future__ import annotations

import time
from collections.abc import Collection, Generator, Sequence
from typing import Literal, TypeAlias

import attrs
import numpy as np

from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.runtime.drafters.drafter import Draft, Drafter
from npuc.runtime.sampling import Sampler
from npuc.runtime.speculation import Speculator, follow, path_to
from npuc.runtime.stepper import Stepper

LARGEST_COUNT = 2**31 - 1
Stop: TypeAlias = Literal["stop_token", "max_tokens", "context", "cancelled"]


@attrs.define
class Record:
    """What a generation has done so far. Times leave out what the caller does between tokens."""

    tokens: list[int] = attrs.Factory(list)
    """The generated ids, with the stop token if one came."""
    stop: Stop | None = None
    is_cancelled: bool = False
    """Any thread may set this, and the generation then ends at its next step."""
    prefilled: int = 0
    prefill_graphs: list[str] = attrs.Factory(list)
    first_token_s: float = 0.0
    step_rows: list[int] = attrs.Factory(list)
    """The rows in each step after the first token."""
    decode_s: float = 0.0

    @property
    def prefill_rate(self) -> float:
        return self.prefilled / self.first_token_s if self.first_token_s else 0.0

    @property
    def decode_rate(self) -> float:
        """Tokens a second, after the first."""
        return (len(self.tokens) - 1) / self.decode_s if self.decode_s else 0.0


def follow_log(record: Record, kind: str, fields: Sequence[str]) -> None:
    """Note a line that the native library logged."""
    if kind == "call":
        record.prefill_graphs.append(fields[0])
    elif kind == "prefilled":
        record.prefilled, record.first_token_s = int(fields[0]), float(fields[1])
    elif kind == "step":
        record.step_rows.append(int(fields[0]))
        record.decode_s += float(fields[1])


class ContextError(InputError):
    def __init__(self, needed: int, context: int) -> None:
        super().__init__(
            f"the prompt has {needed} tokens, but the context holds {context}",
            help="shorten it, or compile with a larger --context",
        )
        self.needed = needed


def check_prompt(prompt: Sequence[int], context: int, vocabulary: int) -> None:
    if not prompt:
        raise InputError("the prompt is empty")
    if len(prompt) > context:
        raise ContextError(len(prompt), context)
    if outside := [token for token in prompt if not 0 <= token < vocabulary]:
        raise InputError(f"token {outside[0]} is outside the model's vocabulary of {vocabulary}")


class Decoder:
    """Generates from a stepper, and remembers which tokens its cache holds."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self._cached: list[int] = []

    def forget(self) -> None:
        """Have the next prompt start from an empty cache."""
        self._cached.clear()

    def generate(
        self,
        prompt: Sequence[int],
        record: Record,
        *,
        max_tokens: int,
        sample: Sampler,
        stop_tokens: Collection[int] = (),
        drafter: Drafter | None = None,
    ) -> Generator[int, None, None]:
        """Yields each token as it is chosen. Every token is sampled from the model's own logits,
        and a draft only saves steps where it guessed the same."""
        stepper, text = self.stepper, list(prompt)
        check_prompt(prompt, stepper.context, stepper.vocabulary)
        speculator = Speculator(drafter, stepper) if drafter else None

        def take(logits: Array) -> None:
            token = sample(logits, prompt, record.tokens)
            text.append(token)
            record.tokens.append(token)
            if token in stop_tokens:
                record.stop = "stop_token"
            elif len(record.tokens) == max_tokens:
                record.stop = "max_tokens"
            elif len(text) > stepper.context:
                record.stop = "context"

        if max_tokens == 0:
            record.stop = "max_tokens"
            return
        started = time.perf_counter()
        if (logits := self._prefill(prompt, record)) is not None:
            take(logits)
            record.first_token_s = time.perf_counter() - started
            yield text[-1]
        while record.stop is None and not record.is_cancelled:
            started, known = time.perf_counter(), len(text)
            wanted = max_tokens - len(record.tokens)
            draft = speculator.propose(text, wanted) if speculator else Draft([text[-1]])
            # Recurrent state cannot take guesses back. So it takes in only the rows that are
            # certain, and the guesses that prove right lead the next step again.
            behind = text[stepper.cached : -1]
            lag = len(behind)
            tree = draft.after(behind)
            positions = [stepper.cached + depth for depth in tree.depths()]
            logits = stepper.step(
                tree.tokens, positions, tree.parents, range(lag, len(tree)), kept=lag + 1
            )
            rows = [0]
            while rows and record.stop is None:
                last = rows[0]
                take(logits[last])
                rows = follow(draft, rows, text[-1])
            stepper.commit(range(lag + 1) if stepper.cache.has_state else path_to(draft, last))
            self._cached += text[len(self._cached) : stepper.cached]
            if speculator:
                speculator.observe(text[:known], logits, text[known])
            record.step_rows.append(len(draft))
            record.decode_s += time.perf_counter() - started
            yield from text[known:]
        record.stop = record.stop or "cancelled"

    def _prefill(self, prompt: Sequence[int], record: Record) -> Array | None:
        """The logits after the prompt, unless it is cancelled. Its last token is always run, since
        logits aren't kept."""
        stepper, shared = self.stepper, 0
        for held, token in zip(self._cached, prompt[:-1], strict=False):
            if held != token:
                break
            shared += 1
        stepper.rewind(shared)
        shared = stepper.cached
        del self._cached[shared:]
        stepper.calls.clear()
        record.prefilled = len(prompt) - shared
        with progress.stage("read the prompt"):
            for logits in stepper.prefill_by_steps(prompt[shared:], record.prefilled - 1):  # noqa: B007
                self._cached = list(prompt[: stepper.cached])
                if record.is_cancelled:
                    return None
        record.prefill_graphs = list(stepper.calls)
        return np.asarray(logits[0])
