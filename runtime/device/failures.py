"""A failure on a device, as a diagnostic."""

from collections.abc import Sequence

from npuc.ir.diagnostics import Diagnostic
from npuc.targets.htp.logs.reading import ERROR_LINE, diagnostics_for, is_a_guess

_SHOWN_LINES = 6
_LONGEST_LINE = 240


def diagnose(headline: str, log: Sequence[str]) -> Diagnostic:
    """The telling lines of the device's log, and what they mean."""
    found = diagnostics_for([*log, headline])
    known = [each for each in found if not is_a_guess(each)]
    lines = [line.strip() for line in log if line.strip()]
    errors = [line for line in lines if ERROR_LINE.search(line)]
    telling = [*dict.fromkeys(errors)][:_SHOWN_LINES] or lines[-_SHOWN_LINES:]
    return Diagnostic(
        headline,
        code=known[0].code if known else None,
        notes=(
            *(each.message for each in known),
            *(f"the device says: {line[:_LONGEST_LINE]}" for line in telling),
        ),
        help=known[0].help if known else ("`npuc doctor` checks the host and the device",),
    )
