"""Building libnpuc and its programs. One build runs every bundle."""

from __future__ import annotations

import os
import re
from pathlib import Path

from npuc.ir import cache
from npuc.ir.diagnostics import InputError
from npuc.targets.cpu.build import KERNEL_SOURCES, Compiler

RUNNER = "npuc-runner"
SOURCES = Path(__file__).parent.parent / "native"
ANDROID_FLAGS = ("--target=aarch64-linux-android26", "-Wl,-z,max-page-size=16384")
"""NDKs before r28 must be told that a phone may have 16 kB pages."""
NDK_VARIABLES = ("ANDROID_NDK_HOME", "ANDROID_NDK_ROOT")
NDK_CLANG = "toolchains/llvm/prebuilt/*/bin/clang"
POSIX_LIBRARIES = ("-pthread", "-ldl", "-lm")
RUNNER_MAIN = "programs/runner.c"
INCLUDED_FOLDERS = (SOURCES, KERNEL_SOURCES.parent)
_FLAGS = ("-fvisibility=hidden", *(f"-I{folder}" for folder in INCLUDED_FOLDERS))
_GET_NDK = (
    "install NDK r26 or later from https://developer.android.com/ndk/downloads and set "
    "ANDROID_NDK_HOME, or compile with --runtime genie, which needs no NDK"
)


def android_compiler() -> Compiler:
    ndk = _find_ndk()
    found = sorted([*ndk.glob(NDK_CLANG), *ndk.glob(f"{NDK_CLANG}.exe")])
    if not found:
        raise InputError(f"{ndk} is not an Android NDK: it has no {NDK_CLANG}", help=_GET_NDK)
    return Compiler((str(found[0].absolute()), *ANDROID_FLAGS))


def _find_ndk() -> Path:
    for variable in NDK_VARIABLES:
        if named := os.environ.get(variable):
            return Path(named).expanduser()
    home = os.environ.get("ANDROID_HOME")
    if installed := [*Path(home).glob("ndk/[0-9]*")] if home else []:
        return max(installed, key=lambda ndk: [*map(int, re.findall(r"\d+", ndk.name))])
    raise InputError("building the runner for a phone needs the Android NDK", help=_GET_NDK)


def library_sources(with_host: bool = True) -> dict[str, Path]:
    """The library's files, by the names that they include each other by.

    The `host` folder serves npuc itself, so apps do without it.
    """
    left_out = {"programs"} if with_host else {"programs", "host"}
    paths = (path for path in SOURCES.rglob("*.[ch]") if path.parent.name not in left_out)
    files = {path.relative_to(SOURCES).as_posix(): path for path in paths}
    files |= {f"{KERNEL_SOURCES.name}/{path.name}": path for path in KERNEL_SOURCES.glob("*.*")}
    return dict(sorted(files.items()))


def build_runner(compiler: Compiler) -> Path:
    return build_program(compiler, SOURCES / RUNNER_MAIN, RUNNER)


def build_program(compiler: Compiler, main: Path, name: str, *flags: str) -> Path:
    """A program that has the library within it, from the cache if it is there."""
    name += ".exe" if compiler.builds_for_windows else ""
    return _link(compiler, name, [main, *library_sources().values()], flags)


def build_library(compiler: Compiler) -> Path:
    name = "npuc.dll" if compiler.builds_for_windows else "libnpuc.so"
    return _link(compiler, name, [*library_sources().values()], ("-shared",))


def _link(compiler: Compiler, name: str, files: list[Path], flags: tuple[str, ...]) -> Path:
    output = compiler.place_for(files, *flags) / name
    if not cache.has(output):
        objects = compiler.objects(files, "libnpuc", *_FLAGS)
        output = compiler.place_for(files, *flags) / name  # again, in case of an edit meanwhile
        system = () if compiler.builds_for_windows else POSIX_LIBRARIES
        compiler.make({output: (*flags, *objects, *system)}, name)
    return output
