"""Comparing two of float, twin and emulator on some tokens."""

from collections.abc import Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.model.ports import Entry, Logits, Pixels, Text
from npuc.ir.diagnostics import InputError, unknown_name
from npuc.passes.quant.precision import precision_of
from npuc.passes.quant.reference import reference_of
from npuc.runtime.decoding import check_prompt
from npuc.runtime.scoring import Score
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.diff.against_emulator import compare_with_emulator
from npuc.tools.diff.against_float import compare_with_float
from npuc.tools.diff.choices import Following
from npuc.tools.diff.findings import Comparison
from npuc.tools.diff.measures import measure_of
from npuc.tools.diff.tracing import Source, shown
from npuc.tools.diff.visits import Visit, as_prompt

SIDES = ("float", "twin", "emulator")
LONGEST_PROMPT = 1024
_KL_LIMIT, _LIMIT_AT_4_BITS, _LIMIT_AT_8_BIT_ACTIVATIONS = 0.05, 0.2, 0.5
_DISTANCE_A_KL = 0.4


def usual_limit(entry: Entry, bundle: Bundle, reference: ModuleOp | None) -> float:
    """On the KL of logits, or on the distance of any other output. A tower is judged by logits."""
    is_kl = entry.generates or entry.gives_rows
    return round(kl_limit(bundle, reference) * (1 if is_kl else _DISTANCE_A_KL), 6)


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
    given: Mapping[Entry, Text] = {},
) -> Comparison:
    """By default the tokens go through the steps that a prompt would.

    First each entry that serves it reads what is `given` for it.
    """
    entry, count = entry_to_compare(bundle), len(text.tokens)
    first, second = _checked(bundle, text.tokens, sides)
    steps, reference = bundle.manifest.steps_of(entry), reference_of(bundle)
    sources = [Source(each, own, _whole(bundle, each, own)) for each, own in given.items()]
    visits = visits or (
        as_prompt(steps, shown(entry, text, sources))
        if entry.generates
        else [_whole(bundle, entry, text)]
    )
    if first == "twin":
        findings, expected, found = compare_with_emulator(bundle, text, visits, sources)
    elif reference is None:
        raise InputError(
            f"the bundle {bundle.path} does not record a float model: its IR was already quantized",
            help="compare twin and emulator, or compile it from the float model",
        )
    else:
        findings, expected, found = compare_with_float(
            reference, bundle, second, text, visits, sources, Following(kl_limit(bundle, reference))
        )
    if entry.generates:
        ends = (port.end_in(text.tokens) for each in given if (port := each.port(Pixels)))
        rows = slice(max(ends, default=0), None)
        (score := Score()).add(found[rows], expected[rows], text.tokens[rows])
        distance, top1 = score.kl, score.top1
    else:
        distance, top1 = float(measure_of(entry).distances(found, expected)[0]), None
    limit = usual_limit(entry, bundle, reference)
    return Comparison((first, second), count, distance, top1, limit, tuple(findings))


def _whole(bundle: Bundle, entry: Entry, text: Text) -> Visit:
    fitting = (step for step in bundle.manifest.steps_of(entry) if step.rows >= len(text.tokens))
    return Visit(min(fitting, key=lambda step: step.rows), 0, len(text.tokens))


def entry_to_compare(bundle: Bundle) -> Entry:
    """The one that generates, or else the first that has a result."""
    if not (declared := bundle.manifest.entries):
        raise InputError(f"the bundle {bundle.path} holds graphs, but no language model to run")
    return bundle.manifest.entry_giving(Logits) or min(declared, key=lambda x: x.serves)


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
