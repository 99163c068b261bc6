"""A finding's cause: its code, its headline, the tensor at fault, and the rule."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from npuc.dialects.encodings import Blockwise, PerTensor
from npuc.dialects.qnn.elements import Element
from npuc.dialects.qnn.graph import Graph, Node, Role, Tensor
from npuc.dialects.qnn.op_table import operation_of
from npuc.ir.diagnostics import Diagnostic
from npuc.ir.sizes import size_text
from npuc.targets.htp.explain import wording
from npuc.targets.htp.repair import masks
from npuc.targets.htp.rules import facts
from npuc.targets.htp.rules.facts import PRODUCTS, TYPES_BY_NAME, Neighbours
from npuc.targets.htp.rules.judge import Judge, Objection
from npuc.targets.htp.rules.table import Condition, Rule, Signature

_MOST_SUGGESTED = 4
_TANGLED = 5  # conditions: with so many, no one of them is the cause
# A rule is filed under the first of these kinds that it has a condition of.
_KINDS = (
    ("H031", ("nearest_mode", "interpolation_mode", "transformation_mode", "exclude_outside")),
    ("H031", ("mode", "padding_mode", "region", "reduction", "largest", "normalize_variance")),
    ("H031", ("dilated", "depth_dilated", "rounding_mode", "antialias", "negative_axis")),
    ("H022", ("channel_scales", "along_outputs", "block", "encoding")),
    ("H021", ("recoded", "same_offset", "span")),
    ("H020", ("centred", "zero_offset")),
    ("H030", ("rank", "matches_axes", "ranks_equal")),
    ("H031", ("last_axis", "first_axis", "axis_depth", "axes", "axis_given", "keep_dims", "k")),
    ("H031", ("transpose_in0", "transpose_in1", "scheme", "strided", "scaled", "operands")),
    ("H031", ("stride", "strides_equal", "window", "window_square", "grouped", "pad_over_window")),
    ("H031", ("padded", "output_padded", "exclusive", "reverse", "direction", "batch_dims")),
    ("H032", ("width_power_of_two", "width", "width_aligned", "columns", "inner", "scalar")),
    ("H032", ("leading_one", "outer_batched", "channels_kept", "reduces", "whole_factor")),
)
_STAGES = {
    "validate": "is refused when",
    "addNode": "validates, but is refused in addNode when",
    "finalize": "validates, but fails in finalize when",
}
_BASES = {
    "documented": "by Qualcomm's manual, {}",
    "learned": "{}",
    "guessed": "a guess, fitted to a few of the backend's refusals: {}",
}
_LARGEST_GRAPH = 2 << 30


@attrs.frozen
class Cause:
    code: str
    headline: str
    tensor: Tensor | None = None
    notes: tuple[str, ...] = ()
    help: tuple[str, ...] = ()


def _arrow(signature: Signature, operands: int) -> str:
    return f"{' × '.join(signature[:operands])} → {', '.join(signature[operands:])}"


def _types_cause(node: Node, judge: Judge) -> Cause:
    soc, operation, given = judge.soc, operation_of(node), facts.signature(node)
    tensors = [*facts.slots(node).values(), *node.outputs[1:2]]
    operands = len(facts.slots(node)) - 1
    entry = judge.table.entries.get(facts.variant_of(node))
    if not entry or not entry.types:
        return Cause("H002", f"the HTP does not implement {operation}")
    here = [types for types in judge.signatures(facts.variant_of(node)) if len(types) == len(given)]

    def distance(types: Signature) -> int:
        return sum(a != b for a, b in zip(types, given, strict=True))

    least = min(map(distance, here), default=0)
    nearest = sorted((types for types in here if distance(types) == least), reverse=True)
    nearest = nearest[:_MOST_SUGGESTED]
    differing = (
        t for t, a, b in zip(tensors, given, (nearest or [given])[0], strict=False) if a != b
    )
    at_fault = next(differing, tensors[0])
    choices = (
        wording.listed((_arrow(types, operands) for types in nearest), "or") if nearest else ""
    )
    notes = (f"here, {operation} would take {choices}",) if nearest else ()
    floats = [t for t in tensors if t.dtype.is_float]
    if given not in entry.signatures():
        headline = f"{operation} cannot take {_arrow(given, operands)} on any HTP"
        return Cause("H010", headline, at_fault, notes)
    if floats and not soc.has_float:
        return Cause("H011", f"{soc} has no float unit for {operation}", floats[0], notes)
    if node.type in PRODUCTS and all(TYPES_BY_NAME[name].bits == 16 for name in given[:2]):
        return Cause("H012", f"{soc} cannot multiply two 16-bit tensors", node.inputs[1], notes)
    headline = f"{soc} cannot run {operation} on {_arrow(given, operands)}"
    return Cause("H012", headline, at_fault, notes)


def _principal(rule: Rule) -> tuple[str, Condition | None]:
    """The rule's code, and the condition that a user would change."""
    after = [c for c in rule.conditions if c.fact.endswith("maker") and c.value != "none"]
    if after:
        return "H050", after[0]
    if rule.stage == "finalize" and len(rule.conditions) >= _TANGLED:
        return "H050", next((c for c in rule.conditions if c.fact.endswith(".type")), None)
    for code, names in _KINDS:
        for name in names:
            for condition in rule.conditions:
                is_usual = (
                    str(condition).endswith("encoding=per-tensor") and len(rule.conditions) > 2
                )
                is_small = (
                    name == "rank" and condition.relation == "<=" and rule.stage == "finalize"
                )
                if condition.fact.rpartition(".")[2] == name and not is_usual and not is_small:
                    return code, condition
    about_tensors = [condition for condition in rule.conditions if "." in condition.fact]
    by_interest = sorted(about_tensors, key=lambda c: not c.fact.endswith(("maker", "source")))
    return "H050" if rule.stage == "finalize" else "H010", next(iter(by_interest), None)


