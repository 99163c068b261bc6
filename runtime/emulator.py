"""Running context binaries in Qualcomm's x86 emulator of the HTP."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from npuc.ir.arrays import Array
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.socs import Soc


class Emulator:
    """An executor of the graphs in one or more context binaries."""

    def __init__(self, soc: Soc | str, binaries: Iterable[Path]) -> None:
        self._backend = Backend(soc)
        try:
            for path in binaries:
                self._backend.load(path)
        except BaseException:
            self.close()
            raise

    def run(self, graph_name: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """A graph's outputs by name. Both they and the inputs are stored codes."""
        return self._backend.run(graph_name, inputs)

    def close(self) -> None:
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
