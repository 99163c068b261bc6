"""Learning how many rows of a tensor each op needs in VTCM at once."""

from collections.abc import Iterator

from npuc.dialects.qnn.graph import Graph
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.records import GraphOptions
from npuc.targets.htp.rules.facts import TYPES_BY_NAME, WEIGHTED, soc_facts
from npuc.targets.htp.rules.table import Condition, Entry, Rule
from survey.signatures import dressed
from survey.specimens import images, outline
from survey.specimens.layout import Plain

# The less VTCM, the smaller the tensors that overflow it, and the quicker the answer.
_VTCM_MB = 1
_ROW_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)
_TYPES = {"wide": "u16", "narrow": "u8", "float": "f16"}
_WHOLE_COPY = (Condition("in0.source", "=", "input"), Condition("out.reader", "=", "none"))


def _rows_needed(variant: str, signature: tuple[str, ...], backend: Backend) -> int:
    """The fewest rows that must fit, of a tensor that has one row too many; 0 if unknown."""
    size = TYPES_BY_NAME[signature[0]].numpy.itemsize
    operands = len(signature) - 1 - (variant == "TopK")
    for fitting in (0, *_ROW_COUNTS):
        width = int((_VTCM_MB << 20) / size / (fitting + 0.5 if fitting else 0.9)) // 64 * 64
        rows = 2 * fitting or 1
        blank = outline(variant, (1, 1, rows, width), operands, Plain())
        if blank is None:
            return 0
        node = dressed(blank, signature)
        verdict = backend.check(Graph.of("rows", [node]), GraphOptions(vtcm_mb=_VTCM_MB))
        if not any("TCM" in line for line in verdict.log if "ERROR" in line):
            return fitting
    return _ROW_COUNTS[-1] * 2


def learn_vtcm(variant: str, entry: Entry, backend: Backend) -> Iterator[Rule]:
    """A row that overflows VTCM fails in any op. Several rows matter for a graph's inputs."""
    is_conversion = variant in ("Convert", "Cast")
    signatures = sorted(
        entry.signatures(soc_facts(backend.soc)),
        key=lambda types: (len(set(types)) == 1 if is_conversion else len(set(types)), types),
    )
    context = _WHOLE_COPY[: 1 + (variant == "Reshape")]
    yield Rule("finalize", (*context * (variant == "Reshape"), Condition("rows_in_vtcm", "<=", 0)))
    if variant in (*WEIGHTED, *images.LAYOUTS, "HadamardTransform", "OneHot", "NonZero"):
        return  # they tile along the row and take minutes over it, or have no long rows
    for bits, name in _TYPES.items():
        usual = next((types for types in signatures if types[0] == name), None)
        if usual and (rows := _rows_needed(variant, usual, backend)) > 1:
            kind = Condition("in0.kind", "=" if name == "f16" else "!=", "float")
            width = (
                Condition("in0.bits", "<=", 8)
                if bits == "narrow"
                else Condition("in0.bits", ">=", 16)
            )
            yield Rule(
                "finalize",
                (*context, kind, width, Condition("rows_in_vtcm", "<=", rows - 1)),
                "learned",
            )
