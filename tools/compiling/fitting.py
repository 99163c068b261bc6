"""The defaults that depend on the model and on the host: drafts, rungs and shards."""

import bisect

import attrs

from npuc.dialects.llm.mixtures import idle_weights, mixtures_in
from npuc.importers.config import ModelConfig
from npuc.importers.decoder import DecoderConfig
from npuc.importers.media import audio
from npuc.importers.towers import Tower
from npuc.ir import remarks
from npuc.ir.diagnostics import InputError
from npuc.passes.options import CompileOptions
from npuc.passes.stages.quantization import FIRST_WITH_WIDE_CACHE
from npuc.passes.steps.shard_sizes import USUAL_GIGABYTES
from npuc.tools.compiling.jobs import JobOptions
from npuc.tools.compiling.plan import cache_of, cut_of

_FEW_SHARDS = 4
"""Unasked, a compile takes more than the usual memory only to come down to this many."""
_OWN_GIGABYTES = 2
_FEW_DRAFT_ROWS = 4
_BESIDE_AN_IMAGE = 512  # tokens of its marks, a question and an answer


def fitted(config: ModelConfig, options: CompileOptions, host: JobOptions) -> CompileOptions:
    if not config.entry.generates:
        return options.for_whole_texts(config.parameters, config.entry.tokens.longest)
    if isinstance(config, DecoderConfig) and config.tower:
        return _with_images(config, config.tower, options, host)
    if audio.port_in(config.other_entries()):
        options = options.for_speech(config.longest_context)
    if mixtures_in(config.function().body.ops):
        options = _for_experts(options)
    options = options.for_model(config.parameters)
    if not options.prefiller.has_fixed_shapes:
        return options
    if options.verify_rows is None and _drafts_are_dear(config, options):
        options = attrs.evolve(options, verify_rows=_FEW_DRAFT_ROWS)
    most = host.memory_limit // 10**9 - _OWN_GIGABYTES
    most = max(most if host.max_memory or not host.cluster else 0, USUAL_GIGABYTES)

    counts: dict[tuple[int, int], int] = {}

    def shards(options: CompileOptions, gigabytes: int = most) -> int:
        if (key := (options.graphs_in_a_binary, gigabytes)) not in counts:
            with remarks.receiving(lambda _: None):
                sized = attrs.evolve(options, shard_gigabytes=gigabytes)
                counts[key] = len(cut_of(config.function(), sized))
        return counts[key]

    # Each graph in a binary takes the host's memory, so rungs can cost shards, and so calls.
    ladders_of = (attrs.evolve(options, rung=rungs) for rungs in _ladders(config, options))
    allowed = max(_FEW_SHARDS, shards(options))
    options = next((each for each in ladders_of if shards(each) <= allowed), options)
    wanted = max(shards(options), 1 if host.max_memory else _FEW_SHARDS)
    sizes = range(USUAL_GIGABYTES, most + 1)
    enough = bisect.bisect_left(sizes, True, key=lambda size: shards(options, size) <= wanted)
    return attrs.evolve(options, shard_gigabytes=sizes[enough])


def _for_experts(options: CompileOptions) -> CompileOptions:
    # A graph of many rows reads every expert, and takes long to build.
    extra_graphs, one_graph = bool(options.extra_graphs), bool(options.one_graph)
    options, asked = (
        attrs.evolve(options, extra_graphs=extra_graphs, one_graph=one_graph),
        options.quantization,
    )
    if not options.prefiller.has_fixed_shapes or asked.kv_bits or asked.recipe.kv_bits:
        return options
    # A narrow cache's noise sways the routers, which multiplies its harm.
    can_widen = options.soc is None or options.chip.arch >= FIRST_WITH_WIDE_CACHE
    return attrs.evolve(options, quantization=attrs.evolve(asked, kv_bits=16 if can_widen else 8))


def _with_images(
    config: DecoderConfig, tower: Tower, options: CompileOptions, host: JobOptions
) -> CompileOptions:
    """Text gets the steps that it would have with no tower, and so decodes as fast."""
    if tower.tokens_see_ahead:
        options = options.for_whole_views(tower.tokens)
    text, asked = config.without_images(), options.length
    if asked and tower.pixels.is_fixed:
        raise InputError("--length has no use for a tower of one size", help="leave it out")
    usual = fitted(text, options := attrs.evolve(options, length=()), host)
    needed = tower.MOST_VIEWS * tower.tokens + _BESIDE_AN_IMAGE
    context = min(1 << (needed - 1).bit_length(), config.longest_context)
    if options.may_lengthen and context > options.context:
        has_rungs = options.prefiller.has_fixed_shapes and usual.extra_graphs is not False
        is_free = has_rungs and not (usual.one_graph or options.rung)
        rungs = (*usual.rung, usual.context) if is_free else options.rung
        usual = fitted(text, attrs.evolve(options, context=context, rung=rungs), host)
    # A smaller view then pays for a smaller step, unless each step is a copy of the weights.
    is_lean = usual.extra_graphs is False or usual.prefiller.copies_weights(config.parameters)
    lengths = (max(1, tower.pixels.longest >> halvings) for halvings in range(1 if is_lean else 3))
    return attrs.evolve(usual, length=asked or tuple(lengths) * (not tower.pixels.is_fixed))


def _drafts_are_dear(config: ModelConfig, options: CompileOptions) -> bool:
    """Each row of a verify step rewrites all the recurrent state, which may dwarf the rest."""
    is_settled = options.lookahead or options.one_graph or not options.decoder.has_fixed_shapes
    if is_settled or options.draft_rows <= _FEW_DRAFT_ROWS:
        return False
    return 200 * cache_of(config.function().body.ops, options, tokens=0) > config.parameters


def _ladders(config: ModelConfig, options: CompileOptions) -> list[tuple[int, ...]]:
    if not options.wants_rungs:
        return []
    ops = list(config.function().body.ops)
    active = config.parameters - idle_weights(ops)
    weights = active // (2 if options.quantization.recipe.has_4_bit_weights else 1)
    found = options.prefiller.ladders(weights, lambda tokens: cache_of(ops, options, tokens))
    found = [rungs for rungs in found if rungs[0] > options.rows_at_every_rung]
    if not options.one_graph:
        return found
    # Here each rung is one more copy of the weights. Together they may be as large as the cache.
    return [rungs for rungs in found if len(rungs) * weights <= cache_of(ops, options)]
