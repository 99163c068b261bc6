"""Comparing two of float, twin and emulator on some tokens."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from npuc.ir.diagnostics import InputError, unknown_name
from npuc.ir.rewriting import functions
from npuc.passes.quant.precision import precision_of
from npuc.passes.quant.reference import reference_of
from npuc.runtime.decoding import check_prompt
from npuc.runtime.scoring import Score
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.diff.against_emulator import compare_with_emulator
from npuc.tools.diff.against_float import compare_with_float
from npuc.tools.diff.findings import Comparison
from npuc.tools.diff.visits import Visit, as_prompt

SIDES = ("float", "twin", "emulator")
LONGEST_PROMPT = 1024
_KL_LIMIT, _LIMIT_AT_4_BITS, _LIMIT_AT_8_BIT_ACTIVATIONS = 0.05, 0.2, 0.5


def kl_limit(bundle: Bundle, reference: ModuleOp | None) -> float:
    """The KL from the float model past which a model of this precision counts as broken."""
    precisions = {precision_of(op) for op in (reference.walk() if reference else ())}
    if any(each.activation_bits == 8 for each in precisions):
        return _LIMIT_AT_8_BIT_ACTIVATIONS
    # The first bundles don't say which formats their CPU weights have.
    has_q4 = "q4_0" in (cpu.get("formats", ["q4_0"]) if (cpu := bundle.manifest.cpu) else ())
    return _LIMIT_AT_4_BITS if has_q4 or any(each.is_coarse for each in precisions) else _KL_LIMIT


def compare(
    bundle: Bundle,
    tokens: Sequence[int],
    sides: Sequence[str] = ("float", "twin"),
    visits: Sequence[Visit] = (),
) -> Comparison:
    """By default the tokens go through the steps that a prompt would."""
    first, second = _checked(bundle, tokens, sides)
    visits = visits or as_prompt(bundle.manifest.steps, len(tokens))
    reference, ids = reference_of(bundle), list(tokens[: visits[-1].rows.stop])
    if first == "twin":
        findings, expected, found = compare_with_emulator(bundle, ids, visits)
    elif reference is None:
        raise InputError(
            f"the bundle {bundle.path} does not record a float model: its IR was already quantized",
            help="compare twin and emulator, or compile it from the float model",
        )
    else:
        function = next(functions(reference))
        findings, expected, found = compare_with_float(function, bundle, second, ids, visits)
    score = Score()
    score.add(found, expected, ids)
    limit = kl_limit(bundle, reference)
    return Comparison((first, second), len(ids), score.kl, score.top1, limit, tuple(findings))


def _checked(bundle: Bundle, tokens: Sequence[int], sides: Sequence[str]) -> tuple[str, str]:
    for side in set(sides) - set(SIDES):
        raise unknown_name("side", side, SIDES)
    if len(sides) != 2 or sides[0] == sides[1]:
        raise InputError(f"name two different sides to compare, of {', '.join(SIDES)}")
    if not bundle.manifest.steps:
        raise InputError(f"the bundle {bundle.path} holds graphs, but no language model to run")
    if "emulator" in sides and not bundle.manifest.binaries:
        raise InputError(f"the bundle {bundle.path} has no NPU graphs for the emulator to run")
    check_prompt(tokens, bundle.manifest.context, bundle.manifest.vocabulary)
    if len(tokens) > LONGEST_PROMPT:
        raise InputError(
            f"the prompt has {len(tokens)} tokens, and a diff takes at most {LONGEST_PROMPT}",
            help="every tensor is kept for each token, so use a shorter one",
        )
    first, second = sorted(sides, key=SIDES.index)
    return first, second
