"""The quantization stage: exact rewrites that make a model easier to round, then the rounding."""

import math
from pathlib import Path

import attrs

from npuc.ir.pipeline import pass_text
from npuc.passes.accuracy.precision import DEFAULT
from npuc.passes.accuracy.recipes import NAMES, Recipe, find_recipe
from npuc.passes.flags import flag


@attrs.frozen
class QuantizationOptions:
    quant: str | None = flag(
        None,
        f"the recipe: {', '.join(NAMES)}, or a TOML file (default w8a16)",
        metavar="RECIPE",
    )
    kv_bits: int | None = flag(None, "bits in the KV cache (default 8)", choices=(8, 16))
    calibration: Path | None = flag(
        None, "text to calibrate on, in place of the built-in prose, chat and code", metavar="FILE"
    )
    calibration_tokens: int | None = flag(
        None, "tokens to calibrate on (default 2048, or 8192 for 4 bits)", metavar="N", least=1
    )
    rounding: str | None = flag(
        None,
        "how weights are rounded (default: compensated if any has 4 bits, else nearest)",
        choices=("nearest", "compensated"),
    )

    @property
    def recipe(self) -> Recipe:
        return find_recipe(self.quant or DEFAULT.name)


def rewrites(options: QuantizationOptions) -> list[str]:
    """Passes that are exact in float."""
    recipe = options.recipe
    choices = [*([] if recipe.base == DEFAULT.name else [(None, recipe.base)]), *recipe.overrides]
    return [
        # Smoothing weighs one rounding against another, so it needs the precisions.
        *(pass_text("assign-precision", precision=name, modules=glob) for glob, name in choices),
        "fold-norms",
        # Before the rotations, which would mix the channels that it scales.
        _sampling("smooth-outliers", options, at_most=768),
        "rotate-residual",
        "rotate-values",
    ]


def rounding(options: QuantizationOptions) -> list[str]:
    """Passes that give every tensor of the NPU's functions a quantized type."""
    by_default = "compensated" if options.recipe.has_4_bit_weights else "nearest"
    compensates = (options.rounding or by_default) == "compensated"
    return [
        *([_sampling("compensate-weights", options)] if compensates else []),
        _sampling("calibrate", options),
        pass_text("quantize", kv_bits=options.kv_bits or options.recipe.kv_bits),
    ]


def bits_per_weight(options: QuantizationOptions, module_path: str) -> float:
    """What the recipe spends on a weight of that module, with its share of the scales."""
    shape = (1024, 1024)
    return 8 * options.recipe.precision_at(module_path).size_in_bytes(shape) / math.prod(shape)


def cpu_compensation(options: QuantizationOptions, format: str) -> list[str]:
    """Passes that round the CPU's weights to `format`, where plain rounding would not do."""
    by_default = "compensated" if format == "q4_0" else "nearest"
    if (options.rounding or by_default) == "nearest":
        return []
    return [_sampling("compensate-weights", options, blocks=format)]


def _sampling(
    name: str, options: QuantizationOptions, at_most: int | None = None, **others: str
) -> str:
    tokens = options.calibration_tokens
    tokens = min(tokens, at_most) if tokens and at_most else tokens
    return pass_text(name, text=options.calibration, tokens=tokens, **others)
