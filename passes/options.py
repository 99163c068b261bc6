"""Everything that decides what a compile makes."""

from __future__ import annotations

from typing import Any

import attrs

from npuc.dialects.step.lookahead import LookaheadShape
from npuc.ir.diagnostics import InputError, unknown_name
from npuc.passes.flags import flag, flags_of
from npuc.passes.stages.lowering import LoweringOptions, prefill_shapes
from npuc.passes.stages.placement import PlacementOptions
from npuc.passes.stages.quantization import QuantizationOptions
from npuc.passes.steps.bind_kv_cache import LONGEST_CONTEXT
from npuc.passes.steps.specialize import MOST_ROWS
from npuc.targets.htp.socs import Soc, find_soc

MODES = ("hybrid", "npu-prefill", "cpu", "lookahead")
_DEFAULT_CHUNK = 128
_DEFAULT_VERIFY_ROWS = 16
# Each graph costs the vendor's compiler as much time and memory as the first.
_TOO_LARGE_FOR_EXTRA_GRAPHS = 10**9


@attrs.frozen(kw_only=True)
class CompileOptions:
    """Each field, and each field of the stages' options, is a flag of `npuc compile`."""

    soc: str | None = flag(None, "the chip, such as SM8650 or 8gen3; see `npuc socs`")
    mode: str = flag("hybrid", "where prefill and decode run", choices=MODES)
    context: int = flag(
        1024,
        "the most tokens in a prompt and its reply",
        metavar="N",
        least=2,
        most=LONGEST_CONTEXT,
    )
    chunk: int | None = flag(
        None, "tokens in a prefill step (default 128)", metavar="N", least=1, most=MOST_ROWS
    )
    extra_graphs: bool | None = flag(
        None,
        "build the graphs that only make a phone faster: more prefill shapes, and a verify step "
        "(default: for models under 1B parameters)",
    )
    verify_rows: int | None = flag(
        None,
        "rows in the step that checks drafts; 0 for none (default 16)",
        metavar="N",
        least=0,
        most=MOST_ROWS,
    )
    ngram: int | None = flag(None, "lookahead: tokens in a guess (default 3)", metavar="N")
    window: int | None = flag(None, "lookahead: guesses grown at once (default 2)", metavar="N")
    gcap: int | None = flag(None, "lookahead: guesses checked at once (default 2)", metavar="N")
    runtime: str = flag("npuc", "what will run it on the phone", choices=("npuc", "genie"))
    max_shard_size: str | None = flag(
        None, "the most weights in one context binary, such as 500MB", metavar="SIZE"
    )
    share_weights: bool | None = flag(
        None,
        "store weights once for all the graphs in a binary, which a phone can load but the "
        "emulator cannot (default: above 32 MB)",
    )
    quantization: QuantizationOptions = attrs.Factory(QuantizationOptions)
    placement: PlacementOptions = attrs.Factory(PlacementOptions)
    lowering: LoweringOptions = attrs.Factory(LoweringOptions)

    def __attrs_post_init__(self) -> None:
        if self.soc is not None:
            find_soc(self.soc)
        if self.chunk is not None and self.chunk > self.context:
            raise InputError(f"--chunk {self.chunk} is more than --context {self.context}")
        if self.runtime == "genie" and self.mode != "hybrid":
            raise InputError(f"Genie runs only --mode hybrid, not {self.mode}")
        if self.runtime == "genie" and (self.placement.pin or self.placement.attention_on == "cpu"):
            raise InputError("Genie runs everything on the NPU, so ops cannot be placed on the CPU")
        self.placement.check(self.mode, self.quantization.quant)
        if self.mode != "lookahead" and self._lookahead_settings:
            raise InputError(f"--{next(iter(self._lookahead_settings))} needs --mode lookahead")
        if (
            (shape := self.lookahead)
            and self.verify_rows is not None
            and self.verify_rows < shape.rows
        ):
            raise InputError(
                f"lookahead needs {shape} rows, but --verify-rows is {self.verify_rows}"
            )
        if self.draft_rows >= self.context:
            raise InputError(
                f"a step that checks {self.draft_rows} rows does not fit --context {self.context}"
            )

    @staticmethod
    def from_flags(**flags: Any) -> CompileOptions:
        """The options from one flat list, in which the stages' fields stand beside these."""
        known = {name for kind in OPTION_CLASSES for name in flags_of(kind)}
        for name in flags.keys() - known:
            raise unknown_name("compile option", name, known)

        def of(kind: type) -> dict[str, Any]:
            return {name: flags[name] for name in flags_of(kind) if name in flags}

        stages = {name: kind(**of(kind)) for name, kind in _STAGES.items()}
        return CompileOptions(**of(CompileOptions), **stages)

    @property
    def chip(self) -> Soc:
        if self.soc is None:
            raise InputError(
                f"--mode {self.mode} needs to know the SoC",
                help="add, say, --soc SM8650 (`npuc socs` lists them), or use --mode cpu",
            )
        return find_soc(self.soc)

    @property
    def chunk_rows(self) -> int:
        # Genie takes prompts of at most context - chunk + 1 tokens.
        room = self.context // 2 if self.runtime == "genie" else self.context
        return self.chunk or min(_DEFAULT_CHUNK, room)

    @property
    def prefill_shapes(self) -> tuple[str, ...]:
        if self.mode == "cpu" or not self._has_extra_graphs:
            return (f"{self.chunk_rows}x{self.context}",)
        return tuple(prefill_shapes(self.lowering, self.chunk_rows, self.context))

    @property
    def has_head_graph(self) -> bool:
        """Genie and the baseline take every row's logits, and the CPU picks its rows itself."""
        return (
            self.mode != "cpu" and self.runtime != "genie" and self.lowering.lowering != "baseline"
        )

    @property
    def lookahead(self) -> LookaheadShape | None:
        return LookaheadShape(**self._lookahead_settings) if self.mode == "lookahead" else None

    @property
    def draft_rows(self) -> int:
        """The rows of the verify step, or 0 if there is none."""
        if self.verify_rows is not None:
            return self.verify_rows
        if self.lookahead:
            return self.lookahead.graph_rows
        # A step on the CPU takes no time to build.
        wanted = self._has_extra_graphs or self.mode in ("cpu", "npu-prefill")
        return min(_DEFAULT_VERIFY_ROWS, self.context // 2) if wanted else 0

    @property
    def graphs_in_a_binary(self) -> int:
        decoding = 0 if self.mode == "npu-prefill" else 1 + (self.draft_rows > 1)
        return len(self.prefill_shapes) + decoding

    def for_model(self, parameters: int) -> CompileOptions:
        """With the defaults that depend on the model's size."""
        if self.extra_graphs is None and parameters >= _TOO_LARGE_FOR_EXTRA_GRAPHS:
            return attrs.evolve(self, extra_graphs=False)
        return self

    @property
    def _has_extra_graphs(self) -> bool:
        return self.extra_graphs is not False and self.runtime != "genie"

    @property
    def _lookahead_settings(self) -> dict[str, int]:
        values = {"ngram": self.ngram, "window": self.window, "gcap": self.gcap}
        return {name: value for name, value in values.items() if value is not None}


_STAGES: dict[str, type] = {
    "quantization": QuantizationOptions,
    "placement": PlacementOptions,
    "lowering": LoweringOptions,
}
OPTION_CLASSES = (CompileOptions, *_STAGES.values())
