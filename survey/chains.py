"""Seeded random graphs: short chains of ops, with every choice traced to a seed of its own.

So a chain can be changed in one respect and asked about again, which finds the edges of a rule.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

import attrs

from npuc.dialects.encodings import Blockwise, Encoding, PerAxis, PerTensor
from npuc.dialects.qnn.builder import make_node
from npuc.dialects.qnn.graph import DataType, Graph, Node, Role, Tensor
from npuc.dialects.qnn.op_table import REDUCTIONS, RESIZES
from npuc.dialects.qnn.shapes import Dims
from npuc.targets.htp.rules.facts import (
    CHANNEL_NORMS,
    JOINS,
    PRODUCTS,
    TYPE_NAMES,
    TYPES_BY_NAME,
    WEIGHTED,
    centre,
    channel_axis,
)
from npuc.targets.htp.rules.table import Signature, Table
from survey.specimens import outline, random_dims, types_for, variants

# How often each type and op comes up, roughly as in language and vision models.
_TYPE_WEIGHTS = {"u16": 12, "u8": 6, "f16": 3, "f32": 3, "s8": 2, "s16": 1.5, "i32": 1, "s32": 6}
_RARE = 0.4
_OP_WEIGHTS = {
    **{"MatMul": 40, "FullyConnected": 20, "Conv2d": 20, "RmsNorm": 12, "LayerNorm": 10},
    **dict.fromkeys(("Softmax", "Gather", "Convert", "Concat", "Reshape", "Transpose"), 8),
    **dict.fromkeys(("ElementWiseAdd", "ElementWiseMultiply", "ElementWiseSelect", "Cast"), 6),
    **dict.fromkeys(("ScatterNd", "Split", "StridedSlice", "HadamardTransform"), 5),
    **dict.fromkeys(("Tile", "Pad", "TopK", "Quantize", "Dequantize", "Sigmoid"), 4),
    **dict.fromkeys(("ElementWiseSubtract", "ElementWiseDivide", *REDUCTIONS), 3),
    **{"DepthWiseConv2d": 12, "TransposeConv2d": 10, "Resize": 8, "Prelu": 4, "GridSample": 4},
    **dict.fromkeys(
        (*CHANNEL_NORMS, "PoolMax2d", "PoolAvg2d", *RESIZES[1:], "Conv3d", "TransposeConv3d"), 4
    ),
}
_ANY_TYPES = ("u16", "u8", "s8", "s16", "s32", "f16", "f32", "i32", "ui32", "bool", "ui8", "i64")
_LARGEST = 1 << 16
_SEEDS = 1 << 30


@attrs.frozen
class Link:
    """An op, and the seeds of its layout, its types and each of its other tensors."""

    variant: str
    seeds: tuple[int, ...]

    @staticmethod
    def random(random: Random, variant: str | None = None) -> "Link":
        names, weights = _ops()
        variant = variant or random.choices(names, weights)[0]
        return Link(variant, tuple(random.randrange(_SEEDS) for _ in range(5)))


@functools.cache
def _ops() -> tuple[list[str], list[float]]:
    return variants(), [_OP_WEIGHTS.get(name, 0.4 if "." in name else 1) for name in variants()]


def channel_encoding(dtype: DataType, dims: Dims, random: Random, axis: int) -> Encoding:
    inputs, block = math.prod(dims) // dims[axis], random.choice([16, 32, 32, 64])
    kinds: list[Encoding] = [PerAxis(axis), PerAxis(axis)]
    if dtype.bits == 8:
        kinds.append(PerAxis(axis, bits=4))
        kinds += [Blockwise(axis, inputs // block)] * (2 if inputs % block == 0 else 0)
    return random.choice(kinds)


def _encoding(dtype: DataType, dims: Dims, random: Random, axis: int | None) -> Encoding | None:
    """`axis` is that of the output channels, if this is a weight."""
    if not dtype.is_quantized:
        return None
    is_signed = dtype.numpy.kind == "i"
    if dims and random.random() < (0.02 if axis is None else 0.65) * (1 if is_signed else 0.1):
        axis = random.randrange(len(dims)) if axis is None or random.random() < 0.08 else axis
        return channel_encoding(dtype, dims, random, axis)
    steps = 2.0**dtype.bits
    if random.random() < 0.12:
        return random.choice([PerTensor(1 / steps, 0), PerTensor(2 / steps, centre(dtype))])
    off_centre = centre(dtype) + random.choice([-1, 1]) * random.randint(1, int(steps) // 4)
    offsets = [0] * 14 + [-5] if is_signed else [centre(dtype)] * 2 + [0, off_centre]
    span = random.uniform(2, 40) * (1000 if dtype.bits == 32 else 1)
    return PerTensor(span / steps, random.choice(offsets))


def start_tensor(dims: Dims, type_name: str, random: Random) -> Tensor:
    dtype = TYPES_BY_NAME[type_name]
    return Tensor("start", Role.INPUT, dtype, dims, _encoding(dtype, dims, random, None))


def _weight(variant: str, signature: Signature) -> float:
    """Mixed Concats and biases make up most of the signatures, and few of the real ops."""
    weight = math.prod(math.sqrt(_TYPE_WEIGHTS.get(name, _RARE)) for name in {*signature[:2]})
    if variant in JOINS and len(set(signature)) > 1:
        return weight * 0.002
    if variant in WEIGHTED and len(signature) == 4:
        weight *= (0.05 if variant == "MatMul" else 0.4) * (1 if signature[2] != "u8" else 0.3)
    return weight


@attrs.frozen
class Chain:
    """Ops that each take the last one's result. One that cannot take it is left out."""

    start: Tensor
    links: tuple[Link, ...]

    def mutated(self, random: Random) -> "Chain":
        start, links = self.start, list(self.links)
        choice, place = random.random(), random.randrange(len(links))
        if choice < 0.3:
            rank = len(start.dims) if choice < 0.15 else None
            dims, encoding = random_dims(links[0].variant, random, rank), start.encoding
            if not isinstance(encoding, PerTensor):
                encoding = _encoding(start.dtype, dims, random, len(dims) - 1)
            start = attrs.evolve(start, dims=dims, encoding=encoding)
        elif choice < 0.42:
            start = start_tensor(start.dims, random.choice(_ANY_TYPES[:8]), random)
        elif choice < 0.48:
            start = attrs.evolve(start, encoding=_encoding(start.dtype, start.dims, random, None))
        elif choice < 0.54:
            links.insert(random.choice([0, len(links)]), Link.random(random))
        elif choice < 0.6 and len(links) > 1:
            links[place] = Link.random(random)
        else:
            seeds = list(links[place].seeds)
            seeds[random.randrange(len(seeds))] = random.randrange(_SEEDS)
            links[place] = Link(links[place].variant, tuple(seeds))
        return Chain(start, tuple(links))


