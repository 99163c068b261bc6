"""The quantization stage: exact rewrites that make a model easier to round, then the rounding."""

from pathlib import Path
from typing import Any, Literal

import attrs

from npuc.ir.diagnostics import InputError
from npuc.ir.options import as_text, option
from npuc.ir.pipeline import pass_text
from npuc.passes.quant.compensate_weights import TOKENS_AN_INPUT
from npuc.passes.quant.precision import DEFAULT
from npuc.passes.quant.recipes import AUTO, FAST, NAMES, Recipe, find_recipe
from npuc.passes.quant.samples import USUAL_CONTEXT

FIRST_WITH_WIDE_CACHE = 73
"""The first HTP version that can multiply two 16-bit tensors."""
USUAL_SHARE = 0.55
_SHARES, _BITS = (USUAL_SHARE, 0.7, 0.85, 1.0), (None, 6.2, 7.1, 9.0)
"""The budgets of `fast` and of `auto`: the usual ones, and those to try if the gate fails."""
_LEAST_RATIO = 30.0


@attrs.frozen
class QuantizationOptions:
    quant: str | None = option(
        None,
        f"the recipe: {', '.join(NAMES)}, or a TOML file (default w8a16)",
        metavar="RECIPE",
        converter=as_text,
    )
    kv_bits: Literal[8, 16] | None = option(
        None, "bits in the KV cache (default 8; with experts, 16 from HTP v73)"
    )
    calibration: Path | None = option(
        None, "text to calibrate on, in place of the built-in prose, chat and code", metavar="FILE"
    )
    calibration_media: tuple[Path, ...] = option(
        (),
        "for a model that hears or sees, a file or a folder of your own to calibrate on too",
        metavar="PATH",
    )
    calibration_tokens: int | None = option(
        None,
        "tokens to calibrate on (default 1024; 4096 of a FILE or for w8a8; 20480 to compensate)",
        metavar="N",
        least=1,
    )
    probe_token: tuple[int, ...] = option(
        (), "calibrate on the token with this id too", metavar="ID"
    )
    repair: bool = option(True, "leave as they are the ops that calibration finds too noisy")
    size_budget: str | None = option(
        None,
        "for --quant auto, the weights' size, such as 110MB "
        "(default 5.25 bits each, or more if the gate needs it)",
        metavar="SIZE",
        converter=as_text,
    )
    speed_budget: float | None = option(
        None,
        "for --quant fast, the time that a token waits for the weights, as a share of w8a16's, "
        f"from 0.5 to 1 (default {USUAL_SHARE}, or more if the gate needs it)",
        metavar="SHARE",
    )
    rounding: Literal["nearest", "compensated"] | None = option(
        None,
        "how weights are rounded (default: all compensated if any has 4 bits, else a few)",
    )
    raises: int = 0
    """How far a budget that the user did not set has been raised."""

    def raised(self, steps: int = 1) -> "QuantizationOptions | None":
        """With a larger budget, unless there is none that npuc may choose."""
        is_ours = self.size_budget is None and self.speed_budget is None
        if not (is_ours and self.recipe.base in (AUTO, FAST) and self.raises + 1 < len(_SHARES)):
            return None
        return attrs.evolve(self, raises=min(self.raises + steps, len(_SHARES) - 1))

    @property
    def raised_budget(self) -> str:
        if self.recipe.base == FAST:
            return f"--speed-budget {_SHARES[self.raises]}"
        return f"up to {min(_BITS[self.raises] or 0, 8)} bits a weight"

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


def rewrites(
    options: QuantizationOptions, context: int = 0, blocks: bool = True, adapted: bool = False
) -> list[str]:
    """Passes that are exact in float. `blocks` says whether `auto` may choose LPBQ.

    A model that will be `adapted` cannot count on its first token's keys and values.
    """
    recipe = options.recipe
    is_coarse = any(each.is_coarse for each in recipe.precisions)
    if options.size_budget and recipe.base != AUTO:
        raise InputError("--size-budget has no use without --quant auto")
    if options.speed_budget is not None and recipe.base != FAST:
        raise InputError("--speed-budget has no use without --quant fast")
    choices = [*([] if recipe.start == DEFAULT.name else [(None, recipe.start)]), *recipe.overrides]
    smoothing: dict[str, Any] = {
        "at_most": 4096,
        "usually": _usual_tokens(options),
        "prescribe": options.repair or None,
        "finely": not (is_coarse or adapted or options.cache_bits > 8) or None,
    }
    return [
        # Smoothing weighs one rounding against another, so it needs the precisions.
        *(pass_text("assign-precision", precision=name, modules=glob) for glob, name in choices),
        "fold-norms",
        pass_text("choose-probes", tokens=options.probe_token or None),
        # Before the rotations, which would mix the channels that it scales.
        _sampling("smooth-outliers", options, context, **smoothing),
        "rotate-residual",
        "rotate-values",
        # After the rotations, which the ops that it adds would stop.
        *(["repair-outliers"] if options.repair else []),
        *_spending(options, context, blocks),
    ]


