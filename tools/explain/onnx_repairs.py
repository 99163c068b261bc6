"""Repairing ONNX units: with the repairs of QNN graphs where those serve, or else by a formula."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from onnx import NodeProto

from npuc.dialects.qnn.builder import Names
from npuc.importers.onnx import formulas
from npuc.importers.onnx.export import export
from npuc.importers.onnx.translation import translate
from npuc.importers.onnx.units import Unit
from npuc.importers.onnx.writer import Writer, names_in, replace_nodes
from npuc.targets.htp.repair import masks, retyping
from npuc.targets.htp.repair.graphs import Repair
from npuc.targets.htp.repair.search import Plan, Planner
from npuc.targets.htp.rules.facts import Neighbours
from npuc.tools.explain.onnx_faults import Examined, Fault

_Way = tuple[Repair, Callable[[Writer], bool], Sequence[NodeProto]]
"""What a repair does, how to write it, and the nodes that it replaces."""


def _planned(fault: Fault, planner: Planner, near: Neighbours, names: Names) -> Iterator[_Way]:
    """With no finding to go by, only floats are likely to please."""
    translation = translate(fault.unit, with_data=True)
    assert translation
    node = translation.node
    plans = list(planner.plans(node, near)) if fault.finding else []
    if fault.unit.is_quantized:
        plans += filter(None, (planner.plan_with(r, node, near) for r in retyping.in_halves(node)))

    def write(plan: Plan, writer: Writer) -> bool:
        return export(translation, planner.carry_out(plan, node, names), writer)

    for plan in plans:
        yield Repair(plan.action, plan.cost), functools.partial(write, plan), fault.unit.members


def _finite(writer: Writer) -> bool:
    node, values = writer.unit.node, writer.unit.values
    copy = NodeProto.FromString(node.SerializeToString())
    for index, name in enumerate(node.input):
        if (array := values.array(name)) is not None and array.dtype.kind == "f":
            finite = np.where(array < -masks.HALF_LIMIT, masks.FLOAT_MASK, array)
            copy.input[index] = writer.constant(finite, array.dtype)
    writer.nodes.append(copy)
    return bool(copy.input != node.input)


def _spelled_out(unit: Unit) -> Iterator[_Way]:
    """The DQs and Qs stay, and the ops between them run in floats."""
    op = unit.node.op_type
    in_floats = "it runs in half precision" if unit.is_quantized else "exact"
    cost = formulas.APPROXIMATE.get(op, in_floats)
    yield Repair("spell it out in other ops", cost), formulas.write_formula, [unit.node]
    action = "write out the ONNX standard's definition of it"
    yield Repair(action, in_floats), formulas.write_definition, [unit.node]


class Mender:
    """Each round tries, for each node that still fails, a way that has not been tried on it."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._tried: set[tuple[str, str]] = set()

    def _ways(self, fault: Fault, near: Neighbours, names: Names) -> Iterator[_Way]:
        if fault.is_warning:
            if fault.cause.code == "H024":
                cost = "exact, unless a whole row is masked"
                yield Repair("make the mask's value finite", cost), _finite, [fault.unit.node]
            return
        if fault.node:
            yield from _planned(fault, self._planner, near, names)
        if self._planner.judge.soc.has_float:
            yield from _spelled_out(fault.unit)

    def first_way(
        self, fault: Fault, examined: Examined, names: Names
    ) -> tuple[Repair, Writer, Sequence[NodeProto]] | None:
        for repair, write, replaced in self._ways(fault, examined.neighbours, names):
            writer = Writer(fault.unit, names)
            if (fault.unit.node.name, repair.action) not in self._tried and write(writer):
                return repair, writer, replaced
        return None

    def mend(self, examined: Examined, faults: Sequence[Fault]) -> dict[str, Repair]:
        """Change the model. Returns what was done, by node name."""
        names, made, replacements = names_in(examined.model), {}, {}
        for fault in faults:
            name = fault.unit.node.name
            if name not in made and (way := self.first_way(fault, examined, names)):
                made[name], writer, replaced = way
                replacements[writer] = replaced
                self._tried.add((name, made[name].action))
        replace_nodes(examined.model, replacements)
        return made
