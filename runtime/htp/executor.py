"""The HTP's executors: the twin, and Qualcomm's emulator."""

from contextlib import ExitStack

from npuc.runtime.executors import Executor, graph_loader
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.socs import find_soc


def open_executor(bundle: Bundle, on: str, stack: ExitStack, threads: int | None) -> Executor:
    soc = find_soc(str(bundle.manifest.soc))
    if on == "twin":
        from npuc.runtime.twin import Twin

        return Twin(graph_loader(bundle), soc.arch, threads)
    from npuc.runtime.htp.emulator import Emulator

    bundle.check(bundle.manifest.binaries)
    binaries = [bundle.path / name for name in bundle.manifest.binaries]
    return stack.enter_context(Emulator(soc, binaries, graph_loader(bundle)))
