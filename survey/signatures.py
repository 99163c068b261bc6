"""Learning which combinations of types each op takes, by trying them all."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import attrs

from npuc.dialects.encodings import Encoding, PerAxis, PerTensor
from npuc.dialects.qnn.graph import Graph, Node, Role, Tensor
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.rules.facts import (
    PRODUCTS,
    WEIGHTED,
    centre,
    channel_axis,
    soc_facts,
)
from npuc.targets.htp.rules.table import Condition, Conditions, Signature, all_hold
from npuc.targets.socs import Soc
from survey.specimens import operand_counts, plain, types_for

_COMMON = ("f16", "f32", "u8", "s8", "u16", "s16", "s32", "i32", "ui32", "ui8", "bool")
_UNCOMMON = ("i8", "i16", "ui16", "i64", "u32")


def _candidates(slots: int) -> Iterator[Signature]:
    """Up to three common types in any arrangement, and up to two if one is uncommon."""
    for names in itertools.product((*_COMMON, *_UNCOMMON), repeat=slots):
        distinct = set(names)
        if len(distinct) <= (3 if distinct.isdisjoint(_UNCOMMON) else 2):
            yield names


def dressed(blank: Node, signature: Signature, style: str = "centred") -> Node:
    """The node with these types, and with the encodings and roles that are the least trouble."""
    count, types = len(blank.inputs), types_for(blank, signature)

    def dress(tensor: Tensor, place: int) -> Tensor:
        dtype = types[place]
        is_weight = 0 < place < count and blank.type in WEIGHTED
        offset = 0 if place == 2 < count and is_weight else centre(dtype)
        encoding: Encoding = PerTensor(2.0 ** (1 - dtype.bits), offset)
        if (style, place) == ("per-channel", 1):
            encoding = PerAxis(channel_axis(blank, "in1", len(tensor.dims)))
        elif (style, place) == ("unit result", count):
            encoding = PerTensor(2.0**-dtype.bits, 0)
        role = Role.ABSENT if not tensor.size else Role.CONSTANT if is_weight else tensor.role
        return Tensor(
            tensor.name, role, dtype, tensor.dims, encoding if dtype.is_quantized else None
        )

    tensors = [dress(t, place) for place, t in enumerate((*blank.inputs, *blank.outputs))]
    return attrs.evolve(blank, inputs=(*tensors[:count],), outputs=(*tensors[count:],))


def _accepted(backend: Backend, blank: Node, candidates: Sequence[Signature]) -> set[Signature]:
    accepted: set[Signature] = set()
    styles = {"centred": candidates}
    if blank.type in PRODUCTS:
        styles["per-channel"] = [types for types in candidates if types[1] in ("s8", "s16")]
    elif len(blank.inputs) == 1:
        styles["unit result"] = candidates
    for style, wanted in styles.items():
        asked = [types for types in wanted if types not in accepted]
        answers = backend.validate([dressed(blank, types, style) for types in asked])
        accepted.update(itertools.compress(asked, answers))
    return accepted


def _describe(chosen: set[Soc], socs: Sequence[Soc]) -> list[Conditions]:
    """Sets of conditions that together pick exactly the `chosen` SoCs."""
    versions = sorted({soc.arch for soc in socs})
    options = []
    for low, high in itertools.combinations_with_replacement(versions, 2):
        bounds = [Condition("arch", ">=", low)] * (low > versions[0])
        bounds += [Condition("arch", "<=", high)] * (high < versions[-1])
        options += [
            (*bounds, *[Condition("float", "=", f) for f in has]) for has in ((), ["yes"], ["no"])
        ]
    picks = {where: {s for s in socs if all_hold(where, soc_facts(s))} for where in options}
    left, found = set(chosen), []
    while left:
        exact = (where for where in options if picks[where] <= chosen)
        found.append(max(exact, key=lambda where: (len(picks[where] & left), -len(where))))
        left -= picks[found[-1]]
    return found


def _slots(variant: str, operands: int) -> int:
    return operands + (2 if variant == "TopK" else 1)


def _is_lacking(backend: Backend, variant: str) -> bool:
    """Whether QNN defines the op and the HTP has none. Asking further can crash the backend."""
    count = max(operand_counts(variant))
    graph = Graph.of("plain", [dressed(plain(variant, count), ("f32",) * _slots(variant, count))])
    return any("OpValidator not found" in line for line in backend.check(graph, finalize=False).log)


def learn_types(
    variant: str, backends: Mapping[Soc, Backend]
) -> dict[Conditions, frozenset[Signature]]:
    """Everything is tried on the newest SoC, and what any op of that shape could want on all."""
    socs = list(backends)
    newest = max(socs, key=lambda soc: (soc.has_float, soc.arch))
    if _is_lacking(backends[newest], variant):
        return {}
    homes: dict[Signature, set[Soc]] = defaultdict(set)
    for count in operand_counts(variant):
        blank = plain(variant, count)
        candidates = list(_candidates(_slots(variant, count)))
        likely = _accepted(backends[newest], blank, candidates)
        likely |= {types for types in candidates if len({*types}) <= (2 if count == 1 else 1)}
        for soc in socs:
            for types in _accepted(backends[soc], blank, sorted(likely)):
                homes[types].add(soc)
    lines: dict[Conditions, set[Signature]] = defaultdict(set)
    for types, chosen in homes.items():
        for where in _describe(chosen, socs):
            lines[where].add(types)
    return {where: frozenset(signatures) for where, signatures in lines.items()}
