"""Which draft model a bundle gets, how coarse it is, and whether it pays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import attrs
from xdsl.dialects.builtin import ModuleOp, StringAttr

from npuc.dialects.llm.delta_rule import MOST_ROWS_IN_TURN
from npuc.importers import drafts
from npuc.importers.config import ModelConfig
from npuc.importers.contents import Checkpoint
from npuc.importers.hf.multimodal import ImageOptions
from npuc.importers.model import open_model
from npuc.ir import progress, remarks
from npuc.ir.diagnostics import InputError
from npuc.ir.options import as_text, flag_name, option
from npuc.passes.options import CompileOptions
from npuc.passes.stages.placement import CPU_FORMATS
from npuc.passes.stages.quantization import USUAL_SHARE
from npuc.runtime.decoding import Record, Request
from npuc.runtime.executors import open_npu
from npuc.runtime.library import Library
from npuc.runtime.planning import cheapest
from npuc.targets.bundle import settings
from npuc.targets.bundle.emitter import Unfinished
from npuc.targets.bundle.manifest import DRAFT, Bundle
from npuc.targets.htp.limits import count_sessions
from npuc.tools.compiling.fitting import fitted
from npuc.tools.compiling.jobs import JobOptions
from npuc.tools.compiling.plan import Plan, cache_of, make_plan
from npuc.tools.running.prompts import load_tokenizer

NO_DRAFT = "none"
OWN_HEAD = "the model's own prediction head"
_ROWS_ON_NPU = 8
_COMMON_TOKENS = 49_152
_LEAST_TRIMMED = 0.25
"""Of its weights. A head cut to the common tokens loses guesses, so it must save that much."""
_DEAR = 0.1
"""Of the large model's bytes. From there on, 4 bits save more time than they lose guesses."""
_QUESTIONS = ("How do I keep a houseplant alive?", "Explain how a rainbow forms.")
_TRIAL_TOKENS = 40
_LEAST_SPEED_UP = 1.05


