"""Mend the ops that would be too noisy once rounded."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.dialects.interfaces.quantization import Attends, Lookup
from npuc.ir.rewriting import Build, functions
from npuc.ir.tensors import shape_of
from npuc.passes.quant import centre_table
from npuc.passes.quant.constants import float_weight
from npuc.passes.quant.repairs import CENTRE, CENTRE_TABLE, SHRINK, SPLIT, Repair, cannot_repair
from npuc.passes.quant.shrink_rows import shrink
from npuc.passes.quant.split_channels import Branch
from npuc.passes.quant.split_experts import ExpertsBranch


@dataclass(frozen=True)
class RepairOutliers(ModulePass):
    """Makes the repairs that `smooth-outliers{prescribe=true}` marked. Exact in float.

    A mark is an attribute that you can edit or write. Its `with` says how to make the repair, and
    `before` and `after` are estimates of the op's signal-to-noise ratio in decibels.

    - `repair.split_channels`, on an MLP's last elementwise op: those channels go through a small
      MLP of their own, so that they no longer set the scale of the others. Among experts, the
      channels are counted one expert's after another's.
    - `repair.centre_keys`, on attention: that constant is taken from every key.
    - `repair.centre_table`, on an embedding: what its rows share is added after the lookup.
    - `repair.shrink_rows`, on a writer of the residual stream: a row longer than that root mean
      square is scaled down, with all that is later added to it. Only a norm's epsilon notices.

    `quantize` follows one more, `repair.widen_cache`.

    ```mlir
    %h = llm.swiglu %gate, %up {repair.split_channels = {with = [7]}} : tensor<?x64xf32>
    %y = llm.linear %h, %down : tensor<?x8xf32>
    // becomes, with channel 7 moved into the weights of the new projections
    %h.outliers = llm.swiglu %gate.outliers, %up.outliers : tensor<?x32xf32>
    %h = llm.swiglu %gate, %up : tensor<?x64xf32>
    %y = llm.linear %h, %down : tensor<?x8xf32>
    %y.outliers = llm.linear %h.outliers, %down.outliers : tensor<?x8xf32>
    %y.sum = llm.add %y, %y.outliers : tensor<?x8xf32>
    ```
    """

    name = "repair-outliers"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            for remedy, make in _REMEDIES.items():
                for each in list(function.body.block.ops):
                    if repair := Repair.taken_from(each, remedy):
                        repair.record(each, make(each, repair))


def _split(op: Operation, repair: Repair) -> str:
    branch, experts = Branch.ending_in(op.results[0]), ExpertsBranch.ending_in(op.results[0])
    if not (branch or experts):
        raise cannot_repair(op, SPLIT, "it must be elementwise, between float projections")
    chosen, width = repair.detail, experts.width if experts else shape_of(op.results[0])[-1]
    if not (isinstance(chosen, list) and chosen and all(at in range(width) for at in chosen)):
        raise cannot_repair(op, SPLIT, f"`with` must list channels from 0 to {width - 1}")
    chosen = sorted({int(at) for at in chosen})
    pairs: list[tuple[Operation, Operation]] = [*branch.split(chosen).items()] if branch else []
    pairs += [(experts.mixture.mix, experts.split(chosen))] if experts else []
    for writer, small in pairs:
        if moved := Repair.taken_from(writer, SHRINK):
            moved.prescribe(small)
    return f"{len(chosen)} huge channel{'s' * (len(chosen) > 1)} split off"


def _centre(op: Operation, repair: Repair) -> str:
    if not (isinstance(op, Attends) and op.ignores_shifts()):
        raise cannot_repair(op, CENTRE, "it is not plain softmax attention")
    if not isinstance(repair.detail, llm.WeightAttr):
        raise cannot_repair(op, CENTRE, "`with` must be a #llm.data<…> of [kv_heads, size]")
    build, keys = Build.before(op), op.operands[1]
    name = f"{keys.name_hint or 'keys'}.centred"
    centre = llm.constant(build, repair.detail.data, shape_of(keys)[1:], name=f"{name}.weight")
    op.operands[1] = build(llm.SubOp, keys, centre, name=name)
    return "keys centred"


def _shrink(op: Operation, repair: Repair) -> str:
    if not (isinstance(repair.detail, int | float) and repair.detail > 0):
        raise cannot_repair(op, SHRINK, "`with` must be a positive number")
    if not shrink(op, repair.detail):
        raise cannot_repair(op, SHRINK, "it must be a float matrix's op that only norms depend on")
    return "huge rows of the residual stream shrunk"


def _centre_table(op: Operation, repair: Repair) -> str:
    if not (isinstance(op, Lookup) and (table := float_weight(op.table))):
        raise cannot_repair(op, CENTRE_TABLE, "it must look rows up in a float constant")
    centre_table.centre(op, table)
    return "table centred"


# A split moves its projection's shrinking to the small one. A table is centred once shrunk.
_REMEDIES = {SPLIT: _split, CENTRE: _centre, SHRINK: _shrink, CENTRE_TABLE: _centre_table}
