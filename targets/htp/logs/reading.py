"""Finding the causes in a whole, noisy log. A message counts for more than a number."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence

import attrs

from npuc.ir.diagnostics import Diagnostic
from npuc.targets.htp.logs.catalogue import (
    FAILURES,
    NAMED_NUMBERS,
    NO_KNOWN_MESSAGE,
    NUMBERS,
    UNKNOWN,
    Failure,
    Weight,
)

_LONGEST_LINE = 240
_LONGEST_READ = 2000
_MOST_NAMED = 8
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# Healthy runs print these too.
_HARMLESS = re.compile(
    r"GraphHtpSettings option|<[WIV]>|:WARNING:|expected magic number|advise OS on memory"
    r"|No alternate configuration|ignoring error|online-prepare format"
    r"|apps_std_|fopen failed|log_config|file_watcher|open thru HAL"  # FastRPC trying its paths
)
# A phone's log has every program's errors, some in words like QNN's.
_LOGCAT = re.compile(
    r"(\d{4}-)?\d\d-\d\d \d\d:\d\d:\d\d\.\d+ +(\d+[ -]|[VDIWEF]/)|[VDIWEF]/\S+ *\("
)
_OF_THE_NPU = re.compile(
    r"qnn|htp|<E>|genie|dsp|fastrpc|onnxruntime|executorch|npuc", re.IGNORECASE
)
_OUR_OWN = re.compile(r"\berror\[(?P<code>H\d{3})\]: (?P<said>.*\S)")
_OUR_PLACE = re.compile(r"\s*--> (?P<name>[^\s,]+)")
_OUR_REMARKS = re.compile(r"\s*(= (note|help):|\|  |(warning|remark)\[H)")
_ABOUT_QNN = re.compile(
    r"qnn|htp|<E>|genie|skel|fastrpc|\.cc:\d+:+ERROR|create (device|context)|from binary"
    r"|finalize graph|graph (finalize|exec)|^\W*(err(or)?|code|status)?\W*\w+\W*$",
    re.IGNORECASE,
)
ERROR_LINE = re.compile(r"<E>|\berror\b|fail|cannot|could not", re.IGNORECASE)
# After a word that introduces a code, so that a size or a time is not taken for one.
_NUMBER = re.compile(
    r"(?:^\s*|(?:err(?:or)?|code|status|fail(?:ed|ure)|with|config|device|symbols)\W{1,4})"
    r"(0x[\da-f]+|\d+)\b(?!\.\d)",
    re.IGNORECASE,
)
_NAMING_AN_OP = tuple(
    map(
        re.compile,
        (
            r"Failed to validate op (?P<name>.+?) with error",
            r'"(?P<name>[^"]+)" generated:',
            r"failed for node `(?P<name>[^`]+)` of type `(?P<type>\w+)`",
            r"validateNativeOps (master op validator )?(?P<name>\S+):[\w.]+:(?P<type>\w+)",
            r"QNN op validation failed: '(?P<name>[^']+)' \(type=(?P<type>\w+)",
            r"validating node (?P<name>\S+) failed",
            r"Node (?P<name>\S+): 'No translation registered",
            r"HTP Op '(?P<type>\w+)' in the node '(?P<name>[^']+)'",
            r"Node '(?P<name>[^']+?)(_token_\d+)?' OpType:(?P<type>\w+)",
            r"(?P<type>\w+) node `(?P<name>[^`]+)` (is not supported|will not be assigned)",
            r'failing op before optimization is: "q::(QNN_)?(?P<type>\w+)"',
            r"<E> Op (?P<type>\w+) does not support",
            r"Op Support\]: (?P<source_op>\S+) \| (False|Skipped|No node)",
        ),
    )
)
_WHO = {"name", "source_op"}
_ENDING_AN_OP = re.compile(r"Failed to (validate op|finalize|add node)|Op Support\]|REASON")
_REQUESTED = re.compile(r"\b(?:in|out)\[\d+\]:\s*QNN_DATATYPE_(\w+)")


@attrs.define
class Incident:
    """One failure, at one line, of one op if it is known."""

    failure: Failure
    number: int
    line: str
    details: dict[str, str] = attrs.Factory(dict)
    types: list[str] = attrs.Factory(list)
    is_open: bool = True

    @property
    def name(self) -> str | None:
        return self.details.get("name")

    def goes_on_with(self, later: Incident | None, details: dict[str, str]) -> bool:
        """Whether a later line is about the same refusal."""
        if any(self.details.get(key, details[key]) != details[key] for key in _WHO & {*details}):
            return False
        if later is None or later.failure.weight is not Weight.CAUSE:
            return True
        is_repeat = later.failure.code == self.failure.code or "name" in details
        return self.is_open and (is_repeat or self.name is None)

    def meaning(self, op: str) -> str:
        sizes = {
            key: f"{int(value, 0) / 2**20:.3g} {'GiB' if key.endswith('_kb') else 'MB'}"
            for key, value in self.details.items()
            if key in ("needed", "available", "needed_kb", "limit_kb")
        }
        return self.failure.meaning.format_map({**self.details, **sizes, "op": op})

    @property
    def subject(self) -> str:
        kind, name = self.details.get("type") or self.details.get("source_op"), self.name
        return " ".join(filter(None, [kind, name and f"`{name}`"])) or "an op"


def _found(match: re.Match[str]) -> dict[str, str]:
    return {key: value for key, value in match.groupdict().items() if value}


@functools.cache
def _anything() -> re.Pattern[str]:
    """A quick test that spares most of a long logcat the whole catalogue."""
    words = (
        r"err|fail|not|n.t|no |unable|unknown|unsupported|incorrect|invalid|mismatch|requires|wrong"
        r"|false|skipped|datatype|newer|null|none|non-|bad|large|crash|restart|ssr|32|hexagon|disabled"
        r"|missing|exceeds|greater|machine|untrusted|needed|scale|denied|incompatible|<E>"
    )
    return re.compile(rf"{words}|^\W*\w+\W*$", re.IGNORECASE)


def _by_number(line: str) -> Failure | None:
    if not _ABOUT_QNN.search(line):
        return None
    numbers = [int(text, 16 if "x" in text.lower() else 10) for text in _NUMBER.findall(line)]
    numbers += [NAMED_NUMBERS.get(word, 0) for word in re.findall(r"QNN_\w+_ERROR_\w+", line)]
    known = next((NUMBERS[number] for number in numbers if number in NUMBERS), None)
    return known or (NO_KNOWN_MESSAGE if ERROR_LINE.search(line) else None)


class _Reader:
    def __init__(self) -> None:
        self.incidents: list[Incident] = []
        self._op: Incident | None = None
        self._wants_types = False
        self._own: Incident | None = None

    def _read_our_own(self, number: int, line: str) -> bool:
        """npuc has said what it makes of the backend's lines, which it quotes in its notes."""
        if found := _OUR_OWN.search(line):
            failure = Failure(
                found["code"], found["said"].replace("{", "{{").replace("}", "}}"), ""
            )
            self._own = Incident(failure, number, line.strip())
            self.incidents.append(self._own)
        elif self._own and (place := _OUR_PLACE.match(line)):
            self._own.details.setdefault("name", place["name"])
        elif not (self._own and _OUR_REMARKS.match(line)):
            self._own = None
        return self._own is not None

    def read(self, number: int, line: str) -> None:
        is_a_strangers = _LOGCAT.match(line) and not _OF_THE_NPU.search(line)
        if is_a_strangers or self._read_our_own(number, line):
            return
        if self._op and self._wants_types and (types := _REQUESTED.findall(line)):
            self._op.types += types
            return
        if "datatype set" in line:
            self._wants_types = "Requested" in line and bool(self._op and not self._op.types)
            return
        if _HARMLESS.search(line) or not _anything().search(line):
            return
        matches = ((failure, failure.pattern.search(line)) for failure in FAILURES)
        failure, match = next((pair for pair in matches if pair[1]), (_by_number(line), None))
        named = next(filter(None, (pattern.search(line) for pattern in _NAMING_AN_OP)), None)
        details = {**(_found(match) if match else {}), **(_found(named) if named else {})}
        incident = Incident(failure, number, line.strip(), details) if failure else None
        if incident and not incident.failure.is_of_an_op:
            self.incidents.append(incident)
            incident = None
        if incident or named:
            self._about_an_op(incident, details)
        if self._op and _ENDING_AN_OP.search(line):
            self._op.is_open = False

    def _about_an_op(self, incident: Incident | None, details: dict[str, str]) -> None:
        """One refusal takes several lines: the first says why, and a later one names the op."""
        current = self._op
        if current and current.goes_on_with(incident, details):
            if incident and incident.failure.weight < current.failure.weight:
                current.failure, current.line = incident.failure, incident.line
            current.details = {**details, **current.details}
        elif incident:
            self.incidents.append(incident)
            self._op = incident


