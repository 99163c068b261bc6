"""`bind-cpu-steps`: the CPU takes over what the host would otherwise do for it in a step."""

import functools
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, i32
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from npuc.dialects import cpu, llm
from npuc.dialects.interfaces.structure import RowWise
from npuc.dialects.model.entries import generates
from npuc.dialects.step import host
from npuc.dialects.step import ops as step
from npuc.dialects.step.variants import target_of, variant_of
from npuc.ir.diagnostics import RefusalError
from npuc.ir.graphs import users
from npuc.ir.locations import at_op
from npuc.ir.ops import TensorOp
from npuc.ir.rewriting import Build, erase_unused, functions, replace, returned, retype, set_name
from npuc.ir.tensors import element_of, shape_of, tensor
from npuc.ir.weights import from_array
from npuc.passes.cpu.lowering.layers import distance_bias
from npuc.passes.cpu.lowering.rewriter import why_not_on_cpu
from npuc.passes.steps.marks import marks_of

# Ops whose row i needs only row i of their operands that aren't constant.
_ROW_BY_ROW = (RowWise, llm.SwiGluOp, llm.AddOp, llm.MulOp, llm.ReshapeOp, llm.LowRankOp)

_ROWLESS = (llm.WeightOp, step.HeldOp)


@dataclass(frozen=True)
class BindCpuStepsPass(ModulePass):
    """Gives attention on the CPU the whole cache and the step's tree, in place of a mask.

    A step that is all on the CPU becomes a single call, too. It looks its rotations up in a table,
    and selects the wanted rows itself, as early as it can: just after the last attention.

    ```mlir
    %y = llm.cached_attention %q, %new_keys, %new_values, %mask, %past_keys, %past_values
        {key_axis = 2, value_axis = 1, target = "cpu"} : tensor<4x2x4xf32>
    // becomes
    %y = cpu.attention %q, %new_keys, %new_values, %parents, %extent, %keys, %values
        {scale = 0.5, target = "cpu"} : tensor<4x2x4xf32>
    ```
    """

    name = "bind-cpu-steps"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            if variant := variant_of(function):
                _Step(function, variant.rows, variant.context).bind()


