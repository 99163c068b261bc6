"""`set-target`: writes the SoC into the module, for the emitter."""

from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.dialects.step.variants import graphs
from npuc.ir.tensors import size_in_bytes
from npuc.targets.bundle.settings import TARGET, Target, write_setting
from npuc.targets.htp.socs import find_soc

_WORTH_SHARING = 32 << 20


@dataclass(frozen=True)
class SetTargetPass(ModulePass):
    """Records the SoC that the NPU graphs are for, and whether they share weights in their binary.

    Qualcomm's emulator cannot load a binary with shared weights, though a phone can. So unless
    `share-weights` is given, they are shared only when a graph has over 32 MB of them. With
    `runtime=genie`, the bundle gets the configuration files of Qualcomm's own runtime.

    ```mlir
    builtin.module attributes {htp.target = {soc = "SM8650", share_weights = true}} {
    ```
    """

    name = "set-target"

    soc: str
    share_weights: bool | None = None
    runtime: Literal["npuc", "genie"] = "npuc"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        share = self.share_weights
        if share is None:
            constants = (
                (result for each in graph.body.ops if not each.operands for result in each.results)
                for graph in graphs(op, "npu")
            )
            share = any(sum(map(size_in_bytes, values)) > _WORTH_SHARING for values in constants)
        write_setting(op, TARGET, Target(find_soc(self.soc).name, share, self.runtime))
