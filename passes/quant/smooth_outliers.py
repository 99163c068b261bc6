"""Move outliers from activations into weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from npuc.dialects.interfaces.linearity import PassesRotation
from npuc.dialects.interfaces.quantization import Attends, Lookup
from npuc.dialects.model import ports
from npuc.dialects.model.entries import argument, entry_of, generates
from npuc.ir import progress
from npuc.passes.quant import centre_table, shrink_rows
from npuc.passes.quant.balancing import Spread, balance
from npuc.passes.quant.level_state import run_and_level
from npuc.passes.quant.levelling import Positions, level
from npuc.passes.quant.rare_experts import reach_rare_experts
from npuc.passes.quant.samples import SamplingPass
from npuc.passes.quant.scope import cache_is_fixed, rewritable_functions
from npuc.passes.quant.shrink_rows import RowSizes
from npuc.passes.quant.split_channels import Branch
from npuc.passes.quant.streams import first_norm, streams_of
from npuc.passes.quant.sweep import Sweep, is_only_returned


@dataclass(frozen=True)
class SmoothOutliers(SamplingPass):
    """Divides an activation's large channels, and multiplies what reads them. Exact in float.

    Keys are levelled against the queries and values against the output projection, so that one
    scale suits a whole cache. So are the heads and channels of recurrent state. A projection's
    input is scaled against its weight by whichever factors promise the least rounding noise at its
    `precision`. In an encoder, values are centred too, and the tokens' table is levelled.

    With `prescribe`, it also estimates the noise that is left in each op. One that is too noisy is
    marked with the cheapest repair that mends it, for `repair-outliers` to make.

    `finely` is for weights so precise that an 8-bit cache is the larger error. Keys are then
    centred wherever that helps, and the first token's value, on which idle heads rest, is zeroed.

    ```mlir
    %up = llm.weight random(1, [4, 8]) : tensor<4x8xf32>
    %down = llm.weight random(2, [8, 4]) : tensor<8x4xf32>
    // becomes
    %up = llm.weight mul(random(1, [4, 8]), [[1.0], [0.125], [1.0], [1.0]]) : tensor<4x8xf32>
    %down = llm.weight mul(random(2, [8, 4]), [1.0, 8.0, 1.0, 1.0]) : tensor<8x4xf32>
    ```
    """

    name = "smooth-outliers"
    tokens: int = 384
    prescribe: bool = False
    finely: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in progress.track(rewritable_functions(op)):
            for edit in self._edits(op, function):
                edit()

    def _edits(self, module: ModuleOp, function: FuncOp) -> list[Callable[[], None]]:
        """They wait until the model has run, since each changes only one side of a tensor."""
        samples, keeps_cache = self.samples(module, function), cache_is_fixed(module)
        span, serves = self.span(module, function), (entry := entry_of(function)) and entry.serves
        port = argument(function, ports.Positions)
        seen = [each[port.index] for each in samples] if port and span else [np.zeros(0)]
        positions = Positions(np.concatenate(seen), span)
        sweep, edits = Sweep(function, samples, may_be_rough=True), list[Callable[[], None]]()
        results = (result for op in function.body.block.ops for result in op.results)
        branches = filter(None, map(Branch.ending_in, results if self.prescribe else ()))
        in_branches = {value for branch in branches for value in branch.values[:-1]}
        streams = streams_of(function) if self.prescribe else []
        in_streams = {value for stream in streams for value in stream}
        spreads, sizes = dict[SSAValue, Spread](), dict[SSAValue, RowSizes]()
        for op in sweep.ops():
            if isinstance(op, Attends) and not keeps_cache:
                edits += level(op, sweep, positions, self.prescribe, self.finely)
            if isinstance(op, Lookup) and self.prescribe:
                edits += centre_table.prescribe(op, sweep[op.table][0])
            if isinstance(op, Lookup) and _is_an_encoders_table(op, function):
                table = sweep[op.table][0]
                edits += centre_table.level(op, table, table[np.concatenate(sweep[op.tokens])])
            if is_only_returned(op) and not serves:
                continue
            levelling = run_and_level(op, sweep)
            reach_rare_experts(op, sweep)
            edits += [] if keeps_cache else levelling
            for result in op.results:
                if result in in_branches:
                    spreads[result] = Spread.of(sweep[result])
                if result in in_streams:
                    sizes[result] = RowSizes.of(sweep[result])
                edits += balance(result, sweep, spreads, self.prescribe)
        self.note(function, sweep.__getitem__)
        return [*edits, *(edit for each in streams for edit in shrink_rows.prescribe(each, sizes))]


def _is_an_encoders_table(op: Lookup, function: FuncOp) -> bool:
    """A stream that is rotated needs no levelling, which would only stop the rotation."""
    norms = (first_norm(stream) for stream in streams_of(function) if op.result in stream)
    is_rotated = any(isinstance(norm, PassesRotation) for norm in norms)
    return op.tokens is argument(function, ports.Tokens) and not (generates(function) or is_rotated)
