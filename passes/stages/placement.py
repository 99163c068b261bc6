"""The options that say what runs on the CPU."""

from typing import Literal, get_args

import attrs

from npuc.ir.options import option

CpuFormat = Literal["q8_0", "q4_0", "f32"]
CPU_FORMATS = get_args(CpuFormat)


@attrs.frozen
class PlacementOptions:
    cpu_quant: CpuFormat | None = option(
        None,
        "the CPU's weights under --mode npu-prefill (default: q8_0, or a GGUF file's own blocks)",
    )
    attention_on: Literal["npu", "cpu"] = option(
        "npu",
        "cpu makes two NPU graphs of each layer, with RoPE and attention on the CPU between them",
    )
    pin: tuple[str, ...] = option(
        (),
        "run ops of a kind (rms_norm=cpu) or of some modules (layers.3.mlp=cpu) on that target",
        metavar="WHAT=TARGET",
    )
    strict: bool = option(False, "stop at an op that the NPU cannot run, rather than move it")
