"""What the usual errors on a device mean, and what to do about each."""

from __future__ import annotations

import re
from collections.abc import Sequence

import attrs

from npuc.ir.diagnostics import Diagnostic

_SHOWN_LINES = 6
_LONGEST_LINE = 240
_SAME_SDK = "take every library, the stub and the skel from one SDK release"


@attrs.frozen
class Failure:
    """It is known by QNN's error `code`, or by a phrase that matches `signs`."""

    meaning: str
    remedies: tuple[str, ...]
    code: int | None = None
    signs: str | None = None

    def is_in(self, log: str) -> bool:
        patterns = [self.signs] if self.signs else []
        if self.code:
            # After a word that introduces a code, so that a size or a time is not taken for one.
            number = rf"({self.code}|0x0*{self.code:x})\b(?!\.\d)"
            patterns.append(
                rf"(^\s*|(err(or)?|code|status|fail(ed|ure)|with|config)\W{{1,4}}){number}"
            )
        return any(re.search(pattern, log, re.IGNORECASE) for pattern in patterns)

    def diagnostic(self) -> Diagnostic:
        code = f"QNN error {self.code}: " if self.code else ""
        return Diagnostic(f"{code}{self.meaning}", help=self.remedies)


# A cause comes before the codes that it leads to.
FAILURES = (
    Failure(
        "QNN does not recognize this machine's chip",
        ("it needs a Snapdragon with a Hexagon NPU, and an SDK that is no older than the chip",),
        signs=r"no snapdragon soc detected",
    ),
    Failure(
        "the stub cannot load libcdsprpc, the system's link to the NPU",
        (
            "on a phone, check that /vendor/lib64/libcdsprpc.so exists and that the shell can read "
            "it; in an app, declare it with <uses-native-library>",
            "on Linux, install the board's FastRPC package",
        ),
        signs=r"libcdsprpc\S* ?(not found|: cannot open)",
    ),
    Failure(
        "the stub and the skel come from different SDK releases",
        (_SAME_SDK,),
        signs=r"stub lib id mismatch|skel lib id mismatch",
    ),
    Failure(
        "the skel, the NPU's side of QNN, did not load",
        (
            "the skel must come from lib/hexagon-vNN/unsigned, for the chip's own HTP version",
            "ADSP_LIBRARY_PATH must name its folder; folders there are separated by ';', not ':'",
            _SAME_SDK,
            "some firmware lets no unsigned code onto the NPU: `adb logcat -s adsprpc` says why",
        ),
        signs=r"(failed|unable) to load skel|qnn_open failed|0x80000406",
    ),
    Failure(
        "the binary asks for more VTCM than the chip has",
        ("compile the model again with --soc set to the device's own SoC",),
        signs=r"vtcm size with value \d+ unsupported",
    ),
    Failure(
        "the binary was made by a newer SDK than the one that loads it",
        ("set QNN_SDK_ROOT to a newer SDK, or compile again with QNN_SDK_ROOT set to this one",),
        signs=r"newer context binary",
    ),
    Failure(
        "the NPU has no room for the model",
        (
            "close other apps that use the NPU",
            "compile with a smaller --max-shard-size or --context, or with 4-bit weights",
        ),
        signs=r"failed to (map|allocate) (weights|buffer|memory)|fastrpc memory map.*failed",
    ),
    Failure(
        "QNN could not open the NPU",
        (
            "nearly always, the stub or the skel for the chip's HTP version is missing, or is not "
            "on LD_LIBRARY_PATH and ADSP_LIBRARY_PATH",
            "otherwise the SDK is older than the chip, or the firmware keeps the NPU to itself",
        ),
        code=14001,
    ),
    Failure(
        "QNN refused the context binary as invalid",
        (
            "it was usually made by a newer SDK than the one that loads it, or for another SoC",
            "`npuc doctor BUNDLE` compares both with the device",
        ),
        code=5000,
    ),
    Failure(
        "the context binary's version is not one that this QNN reads",
        ("compile the model again with QNN_SDK_ROOT set to the SDK that runs it",),
        code=5004,
    ),
    Failure(
        "the NPU could not take the context binary",
        (
            "it was usually made for a chip with more VTCM or another HTP version: compile with "
            "--soc set to the device's own",
            "if the SoC is right, the binary may be too large: lower --max-shard-size",
        ),
        code=5005,
    ),
    Failure(
        "QNN ran out of memory",
        ("close other apps, or compile with a smaller --max-shard-size or --context",),
        code=1002,
    ),
    Failure(
        "QNN lost its connection to the NPU, which may have restarted",
        ("run it again; if it recurs, `adb logcat -s adsprpc` may say why",),
        code=1007,
    ),
    Failure(
        "QNN's libraries do not belong together",
        (_SAME_SDK, "libQnnSystem.so must be the one in lib/aarch64-android, not the NPU's own"),
        code=1008,
        signs=r"libQnnSystem\.so.*(32-bit|ELFCLASS32|unexpected e_machine|EM_HEXAGON)",
    ),
)


def recognize(log: str) -> list[Failure]:
    """The known failures that a log or a bare error code shows, the likeliest cause first."""
    return [failure for failure in FAILURES if failure.is_in(log)]


def diagnose(headline: str, log: Sequence[str]) -> Diagnostic:
    """A failure on a device, with the telling lines of its log and what they mean."""
    known = recognize("\n".join([headline, *log]))
    lines = [line.strip() for line in log if line.strip()]
    errors = [line for line in lines if re.search(r"<E>|error|fail|cannot", line, re.IGNORECASE)]
    telling = [*dict.fromkeys(errors)][:_SHOWN_LINES] or lines[-_SHOWN_LINES:]
    return Diagnostic(
        headline,
        notes=(
            *(failure.diagnostic().message for failure in known),
            *(f"the device says: {line[:_LONGEST_LINE]}" for line in telling),
        ),
        help=known[0].remedies if known else ("`npuc doctor` checks the host and the device",),
    )
