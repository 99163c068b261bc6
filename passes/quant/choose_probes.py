"""Find the tokens that calibration must see, though its text may lack them."""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.dialects.interfaces.quantization import Lookup
from npuc.dialects.model.entries import entry_of
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import shape_of
from npuc.passes.quant.channels import is_adjustable
from npuc.passes.quant.constants import finite_values, float_weight
from npuc.passes.quant.samples import PROBES, special_tokens
from npuc.passes.quant.scope import npu_functions
from npuc.passes.quant.statistics import row_energies

_OF_EACH_KIND = 8
_PROJECTIONS_READ = 16  # later layers no longer see much of a token's own embedding
_LOUD = 3.0  # times the median row's length
_MOST_LOUD_ROWS = 16


@dataclass(frozen=True)
class ChooseProbes(ModulePass):
    """Lists in `calibration.probes` the tokens that every pass that runs the model then runs too.

    They are the tokenizer's special ones, those with the longest or the most peaked embeddings,
    those that most excite the longest rows of the first layers' weights, and any in `tokens`. A
    rare token that drives one channel far beyond the others is most likely among them.

    ```mlir
    builtin.module {
    // becomes
    builtin.module attributes {calibration.probes = [2, 17, 4051]} {
    ```
    """

    name = "choose-probes"
    tokens: tuple[int, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in filter(entry_of, npu_functions(op)):
            lookups = (use.operation for use in function.args[0].uses)
            tables = [each.table.owner for each in lookups if isinstance(each, Lookup)]
            if tables and isinstance(constant := tables[-1], llm.WeightOp):
                table = finite_values(constant)
                for token in (token for token in self.tokens if not 0 <= token < len(table)):
                    raise InputError(f"cannot probe token {token}: the model has {len(table)}")
                special = [token for token in special_tokens(op) if token < len(table)]
                found = [*self.tokens, *special[:_OF_EACH_KIND], *_unusual(table, function)]
                op.attributes[PROBES] = to_attribute(list(dict.fromkeys(found)))


def _unusual(table: Array, function: FuncOp) -> list[int]:
    lengths = np.sqrt(row_energies(table)) + 1e-30
    peaks = np.maximum(table.max(axis=1), -table.min(axis=1)) / lengths
    found = [np.argsort(-sizes, kind="stable")[:_OF_EACH_KIND] for sizes in (lengths, peaks)]
    responses = table @ _loud_rows(function, table.shape[1]).T / lengths[:, None]
    return [*map(int, np.concatenate([*found, responses.argmax(axis=0), responses.argmin(axis=0)]))]


def _loud_rows(function: FuncOp, width: int) -> Array:
    """The rows that stand out most in the weights that could read an embedding."""
    ops = filter(is_adjustable, function.body.block.ops)
    readers = [float_weight(op.weight) for op in ops if shape_of(op.weight)[1] == width]
    loudness, rows = [np.zeros(0)], [np.zeros((0, width), np.float32)]
    for weight in (each.read() for each in readers[:-1][:_PROJECTIONS_READ] if each):
        lengths = np.sqrt(row_energies(weight))
        lengths /= np.median(lengths) + 1e-30
        loudness.append(lengths[lengths > _LOUD])
        rows.append(weight[lengths > _LOUD])
    return np.concatenate(rows)[np.argsort(-np.concatenate(loudness))[:_MOST_LOUD_ROWS]]
