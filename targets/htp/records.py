"""What goes to the vendor's backend and comes back from it, as plain data."""

from typing import Literal

import attrs

from npuc.dialects.qnn.graph import Tensor

Stage = Literal["validate", "addNode", "finalize"]


@attrs.frozen
class GraphOptions:
    """`vtcm_mb` defaults to all that the SoC has, and `hvx_threads` to the vendor's choice.

    `schedule` picks one of the vendor's alternative schedulers, which it calls P points.
    """

    optimization_level: int = 3
    vtcm_mb: int | None = None
    hvx_threads: int | None = None
    schedule: int | None = None


@attrs.frozen
class Verdict:
    """The backend's answer about a graph. `stage` is where it stopped: None if it accepted.

    finalize judges the whole graph, so it names no `node`. A crash has no `code`.
    """

    stage: Stage | None = None
    node: str | None = None
    code: int | None = None
    log: tuple[str, ...] = ()
    crashed: bool = False

    @property
    def ok(self) -> bool:
        return self.stage is None


@attrs.frozen
class Estimate:
    """Qualcomm's own prediction for one run of a graph. It is not a measurement."""

    cycles: int
    cycles_low: int
    cycles_high: int
    microseconds: int
    input_fill_bytes: int
    inner_fill_bytes: int
    inner_spill_bytes: int
    output_spill_bytes: int
    uncosted_ops: int

    @property
    def ddr_bytes(self) -> int:
        reads = self.input_fill_bytes + self.inner_fill_bytes
        return reads + self.inner_spill_bytes + self.output_spill_bytes


@attrs.frozen
class Compiled:
    """A context binary that was written. `seconds` includes the vendor's `finalize_seconds`.

    `estimates` has each graph's by name, on the SoCs that have an estimator.
    """

    size: int
    sdk: str
    seconds: float
    finalize_seconds: float
    peak_memory_bytes: int
    estimates: dict[str, Estimate]


@attrs.frozen
class GraphInfo:
    """A graph in a context binary. What an older SDK did not record is None, or left out."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    vtcm_mb: int | None = None
    optimization_level: int | None = None
    hvx_threads: int | None = None
    memory_bytes: dict[str, int] = attrs.field(factory=dict)


@attrs.frozen
class BinaryInfo:
    """A context binary's metadata. `backend` is QNN's number for the backend that wrote it."""

    size: int
    sdk: str
    backend: int
    soc_model: int | None
    arch: int | None
    graphs: tuple[GraphInfo, ...]

    @property
    def shares_weights(self) -> bool:
        return any(graph.memory_bytes.get("shared_weight") for graph in self.graphs)
