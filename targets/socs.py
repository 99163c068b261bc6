"""The chips that npuc knows, and how people name them."""

import functools
import re
from collections.abc import Iterator

import attrs

from npuc.ir.diagnostics import Diagnostic, InputError, nearest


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


def _alike(model: int, arch: int, vtcm_mb: int, names: str, *traits: str) -> Iterator[Soc]:
    """The part numbers that share one of QNN's models. A product's name follows a colon."""
    for entry in names.split(", "):
        name, _, product = entry.partition(": ")
        has_float, has_estimate = _NO_FLOAT not in traits, _ESTIMATE in traits
        yield Soc(name, model, arch, vtcm_mb, product or None, has_float, has_estimate)


CPU_ONLY = "cpu"
"""In place of a chip, it stands for any phone, whose CPU then does all the work."""
_NO_FLOAT, _ESTIMATE = "no float", "estimate"
# The figures are the backend's own answers for each model. Within a version,
# the chip that stands for it comes first.
SOCS = (
    *_alike(30, 68, 4, "SM8350: Snapdragon 888"),
    *_alike(35, 68, 2, "SM7325: Snapdragon 778G", _NO_FLOAT),
    *_alike(39, 68, 8, "SA8295"),
    *_alike(62, 68, 8, "SA8540", _ESTIMATE),
    *_alike(93, 68, 2, "QCM6490, QCS6490", _NO_FLOAT),
    *_alike(32, 68, 2, "SM7350: Snapdragon 780G", _NO_FLOAT),
    *_alike(38, 68, 2, "SM7315", _NO_FLOAT),
    *_alike(34, 68, 4, "SM8325", _NO_FLOAT),
    *_alike(37, 68, 4, "SC8280X: Snapdragon 8cx Gen 3", _NO_FLOAT),
    *_alike(63, 68, 8, "AIC100", _ESTIMATE),
    *_alike(36, 69, 8, "SM8450: Snapdragon 8 Gen 1, QCS8450"),
    *_alike(42, 69, 8, "SM8475: Snapdragon 8+ Gen 1"),
    *_alike(53, 69, 8, "SXR2230P"),
    *_alike(41, 69, 2, "SM7450: Snapdragon 7 Gen 1"),
    *_alike(54, 69, 4, "SM7475: Snapdragon 7+ Gen 2", _NO_FLOAT),
    *_alike(43, 73, 8, "SM8550: Snapdragon 8 Gen 2"),
    *_alike(68, 73, 4, "SM8635: Snapdragon 8s Gen 3", _NO_FLOAT),
    *_alike(60, 73, 8, "SC8380XP: Snapdragon X Elite, QCS7181: Dragonwing IQ-X7181"),
    *_alike(120, 73, 8, "SC8340XP: Snapdragon X Plus 8-core"),
    *_alike(119, 73, 8, "IQX5121: Dragonwing IQ-X5121, QCS5121"),
    *_alike(52, 73, 8, "SA8255, SA8650, SA8775", _ESTIMATE),
    *_alike(77, 73, 8, "QCS9100, QCS9075: Dragonwing IQ-9075", _ESTIMATE),
    *_alike(66, 73, 8, "QCS8550, QCM8550"),
    *_alike(89, 73, 8, "QCM8538"),
    *_alike(85, 73, 8, "SM8735: Snapdragon 8s Gen 4", _NO_FLOAT),
    *_alike(70, 73, 4, "SM7675: Snapdragon 7+ Gen 3", _NO_FLOAT),
    *_alike(86, 73, 4, "SM7750: Snapdragon 7 Gen 4, QCS7790: Dragonwing Q-7790", _NO_FLOAT),
    *_alike(91, 73, 4, "SM7775", _NO_FLOAT),
    *_alike(102, 73, 4, "CQ7790M", _NO_FLOAT),
    *_alike(64, 73, 2, "SM7550: Snapdragon 7 Gen 3", _NO_FLOAT),
    *_alike(73, 73, 2, "SM7635: Snapdragon 7s Gen 3", _NO_FLOAT),
    *_alike(61, 73, 2, "SM7435: Snapdragon 7s Gen 2", _NO_FLOAT),
    *_alike(74, 73, 2, "SM6650: Snapdragon 6 Gen 4", _NO_FLOAT),
    *_alike(76, 73, 2, "SM6475: Snapdragon 6 Gen 3", _NO_FLOAT),
    *_alike(50, 73, 2, "SM6450: Snapdragon 6 Gen 1", _NO_FLOAT),
    *_alike(78, 73, 2, "QCM6690: Dragonwing Q-6690, QCS6690", _NO_FLOAT),
    *_alike(46, 73, 2, "SSG2115P, SAR2130P", _NO_FLOAT),
    *_alike(58, 73, 2, "SSG2125P", _NO_FLOAT),
    *_alike(45, 73, 2, "SXR1230P", _NO_FLOAT),
    *_alike(100, 73, 2, "SAR1165P", _NO_FLOAT),
    *_alike(101, 73, 2, "SAR1180P", _NO_FLOAT),
    *_alike(57, 75, 8, "SM8650: Snapdragon 8 Gen 3"),
    *_alike(82, 75, 8, "QCS8300, QCS8275: Dragonwing IQ-8275"),
    *_alike(90, 75, 8, "QCS8625"),
    *_alike(67, 75, 8, "SA8620P, SA7255"),
    *_alike(69, 79, 8, "SM8750: Snapdragon 8 Elite, QCS8750: Dragonwing Q-8750"),
    *_alike(75, 79, 8, "SXR2330P"),
    *_alike(104, 79, 8, "CQ8725S"),
    *_alike(105, 79, 8, "CQ8750S"),
    *_alike(87, 81, 8, "SM8850: Snapdragon 8 Elite Gen 5"),
    *_alike(92, 81, 8, "SM8850L"),
    *_alike(97, 81, 8, "SM8845: Snapdragon 8 Gen 5"),
    *_alike(88, 81, 8, "SC8480XP: Snapdragon X2 Elite"),
    *_alike(94, 81, 8, "SC8440XP"),
    *_alike(99, 81, 8, "QCM8838"),
    *_alike(109, 81, 8, "QCS8845"),
    *_alike(72, 81, 16, "SA8797, SA8397", _ESTIMATE),
    *_alike(123, 81, 4, "SM7950"),
    *_alike(115, 81, 2, "QMX115"),
    *_alike(117, 81, 2, "IPQ9650"),
    *_alike(95, 81, 4, "SAR2230P", _NO_FLOAT, _ESTIMATE),
    *_alike(96, 81, 4, "SW6100", _NO_FLOAT),
    *_alike(110, 81, 4, "XRV7200", _NO_FLOAT),
    *_alike(111, 81, 4, "XRV7205", _NO_FLOAT),
    *_alike(113, 85, 8, "SM8950: Snapdragon 8 Elite Gen 6"),
    *_alike(103, 85, 12, "SM8975: Snapdragon 8 Elite Extreme Gen 6"),
    *_alike(112, 85, 8, "SM8975L"),
)

