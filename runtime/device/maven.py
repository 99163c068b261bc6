"""Which version of Qualcomm's runtime an Android app can have from Maven."""

from __future__ import annotations

import re
from collections.abc import Iterable

from npuc.ir import remarks

_LAST_SEEN = (2, 52, 0)
_LAST_HTP = 81
"""Of those that 2.50.0 and 2.51.0 have libraries for."""


def version_in(sdk: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", sdk)[:3]))


def maven_version(sdk: str) -> str:
    """The first that loads this SDK's binaries. Maven has 2.49.0 and 2.50.0, but not 2.49.40."""
    major, minor, patch = version_in(sdk)
    return f"{major}.{minor + bool(patch)}.0"


def warn_of_gaps(version: str, htp_versions: Iterable[int]) -> None:
    remedy = "set the Gradle property npuc.qnnSdk to the folder of a QAIRT SDK"
    if lacking := [each for each in htp_versions if each > _LAST_HTP]:
        message = f"Maven's qnn-runtime is not known to have the libraries of HTP v{lacking[0]}"
        remarks.warn(message, help=f"if Gradle finds none, {remedy}")
    elif version_in(version) > _LAST_SEEN:
        message = f"Maven may not have qnn-runtime {version} yet"
        remarks.warn(message, help=f"if Gradle cannot find it, {remedy}")
