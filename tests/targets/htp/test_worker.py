"""A worker that is killed says nothing about the graph, and one that crashes does."""

import signal

import pytest

from npuc.dialects.qnn.json_format import read_graph
from npuc.ir import progress
from npuc.ir.diagnostics import InputError, RefusalError
from npuc.targets.htp.backend import Backend


@pytest.mark.extended
@pytest.mark.parametrize(
    ("how", "error", "cause"),
    [
        (signal.SIGKILL, InputError, "killed from outside, by SIGKILL"),
        (signal.SIGTERM, InputError, "killed from outside, by SIGTERM"),
        (signal.SIGSEGV, RefusalError, "H060"),
    ],
)
def test_a_signal_during_finalize(small_bundle, tmp_path, how, error, cause):
    class Signaller(progress.Listener):
        def started(self, title):
            if title.startswith("finalize"):
                backend._worker.send_signal(how)

    graph = read_graph(min(small_bundle.glob("graphs/prompt*")))
    backend = Backend("SM8650")
    with backend, progress.listening(Signaller()), pytest.raises(error, match=cause):
        backend.compile([graph], tmp_path / "model.bin")
    assert list(tmp_path.iterdir()) == []
