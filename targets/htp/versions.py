"""Which releases of Qualcomm's SDK will do."""

import os
import re

from npuc.ir import remarks
from npuc.ir.diagnostics import InputError
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.library import require_libraries
from npuc.targets.socs import Soc

OLDEST_SDK = "2.28.0"
"""The first whose binaries record their SoC and each graph's memory in the form that we read."""
_OLDEST_BEFORE_V73 = "2.49.0"


def numbers_of(version: str) -> list[int]:
    """Empty if it names no version."""
    match = re.search(r"(\d+)\.(\d+)\.(\d+)", version)
    return [int(part) for part in match.groups()] if match else []


def check_compiler(soc: Soc) -> None:
    """Refuse now, and not after calibration, a library that will not load or is too old."""
    folder = require_libraries()
    if not os.environ.get("QNN_SDK_ROOT"):
        return
    with Backend(soc) as backend:
        version = backend.sdk()
    if [] < numbers_of(version) < numbers_of(OLDEST_SDK):
        raise InputError(
            f"{folder} holds QNN {version}, and npuc needs {OLDEST_SDK} or later",
            help="set QNN_SDK_ROOT to a later SDK, or unset it to use the installed libraries",
        )
    if soc.arch < 73 and [] < numbers_of(version) < numbers_of(_OLDEST_BEFORE_V73):
        remarks.warn(
            f"QNN {version} is likely to refuse a language model's RmsNorm on {soc}",
            help=f"use QNN {_OLDEST_BEFORE_V73} or later, to compile and on the device",
        )
