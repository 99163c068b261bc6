"""Building the native runner, with a bundle's CPU code linked in."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path

from npuc.ir import cache, progress
from npuc.ir.diagnostics import InputError
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.cpu import folder
from npuc.targets.cpu.build import Compiler

RUNNER = "npuc-runner"
SOURCES = Path(__file__).parent.parent / "native"
ANDROID_FLAGS = ("--target=aarch64-linux-android26", "-Wl,-z,max-page-size=16384")
"""NDKs before r28 must be told that a phone may have 16 kB pages."""
NDK_VARIABLES = ("ANDROID_NDK_HOME", "ANDROID_NDK_ROOT")
NDK_CLANG = "toolchains/llvm/prebuilt/*/bin/clang"
POSIX_LIBRARIES = ("-pthread", "-ldl", "-lm")
CPU_MODEL = f"{folder.NAME}/{folder.MODEL}"
_CPU_CALLER = SOURCES / "cpu.c"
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


def model_definition(bundle: Bundle) -> str:
    """The flag by which a runner later knows the bundle whose code it holds."""
    bundle.check([CPU_MODEL], contents=False)
    return f"-DNPUC_MODEL_CRC={bundle.manifest.files[CPU_MODEL].crc32}u"


def build_runner(bundle: Bundle | None, compiler: Compiler) -> Path:
    """The runner, from the cache if it is there. One serves all bundles that have no CPU code."""
    with_code = bundle if bundle and bundle.manifest.cpu else None
    sources = [*SOURCES.glob("*.[ch]")]
    if with_code:
        with_code.check(cpu_sources(with_code))
        sources += [with_code.path / name for name in cpu_sources(with_code)]
    for_windows = _builds_for_windows(compiler)
    runner = compiler.place_for(sources) / (f"{RUNNER}.exe" if for_windows else RUNNER)
    if not cache.has(runner):
        with progress.stage("build the runner"):
            objects = [o for o in compiler.kernel_objects(SOURCES) if o.stem != _CPU_CALLER.stem]
            parts = [_CPU_CALLER, *objects, *(() if for_windows else POSIX_LIBRARIES)]
            if with_code:
                code = with_code.path.absolute() / folder.NAME
                compiler.link(runner, code, [model_definition(with_code), "-I", code, *parts])
            else:
                compiler.write(runner, *parts)
        cache.seal(runner)
    return runner


def _builds_for_windows(compiler: Compiler) -> bool:
    asked = subprocess.run([*compiler.command, "-dumpmachine"], capture_output=True, text=True)
    return bool(re.search("windows|mingw", asked.stdout))