def incidents_in(lines: Iterable[str]) -> list[Incident]:
    """What went wrong, the first cause first. What a cause accounts for is left out."""
    reader = _Reader()
    for number, line in enumerate(lines, 1):
        reader.read(number, _COLOUR.sub("", line[:_LONGEST_READ]))
    of_ops = [each for each in reader.incidents if each.failure.is_of_an_op]
    others = [each for each in reader.incidents if not each.failure.is_of_an_op]
    # A refused op need not be fatal, so it accounts only for what refusals lead to.
    is_final = any(each.failure.code in ("H023", "H040", "H050") for each in of_ops)
    accounted = {"H005", "H060", "H002", *[UNKNOWN] * is_final} if of_ops else set()
    others = [
        each
        for each in others
        if each.failure.code not in accounted and not (of_ops and each.failure is NO_KNOWN_MESSAGE)
    ]
    weight = min((each.failure.weight for each in others), default=Weight.CAUSE)
    others = [each for each in others if each.failure.weight is weight]
    if weight is not Weight.CAUSE:
        others.sort(key=lambda e: (e.failure is NO_KNOWN_MESSAGE, e.failure.code == UNKNOWN))
        del others[1:]
    return sorted(
        (*of_ops, *others), key=lambda each: (each.failure.weight is Weight.NUMBER, each.number)
    )


