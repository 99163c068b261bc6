"""Comparing two of float, twin and emulator on some tokens."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.model.entries import entry_of
from npuc.dialects.model.ports import Entry, Logits, Text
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
from npuc.tools.diff.measures import measure_of
from npuc.tools.diff.visits import Visit, as_prompt

SIDES = ("float", "twin", "emulator")
LONGEST_PROMPT = 1024
_KL_LIMIT, _LIMIT_AT_4_BITS, _LIMIT_AT_8_BIT_ACTIVATIONS = 0.05, 0.2, 0.5
_DISTANCE_A_KL = 0.4


def usual_limit(entry: Entry, bundle: Bundle, reference: ModuleOp | None) -> float:
    """On the KL of logits, or on the distance of any other output."""
    return round(kl_limit(bundle, reference) * (1 if entry.generates else _DISTANCE_A_KL), 6)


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
    text: Text,
    sides: Sequence[str] = ("float", "twin"),
    visits: Sequence[Visit] = (),
) -> Comparison:
    """By default the tokens go through the steps that a prompt would."""
    entry, count = entry_to_compare(bundle), len(text.tokens)
    first, second = _checked(bundle, text.tokens, sides)
    steps, reference = bundle.manifest.steps_of(entry), reference_of(bundle)
    if entry.generates:
        visits = visits or as_prompt(steps, count)
    else:
        visits = [Visit(min((s for s in steps if s.rows >= count), key=lambda s: s.rows), 0, count)]
    if first == "twin":
        findings, expected, found = compare_with_emulator(bundle, text, visits)
    elif reference is None:
        raise InputError(
            f"the bundle {bundle.path} does not record a float model: its IR was already quantized",
            help="compare twin and emulator, or compile it from the float model",
        )
    else:
        function = next(
            f for f in functions(reference) if (e := entry_of(f)) and e.name == entry.name
        )
        findings, expected, found = compare_with_float(function, bundle, second, text, visits)
    if entry.generates:
        (score := Score()).add(found, expected, text.tokens)
        distance, top1 = score.kl, score.top1
    else:
        distance, top1 = float(measure_of(entry).distances(found, expected)[0]), None
    limit = usual_limit(entry, bundle, reference)
    return Comparison((first, second), count, distance, top1, limit, tuple(findings))


def entry_to_compare(bundle: Bundle) -> Entry:
    """The one that generates, or else the first."""
    if not (declared := bundle.manifest.entries):
        raise InputError(f"the bundle {bundle.path} holds graphs, but no language model to run")
    if any(entry.gives_state for entry in declared):
        message = "`diff` cannot follow state from one entry to another"
        raise InputError(message, help="`npuc-opt --check-results` checks such a model's passes")
    return bundle.manifest.entry_giving(Logits) or declared[0]


def _checked(bundle: Bundle, tokens: Sequence[int], sides: Sequence[str]) -> tuple[str, str]:
    for side in set(sides) - set(SIDES):
        raise unknown_name("side", side, SIDES)
    if len(sides) != 2 or sides[0] == sides[1]:
        raise InputError(f"name two different sides to compare, of {', '.join(SIDES)}")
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
