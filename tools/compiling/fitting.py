"""The defaults that depend on the model and on the host: drafts, rungs and shards."""

import bisect

import attrs

from npuc.importers.config import ModelConfig
from npuc.importers.media import audio
from npuc.ir import remarks
from npuc.passes.options import CompileOptions
from npuc.passes.steps.shard_sizes import USUAL_GIGABYTES
from npuc.tools.compiling.jobs import JobOptions
from npuc.tools.compiling.plan import cache_of, cut_of

_FEW_SHARDS = 4
"""Unasked, a compile takes more than the usual memory only to come down to this many."""
_OWN_GIGABYTES = 2
_FEW_DRAFT_ROWS = 4


def fitted(config: ModelConfig, options: CompileOptions, host: JobOptions) -> CompileOptions:
    if not config.entry.generates:
        return options.for_whole_texts(config.parameters, config.entry.tokens.longest)
    if audio.port_in(config.other_entries()):
        options = options.for_speech(config.longest_context)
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
    weights = config.parameters // (2 if options.quantization.recipe.has_4_bit_weights else 1)
    found = options.prefiller.ladders(weights, lambda tokens: cache_of(ops, options, tokens))
    found = [rungs for rungs in found if rungs[0] > options.rows_at_every_rung]
    if not options.one_graph:
        return found
    # Here each rung is one more copy of the weights. Together they may be as large as the cache.
    return [rungs for rungs in found if len(rungs) * weights <= cache_of(ops, options)]
