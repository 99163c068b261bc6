"""A log's lines as messages: each with its severity, and its own words without the tools' stamps.

Nothing here knows any one message. It knows how tools mark a line, and how errors are worded.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Iterator

import attrs

_LONGEST_READ = 2000
_MOST_JOINED = 8
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LEVEL = r"(?P<level>FATAL|CRITICAL|ERROR|WARN(?:ING)?|INFO|DEBUG|VERBOSE)"
_LETTER = r"(?P<level>[VDIWEF])"
_SOURCE = r"[\w./\\:-]*\.(?:cc|cpp|c|h|hpp|py|kt|java|go|rs):\d+"
# One program passes on another's lines, so several stamps may stand in a row.
_STAMPS = tuple(
    re.compile(rf"\s*(?:{stamp})")
    for stamp in (
        r"\[?(?:(?:\d{4}[-/])?\d\d[-/]\d\d[ T])?\d\d:\d\d:\d\d(?:[.,]\d+)?Z?\]?(?: -)?",
        r"\[ *\d+\.\d+\]|\d+\.\d+ ?ms\b|\d+(?:\.\d+){3}(?= [DIWE] )|\d+ -(?= [A-Z]+ -)",
        rf"\d+ +\d+ {_LETTER} [^:]{{1,40}}: ",  # logcat
        rf"\d+-\d+ +\S+ +\S+ +{_LETTER} ",  # Android Studio
        rf"{_LETTER}/[\w.:-]+ *(?:\( *\d+\))?:",
        rf"\[{_LETTER}:onnxruntime[^\]]*\]",
        rf"{_LETTER}\d{{4}} [\d:.]+ +\d+ {_SOURCE}\]",  # Abseil, as in LiteRT
        rf"{_LETTER} (?:[\d:.]+ )?(?:(?:executorch|tokenizers):{_SOURCE}\]|(?=[\w-]+ *: ))",
        rf"(?:Qnn\w+ *:? *)?<{_LETTER}>",
        rf"(?i:\[ *{_LEVEL}(?: [^\]]*)? *\]:?)",
        rf"(?:{_SOURCE}:+)?{_LEVEL}(?: *[:-]+(?:root:|[a-z_.]+:(?! ))?| (?=[A-Z\[]))",
        r"(?P<level>[Ee]rror|[Ww]arning):",
        rf"{_LETTER} (?={_SOURCE})",
        rf"\[{_SOURCE}[^\]]*\]:?|\[(?:Qnn|QNN)[\w ]*\]:?|QnnDsp:?|└|├|│",
    )
)
_PYTHON_FRAME = re.compile(r'\s*File ".*", line \d+')
_STACK = re.compile(r"\s*(at [\w.$<>]+\(|#\d+ +(pc|0x)|Traceback \(most|\^+\s*$|[~^]{3})")
# A failed assertion, as C prints it.
_ABORT = re.compile(r"\S*/[\w.-]+\.(cpp|cc|c|h):\d+: ")
_EXCEPTION = re.compile(r"([\w.]+\.)?(\w*(Error|Exception)|Fail|NotImplemented|Invalid\w+): ")
_REASON = re.compile(
    r"\b(not|n.t|never|no longer) (\w+ ){0,2}(support|implement|regist|found|find|exist|allow"
    r"|availab|compatib|match|equal|enough|valid|permit|enabled|recogni[sz]|fit|broadcast|install"
    r"|defined|set\b|present|accessible|divisible|sufficient|provided|same|specified|have\b)"
    r"|n.t (\w+ ){0,2}(support|find|match|exist|have|fit|read|handle)"
    r"|(cannot|unable to) (find|locate)|\bunknown (?!error|id)"
    r"|\bun(support|implement|recogni[sz]|defined|expected|resolved|regist|availab)"
    r"|\bin(valid|correct|compatib|sufficient|consistent)|mismatch|\bmissing\b|\billegal\b"
    r"|\bno (such|module|space|valid|matching|kernel|\w+ (\w+ ){0,3}(found|available|registered))"
    r"|out of (memory|range|bounds)|bad.alloc|\btoo (large|big|many|small|long|few|old|new)"
    r"|exceed|(greater|larger|less|more|newer|older|smaller) than|\bmust\b|\bshould (be|have)\b"
    r"|\bexpect(ed|s|ing)\b|\brequires\b|\bonly (\w+ ){0,6}(support|allow)|supports? only"
    r"|that cannot\b"
    r"|denied|timed out|corrupt|\bis (null|empty)\b|has no\b|\bassert\w*\W|check failed|already",
    re.IGNORECASE,
)
_FAILURE = re.compile(
    r"\bfail(s|ed|ure)?\b|\berr(or)?\b|\b(cannot|can.t|could ?n.?t|unable|abort\w*|crash\w*)\b"
    r"|segmentation fault|\bkilled\b|SIG(SEGV|ABRT|BUS)",
    re.IGNORECASE,
)
# An error's name, such as QNN_DEVICE_ERROR_INVALID_CONFIG, is only its number in other words.
_NAMES_OF_NUMBERS = re.compile(r"\bQNN_\w+_ERROR_\w+(: [\w ]+)?|\[ONNXRuntimeError\] : \d+ : \w+ :")
_IS_FINE = re.compile(r"\b(no|0) (errors?|failures?)\b|\berr(or)?( code)?\W{1,3}(0|0x0+)\b", re.I)


class Severity(enum.Enum):
    ERROR = "EFC"
    WARNING = "W"
    CHATTER = "IDV"
    UNMARKED = ""


@attrs.frozen
class Message:
    """`lines` are as the log has them, by their numbers."""

    lines: dict[int, str]
    words: str
    severity: Severity
    is_stamped: bool

    @property
    def whole(self) -> str:
        return " ".join(line.strip() for line in self.lines.values())

    @property
    def gives_a_reason(self) -> bool:
        """Whether it says what is wrong, and not only what failed because of that."""
        return bool(_REASON.search(_NAMES_OF_NUMBERS.sub("", self.words)))

    @property
    def tells_of_failure(self) -> bool:
        return bool(_FAILURE.search(self.words)) and not _IS_FINE.search(self.words)

    def number_of(self, telling: re.Pattern[str] | None = None) -> int:
        """The line that has this pattern, or else the reason, or else the first."""
        lines = self.lines.items()
        found = (n for each in (telling, _REASON) if each for n, line in lines if each.search(line))
        return next(found, min(self.lines))


def _message(number: int, line: str) -> Message:
    """The innermost stamp has the last word, but a plain one inside doesn't lower an error."""
    at, severity = 0, Severity.UNMARKED
    while stamp := next(filter(None, (each.match(line, at) for each in _STAMPS)), None):
        at, level = stamp.end(), stamp.groupdict().get("level")
        if level:
            severity = next(each for each in Severity if level[0].upper() in each.value)
    words = line[at:].strip()
    if severity is Severity.UNMARKED and _ABORT.match(words):
        severity = Severity.ERROR
    words = words[1:-1].strip() if words[:1] == words[-1:] == '"' else words
    return Message(
        {number: line}, words, Severity.ERROR if _EXCEPTION.match(words) else severity, at > 0
    )


