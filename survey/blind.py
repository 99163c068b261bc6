"""Random graphs whose types come from quantizers' recipes, and never from the table of rules.

Graphs drawn from the table cannot show a combination that it lacks. These can, and they give every
op the same chance.
"""

from collections.abc import Sequence
from random import Random

from npuc.dialects.qnn.graph import DataType
from npuc.dialects.qnn.op_table import COMPARISONS, FAMILIES, SPECS
from npuc.targets.htp.rules.facts import TYPE_NAMES, WEIGHTED
from npuc.targets.htp.rules.table import Table
from survey.chains import Chain, Generator, Link, start_tensor
from survey.specimens import operand_counts, random_dims

_ACTIVATIONS = ["u8"] * 8 + ["u16"] * 8 + ["f16", "f32"] * 4 + ["s8", "s16", "i32"]
_WEIGHTS = {"u16": ("s8", "s8", "u8", "u8", "s16", "u16"), "u8": ("s8", "u8"), "s16": ("s8", "s16")}
_ANY = ("u8", "s8", "u16", "s16", "s32", "f16", "f32", "i32", "ui32", "i64", "ui8", "bool")
_INDICES = ("i32",) * 6 + ("ui32",) * 3 + ("i64",)
_FIRST = {"Quantize": ("f32", "f16"), "OneHot": _INDICES, "ElementWiseMux": _INDICES}
_SLIP = 0.08
_LOGICAL = tuple(f"ElementWise{name}" for name in ("And", "Or", "Xor", "Not", "Select"))
_TESTS = (*(f"ElementWise{name}" for name in COMPARISONS), "IsNan", "IsInf")
_GIVING_INDICES = ("Argmax", "Argmin", "NonZero", "NonMaxSuppression", "Shape")
_CONVERSIONS = {
    "Quantize": ("u8", "u16", "s8", "s16"),
    "Dequantize": ("f32", "f16"),
    "Convert": ("u8", "u16", "s8", "s16", "f16"),
    "Cast": ("f32", "f16", "i32", "ui32", "bool", "u8", "i64"),
    "OneHot": ("f32", "f16", "u8"),
}


def _any_op(random: Random) -> str:
    op = random.choice(list(SPECS))
    return f"{op}.{random.choice(FAMILIES[op])}" if op in FAMILIES else op


class BlindGenerator(Generator):
    """One type in twelve or so is a slip of the exporter's, and picked from them all."""

    def __init__(self, dice: type[Random] = Random) -> None:
        super().__init__(Table("", {}), _SLIP, dice)

    def chain(self, random: Random, length: int, variant: str | None = None) -> Chain:
        links = [Link.random(random, variant or _any_op(random)) for _ in range(length)]
        op = links[0].variant.rpartition(".")[2]
        usual = _FIRST.get(op, _ACTIVATIONS)
        first = "bool" if op in _LOGICAL else random.choice(usual)
        dims = random_dims(links[0].variant, random)
        return Chain(start_tensor(dims, first, random), (*links,))

    def _types(self, variant: str, first: DataType, random: Random) -> Sequence[str] | None:
        op, x = variant.rpartition(".")[2], TYPE_NAMES[first]
        spec = SPECS[variant.partition(".")[0]]
        data = random.choice(_ACTIVATIONS) if op in ("ElementWiseSelect", "ElementWiseMux") else x
        names = [x]
        for index in range(1, random.choice(operand_counts(variant))):
            role = spec.operand_name(index)
            if role.endswith(("indices", "length", "lengths")):
                names.append(random.choice(_INDICES))
            elif op in WEIGHTED and first.is_quantized:
                is_bias = role in ("bias", "beta")
                names.append(
                    random.choice(("s32", "s32", "u8") if is_bias else _WEIGHTS.get(x, (x,)))
                )
            else:
                names.append(data)
        if op in _GIVING_INDICES:
            names.append(random.choice(_INDICES))
        else:
            names.append("bool" if op in _TESTS else random.choice(_CONVERSIONS.get(op, (data,))))
        names += [random.choice(_INDICES)] * (op == "TopK")
        if random.random() < _SLIP:
            names[random.randrange(1, len(names))] = random.choice(_ANY)
        return names
