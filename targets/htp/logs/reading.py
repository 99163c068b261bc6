"""Finding the causes in a whole, noisy log.

A cause that the catalogue knows leads. Or else the first error that gives a reason does, in its own
words; or else the first error.
"""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable, Sequence

import attrs

from npuc.ir.diagnostics import Diagnostic
from npuc.targets.htp.logs.catalogue import (
    FAILURES,
    MORE_LOG,
    NAMED_NUMBERS,
    NUMBERS,
    UNKNOWN,
    Failure,
    Weight,
)
from npuc.targets.htp.logs.messages import Message, Severity, messages_in

_LONGEST_LINE = 240
_LINES_TO_THE_OP = 6
_MOST_NAMED = 8
_A_GUESS = "npuc does not know this message, so that it is the cause is a guess: it is the first "
# Healthy runs print these too.
_HARMLESS = re.compile(
    r"GraphHtpSettings option|<[WIV]>|:WARNING:|expected magic number|advise OS on memory"
    r"|No alternate configuration|ignoring error|online-prepare format"
    r"|apps_std_|fopen failed|log_config|file_watcher|open thru HAL"  # FastRPC trying its paths
    r"|cpuinfo|/sys/devices|/proc/cpuinfo|Load Cache file|XNNPACK|libOpenCL|Access denied finding"
)
# A phone's log has every program's errors, some in words like QNN's.
_LOGCAT = re.compile(
    r"(\d{4}-)?\d\d-\d\d \d\d:\d\d:\d\d\.\d+ +(\d+[ -]|[VDIWEF]/)|[VDIWEF]/\S+ *\("
)
_OF_THE_NPU = re.compile(
    r"qnn|htp|<E>|genie|dsp|fastrpc|onnxruntime|executorch|npuc|litert|tflite|mnn|ggml|llama",
    re.IGNORECASE,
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
            r"due to op ?: (?P<name>[^\s;]+);?( op_type ?: (?P<type>\w+))?",
            r"registered tensor .* for (?P<name>\S+)",
            r"MNN_QNN: .* type \d+, (?P<name>\S*?(?P<source_op>[A-Za-z]*))(_\d+)?\.?$",
        ),
    )
)
# A quick test that spares most of a long logcat the whole catalogue.
_WORTH_A_LOOK = re.compile(
    r"not|no |wrong|false|skipped|datatype|newer|null|none|non-|bad|large|restart|ssr|32|hexagon"
    r"|disabled|machine|untrusted|needed|scale|err|^\W*\w+\W*$",
    re.IGNORECASE,
)
_HEX_CODE = re.compile(r"\b0x[\da-f]{8}\b")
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


def _by_number(line: str) -> Failure | None:
    if not _ABOUT_QNN.search(line):
        return None
    numbers = [int(text, 16 if "x" in text.lower() else 10) for text in _NUMBER.findall(line)]
    numbers += [NAMED_NUMBERS.get(word, 0) for word in re.findall(r"QNN_\w+_ERROR_\w+", line)]
    return next((NUMBERS[number] for number in numbers if number in NUMBERS), None)


class _Reader:
    def __init__(self) -> None:
        self.incidents: list[Incident] = []
        self.unknown: list[Message] = []
        """Those that may tell of trouble, and that the catalogue lacks."""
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

    def read(self, message: Message) -> None:
        number, line = (
            min(message.lines),
            message.whole if len(message.lines) > 1 else message.lines[min(message.lines)],
        )
        is_a_strangers = _LOGCAT.match(line) and not _OF_THE_NPU.search(line)
        if is_a_strangers or self._read_our_own(number, line):
            return
        if self._op and self._wants_types and (types := _REQUESTED.findall(line)):
            self._op.types += types
            return
        if "datatype set" in line:
            self._wants_types = "Requested" in line and bool(self._op and not self._op.types)
            return
        is_trouble = (
            message.severity is Severity.ERROR or message.tells_of_failure or message.gives_a_reason
        )
        if _HARMLESS.search(line) or not (is_trouble or _WORTH_A_LOOK.search(line)):
            return
        matches = ((failure, failure.pattern.search(line)) for failure in FAILURES)
        failure, match = next((pair for pair in matches if pair[1]), (_by_number(line), None))
        named = next(filter(None, (pattern.search(line) for pattern in _NAMING_AN_OP)), None)
        details = {**(_found(match) if match else {}), **(_found(named) if named else {})}
        if is_trouble and not match:
            self.unknown.append(message)
        number = message.number_of(match and match.re)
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


