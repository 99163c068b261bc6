"""Finding why the backend refuses a node that no rule explains: change it until it passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

import attrs
import numpy as np

from npuc.dialects.encodings import PerTensor
from npuc.dialects.qnn.graph import DataType, Node, Role, Scalar, Tensor, tensor_param
from npuc.dialects.qnn.op_table import operation_of, spec_of
from npuc.dialects.qnn.shapes import MalformedError, result_dims
from npuc.targets.htp.explain import wording
from npuc.targets.htp.explain.causes import Cause
from npuc.targets.htp.rules.facts import TYPE_NAMES, centre

_MOST_TRIES = 160
_MOST_FOUND = 3
_DATA_TYPES = (DataType.QU8, DataType.QU16, DataType.F16, DataType.F32, DataType.QS8)
_OTHER_TYPES = (DataType.QS32, DataType.I32, DataType.U32, DataType.BOOL)
_MODES = range(4)


@attrs.frozen
class Variation:
    """`what` is the kind of thing that differs, and `how` completes "it passes …"."""

    code: str
    what: str
    how: str
    node: Node
    tensor: Tensor | None = None


def _with(node: Node, change: Callable[[Tensor], Tensor], chosen: Callable[[Tensor], bool]) -> Node:
    def changed(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(change(t) if chosen(t) and t.role is not Role.ABSENT else t for t in tensors)

    return attrs.evolve(node, inputs=changed(node.inputs), outputs=changed(node.outputs))


def _as(dtype: DataType) -> Callable[[Tensor], Tensor]:
    encoding = PerTensor(2.0 ** (3 - dtype.bits), centre(dtype)) if dtype.is_quantized else None
    return lambda tensor: attrs.evolve(tensor, dtype=dtype, encoding=encoding, data=None)


def _other_values(value: Scalar | Tensor) -> list[Scalar | Tensor]:
    if isinstance(value, Tensor):
        return [tensor_param(np.full(value.dims, each), value.dtype) for each in (1, 0, 2)]
    others = (1.0, 0.0) if value.dtype.is_float else _MODES
    return [
        Scalar(value.dtype, v)
        for v in ([not value.value] if value.dtype is DataType.BOOL else others)
    ]


def _refitted(node: Node) -> Node:
    """With the results' shapes that its parameters now imply."""
    with suppress(MalformedError, TypeError, ValueError, IndexError):
        if spec_of(node) and len(shapes := result_dims(node)) == len(node.outputs):
            pairs = zip(node.outputs, shapes, strict=True)
            outputs = tuple(attrs.evolve(result, dims=dims or (1,)) for result, dims in pairs)
            return attrs.evolve(node, outputs=outputs) if all(t.size > 0 for t in outputs) else node
    return node


def _of_params(node: Node) -> Iterator[Variation]:
    for name, value in node.params.items():
        for other in (*(_other_values(value) if name != "operation" else ()), None):
            params = {key: each for key, each in {**node.params, name: other}.items() if each}
            changed = _refitted(attrs.evolve(node, params=params))
            how = f"with `{name}` = {changed.param(name)}" if other else f"without `{name}`"
            yield Variation("H031", f"`{name}` = {node.param(name)}", how, changed)


def _of_one_tensor(node: Node, tensor: Tensor) -> Iterator[Variation]:
    role = wording.role_of(node, tensor)

    def variation(code: str, what: str, how: str, new: Tensor) -> Variation:
        changed = _with(node, lambda _: new, lambda each: each is tensor)
        return Variation(code, f"its {role}'s {what}", f"when its {role} {how}", changed, tensor)

    if tensor.dtype.is_quantized:
        is_plain, first = isinstance(tensor.encoding, PerTensor), node.inputs[0]
        centred = _as(tensor.dtype)(tensor)
        if is_plain:
            yield variation("H020", "offset", f"has offset {centre(tensor.dtype)}", centred)
        else:
            yield variation("H022", "scales", "has one scale", centred)
        if first.dtype is tensor.dtype:
            alike = attrs.evolve(tensor, encoding=first.encoding)
            yield variation("H021", "encoding", "is encoded as the first operand is", alike)
    if tensor in node.inputs[1:] and tensor.role is not Role.CONSTANT:
        constant = attrs.evolve(tensor, role=Role.CONSTANT)
        yield variation("H031", "being computed", "is a constant", constant)
    for dtype in (*_DATA_TYPES, *_OTHER_TYPES):
        what = f"type, {TYPE_NAMES[tensor.dtype]}"
        yield variation("H010", what, f"is {TYPE_NAMES[dtype]}", _as(dtype)(tensor))


def _of_all_types(node: Node) -> Iterator[Variation]:
    def is_data(tensor: Tensor) -> bool:
        return tensor.dtype.is_float or tensor.dtype.is_quantized or tensor.dtype is first.dtype

    first = node.inputs[0]
    for dtype in (*_DATA_TYPES, DataType.I32):
        changed = _with(node, _as(dtype), is_data)
        yield Variation("H010", "these types", f"on {TYPE_NAMES[dtype]}", changed, first)


def _at_rank(node: Node, rank: int) -> Variation:
    """The leading axes merged, or some of size 1 put before them. Axes are numbered anew."""
    x = node.inputs[0]
    shift = rank - len(x.dims)

    def reshaped(tensor: Tensor) -> Tensor:
        dims = (1,) * shift + tensor.dims
        merged = 1 + max(0, -shift)
        return attrs.evolve(tensor, dims=(int(np.prod(dims[:merged])), *dims[merged:]), data=None)

    params = dict(node.params)
    for name, value in node.params.items():
        if name in ("axis", "axes"):
            moved = np.maximum(np.add(node.param(name), shift), 0).tolist()
            is_one = isinstance(value, Scalar)
            params[name] = (
                Scalar(value.dtype, moved) if is_one else tensor_param(moved, value.dtype)
            )
    changed = _with(node, reshaped, lambda t: len(t.dims) >= len(x.dims) or t in node.outputs)
    what, how = f"{len(x.dims)} axes", f"on {rank} axes"
    return Variation("H030", what, how, attrs.evolve(changed, params=params), x)


def variations(node: Node) -> Iterator[Variation]:
    """Nodes that differ from this one in one respect, the smallest changes first."""
    yield from _of_params(node)
    if node.inputs:
        yield from (_at_rank(node, rank) for rank in (4, 3, 2))
        yield from _of_all_types(node)
        for tensor in (*node.inputs[:3], *node.outputs[:2]):
            yield from _of_one_tensor(node, tensor)
    if (spec := spec_of(node)) and len(node.inputs) > spec.arity[0]:
        last, fewer = node.inputs[-1], attrs.evolve(node, inputs=node.inputs[:-1])
        role = wording.role_of(node, last)
        yield Variation("H031", f"having a {role}", "without it", _refitted(fewer), last)


def probed_cause(node: Node, passes: Callable[[Node], bool]) -> Cause | None:
    """What must change for `passes` to hold, if any one thing will do."""
    tried = islice((each for each in variations(node) if each.node != node), _MOST_TRIES)
    found = list(islice((each for each in tried if passes(each.node)), _MOST_FOUND))
    if not found:
        return None
    ways = wording.listed((each.how for each in found), "or")
    note = f"npuc has no rule for this, so it varied the op: the backend takes it {ways}"
    headline = f"{operation_of(node)} is refused for {found[0].what}"
    return Cause(found[0].code, headline, found[0].tensor, (note,))