class Generator:
    """Makes chains into graphs. `wildness` is the share of ops with one type picked blindly.

    The others' types are those that the table lists for some SoC. `dice` draws each op's layout.
    """

    def __init__(self, table: Table, wildness: float, dice: type[Random] = Random) -> None:
        self._wildness, self._dice = wildness, dice
        self._signatures = {name: sorted(e.signatures()) for name, e in table.entries.items()}
        self._options = functools.cache(self._signatures_from)

    def _signatures_from(
        self, variant: str, first: DataType | None
    ) -> tuple[list[Signature], list[float]]:
        listed = self._signatures.get(variant, [])
        found = [types for types in listed if first in (None, TYPES_BY_NAME[types[0]])]
        return found, [_weight(variant, types) for types in found]

    def chain(self, random: Random, length: int, variant: str | None = None) -> Chain:
        links = (Link.random(random, variant), *(Link.random(random) for _ in range(length - 1)))
        dims = random_dims(links[0].variant, random)
        return Chain(start_tensor(dims, self._first_type(links[0].variant, random), random), links)

    def _first_type(self, variant: str, random: Random) -> str:
        options, weights = self._options(variant, None)
        return random.choices(options, weights)[0][0] if options else "u16"

    def sweep(self, random: Random) -> Iterator[Chain]:
        for variant, signatures in self._signatures.items():
            for first in sorted({signature[0] for signature in signatures}):
                for rank in [random.randint(1, 4), 5] if "." in variant else range(1, 6):
                    start = start_tensor(random_dims(variant, random, rank), first, random)
                    yield Chain(start, (Link.random(random, variant),))

    def pairs(self, random: Random) -> Iterator[Chain]:
        """Each common op before and after each product, on 16-bit rows as attention has them."""
        for first, second in itertools.product(_OP_WEIGHTS, repeat=2):
            for _ in range(first in PRODUCTS[:3] or second in PRODUCTS[:3]):
                dims = (1, random.choice([1, 1, 2]), random.choice([1, 32, 128]), 64)
                links = Link.random(random, first), Link.random(random, second)
                yield Chain(start_tensor(dims, "u16", random), links)

    def graph(self, chain: Chain) -> Graph | None:
        """The nodes of link 3 are named `3`, and `3.1` if one computes its operand 1."""
        nodes: list[Node] = []
        current = chain.start
        for place, link in enumerate(chain.links):
            if added := self._nodes(link, str(place), current):
                nodes += added
                current = added[-1].outputs[0]
        if not nodes:
            return None
        result = attrs.evolve(current, role=Role.OUTPUT)
        nodes[-1] = attrs.evolve(nodes[-1], outputs=(result, *nodes[-1].outputs[1:]))
        return Graph.of("chain", nodes)

    def _types(self, variant: str, first: DataType, random: Random) -> Sequence[str] | None:
        is_wild = random.random() < self._wildness
        options, weights = self._options(variant, first)
        if not options and is_wild:
            options, weights = self._options(variant, None)
        if not options:
            return None
        names = list(random.choices(options, weights)[0])
        if is_wild and TYPES_BY_NAME[names[0]] is first:
            names[random.randrange(1, len(names))] = random.choice(_ANY_TYPES)
        return [TYPE_NAMES[first], *names[1:]]

    def _nodes(self, link: Link, name: str, first: Tensor) -> Sequence[Node]:
        layout, typing, *dressing = map(self._dice, link.seeds)
        if (signature := self._types(link.variant, first.dtype, typing)) is None:
            return []
        count = len(signature) - (2 if link.variant == "TopK" else 1)
        node = outline(link.variant, first.dims, count, layout)
        if node is None or not 0 < node.outputs[0].size <= _LARGEST or not node.outputs[0].dims:
            return []
        types, count = types_for(node, signature), len(node.inputs)
        makers: list[Node] = []
        inputs = [first]
        for index in range(1, count):
            blank = attrs.evolve(node.inputs[index], name=f"{name}.in{index}", dtype=types[index])
            inputs.append(_operand(node, index, blank, first, dressing[min(index, 2)], makers))
        is_fed = any(tensor.role in (Role.INPUT, Role.INNER) for tensor in inputs[1:2])
        can_be_table = first.role is Role.INPUT and is_fed and node.type not in WEIGHTED[1:]
        if can_be_table and typing.random() < (0.5 if node.type == "Gather" else 0.15):
            inputs[0] = attrs.evolve(first, role=Role.CONSTANT)
        outputs = []
        for index, blank in enumerate(node.outputs):
            dtype, random = types[count + index], Random(link.seeds[2])
            keeps = dtype is first.dtype and random.random() < _keeping(node.type)
            encoding = _encoding(dtype, blank.dims, random, None)
            if isinstance(first.encoding, PerTensor) and (keeps or index):
                encoding = first.encoding if dtype is first.dtype else encoding
            role = Role.OUTPUT if index else Role.INNER
            outputs.append(Tensor(f"{name}.out{index}", role, dtype, blank.dims, encoding))
        return [*makers, attrs.evolve(node, name=name, inputs=(*inputs,), outputs=(*outputs,))]