class _Step:
    def __init__(self, function: FuncOp, rows: int, context: int) -> None:
        self._function, self._rows, self._context = function, rows, context
        self._facts: dict[str, SSAValue] = {}

    def bind(self) -> None:
        ops = list(self._function.body.ops)
        arithmetic = [op for op in ops if isinstance(op, TensorOp) and op.operands]
        is_whole = all(target_of(op) == "cpu" for op in arithmetic)
        for op in ops:
            if isinstance(op, llm.CachedAttentionOp) and target_of(op) == "cpu":
                self._bind_attention(op)
            elif isinstance(op, step.RopeTableOp) and is_whole and not (op.short_span() or op.axes):
                self._look_up_rotations(op)
            elif isinstance(op, step.RopeTableOp):
                _keep_in_float(op)  # LongRoPE's too: only the host knows the text's length
            elif isinstance(op, step.CacheWriteOp) and op.buffer.lifetime is not None:
                _as_entries(op.operands[0], op.buffer.option("holds"))
            elif isinstance(op, step.CacheWriteOp) and op.buffer.option("holds") == "hidden":
                _as_entries(op.operands[0], "value")
        selects = any(isinstance(op, step.WantedRowsOp | step.WantedOp) for op in ops)
        if is_whole and not selects and generates(self._function):
            self._select_wanted_rows()
        erase_unused(self._function)

    def _fact(self, kind: type[step.HostOp]) -> SSAValue:
        if kind.name not in self._facts:
            op = kind.make(types=[tensor([3 if kind is step.ExtentOp else self._rows], i32)])
            Build(InsertPoint.at_start(self._function.body.block)).insert(op)
            set_name(op.results[0], kind.name.partition(".")[2])
            self._facts[kind.name] = op.results[0]
        return self._facts[kind.name]

    def _bind_attention(self, op: llm.CachedAttentionOp) -> None:
        reads = [past.owner for past in op.past if isinstance(past.owner, step.CacheReadOp)]
        refusal = why_not_on_cpu(op) or (len(reads) < len(op.past) and "its past is not a cache")
        if refusal:
            raise RefusalError(at_op(op, f"{op.name} cannot run on the CPU: {refusal}"))
        build, mask, cache = Build.before(op), op.mask.owner, []
        assert isinstance(mask, step.MaskOp)
        options = {"element": element_of(op.result), "scale": op.score_scale, **marks_of(op)}
        options["soft_cap"] = op.soft_cap
        if mask.cache is not None:
            replace(op, build(cpu.CrossAttentionOp, *op.operands, **options))
            return
        for read in reads:
            whole = step.CacheReadOp.make(types=[read.buffer.type], cache=read.cache)
            cache.append(build.insert(whole).result)
            set_name(whole.result, read.result.name_hint)
        entries = _as_entries(op.key, "key"), _as_entries(op.value, "value")
        tree = self._fact(step.ParentsOp), self._fact(step.ExtentOp)
        operands = (op.query, *entries, *tree, *mask.operands, *cache, *distance_bias(build, op))
        options |= {"window": mask.window, "bidirectional": mask.bidirectional}
        replace(op, build(cpu.AttentionOp, *operands, **options))

    def _look_up_rotations(self, op: step.RopeTableOp) -> None:
        build, looked_up = Build.before(op), []
        tables = host.rope_table(np.arange(self._context), np.array(op.option("frequencies")))
        for table, result in zip(tables, op.results, strict=True):
            constant = llm.constant(build, from_array(table), table.shape)
            element = element_of(result)
            looked_up.append(
                build(llm.EmbeddingOp, constant, op.positions, element=element, target="cpu")
            )
        replace(op, *looked_up)

    def _select_wanted_rows(self) -> None:
        end = returned(self._function)
        tail: dict[Operation, None] = {}
        for op in reversed(list(self._function.body.ops)):
            if self._is_by_row(op) and all(u is end or u in tail for u in users(op.results[0])):
                tail[op] = None
        if not all(value.owner in tail for value in end.operands):
            return

        @functools.cache
        def selected(value: SSAValue) -> SSAValue:
            facts = self._fact(step.WantedOp), self._fact(step.ExtentOp)
            name = value.name_hint and f"{value.name_hint}.wanted"
            return Build.before(op)(cpu.WantedRowsOp, value, *facts, name=name, target="cpu")

        for op in reversed(tail):
            op.operands = [
                x if x.owner in tail or isinstance(x.owner, _ROWLESS) else selected(x)
                for x in op.operands
            ]

    def _is_by_row(self, op: Operation) -> bool:
        if not isinstance(op, _ROW_BY_ROW):
            return False
        rank = len(shape_of(op.result))
        for value in (*op.operands, op.result):
            shape = shape_of(value)
            if isinstance(op, llm.LinearOp) and value is op.weight:
                fits = llm.weight_of(value) is not None
            elif isinstance(value.owner, _ROWLESS):
                fits = len(shape) < rank or isinstance(op, llm.LowRankOp)
            else:
                same_rank = len(shape) == rank or isinstance(op, llm.ReshapeOp)
                fits = len(shape) >= 2 and shape[0] == self._rows and same_rank
            if not fits:
                return False
        return True


def _as_entries(value: SSAValue, holds: str) -> SSAValue:
    """Joins the transposition to the cache's layout with the conversion to its type."""
    op = value.owner
    if not isinstance(op, llm.TransposeOp) or target_of(op) != "cpu":
        return value
    if tuple(op.option("order")) != cpu.CacheEntriesOp.ORDERS[holds]:
        return value
    options = {"element": element_of(value), "holds": holds, **marks_of(op)}
    replace(op, entries := Build.before(op)(cpu.CacheEntriesOp, op.input, **options))
    return entries


def _keep_in_float(table: step.RopeTableOp) -> None:
    """Rotations that only the CPU reads need not be rounded."""
    readers = [user for result in table.results for user in users(result)]
    if all(isinstance(op, llm.RopeOp) and target_of(op) == "cpu" for op in readers):
        for result in table.results:
            retype(result, tensor(shape_of(result)))
