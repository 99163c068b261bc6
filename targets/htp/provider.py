"""Asking ONNX Runtime's QNN provider about a model, in a process of its own.

The provider says which nodes it leaves, and why, only in its verbose log. Run as a module, this is
that process.
"""

from __future__ import annotations

import importlib.util
import re
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

import attrs

from npuc.ir.diagnostics import InputError
from npuc.targets.socs import Soc

_VERDICT = re.compile(r"Validation (PASSED|FAILED) for \d+ nodes? in \w+ \((\w*)\)")
_MEMBER = re.compile(r"\s*Operator type: (\w+) Node name: (.*) Node index: \d+")
_REFUSED = re.compile(r"backendValidateOpConfig\(\) failed for node .* of type `(\w+)`")
_NO_BUILDER = re.compile(r"Operators of type `\w+` are not supported.* node `(.*)` will not")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_SOURCE_PLACE = re.compile(r"^\S+\.(cc|h):\d+ \w+ | at location .*")
_ENDED = "npuc: the session "


@attrs.frozen
class Left:
    """A node that the provider leaves to the CPU. `qnn_op` is what QNN refused, if it was asked."""

    reason: str
    qnn_op: str | None = None
    has_no_builder: bool = False


@attrs.frozen
class Answer:
    """`failure` is why no session could be made without the CPU, if that is not only `left`."""

    left: dict[str, Left]
    failure: str | None = None
    taken: Collection[str] = ()

    @property
    def ok(self) -> bool:
        return not self.left and self.failure is None


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime_qnn") is not None


class _Log:
    """The provider may judge a node twice, and its last word counts."""

    def __init__(self) -> None:
        self.left: dict[str, Left] = {}
        self.taken: set[str] = set()
        self._verdict, self._op, self._name = "", "", ""
        self._qnn_op: str | None = None

    def read(self, line: str) -> None:
        if found := _REFUSED.search(line):
            self._qnn_op = found[1]
        elif found := _NO_BUILDER.search(line):
            self.left[found[1]] = Left("", has_no_builder=True)
        elif found := _VERDICT.search(line):
            self._verdict, self._op = found.groups()
        elif (found := _MEMBER.fullmatch(line)) and self._verdict == "PASSED":
            self.left.pop(found[2], None)
            self.taken.add(found[2])
            self._qnn_op = None
        elif found and found[1] == self._op:
            # A change of layout adds these, under names that look like those of the model's own.
            self._name = found[2].replace("Transpose_token_", "an added Transpose, ")
            self.left.setdefault(self._name, Left(""))
        elif line.lstrip().startswith("REASON") and self._name in self.left:
            reason = _SOURCE_PLACE.sub("", line.partition(":")[2].strip())
            self.left[self._name] = attrs.evolve(
                self.left[self._name], reason=reason, qnn_op=self._qnn_op
            )
            self._qnn_op = None


def ask_provider(model: Path, soc: Soc, dumps: Path) -> Answer:
    """If it takes every node, the graphs are finalized too, and written in `dumps` as QNN JSON."""
    command = [sys.executable, "-P", "-m", __name__, str(model), str(soc.model), str(dumps)]
    log, ending = _Log(), None
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as worker:
        assert worker.stdout
        try:
            for line in (_COLOUR.sub("", each).rstrip("\n") for each in worker.stdout):
                log.read(line)
                if _ENDED in line:
                    ending = line.partition(_ENDED)[2]
                if log.left and (ending or "ComposeGraph" in line):
                    return Answer(log.left, None, log.taken)
        finally:
            worker.kill()
    if ending and ending.startswith("has no provider"):
        raise InputError(
            f"ONNX Runtime's QNN provider did not start: {ending}", help="add --offline"
        )
    if ending == "was made":
        return Answer({}, None, log.taken)
    failure = ending.removeprefix("failed: ") if ending else "the provider crashed"
    return Answer(log.left, failure, log.taken)


def _main(model: str, soc_model: str, dumps: str) -> str:
    try:
        import onnxruntime
        import onnxruntime_qnn as qnn

        onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
        devices = [
            device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME
        ]
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 0
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        settings = {
            "backend_path": qnn.get_qnn_htp_path(),
            "soc_model": soc_model,
            "offload_graph_io_quantization": "0",
            "dump_json_qnn_graph": "1",
            "json_qnn_graph_dir": dumps,
        }
        options.add_provider_for_devices(devices[:1], settings)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        return f"has no provider: {error}"
    onnxruntime.set_default_logger_severity(0)
    try:
        onnxruntime.InferenceSession(model, options, enable_fallback=False)
    except Exception as error:
        return f"failed: {' '.join(str(error).split(' : ', 3)[-1].split())}"
    return "was made"


if __name__ == "__main__":
    print(f"\n{_ENDED}{_main(*sys.argv[1:])}", file=sys.stderr, flush=True)