def _first_causes(incidents: Sequence[Incident]) -> list[Incident]:
    """What went wrong, the first cause first. What a cause accounts for is left out."""
    of_ops = [each for each in incidents if each.failure.is_of_an_op]
    others = [each for each in incidents if not each.failure.is_of_an_op]
    # A refused op need not be fatal, so it accounts only for what refusals lead to.
    is_final = any(each.failure.code in ("H023", "H040", "H050") for each in of_ops)
    accounted = {"H005", "H060", "H002", *[UNKNOWN] * is_final} if of_ops else set()
    others = [each for each in others if each.failure.code not in accounted]
    weight = min((each.failure.weight for each in others), default=Weight.CAUSE)
    others = [each for each in others if each.failure.weight is weight]
    if weight is not Weight.CAUSE:
        others = sorted(others, key=lambda each: each.failure.code == UNKNOWN)[:1]
    return sorted((*of_ops, *others), key=lambda each: (each.failure.weight, each.number))


def _first_error(unknown: Sequence[Message], known: Sequence[Incident]) -> Message | None:
    """The message to lead with, where no known one says more."""
    if any(each.failure.weight is Weight.CAUSE for each in known):
        return None
    candidates = [e for e in unknown if e.severity in (Severity.ERROR, Severity.UNMARKED)]
    errors = [e for e in candidates if e.severity is Severity.ERROR or e.tells_of_failure]
    symptom = next((each for each in known if each.failure.weight is Weight.SYMPTOM), None)
    # After a symptom, a reason is most likely of something that followed from it.
    reach = math.inf if symptom is None else symptom.number + 1
    reasons = [e for e in candidates if e.gives_a_reason and min(e.lines) <= reach]
    # A line with no mark of an error may be chatter. It counts if the first error follows it.
    first = min(errors[0].lines) if errors else math.inf
    just_before = [e for e in reasons if first - _LINES_TO_THE_OP <= min(e.lines) <= first]
    likely = (
        [e for e in errors[:1] if e in reasons and e.severity is Severity.ERROR],
        [e for e in just_before if e.is_stamped],
        just_before,
        [e for e in reasons if e in errors],
        reasons,
    )
    if reason := next((some[0] for some in likely if some), None):
        return reason
    if symptom:
        codes = _HEX_CODE.findall(symptom.line) * (not symptom.failure.is_of_an_op)
        earlier = (e for e in errors if min(e.lines) < symptom.number)
        return next((e for e in earlier if any(code in e.words for code in codes)), None)
    if errors:
        return None if known and known[0].number in errors[0].lines else errors[0]
    return None if known else next((e for e in unknown if e.tells_of_failure), None)


def _in_its_own_words(
    message: Message, incidents: Sequence[Incident], source: str | None
) -> Diagnostic:
    number, is_error = message.number_of(), message.severity in (Severity.ERROR, Severity.UNMARKED)
    what = "error that gives a reason" if message.gives_a_reason else "error"
    notes = [_A_GUESS + (what if is_error else "sign of trouble, in a log that marks no error")]
    nearby = (e.name for e in incidents if 0 <= e.number - number <= _LINES_TO_THE_OP and e.name)
    named = next(filter(None, (each.search(message.whole) for each in _NAMING_AN_OP)), None)
    if name := (named and _found(named).get("name")) or next(nearby, None):
        notes.append(f"it seems to be about the op `{name}`")
    later = next((e for e in incidents if not e.failure.is_of_an_op and e.number >= number), None)
    if later and later.failure.code != UNKNOWN:
        notes.append(f"line {later.number} follows from it: {later.meaning(later.subject)}")
    remedies = later.failure.remedies if later and later.failure.code != UNKNOWN else ()
    remedies = tuple(each for each in remedies if each != MORE_LOG)
    return Diagnostic(
        textwrap.shorten(message.words, 2 * _LONGEST_LINE, placeholder=" …"),
        "error" if is_error else "warning",
        code=later.failure.code if later and not message.gives_a_reason else UNKNOWN,
        place=source and f"{source}:{number}",
        op=name,
        notes=(*notes,),
        help=remedies if message.gives_a_reason else (*remedies, MORE_LOG),
    )


def is_a_guess(diagnostic: Diagnostic) -> bool:
    """Whether it only repeats a line that npuc does not know."""
    return any(note.startswith(_A_GUESS) for note in diagnostic.notes)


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
    reader = _Reader()
    for message in messages_in(lines):
        reader.read(message)
    known = _first_causes(reader.incidents)
    if first := _first_error(reader.unknown, known):
        return [_in_its_own_words(first, known, source)]
    by_cause: dict[object, list[Incident]] = {}
    for incident in known:
        kind = incident.details.get("type") or incident.details.get("source_op")
        key = incident.failure, kind, incident.details.get("library")
        by_cause.setdefault(key, []).append(incident)
    return [_diagnostic(alike, source) for alike in by_cause.values()]
