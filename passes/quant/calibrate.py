"""Measure the range of every tensor."""

import hashlib
import math
from dataclasses import dataclass
from typing import TypeGuard

import attrs
import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.interfaces.quantization import (
    Attends,
    OperandRole,
    Projection,
    inner_tensors,
    role_of,
)
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.locations import source_of
from npuc.ir.remarks import remark
from npuc.ir.tensors import shape_of
from npuc.passes.quant import ranges
from npuc.passes.quant.precision import DEFAULT, precision_of
from npuc.passes.quant.ranges import Range, is_float
from npuc.passes.quant.rare_experts import reach_rare_experts
from npuc.passes.quant.reference import keep_reference
from npuc.passes.quant.samples import Sample, SamplingPass
from npuc.passes.quant.scope import by_size, npu_functions
from npuc.passes.quant.statistics import as_rows, room_for_keys, typical_size
from npuc.passes.quant.sweep import Sweep, is_only_returned

_LEAST_HEADROOM, _MOST_HEADROOM = 1.35, 2.5
_WIDEST_SPAN = 512  # times a typical value, which then still spans 64 codes
_FEWEST_LOGITS, _ROWS_OF_LOGITS = 8192, 128
_CLIP_COST, _KEYS_CLIP_COST = 4.0, 16.0
_LONG_TEXT, _EARLY_KEYS = 8192, 2
_SEAL = "calibration.seal"
_COARSEST_STEP = 0.25  # of a usual row's root mean square: a signal-to-noise ratio of 23 dB


@dataclass(frozen=True)
class Calibrate(SamplingPass):
    """Runs the model on sample text, and records on each op the range of its result.

    `range` is for 16 bits: the values seen, with 1.35 to 2.5 times as much room. A tensor that may
    be held in 8 bits also gets `range8`, the range with the least squared error, in which a clipped
    value counts `clip-cost` times. Keys get a little more than a short text shows. Over a long one
    a few are clipped, but never a sample's first, which every query attends to. Attention gets
    `scores_range`, and a function `range.N` for its float argument N. A function that takes no text
    is run on seeded random inputs.

    An expert that under eight rows chose is given the rows whose router came nearest to it.

    A w8a8 projection whose outliers would leave ordinary values too few codes becomes w8a16.

    With `reuse`, a function keeps the ranges that `compensate-weights{calibrate=true}` found on its
    way through the model, unless something has changed it since.

    ```mlir
    %y = llm.linear %x, %w : tensor<?x8xf32>
    // becomes
    %y = llm.linear %x, %w {range = [-3.25, 4.5]} : tensor<?x8xf32>
    ```
    """

    name = "calibrate"
    clip_cost: float = _CLIP_COST
    reuse: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        keep_reference(op)
        for function in by_size(npu_functions(op)):
            seal = function.attributes.pop(_SEAL, None)
            if not (self.reuse and seal == _seal_of(function)):
                samples = self.samples(op, function)
                measure_arguments(function, samples)
                sweep = Sweep(function, samples)
                for each in sweep.ops():
                    measure(each, sweep, self.clip_cost)
                self.note(function, sweep.__getitem__)


def seal(function: FuncOp) -> None:
    """Note that its ranges are those of the function as it now stands."""
    function.attributes.pop(_SEAL, None)
    function.attributes[_SEAL] = _seal_of(function)


def _seal_of(function: FuncOp) -> StringAttr:
    return StringAttr(hashlib.sha256(str(function).encode()).hexdigest()[:16])


def measure_arguments(function: FuncOp, samples: list[Sample]) -> None:
    for argument in filter(is_float, function.args):
        seen = _Seen()
        for sample in samples:
            seen.add(sample[argument.index])
        seen.with_headroom().record(function, ranges.argument_key(argument.index))


def measure(op: Operation, sweep: Sweep, clip_cost: float = _CLIP_COST) -> None:
    """Run the op, and record its ranges."""
    floats = [result for result in op.results if is_float(result)]
    keys = (*map(ranges.result_key, floats), *map(ranges.inner_key, inner_tensors(op)))
    seen = {key: _Seen() for key in keys}
    narrowed = [result for result in floats if _may_be_narrowed(result)]
    if makes_logits(op) and floats and not narrowed:
        sweep.project_some(op, _ROWS_OF_LOGITS)
        seen[ranges.FULL].add(as_rows(sweep[op.result]))
    else:
        sweep.run(op, lambda _, tensor, values: seen[ranges.inner_key(tensor)].add(values))
        reach_rare_experts(op, sweep)
        for result in floats:
            for array in sweep[result]:
                seen[ranges.result_key(result)].add(array)
    if not floats:
        return
    for result in floats:
        _require_finite(op, seen[ranges.result_key(result)].range)
    for key, found in seen.items():
        found.with_headroom().record(op, key)
    for result in narrowed:
        whole = seen[ranges.result_key(result)].range
        is_key = any(isinstance(use.operation, Attends) and use.index == 1 for use in result.uses)
        if is_key:
            best = _range_of_keys(sweep[result], whole)
        else:
            best = ranges.least_error_range(sweep[result], whole, clip_cost)
        best.record(op, ranges.result_key(result, ranges.NARROW))
        _keep_wide_if_too_coarse(result, best, sweep[result])


def _range_of_keys(samples: list[Array], whole: Range) -> Range:
    """More than was seen, unless the text is so long that its very largest keys are freaks."""
    if sum(map(len, samples)) <= _LONG_TEXT:
        keys, room = np.concatenate(samples), room_for_keys(samples)
        return whole.including(keys.min(axis=0) - room).including(keys.max(axis=0) + room)
    best = ranges.least_error_range(samples, whole, _KEYS_CLIP_COST)
    for keys in samples:
        best = best.including(keys[:_EARLY_KEYS])
    return best


class _Seen:
    """What it gives is the same in whatever order threads add to it."""

    def __init__(self) -> None:
        self._ends, self._sizes = list[float](), list[float]()

    def add(self, values: Array) -> None:
        self._ends += attrs.astuple(Range().including(values))
        self._sizes.append(typical_size(values))

    @property
    def range(self) -> Range:
        return Range().including(np.array(self._ends))

    def with_headroom(self) -> Range:
        """Room for text that calibration didn't see: more, where ordinary values can spare it."""
        affordable = _WIDEST_SPAN * float(np.median(self._sizes)) / max(self.range.peak, 1e-30)
        return self.range.widened(min(max(affordable, _LEAST_HEADROOM), _MOST_HEADROOM))


def makes_logits(op: Operation) -> TypeGuard[Projection]:
    """Logits are costly and have bits to spare, so few rows will do."""
    is_large = isinstance(op, Projection) and shape_of(op.weight)[0] >= _FEWEST_LOGITS
    return is_large and is_only_returned(op) and all(map(llm.weight_of, op.operands[1:]))


def _narrow_projections(value: SSAValue) -> list[Operation]:
    """The projections that would read or write the value in 8 bits."""
    ops = (value.owner, *(use.operation for use in value.uses))
    projections = (op for op in ops if isinstance(op, Projection))
    return [op for op in projections if precision_of(op).activation_bits == 8]


def _may_be_narrowed(value: SSAValue) -> bool:
    return OperandRole.CACHED in map(role_of, value.uses) or bool(_narrow_projections(value))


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
