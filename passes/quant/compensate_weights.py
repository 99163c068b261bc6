"""Round weights so that their errors cancel in the products."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.blocks import BLOCK, blocks_of
from npuc.dialects.interfaces.quantization import Attends, Lookup, Projection
from npuc.dialects.interfaces.structure import Normalization
from npuc.ir.arrays import Array
from npuc.ir.remarks import remark
from npuc.ir.rewriting import functions
from npuc.ir.tensors import shape_of
from npuc.passes.quant import calibrate
from npuc.passes.quant.constants import float_weight, require_finite, set_constant
from npuc.passes.quant.grids import GgufGrid, npu_grid
from npuc.passes.quant.precision import precision_of
from npuc.passes.quant.reference import keep_reference
from npuc.passes.quant.repairs import Repair, decibels
from npuc.passes.quant.rounding import Compensator, GridMaker, round_to_nearest
from npuc.passes.quant.samples import Sample, SamplingPass
from npuc.passes.quant.scope import npu_functions
from npuc.passes.quant.statistics import (
    as_rows,
    noise_share,
    row_energies,
    row_weights,
    some,
    typical_rows,
)
from npuc.passes.quant.sweep import Sweep, is_only_returned

_JUDGED = 64  # rows of a weight, to estimate its noise
_INPUTS_AT_ONCE = 512
_GIANT = 16.0  # the most that a row counts, in usual rows' lengths


@dataclass(frozen=True)
class CompensateWeights(SamplingPass):
    """Rounds each projection's weight an input at a time, moving each error onto the inputs left.

    This is GPTQ, against the very grid that the projection's `precision` has on the NPU. It runs a
    layer at a time, and each layer sees the outputs of the rounded ones before it. `damping` is
    added to the inputs' second moments, and `refinements` further sweeps round each input again.

    `values_only` takes just the projections that make attention's values, and `keys-too` adds
    those that make its keys. They are the smallest, and at 8 bits their rounding does the most
    harm. `least-ratio` adds any whose signal-to-noise ratio would be under so many decibels.
    `calibrate` records ranges on the way, which saves that pass from running the model again.

    With `blocks`, it rounds to that format of the CPU target instead, in the functions marked for
    the CPU, or in all if none is. Weights already in blocks, or tied to an embedding, are left.

    ```mlir
    %w = llm.weight random(1, [2, 32]) : tensor<2x32xf32>
    // becomes, if its projection has {precision = "w4a16-pc"}
    %w = llm.weight blob("…") : tensor<2x32x!qdq.q<s8, axis 0, scales [0.25, 0.3], bits 4>>
    ```
    """

    name = "compensate-weights"
    tokens: int = 8192
    blocks: Literal["q8_0", "q4_0"] | None = None
    damping: float = 0.05
    refinements: int = 1
    values_only: bool = False
    keys_too: bool = False
    least_ratio: float | None = None
    calibrate: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0.001 <= self.damping <= 1000 and 0 <= self.refinements <= 100):
            raise ValueError("damping must be from 0.001 to 1000, and refinements from 0 to 100")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        keep_reference(op)
        chosen = list(npu_functions(op))
        if self.blocks:
            chosen = [function for function in functions(op) if function not in chosen] or chosen
        for function in chosen:
            if (projections := self._projections(function)) or self.calibrate:
                self._compensate(function, projections, self.samples(op, function))

    def _projections(self, function: FuncOp) -> set[Projection]:
        ops = list(function.body.block.ops)
        tables = [llm.weight_of(op.table) for op in ops if isinstance(op, Lookup)]
        found = set()
        for op in ops:
            if not isinstance(op, Projection) or (weight := float_weight(op.weight)) is None:
                continue
            if self.blocks and shape_of(op.weight)[1] % BLOCK:
                remark(op, f"not compensated: its inputs are not whole blocks of {BLOCK}")
            elif not (self.blocks and (blocks_of(weight) or weight in tables)):
                found.add(op)
        return found

    def _compensate(
        self, function: FuncOp, projections: set[Projection], samples: list[Sample]
    ) -> None:
        sweep, lengths = Sweep(function, samples), dict[SSAValue, Array]()
        attentions = [op for op in function.body.block.ops if isinstance(op, Attends)]
        usual = {_source(x) for op in attentions for x in op.operands[2 - self.keys_too : 3]}

        @functools.lru_cache(maxsize=1)  # projections of one input are neighbours
        def compensator(x: SSAValue, block: int | None) -> Compensator:
            moments, spread = _moments(x, sweep, lengths.get(x))
            return Compensator(moments, block, self.damping, spread)

        for op in sweep.ops():
            if isinstance(op, Normalization):
                lengths[op.result] = row_energies(as_rows(sweep[op.operands[0]])) ** 0.5
            if isinstance(op, Projection) and op in projections:
                self._round(op, sweep, compensator, is_usual=not self.values_only or op in usual)
            if self.calibrate:
                calibrate.measure(op, sweep)
            elif not is_only_returned(op):
                sweep.run(op)
        if self.calibrate:
            calibrate.measure_arguments(function, samples)
            calibrate.seal(function)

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
        rounded = compensator(op.input, block).round(
            weight, make_grid, self.refinements, sweep.threads
        )
        assert rounded.values is not None
        if before:
            after = _noise(op, sweep, some(weight, _JUDGED), some(rounded.values, _JUDGED))
            Repair.of_noise("compensate", None, before, after).record(op, "compensated")
        set_constant(op, op.MATRIX, *rounded.stored())
        sweep[op.weight] = [rounded.values] * len(sweep[op.input])

    def _grid(self, op: Projection) -> tuple[GridMaker, int | None]:
        if self.blocks:
            return functools.partial(GgufGrid, format=self.blocks), BLOCK
        precision = precision_of(op).fitting(shape_of(op.weight)[1])
        return functools.partial(npu_grid, precision), precision.block


def _source(value: SSAValue) -> Operation | None:
    """The projection that the value comes from, along each op's first operand."""
    op = value.owner
    if not isinstance(op, Operation) or not op.operands:
        return None
    return op if isinstance(op, Projection) else _source(op.operands[0])