SURVEYED = (
    "SM7325",
    "SM8350",
    "SM8450",
    "SM8550",
    "SM8635",
    "SM8650",
    "SM8750",
    "SM8850",
    "SM8950",
)
"""The chips that the rules are learned from: every version, with and without a float unit."""

_WITHOUT_HTP = (
    *("SDM670", "SDM845", "SDM855", "SDM865", "SM8150", "SM8250", "SM7125", "SM7150", "SM7225"),
    *("SM7250", "SM6125", "SM6150", "SM6225", "SM6350", "SM6375", "SM6850", "SM4250", "SM4350"),
    *("SM4375", "SM4450", "SM4635", "SM4850", "SM4875", "QCS410", "QCS2290", "QCM2290", "QCM4325"),
    *("QCS6125", "QCS7230", "QRB4210", "QRB5165", "SA525M", "CQ2390M", "845", "855", "865", "870"),
)
_NOISE = re.compile(
    r"qualcomm|snapdragon|dragonwing|hexagon|mobile|platform|for\W*galaxy|^\W*(htp|sd(?!m))|[\W_]"
)
_PART_NUMBER = re.compile(r"\s*([a-z]+\d{4}[a-z]*)-[a-z0-9-]+\s*")


# A laptop's own number, as in X1E80100 or X1P-64-100. The 10-core X Plus is the X Elite's die.
_LAPTOPS = {
    "SC8380XP": r"x1e\W?\d\d|x1p\W?6\d|\bx\W*plus(\W*10\W*cores?)?\W*$",
    "SC8340XP": r"x1p\W?4\d|x1\W?2\d\W?\d{3}",
    "SC8480XP": r"x2e\W?\d\d",
}


