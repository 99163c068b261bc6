"""Which of Qualcomm's files a device needs, and where its SDK and its wheels keep them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

import attrs

from npuc.ir.diagnostics import Diagnostic, InputError

ROOT_VARIABLE = "QNN_SDK_ROOT"
GENIE_PROGRAM = "genie-t2t-run"
_GET_SDK = (
    "download the Qualcomm AI Runtime SDK (QAIRT) from https://softwarecenter.qualcomm.com, unpack "
    f"it, and set {ROOT_VARIABLE} to the folder that holds its lib and bin folders"
)
_VERSION_FILES = {
    "sdk.yaml": r"(?m)^version:\s*['\"]?(\d+\.\d+\.\d+)",
    "include/QNN/QnnSdkBuildId.h": r'"v(\d+\.\d+\.\d+)',
}
_FIRST_WITH_CATALOG = 73


@attrs.frozen
class System:
    """An operating system on Arm: its folder in the SDK, and how it names libraries."""

    folder: str
    library: str = "lib{}.so"
    search_variable: str = "LD_LIBRARY_PATH"


ANDROID = System("aarch64-android")
LINUX = System("aarch64-oe-linux-gcc11.2")
WINDOWS = System("aarch64-windows-msvc", "{}.dll", "PATH")


@attrs.frozen
class SdkFile:
    """`path` is within the SDK."""

    path: str
    role: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def needed_files(system: System, arch: int | None, genie: bool = False) -> list[SdkFile]:
    """What runs a context binary on this HTP version. With none, what every version needs."""

    def library(name: str, role: str) -> SdkFile:
        return SdkFile(f"lib/{system.folder}/{system.library.format(name)}", role)

    files = [library("QnnHtp", "the HTP backend"), library("QnnSystem", "the reader of binaries")]
    if genie:
        files += [
            library("Genie", "Genie"),
            library("QnnHtpNetRunExtensions", "the reader of Genie's settings"),
            SdkFile(f"bin/{system.folder}/{GENIE_PROGRAM}", "Genie's command"),
        ]
    if arch:
        files += [
            library(f"QnnHtpV{arch}Stub", f"the CPU's side of HTP v{arch}"),
            SdkFile(
                f"{skel_folder(arch)}/libQnnHtpV{arch}Skel.so", f"the NPU's side of HTP v{arch}"
            ),
        ]
    if arch and system == WINDOWS and arch >= _FIRST_WITH_CATALOG:
        files.append(SdkFile(f"{skel_folder(arch)}/libqnnhtpv{arch}.cat", "the skel's signature"))
    return files


def skel_folder(arch: int) -> str:
    return f"lib/hexagon-v{arch}/unsigned"


def named_root() -> Path | None:
    named = os.environ.get(ROOT_VARIABLE)
    return Path(named).expanduser().absolute() if named else None


def require_root(files: Sequence[SdkFile]) -> Path:
    """The SDK's folder, which has all these files. Only their names are looked at."""
    if (root := named_root()) is None:
        raise InputError(
            Diagnostic(
                f"{ROOT_VARIABLE} is not set, and a phone needs libraries that only the SDK has",
                notes=tuple(f"it needs {file.path}" for file in files),
                help=(_GET_SDK,),
            )
        )
    require_files(root, files)
    return root


def require_files(root: Path, files: Sequence[SdkFile]) -> None:
    if missing := [file for file in files if not (root / file.path).is_file()]:
        raise InputError(
            Diagnostic(
                f"{root} lacks {', '.join(file.name for file in missing)}",
                notes=tuple(f"{file.role} comes from {root / file.path}" for file in missing),
                help=(f"{_GET_SDK}. A release older than the chip has no stub or skel for it",),
            )
        )


def version_of(root: Path) -> str | None:
    """Such as "2.51.0", from the SDK's own record or else the name that its folder came with."""
    for name, pattern in _VERSION_FILES.items():
        path = root / name
        if path.is_file() and (match := re.search(pattern, path.read_text("utf-8", "replace"))):
            return match[1]
    named = re.fullmatch(r"v?(\d+\.\d+\.\d+)\.\d{6,}", root.resolve().name)
    return named[1] if named else None
