"""Repairing ONNX units: with the repairs of QNN graphs where those serve, or else in ONNX's ops."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import NodeProto

from npuc.dialects.qnn.builder import Names
from npuc.importers.onnx import attributes, dequantizing, formulas
from npuc.importers.onnx.export import export
from npuc.importers.onnx.translation import translate
from npuc.importers.onnx.writer import Way, Writer, names_in, replace_nodes
from npuc.targets.htp.repair import masks, retyping
from npuc.targets.htp.repair.graphs import Repair
from npuc.targets.htp.repair.search import Plan, Planner
from npuc.targets.htp.rules.facts import Neighbours
from npuc.tools.explain.onnx_faults import Examined, Fault

# Where only the provider objects, the kinds of rewrite that bear on what varying the node showed.
_KINDS = {"H010": ("types",), "H030": ("rank",), "H031": ("dilation", "axis", "spell")}
_IN_HALVES = "it runs in half precision"


def _planned(fault: Fault, planner: Planner, near: Neighbours, names: Names) -> Iterator[Way]:
    if not fault.node or not (translation := translate(fault.unit, with_data=True)):
        return
    node, kinds = translation.node, _KINDS.get(fault.cause.code, ())
    plans = [p for p in planner.plans(node, near) if fault.finding or p.rewrite.kind in kinds]
    if fault.unit.is_quantized:
        plans += filter(None, (planner.plan_with(r, node, near) for r in retyping.in_halves(node)))

    def write(plan: Plan, writer: Writer) -> bool:
        return export(translation, planner.carry_out(plan, node, names), writer)

    for plan in plans:
        yield Way(plan.action, plan.cost, functools.partial(write, plan), fault.unit.members)


def _finite(writer: Writer) -> bool:
    node, values = writer.unit.node, writer.unit.values
    copy = NodeProto.FromString(node.SerializeToString())
    for index, name in enumerate(node.input):
        if (array := values.array(name)) is not None and array.dtype.kind == "f":
            finite = np.where(array < -masks.HALF_LIMIT, masks.FLOAT_MASK, array)
            copy.input[index] = writer.constant(finite, array.dtype)
    writer.nodes.append(copy)
    return bool(copy.input != node.input)


def _repair_by(way: Way, writer: Writer) -> Repair:
    """If the DQs and Qs stay, several ops between them run in floats."""
    unit = writer.unit
    is_apart = unit.is_quantized and len(way.replaced) == 1 and len(writer.nodes) > 1
    return Repair(way.action, _IN_HALVES if is_apart and way.cost == "exact" else way.cost)


class Mender:
    """Each round tries, for each node that still fails, a way that has not been tried on it."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._tried: set[tuple[str, str]] = set()

    def _ways(self, fault: Fault, near: Neighbours, names: Names) -> Iterator[Way]:
        unit = fault.unit
        if fault.is_warning:
            if fault.cause.code == "H024":
                cost = "exact, unless a whole row is masked"
                yield Way("make the mask's value finite", cost, _finite, [unit.node])
            return
        yield from dequantizing.of_moves(unit)
        ways = _planned(fault, self._planner, near, names), attributes.ways(unit)
        for some in ways if fault.finding else reversed(ways):
            yield from some
        if self._planner.judge.soc.has_float:
            yield from formulas.ways(unit)
            yield from dequantizing.to_floats(unit)

    def mend(self, examined: Examined, faults: Sequence[Fault]) -> dict[str, Repair]:
        """Change the model. Returns what was done, by node name."""
        names, made, replacements = names_in(examined.model), {}, {}
        gone: set[str] = set()
        for fault in faults:
            name = fault.unit.node.name
            for way in () if name in gone else self._ways(fault, examined.neighbours, names):
                is_new = (name, way.action) not in self._tried
                if is_new and (writer := way.written(fault.unit, names)):
                    made[name], replacements[writer] = _repair_by(way, writer), way.replaced
                    gone.update(node.name for node in way.replaced)
                    self._tried.add((name, way.action))
                    break
        if made:
            replace_nodes(examined.model, replacements)
        return made
