"""Finding why the provider leaves a node that no rule explains: change it until it is taken.

The provider judges each node apart, so all the variations go in one model, and it is asked once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, combinations, groupby, islice
from typing import Any

import attrs
import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, compose, helper, numpy_helper

from npuc.importers.onnx.files import cpu_session, runtime_errors
from npuc.importers.onnx.units import Unit
from npuc.ir.arrays import Array
from npuc.targets.htp.provider import Answer

_LARGEST_CONSTANT = 1 << 20
_LARGEST_SETTING = 16
_MOST_COPIED = 1 << 26  # elements of constants, over all the variations of one node
_MOST_TRIES = 120
_MOST_PASSED = 3
_PLAIN = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT32, TensorProto.INT64)
_CODES = (TensorProto.UINT8, TensorProto.UINT16, TensorProto.INT8)
_PER_SPATIAL_AXIS = ("kernel_shape", "strides", "dilations", "pads")
# For an attribute that is a word, these are tried, beside its default.
_WORDS = {
    "mode": ("nearest", "linear", "bilinear", "DCR", "CRD"),
    "nearest_mode": ("floor",),
    "coordinate_transformation_mode": ("asymmetric", "align_corners"),
    "reduction": ("add",),
}


@attrs.frozen
class Change:
    """`what` completes "it is refused for …", and `how` completes "it is taken …"."""

    code: str
    what: str
    how: str
    make: Callable[[ModelProto, NodeProto], None]

    def then(self, other: Change) -> Change:
        def make(model: ModelProto, node: NodeProto) -> None:
            self.make(model, node)
            other.make(model, node)

        return Change(self.code, f"{self.what} and {other.what}", f"{self.how} {other.how}", make)


@attrs.frozen
class Finding:
    """Of the changes `tried`, a few that `passed`. None matter if it `passes_alone`."""

    passed: Sequence[Change]
    tried: int
    passes_alone: bool


def _set(node: NodeProto, **attributes: Any) -> None:
    """None drops one."""
    kept = [each for each in node.attribute if each.name not in attributes]
    kept += (helper.make_attribute(*pair) for pair in attributes.items() if pair[1] is not None)
    del node.attribute[:]
    node.attribute.extend(kept)


def _recompute(tensor: TensorProto, change: Callable[[Array], Any]) -> None:
    changed = np.asarray(change(numpy_helper.to_array(tensor)))
    tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))


def _type_name(element: int) -> str:
    return helper.tensor_dtype_to_np_dtype(element).name


def _of_attributes(unit: Unit) -> Iterator[Change]:
    def change(name: str, other: Any) -> Change:
        how = f"without `{name}`" if other is None else f"with `{name}` = {other}"
        what = f"`{name}` = {unit.setting(name)}"
        return Change("H031", what, how, lambda _, node: _set(node, **{name: other}))

    kinds = {"INT": (0, 1, -1, 2), "FLOAT": (1.0, 0.0)}
    for attribute in unit.node.attribute:
        name, kind = attribute.name, attribute.AttributeType.Name(attribute.type)
        others: Sequence[Any] = _WORDS.get(name, ()) if kind == "STRING" else kinds.get(kind, ())
        if kind == "INTS" and attribute.ints:
            others = [[1] * len(attribute.ints), [0] * len(attribute.ints)]
        if name == "to":
            others = _PLAIN
        if kind != "GRAPH":
            yield from (change(name, o) for o in (None, *others) if o != unit.setting(name))


def _of_operand(unit: Unit, index: int) -> Iterator[Change]:
    name, values = unit.node.input[index], unit.values
    called, shape = f"its operand '{name}'", values.shape(name) or ()

    def drop(_: ModelProto, node: NodeProto) -> None:
        node.input[index] = ""

    def fix(model: ModelProto, _: NodeProto) -> None:
        ones = np.ones(shape, helper.tensor_dtype_to_np_dtype(values.element(name)))
        for value in [each for each in model.graph.input if each.name == name]:
            model.graph.input.remove(value)
            model.graph.initializer.append(numpy_helper.from_array(ones, name))

    def setting(how: str, change: Callable[[Array], Any]) -> Change:
        def make(model: ModelProto, _: NodeProto) -> None:
            for tensor in (each for each in model.graph.initializer if each.name == name):
                _recompute(tensor, change)

        return Change("H031", f"{called} = {np.asarray(values.array(name)).tolist()}", how, make)

    yield Change("H031", called, f"without '{name}'", drop)
    if name not in values.constants and name not in unit.dequantizers:
        if math.prod(shape) <= _LARGEST_CONSTANT and name != unit.node.input[0]:
            yield Change("H031", f"{called} being computed", f"when '{name}' is a constant", fix)
    elif name in values.constants and math.prod(shape) <= _LARGEST_SETTING:
        yield setting(f"when '{name}' is not negative", np.abs)
        yield setting(f"when '{name}' is all ones", np.ones_like)


def _of_types(unit: Unit) -> Iterator[Change]:
    def change(before: int, after: int) -> Change:
        def make(model: ModelProto, _: NodeProto) -> None:
            for value in model.graph.input:
                if value.type.tensor_type.elem_type == before:
                    value.type.tensor_type.elem_type = after
            dtype = helper.tensor_dtype_to_np_dtype(after)
            for tensor in (each for each in model.graph.initializer if each.data_type == before):
                _recompute(tensor, lambda array: np.nan_to_num(array).astype(dtype))

        how = f"on {_type_name(after)}" + f" in place of {_type_name(before)}" * (len(used) > 1)
        return Change("H010", f"its type, {_type_name(before)}", how, make)

    names = (name for each in unit.members for name in each.input if name)
    used = dict.fromkeys(map(unit.values.element, names))
    has_codes = any(
        "Quantize" in each.op_type or "QLinear" in each.op_type for each in unit.members
    )
    for before in used:
        yield from (change(before, a) for a in (_CODES if has_codes else _PLAIN) if a != before)


def _at_rank(before: int, after: int) -> Change:
    """Leading axes are dropped, or added. An axis that is named keeps its distance from the end."""

    def make(model: ModelProto, node: NodeProto) -> None:
        for shape in (value.type.tensor_type.shape for value in model.graph.input):
            if len(shape.dim) == before:
                sizes = ([1] * after + [dim.dim_value for dim in shape.dim])[-after:]
                del shape.dim[:]
                for size in sizes:
                    shape.dim.add(dim_value=size)
        for attribute in (each for each in node.attribute if each.name == "axis" and each.i >= 0):
            attribute.i = max(0, attribute.i + after - before)
        if 2 < after < before:
            windows = {a.name: a.ints for a in node.attribute if a.name in _PER_SPATIAL_AXIS}
            fitting = (pair for pair in windows.items() if len(pair[1]) % (before - 2) == 0)
            rows = {name: np.reshape(ints, (-1, before - 2)) for name, ints in fitting}
            _set(node, **{name: row[:, 2 - after :].ravel().tolist() for name, row in rows.items()})

    return Change("H030", f"having {before} axes", f"on {after} axes", make)


def _changes(unit: Unit) -> Iterator[Change]:
    """The smallest first."""

    def first_result(model: ModelProto, node: NodeProto) -> None:
        for value in [each for each in model.graph.output if each.name in node.output[1:]]:
            model.graph.output.remove(value)
        del node.output[1:]

    def in_floats(model: ModelProto, node: NodeProto) -> None:
        model.CopyFrom(unit.values.piece([node]))

    settings = list(_of_attributes(unit))
    for index in (i for i, name in enumerate(unit.node.input) if i and name):
        settings += _of_operand(unit, index)
    if "".join(unit.node.output[1:]):
        settings.append(Change("H031", "having several results", "with one result", first_result))
    rank = len(unit.values.shape("".join(unit.node.input[:1])) or ())
    settings += (_at_rank(rank, other) for other in (4, 3, 2) if other != rank)
    yield from (*settings, *_of_types(unit))
    if unit.is_quantized:
        yield Change("H010", "being quantized", "in floats", in_floats)
    if len(names := [each.name for each in unit.node.attribute]) > 1:
        bare = dict.fromkeys(names)
        yield Change("H031", "its attributes", "with none of them", lambda _, n: _set(n, **bare))


def _pairs(changes: Sequence[Change]) -> Iterator[Change]:
    """The first two changes of each thing stand for them all."""
    firsts = (c for _, alike in groupby(changes, lambda c: c.what) for c in islice(alike, 2))
    return (a.then(b) for a, b in combinations(firsts, 2) if a.what != b.what)


def _varied(unit: Unit, piece: ModelProto, change: Change) -> ModelProto | None:
    """None if the change makes no difference, or no sense."""
    model = ModelProto()
    model.CopyFrom(piece)
    with np.errstate(all="ignore"):
        change.make(model, next(node for node in model.graph.node if node.name == unit.node.name))
    if (text := model.SerializeToString()) == piece.SerializeToString():
        return None
    try:
        cpu_session(text)
    except runtime_errors() as error:
        return model if "NOT_IMPLEMENTED" in str(error) else None
    return model


def _kind(unit: Unit) -> Hashable:
    values = unit.values

    def described(name: str) -> Hashable:
        is_setting = values.element(name) == TensorProto.INT64 and name in values.constants
        setting = np.sign(np.asarray(values.array(name))).tobytes() if is_setting else None
        return (
            values.element(name),
            len(values.shape(name) or ()),
            name in values.constants,
            setting,
        )

    attributes = (each.SerializeToString() for each in unit.node.attribute)
    tensors = (described(name) for each in unit.members for name in (*each.input, *each.output))
    return (unit.node.op_type, *attributes, *tensors)


class Varier:
    """Nodes of a kind, such as one in each layer, are varied once."""

    def __init__(self, ask: Callable[[ModelProto], Answer]) -> None:
        self._ask = ask
        self._found: dict[Hashable, Finding] = {}

    def findings(self, units: Sequence[Unit]) -> dict[Unit, Finding]:
        kinds = {unit: _kind(unit) for unit in units}
        new = {kinds[unit]: unit for unit in reversed(units) if kinds[unit] not in self._found}
        # A subgraph reads names from outside it, so its node cannot stand alone.
        plain = [u for u in new.values() if not any(a.HasField("g") for a in u.node.attribute)]
        if plain:
            self._found |= zip(map(kinds.get, plain), self._vary(plain), strict=True)
        return {unit: self._found[kind] for unit, kind in kinds.items() if kind in self._found}

    def _vary(self, units: Sequence[Unit]) -> list[Finding]:
        """One thing at a time; and then, where that is not enough, two."""
        singles = {unit: list(_changes(unit)) for unit in units}
        found = self._try(singles)
        stuck = [unit for unit in units if not found[unit].passed and not found[unit].passes_alone]
        for unit, finding in self._try({unit: _pairs(singles[unit]) for unit in stuck}).items():
            found[unit] = attrs.evolve(finding, tried=found[unit].tried + finding.tried)
        return [found[unit] for unit in units]

    def _try(self, changes: Mapping[Unit, Iterable[Change]]) -> dict[Unit, Finding]:
        if not changes:
            return {}
        whole, tried = next(iter(changes)).values.piece([]), dict[Unit, dict[str, Change | None]]()
        for number, unit in enumerate(changes):
            piece, tried[unit] = unit.values.piece(unit.members), {}
            size = sum(math.prod(tensor.dims) for tensor in piece.graph.initializer)
            models = ((change, _varied(unit, piece, change)) for change in changes[unit])
            valid = ((change, model) for change, model in chain([(None, piece)], models) if model)
            for change, model in islice(valid, min(_MOST_TRIES, 2 + _MOST_COPIED // max(1, size))):
                tried[unit][prefix := f"{number}.{len(tried[unit])}:"] = change
                whole.graph.MergeFrom(compose.add_prefix_graph(model.graph, prefix))
        answer = self._ask(whole)
        taken, left = (
            {name[: name.find(":") + 1] for name in names} for names in (answer.taken, answer.left)
        )
        taken, findings = taken - left, {}
        for unit, each in tried.items():
            passed = [change for prefix, change in each.items() if prefix in taken]
            found = [change for change in passed if change]
            alike = [change for change in found if change.what == found[0].what]
            findings[unit] = Finding(alike[:_MOST_PASSED], len(each) - 1, None in passed)
        return findings
