"""A model's estimated times, scaled up from a few of its layers and a part of its vocabulary."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from benchmarks.random_checkpoints import SHAPES, config_of, write_random_checkpoint
from npuc.dialects.qnn.convert import graph_of
from npuc.dialects.step.program import Program
from npuc.dialects.step.variants import caches, graphs
from npuc.importers.model import import_model
from npuc.ir import remarks
from npuc.targets.bundle.programs import step_programs
from npuc.targets.bundle.step_costs import host_microseconds, sampling_microseconds, step_costs
from npuc.tools.compiling.compile import Request
from npuc.tools.explain.sketch import sketch
from npuc.tools.speed.estimate import Cost, Estimator

_FEW_TOKENS, _MORE_TOKENS = 1536, 19968
_FEWEST_WEIGHTS = 10 * 10**6  # fewer would overlap with the start of the graph


class Scaled:
    """The graphs are lowered without data, with the options that the whole model would get."""

    def __init__(
        self,
        shape: str,
        folder: Path,
        estimator: Estimator,
        changed: Callable[[ModulePass], ModulePass] = lambda step: step,
        **flags: Any,
    ) -> None:
        self._changed = changed
        self._shape, self._folder, self._estimator = shape, folder, estimator
        self.config = config_of(shape)
        request = Request.from_flags(soc=estimator.target.name, **flags)
        self.options = request.for_model(self.config).options
        self.lowered = functools.cache(self._lower)
        body = self.config.parameters - self.config.vocabulary * self.config.width
        self._few = -(-_FEWEST_WEIGHTS * self.config.layers // body)
        least = self.lowered(1, _FEW_TOKENS)
        self.caches = [cache.describe() for cache in caches(least)] * self.config.layers
        weights = self.config.parameters // (1 + self.options.quantization.recipe.has_4_bit_weights)
        self.steps = [
            attrs.evolve(step, costs=step_costs(step, self.caches, weights))
            for step in step_programs(least)
        ]

    def _lower(self, layers: int, vocabulary: int) -> ModuleOp:
        if not (model := self._folder / f"{self._shape}-{layers}-{vocabulary}").exists():
            write_random_checkpoint(model, self._shape, layers, vocab_size=vocabulary)
        with remarks.receiving(lambda _: None):
            sketch(
                module := import_model(model), self.options, legalize=True, changed=self._changed
            )
        return module

    def npu(self, step: Program, with_logits: bool) -> Cost:
        def cost(size: tuple[int, int]) -> Cost:
            names = step.graphs(with_logits)
            called = (f for f in graphs(self.lowered(*size)) if f.sym_name.data in names)
            return sum((self._estimator.whole(graph_of(f)) for f in called), Cost())

        few, tokens = self._few, SHAPES[self._shape]["vocab_size"]
        least, more = cost((few, _FEW_TOKENS)), max(2, few // 2)
        a_layer = (cost((few + more, _FEW_TOKENS)) + least * -1) * (1 / more)
        body = least + a_layer * (self.config.layers - few)
        if step.graphs(False) != step.graphs() and not with_logits:
            return body
        share = (tokens - _FEW_TOKENS) / (_MORE_TOKENS - _FEW_TOKENS)
        return body + (cost((few, _MORE_TOKENS)) + least * -1) * share

    def microseconds(self, step: Program, rows: int, with_logits: bool) -> float:
        """With the host's time."""
        host = host_microseconds(step, self.caches, rows, drafts=False)
        sampling = sampling_microseconds(self.config.vocabulary) * with_logits
        return self.npu(step, with_logits).microseconds + host + sampling