@attrs.frozen
class DraftOptions:
    """A small model in the bundle, which guesses tokens for the large one to check."""

    draft: str | None = option(
        None,
        f"a small model of the same vocabulary, to guess tokens ahead with, or '{NO_DRAFT}' "
        "(default: the checkpoint's own prediction head, if it has one)",
        metavar="MODEL",
        converter=as_text,
    )
    draft_quant: str | None = option(
        None,
        "--quant for the draft model (default: 4 bits, unless it is small beside the model)",
        metavar="RECIPE",
        converter=as_text,
    )
    draft_tokens: int | None = option(
        None,
        "let the draft model guess only the first N tokens, which are the common ones (default: "
        f"{_COMMON_TOKENS} where the others are much of its work, or else all)",
        metavar="N",
        least=1,
    )

    @property
    def named(self) -> str | None:
        return None if (self.draft or NO_DRAFT).lower() == NO_DRAFT else self.draft

    def is_possible(self, config: ModelConfig | None, options: CompileOptions) -> bool:
        """Whether such a bundle gets a draft, if there is one. A named one is refused instead."""
        obstacle = _obstacle(config, options)
        if self.named and obstacle:
            raise InputError(f"--draft contradicts {obstacle[0]}", help=obstacle[1])
        return not obstacle and (self.draft is None or self.named is not None)

    def open(self, model: Checkpoint | None) -> Checkpoint | ModuleOp | None:
        if self.named:
            with as_draft():
                return open_model(self.named)
        try:
            return drafts.prediction_head(model) if model else None
        except InputError as error:
            message = f"{OWN_HEAD} is left out: {error.diagnostics[0].message}"
            remarks.warn(message, help=f"--draft {NO_DRAFT} does so without a word")
            return None

    def refuse_idle(self) -> None:
        """For a bundle that gets no draft."""
        for name in ("draft_quant", "draft_tokens"):
            if getattr(self, name) is not None:
                message = f"{flag_name(name)} has no use without a draft model"
                raise InputError(message, help="add --draft MODEL")

    def tokens_of(self, draft: ModelConfig) -> int:
        """How many it has logits for."""
        spared = (draft.vocabulary - _COMMON_TOKENS) * draft.width
        usual = _COMMON_TOKENS if spared > _LEAST_TRIMMED * _streamed(draft) else draft.vocabulary
        return min(self.draft_tokens or usual, draft.vocabulary)

    def options_for(
        self,
        draft: ModelConfig | None,
        config: ModelConfig | None,
        options: CompileOptions,
        host: JobOptions,
    ) -> CompileOptions:
        """The draft's, from the large model's. It runs on the NPU if the bundle uses one at all."""
        on_npu = "npu" in options.phases.targets
        shared = ("soc", "context", "extra_graphs", "share_weights", "optimization_level", "vtcm")
        flags: dict[str, Any] = {name: getattr(options, name) for name in shared}
        if on_npu:
            flags["verify_rows"] = min(_ROWS_ON_NPU, options.context // 2)
        is_coarse = draft and config and self._share(draft, config, options) > _DEAR
        usual = None if not is_coarse else "fast" if on_npu else "q4_0"
        own = CompileOptions.from_flags(
            mode="hybrid" if on_npu else "cpu",
            quant=self._checked_quant(on_npu) or usual,
            chunk=None if options.one_graph else options.chunk,
            calibration=options.quantization.calibration,
            calibration_tokens=options.quantization.calibration_tokens,
            **flags,
        )
        # It reads a prompt once, so more shapes for that are not worth compiling.
        return attrs.evolve(fitted(draft, own, host) if draft else own, is_large=True)

    def _checked_quant(self, on_npu: bool) -> str | None:
        if self.draft_quant and (self.draft_quant in CPU_FORMATS) == on_npu:
            place, example = ("NPU", "fast") if on_npu else ("CPU", "q4_0")
            raise InputError(
                f"--draft-quant {self.draft_quant} is not for the {place}, where the draft runs",
                help=f"try --draft-quant {example}",
            )
        return self.draft_quant

    def _share(self, draft: ModelConfig, config: ModelConfig, options: CompileOptions) -> float:
        """Its weights at 8 bits, over those that a step of the large model reads."""
        on_cpu = "q4_0" in (options.quantization.quant, options.placement.cpu_quant)
        is_narrow = (
            options.decoder.has_fixed_shapes and options.quantization.recipe.has_4_bit_weights
        )
        own = _streamed(draft) - (draft.vocabulary - self.tokens_of(draft)) * draft.width
        return own / (_streamed(config) * (USUAL_SHARE if on_cpu or is_narrow else 1))

    def plan_for(
        self, draft: ModelConfig, config: ModelConfig, options: CompileOptions, host: JobOptions
    ) -> Plan:
        drafts.trim_head(function := draft.function(), self.tokens_of(draft))
        return make_plan(draft, self.options_for(draft, config, options, host), function)

    def module_of(self, draft: Checkpoint | ModuleOp, model: ModuleOp) -> ModuleOp:
        """The draft as IR, cut to the tokens that it guesses. For a head, both keep hidden rows."""
        name = self.named or OWN_HEAD
        module = draft.to_module(None) if isinstance(draft, Checkpoint) else draft
        own, large = drafts.generator_of(module, name), drafts.generator_of(model, "the model")
        drafts.check_vocabulary(model, module, name)
        if not self.named:
            drafts.keep_hidden(own)
            drafts.keep_hidden(large)
        asked = self.tokens_of(draft.config) if isinstance(draft, Checkpoint) else self.draft_tokens
        most = drafts.vocabulary_of(large)
        drafts.trim_head(own, min(asked or most, most))
        module.attributes[settings.DRAFT] = StringAttr(name)
        return module


def both_plans(plan: Plan, draft: Plan) -> Plan:
    """The phone holds both. They are compiled in turn."""
    own = (attrs.evolve(each, first=f"the draft's {each.first}") for each in draft.shards)
    shards = (*plan.shards, *own)
    added = ("bundle", "kv_cache", "phone_memory", "host_disk", "seconds")
    return attrs.evolve(
        plan,
        shards=shards,
        sessions=count_sessions(shard.npu_memory for shard in shards),
        pass_memory=max(plan.pass_memory, draft.pass_memory),
        host_memory=max(plan.host_memory, draft.host_memory),
        **{name: getattr(plan, name) + getattr(draft, name) for name in added},
    )


@contextmanager
def as_draft() -> Iterator[None]:
    """Checkpoints that are opened within the block take only text."""
    with ImageOptions(text_only=True).applied():
        yield


def _streamed(config: ModelConfig) -> int:
    """The weights that a step reads, which an untied embedding is not among."""
    text = config.without_images()
    return text.parameters - (0 if text.tied else text.vocabulary * text.width)


def _obstacle(config: ModelConfig | None, options: CompileOptions) -> tuple[str, str] | None:
    if options.runtime == "genie":
        return "--runtime genie", "Genie checks no drafts: leave one of them out"
    if options.phases.looks_ahead:
        return "--mode lookahead", "each gives the bundle its drafter: leave one of them out"
    rows = options.universal_rows if options.one_graph else options.draft_rows
    if rows < 2:
        return "a bundle with no verify step", "give it one: --verify-rows 16"
    is_in_blocks = rows > MOST_ROWS_IN_TURN and options.decoder.has_fixed_shapes
    if is_in_blocks and config and cache_of(config.function().body.ops, options, tokens=0):
        flag = "--chunk" if options.one_graph else "--verify-rows"
        cause = f"a step of {rows} rows, in which recurrent state rounds otherwise than in decoding"
        return cause, f"add {flag} {MOST_ROWS_IN_TURN}"
    return None


def report_on_draft(preview: Bundle, begun: Unfinished, tries: bool) -> dict[str, Any]:
    """A draft can only cost time, so in place of a gate it gets a trial."""
    if not (begun.draft and tries):
        return {}
    return {DRAFT: begun.manifest.reports[DRAFT] | _trial(preview)}


def draft_lines(bundle: Bundle) -> list[str]:
    if (draft := bundle.draft) is None:
        return []
    report, tokens = bundle.manifest.reports.get(DRAFT, {}), draft.manifest.vocabulary
    lines = [str(report.get("model"))]
    if tokens < bundle.manifest.vocabulary:
        lines.append(f"it guesses among the first {tokens:,} tokens")
    if "tokens_a_step" in report:
        lines.append(
            f"on a sample, {report['tokens_a_step']:.1f} tokens a step, "
            f"for {report['passes_a_step']:.1f} passes of the draft"
        )
    return lines


def _trial(bundle: Bundle) -> dict[str, float]:
    """What they gain on two short replies, by the manifest's rough costs."""
    draft, manifest = bundle.draft, bundle.manifest
    if draft is None or (tokenizer := load_tokenizer(bundle)) is None:
        return {}
    texts: Sequence[str] = _QUESTIONS
    if tokenizer.chat_template:
        texts = tokenizer.render_chats([[{"role": "user", "content": text}] for text in texts])
    records = [Record() for _ in texts]
    with progress.stage("try the drafts"), ExitStack() as stack:
        npu, draft_npu = (open_npu(each, "twin", stack) for each in (bundle, draft))
        library = stack.enter_context(Library(bundle, npu, draft_npu=draft_npu))
        for text, record in zip(texts, records, strict=True):
            prompt = tokenizer.encode(text)[-(manifest.context // 2) :]
            request = Request(
                prompt, _TRIAL_TOKENS, stop_tokens=tokenizer.stop_tokens, drafter="model"
            )
            list(library.generate(request, record))
    steps = [step for step in manifest.steps if step.kind != "encode"]

    def cost(rows: int) -> float:
        return step.cost(rows) if (step := cheapest(steps, 1, rows)) else 0

    checked = [rows for record in records for rows in record.step_rows]
    drafted = [
        (draft.manifest.steps[at], rows) for each in records for at, rows in each.draft_steps
    ]
    passes = [step.cost(rows) for step, rows in drafted if step.kind != "prefill"]
    if not checked:
        return {}
    tokens = sum(len(record.tokens) - 1 for record in records)
    speed_up = tokens * cost(1) / (sum(map(cost, checked)) + sum(passes))
    if speed_up < _LEAST_SPEED_UP or not passes:
        remarks.warn(
            f"the draft model does not pay: on a sample, a step gave {tokens / len(checked):.2f} "
            "tokens, so replies will mostly go without it",
            help=f"take a smaller one that was trained alike, or use --draft {NO_DRAFT}",
        )
    figures = {"tokens_a_step": tokens, "passes_a_step": len(passes)}
    return {name: round(count / len(checked), 2) for name, count in figures.items()}
