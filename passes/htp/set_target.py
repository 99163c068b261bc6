"""`set-target`: writes the SoC into the module, for the emitter."""

from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.dialects.step.variants import constant_bytes, graphs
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
        largest = max(map(constant_bytes, graphs(op, "npu")), default=0)
        share = shares_weights(self.share_weights, largest)
        write_setting(op, TARGET, Target(find_soc(self.soc).name, share, self.runtime))


def shares_weights(asked: bool | None, weight_bytes: int) -> bool:
    return weight_bytes > _WORTH_SHARING if asked is None else asked
