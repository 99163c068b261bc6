"""Everything that decides what a compile makes."""

from __future__ import annotations

from typing import Any, Literal

import attrs

from npuc.dialects.step.lookahead import LookaheadOptions, LookaheadShape
from npuc.ir.diagnostics import InputError
from npuc.ir.options import as_text, option, sort_options
from npuc.passes.stages.adapters import AdapterOptions
from npuc.passes.stages.lowering import LoweringOptions, prefill_shapes
from npuc.passes.stages.placement import PlacementOptions
from npuc.passes.stages.quantization import QuantizationOptions
from npuc.passes.stages.target import TargetStages
from npuc.passes.steps.bind_kv_cache import LONGEST_CONTEXT
from npuc.passes.steps.shard_sizes import USUAL_GIGABYTES
from npuc.passes.steps.specialize import MOST_ROWS, text_lengths
from npuc.targets.modes import MODES, USUAL_MODE, Mode, ModeName
from npuc.targets.parts import part
from npuc.targets.socs import Soc, find_soc

_DEFAULT_CHUNK = 128
_DEFAULT_VERIFY_ROWS = 16
_DEFAULT_UNIVERSAL_ROWS = 32
# Each graph costs the vendor's compiler as much time and memory as the first.
_LARGE_MODEL = 10**9
_TRIAL_CONTEXT = 512
_ROWS_BEFORE_SPEECH = 8
_MOST_RUNGS = 8


