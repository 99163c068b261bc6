"""The HTP's part in a compile."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs

from npuc.ir import remarks
from npuc.ir.diagnostics import InputError
from npuc.ir.pipeline import pass_text
from npuc.passes.htp.ladder import ladders
from npuc.passes.htp.set_target import WORTH_SHARING, shares_weights
from npuc.passes.htp.tuning import lowering_passes
from npuc.passes.stages import quantization
from npuc.passes.stages.target import TargetStages
from npuc.passes.steps.shard_sizes import USUAL_GIGABYTES
from npuc.targets.htp import limits
from npuc.targets.htp.versions import check_compiler

if TYPE_CHECKING:
    from npuc.passes.options import CompileOptions

_ROWS_IN_TILES = 128


class Stages(TargetStages):
    has_fixed_shapes = True
    state_bytes = 2
    factor_bytes = 1
    narrow_weights = "w4a16"

    def check(self) -> None:
        options = self.options
        if options.soc is not None:
            limits.with_vtcm(options.chip, options.vtcm)
        if options.runtime != "genie":
            return
        if options.placement.pin or options.placement.attention_on == "cpu":
            raise InputError("Genie runs everything on the NPU, so ops cannot be placed on the CPU")
        if options.rung:
            raise InputError("--rung has no use with --runtime genie")
        if options.adapters.adapter_rank:
            raise InputError("Genie cannot switch npuc's adapters", help="merge one, with --lora")

    def check_host(self) -> None:
        if self.options.soc:
            check_compiler(self.options.chip)

    def settled(self) -> CompileOptions:
        """`w4a16` names the usual 4 bits, which are in blocks only where a chip runs those."""
        options, recipe = self.options, self.options.quantization
        if self._runs_blocks or (recipe.quant or "").lower() != "w4a16":
            return options
        remarks.warn(
            f"{options.chip} has no weights in blocks (LPBQ), so w4a16 means w4a16-pc for it",
            help="that is less accurate; a recipe file can give w8a16 to some modules",
        )
        return attrs.evolve(options, quantization=attrs.evolve(recipe, quant="w4a16-pc"))

    @property
    def _runs_blocks(self) -> bool:
        return self.options.soc is None or self.options.chip.arch >= limits.FIRST_WITH_BLOCKS

    @property
    def cache_bits(self) -> int:
        return self.options.quantization.cache_bits

    @property
    def compensates(self) -> bool:
        return self.options.quantization.compensates

    def copies_weights(self, parameters: int) -> bool:
        options = self.options
        if options.soc is None or parameters <= WORTH_SHARING:
            return False
        return not (options.share_weights or shares_weights(None, parameters, options.chip))

    def ladders(self, weights: int, cache: Callable[[int], int]) -> list[tuple[int, ...]]:
        return ladders(self.options.context, weights, cache)

    def rewrites(self) -> list[str]:
        options, adapted = self.options, bool(self.options.adapters.adapter_rank)
        return quantization.rewrites(
            options.quantization, options.context, self._runs_blocks, adapted
        )

    def rounding(self) -> list[str]:
        options = self.options
        # Genie gives every layer's cache one type.
        widens = options.chip.arch >= quantization.FIRST_WITH_WIDE_CACHE
        widens &= options.runtime != "genie"
        samples = options.adapters.adapter_sample if options.adapters.adapter_rank else None
        passes = quantization.rounding(options.quantization, options.context, widens, samples)
        return [*self._if_attention_moves("split-bias"), *options.adapters.room("npu"), *passes]

    def cache(self) -> list[str]:
        """The cache takes the quantized types. Shards are cut once, for all the steps."""
        options, graphs = self.options, self.options.graphs_in_a_binary
        memory = None if options.shard_gigabytes == USUAL_GIGABYTES else options.shard_gigabytes
        return [
            pass_text("bind-kv-cache", context=options.context),
            pass_text("shard", max_size=options.max_shard_size, graphs=graphs, gigabytes=memory),
        ]

    @property
    def tile(self) -> int | None:
        return _ROWS_IN_TILES if self.options.lowering.lowering == "tuned" else None

    def placement(self) -> list[str]:
        soc, given = self.options.chip.name, self.options.placement
        partition = pass_text(
            "partition", soc=soc, pin=given.pin or None, strict=given.strict or None
        )
        return [*self._if_attention_moves("split-attention"), partition, "fix-masks"]

    def _if_attention_moves(self, name: str) -> list[str]:
        return [name] if self.options.placement.attention_on == "cpu" else []

    def lowering(self) -> list[str]:
        options, soc = self.options, self.options.chip
        decodes = not (options.phases.is_split or options.reads_whole_texts or options.one_graph)
        shares = decodes and shares_weights(options.share_weights, WORTH_SHARING + 1, soc)
        return [
            *lowering_passes(options.lowering, soc, options.reads_whole_texts, shares),
            pass_text("legalize", soc=soc.name, vtcm=options.vtcm),
            pass_text(
                "set-target",
                soc=soc.name,
                share_weights=options.share_weights,
                runtime=options.runtime,
                vtcm=options.vtcm,
                optimization_level=options.optimization_level,
            ),
        ]