def _goes_on(earlier: Message, later: Message, line: str) -> bool:
    if len(earlier.lines) >= _MOST_JOINED or max(earlier.lines) + 1 not in later.lines:
        return False
    if "datatype set" in earlier.words or _EXCEPTION.match(later.words):
        return False
    if later.is_stamped:
        return earlier.words.endswith(":") and earlier.severity is later.severity is Severity.ERROR
    is_bad = earlier.severity is Severity.ERROR or earlier.tells_of_failure
    return is_bad and (earlier.words.endswith((":", ";", ",")) or line[:1].isspace())


def messages_in(lines: Iterable[str]) -> Iterator[Message]:
    """A message that spans lines comes as one. Stack traces are left out."""
    held, is_source = None, False
    for number, whole in enumerate(lines, 1):
        line = _COLOUR.sub("", whole[:_LONGEST_READ])
        message = _message(number, line)
        was_source = is_source and line.startswith("    ")
        is_source = bool(_PYTHON_FRAME.match(message.words))
        if is_source or was_source or _STACK.match(message.words) or not message.words:
            continue
        if held and "error[H" not in held.whole and _goes_on(held, message, line):
            words = f"{held.words} {message.words}"
            held = attrs.evolve(held, lines=held.lines | message.lines, words=words)
            continue
        if held:
            yield held
        held = message
    if held:
        yield held
