"""Scoring a bundle on a user's own examples, beside the float model.

Nothing is generated. A model is given the expected answer, and its likeliest token is looked up at
each place, which finds how far its greedy reply would follow that answer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.step.host import Rows
from npuc.importers.examples import Example
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import progress, remarks
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.runtime.stepper import Stepper
from npuc.tools.gate.floats import Text, float_logits, kl_by_row

_TOKENS_AT_ONCE = 1024
_MOST_RESPELLINGS = 8
_SHOWN = 60


@attrs.frozen
class Change:
    """An example that the bundle answers otherwise than the float model.

    A reply ends with its first token that departs from the expected answer, and then with "…".
    """

    line: int
    expected: str
    float_reply: str
    reply: str
    float_matches: bool
    matches: bool
    kl: float

    def describe(self) -> str:
        kind = "lost" if self.float_matches else "gained" if self.matches else "wrong in both"
        replies = {"expected": self.expected, "float": self.float_reply, "bundle": self.reply}
        # The ends, since that is where replies differ.
        shown = (
            f"{name} {text if len(text) <= _SHOWN else f'…{text[-_SHOWN:]}'!r}"
            for name, text in replies.items()
            if name == "expected" or text != self.expected
        )
        return f"line {self.line}, {kind}: {', '.join(shown)}"


@attrs.define
class ExampleScores:
    """`kl` is KL(float ‖ bundle) in nats for each of the answers' `tokens`, their ends included."""

    examples: int = 0
    matches: int = 0
    float_matches: int = 0
    kl: float = 0.0
    tokens: int = 0
    changed: list[Change] = attrs.Factory(list)
    too_long: list[int] = attrs.Factory(list)
    """The lines of those that were left out, since they do not fit the context."""

    def summary(self) -> str:
        return (
            f"{self.matches} of {self.examples} exact, and {self.float_matches} in float; "
            f"KL {self.kl:.4f} on the answers"
        )


@attrs.define(eq=False)
class _Reply:
    """A model's greedy reply, as far as it is known."""

    example: Example
    prompt: list[int]
    guess: list[int]
    """The tokens to try next."""
    expected: str
    text: str = ""
    matches: bool | None = None

    def to_read(self) -> Text:
        return Text([*self.prompt, *self.guess], first=len(self.prompt) - 1)

    def follow(self, logits: Array, tokenizer: Tokenizer, context: int) -> None:
        """Settle it, or else guess again: the model may spell the answer with other tokens."""
        top = logits.argmax(axis=1).tolist()
        agreed = next((at for at, token in enumerate(self.guess) if token != top[at]), len(top) - 1)
        said, has_ended = top[: agreed + 1], top[agreed] in tokenizer.stop_tokens
        text, expected = tokenizer.decode(said[: len(said) - has_ended]).lstrip(), self.expected
        self.text = text.rstrip() if has_ended else f"{text}…"
        if has_ended:
            self.matches = self.text == expected
        elif not self.example.is_chat and text.startswith(expected) and text != expected:
            # A plain text may go on after its completion, but not within the same word.
            self.matches = not text[len(expected) - 1 : len(expected) + 1].isalnum()
        elif expected.startswith(text) or text.rstrip() == expected:
            self.guess = said + tokenizer.encode(expected[len(text) :], add_special_tokens=False)
            self.matches = None if len(self.prompt) + len(self.guess) <= context else False
        else:
            self.matches = False
        self.text = expected if self.matches else self.text


