"""The CPU's part in a compile: whole steps if it decodes, and whatever ops are left to it."""

from npuc.importers.config import ModelConfig
from npuc.ir.diagnostics import InputError, unknown_name
from npuc.ir.pipeline import pass_text
from npuc.passes.cpu.place_on_cpu import COPY_SUFFIX
from npuc.passes.stages.placement import CPU_FORMATS
from npuc.passes.stages.quantization import cpu_compensation
from npuc.passes.stages.target import TargetStages
from npuc.passes.steps.pins import parse_pin

_BITS = {"q8_0": 8.5, "q4_0": 4.5, "f32": 32}
LOWERING = (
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
)
"""For the CPU's functions, after assign-io. They do nothing if there are none."""


class Stages(TargetStages):
    has_fixed_shapes = False
    state_bytes = 4
    factor_bytes = 2
    narrow_weights = "q4_0"
    cache_bits = 16

    def check(self) -> None:
        options, quant = self.options, self.options.quantization.quant
        own, pins = options.placement.cpu_quant, [*map(parse_pin, options.placement.pin)]
        if not self._is_alone:
            if quant in CPU_FORMATS:
                remedy = f"use --mode cpu, or --mode npu-prefill --cpu-quant {quant}"
                raise InputError(f"--quant {quant} is a format of the CPU's", help=remedy)
            if own and not self._decodes:
                message = f"--cpu-quant has no use in --mode {options.mode}"
                raise InputError(message, help="add --mode npu-prefill, which decodes on the CPU")
            return
        if quant is not None and quant not in CPU_FORMATS:
            raise unknown_name("--quant for --mode cpu", quant, CPU_FORMATS)
        if quant and own and quant != own:
            raise InputError(f"--quant {quant} contradicts --cpu-quant {own}")
        if any(pin.target != "cpu" for pin in pins):
            raise InputError("--mode cpu has no NPU to pin ops to", help="use another --mode")
        if options.quantization.kv_bits == 8:
            raise InputError("--mode cpu keeps its cache in float16", help="leave out --kv-bits 8")
        if options.adapters.adapter_sample:
            raise InputError("--adapter-sample has no use in --mode cpu, where any adapter fits")
        if options.vtcm:
            raise InputError("--vtcm has no use in --mode cpu")
        if options.rung:
            raise InputError("--rung has no use with --mode cpu")

    @property
    def _decodes(self) -> bool:
        return self.options.phases.decode == "cpu"

    @property
    def _is_alone(self) -> bool:
        return self.options.phases.prefill == "cpu"

    @property
    def _format(self) -> str | None:
        """None leaves a GGUF file's own blocks, and makes q8_0 of anything else."""
        shared = self.options.quantization.quant if self._is_alone else None
        return shared or self.options.placement.cpu_quant

    @property
    def _compensation(self) -> list[str]:
        return cpu_compensation(self.options.quantization, self._format or "q8_0")

    @property
    def compensates(self) -> bool:
        return bool(self._compensation)

    def unsharded_bytes(self, config: ModelConfig) -> int:
        config = config if self._is_alone else config.without_images()
        # The NPU's rewrites part a tied table from the head.
        untied = 0 if self._is_alone else config.tied * config.vocabulary * config.width
        return self._decodes * int((config.parameters + untied) * _BITS[self._format or "q8_0"] / 8)

    def as_imported(self) -> list[str]:
        keeps_blocks = self._decodes and not self._is_alone and self._format is None
        return [pass_text("place-on-cpu", copy=True, if_blocks=True)] if keeps_blocks else []

    def rounding(self) -> list[str]:
        """A copy is taken after the rewrites, so that it reads the NPU's cache as it is."""
        if not self._decodes:
            return []
        passes = ["balance-cache", pass_text("place-on-cpu", copy=not self._is_alone or None)]
        passes += self.options.adapters.room("cpu")
        if self._format == "f32":
            return passes
        return [*passes, *self._compensation, pass_text("quantize-blocks", format=self._format)]

    def cache(self) -> list[str]:
        return [pass_text("bind-kv-cache", context=self.options.context, float_type="f16")]

    def own_steps(self) -> dict[str, str]:
        return {"function": f"forward{COPY_SUFFIX}"}

    def placement(self) -> list[str]:
        return ["bind-cpu-steps"]

    def lowering(self) -> list[str]:
        return [*LOWERING]
