"""Searching the lowering's choices for the fewest estimated cycles, on a model's first layers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.model.entries import entries
from npuc.dialects.qnn.convert import graph_of
from npuc.dialects.qnn.subgraphs import subgraph
from npuc.dialects.step.simulate import language_models, logits_of
from npuc.dialects.step.variants import graphs, variant_of
from npuc.importers.calibration import held_out_sequences
from npuc.importers.hf.multimodal import ImageOptions
from npuc.importers.model import open_model
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import progress, registry, remarks
from npuc.ir.diagnostics import InputError, RefusalError, unknown_name
from npuc.ir.options import option
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.pipeline import pipeline_text
from npuc.ir.tensors import shape_of
from npuc.passes.htp.lower_to_qnn import LowerToQnnPass
from npuc.passes.htp.lowering.choices import FEW_ROWS, Choices
from npuc.passes.htp.lowering.function import context_of, rows_of
from npuc.passes.htp.tuning import SHORT_CONTEXT, Tuning, default_tuning
from npuc.passes.options import CompileOptions
from npuc.runtime.scoring import Score
from npuc.targets.htp.records import GraphOptions
from npuc.tools.compiling.compile import Request
from npuc.tools.compiling.staging import content_key, run_cached
from npuc.tools.gate.whole_floats import distance_of_whole_texts
from npuc.tools.speed.estimate import Estimator, borrowing_note
from npuc.tools.speed.layers import layer_of

KINDS = ("decode", "short", "prefill")
# These change the weights' layout, which graphs share, or a code's rounding, which they must agree
# on. So every kind of graph takes them together.
_SHARED: dict[str, tuple[Any, ...]] = {
    "projections": ("joined", "whole", "head"),
    "rope": ("split", "swap", "halves"),
    "scale": ("query", "softmax"),
    "norm": ("native", "mirror", "centred"),
}
_ANY_ROWS: dict[str, tuple[Any, ...]] = {
    "attention": ("head", "group", "batched"),
    "mask": ("select", "add"),
    "keys": ("concat", "apart"),
    "order": ("stage", "head"),
    "mlp_pieces": (1, 2, 3),
}
_MANY_ROWS = {"height": (1, 8, 16, 32), "norm_pieces": (1, 2, 4), **_ANY_ROWS}
_SEPARATE = {
    "decode": {**_ANY_ROWS, "logit_pieces": (1, 4, 6, 8), "norm": ("native", "mirror")},
    "short": _MANY_ROWS,
    "prefill": _MANY_ROWS,
}
_SCHEDULES = (None, 4, 8, 19)
# The backend's schedule shifts by about this much with any change, and more layers won't keep it.
_LEAST_GAIN = 0.01
_CALIBRATION_TOKENS = 256
_CHECKED_TOKENS = 96


@attrs.frozen
class TuneOptions:
    layers: int = option(4, "how many of the model's layers to search on", metavar="N", least=1)
    rounds: int = option(2, "the most times to go through all the choices", metavar="N", least=1)
    max_kl: float = option(
        0.001, "reject a choice that moves the logits by more than this KL", metavar="KL", least=0
    )
    vary: tuple[str, ...] = option(
        (), "try only this choice, such as mask or height", metavar="NAME"
    )

    def __attrs_post_init__(self) -> None:
        for name in self.varied - _ALL_CHOICES:
            raise unknown_name("choice", name.replace("_", "-"), _CHOICE_FLAGS)

    @property
    def varied(self) -> set[str]:
        names = {name.strip().replace("-", "_") for text in self.vary for name in text.split(",")}
        return names or _ALL_CHOICES


_ALL_CHOICES = {*_SHARED, "schedule", *(name for each in _SEPARATE.values() for name in each)}
_CHOICE_FLAGS = [name.replace("_", "-") for name in _ALL_CHOICES]


@attrs.frozen
class Trial:
    """One change to the best choices so far. `ratio` is its cycles over theirs."""

    kinds: tuple[str, ...]
    choice: str
    value: Any
    verdict: str
    ratio: float | None = None
    kl: float | None = None


@attrs.frozen
class Tuned:
    """`cycles` has each kind of graph's before and after, scaled to the whole model."""

    pipeline: str
    estimated_for: str
    layers: int
    cycles: dict[str, tuple[int, int]]
    trials: tuple[Trial, ...]