def _spending(options: QuantizationOptions, context: int, blocks: bool) -> list[str]:
    recipe = options.recipe
    if recipe.base not in (AUTO, FAST):
        return []
    is_fast = recipe.base == FAST
    share = _SHARES[options.raises] if options.speed_budget is None else options.speed_budget
    if not 0.5 <= share <= 1:
        raise InputError(f"--speed-budget must be from 0.5 to 1, not {share}")
    spend = _sampling(
        "spend-budget",
        options,
        context,
        at_most=2048,
        size=options.size_budget,
        bits=None if is_fast else _BITS[options.raises],
        time=float(share) if is_fast else None,
        keep=tuple(pattern for pattern, _ in recipe.overrides) or None,
        # LPBQ is nearly as slow as 8 bits.
        precisions=None if blocks and not is_fast else ("w4a16-pc", DEFAULT.name),
    )
    return ["rescore-head", spend] if is_fast else [spend]


def _usual_tokens(options: QuantizationOptions) -> int:
    return _more_tokens(options) or 1024


def _more_tokens(options: QuantizationOptions) -> int | None:
    # The range of an 8-bit activation has no room to spare, so it needs more text to go by.
    is_tight = any(each.activation_bits == 8 for each in options.recipe.precisions)
    return 4096 if options.calibration or is_tight else None


def rounding(
    options: QuantizationOptions,
    context: int = 0,
    widens: bool = True,
    adapters: tuple[Path, ...] | None = None,
) -> list[str]:
    """Passes that give every tensor of the NPU's functions a quantized type.

    `widens` says whether one layer's cache may have more bits than the others'. `adapters` are the
    samples of those, or None if the model has no room for any.
    """
    compensation = _compensation(options, context)
    reuse, usually = bool(compensation) or None, _more_tokens(options)
    widen = _sampling(
        "widen-for-adapters", options, context, None, usually, adapters=adapters or None
    )
    return [
        *compensation,
        _sampling("calibrate", options, context, usually=usually, reuse=reuse),
        *([] if adapters is None else [widen]),
        pass_text("quantize", kv_bits=options.cache_bits, widen_caches=widens),
    ]


def _compensation(options: QuantizationOptions, context: int) -> list[str]:
    if options.rounding == "nearest":
        return []
    settings: dict[str, Any] = {"calibrate": True}
    if options.compensates:
        settings |= _enough_text(options)
    else:
        # Taking only the few weights that matter most keeps an 8-bit compile quick.
        least = _LEAST_RATIO if options.repair else None
        settings |= {
            "usually": _usual_tokens(options),
            "values_only": True,
            "keys_too": True,
            "head_too": True,
            "least_ratio": least,
        }
    return [_sampling("compensate-weights", options, context, **settings)]


def cpu_compensation(options: QuantizationOptions, format: str) -> list[str]:
    """Passes that round the CPU's weights to `format`, where plain rounding would not do."""
    by_default = "compensated" if format == "q4_0" else "nearest"
    if (options.rounding or by_default) == "nearest":
        return []
    return [_sampling("compensate-weights", options, 0, blocks=format, **_enough_text(options))]


def _enough_text(options: QuantizationOptions) -> dict[str, Any]:
    return {} if options.calibration_tokens else {"tokens_an_input": TOKENS_AN_INPUT}


def _sampling(
    name: str,
    options: QuantizationOptions,
    context: int,
    at_most: int | None = None,
    usually: int | None = None,
    **others: object,
) -> str:
    tokens = options.calibration_tokens or usually
    tokens = min(tokens, at_most) if tokens and at_most else tokens
    # All the shorter contexts share one calibration, and so its cached result.
    longer = context if context > USUAL_CONTEXT else None
    sources = {"text": options.calibration, "media": options.calibration_media or None}
    return pass_text(name, **sources, tokens=tokens, context=longer, **others)