@attrs.frozen(kw_only=True)
class CompileOptions(LookaheadOptions):
    """Each field, and each field of the stages' options, is a flag of `npuc compile`."""

    soc: str | None = option(
        None, "the chip, such as SM8650 or 8gen3; see `npuc socs`", metavar="SOC"
    )
    mode: ModeName = option(USUAL_MODE, "where prefill and decode run")
    context: int = option(
        1024,
        "the most tokens in a prompt and its reply",
        metavar="N",
        least=2,
        most=LONGEST_CONTEXT,
    )
    chunk: int | None = option(
        None, "tokens in a prefill step (default 128)", metavar="N", least=1, most=MOST_ROWS
    )
    extra_graphs: bool | None = option(
        None,
        "build the graphs that only make a phone faster: rungs, more prefill shapes, and a verify "
        "step (default: those that pay for the model's size)",
    )
    rung: tuple[int, ...] = option(
        (),
        "also build the steps for this shorter context, which a short text then runs faster on "
        "(default: those that pay; give the context itself for none)",
        metavar="N",
    )
    length: tuple[int, ...] = option(
        (),
        "for an embedder or a reranker, build a step for texts of up to this many tokens, beside "
        "the one for its longest (default: 32, 128, 256, 512 and so on)",
        metavar="N",
    )
    one_graph: bool | None = option(
        None,
        "let one graph of --chunk rows (default 32) read prompts, decode and check drafts, so that "
        "the weights are held once without sharing (default: on HTP v68 and v69, above 32 MB)",
    )
    verify_rows: int | None = option(
        None,
        "rows in the step that checks drafts; 0 for none (default 16, or 4 with a large state)",
        metavar="N",
        least=0,
        most=MOST_ROWS,
    )
    runtime: Literal["npuc", "genie"] = option("npuc", "what will run it on the phone")
    max_shard_size: str | None = option(
        None,
        "the most weights in one context binary, such as 500MB",
        metavar="SIZE",
        converter=as_text,
    )
    share_weights: bool | None = option(
        None,
        "store weights once for all the graphs in a binary, which a phone can load but the "
        "emulator cannot (default: above 32 MB, from HTP v73 on)",
    )
    optimization_level: Literal[1, 2, 3] | None = option(
        None,
        "how hard Qualcomm's compiler works to make the graphs fast on a phone (default 3; 1 for a "
        "model that is compiled only to run on the twin)",
    )
    vtcm: int | None = option(
        None,
        "the NPU's fast memory that a graph may use (default: all that the SoC has)",
        metavar="MB",
        least=1,
    )
    is_large: bool = False
    """It gets no extra prefill shapes, which gain it the least. `for_model` decides."""
    has_draft_model: bool = False
    """It gets a verify step, whatever its size."""
    reads_whole_texts: bool = False
    """Its steps are those of `length` alone. `for_whole_texts` decides."""
    may_lengthen: bool = False
    """The context is only the default, so a model whose images are long may take a longer one."""
    shard_gigabytes: int = USUAL_GIGABYTES
    """The host's memory that finalizing one shard may take."""
    quantization: QuantizationOptions = attrs.Factory(QuantizationOptions)
    placement: PlacementOptions = attrs.Factory(PlacementOptions)
    lowering: LoweringOptions = attrs.Factory(LoweringOptions)
    adapters: AdapterOptions = attrs.Factory(AdapterOptions)

    def __attrs_post_init__(self) -> None:
        if self.soc is not None:
            find_soc(self.soc)
        if self.runtime == "genie" and self.phases != MODES["hybrid"]:
            raise InputError(f"Genie runs only --mode hybrid, not {self.mode}")
        for target in self.targets:
            target.check()
        if self.one_graph and (obstacle := self._obstacle_to_one_graph):
            raise InputError(f"--one-graph contradicts {obstacle}")
        if self.chunk is not None and self.chunk > self.context:
            raise InputError(f"--chunk {self.chunk} is more than --context {self.context}")
        if self.given_shape and not self.phases.looks_ahead:
            raise InputError(f"--{next(iter(self.given_shape))} needs --mode lookahead")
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
        if any(not 1 <= length <= MOST_ROWS for length in self.length):
            raise InputError(f"--length must be from 1 to {MOST_ROWS}")
        self._check_rungs()

    def _check_rungs(self) -> None:
        if len(self.rung) > _MOST_RUNGS:
            raise InputError(f"there can be at most {_MOST_RUNGS} rungs, not {len(self.rung)}")
        for rung in self.rung:
            if rung != self.context and not self.rows_at_every_rung < rung < self.context:
                raise InputError(
                    f"--rung {rung} must be more than a step's {self.rows_at_every_rung} rows, "
                    f"and at most --context {self.context}"
                )

    @staticmethod
    def from_flags(**flags: Any) -> CompileOptions:
        """The options from one flat list, in which the stages' fields stand beside these."""
        own, *others = sort_options(flags, "compile option", *OPTION_CLASSES)
        stages = {n: kind(**each) for (n, kind), each in zip(_STAGES.items(), others, strict=True)}
        options = CompileOptions(**own, **stages, may_lengthen="context" not in own)
        for name in options.phases.targets:
            options = options._stages_of(name).settled()
        return options

    @property
    def phases(self) -> Mode:
        return MODES[self.mode]

    @property
    def targets(self) -> list[TargetStages]:
        return [self._stages_of(name) for name in self.phases.targets]

    @property
    def prefiller(self) -> TargetStages:
        """The target that reads prompts, and so lays out the cache."""
        return self._stages_of(self.phases.prefill)

    @property
    def decoder(self) -> TargetStages:
        return self._stages_of(self.phases.decode)

    def _stages_of(self, target: str) -> TargetStages:
        stages: TargetStages = part(target, "passes", "stages").Stages(self)
        return stages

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
    def universal_rows(self) -> int:
        """The rows of the only graph, under `one_graph`."""
        drafts = self.verify_rows or (self.lookahead.graph_rows if self.lookahead else 0)
        return max(self.chunk or min(_DEFAULT_UNIVERSAL_ROWS, self.context), drafts)

    @property
    def rows_at_every_rung(self) -> int:
        return self.universal_rows if self.one_graph else max(self.chunk_rows, self.draft_rows)

    @property
    def wants_rungs(self) -> bool:
        """Whether they are still to be chosen."""
        is_tuned = self.lowering.lowering == "tuned"
        return not self.rung and self._has_extra_graphs and is_tuned

    def on_every_rung(self, rows: int) -> tuple[str, ...]:
        """The shapes of a step, as `specialize` takes them."""
        return (str(rows), *(f"{rows}x{rung}" for rung in self._rungs))

    @property
    def prefill_shapes(self) -> tuple[str, ...]:
        if self.is_large or not self._has_extra_graphs:
            return tuple(f"{self.chunk_rows}x{each}" for each in (self.context, *self._rungs))
        return tuple(prefill_shapes(self.lowering, self.chunk_rows, self.context, self._rungs))

    @property
    def npu_shapes(self) -> tuple[str, ...]:
        """Those of all the steps that have graphs in a binary."""
        if self.reads_whole_texts:
            return tuple(map(str, self.length))
        if self.one_graph:
            return self.on_every_rung(self.universal_rows)
        decoding = () if self.phases.is_split else {1, max(1, self.draft_rows)}
        return (*self.prefill_shapes, *(s for rows in decoding for s in self.on_every_rung(rows)))

    @property
    def has_head_graph(self) -> bool:
        """Genie and the baseline take every row's logits, and the CPU picks its rows itself."""
        is_plain = self.runtime == "genie" or self.lowering.lowering == "baseline"
        return self.prefiller.has_fixed_shapes and not is_plain

    @property
    def lookahead(self) -> LookaheadShape | None:
        return LookaheadShape(**self.given_shape) if self.phases.looks_ahead else None

    @property
    def draft_rows(self) -> int:
        """The rows of the verify step, or 0 if there is none."""
        if self.verify_rows is not None:
            return self.verify_rows
        if self.lookahead:
            return self.lookahead.graph_rows
        wanted = self.has_draft_model or self._has_extra_graphs or not self.decoder.has_fixed_shapes
        return min(_DEFAULT_VERIFY_ROWS, self.context // 2) if wanted else 0

    @property
    def graphs_in_a_binary(self) -> int:
        return len(self.npu_shapes)

    def for_whole_texts(self, parameters: int, longest: int | None) -> CompileOptions:
        """For a model that embeds or scores texts of up to so many tokens, and generates none."""
        idle = {
            f"--mode {self.mode}": self.phases.is_split or self.phases.looks_ahead,
            "--runtime genie": self.runtime == "genie",
            "--chunk": self.chunk,
            "--rung": self.rung,
            "--adapter-rank": self.adapters.adapter_rank,
            "--verify-rows": self.verify_rows,
            "--draft": self.has_draft_model,
        }
        if name := next((name for name, is_given in idle.items() if is_given), None):
            message = f"{name} is for a model that generates text, and this one embeds or scores it"
            raise InputError(message, help="leave it out; --length chooses this model's steps")
        context, asked = max(2, min(self.context, longest or self.context)), self.length
        if not asked and (self.one_graph or not self._has_extra_graphs):
            asked = (context,)
        elif not asked and self.prefiller.copies_weights(parameters) and not self.extra_graphs:
            asked = (_DEFAULT_CHUNK,)
        lengths = tuple(text_lengths(context, asked))
        return attrs.evolve(
            self, context=context, length=lengths, verify_rows=0, reads_whole_texts=True
        )

    def for_speech(self, longest: int) -> CompileOptions:
        """For a model that writes up to so many tokens of a transcript, after a prompt of a few."""
        idle = {
            f"--mode {self.mode}": self.phases.is_split or self.phases.looks_ahead,
            "--runtime genie": self.runtime == "genie",
            "--adapter-rank": self.adapters.adapter_rank,
            "--verify-rows": self.verify_rows,
            "--draft": self.has_draft_model,
        }
        if name := next((name for name, is_given in idle.items() if is_given), None):
            raise InputError(f"{name} is not for a model of speech", help="leave it out")
        context, extra_graphs = min(self.context, longest), bool(self.extra_graphs)
        chunk = self.chunk or min(_ROWS_BEFORE_SPEECH, context)
        return attrs.evolve(
            self, context=context, chunk=chunk, verify_rows=0, extra_graphs=extra_graphs
        )

    def for_whole_views(self, tokens: int) -> CompileOptions:
        """For a model whose prompts hold runs of so many tokens that one step must take."""
        if (self.chunk or self.context) < tokens:
            flag = f"--chunk {self.chunk}" if self.chunk else f"--context {self.context}"
            message = (
                f"an image's {tokens} tokens attend to one another, and {flag} would part them"
            )
            raise InputError(message, help=f"make it {tokens} or more, or add --text-only")
        # A graph of so many rows would make decoding slow, were it the only one.
        is_long = tokens > self.universal_rows and self.one_graph is None
        rows = self.universal_rows if self.one_graph else self.chunk_rows
        chunk = tokens if tokens > rows else self.chunk
        return attrs.evolve(self, chunk=chunk, one_graph=False if is_long else self.one_graph)

    def for_model(self, parameters: int) -> CompileOptions:
        """With the defaults that depend on the model's size."""
        if self.length:
            message = "--length is for an embedder or a reranker, and this model generates text"
            raise InputError(message, help="use --context and --rung")
        options, is_copied = self, self.prefiller.copies_weights(parameters)
        if self.one_graph is None and is_copied and not self._obstacle_to_one_graph:
            options = attrs.evolve(options, one_graph=True)
        if self.extra_graphs is not None or options.one_graph:
            return options
        is_large = parameters >= _LARGE_MODEL
        if is_copied or (is_large and self.context <= _TRIAL_CONTEXT):
            return attrs.evolve(options, extra_graphs=False)
        return attrs.evolve(options, is_large=is_large)

    @property
    def _obstacle_to_one_graph(self) -> str | None:
        obstacles = {
            f"--mode {self.mode}": not self.decoder.has_fixed_shapes,
            "--runtime genie": self.runtime == "genie",
            "--extra-graphs": self.extra_graphs,
            "--lowering baseline": self.lowering.lowering == "baseline",
        }
        return next((name for name, is_given in obstacles.items() if is_given), None)

    @property
    def _rungs(self) -> list[int]:
        return sorted(set(self.rung) - {self.context})

    @property
    def _has_extra_graphs(self) -> bool:
        is_wanted = self.extra_graphs is not False and self.runtime != "genie"
        return is_wanted and self.prefiller.has_fixed_shapes


_STAGES: dict[str, type] = {
    "quantization": QuantizationOptions,
    "placement": PlacementOptions,
    "lowering": LoweringOptions,
    "adapters": AdapterOptions,
}
OPTION_CLASSES = (CompileOptions, *_STAGES.values())