def score_examples(
    examples: Sequence[Example], stepper: Stepper, tokenizer: Tokenizer, model: ModuleOp
) -> ExampleScores:
    """Call it within a stage, whose note shows the score so far."""
    scores, context = ExampleScores(), stepper.manifest.context
    on_float = functools.partial(float_logits, model)

    def on_bundle(texts: Sequence[Text]) -> list[Array]:
        return [_bundle_logits(stepper, text) for text in progress.track(texts)]

    for batch in _batches(examples, tokenizer, context, scores.too_long):
        ours, exact = batch, [attrs.evolve(each) for each in batch]
        done = scores.examples + len(scores.too_long)
        with progress.part(done / len(examples), (done + len(batch)) / len(examples)):
            with progress.part(0, 0.5):
                float_rows = _settle(exact, on_float, tokenizer, context)
            with progress.part(0.5, 1):
                rows = _settle(ours, on_bundle, tokenizer, context)
        for reply, float_reply, *logits in zip(ours, exact, rows, float_rows, strict=True):
            _add(scores, reply, float_reply, kl_by_row(*logits))
        progress.note(scores.summary())
    remedy = "compile with a larger --context"
    if not scores.examples:
        raise InputError(f"no example fits the bundle's context of {context} tokens", help=remedy)
    if scores.too_long:
        count, first = len(scores.too_long), scores.too_long[0]
        message = f"{count} of the examples do not fit the context of {context} and are left out"
        remarks.warn(f"{message}, such as that on line {first}", help=remedy)
    return scores


def _batches(
    examples: Sequence[Example], tokenizer: Tokenizer, context: int, too_long: list[int]
) -> Iterator[list[_Reply]]:
    batch: list[_Reply] = []
    for example in examples:
        encoded = example.encode(tokenizer)
        prompt, answer = encoded.tokens[: encoded.first], encoded.tokens[encoded.first :]
        while answer and answer[-1] in tokenizer.stop_tokens:
            answer.pop()
        if len(prompt) + len(answer) > context:
            too_long.append(example.line)
        else:
            batch.append(_Reply(example, prompt, answer, tokenizer.decode(answer).strip()))
        if sum(len(each.prompt) + len(each.guess) for each in batch) >= _TOKENS_AT_ONCE:
            yield batch
            batch = []
    if batch:
        yield batch


def _settle(
    replies: list[_Reply],
    run: Callable[[Sequence[Text]], list[Array]],
    tokenizer: Tokenizer,
    context: int,
) -> list[Array]:
    """Find each reply. Gives the logits along each expected answer."""
    along_answers: list[Array] = []
    for _ in progress.track(range(1 + _MOST_RESPELLINGS), cost=lambda turn: turn == 0):
        if unsettled := [each for each in replies if each.matches is None]:
            found = run([each.to_read() for each in unsettled])
            along_answers = along_answers or found
            for reply, logits in zip(unsettled, found, strict=True):
                reply.follow(logits, tokenizer, context)
    return along_answers


def _bundle_logits(stepper: Stepper, text: Text) -> Array:
    """The answer is read on the target that would generate it."""
    stepper.start(len(text.tokens))
    if len({program.target for program in stepper.programs}) == 1:
        return stepper.prefill(text.tokens, text.first)
    pieces = [stepper.prefill(text.tokens[: text.first + 1], text.first)]
    most = max(program.rows for program in stepper.programs if program.kind != "prefill")
    while piece := text.tokens[stepper.cached :][:most]:
        rows = Rows.in_line(piece, stepper.cached, range(len(piece)))
        pieces.append(stepper.step(rows.tokens, rows.positions, rows.parents, rows.wanted))
        stepper.commit(rows.wanted)
    return np.concatenate(pieces)


def _add(scores: ExampleScores, ours: _Reply, exact: _Reply, kl: Array) -> None:
    matches, float_matches = bool(ours.matches), bool(exact.matches)
    scores.kl = (scores.kl * scores.tokens + float(kl.sum())) / (scores.tokens + len(kl))
    scores.tokens += len(kl)
    scores.examples += 1
    scores.matches += matches
    scores.float_matches += float_matches
    if ours.text != exact.text:
        replies = exact.text, ours.text, float_matches, matches
        scores.changed.append(Change(ours.example.line, ours.expected, *replies, float(kl.mean())))
