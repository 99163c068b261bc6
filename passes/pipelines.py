"""The compile pipeline, from top to bottom."""

from typing import Any

import attrs

from npuc.ir.options import declared
from npuc.ir.pipeline import pass_text
from npuc.ir.plugins import NamedPipeline
from npuc.passes.options import CompileOptions

_DECLARED = declared(CompileOptions)

# Constants are folded last, since the other passes know ops by theirs.
RAISING = [
    "raise-norms",
    "raise-rope",
    "raise-activations",
    "fold-into-weights",
    "report-primitives",
]


def compile_pipeline(options: CompileOptions) -> str:
    """From an imported model to what `npuc emit` takes. Each target gives its own passes.

    Whatever depends on the SoC comes as late as it can, so that several SoCs share the rest.
    """
    targets = options.targets
    stages = [
        # A traced model's primitives, and plugins' ops, become the ops that later passes know.
        [pass_text("fit-context", context=options.context)],
        RAISING,
        ["expand-ops", "fuse-rmsnorm", "name-tensors"],
        # On one function with open rows, so that every step gets the same weights and ranges.
        *(target.as_imported() for target in targets),
        *(target.rewrites() for target in targets),
        *(target.rounding() for target in targets),
        options.prefiller.cache(),
        _steps(options),
        # The CPU comes last, to take what the others leave.
        *(target.placement() for target in reversed(targets)),
        # Graphs get their outside shapes before lowering, which sees through the reshapes.
        ["outline", "assign-io", "clean-up"],
        *(target.lowering() for target in targets),
    ]
    return ",".join(step for stage in stages for step in stage)


def _steps(options: CompileOptions) -> list[str]:
    prefill = {
        "prefill": options.prefill_shapes,
        "head_rows": 1 if options.has_head_graph else None,
    }
    verify = options.on_every_rung(options.draft_rows) if options.draft_rows > 1 else None
    one_layout = bool(verify) and options.runtime != "genie"
    decode = {
        "decode": options.on_every_rung(1),
        "verify": verify,
        "one_layout": one_layout or None,
    }
    clones: list[dict[str, Any]]
    lengths: dict[str, Any] = {"encode": tuple(map(str, options.length)) or None}
    lengths |= {"tile": options.prefiller.tile}
    if options.reads_whole_texts:
        clones = [{}]
    elif options.one_graph:
        clones = [{"universal": options.on_every_rung(options.universal_rows)}]
    elif options.phases.is_split:
        # The CPU reads only the entries that are there, so it needs no rungs.
        decode |= {"decode": ("1",), "verify": verify and verify[:1]}
        clones = [{**options.decoder.own_steps(), **decode}, prefill]
    else:
        clones = [{**prefill, **decode}]
    shape = options.lookahead
    return [
        "name-tensors",
        *(pass_text("specialize", **settings, **lengths) for settings in clones),
        *([pass_text("set-lookahead", **attrs.asdict(shape))] if shape else []),
    ]


def _default(
    soc: str | None = None,
    mode: str = _DECLARED["mode"].default,
    quant: str | None = None,
    context: int = _DECLARED["context"].default,
    chunk: int | None = None,
) -> str:
    """All that `npuc compile` runs between import and emit.

    For its other options, take the text from `npuc compile --print-pipeline`.
    """
    options = CompileOptions.from_flags(
        soc=soc, mode=mode, quant=quant, context=context, chunk=chunk
    )
    return compile_pipeline(options)


def _raise() -> str:
    """The passes that turn a traced model's primitives into the ops that later passes know."""
    return ",".join(RAISING)


COMPILE = NamedPipeline("compile", _default)
RAISE = NamedPipeline("raise", _raise)
