"""`skip-spare-rows`: a CPU step pays only for the rows that it uses."""

from dataclasses import dataclass

import networkx as nx
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import cpu, llm
from npuc.dialects.cpu.base import storage_of
from npuc.dialects.cpu.checks import extent_of
from npuc.dialects.interfaces.state import Carrying
from npuc.dialects.step.variants import graphs
from npuc.ir.remarks import remark


@dataclass(frozen=True)
class SkipSpareRowsPass(ModulePass):
    """Marks the kernel calls that need compute only a step's rows in use, or its wanted rows.

    So one CPU function serves any number of rows up to its own, with no padding. A call is marked
    if row-by-row calls connect it to attention or to `cpu.wanted_rows`. A function with any call
    that mixes rows otherwise is left as it is.

    ```mlir
    %y = cpu.matmul %x, %w : tensor<4x16xf32>
    // becomes
    %y = cpu.matmul %x, %w {live = "rows"} : tensor<4x16xf32>
    ```
    """

    name = "skip-spare-rows"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in graphs(op, "cpu"):
            if extent_of(function) is None:
                continue
            if mixer := next(filter(_mixes_rows, function.body.ops), None):
                remark(mixer, "every row is computed, because this op may mix them")
            else:
                _mark(function)


def _mixes_rows(op: Operation) -> bool:
    if isinstance(op, cpu.ViewOp):
        is_computed = isinstance(storage_of(op.input)[0].owner, cpu.KernelOp)
        return is_computed and not op.keeps_rows
    return isinstance(op, cpu.ConcatOp) or (isinstance(op, cpu.StridedOp) and not op.keeps_rows)


def _mark(function: FuncOp) -> None:
    # Tensors that have the same rows are connected, and "rows" and "wanted" stand for theirs.
    same_rows: nx.Graph[SSAValue | str] = nx.Graph()
    same_rows.add_nodes_from(("rows", "wanted"))
    for op in function.body.ops:
        if isinstance(op, cpu.AttentionOp):
            nx.add_star(same_rows, ["rows", op.query, op.keys, op.values, op.result])
        elif isinstance(op, cpu.WantedRowsOp):
            same_rows.add_edges_from([("rows", op.input), ("wanted", op.result)])
        elif isinstance(op, cpu.RowOp):
            operands = [op.operands[index] for index in op.BY_ROW]
            results = op.results[:1] if isinstance(op, Carrying) else op.results
            nx.add_star(same_rows, [*results, *(x for x in operands if not llm.weight_of(x))])
        elif isinstance(op, cpu.ViewOp) and op.keeps_rows:
            same_rows.add_edge(op.input, op.result)
    for live in ("wanted", "rows"):
        for value in nx.node_connected_component(same_rows, live):
            if isinstance(value, OpResult) and isinstance(value.op, cpu.RowOp):
                value.op.attributes["live"] = StringAttr(live)
