"""Round weights so that their errors cancel in the products."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.dialects.blocks import BLOCK, blocks_of
from npuc.ir.remarks import remark
from npuc.ir.rewriting import functions
from npuc.ir.tensors import shape_of
from npuc.passes.quant.channels import sole_writer
from npuc.passes.quant.constants import float_weight, require_finite, set_constant
from npuc.passes.quant.grids import GgufGrid, npu_grid
from npuc.passes.quant.precision import precision_of
from npuc.passes.quant.reference import keep_reference
from npuc.passes.quant.rounding import Compensator, GridMaker
from npuc.passes.quant.samples import Sample, SamplingPass
from npuc.passes.quant.scope import npu_functions
from npuc.passes.quant.statistics import as_rows, typical_rows
from npuc.passes.quant.sweep import Sweep, is_only_returned


@dataclass(frozen=True)
class CompensateWeights(SamplingPass):
    """Rounds each projection's weight an input at a time, moving each error onto the inputs left.

    This is GPTQ, against the very grid that the projection's `precision` has on the NPU. It runs a
    layer at a time, and each layer sees the outputs of the rounded ones before it. `damping` is
    added to the inputs' second moments, and `refinements` further sweeps round each input again.

    `values_only` takes just the projections that make attention's values. They are the smallest,
    and at 8 bits their rounding does the most harm.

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
            if projections := self._projections(function):
                self._compensate(function, projections, self.samples(op, function))

    def _projections(self, function: FuncOp) -> set[llm.LinearOp]:
        ops = list(function.body.block.ops)
        tables = [llm.weight_of(op.table) for op in ops if isinstance(op, llm.EmbeddingOp)]
        if self.values_only:
            writers = {sole_writer(op.value) for op in ops if isinstance(op, llm.AttentionOp)}
            ops = [op for op in ops if op in writers]
        found = set()
        for op in ops:
            if not isinstance(op, llm.LinearOp) or (weight := float_weight(op.weight)) is None:
                continue
            if self.blocks and shape_of(op.weight)[1] % BLOCK:
                remark(op, f"not compensated: its inputs are not whole blocks of {BLOCK}")
            elif not (self.blocks and (blocks_of(weight) or weight in tables)):
                found.add(op)
        return found

    def _compensate(
        self, function: FuncOp, projections: set[llm.LinearOp], samples: list[Sample]
    ) -> None:
        sweep = Sweep(function, samples)
        latest: dict[tuple[SSAValue, int | None], Compensator] = {}
        for op in sweep.ops():
            if isinstance(op, llm.LinearOp) and op in projections:
                make_grid, block = self._grid(op)
                if (op.input, block) not in latest:  # projections of one input are neighbours
                    latest.clear()
                    x = typical_rows(require_finite(op, as_rows(sweep[op.input]), "input"))
                    latest[op.input, block] = Compensator(x.T @ x, block, self.damping)
                weight = require_finite(op, np.asarray(sweep[op.weight][0], np.float32), "weight")
                rounded = latest[op.input, block].round(weight, make_grid, self.refinements)
                set_constant(op, 1, *rounded.stored())
                assert rounded.values is not None
                sweep[op.weight] = [rounded.values] * len(samples)
            if not is_only_returned(op):
                sweep.run(op)

    def _grid(self, op: llm.LinearOp) -> tuple[GridMaker, int | None]:
        if self.blocks:
            return partial(GgufGrid, format=self.blocks), BLOCK
        precision = precision_of(op).fitting(shape_of(op.weight)[1])
        return partial(npu_grid, precision), precision.block
