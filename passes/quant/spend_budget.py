"""Give more bits to the layers that need them most."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import attrs
import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.interfaces.quantization import HasMatrix, IndexedProjection, Lookup
from npuc.dialects.llm.mixtures import is_router
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.locations import module_path
from npuc.ir.remarks import remark
from npuc.ir.sizes import parse_size, size_text
from npuc.ir.tensors import shape_of
from npuc.passes.quant.couplings import note_couplings
from npuc.passes.quant.gradients import backward
from npuc.passes.quant.grids import Grid, npu_grid, table_grid
from npuc.passes.quant.precision import (
    DEFAULT,
    Precision,
    precision_named,
    precision_of,
)
from npuc.passes.quant.recipes import matches
from npuc.passes.quant.repairs import is_helper
from npuc.passes.quant.rescore_head import is_rescored
from npuc.passes.quant.rounding import round_to_nearest
from npuc.passes.quant.samples import Sample, SamplingPass
from npuc.passes.quant.scope import by_size, is_tower, npu_functions
from npuc.passes.quant.statistics import as_rows, typical_rows

_LEFT_BY_RESCORING = 0.2
_ROWS_JUDGED = 128
_DIRECTIONS_COMPENSATED = 32


@attrs.frozen
class _Choice:
    precision: Precision
    cost: int
    kl: float = 0.0


@dataclass(frozen=True)
class SpendBudget(SamplingPass):
    """Chooses each projection's and embedding's `precision`, so that their weights fit in `size`.

    It back-propagates through the model to estimate the KL that rounding each weight to each of
    `precisions` would cause, then buys the upgrades that save the most KL for each byte. `size` is
    by default so many `bits` a weight. Modules that match a pattern in `keep` stay as they are.
    Where a projection's outputs can make up for each other's errors, as queries and keys can, it
    notes their `couplings` for `compensate-weights`.

    With `time`, it spends cycles instead: a token waits for the weights that share of the time that
    it would at 8 bits. An embedding then costs nothing, since a token reads only its own row,
    and experts cost only as many as a token chooses. Routers stay as they are.

    ```mlir
    %y = llm.linear %x, %w : tensor<?x8xf32>
    // becomes, if it is among the most sensitive
    %y = llm.linear %x, %w {precision = "w8a16"} : tensor<?x8xf32>
    ```
    """

    name = "spend-budget"
    tokens: int = 2048
    size: str | None = None
    precisions: tuple[str, ...] = ("w4a16-pc", "w4a16-b64", "w4a16-b32", "w4a16-b16", "w8a16")
    keep: tuple[str, ...] = ()
    time: float | None = None
    bits: float = 5.25

    def __post_init__(self) -> None:
        super().__post_init__()
        if not [precision_named(name) for name in self.precisions]:
            raise ValueError("it needs at least one precision")
        if self.size is not None:
            parse_size(self.size, "the size budget")
        if self.time is not None and (self.size or not 0 < self.time <= 1):
            raise ValueError("time must be above 0 and at most 1, and cannot go with size")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in by_size(npu_functions(op)):
            menus = {
                each: self._menu(each) for each in function.walk() if isinstance(each, HasMatrix)
            }
            if not menus or is_tower(function):
                continue
            # Probes are rare in real text, and their huge gradients would draw the whole budget.
            budget, samples = self._budget(menus), self.samples(op, function, probed=False)
            tokens = sum(len(sample[0]) for sample in samples)
            for each, inputs, gradients in backward(function, samples):
                if isinstance(each, HasMatrix):
                    kl_of = _estimator(each, inputs, gradients)
                    menus[each] = [
                        attrs.evolve(choice, kl=kl_of(choice.precision) / tokens)
                        for choice in menus[each]
                    ]
            for each, choice in _buy(menus, budget).items():
                choice.precision.assign(each)
                remark(each, f"{choice.precision.name}, for an estimated KL of {choice.kl:.2g}")

    def _menu(self, op: HasMatrix) -> list[_Choice]:
        is_kept = any(matches(module_path(op) or "", pattern) for pattern in self.keep)
        # A repair's side branch is tiny, and carries the values that can least bear rounding.
        is_kept |= is_helper(op) or is_router(op)
        offered = [precision_of(op)] if is_kept else map(precision_named, self.precisions)
        shape = shape_of(op.matrix)
        if isinstance(op, Lookup):
            offered = [each.for_table(shape[1]) for each in offered]
        if isinstance(op, IndexedProjection):
            offered = [each.for_experts() for each in offered]
        fitting = dict.fromkeys(each.fitting(shape[1]) for each in offered)
        return [_Choice(each, self._cost(op, each)) for each in fitting]

    def _cost(self, op: HasMatrix, precision: Precision) -> int:
        shape = shape_of(op.matrix)
        if self.time is None:
            return precision.size_in_bytes(shape)
        if isinstance(op, IndexedProjection):
            return precision.streamed_bytes(shape) * shape_of(op.indices)[1] // op.count
        return 0 if isinstance(op, Lookup) else precision.streamed_bytes(shape)

    def _budget(self, menus: dict[HasMatrix, list[_Choice]]) -> int:
        least = sum(min(choice.cost for choice in menu) for menu in menus.values())
        if self.time is not None:
            return max(least, int(self.time * sum(self._cost(op, DEFAULT) for op in menus)))
        if self.size is None:
            count = sum(int(np.prod(shape_of(op.matrix))) for op in menus)
            return max(least, int(count * self.bits / 8))
        if (budget := parse_size(self.size, "the size budget")) < least:
            raise InputError(
                f"the weights do not fit in {size_text(budget)}: at the fewest bits they take "
                f"{size_text(least)} ({least:,} bytes)",
                help="raise --size-budget",
            )
        return budget


def _estimator(
    op: HasMatrix, inputs: Sequence[Sample], gradients: Sequence[Array]
) -> Callable[[Precision], float]:
    """The KL, summed over the tokens, of rounding the op's matrix to a precision."""
    squares = np.square(arriving := as_rows(gradients))
    make_grid: Callable[[Precision, Array], Grid] = npu_grid
    if isinstance(op, Lookup):
        weight = as_rows([table[tokens] for table, tokens in inputs])
        energy, harm = np.ones(weight.shape[1]), squares.sum(axis=1)
        make_grid = table_grid
    elif isinstance(op, IndexedProjection):
        weight, x = inputs[0][1], np.square(_uncompensated(as_rows([each[0] for each in inputs])))
        x = np.repeat(x, len(squares) // len(x), axis=0)
        is_chosen = np.concatenate([each[2] for each in inputs]).ravel() == np.c_[: op.count]
        harm, energy = ((is_chosen * x.sum(axis=1)) @ squares).ravel(), squares.sum(axis=1) @ x
    else:
        weight, x = inputs[0][1], np.square(_uncompensated(as_rows([each[0] for each in inputs])))
        harm, energy = x.sum(axis=1) @ squares, squares.sum(axis=1) @ x
        harm *= _LEFT_BY_RESCORING if is_rescored(op) else note_couplings(op, weight, arriving)
    energy = energy / max(energy.sum(), 1e-30)
    judged = weight[:: max(1, len(weight) // _ROWS_JUDGED)]
    total = harm @ np.einsum("ij,ij->i", weight, weight) / 2
    per_unit = total / max(np.square(judged).sum(), 1e-30)

    def kl_of(precision: Precision) -> float:
        rounded = round_to_nearest(judged, partial(make_grid, precision), with_values=True)
        return float(per_unit * (np.square(judged - rounded.values) @ energy).sum())

    return kl_of


def _uncompensated(x: Array) -> Array:
    """The inputs less their strongest directions, along which compensation cancels the error."""
    count, typical = min(_DIRECTIONS_COMPENSATED, min(x.shape) // 4), typical_rows(x)
    basis = typical[np.linspace(0, len(x) - 1, count).astype(int)].T
    for _ in range(2):
        basis = np.linalg.qr(typical.T @ (typical @ basis))[0]
    return np.asarray(x - x @ basis @ basis.T)


def _buy(menus: dict[HasMatrix, list[_Choice]], budget: int) -> dict[HasMatrix, _Choice]:
    chosen = {
        op: min(menu, key=lambda choice: (choice.cost, choice.kl)) for op, menu in menus.items()
    }
    left = budget - sum(choice.cost for choice in chosen.values())
    while True:
        upgrades = [
            ((chosen[op].kl - choice.kl) / (choice.cost - chosen[op].cost), op, choice)
            for op, menu in menus.items()
            for choice in menu
            if 0 < choice.cost - chosen[op].cost <= left and choice.kl < chosen[op].kl
        ]
        if not upgrades:
            return chosen
        _, op, choice = max(upgrades, key=lambda upgrade: upgrade[0])
        left, chosen[op] = left - choice.cost + chosen[op].cost, choice
