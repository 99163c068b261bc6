"""`lower-to-qnn`: llm and qdq ops become the nodes of a QNN graph."""

from dataclasses import dataclass

import attrs
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from npuc.dialects.qnn.convert import append_node
from npuc.dialects.step.variants import graphs
from npuc.ir import progress
from npuc.ir.diagnostics import Diagnostic, RefusalError
from npuc.ir.rewriting import Build, returned
from npuc.ir.tensors import is_static
from npuc.passes.htp.lowering.choices import Choices
from npuc.passes.htp.lowering.function import (
    LoweredBody,
    StoredWeights,
    context_of,
    lower_function,
    rows_of,
)
from npuc.passes.htp.split_heads import split_heads
from npuc.targets.bundle.settings import GRAPH_OPTIONS, read_setting, write_setting
from npuc.targets.htp.records import GraphOptions

_MOST_PIECES = 256
_LAST_SCHEDULE = 23


@dataclass(frozen=True)
class LowerToQnnPass(Choices, ModulePass):
    """Writes each NPU graph's llm and qdq ops as qnn ops, and keeps its signature.

    It leaves alone step programs, CPU functions, and functions with open sizes. With `max-rows` or
    `max-context` it lowers only the graphs within those limits, so that each kind of step can have
    its own choices. If any op has no lowering, all such ops are listed and no op is lowered.

    The other options are choices that change a graph's speed: `attention` (head, group, batched),
    `keys` (concat, apart), `mask` (select, add), `scale` (query, scores, softmax), `projections`
    (head, whole, joined), `rope` (halves, split, swap), `norm` (native, mirror, centred),
    `experts` (slots, fewer, all), `norm-pieces`, `mlp-pieces`, `logit-pieces`, `height`,
    `order` (stage, head), `wide-products` and `schedule`. Only `norm=centred` changes results by
    more than rounding. docs/reference/lowering.md explains each.

    ```mlir
    %y = llm.linear %x, %w : tensor<4x16xf32>
    // becomes
    %image = qnn.reshape %x : tensor<1x1x4x8xf32>
    %product = qnn.conv2d %image, %filter {stride = [1, 1], ...} : tensor<1x1x4x16xf32>
    %y = qnn.reshape %product : tensor<4x16xf32>
    ```
    """

    name = "lower-to-qnn"

    max_rows: int | None = None
    max_context: int | None = None

    def __post_init__(self) -> None:
        for option in ("norm_pieces", "mlp_pieces", "logit_pieces", "height"):
            if (value := getattr(self, option)) is not None and not 1 <= value <= _MOST_PIECES:
                raise ValueError(f"{option.replace('_', '-')} must be from 1 to {_MOST_PIECES}")
        if self.schedule is not None and not 0 <= self.schedule <= _LAST_SCHEDULE:
            raise ValueError(f"schedule must be from 0 to {_LAST_SCHEDULE}")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        wanted, stored = list(filter(self._wants, graphs(op, "npu"))), StoredWeights()
        for function in wanted:
            split_heads(function)
        results = {f: lower_function(f, self, stored) for f in progress.track(wanted)}
        if failures := [failure for each in results.values() for failure in each.failures]:
            raise RefusalError(*_by_cause(failures))
        for function, lowered in results.items():
            _replace_body(function, lowered)
            if self.schedule is not None:
                options = read_setting(function, GRAPH_OPTIONS, GraphOptions) or GraphOptions()
                write_setting(
                    function, GRAPH_OPTIONS, attrs.evolve(options, schedule=self.schedule)
                )

    def _wants(self, function: FuncOp) -> bool:
        return (
            all(map(is_static, function.args))
            and any(op.dialect_name() not in ("qnn", "func") for op in function.body.ops)
            and (self.max_rows is None or rows_of(function) <= self.max_rows)
            and (self.max_context is None or context_of(function) <= self.max_context)
        )


def _by_cause(failures: list[Diagnostic]) -> list[Diagnostic]:
    """One diagnostic for each reason, which lists the other places where it holds."""
    groups: dict[str, dict[str | None, Diagnostic]] = {}
    for failure in failures:
        groups.setdefault(failure.message, {}).setdefault(failure.place, failure)
    return [
        attrs.evolve(first, notes=(*first.notes, *(f"also at {other.place}" for other in others)))
        for first, *others in (group.values() for group in groups.values())
    ]


def _replace_body(function: FuncOp, lowered: LoweredBody) -> None:
    end = returned(function)
    block, point = function.body.block, InsertPoint.before(end)
    old = list(block.ops)[:-1]
    values: dict[str, SSAValue] = {
        tensor.name: argument for tensor, argument in zip(lowered.inputs, block.args, strict=True)
    }
    for node, origin in lowered.nodes:
        append_node(Build(point, origin.location), node, values)
    end.operands = [values[tensor.name] for tensor in lowered.outputs]
    for op in reversed(old):
        block.erase_op(op)
