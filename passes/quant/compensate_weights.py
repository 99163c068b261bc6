"""Round weights so that their errors cancel in the products."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.blocks import BLOCK, blocks_of
from npuc.dialects.interfaces.quantization import (
    Attends,
    IndexedProjection,
    Lookup,
    Multiplies,
    Projection,
)
from npuc.dialects.interfaces.structure import Normalization
from npuc.dialects.llm.mixtures import is_router
from npuc.ir.arrays import Array
from npuc.ir.remarks import remark
from npuc.ir.rewriting import functions
from npuc.ir.tensors import shape_of
from npuc.passes.quant import calibrate
from npuc.passes.quant.aiming import aimed
from npuc.passes.quant.constants import float_weight, require_finite, set_constant
from npuc.passes.quant.couplings import round_coupled
from npuc.passes.quant.grids import GgufGrid, npu_grid
from npuc.passes.quant.moments import second_moments
from npuc.passes.quant.precision import precision_of
from npuc.passes.quant.rare_experts import reach_rare_experts
from npuc.passes.quant.reference import keep_reference
from npuc.passes.quant.repairs import Repair, decibels
from npuc.passes.quant.rounding import Compensator, GridMaker, Rounded, round_to_nearest
from npuc.passes.quant.samples import Sample, SamplingPass
from npuc.passes.quant.scope import by_size, npu_functions
from npuc.passes.quant.statistics import (
    as_rows,
    noise_share,
    row_energies,
    rows_of,
    some,
)
from npuc.passes.quant.sweep import Follower, Sweep, is_only_returned

_JUDGED = 64  # rows of a weight, to estimate its noise
_FEWEST_TOKENS = 4096
TOKENS_AN_INPUT = 16
"""More would teach it little."""


@dataclass(frozen=True)
class CompensateWeights(SamplingPass):
    """Rounds each projection's weight an input at a time, moving each error onto the inputs left.

    This is GPTQ, against the very grid that the projection's `precision` has on the NPU. It runs a
    layer at a time, and each layer sees the outputs of the rounded ones before it. The inputs'
    second moments are damped by `damping`, and by more where the text is short for their number.
    `refinements` further sweeps round each input again. `tokens-an-input` shortens the text to so
    many tokens for each input of the widest projection, though not below 4,096.

    The float model runs beside it on about `aimed-tokens` of the tokens, and the projections that
    end a block are first moved towards its results. A projection whose `couplings` `spend-budget`
    has noted also moves each output's error onto the outputs left.

    `values_only` takes just the projections that make attention's values, and `keys-too` adds
    those that make its keys. They are the smallest, and at 8 bits their rounding does the most
    harm. `head-too` adds a large LM head, and `least-ratio` any whose signal-to-noise ratio would
    be under so many decibels. `calibrate` records ranges on the way, which saves that pass from
    running the model again.

    With `blocks`, it rounds to that format of the CPU target instead, in the functions marked for
    the CPU, or in all if none is. Weights already in blocks, or tied to an embedding, are left,
    and so are routers. Each expert's last projection is rounded by the rows that chose it.

    ```mlir
    %w = llm.weight random(1, [2, 32]) : tensor<2x32xf32>
    // becomes, if its projection has {precision = "w4a16-pc"}
    %w = llm.weight blob("…") : tensor<2x32x!qdq.q<s8, axis 0, scales [0.25, 0.3], bits 4>>
    ```
    """

    name = "compensate-weights"
    tokens: int = 20480
    blocks: Literal["q8_0", "q4_0"] | None = None
    damping: float = 0.005
    refinements: int = 0
    values_only: bool = False
    keys_too: bool = False
    head_too: bool = False
    least_ratio: float | None = None
    calibrate: bool = False
    aimed_tokens: int = 8192
    tokens_an_input: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0.001 <= self.damping <= 1000 and 0 <= self.refinements <= 100):
            raise ValueError("damping must be from 0.001 to 1000, and refinements from 0 to 100")
        if self.aimed_tokens < 0:
            raise ValueError("aimed-tokens cannot be negative")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        keep_reference(op)
        chosen = list(npu_functions(op))
        if self.blocks:
            chosen = [function for function in functions(op) if function not in chosen] or chosen
        sized = replace(self, tokens=self.tokens_for(op))
        for function in by_size(chosen):
            if (projections := self._projections(function)) or self.calibrate:
                sized._compensate(function, projections, sized.samples(op, function))

    def tokens_for(self, model: Operation) -> int:
        enough = (self.tokens_an_input or self.tokens) * _widest_input(model)
        return min(self.tokens, max(enough, _FEWEST_TOKENS))

    def _projections(self, function: FuncOp) -> set[Multiplies]:
        ops = list(function.body.block.ops)
        tables = [llm.weight_of(op.table) for op in ops if isinstance(op, Lookup)]
        found = set()
        for op in ops:
            if not isinstance(op, Multiplies) or (weight := float_weight(op.weight)) is None:
                continue
            if self.blocks and shape_of(op.weight)[1] % BLOCK:
                remark(op, f"not compensated: its inputs are not whole blocks of {BLOCK}")
            elif not (self.blocks and (blocks_of(weight) or weight in tables or is_router(op))):
                found.add(op)
        return found

    def _compensate(
        self, function: FuncOp, projections: set[Multiplies], samples: list[Sample]
    ) -> None:
        sweep, lengths = Sweep(function, samples, may_be_rough=True), dict[SSAValue, Array]()
        step = round(sum(len(sample[0]) for sample in samples) / (self.aimed_tokens or math.inf))
        is_aimed = self.aimed_tokens and not self.values_only
        floats = Follower(sweep, function, samples, max(1, step)) if is_aimed else None
        attentions = [op for op in function.body.block.ops if isinstance(op, Attends)]
        usual = {_source(x) for op in attentions for x in op.operands[2 - self.keys_too : 3]}
        usual |= set(filter(calibrate.makes_logits, projections if self.head_too else ()))

        @functools.lru_cache(maxsize=1)  # projections of one input are neighbours
        def compensator(x: SSAValue, block: int | None) -> Compensator:
            moments, spread = second_moments(sweep[x], lengths.get(x), sweep.threads)
            count = sum(len(rows_of(each)) for each in sweep[x])
            return Compensator(moments, count, block, self.damping, self.refinements, spread)

        for op in sweep.ops():
            if isinstance(op, Normalization):
                energies = [row_energies(rows_of(x)) for x in sweep[op.operands[0]]]
                lengths[op.result] = np.concatenate(energies) ** 0.5
            if floats and not is_only_returned(op):
                floats.run(op)
            if isinstance(op, Projection) and op in projections:
                self._round(op, sweep, floats, compensator, not self.values_only or op in usual)
            if isinstance(op, IndexedProjection) and op in projections and not self.values_only:
                self._round_experts(op, sweep, compensator)
            if self.calibrate:
                calibrate.measure(op, sweep)
            elif not is_only_returned(op):
                sweep.run(op)
                reach_rare_experts(op, sweep)
        if self.calibrate:
            calibrate.measure_arguments(function, samples)
            calibrate.seal(function)
            self.note(function, sweep.__getitem__)

    def _too_noisy(
        self, op: Projection, sweep: Sweep, weight: Array, make_grid: GridMaker
    ) -> float:
        """The noise of rounding to the nearest codes, or 0 if that will do."""
        if self.least_ratio is None:
            return 0
        rows = some(weight, _JUDGED)
        nearest = round_to_nearest(rows, make_grid, with_values=True).values
        assert nearest is not None
        noise = _noise(op, sweep, rows, nearest)
        return noise if decibels(noise) < self.least_ratio else 0

    def _round(
        self,
        op: Projection,
        sweep: Sweep,
        floats: Follower | None,
        compensator: Callable[[SSAValue, int | None], Compensator],
        is_usual: bool,
    ) -> None:
        make_grid, block = self._grid(op)
        weight = require_finite(op, np.asarray(sweep[op.weight][0], np.float32), "weight")
        before = 0 if is_usual else self._too_noisy(op, sweep, weight, make_grid)
        if not (is_usual or before):
            return
        for x in sweep[op.input]:
            require_finite(op, x, "input")
        round_rows = functools.partial(
            compensator(op.input, block).round, make_grid=make_grid, threads=sweep.threads
        )
        rounded = round_coupled(op, aimed(op, weight, floats) if floats else weight, round_rows)
        assert rounded.values is not None
        if before:
            after = _noise(op, sweep, some(weight, _JUDGED), some(rounded.values, _JUDGED))
            Repair.of_noise("compensate", None, before, after).record(op, "compensated")
        set_constant(op, op.MATRIX, *rounded.stored())
        sweep[op.weight] = [rounded.values] * len(sweep[op.input])

    def _round_experts(
        self,
        op: IndexedProjection,
        sweep: Sweep,
        compensator: Callable[[SSAValue, int | None], Compensator],
    ) -> None:
        """An input that all the experts share has one set of moments, from every row."""
        make_grid, block = self._grid(op)
        weight = require_finite(op, np.asarray(sweep[op.weight][0], np.float32), "weight")
        x = require_finite(op, as_rows(sweep[op.input]), "input")
        experts = np.concatenate(sweep[op.indices]).reshape(-1)

        def round_own(expert: int, matrix: Array) -> Rounded:
            rows = x[experts == expert] if expert in experts else x
            moments, spread = second_moments([rows], None, sweep.threads)
            own = Compensator(moments, len(rows), block, self.damping, self.refinements, spread)
            return own.round(matrix, make_grid, sweep.threads)

        if len(shape_of(op.input)) == 2:
            rounded = compensator(op.input, block).round(weight, make_grid, sweep.threads)
        else:
            rounded = Rounded.stacked(
                [*map(round_own, range(op.count), np.split(weight, op.count))]
            )
        assert rounded.values is not None
        set_constant(op, op.MATRIX, *rounded.stored())
        sweep[op.weight] = [rounded.values] * len(sweep[op.input])

    def _grid(self, op: Multiplies) -> tuple[GridMaker, int | None]:
        if self.blocks:
            return functools.partial(GgufGrid, format=self.blocks), BLOCK
        precision = precision_of(op).fitting(shape_of(op.weight)[1])
        return functools.partial(npu_grid, precision), precision.block


def compensation_memory(function: FuncOp, tokens: int | None) -> int:
    """An MLP's three widest tensors, in the rounded model and the float one, and their moments."""
    usual, width = CompensateWeights(tokens_an_input=TOKENS_AN_INPUT), _widest_input(function)
    tokens = tokens or usual.tokens_for(function)
    return 4 * width * (3 * (tokens + min(tokens, usual.aimed_tokens)) + 2 * width)


def _widest_input(model: Operation) -> int:
    widths = (shape_of(op.weight)[1] for op in model.walk() if isinstance(op, Projection))
    return max(widths, default=1)


def _source(value: SSAValue) -> Operation | None:
    """The projection that the value comes from, along each op's first operand."""
    op = value.owner
    if not isinstance(op, Operation) or not op.operands:
        return None
    return op if isinstance(op, Projection) else _source(op.operands[0])


def _noise(op: Projection, sweep: Sweep, weight: Array, rounded: Array) -> float:
    """The error's share of what varies in the products with these rows of the weight."""
    x = as_rows([some(each, _JUDGED // 2) for each in sweep[op.input][:4]])
    exact = x @ weight.T
    middle = np.median(exact, axis=0)
    if is_only_returned(op) and exact.shape[1] >= _JUDGED:
        # What all of a token's logits share is no signal, and in GPT-2 it is most of their size.
        middle = middle + np.median(exact - middle, axis=1, keepdims=True)
    return noise_share(exact - middle, x @ rounded.T - middle)