def _diagnostic(alike: Sequence[Incident], source: str | None) -> Diagnostic:
    first = alike[0]
    names = list(dict.fromkeys(filter(None, (each.name for each in alike))))
    is_quoted = source and not _OUR_OWN.search(first.line)
    notes = [f"the log says: {first.line[-_LONGEST_LINE:]}"] if is_quoted else []
    if first.types:
        notes.append(f"its operands and results are {', '.join(first.types)}")
    if others := names[1:]:
        rest = f" and {len(others) - _MOST_NAMED} more" * (len(others) > _MOST_NAMED)
        notes.append(f"the same goes for {', '.join(others[:_MOST_NAMED])}{rest}")
    return Diagnostic(
        first.meaning(first.subject),
        code=first.failure.code,
        place=source and f"{source}:{first.number}",
        op=first.name,
        notes=(*notes,),
        help=first.failure.remedies,
    )


def diagnostics_for(lines: Iterable[str], source: str | None = None) -> list[Diagnostic]:
    """One for each cause, with its repeats folded in. `source` is the log's file."""
    by_cause: dict[object, list[Incident]] = {}
    for incident in incidents_in(lines):
        kind = incident.details.get("type") or incident.details.get("source_op")
        key = incident.failure, kind, incident.details.get("library")
        by_cause.setdefault(key, []).append(incident)
    return [_diagnostic(alike, source) for alike in by_cause.values()]