def first_layers(model: str | Path, count: int) -> tuple[ModuleOp, int, int]:
    """The model cut short, with how many layers it has left and had. IR is taken whole."""
    with ImageOptions(text_only=True).applied():  # the choices are for the steps that generate
        opened = open_model(model)
    if isinstance(opened, ModuleOp):
        return opened, 1, 1
    short = opened.first_layers(count)
    return short.to_module(str(model)), short.config.layers, opened.config.layers


def around_lowering(passes: Sequence[ModulePass]) -> tuple[list[ModulePass], list[ModulePass]]:
    """The passes before the pipeline's lowering, and those after it."""
    places = [at for at, each in enumerate(passes) if isinstance(each, LowerToQnnPass)]
    if not places:
        raise InputError("there is nothing to tune: the pipeline has no lower-to-qnn")
    later = [each for each in passes[places[0] :] if not isinstance(each, LowerToQnnPass)]
    return list(passes[: places[0]]), later


def kind_of(function: FuncOp) -> str:
    if rows_of(function) <= FEW_ROWS:
        return "decode"
    return "short" if context_of(function) <= SHORT_CONTEXT else "prefill"


class Bench:
    """A short model that is ready to lower, and what it would cost at full depth."""

    def __init__(
        self, module: ModuleOp, later: list[ModulePass], depth: float, estimator: Estimator
    ) -> None:
        self.module, self.estimator, self._depth = module, estimator, depth
        self._later = [each for each in later if each.name == "legalize"]
        self._known: dict[tuple[FuncOp, Choices], float] = {}

    def samples(self) -> dict[str, FuncOp]:
        """For each kind, the graph with attention that has the longest context and fewest rows."""
        ranked = sorted(graphs(self.module, "npu"), key=lambda f: (context_of(f), -rows_of(f)))
        by_kind = {kind_of(function): function for function in ranked}
        return {kind: by_kind[kind] for kind in KINDS if kind in by_kind}

    def cycles(self, function: FuncOp, choices: Choices) -> float:
        if (function, choices) not in self._known:
            alone = ModuleOp([function.clone()])
            with progress.listening(progress.Listener()):
                run_pipeline(alone, [*Tuning(choices, choices, choices).passes(), *self._later])
            graph, options = graph_of(graphs(alone)[0]), GraphOptions(schedule=choices.schedule)
            # The LM head is estimated apart, since there is one however deep the model is.
            in_layers = [at for at, node in enumerate(graph.nodes) if layer_of(node) is not None]
            end = in_layers[-1] + 1 if in_layers else 0
            if not any(node.type == "Conv2d" for node in graph.nodes[end:]):
                end = len(graph.nodes)
            self._known[function, choices] = sum(
                factor * self.estimator.whole(subgraph(graph, list(nodes)), options).cycles
                for nodes, factor in ((graph.nodes[:end], self._depth), (graph.nodes[end:], 1))
                if nodes
            )
        return self._known[function, choices]

    def divergence(self, before: Tuning, after: Tuning) -> float:
        """The KL of the logits under `after` from those under `before`, over all kinds of step.

        For an embedder or a reranker, it is the gate's distance.
        """
        modules = [self.module.clone(), self.module.clone()]
        with progress.listening(progress.Listener()):
            for lowered, tuning in zip(modules, (after, before), strict=True):
                run_pipeline(lowered, tuning.passes(), verify_each=False)
        if not all(entry.generates for entry in entries(self.module)):
            return distance_of_whole_texts(modules[1], _CHECKED_TOKENS)(modules[0])
        tokens = self._tokens()
        logits = [logits_of(each, tokens, [max(1, len(tokens) - 1), 1]) for each in modules]
        score = Score()
        score.add(logits[0], logits[1], [0] * len(tokens))
        return max(score.kl, 0.0)

    def _tokens(self) -> list[int]:
        steps = language_models(self.module)
        if not steps:
            raise InputError("there is nothing to tune: the model does not map tokens to logits")
        count = min(
            _CHECKED_TOKENS, max((v.context for v in map(variant_of, steps) if v), default=1)
        )
        if blob := ModelInfo.of(self.module).tokenizer:
            return held_out_sequences(Tokenizer.from_blob(blob), count)[0][:count]
        vocabulary = shape_of(steps[0].function_type.outputs.data[0])[-1]
        return [int(token) for token in np.random.RandomState(0).randint(vocabulary, size=count)]


