"""The options of the bundle that `--soc SM8650,cpu` makes for phones with no supported NPU."""

from collections.abc import Mapping
from typing import Any

from npuc.dialects.step.lookahead import LookaheadOptions
from npuc.ir.diagnostics import InputError
from npuc.ir.options import declared
from npuc.passes.stages.lowering import LoweringOptions
from npuc.targets.modes import mode_in

_OF_THE_NPU = {
    *("mode", "quant", "kv_bits", "size_budget", "speed_budget", "rounding", "draft_quant"),
    *("rung", "one_graph", "extra_graphs", "max_shard_size", "share_weights"),
    *("optimization_level", "vtcm", "pin", "attention_on", "strict", "adapter_sample"),
    *declared(LookaheadOptions),
    *declared(LoweringOptions),
}


def divide(flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags of the NPU's bundles, and those of the CPU's. Most are for both."""
    obstacles = {
        "--mode cpu": "npu" not in mode_in(flags).targets,
        "--runtime genie": flags.get("runtime") == "genie",
        "--pipeline": flags.get("pipeline") is not None,
    }
    if name := next((name for name, is_given in obstacles.items() if is_given), None):
        message = f"{name} cannot give bundles for both an NPU and the CPU"
        raise InputError(message, help="leave it out, or compile for each in turn")
    for_npu = dict(flags)
    if not mode_in(flags).is_split:
        for_npu.pop("cpu_quant", None)
    return for_npu, {name: value for name, value in flags.items() if name not in _OF_THE_NPU}