def _keeping(op: str) -> float:
    """How often the op's result has its operand's encoding."""
    moves = ("Reshape", "Transpose", "Tile", "TopK", "Split", "StridedSlice", "Pad")
    is_move = op in moves or op.startswith(
        ("Gather", "Scatter", "Pool", "Resize", "Space", "Depth")
    )
    return 0.7 if is_move or op in (*JOINS, "UnPack", "Squeeze", "ExpandDims") else 0.2


def _operand(
    node: Node, index: int, blank: Tensor, first: Tensor, random: Random, makers: list[Node]
) -> Tensor:
    """An operand after the first. If an op computes it, that is added to `makers`."""
    if not blank.size:
        return attrs.evolve(blank, role=Role.ABSENT)
    is_weight = node.type in WEIGHTED
    constants = 0.45 if (node.type, index) == ("MatMul", 1) else 0.92 if is_weight else 0.35
    constants = 1 if index > 2 or len(node.inputs) > 3 else constants
    role = random.choices(
        [Role.CONSTANT, Role.INPUT, Role.INNER], [constants * 2, 1 - constants, 1 - constants]
    )[0]
    has_channels = node.type in PRODUCTS and (role is Role.CONSTANT or random.random() < 0.1)
    axis = channel_axis(node, f"in{index}", len(blank.dims)) if has_channels else None
    encoding = _encoding(blank.dtype, blank.dims, random, axis)
    if blank.dtype is first.dtype and isinstance(first.encoding, PerTensor):
        encoding = first.encoding if random.random() < _keeping(node.type) else encoding
    tensor = attrs.evolve(blank, role=role, encoding=encoding)
    if role is not Role.INNER:
        return tensor
    source = attrs.evolve(tensor, name=f"{tensor.name}.source", role=Role.INPUT)
    op = random.choice(["Reshape", "Convert", "ElementWiseAdd", "Transpose", "Convert"])
    params: dict[str, Any] = {}
    if op == "Convert" and tensor.dtype.is_quantized:
        dtype = random.choice([DataType.QU16, DataType.QU16, DataType.QU8])
        source = attrs.evolve(source, dtype=dtype, encoding=_encoding(dtype, (1,), random, None))
        if not isinstance(source.encoding, PerTensor):
            source = attrs.evolve(source, encoding=PerTensor(0.01, 0))
    elif op == "Transpose" and tensor.dims and isinstance(encoding, PerTensor | None):
        order = [*range(len(tensor.dims))]
        params["perm"] = order[:-2] + order[-2:][::-1]
        source = attrs.evolve(source, dims=tuple(tensor.dims[axis] for axis in params["perm"]))
    elif op != "ElementWiseAdd":
        op = "Reshape"
    maker = make_node(op, [source] * (2 if op == "ElementWiseAdd" else 1), tensor, **params)
    makers.append(attrs.evolve(maker, name=tensor.name.replace(".in", ".")))
    return tensor
