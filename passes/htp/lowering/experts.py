"""Mixtures of experts as *slots*: copies of one expert's nodes, whose weights a Mux chooses.

The backend reads only the chosen weights, and stores each once for all the slots. It does so only
in this form: at least two slots, selectors that are parts of one tensor, and nothing but the sum of
the slots' results read from outside. Anything else fails in finalize.
"""

from __future__ import annotations

import attrs
import numpy as np
from xdsl.ir import Operation

from npuc.dialects import llm
from npuc.dialects.encodings import Blockwise, PerAxis, PerTensor
from npuc.dialects.llm.mixtures import Mixture
from npuc.dialects.qnn.elements import CannotLowerError, Element
from npuc.dialects.qnn.graph import DataType, Tensor
from npuc.dialects.qnn.slots import MUX, SLOT, WANTED
from npuc.ir.tensors import shape_of
from npuc.passes.htp.lowering.projections import Projection, projection
from npuc.passes.htp.lowering.rewriter import QnnRewriter, element
from npuc.targets.lowering import lowering

_INDICES = Element(DataType.I32)
_FEWEST_SLOTS = 2


@lowering("npu", llm.TopKOp)
def lower_top_k(to: QnnRewriter, op: llm.TopKOp) -> list[Tensor]:
    scores = to.rows(op.scores)
    elements = [Element.of(scores), _INDICES]
    return to.compute_all("TopK", [scores], to.name, elements, k=op.option("k"))


@lowering("npu", llm.PickOp)
def lower_pick(to: QnnRewriter, op: llm.PickOp) -> Tensor:
    return to.compute("GatherElements", [to.rows(op.input), to.rows(op.indices)], to.name, axis=3)


def _outside_a_mixture(op: Operation) -> str | None:
    if Mixture.around(op):
        return None
    return (
        "the NPU runs experts only as a whole: indexed linear layers with constant weights and the "
        "same indices, and elementwise ops, that nothing but one llm.mix reads"
    )


@lowering("npu", llm.IndexedLinearOp, unless=_outside_a_mixture)
def lower_indexed_linear(to: QnnRewriter, op: llm.IndexedLinearOp) -> Tensor:
    """For the slot or the expert that `lower_mix` has come to."""
    layer, name = projection(to, op), to.name
    if isinstance(to.expert, int):
        return layer.piece(to.expert, op.count).emit(to, name, element(op.result))
    if op not in to.filters:
        to.filters[op] = _filters(to, layer, op)
    weight = Element.of(to.filters[op][0])
    if isinstance(weight.encoding, PerAxis):
        # A Conv2d refuses narrow codes from a Mux, and yet reads each choice as it is stored.
        weight = Element(weight.dtype, attrs.evolve(weight.encoding, bits=None))
    chosen = to.compute(MUX, [to.expert, *to.filters[op]], f"{name}.weight", weight)
    working = element(op.result).stored_as(layer.input.dtype)
    return to.convolve([layer.input, chosen], name, working)


def _filters(to: QnnRewriter, layer: Projection, op: llm.IndexedLinearOp) -> list[Tensor]:
    if isinstance(layer.weight.element.encoding, Blockwise):
        raise CannotLowerError("a Mux takes no weights in blocks", "give the experts w4a16-pc")
    with to.at(op) as name:
        return [layer.piece(at, op.count).filter(to, f"{name}.e{at}") for at in range(op.count)]


@lowering("npu", llm.MixOp, unless=_outside_a_mixture)
def lower_mix(to: QnnRewriter, op: llm.MixOp) -> Tensor:
    mixture = Mixture.ending_in(op)
    assert mixture is not None
    name, (experts, shares), total = to.name, _slots(to, mixture), None
    for slot, expert in enumerate(experts):
        to.expert = expert
        for each in mixture.experts:
            to.lower(each, f"{SLOT}{slot}")
        share = to.piece(shares, 3, slot, len(experts), f"{name}.share{slot}")
        working, (y, share) = to.unified(element(op.result), to.rows(op.input), share)
        term = to.binary("Multiply", y, share, f"{name}.term{slot}", working)
        label = name if slot == len(experts) - 1 else f"{name}.sum{slot}"
        total = to.binary("Add", total, term, label, working) if total else term
    assert total is not None
    return total


def _slots(to: QnnRewriter, mixture: Mixture) -> tuple[list[Tensor | int], Tensor]:
    """What each slot runs, and an image with a channel for each: the rows' shares of it.

    There are slots for all that the rows could choose, so no row loses an expert.
    """
    name, (rows, chosen), count = to.name, shape_of(mixture.indices), mixture.count
    slots = max(mixture.most_chosen(rows), _FEWEST_SLOTS)
    most = {"slots": count, "fewer": count - 1, "all": 0}[to.choices.experts]
    if rows == 1 and chosen == slots <= most:
        indices, shares = to.whole(mixture.indices), to.rows(mixture.mix.shares)
    else:
        marks, shares = _by_expert(to, mixture)
        if slots > most:
            return [*range(count)], shares
        wanted = to.compute("ReduceMax", [marks], f"{name}.wanted", axes=[1, 2], keep_dims=True)
        elements = [Element.of(wanted), _INDICES]
        indices = to.compute_all("TopK", [wanted], f"{name}{WANTED}", elements, k=slots)[1]
        operands = [shares, to.reshape(indices, [slots])]
        shares = to.compute("Gather", operands, f"{name}.shares", axis=3)
    listed = to.reshape(indices, [slots])
    return [to.piece(listed, 0, at, slots, f"{name}.expert{at}") for at in range(slots)], shares


def _by_expert(to: QnnRewriter, mixture: Mixture) -> tuple[Tensor, Tensor]:
    """`[1, rows, slots, experts]`, with ones for the choices; and each row's share of each."""
    name, (rows, chosen), count = to.name, shape_of(mixture.indices), mixture.count
    shares = to.reshape(to.whole(mixture.mix.shares), (1, rows, chosen, 1))
    # With a scale that is a power of two, a share times one keeps its code.
    one = PerTensor(2.0 ** (1 - shares.dtype.bits)) if shares.dtype.is_quantized else None
    table = to.array("one_hot", np.eye(count), Element(shares.dtype, one))
    indices = to.reshape(to.whole(mixture.indices), (1, rows, chosen))
    marks = to.compute("Gather", [table, indices], f"{name}.marks", axis=0)
    spread = to.binary("Multiply", marks, shares, f"{name}.spread", Element.of(shares))
    total = to.compute("ReduceSum", [spread], f"{name}.by_expert", axes=[2], keep_dims=True)
    return marks, to.reshape(total, (*to.image(rows), count))
