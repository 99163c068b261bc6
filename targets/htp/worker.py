"""The process that holds the vendor's library: pickled requests in, pickled replies out.

The choice of SoC is global to a process, and the library may abort or print, so it is kept here.
"""

import os
import pickle
import queue
import signal
import sys
import threading
from typing import Any

from npuc.ir.diagnostics import NpucError
from npuc.targets.htp.library import CallError
from npuc.targets.htp.session import Session


def _listen(requests: queue.SimpleQueue[Any]) -> None:
    """Pass requests on. When the parent goes, however it went, so do we, even mid-finalize."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def main() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def reply(kind: str, value: Any) -> None:
        pickle.dump((kind, value), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()

    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    session = None
    while True:
        soc, cpu_seconds, method, arguments = requests.get()
        try:
            session = session or Session(soc, lambda *position: reply("at", position))
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process
            reply("done", getattr(session, method)(*arguments))
        except CallError as error:
            reply("refused", error)
        except (NpucError, OSError) as error:
            reply("raise", error)


if __name__ == "__main__":
    main()
