"""The choices with which `lower-to-qnn` writes each kind of graph, unless told otherwise."""

from dataclasses import asdict, replace

import attrs

from npuc.ir.pipeline import pipeline_text
from npuc.passes.htp.lower_to_qnn import LowerToQnnPass
from npuc.passes.htp.lowering.choices import FEW_ROWS, Choices
from npuc.passes.stages.lowering import LoweringOptions
from npuc.targets.socs import Soc

SHORT_CONTEXT = 128
"""With no more tokens than this to look at, attention is a small part of a layer."""


@attrs.frozen
class Tuning:
    """The choices for graphs of few rows, for those of a short context, and for the others."""

    decode: Choices
    short: Choices
    prefill: Choices

    def passes(self) -> list[LowerToQnnPass]:
        passes = [
            LowerToQnnPass(**asdict(self.decode), max_rows=FEW_ROWS),
            LowerToQnnPass(**asdict(self.short), max_context=SHORT_CONTEXT),
            LowerToQnnPass(**asdict(self.prefill)),
        ]
        if self.short == self.prefill:
            del passes[0 if self.decode == self.prefill else 1 : 2]
        return passes


_BY_HAND = Choices(
    mask="add",
    scale="scores",
    projections="head",
    rope="halves",
    norm_pieces=1,
    logit_pieces=1,
    height=1,
    experts="all",
)
BASELINE = Tuning(_BY_HAND, _BY_HAND, _BY_HAND)
"""The usual lowering by hand, which is ExecuTorch's."""

_PREFILL = Choices()
_GROUPED = replace(_PREFILL, attention="group")
# Before v73, adding a mask takes longer than all the rest of a layer.
_TUNED_BEFORE_V73 = Tuning(_GROUPED, _PREFILL, _PREFILL)
_TUNED = Tuning(
    decode=replace(_GROUPED, norm="mirror", mlp_pieces=3),
    short=replace(_PREFILL, mask="add"),
    prefill=replace(_PREFILL, keys="apart"),
)
# With no cache to read, even a few rows are better off with an added mask.
_SHORT_TEXT = replace(_PREFILL, mask="add", height=8)
_TUNED_FOR_WHOLE_TEXTS = Tuning(_SHORT_TEXT, _SHORT_TEXT, replace(_PREFILL, height=8))


def default_tuning(
    options: LoweringOptions, soc: Soc | None = None, whole_texts: bool = False
) -> Tuning:
    if soc is None or soc.arch >= 73:
        tuned = _TUNED_FOR_WHOLE_TEXTS if whole_texts else _TUNED
        return BASELINE if options.lowering == "baseline" else tuned
    tuning = BASELINE if options.lowering == "baseline" else _TUNED_BEFORE_V73
    return Tuning(*(replace(each, wide_products=False) for each in attrs.astuple(tuning)))


def lowering_passes(
    options: LoweringOptions, soc: Soc, whole_texts: bool, shares_with_decode: bool = True
) -> list[str]:
    """A slot for every expert gains nothing, but for sharing their weights with a decode graph."""
    lowerings = default_tuning(options, soc, whole_texts).passes()
    if not shares_with_decode:
        lowerings = [replace(x, experts="fewer") if x.experts == "slots" else x for x in lowerings]
    return ["split-heads", *(pipeline_text([each]) for each in lowerings)]
