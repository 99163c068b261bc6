"""The placement stage: what each mode puts on the CPU, and how that is lowered."""

from typing import Literal, get_args

import attrs

from npuc.ir.diagnostics import InputError, unknown_name
from npuc.ir.options import option
from npuc.ir.pipeline import pass_text
from npuc.passes.cpu.place_on_cpu import COPY_SUFFIX
from npuc.passes.stages.quantization import QuantizationOptions, cpu_compensation
from npuc.passes.steps.pins import parse_pin

CpuFormat = Literal["q8_0", "q4_0", "f32"]
CPU_FORMATS = get_args(CpuFormat)
CPU_FUNCTION = f"forward{COPY_SUFFIX}"
"""In npu-prefill mode, the float function to specialize for decoding."""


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

    def check(self, mode: str, quant: str | None) -> None:
        """Refuse options that the mode would have to ignore."""
        pins = [parse_pin(pin) for pin in self.pin]
        if mode == "cpu":
            if quant is not None and quant not in CPU_FORMATS:
                raise unknown_name("--quant for --mode cpu", quant, CPU_FORMATS)
            if quant and self.cpu_quant and quant != self.cpu_quant:
                raise InputError(f"--quant {quant} contradicts --cpu-quant {self.cpu_quant}")
            if any(pin.target == "npu" for pin in pins):
                raise InputError("--mode cpu has no NPU to pin ops to", help="use another --mode")
        elif quant in CPU_FORMATS:
            remedy = f"use --mode cpu, or --mode npu-prefill --cpu-quant {quant}"
            raise InputError(f"--quant {quant} is a format of the CPU's", help=remedy)
        elif self.cpu_quant and mode != "npu-prefill":
            message = f"--cpu-quant has no use in --mode {mode}"
            raise InputError(message, help="add --mode npu-prefill, which decodes on the CPU")


def before_rewrites(options: PlacementOptions, mode: str) -> list[str]:
    """Passes for the model as it was imported."""
    keeps_blocks = mode == "npu-prefill" and options.cpu_quant is None
    return [pass_text("place-on-cpu", copy=True, if_blocks=True)] if keeps_blocks else []


def before_rounding(
    options: PlacementOptions, mode: str, rounding: QuantizationOptions
) -> list[str]:
    """Passes for the float model, after its rewrites and before calibration."""
    options.check(mode, rounding.quant)
    if mode == "cpu" and rounding.kv_bits == 8:
        raise InputError("--mode cpu keeps its cache in float16", help="leave out --kv-bits 8")
    passes = []
    if mode in ("cpu", "npu-prefill"):
        format = (rounding.quant if mode == "cpu" else None) or options.cpu_quant
        passes.append("balance-cache")
        passes.append("place-on-cpu" if mode == "cpu" else pass_text("place-on-cpu", copy=True))
        if format != "f32":
            passes += cpu_compensation(rounding, format or "q8_0")
            passes.append(pass_text("quantize-blocks", format=format))
    if mode != "cpu" and options.attention_on == "cpu":
        passes.append("split-bias")
    return passes


def placement(options: PlacementOptions, mode: str, soc: str | None) -> list[str]:
    """Passes for the specialized steps, before they are sharded."""
    if mode == "cpu":
        return []
    partition = pass_text(
        "partition", soc=soc, pin=options.pin or None, strict=options.strict or None
    )
    return [*(["split-attention"] if options.attention_on == "cpu" else []), partition]


def before_outline() -> list[str]:
    """Passes for the steps once every op has its last target."""
    return ["bind-cpu-steps"]


def cpu_lowering() -> list[str]:
    """Passes for the CPU's functions, after assign-io. They do nothing if there are none."""
    return [
        "dequantize-cpu",
        "fuse-dequantize-add",
        # Before fuse-qkv, which would take gate and up for a pair of its own.
        "fuse-swiglu",
        "fuse-qkv",
        "fuse-add-rmsnorm",
        "lower-to-cpu",
        "fuse-gelu",
        "skip-spare-rows",
        "plan-buffers",
    ]
