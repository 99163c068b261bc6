"""Building the native library and its runner, with a bundle's CPU code linked in."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path

from npuc.ir import cache, progress
from npuc.ir.diagnostics import InputError
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.cpu import folder
from npuc.targets.cpu.build import SHARED_FLAGS, Compiler

RUNNER = "npuc-runner"
SOURCES = Path(__file__).parent.parent / "native"
ANDROID_FLAGS = ("--target=aarch64-linux-android26", "-Wl,-z,max-page-size=16384")
"""NDKs before r28 must be told that a phone may have 16 kB pages."""
NDK_VARIABLES = ("ANDROID_NDK_HOME", "ANDROID_NDK_ROOT")
NDK_CLANG = "toolchains/llvm/prebuilt/*/bin/clang"
POSIX_LIBRARIES = ("-pthread", "-ldl", "-lm")
CPU_MODEL = f"{folder.NAME}/{folder.MODEL}"
RUNNER_MAIN = "programs/runner.c"
_CPU_CALLER = SOURCES / "core/cpu.c"
_HIDDEN = "-fvisibility=hidden"
_INCLUDE = f"-I{SOURCES}"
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


def cpu_sources(bundle: Bundle) -> list[str]:
    """The bundle's C files and headers, by their names in it."""
    return [name for name in bundle.files_under(folder.NAME) if not name.endswith(folder.WEIGHTS)]


def library_sources() -> list[str]:
    """The library's C files and headers, by their names in `SOURCES`."""
    paths = (path for path in SOURCES.rglob("*.[ch]") if path.parent.name != "programs")
    return sorted(path.relative_to(SOURCES).as_posix() for path in paths)


def model_checksum(bundle: Bundle) -> int:
    """By this the library later knows the bundle whose code it holds."""
    bundle.check([CPU_MODEL], contents=False)
    return bundle.manifest.files[CPU_MODEL].crc32


def model_definitions(bundle: Bundle) -> list[str]:
    """The flags that `cpu.c` describes."""
    checksum = model_checksum(bundle)
    renamed = (f"-D{name}={name}_{checksum}" for name in ("npuc_functions", "npuc_weight_bytes"))
    return [f"-DNPUC_MODELS=MODEL({checksum})", *renamed]


def build_runner(bundle: Bundle | None, compiler: Compiler) -> Path:
    """The runner, from the cache if it is there. One serves all bundles that have no CPU code."""
    return build_program(bundle, compiler, SOURCES / RUNNER_MAIN, RUNNER)


def build_program(bundle: Bundle | None, compiler: Compiler, main: Path, name: str) -> Path:
    """A program that has the library within it."""
    name += ".exe" if _builds_for_windows(compiler) else ""
    return _link(bundle, compiler, name, [main], [])


def build_library(bundle: Bundle, compiler: Compiler) -> Path:
    name = "npuc.dll" if _builds_for_windows(compiler) else "libnpuc.so"
    return _link(bundle, compiler, name, [], ["-shared", *SHARED_FLAGS, _HIDDEN])


def _link(
    bundle: Bundle | None, compiler: Compiler, name: str, own: list[Path], flags: list[str | Path]
) -> Path:
    with_code = bundle if bundle and bundle.manifest.cpu else None
    library = [SOURCES / source for source in library_sources()]
    sources = [*library, *own]
    if with_code:
        with_code.check(cpu_sources(with_code))
        sources += [with_code.path / source for source in cpu_sources(with_code)]
    output = compiler.place_for(sources) / name
    if not cache.has(output):
        with progress.stage(f"build {name}"):
            shared = [source for source in library if source != _CPU_CALLER]
            objects = compiler.objects(shared, "libnpuc", _HIDDEN, _INCLUDE)
            system = () if output.suffix in (".exe", ".dll") else POSIX_LIBRARIES
            parts = [*flags, _INCLUDE, *own, _CPU_CALLER, *objects, *system]
            if with_code:
                code = with_code.path.absolute() / folder.NAME
                compiler.link(output, code, [*model_definitions(with_code), "-I", code, *parts])
            else:
                compiler.write(output, *parts)
        cache.seal(output)
    return output


def _builds_for_windows(compiler: Compiler) -> bool:
    asked = subprocess.run([*compiler.command, "-dumpmachine"], capture_output=True, text=True)
    return bool(re.search("windows|mingw", asked.stdout))
