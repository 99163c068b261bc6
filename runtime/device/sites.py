"""Where a native program runs: in a folder of a phone, or of this machine."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import attrs

from npuc.ir.diagnostics import InputError
from npuc.runtime.device import failures, push
from npuc.runtime.device.adb import Phone
from npuc.runtime.device.layout import ROOT, Layout

_GRACE_SECONDS = 5
_LONGEST_LOG = 1 << 20
_SIGNALS = {
    4: "it used an instruction that this CPU lacks",
    6: "it aborted",
    7: "a bus error",
    9: "it was killed, usually for want of memory",
    11: "it crashed",
}


class Process:
    """A running program, with pipes to and from it. Its standard error is kept for failures."""

    def __init__(
        self,
        command: Sequence[str],
        folder: Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (`close` closes it)
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._log, cwd=folder, env=env
        )
        assert self._child.stdin and self._child.stdout  # noqa: PT018
        self._input, self._output = self._child.stdin, self._child.stdout

    def send(self, line: str) -> None:
        with suppress(OSError):  # if it has ended, the next read finds out why
            self._input.write(f"{line}\n".encode())
            self._input.flush()

    def read_line(self) -> str:
        """Empty at the end, even if a line was cut short."""
        line = self._output.readline().decode(errors="replace")
        return line if line.endswith("\n") else ""

    def read_character(self) -> str:
        return self._output.read(1).decode("ascii", "replace")

    def wait(self) -> int:
        """End its input, and give it a moment to finish. Returns its exit status."""
        with suppress(OSError):
            self._input.close()
        try:
            return self._child.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            return self._child.wait()

    def log(self) -> list[str]:
        self._log.seek(max(0, self._log.seek(0, 2) - _LONGEST_LOG))
        return self._log.read().decode(errors="replace").splitlines()

    def close(self, at_once: bool = False) -> None:
        """When adb goes, the phone hangs up on the program."""
        if at_once:
            self._child.kill()
        self.wait()
        self._output.close()
        self._log.close()


class Site:
    """A place that holds the runner or Genie, with a bundle's files."""

    def start(self, arguments: Sequence[str]) -> Process:
        raise NotImplementedError

    def put(self, file: Path, place: str) -> str:
        """The path by which a program there reads the file. A copy goes to `place` if it must."""
        return str(file)

    def check_connection(self) -> None:
        """Raise an error if the site is out of reach."""

    def damaged(self, cause: str) -> InputError:
        return InputError(f"the bundle is damaged: {cause}", help="copy or compile it again")

    def sudden_end(self, program: str, process: Process, output: Sequence[str] = ()) -> InputError:
        """The error for a program that stopped without saying why."""
        status = process.wait()
        self.check_connection()
        # A shell, and so adb, reports a signal as 128 more than its number.
        cause = _SIGNALS.get(-status if status < 0 else status - 128, f"exit status {status}")
        headline = f"{program} stopped early: {cause}"
        return InputError(failures.diagnose(headline, [*output, *process.log()]))


@attrs.frozen
class Here(Site):
    command: tuple[str, ...]
    folder: Path
    env: Mapping[str, str]

    def start(self, arguments: Sequence[str]) -> Process:
        return Process([*self.command, *arguments], self.folder, self.env)


@attrs.frozen
class OnPhone(Site):
    phone: Phone
    layout: Layout
    program: str
    changes: push.Changes
    """What had to be done to bring it up to date."""

    def start(self, arguments: Sequence[str]) -> Process:
        return Process(self.phone.command("shell", self.layout.line([self.program, *arguments])))

    def put(self, file: Path, place: str) -> str:
        whole = f"{ROOT}/{self.layout.folder}/{place}"
        self.phone.shell(f"mkdir -p {whole.rpartition('/')[0]}")
        self.phone.push(file, whole)
        return place

    def write(self, name: str, text: str) -> None:
        self.phone.shell(self.layout.writing(name), text)

    def check_connection(self) -> None:
        self.phone.check_connection()

    def damaged(self, cause: str) -> InputError:
        push.forget(self.phone, self.layout.folder)
        return InputError(
            f"the phone's copy of the bundle is damaged: {cause}",
            help="run this again, which pushes it afresh; if that fails too, compile it again",
        )