def _moments(value: SSAValue, sweep: Sweep, lengths: Array | None) -> tuple[Array, Array]:
    """Its second moments, and its variances over the usual rows.

    `lengths` are the rows' before a norm. The few giant ones are the tokens that all the others
    attend to, so they count for more, though not in proportion.
    """
    x = as_rows(sweep[value])
    spread = len(x) * typical_rows(x).var(axis=0)
    if lengths is None:
        x *= row_weights(x, _GIANT)[:, None]
    else:
        x *= np.clip(lengths / (np.median(lengths) + 1e-20) / 2, 1, _GIANT)[:, None]
    moments = np.empty((x.shape[1],) * 2, np.float32)

    def fill(first: int) -> None:
        run = slice(first, first + _INPUTS_AT_ONCE)
        moments[run, first:] = x[:, run].T @ x[:, first:]
        moments[first:, run] = moments[run, first:].T

    sweep.threads.map(fill, range(0, len(moments), _INPUTS_AT_ONCE))
    return moments, spread


def _noise(op: Projection, sweep: Sweep, weight: Array, rounded: Array) -> float:
    """The error's share of what varies in the products with these rows of the weight."""
    x = as_rows([some(each, _JUDGED // 2) for each in sweep[op.input][:4]])
    exact = x @ weight.T
    middle = np.median(exact, axis=0)
    if is_only_returned(op) and exact.shape[1] >= _JUDGED:
        # What all of a token's logits share is no signal, and in GPT-2 it is most of their size.
        middle = middle + np.median(exact - middle, axis=1, keepdims=True)
    return noise_share(exact - middle, x @ rounded.T - middle)
