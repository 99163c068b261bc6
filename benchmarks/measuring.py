"""Runs `npuc` in a process of its own, and measures it with all its workers."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest import mock

import attrs
import psutil

from npuc.ir import progress

FINALIZE = "Qualcomm's finalize"


@attrs.frozen
class Measurement:
    output: str
    wall_seconds: float
    peak_bytes: int
    """The most resident memory at any moment, summed over processes, with mapped pages."""
    own_peak_bytes: int
    """The same, without the vendor's worker."""
    cpu_seconds: dict[str, float]
    """By stage."""

    @property
    def finalize_seconds(self) -> float:
        return self.cpu_seconds.get(FINALIZE, 0.0)

    @property
    def own_seconds(self) -> float:
        return sum(self.cpu_seconds.values()) - self.finalize_seconds


def measure(words: list[str], cache: Path, in_turn: bool = True) -> Measurement:
    """Only `in_turn`, with the gate before finalize and not beside it, do stages' times hold."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryDirectory() as folder:
        stages, started = Path(folder, "stages.json"), time.perf_counter()
        command = [sys.executable, __file__, str(stages), str(int(in_turn)), *words]
        process = psutil.Popen(command, stdout=output, env=os.environ | {"NPUC_CACHE": str(cache)})
        peak = own_peak = 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                sizes = [each.memory_info().rss for each in (process, *process.children(True))]
                peak, own_peak = max(peak, sum(sizes)), max(own_peak, sizes[0])
            time.sleep(0.05)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, words)
        output.seek(0)
        seconds = time.perf_counter() - started
        return Measurement(output.read(), seconds, peak, own_peak, json.loads(stages.read_text()))


class _Clock(progress.Listener):
    """Charges the CPU time of the whole process tree to the outermost stage, or to finalize."""

    def __init__(self) -> None:
        self.seconds = Counter[str]()
        self._titles: list[str] = []
        self._charged = 0.0

    def started(self, title: str) -> None:
        self.charge()
        self._titles.append(title)

    def finished(self, title: str, seconds: float) -> None:
        self.charge()
        self._titles.pop()

    def charge(self) -> None:
        me = psutil.Process()
        total = 0.0
        for each in (me, *me.children(True)):
            with suppress(psutil.NoSuchProcess):  # a compiler that has just finished
                total += sum(each.cpu_times()[:4])
        title = self._titles[0] if self._titles else "start-up and between stages"
        if title.startswith("compile "):
            title = FINALIZE if self._titles[-1].startswith("finalize") else "build and save graphs"
        self.seconds[title] += total - self._charged
        self._charged = total


if __name__ == "__main__":
    from npuc.tools.cli import main
    from npuc.tools.compiling import jobs

    report, clock = Path(sys.argv.pop(1)), _Clock()
    if int(sys.argv.pop(1)):
        mock.patch.object(jobs, "cores", return_value=1).start()
    with mock.patch.object(main, "showing_progress", return_value=progress.listening(clock)):
        status = main.main()
    clock.charge()
    report.write_text(json.dumps(clock.seconds))
    sys.exit(status)
