"""Measure the range of every tensor."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.locations import source_of
from npuc.ir.remarks import remark
from npuc.ir.tensors import shape_of
from npuc.passes.quant import ranges
from npuc.passes.quant.precision import DEFAULT, precision_of
from npuc.passes.quant.ranges import Range, is_float
from npuc.passes.quant.reference import keep_reference
from npuc.passes.quant.samples import Sample, SamplingPass
from npuc.passes.quant.scope import npu_functions
from npuc.passes.quant.statistics import as_rows, typical_size
from npuc.passes.quant.sweep import InnerObserver, Sweep, is_only_returned

_LEAST_HEADROOM, _MOST_HEADROOM = 1.35, 2.5
_WIDEST_SPAN = 512  # times a typical value, which then still spans 64 codes
_FEWEST_LOGITS, _LOGIT_STRIDE = 8192, 8
_COARSEST_STEP = 0.25  # of a usual row's root mean square: a signal-to-noise ratio of 23 dB


@dataclass(frozen=True)
class Calibrate(SamplingPass):
    """Runs the model on sample text, and records on each op the range of its result.

    `range` is for 16 bits: the values seen, with 1.35 to 2.5 times as much room. A tensor that may
    be held in 8 bits also gets `range8`, the range with the least squared error, in which a clipped
    value counts `clip-cost` times. Attention gets `scores_range`, and a function `range.N` for its
    float argument N. A function that takes no text is run on seeded random inputs.

    A w8a8 projection whose outliers would leave ordinary values too few codes becomes w8a16.

    ```mlir
    %y = llm.linear %x, %w : tensor<?x8xf32>
    // becomes
    %y = llm.linear %x, %w {range = [-3.25, 4.5]} : tensor<?x8xf32>
    ```
    """

    name = "calibrate"
    clip_cost: float = 4.0

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        keep_reference(op)
        for function in npu_functions(op):
            self._calibrate(function, self.samples(op, function))

    def _calibrate(self, function: FuncOp, samples: list[Sample]) -> None:
        for argument in filter(is_float, function.args):
            seen = _Seen()
            for sample in samples:
                seen.add(sample[argument.index])
            seen.with_headroom().record(function, ranges.argument_key(argument.index))
        sweep = Sweep(function, samples)
        for op in sweep.ops():
            self._measure(op, sweep)

    def _measure(self, op: Operation, sweep: Sweep) -> None:
        seen = defaultdict[str, _Seen](_Seen)

        def observe(_: Operation, tensor: str, values: Array) -> None:
            seen[f"{tensor}_{ranges.FULL}"].add(values)

        narrowed = [result for result in op.results if _may_be_narrowed(result)]
        arrays: Iterable[Array]
        if is_only_returned(op) and not narrowed:
            arrays = _results_in_passing(op, sweep, observe)
        else:
            sweep.run(op, observe)
            arrays = (array for result in op.results for array in sweep[result])
        for array in arrays:
            seen[ranges.FULL].add(array)
        if not any(map(is_float, op.results)):
            return
        whole = seen[ranges.FULL].range
        _require_finite(op, whole)
        for key, found in seen.items():
            found.with_headroom().record(op, key)
        for result in narrowed:
            best = ranges.least_error_range(sweep[result], whole, self.clip_cost)
            best.record(op, ranges.NARROW)
            _keep_wide_if_too_coarse(result, best, sweep[result])


class _Seen:
    def __init__(self) -> None:
        self.range, self._sizes = Range(), list[float]()

    def add(self, values: Array) -> None:
        self.range = self.range.including(values)
        if len(self._sizes) < 2:
            self._sizes.append(typical_size(values))

    def with_headroom(self) -> Range:
        """Room for text that calibration didn't see: more, where ordinary values can spare it."""
        affordable = _WIDEST_SPAN * min(self._sizes) / max(self.range.peak, 1e-30)
        return self.range.widened(min(max(affordable, _LEAST_HEADROOM), _MOST_HEADROOM))


def _results_in_passing(op: Operation, sweep: Sweep, observe: InnerObserver) -> Iterator[Array]:
    """Results that nothing reads. Logits are costly and have bits to spare, so few rows will do."""
    if isinstance(op, llm.LinearOp) and shape_of(op.weight)[0] >= _FEWEST_LOGITS:
        rows = as_rows(sweep[op.input])[::_LOGIT_STRIDE]
        yield op.evaluate(rows, *(sweep[constant][0] for constant in op.operands[1:]))
    else:
        yield from (array for results in sweep.results(op, observe) for array in results)


def _narrow_projections(value: SSAValue) -> list[Operation]:
    """The projections that would read or write the value in 8 bits."""
    ops = (value.owner, *(use.operation for use in value.uses))
    projections = (op for op in ops if isinstance(op, llm.LinearOp))
    return [op for op in projections if precision_of(op).activation_bits == 8]


def _may_be_narrowed(value: SSAValue) -> bool:
    is_cached = any(isinstance(use.operation, llm.AttentionOp) and use.index for use in value.uses)
    return is_cached or bool(_narrow_projections(value))


def _keep_wide_if_too_coarse(value: SSAValue, narrow: Range, arrays: list[Array]) -> None:
    if projections := _narrow_projections(value):
        usual = np.median(np.sqrt(np.square(as_rows(arrays)).mean(axis=1)))
        if (narrow.high - narrow.low) / 255 > _COARSEST_STEP * usual:
            for op in projections:
                remark(
                    op, f"kept at w8a16: 8 bits would lose the usual values of %{value.name_hint}"
                )
                DEFAULT.assign(op)


def _require_finite(op: Operation, seen: Range) -> None:
    if not math.isfinite(seen.high - seen.low):
        raise InputError(
            Diagnostic(
                f"{op.name} gives infinite or NaN values in calibration, so it has no range",
                place=source_of(op),
                help=("check its weights, and that its operands are ones that it is defined for",),
            )
        )