def _at_fault(node: Node, condition: Condition | None) -> Tensor | None:
    tensors: Sequence[Tensor] = (*node.inputs, *node.outputs)
    if condition is None:
        return None
    if condition.fact == "rank":
        return max(tensors, key=lambda tensor: len(tensor.dims))
    if condition.fact == "channel_scales":
        return next((t for t in node.inputs if not isinstance(t.encoding, PerTensor | None)), None)
    return wording.tensor_of(node, condition) or node.inputs[0]


def _vtcm_cause(node: Node, rule: Rule, judge: Judge) -> Cause:
    soc, operation = judge.soc, operation_of(node)
    tensor = facts.widest(node, soc)
    most = next(int(c.value) for c in rule.conditions if c.fact == "rows_in_vtcm")
    rows = min(most + 1, (1, 1, *tensor.dims)[-2])
    row_mb = tensor.nbytes / (tensor.size / tensor.dims[-1]) / 2**20
    note = (
        f"{operation} needs {'a whole row' if rows == 1 else f'{rows} rows'} in VTCM at once, "
        f"and a row of {tensor.dims[-1]:,} elements takes {row_mb:.3g} MB"
    )
    headline = f"{operation}'s rows do not fit the {soc.vtcm_mb} MB of VTCM on {soc}"
    return Cause("H040", f"{'perhaps ' * rule.is_guess}{headline}", tensor, (note,))


def _rule_cause(node: Node, rule: Rule, judge: Judge, neighbours: Neighbours) -> Cause:
    if rule.is_about_vtcm:
        return _vtcm_cause(node, rule, judge)
    known = facts.node_facts(node, neighbours)
    # "Anything but per-channel" is true, but the user wants to hear "LPBQ".
    actual = (
        Condition(c.fact, "=", known[c.fact]) if c.relation == "!=" else c for c in rule.conditions
    )
    rule = attrs.evolve(rule, conditions=tuple(actual))
    code, principal = _principal(rule)
    operation, tensor = operation_of(node), _at_fault(node, principal)
    clauses = wording.clauses(node, rule.conditions)
    notes = [_BASES[rule.basis].format(f"{operation} {_STAGES[rule.stage]} {clauses}")]
    why = f" when {wording.clause(node, principal)}" if principal else ""
    headline = f"{judge.soc} cannot run {operation}{why}"
    if tensor and principal:
        role, wanted = wording.role_of(node, tensor), wording.wanted_offset(tensor, principal)
        if wanted is not None and isinstance(tensor.encoding, PerTensor):
            headline = f"{operation}'s {role} must have offset {wanted}"
        elif principal.fact == "rank" and principal.relation == ">=":
            headline = f"{judge.soc} cannot run {operation} on {len(tensor.dims)} axes"
    if code == "H050":
        makers = dict.fromkeys(filter(None, (neighbours.makers.get(t.name) for t in node.inputs)))
        after = f" after {wording.listed(makers)}" if makers else ""
        types = _arrow(facts.signature(node), len(facts.slots(node)) - 1)
        headline = f"{operation} on {types}{after} fails in finalize on {judge.soc}"
    return Cause(code, f"{'perhaps ' * rule.is_guess}{headline}", tensor, tuple(notes))


