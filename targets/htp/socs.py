"""The chips that npuc knows, and how people name them."""

import re

import attrs

from npuc.ir.diagnostics import InputError, nearest


@attrs.frozen
class Soc:
    """A chip. `model` is QNN's number for it, and `arch` its HTP version (75 for v75).

    `has_float` says whether its HTP runs float ops, and `has_estimate` whether Qualcomm's compiler
    gives a cycle estimate for it.
    """

    name: str
    model: int
    arch: int
    vtcm_mb: int
    product: str | None = None
    has_float: bool = True
    has_estimate: bool = False

    def __str__(self) -> str:
        return f"{self.name} (HTP v{self.arch})"


# Within a version, the chip that stands for it comes first.
SOCS = (
    Soc("SM8350", 30, 68, 4, "Snapdragon 888"),
    Soc("SM7325", 35, 68, 2, "Snapdragon 778G", has_float=False),
    Soc("SA8295", 39, 68, 8),
    Soc("SA8540", 62, 68, 8, has_estimate=True),
    Soc("QCM6490", 93, 68, 2, has_float=False),
    Soc("SM8450", 36, 69, 8, "Snapdragon 8 Gen 1"),
    Soc("SM8475", 42, 69, 8, "Snapdragon 8+ Gen 1"),
    Soc("SXR2230P", 53, 69, 8),
    Soc("SM8550", 43, 73, 8, "Snapdragon 8 Gen 2"),
    Soc("SM8635", 68, 73, 4, "Snapdragon 8s Gen 3", has_float=False),
    Soc("SC8380XP", 60, 73, 8, "Snapdragon X Elite"),
    Soc("SA8255", 52, 73, 8, has_estimate=True),
    Soc("QCS9100", 77, 73, 8),
    Soc("SSG2115P", 46, 73, 2, has_float=False),
    Soc("SM8650", 57, 75, 8, "Snapdragon 8 Gen 3"),
    Soc("SM8750", 69, 79, 8, "Snapdragon 8 Elite"),
    Soc("SXR2330P", 75, 79, 8),
    Soc("SM8850", 87, 81, 8, "Snapdragon 8 Elite Gen 5"),
    Soc("SM8845", 97, 81, 8, "Snapdragon 8 Gen 5"),
    Soc("SA8797", 72, 81, 16, has_estimate=True),
    Soc("SAR2230P", 95, 81, 4, has_float=False),
)

SURVEYED = ("SM7325", "SM8350", "SM8450", "SM8550", "SM8635", "SM8650", "SM8750", "SM8850")
"""The chips that the rules are learned from: every version, with and without a float unit."""

_NOISE = re.compile(r"qualcomm|snapdragon|hexagon|mobile|platform|^\W*(htp|sd)|[\W_]")
_PART_NUMBER = re.compile(r"\s*([a-z]+\d{4}[a-z]*)-[a-z0-9-]+\s*")


def _key(name: str) -> str:
    """What is left of a name without its case, spacing, brand and bin suffix (SM8650-AB)."""
    name = name.lower().replace("+", "plus")
    part = _PART_NUMBER.fullmatch(name)
    return _NOISE.sub("", part[1] if part else name)


def _spellings() -> dict[str, Soc]:
    spellings: dict[str, Soc] = {}
    for soc in SOCS:
        for spelling in filter(None, (soc.name, soc.product, f"v{soc.arch}")):
            spellings.setdefault(spelling, soc)
    return spellings


def find_soc(name: str | Soc) -> Soc:
    """The chip for `SM8650`, `8gen3` or `Snapdragon 8 Gen 3`; a version, `v75`, is its flagship."""
    if isinstance(name, Soc):
        return name
    spellings = _spellings()
    by_key = {_key(spelling): spelling for spelling in spellings}
    if _key(name) in by_key:
        return spellings[by_key[_key(name)]]
    match = nearest(_key(name), by_key)
    guess = f"did you mean '{by_key[match]}'? " if match else ""
    raise InputError(f"unknown SoC '{name}'", help=f"{guess}`npuc socs` lists them all")


def soc_with_model(model: int) -> Soc | None:
    return next((soc for soc in SOCS if soc.model == model), None)