def _key(name: str) -> str:
    """What is left of a name without its case, spacing, brand and bin suffix (SM8650-AB).

    A part number's last P goes too: it marks the same chip without a modem.
    """
    name = name.lower().replace("+", "plus")
    name = next((own.lower() for own, said in _LAPTOPS.items() if re.search(said, name)), name)
    part = _PART_NUMBER.fullmatch(name)
    return re.sub(r"(\d{4}x?)p$", r"\1", _NOISE.sub("", part[1] if part else name))


@functools.cache
def _spellings() -> dict[str, tuple[str, Soc]]:
    """Each name by its key, with its chip."""
    spellings: dict[str, tuple[str, Soc]] = {}
    for soc in SOCS:
        for spelling in filter(None, (soc.name, soc.product, f"v{soc.arch}")):
            spellings.setdefault(_key(spelling), (spelling, soc))
    return spellings


def find_soc(name: str | Soc) -> Soc:
    """The chip for `SM8650`, `8gen3` or `Snapdragon 8 Gen 3`; a version, `v75`, is its flagship."""
    if isinstance(name, Soc):
        return name
    key, spellings = _key(name), _spellings()
    if key in spellings:
        return spellings[key][1]
    if key in map(_key, _WITHOUT_HTP):
        raise InputError(
            f"the SoC '{name}' has no HTP, the NPU that Hexagon has had since v68",
            help="`npuc compile --mode cpu` needs none; `npuc socs` lists the chips that have one",
        )
    # Other digits are another chip, however near the spelling.
    digits = re.findall(r"\d", key)
    match = nearest(key, (each for each in spellings if re.findall(r"\d", each) == digits))
    guess = f"did you mean '{spellings[match][0]}'? " if match else ""
    raise InputError(f"unknown SoC '{name}'", help=f"{guess}`npuc socs` lists them all")


def bundle_name(soc: str) -> str:
    """Of what `--soc` says: a chip's part number, or `CPU_ONLY`."""
    return CPU_ONLY if soc.strip().lower() == CPU_ONLY else find_soc(soc).name


def socs_named(name: str | Soc) -> list[Soc]:
    """All the chips of a version such as `v73`, its flagship first; or the one that is named."""
    soc = find_soc(name)
    is_version = isinstance(name, str) and _key(name) == f"v{soc.arch}"
    return [each for each in SOCS if each.arch == soc.arch] if is_version else [soc]


def version_caveat(name: str | Soc) -> Diagnostic | None:
    """A warning, if `name` is a version of which some chips have less than its flagship."""
    flagship, *others = socs_named(name)
    lacking = {
        "no float unit": [soc for soc in others if flagship.has_float and not soc.has_float],
        f"under {flagship.vtcm_mb} MB of VTCM": [s for s in others if s.vtcm_mb < flagship.vtcm_mb],
    }
    notes = [f"{what}: {', '.join(s.name for s in socs)}" for what, socs in lacking.items() if socs]
    if not notes:
        return None
    message = f"the chips of HTP v{flagship.arch} differ, and this is for {flagship.name}"
    return Diagnostic(message, "warning", notes=(*notes,), help=("name your own chip in --soc",))


def soc_with_model(model: int) -> Soc | None:
    return next((soc for soc in SOCS if soc.model == model), None)