@attrs.define
class _Search:
    """Tries one change at a time, and keeps those that gain."""

    bench: Bench
    options: TuneOptions
    start: Tuning
    best: Tuning
    samples: dict[str, FuncOp]
    trials: list[Trial] = attrs.Factory(list)

    def changes(self) -> Iterator[tuple[tuple[str, ...], str, Any]]:
        # Another SoC's schedule says nothing about this one's.
        estimator = self.bench.estimator
        schedules = {"schedule": _SCHEDULES} if estimator.soc == estimator.target else {}
        spaces: list[tuple[tuple[str, ...], dict[str, tuple[Any, ...]]]]
        spaces = [((kind,), _SEPARATE[kind]) for kind in self.samples]
        spaces += [(KINDS, _SHARED), *(((kind,), schedules) for kind in self.samples)]
        for kinds, space in spaces:
            for name, values in space.items():
                if name in self.options.varied:
                    yield from ((kinds, name, value) for value in values)

    def cycles(self, tuning: Tuning, kind: str) -> float:
        return self.bench.cycles(self.samples[kind], getattr(tuning, kind))

    def attempt(self, kinds: tuple[str, ...], name: str, value: Any) -> None:
        changed = {kind: replace(getattr(self.best, kind), **{name: value}) for kind in kinds}
        if (candidate := attrs.evolve(self.best, **changed)) == self.best:
            return
        kinds = tuple(kind for kind in kinds if kind in self.samples)
        trial = Trial(kinds, name.replace("_", "-"), value, "no faster")
        before = [self.cycles(self.best, kind) for kind in kinds]
        try:
            ratios = np.divide([self.cycles(candidate, kind) for kind in kinds], before)
        except RefusalError:
            self.trials.append(attrs.evolve(trial, verdict="refused"))
            return
        trial = attrs.evolve(trial, ratio=round(float(ratios.mean()), 4))
        if ratios.mean() < 1 - _LEAST_GAIN and ratios.max() < 1 + _LEAST_GAIN:
            # Only the shared choices can change a code.
            kl = self.bench.divergence(self.start, candidate) if name in _SHARED else None
            is_accurate = kl is None or kl <= self.options.max_kl
            trial = attrs.evolve(trial, verdict="kept" if is_accurate else "inaccurate", kl=kl)
            self.best = candidate if is_accurate else self.best
        self.trials.append(trial)

    def run(self) -> None:
        for number in range(1, self.options.rounds + 1):
            before = self.best
            with progress.stage(f"search, round {number}"):
                for change in progress.track(list(self.changes())):
                    self.attempt(*change)
            if self.best == before:
                return


def quickly(options: CompileOptions) -> CompileOptions:
    """The options with less calibration and one shard: cycles hardly depend on the weights."""
    tokens = options.quantization.calibration_tokens or _CALIBRATION_TOKENS
    quick = attrs.evolve(options.quantization, calibration_tokens=tokens, rounding="nearest")
    return attrs.evolve(options, quantization=quick, max_shard_size=None)


def prepare(model: str | Path, request: Request, layers: int) -> tuple[ModuleOp, int, float]:
    """The model's first layers up to lowering, their count, and how much deeper the whole is."""
    earlier, _ = around_lowering(attrs.evolve(request, options=quickly(request.options)).passes())
    module, kept, count = first_layers(model, layers)
    # The gate would judge the shortened model as if it were the whole.
    earlier = [each for each in earlier if each.name != "gate"]
    return run_cached(module, earlier, content_key(module)), kept, count / kept


def tune(model: str | Path, request: Request, options: TuneOptions) -> Tuned:
    """The pipeline that `request` describes, with the quickest lowering that the search finds."""
    with registry.loaded(request.edits.load):
        earlier, later = around_lowering(request.passes())
        soc = request.options.chip
        if note := borrowing_note(soc):
            remarks.warn(note)
        module, layers, depth = prepare(model, request, options.layers)
        start = default_tuning(request.options.lowering, soc, request.options.reads_whole_texts)
        with Estimator(soc) as estimator:
            bench = Bench(module, later, depth, estimator)
            search = _Search(bench, options, start, start, bench.samples())
            if not search.samples:
                raise InputError("there is nothing to tune: no graph runs on the NPU")
            search.run()
            cycles = {
                kind: (round(search.cycles(start, kind)), round(search.cycles(search.best, kind)))
                for kind in search.samples
            }
        pipeline = pipeline_text([*earlier, *search.best.passes(), *later])
    return Tuned(pipeline, estimator.soc.name, layers, cycles, tuple(search.trials))
