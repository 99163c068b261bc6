"""Compiling a bundle's C with the user's compiler. Objects are cached by their content."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs

from npuc.ir import cache, eviction, progress
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.files import locked, replacing
from npuc.targets.cpu import folder

KERNEL_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-fno-math-errno",
    "-ffp-contract=off",  # contraction would round differently on each instruction set
    "-fno-schedule-insns",  # on Arm, GCC's early scheduler hoists loads until registers spill
    "-w",  # Clang warns that it has no such scheduler
)
SHARED_FLAGS = ("-fPIC", "-DNPUC_BUILD_SHARED")
# The model is a list of calls: optimizing it would take seconds, and gain nothing.
_MODEL_FLAGS = ("-std=gnu11", "-O0")
_ON_WINDOWS = sys.platform == "win32"
_INSTALL = (
    "install one (Debian: apt install gcc; macOS: xcode-select --install; anywhere: pip install "
    'ziglang, with CC="python -m ziglang cc"), or name yours in CC. It must be GCC or Clang'
)
_SHOWN_LINES = 12


@attrs.frozen
class Compiler:
    """A C compiler's command, with any flags that choose its target."""

    command: tuple[str, ...]

    @staticmethod
    def of_host() -> Compiler:
        if named := shlex.split(os.environ.get("CC", ""), posix=not _ON_WINDOWS):
            if not shutil.which(named[0]):
                message = f"the C compiler '{named[0]}', which CC names, was not found"
                raise InputError(message, help=_INSTALL)
            return Compiler(tuple(named))
        for name in ("cc", "gcc", "clang"):
            if shutil.which(name):
                return Compiler((name,))
        message = "running on the CPU needs a C compiler, and none of cc, gcc and clang is on PATH"
        raise InputError(message, help=_INSTALL)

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
                        help=("the kernels need GCC 10 or Clang 16, or later: name one in CC",),
                    )
                )

    def place_for(self, sources: Iterable[Path]) -> Path:
        """The cache's folder for what this compiler makes of these files."""
        program = Path(shutil.which(self.command[0]) or self.command[0])
        version = program.stat().st_mtime_ns if program.exists() else 0
        digest = hashlib.sha256(repr((self, version, platform.machine(), KERNEL_FLAGS)).encode())
        for source in sorted(sources):
            digest.update(source.name.encode() + hashlib.sha256(source.read_bytes()).digest())
        place = cache.folder("cpu") / digest.hexdigest()[:24]
        eviction.hold(place)
        place.mkdir(exist_ok=True)
        return place

    def kernel_objects(self, kernels: Path = folder.KERNEL_SOURCES) -> list[Path]:
        """The kernel library, compiled once for each compiler."""
        return self.objects(
            [path for path in kernels.iterdir() if path.is_file()], "the CPU kernels"
        )

    def objects(self, files: Sequence[Path], what: str, *flags: str) -> list[Path]:
        """One for each C file among `files`, which also hold the headers."""
        place = self.place_for(files)
        objects = {place / f"{path.stem}.o": path for path in sorted(files) if path.suffix == ".c"}

        def compile_one(output: Path) -> None:
            self.write(output, *KERNEL_FLAGS, *SHARED_FLAGS, *flags, "-c", objects[output])
            cache.seal(output)

        with locked(place.name):
            if missing := [output for output in objects if not cache.has(output)]:
                with (
                    progress.stage(f"build {what} (once)"),
                    ThreadPoolExecutor(os.cpu_count()) as pool,
                ):
                    list(pool.map(compile_one, missing))
        return list(objects)

    def link(self, output: Path, code: Path, extra: Sequence[str | Path]) -> None:
        """Link a bundle's `cpu` folder, `code`, with more sources, flags and libraries."""
        objects = self.kernel_objects(code / folder.KERNELS)
        self.write(output, *_MODEL_FLAGS, code / folder.MODEL, *objects, *extra)


def shared_library(code: Path, compiler: Compiler | None = None) -> Path:
    """A library for this machine that holds the functions of a bundle's `cpu` folder."""
    compiler = compiler or Compiler.of_host()
    sources = [code / folder.MODEL, *(code / folder.KERNELS).glob("*.*")]
    library = compiler.place_for(sources) / ("model.dll" if _ON_WINDOWS else "model.so")
    if not cache.has(library):
        system = ["-DNPUC_BUILD_SHARED"] if _ON_WINDOWS else ["-fPIC", "-pthread", "-lm"]
        with progress.stage("build the model's CPU code"):
            compiler.link(library, code.absolute(), ["-shared", *system])
        cache.seal(library)
    return library
