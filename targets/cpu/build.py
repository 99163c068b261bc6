"""Compiling npuc's own C with the user's compiler. What it makes is cached by its sources."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs

from npuc.ir import cache, eviction, progress
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.files import file_lock, replacing

KERNEL_SOURCES = Path(__file__).parent / "kernels"
CACHE_VARIABLE = "NPUC_BUILD_CACHE"
KERNEL_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-fno-math-errno",
    "-ffp-contract=off",  # contraction would round differently on each instruction set
    "-fno-schedule-insns",  # on Arm, GCC's early scheduler hoists loads until registers spill
    "-w",  # Clang warns that it has no such scheduler
)
SHARED_FLAGS = ("-fPIC", "-DNPUC_BUILD_SHARED")
_INSTALL = (
    "install one (Debian: apt install gcc; macOS: xcode-select --install; anywhere: pip install "
    'ziglang, with CC="python -m ziglang cc"), or name yours in CC. It must be GCC or Clang'
)
_SHOWN_LINES = 12
_INCLUDED = re.compile(rb'^\s*#\s*include\s*"(?:[^"]*/)?([^"/]+)"', re.MULTILINE)


@attrs.frozen
class Compiler:
    """A C compiler's command, with any flags that choose its target."""

    command: tuple[str, ...]

    @staticmethod
    def of_host() -> Compiler:
        if named := shlex.split(os.environ.get("CC", ""), posix=sys.platform != "win32"):
            if not shutil.which(named[0]):
                message = f"the C compiler '{named[0]}', which CC names, was not found"
                raise InputError(message, help=_INSTALL)
            return Compiler(tuple(named))
        for name in ("cc", "gcc", "clang"):
            if shutil.which(name):
                return Compiler((name,))
        message = "running a model needs a C compiler, and none of cc, gcc and clang is on PATH"
        raise InputError(message, help=_INSTALL)

    @property
    def builds_for_windows(self) -> bool:
        return bool(re.search("windows|mingw", _machine_of(self.command)))

    def write(self, output: Path, *arguments: str | Path) -> None:
        """Run the compiler to make `output`, whole or not at all."""
        with replacing(output) as partial:
            command = [*self.command, *map(str, arguments), "-o", str(partial)]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise InputError(
                    Diagnostic(
                        f"the C compiler '{shlex.join(self.command)}' could not make {output.name}",
                        notes=tuple((done.stderr or done.stdout).splitlines()[:_SHOWN_LINES]),
                        help=("npuc's C needs GCC 10 or Clang 16, or later: name one in CC",),
                    )
                )

    def place_for(self, sources: Iterable[Path], *flags: str) -> Path:
        """The cache's folder for what this compiler makes of these files."""
        program = Path(shutil.which(self.command[0]) or self.command[0])
        version = program.stat().st_mtime_ns if program.exists() else 0
        # The sources count by their contents, so it doesn't matter where they are.
        flags = tuple(flag for flag in (*KERNEL_FLAGS, *flags) if not flag.startswith("-I"))
        contents = sorted((s.name, hashlib.sha256(s.read_bytes()).digest()) for s in sources)
        key = repr((self, version, platform.machine(), flags, contents))
        place = _builds() / hashlib.sha256(key.encode()).hexdigest()[:24]
        eviction.hold(place)
        place.mkdir(exist_ok=True)
        return place

    def objects(self, files: Sequence[Path], what: str, *flags: str) -> list[Path]:
        """One for each C file among `files`, which also hold the headers."""

        def output_of(source: Path) -> Path:
            return self.place_for(_with_headers(source, files), *flags) / f"{source.stem}.o"

        sources = {output_of(path): path for path in files if path.suffix == ".c"}
        options = (*KERNEL_FLAGS, *SHARED_FLAGS, *flags, "-c")
        self.make({output: (*options, source) for output, source in sources.items()}, what)
        # A source that was edited meanwhile may have left its object under the old contents' name.
        edited = [output for output, source in sources.items() if output != output_of(source)]
        for output in edited:
            output.unlink(missing_ok=True)
        return self.objects(files, what, *flags) if edited else list(sources)

    def load(self, objects: Sequence[Path], name: str) -> ctypes.CDLL:
        """The objects, linked as a library in this process."""
        suffix, *system = [".dll"] if self.builds_for_windows else [".so", "-pthread", "-lm"]
        library = self.place_for(objects) / f"{name}{suffix}"
        self.make({library: ["-shared", *objects, *system]}, library.name)
        return ctypes.CDLL(str(library))

    def make(self, commands: Mapping[Path, Sequence[str | Path]], what: str) -> None:
        """Write those of these cached files that are missing. Other processes may be at it too."""

        def make_one(output: Path) -> None:
            with file_lock(output.with_name("lock")):
                if not cache.has(output):
                    self.write(output, *commands[output])
                    cache.seal(output)

        if missing := [output for output in commands if not cache.has(output)]:
            with progress.stage(f"build {what} (once)"), ThreadPoolExecutor(os.cpu_count()) as pool:
                for done, _ in enumerate(pool.map(make_one, missing), 1):
                    progress.advance(done, len(missing))


def _builds() -> Path:
    if not (named := os.environ.get(CACHE_VARIABLE)):
        return cache.folder("cpu")
    try:
        (path := Path(named).expanduser().absolute()).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {named}, which {CACHE_VARIABLE} names: {error}") from None
    return path


def _with_headers(source: Path, files: Sequence[Path]) -> list[Path]:
    """It, and all among `files` that have the name of something that it includes."""
    found = [source]
    for path in found:
        names = {name.decode() for name in _INCLUDED.findall(path.read_bytes())}
        found += [file for file in files if file.name in names and file not in found]
    return found


@functools.cache
def _machine_of(command: tuple[str, ...]) -> str:
    return subprocess.run([*command, "-dumpmachine"], capture_output=True, text=True).stdout
