"""The compile pipeline, from top to bottom."""

import attrs

from npuc.ir.pipeline import pass_text
from npuc.ir.plugins import NamedPipeline
from npuc.passes.options import CompileOptions
from npuc.passes.stages import lowering, quantization


def compile_pipeline(options: CompileOptions) -> str:
    """From an imported model to what `npuc emit` takes.

    Whatever depends on the SoC comes as late as it can, so that several SoCs share the rest.
    """
    return ",".join(
        [
            *_float_rewrites(),
            # One function, with its rows open: every step gets the same weights and ranges.
            *quantization.rewrites(options.quantization),
            *quantization.rounding(options.quantization),
            *_steps(options),
            *_graphs(options),
        ]
    )


def _float_rewrites() -> list[str]:
    # Plugins' ops and spelled-out norms become the ops that later passes know.
    return ["expand-ops", "fuse-rmsnorm", "name-tensors"]


def _steps(options: CompileOptions) -> list[str]:
    """The cache takes the quantized types, and then each kind of step gets its static shape."""
    chunk, context = options.chunk_rows, options.context
    # Genie expects every row's logits from the graph that it prefills with.
    whole_graphs = options.runtime == "genie" or options.lowering.lowering == "baseline"
    shapes = lowering.prefill_shapes(options.lowering, chunk, context)
    specialize = pass_text(
        "specialize",
        prefill=(str(chunk),) if options.runtime == "genie" else tuple(shapes),
        decode=("1",),
        verify=(str(options.draft_rows),) if options.draft_rows > 1 else None,
        head_rows=None if whole_graphs else 1,
    )
    shape = options.lookahead
    return [
        pass_text("bind-kv-cache", context=context),
        pass_text("shard", max_size=options.max_shard_size),
        "name-tensors",
        specialize,
        *([pass_text("set-lookahead", **attrs.asdict(shape))] if shape else []),
    ]


def _graphs(options: CompileOptions) -> list[str]:
    """Graphs get their outside shapes before lowering, which sees through the reshapes."""
    return [
        "outline",
        "assign-io",
        "clean-up",
        *lowering.lowering_passes(options.lowering),
        pass_text("set-target", soc=options.chip.name, share_weights=options.share_weights),
    ]


def _default(
    soc: str | None = None,
    mode: str = "hybrid",
    quant: str | None = None,
    context: int = 1024,
    chunk: int | None = None,
) -> str:
    """All that `npuc compile` runs between import and emit.

    For its other options, take the text from `npuc compile --print-pipeline`.
    """
    options = CompileOptions.from_flags(
        soc=soc, mode=mode, quant=quant, context=context, chunk=chunk
    )
    return compile_pipeline(options)


COMPILE = NamedPipeline("compile", _default)
