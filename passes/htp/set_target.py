"""`set-target`: writes the SoC into the module, for the emitter."""

from dataclasses import dataclass
from typing import Any, Literal

import attrs
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.dialects.encodings import Blockwise
from npuc.dialects.qdq import encoding_of
from npuc.dialects.step.variants import constant_bytes, graphs
from npuc.ir import remarks
from npuc.targets.bundle.settings import GRAPH_OPTIONS, TARGET, Target, read_setting, write_setting
from npuc.targets.htp import limits
from npuc.targets.htp.records import GraphOptions
from npuc.targets.socs import Soc, find_soc

WORTH_SHARING = 32 << 20


@dataclass(frozen=True)
class SetTargetPass(ModulePass):
    """Records the SoC that the NPU graphs are for, and whether they share weights in their binary.

    Qualcomm's emulator cannot load a binary with shared weights, and nor can HTP v68 or v69. So
    unless `share-weights` is given, they are shared only from v73 on, when a graph has over 32 MB
    of them. `vtcm` is the megabytes of VTCM that each graph may use, in place of all that the SoC
    has. With `runtime=genie`, the bundle gets the configuration files of Qualcomm's own runtime.
    `optimization-level` replaces the level, usually 3, at which Qualcomm's compiler builds them.
    It warns of whatever the SoC is documented not to run.

    ```mlir
    builtin.module attributes {htp.target = {soc = "SM8650", share_weights = true}} {
    ```
    """

    name = "set-target"

    soc: str
    share_weights: bool | None = None
    runtime: Literal["npuc", "genie"] = "npuc"
    vtcm: int | None = None
    optimization_level: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        soc = limits.with_vtcm(find_soc(self.soc), self.vtcm)
        largest = max(map(constant_bytes, graphs(op, "npu")), default=0)
        share = shares_weights(self.share_weights, largest, soc)
        write_setting(op, TARGET, Target(soc.name, share, self.runtime))
        asked: dict[str, Any] = {
            "vtcm_mb": self.vtcm,
            "optimization_level": self.optimization_level,
        }
        changes = {name: value for name, value in asked.items() if value is not None}
        for graph in graphs(op, "npu") if changes else ():
            options = read_setting(graph, GRAPH_OPTIONS, GraphOptions) or GraphOptions()
            write_setting(graph, GRAPH_OPTIONS, attrs.evolve(options, **changes))

        if share:
            _expect(
                soc, limits.FIRST_TO_SHARE_WEIGHTS, "shared weights", "leave out --share-weights"
            )
        if self.runtime == "genie":
            _expect(soc, limits.FIRST_WITH_GENIE, "Genie", "leave out --runtime genie")
        values = (r for graph in graphs(op, "npu") for each in graph.body.ops for r in each.results)
        if any(isinstance(encoding_of(value), Blockwise) for value in values):
            remedy = "use --quant w4a16-pc, which has 4 bits and no blocks"
            _expect(soc, limits.FIRST_WITH_BLOCKS, "weights in blocks (LPBQ)", remedy)


def shares_weights(asked: bool | None, weight_bytes: int, soc: Soc) -> bool:
    if asked is not None:
        return asked
    return weight_bytes > WORTH_SHARING and soc.arch >= limits.FIRST_TO_SHARE_WEIGHTS


def _expect(soc: Soc, first: int, feature: str, remedy: str) -> None:
    if soc.arch < first:
        remarks.warn(
            f"Qualcomm supports {feature} only from HTP v{first} on, so this may not run on {soc}",
            help=remedy,
        )
