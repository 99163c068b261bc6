"""The lowering stage: which graphs to build, and how to write each for the NPU."""

from dataclasses import asdict, replace

import attrs

from npuc.ir.pipeline import pipeline_text
from npuc.passes.flags import flag
from npuc.passes.lower_to_qnn import LowerToQnnPass
from npuc.passes.lowering.choices import FEW_ROWS, Choices

BASELINE = Choices(
    mask="add",
    scale="scores",
    projections="head",
    rope="halves",
    norm_pieces=1,
    logit_pieces=1,
    height=1,
)
"""The usual lowering by hand, which is ExecuTorch's."""
PREFILL = Choices()
DECODE = replace(PREFILL, attention="group", mask="add")


@attrs.frozen
class LoweringOptions:
    lowering: str = flag(
        "tuned",
        "how to write the graphs: as `npuc tune` found fastest, or the usual way, to compare with",
        choices=("tuned", "baseline"),
    )


def passes_for(decode: Choices, prefill: Choices) -> list[LowerToQnnPass]:
    few = [LowerToQnnPass(**asdict(decode), max_rows=FEW_ROWS)] if decode != prefill else []
    return [*few, LowerToQnnPass(**asdict(prefill))]


def lowering_passes(options: LoweringOptions) -> list[str]:
    choices = (BASELINE, BASELINE) if options.lowering == "baseline" else (DECODE, PREFILL)
    return [pipeline_text([each]) for each in passes_for(*choices)]


def prefill_shapes(options: LoweringOptions, chunk: int, context: int) -> list[str]:
    """The prefill steps to build, as `specialize` takes them.

    Beside the chunk at full context: one for a short prompt, which reads no cache, and chunks of
    twice the rows at half and at full context, which read the weights half as often.
    """
    shapes = [(chunk, context)]
    if options.lowering == "tuned":
        shapes.append((chunk, chunk))
        if 4 * chunk <= context and 2 * chunk <= 256:
            shapes += [(2 * chunk, context // 2), (2 * chunk, context)]
    return [f"{rows}x{length}" for rows, length in dict.fromkeys(shapes)]
