"""The text of a pipeline, in xDSL's spelling, MLIR's, and the mixtures that people type."""

import re
from collections.abc import Iterator, Sequence

import attrs

from npuc.ir.diagnostics import Diagnostic, Excerpt, InputError

# MLIR nests passes under the ops that they run on. Ours all take the module.
_ANCHORS = ("builtin.module", "func.func", "any")
_CLOSING = {"[": "]", "{": "}", "(": ")"}
_TOKEN = re.compile(
    r"""(?P<space>\s+|\\\r?\n|(?<!\S)\#[^\n]*)
    | (?P<quoted>"(?:\\.|[^"\\])*"|'[^']*'|“[^”]*”|‘[^’]*’)
    | (?P<mark>[{}()\[\],=;])
    | (?P<word>[^\s{}()\[\],=;"']+)
    | (?P<unclosed>.)""",
    re.VERBOSE | re.DOTALL,
)


@attrs.frozen
class Token:
    kind: str
    text: str
    start: int
    stop: int
    source: str = attrs.field(repr=False)

    def error(self, message: str, remedies: Sequence[str] = ()) -> InputError:
        """An error that shows this token in its line of the pipeline."""
        first = self.source.rfind("\n", 0, self.start) + 1
        line = self.source[first:].partition("\n")[0].rstrip()
        excerpt = Excerpt(line, self.start - first, self.stop - self.start)
        return InputError(Diagnostic(message, excerpt=excerpt, help=tuple(remedies)))


@attrs.frozen
class Setting:
    """`key=values`, or a bare `key`, whose values are None."""

    key: Token
    values: tuple[Token, ...] | None


@attrs.frozen
class Call:
    """A pass or a named pipeline, with its options still as words."""

    name: Token
    settings: tuple[Setting, ...]


def parse_calls(text: str) -> list[Call]:
    return _Parser(list(_tokens(text))).calls()


def _tokens(text: str) -> Iterator[Token]:
    for match in _TOKEN.finditer(text):
        kind, word = str(match.lastgroup), match[0]
        if kind == "quoted":
            word = re.sub(r'\\(["\\])', r"\1", word[1:-1]) if word[0] == '"' else word[1:-1]
        token = Token(word if kind == "mark" else kind, word, *match.span(), text)
        if kind == "unclosed":
            raise token.error("this quotation mark in the pipeline is never closed")
        if kind != "space":
            yield token
    end = len(text.rstrip())
    yield Token("end", "", end, end + 1, text)


@attrs.define
class _Parser:
    tokens: list[Token]
    position: int = 0

    def calls(self) -> list[Call]:
        calls, open_anchors = list[Call](), list[Token]()
        while self._peek().kind != "end":
            if self._take(",", ";"):
                continue
            if open_anchors and self._take(")"):
                open_anchors.pop()
                continue
            name = self._expect("a pass's name", "word")
            if not (bracket := self._take("(")):
                calls.append(Call(name, tuple(self._settings())))
            elif name.text in _ANCHORS:
                open_anchors.append(bracket)
            else:
                remedy = f"options go in braces: {name.text}{{option=value}}"
                raise bracket.error(f"'{name.text}' cannot hold other passes", [remedy])
        if open_anchors:
            raise open_anchors[-1].error("this '(' in the pipeline is never closed")
        return calls

    def _settings(self) -> Iterator[Setting]:
        if not (brace := self._take("{")):
            return
        while not self._take("}"):
            if self._peek().kind == "end":
                raise brace.error("this '{' in the pipeline is never closed")
            if not self._take(",", ";"):
                key = self._expect("an option's name or '}'", "word")
                yield Setting(key, tuple(self._values()) if self._take("=") else None)

    def _values(self) -> Iterator[Token]:
        if bracket := self._take(*_CLOSING):
            closing = _CLOSING[bracket.kind]
            while not self._take(closing):
                if not self._take(","):
                    yield self._expect(f"a value or '{closing}'", "word", "quoted")
            return
        yield self._expect("a value", "word", "quoted")
        # After a comma comes either the list's next value, or the next option and its `=`.
        while (
            self._peek().kind == ","
            and self._peek(1).kind in ("word", "quoted")
            and self._peek(2).kind != "="
        ):
            self.position += 2
            yield self.tokens[self.position - 1]

    def _peek(self, ahead: int = 0) -> Token:
        return self.tokens[min(self.position + ahead, len(self.tokens) - 1)]

    def _take(self, *kinds: str) -> Token | None:
        token = self._peek()
        if token.kind not in kinds:
            return None
        self.position += 1
        return token

    def _expect(self, wanted: str, *kinds: str) -> Token:
        if token := self._take(*kinds):
            return token
        found = self._peek()
        shown = "its end" if found.kind == "end" else f"'{found.text}'"
        remedy = "a pipeline reads: first,second{option=value other=1,2}"
        raise found.error(f"expected {wanted} in the pipeline, but found {shown}", [remedy])
