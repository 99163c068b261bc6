"""What the CPU's fusions ask of the ops that they join."""

from collections.abc import Iterator
from typing import TypeVar

from xdsl.dialects.builtin import ModuleOp, f32
from xdsl.ir import Operation

from npuc.dialects.interfaces.quantization import IndexedProjection
from npuc.dialects.step.variants import graphs, target_of
from npuc.ir.tensors import element_of, is_static
from npuc.passes.patterns.rewrite import Rewrite

_Op = TypeVar("_Op", bound=Operation)


def is_plain(op: Operation) -> bool:
    """Whether its tensors, but for indices, are float32 and of fixed sizes, as the kernels need."""
    indices = op.indices if isinstance(op, IndexedProjection) else None
    values = (value for value in (*op.operands, *op.results) if value is not indices)
    return all(element_of(value) == f32 and is_static(value) for value in values)


def candidates(module: ModuleOp, kind: type[_Op]) -> Iterator[_Op]:
    """The plain ops of this kind in CPU functions. The caller may rewrite as it goes."""
    ops = [op for function in graphs(module, "cpu") for op in function.body.ops]
    return (op for op in ops if isinstance(op, kind) and op.parent and is_plain(op))


class CpuFusion(Rewrite):
    """A rewrite of plain ops in CPU functions."""

    def considers(self, root: Operation) -> bool:
        function = root.parent_op()
        return function is not None and target_of(function) == "cpu" and is_plain(root)
