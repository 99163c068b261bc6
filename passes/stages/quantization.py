"""The quantization stage: exact rewrites that make a model easier to round, then the rounding."""

from pathlib import Path

import attrs

from npuc.ir.diagnostics import InputError
from npuc.ir.pipeline import pass_text
from npuc.passes.flags import flag
from npuc.passes.quant.precision import DEFAULT
from npuc.passes.quant.recipes import AUTO, NAMES, Recipe, find_recipe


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
        None,
        "tokens to calibrate on (default 1024, or 4096 of a FILE; 8192 to compensate)",
        metavar="N",
        least=1,
    )
    size_budget: str | None = flag(
        None,
        "for --quant auto, the weights' size, such as 110MB (default 5.25 bits each)",
        metavar="SIZE",
    )
    rounding: str | None = flag(
        None,
        "how weights are rounded (default: all compensated if any has 4 bits, else only v_proj)",
        choices=("nearest", "compensated"),
    )

    @property
    def recipe(self) -> Recipe:
        return find_recipe(self.quant or DEFAULT.name)

    @property
    def cache_bits(self) -> int:
        return self.kv_bits or self.recipe.kv_bits or 8

    @property
    def compensates(self) -> bool:
        """Whether all the NPU's weights are rounded with their errors compensated."""
        return self.rounding == "compensated" if self.rounding else self.recipe.has_4_bit_weights


def rewrites(options: QuantizationOptions) -> list[str]:
    """Passes that are exact in float."""
    recipe = options.recipe
    if options.size_budget and recipe.base != AUTO:
        raise InputError("--size-budget has no use without --quant auto")
    base = "w4a16" if recipe.base == AUTO else recipe.base
    choices = [*([] if base == DEFAULT.name else [(None, base)]), *recipe.overrides]
    kept = tuple(pattern for pattern, _ in recipe.overrides) or None
    spend = _sampling("spend-budget", options, at_most=2048, size=options.size_budget, keep=kept)
    return [
        # Smoothing weighs one rounding against another, so it needs the precisions.
        *(pass_text("assign-precision", precision=name, modules=glob) for glob, name in choices),
        "fold-norms",
        # Before the rotations, which would mix the channels that it scales.
        _sampling("smooth-outliers", options, at_most=1024, usually=_smoothing_tokens(options)),
        "rotate-residual",
        "rotate-values",
        *([spend] if recipe.base == AUTO else []),
    ]


def _smoothing_tokens(options: QuantizationOptions) -> int | None:
    """More than the pass's default where the compile is a long one anyway."""
    return 1024 if options.calibration or options.recipe.has_4_bit_weights else None


def rounding(options: QuantizationOptions) -> list[str]:
    """Passes that give every tensor of the NPU's functions a quantized type."""
    return [
        *_compensation(options),
        _sampling("calibrate", options, usually=4096 if options.calibration else None),
        pass_text("quantize", kv_bits=options.cache_bits),
    ]


def _compensation(options: QuantizationOptions) -> list[str]:
    if options.compensates:
        return [_sampling("compensate-weights", options)]
    if options.rounding == "nearest":
        return []
    # A short pass over the few weights that matter most keeps an 8-bit compile quick.
    return [_sampling("compensate-weights", options, at_most=2048, usually=512, values_only=True)]


def cpu_compensation(options: QuantizationOptions, format: str) -> list[str]:
    """Passes that round the CPU's weights to `format`, where plain rounding would not do."""
    by_default = "compensated" if format == "q4_0" else "nearest"
    if (options.rounding or by_default) == "nearest":
        return []
    return [_sampling("compensate-weights", options, blocks=format)]


def _sampling(
    name: str,
    options: QuantizationOptions,
    at_most: int | None = None,
    usually: int | None = None,
    **others: object,
) -> str:
    tokens = options.calibration_tokens or usually
    tokens = min(tokens, at_most) if tokens and at_most else tokens
    return pass_text(name, text=options.calibration, tokens=tokens, **others)
