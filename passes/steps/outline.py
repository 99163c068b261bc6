"""`outline`: a step's arithmetic moves into graphs, and its program is what remains."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from npuc.dialects import llm
from npuc.dialects.step import ops as step
from npuc.dialects.step.variants import BINARY, PART, TARGET, is_step, target_of
from npuc.ir.graphs import producers, regions, users
from npuc.ir.rewriting import erase_unused, functions, returned, retype
from npuc.ir.symbols import symbol_name
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import OPEN, element_of, is_static, shape_of, tensor

_PLACEMENT = (TARGET, BINARY, PART)


@dataclass(frozen=True)
class OutlinePass(ModulePass):
    """Moves each step's arithmetic into graph functions, and leaves host ops and calls.

    Ops share a graph if they have the same `target`, `binary` and `part`, and no op of another
    graph has to run between them. Each graph gets its own copy of the constants that it names.
    Graphs that come out alike, such as the LM heads of several steps, become one.

    ```mlir
    %y = llm.linear %x, %w : tensor<8x16xf32>
    // becomes
    %y = step.call @prefill_8x32_0(%x) : tensor<8x16xf32>
    ```
    """

    name = "outline"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        outliner = _Outliner({symbol_name(each) for each in op.ops}, {})
        for function in filter(_has_graphs_inside, functions(op)):
            outliner.outline(function)


def _has_graphs_inside(function: FuncOp) -> bool:
    home = target_of(function)
    return is_step(function) or any(target_of(op) != home for op in function.body.ops)


def _stays(op: Operation) -> bool:
    return isinstance(op, step.HostOp | ReturnOp)


def _is_copied(op: Operation) -> bool:
    return isinstance(op, llm.WeightOp) and not any(map(_stays, users(op.result)))


def _spread_binaries(function: FuncOp) -> None:
    """An NPU op that was made after `shard` goes where the one before it did."""
    ops = [op for op in function.body.ops if not _stays(op) and not _is_copied(op)]
    binary = next((op.attributes[BINARY] for op in ops if BINARY in op.attributes), None)
    if binary is None:
        return
    for op in ops:
        binary = op.attributes.setdefault(BINARY, binary)
        if target_of(op) != "npu":
            del op.attributes[BINARY]


def _group(op: Operation) -> Hashable:
    if _stays(op):
        return op
    on_all_rows = all(map(is_static, op.results))
    return (target_of(op), op.attributes.get(BINARY), op.attributes.get(PART), on_all_rows)


@dataclass
class _Outliner:
    taken: set[str | None]
    known: dict[Hashable, FuncOp]

    def outline(self, function: FuncOp) -> None:
        erase_unused(function)
        _spread_binaries(function)
        block, end = function.body.block, InsertPoint.before(returned(function))
        # Host ops that wait for no graph come first, so that they never split one.
        early: dict[Operation, None] = {}
        for op in block.ops:
            is_source = isinstance(op, step.HostOp) and not isinstance(op, step.CallOp)
            if is_source and all(producer in early for producer in producers(op)):
                early[op] = None
        rest = [op for op in list(block.ops)[:-1] if op not in early and not _is_copied(op)]
        for region in [*([op] for op in early), *regions(rest, _group)]:
            if _stays(region[0]):
                region[0].detach()
                Rewriter.insert_op(region[0], end)
            else:
                Rewriter.insert_op(self._call(function, region), end)
                for op in reversed(region):
                    Rewriter.erase_op(op)
        erase_unused(function)

    def _call(self, function: FuncOp, region: list[Operation]) -> step.CallOp:
        inside = set(region)
        operands = dict.fromkeys(operand for op in region for operand in op.operands)
        outside = [value for value in operands if value.owner not in inside]
        inputs = [
            v for v in outside if not (isinstance(v.owner, Operation) and _is_copied(v.owner))
        ]
        outputs = [r for op in region for r in op.results if not inside.issuperset(users(r))]
        batch = _batch(function, region[0])
        graph = _graph(region, inputs, outputs, batch)
        if (shared := self.known.setdefault(_structure(graph), graph)) is graph:
            stem = function.sym_name.data
            names = (f"{stem}_{number}" for number in range(len(self.taken) + 1))
            name = next(name for name in names if name not in self.taken)
            self.taken.add(name)
            graph.properties["sym_name"] = to_attribute(name)
            Rewriter.insert_op(graph, InsertPoint.before(function))
        call = step.CallOp.make(
            *inputs,
            types=[value.type for value in outputs],
            callee=SymbolRefAttr(shared.sym_name),
            **({} if batch == OPEN else {"batch": batch}),
        )
        for old, new in zip(outputs, call.results, strict=True):
            new.name_hint = old.name_hint
            old.replace_uses_with_if(new, lambda use: use.operation not in inside)
        return call


def _batch(function: FuncOp, op: Operation) -> int:
    """The rows to build the op's graph for, if it runs on the wanted rows or on pooled ones."""
    if all(map(is_static, op.results)):
        return OPEN
    selections = (x for x in function.body.ops if isinstance(x, step.WantedRowsOp | step.PoolOp))
    return next((selection.option("batch", 1) for selection in selections), OPEN)


def _graph(
    region: list[Operation], inputs: Sequence[SSAValue], outputs: Sequence[SSAValue], batch: int
) -> FuncOp:
    def fixed(value: SSAValue) -> Attribute:
        if batch == OPEN:
            return value.type
        return tensor([batch if n == OPEN else n for n in shape_of(value)], element_of(value))

    graph = FuncOp("graph", ([*map(fixed, inputs)], [*map(fixed, outputs)]))
    graph.attributes[TARGET] = to_attribute(target_of(region[0]))
    if BINARY in region[0].attributes:
        graph.attributes[BINARY] = region[0].attributes[BINARY]
    block = graph.body.block
    copies: dict[SSAValue, SSAValue] = dict(zip(inputs, block.args, strict=True))
    for original, argument in copies.items():
        argument.name_hint = original.name_hint

    def copy(op: Operation) -> None:
        clone = op.clone(copies)
        clone.attributes = {k: v for k, v in clone.attributes.items() if k not in _PLACEMENT}
        block.add_op(clone)
        for original, result in zip(op.results, clone.results, strict=True):
            copies[original] = retype(result, fixed(original))

    for op in region:
        for constant in producers(op):
            if constant.results[0] not in copies and _is_copied(constant):
                copy(constant)
        copy(op)
    block.add_op(ReturnOp(*(copies[value] for value in outputs)))
    return graph


def _structure(graph: FuncOp) -> Hashable:
    """Equal for graphs that compute the same thing in the same way."""
    numbers: dict[SSAValue, int] = {value: index for index, value in enumerate(graph.args)}
    rows: list[Hashable] = [graph.function_type, *graph.attributes.items()]
    for op in graph.body.ops:
        operands = tuple(numbers[operand] for operand in op.operands)
        settings = (*op.attributes.items(), *op.properties.items())
        rows.append((op.name, operands, settings, tuple(op.result_types)))
        numbers |= {result: len(numbers) + index for index, result in enumerate(op.results)}
    return tuple(rows)
