"""Well-formed nodes of any known op, around a first operand of a given shape."""

from collections.abc import Sequence
from random import Random

import attrs

from npuc.dialects.qnn.builder import make_params
from npuc.dialects.qnn.graph import DataType, Node, Role, Tensor
from npuc.dialects.qnn.op_table import FAMILIES, SPECS
from npuc.dialects.qnn.shapes import Dims, MalformedError, result_dims
from npuc.targets.htp.rules.facts import JOINS, TYPES_BY_NAME
from survey.specimens import images, language
from survey.specimens.layout import Plain, Unusual, any_width

_LAYOUTS = language.LAYOUTS | images.LAYOUTS
_RANKS = language.RANKS | images.RANKS
_RECURRENT = ("Lstm", "Gru")
_SLOTS = 3
_WIDTHS = {"Stft": 1, "ElementWiseMux": 1, "ConstantOfShape": 2}
_FOUR_CHANNELS = (*images.BOXES, "ArgbToRgb")


def variants() -> list[str]:
    """Every op to ask about. A family's member is written `ElementWiseNeuron.Sigmoid`."""
    members = [f"{family}.{member}" for family, names in FAMILIES.items() for member in names]
    return [*(op for op in SPECS if op not in FAMILIES), *members]


def operand_counts(variant: str) -> range:
    """How many of its operands can be slots."""
    op = variant.partition(".")[0]
    low, high = (min(count, _SLOTS) for count in SPECS[op].arity)
    return (
        range(2, 3)
        if op in (*JOINS, "MultiClassNms")
        else range(low, (low if op == "Reshape" else high) + 1)
    )


def random_dims(variant: str, random: Random, rank: int | None = None) -> Dims:
    """A shape for the op's first operand."""
    if isinstance(random, Unusual):
        return _unusual_dims(variant, random, rank)
    ranks = _RANKS.get(variant) or (4,) * 10 + (3,) * 6 + (2,) * 5 + (5, 5, 5, 1, 6)
    rank = rank if rank in ranks else random.choice(ranks)
    assert rank
    if variant in images.LAYOUTS:
        batch = random.choice([4, 8, 1] if variant == "BatchToSpace" else [1, 1, 1, 1, 2])
        side = random.choice([8, 8, 16, 4, 7, 12, 14, 1, 32][: 6 if rank == 5 else None])
        sides = [random.choice([side] * 5 + [1, 4, 9]) for _ in range(rank - 2)]
        channels = random.choice([32, 32, 16, 8, 64, 3, 4, 24, 1, 36])
        return (batch, *sides, 4 if variant in _FOUR_CHANNELS else channels)
    outer = [random.choice([1, 1, 1, 2, 3]) for _ in range(rank - 2)]
    rows = random.choice([8, 1, 1, 1, 2, 4, 8, 16, 32, 32, 7, 64, 128])
    width = random.choice([32, 32, 64, 64, 64, 128, 16, 8, 96, 24, 192, 256, 5, 1, 3, 100])
    width = {"Inverse": rows, **_WIDTHS}.get(variant, width)
    return (*outer, rows, width)[-rank:]


def _unusual_dims(variant: str, random: Random, rank: int | None) -> Dims:
    ranks = _RANKS.get(variant) or (1, 2, 3, 4, 4, 5, 5, 6)
    rank = rank if rank and rank in ranks else random.choice(ranks)
    if variant in images.LAYOUTS:
        batch = random.choice([4, 12, 9] if variant == "BatchToSpace" else [1, 1, 1, 3])
        sides = [random.choice([2, 3, 5, 6, 10, 18][: 5 if rank == 5 else None]) for _ in range(3)]
        channels = 4 if variant in _FOUR_CHANNELS else random.choice([2, 6, 12, 20, 45, 48, 96])
        return (batch, *sides[: rank - 2], channels)
    outer = [random.choice([1, 1, 1, 2, 4, 5]) for _ in range(rank - 2)]
    rows = random.choice([1, 3, 5, 6, 9, 12, 17, 24, 33][: 6 if rank > 4 else None])
    width = {"Inverse": rows, **_WIDTHS}.get(variant) or any_width(random)
    return (*outer, rows, width)[-rank:]


def outline(variant: str, dims: Dims, operands: int, random: Random) -> Node | None:
    """A float32 node whose tensors have only their shapes right, if the op can take `dims`."""
    op, _, member = variant.partition(".")
    if len(dims) not in _RANKS.get(op, [len(dims)]) or (op in images.BOXES and dims[-1] != 4):
        return None
    if (layout := _LAYOUTS.get(op, language.elementwise)(dims, random)) is None:
        return None
    params = dict(layout.params) | language.SETTINGS.get(member or op, {})
    if member:
        params["operation"] = FAMILIES[op].index(member)

    def tensors(stem: str, role: Role, shapes: Sequence[Dims]) -> tuple[Tensor, ...]:
        return tuple(Tensor(f"{stem}{i}", role, DataType.F32, s) for i, s in enumerate(shapes))

    shapes = [dims, *layout.others][: None if op in _RECURRENT else operands]
    if len(shapes) < operands:
        return None
    outputs = tensors("output", Role.OUTPUT, layout.results or [(0,) * len(dims)])
    node = Node(
        "node", op, tensors("input", Role.INPUT, shapes), outputs, make_params(op, **params)
    )
    try:
        results = result_dims(node)
    except MalformedError:
        return None
    is_empty = any(size <= 0 for result in results for size in result)
    return None if is_empty else attrs.evolve(node, outputs=tensors("output", Role.OUTPUT, results))


def plain(variant: str, operands: int) -> Node:
    """The op's most ordinary node."""
    node = outline(variant, random_dims(variant, Plain()), operands, Plain())
    assert node, variant
    return node


def types_for(node: Node, signature: Sequence[str]) -> list[DataType]:
    """A type for each operand and result. Those that are not slots get their usual ones."""
    slots = [TYPES_BY_NAME[name] for name in signature]
    if node.type == "TopK":
        return slots
    *inputs, result = slots
    inputs += [inputs[-1]] * (len(node.inputs) - len(inputs))
    outputs = [result] * len(node.outputs)
    if node.type in _RECURRENT:
        inputs, outputs = language.recurrent_types(node, inputs, outputs)
    elif node.type in (*images.BOXES, "DetectionOutput"):
        outputs[2:] = [DataType.I32, DataType.U32][: len(outputs) - 2]
        usual = {"NonMaxSuppression": DataType.U32, "DetectionOutput": DataType.F32}
        outputs[1] = usual.get(node.type, result)
    return [*inputs, *outputs]
