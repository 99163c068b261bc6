"""The compile pipeline, from top to bottom."""

from typing import Any

import attrs

from npuc.ir.pipeline import pass_text
from npuc.ir.plugins import NamedPipeline
from npuc.passes.options import CompileOptions
from npuc.passes.stages import lowering, placement, quantization
from npuc.passes.stages.quantization import FIRST_WITH_WIDE_CACHE
from npuc.passes.steps.shard_sizes import USUAL_GIGABYTES


def compile_pipeline(options: CompileOptions) -> str:
    """From an imported model to what `npuc emit` takes.

    Whatever depends on the SoC comes as late as it can, so that several SoCs share the rest.
    """
    stages = (_float_rewrites, _quantization, _cache, _steps, _graphs, _npu_lowering)
    return ",".join(step for stage in stages for step in stage(options))


def _float_rewrites(options: CompileOptions) -> list[str]:
    """Plugins' ops and spelled-out norms become the ops that later passes know."""
    fit = pass_text("fit-context", context=options.context)
    return [fit, "expand-ops", "fuse-rmsnorm", "name-tensors"]


def _quantization(options: CompileOptions) -> list[str]:
    """On one function with open rows, so that every step gets the same weights and ranges."""
    recipe = options.quantization
    for_cpu = placement.before_rounding(options.placement, options.mode, recipe)
    if options.mode == "cpu":
        return for_cpu
    # The CPU's copy is taken after the rewrites, so that it reads the NPU's cache as it is.
    kept = placement.before_rewrites(options.placement, options.mode)
    rewrites = quantization.rewrites(recipe, options.context, options.has_blocks)
    # Genie gives every layer's cache one type.
    widens = options.chip.arch >= FIRST_WITH_WIDE_CACHE and options.runtime != "genie"
    return [*kept, *rewrites, *for_cpu, *quantization.rounding(recipe, options.context, widens)]


def _cache(options: CompileOptions) -> list[str]:
    """The cache takes the quantized types. Shards are cut once, for all the steps."""
    if options.mode == "cpu":
        return [pass_text("bind-kv-cache", context=options.context, float_type="f16")]
    memory = None if options.shard_gigabytes == USUAL_GIGABYTES else options.shard_gigabytes
    graphs = options.graphs_in_a_binary
    return [
        pass_text("bind-kv-cache", context=options.context),
        pass_text("shard", max_size=options.max_shard_size, graphs=graphs, gigabytes=memory),
    ]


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
    lengths = {"encode": tuple(map(str, options.length)) or None}
    if options.reads_whole_texts:
        clones = [{}]
    elif options.one_graph:
        clones = [{"universal": options.on_every_rung(options.universal_rows)}]
    elif options.mode == "npu-prefill":
        # The CPU reads only the entries that are there, so it needs no rungs.
        decode |= {"decode": ("1",), "verify": verify and verify[:1]}
        clones = [{"function": placement.CPU_FUNCTION, **decode}, prefill]
    else:
        clones = [{**prefill, **decode}]
    shape = options.lookahead
    return [
        "name-tensors",
        *(pass_text("specialize", **settings, **lengths) for settings in clones),
        *([pass_text("set-lookahead", **attrs.asdict(shape))] if shape else []),
    ]


def _graphs(options: CompileOptions) -> list[str]:
    """Graphs get their outside shapes before lowering, which sees through the reshapes."""
    soc = None if options.mode == "cpu" else options.chip.name
    return [
        *placement.placement(options.placement, options.mode, soc),
        *placement.before_outline(),
        "outline",
        "assign-io",
        "clean-up",
        *placement.cpu_lowering(),
    ]


def _npu_lowering(options: CompileOptions) -> list[str]:
    if options.mode == "cpu":
        return []
    return [
        *lowering.lowering_passes(options.lowering, options.chip),
        pass_text("legalize", soc=options.chip.name, vtcm=options.vtcm),
        pass_text(
            "set-target",
            soc=options.chip.name,
            share_weights=options.share_weights,
            runtime=options.runtime,
            vtcm=options.vtcm,
        ),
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