def _coarse_cause(node: Node) -> Cause:
    (fine, _), result = masks.scores_and_mask(node), node.outputs[0]
    before, after = (Element.of(tensor).affine.scale for tensor in (fine, result))
    note = (
        f"the scores came with a step of {before:.2g}, and now Softmax cannot tell apart "
        f"probabilities that differ by a factor of {math.exp(min(after, 99)):.3g}"
    )
    remedy = "export with a mask of about -100, not the lowest value of its type"
    headline = f"the mask leaves the scores a step of {after:.2f}"
    return Cause("H025", headline, result, (note,), (remedy,))


def too_large(graph: Graph) -> Diagnostic | None:
    """An error if the weights alone are past what one graph may take. Floats are kept as halves."""

    def bits(tensor: Tensor) -> int:
        if isinstance(tensor.encoding, Blockwise):
            return 4
        narrow = getattr(tensor.encoding, "bits", None)
        return narrow or (16 if tensor.dtype.is_float else tensor.dtype.bits)

    constants = (tensor for tensor in graph.tensors().values() if tensor.role is Role.CONSTANT)
    if (size := sum(tensor.size * bits(tensor) for tensor in constants) // 8) <= _LARGEST_GRAPH:
        return None
    return Diagnostic(
        f"the graph is too large: its weights take {size_text(size)}, and the limit is 2 GiB",
        code="H041",
        place=graph.name,
        notes=("users report this limit from finalize; Qualcomm's compiler was not asked",),
        help=("shard it into smaller graphs, or give its weights fewer bits",),
    )


def cause_of(finding: Objection, judge: Judge, neighbours: Neighbours) -> Cause:
    node = finding.node
    if finding.rule:
        return _rule_cause(node, finding.rule, judge, neighbours)
    if finding.kind == "types":
        return _types_cause(node, judge)
    if finding.kind == "malformed":
        return Cause("H001", f"this {node.type} is malformed: {finding.detail}")
    if finding.kind == "no op":
        return Cause("H002", f"QNN has no op called {node.type}")
    if finding.kind == "scale":
        tensor = next(filter(facts.has_bad_scale, (*node.inputs, *node.outputs)))
        headline = (
            f"the scale of {operation_of(node)}'s {wording.role_of(node, tensor)} is unusable"
        )
        remedy = "an infinite value reached calibration: make it finite, and calibrate again"
        return Cause("H023", headline, tensor, ("a scale must be finite and positive",), (remedy,))
    if finding.kind == "mask":
        mask = node.inputs[masks.infinite_operand(node) or 0]
        note = (
            "the HTP computes floats in half precision, where it is -inf and can give NaN"
            if mask.dtype.is_float
            else "an encoding that spans it has no codes left for the scores"
        )
        return Cause(
            "H024", f"{operation_of(node)}'s mask is infinite, or as good as", mask, (note,)
        )
    if finding.kind == "coarse":
        return _coarse_cause(node)
    return unchecked(node, Cause("H003", finding.detail))


def unchecked(node: Node, doubt: Cause) -> Cause:
    """What is said of a node that nothing is known against, or only a guess."""
    remedy = "run without --offline, on Linux, to have Qualcomm's compiler check it"
    headline = f"{node.type} is unchecked: {doubt.headline}"
    return attrs.evolve(doubt, code="H003", headline=headline, help=(remedy,))
