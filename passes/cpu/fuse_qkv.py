"""`fuse-qkv`: projections of one input become one product on the CPU."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import blocks, llm
from npuc.dialects.cpu.products import format_of
from npuc.dialects.step.variants import graphs
from npuc.ir import weights
from npuc.ir.locations import module_location, module_path
from npuc.ir.rewriting import Build, erase_unused, replace
from npuc.ir.tensors import shape_of
from npuc.ir.weights import Weight
from npuc.passes.cpu.fusing import candidates
from npuc.passes.quant.constants import float_weight
from npuc.passes.steps.marks import marks_of


@dataclass(frozen=True)
class FuseQkvPass(ModulePass):
    """In CPU functions, joins the projections that share an input and a format, as Q, K and V do.

    Their input is then rounded to blocks once, and the threads meet once. The slices become views,
    so nothing is copied. It is exact. Run `fuse-swiglu` first, or this takes gate and up too.

    ```mlir
    %q = llm.linear %x, %wq : tensor<4x8xf32>
    %k = llm.linear %x, %wk : tensor<4x4xf32>
    // becomes
    %qk = llm.linear %x, %wqk : tensor<4x12xf32>
    %q = llm.slice %qk {axis = 1, start = 0, stop = 8} : tensor<4x8xf32>
    %k = llm.slice %qk {axis = 1, start = 8, stop = 12} : tensor<4x4xf32>
    ```
    """

    name = "fuse-qkv"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        groups: dict[tuple[SSAValue, str], list[llm.LinearOp]] = {}
        for linear in candidates(op, llm.LinearOp):
            if len(shape_of(linear.input)) == 2 and all(map(llm.weight_of, linear.operands[1:])):
                groups.setdefault((linear.input, format_of(linear.weight)), []).append(linear)
        for group in groups.values():
            if len(group) > 1:
                _fuse(group)
        for function in graphs(op, "cpu"):
            erase_unused(function)


def _stacked(matrices: list[SSAValue]) -> Weight:
    """Blocks are joined as bytes, so that they stay unchanged."""
    parts = [weight for matrix in matrices if (weight := float_weight(matrix))]
    if held := [pair for part in parts if (pair := blocks.blocks_of(part))]:
        packed = weights.concat([packed for packed, _ in held], 0)
        return blocks.as_blocks(packed, held[0][1], shape_of(matrices[0])[1])
    return weights.concat(parts, 0)


def _fuse(group: list[llm.LinearOp]) -> None:
    first, build = group[0], Build.before(group[0])
    parent, *others = {(module_path(op) or "").rpartition(".")[0] for op in group}
    if parent and not others:
        build.location = module_location(parent)
    widths = [shape_of(op.weight)[0] for op in group]
    total, inputs = sum(widths), shape_of(first.weight)[1]
    constants = [llm.constant(build, _stacked([op.weight for op in group]), (total, inputs))]
    if any(op.bias is not None for op in group):
        biases = [
            float_weight(op.bias) or Weight("full", ((width,), 0.0))
            for op, width in zip(group, widths, strict=True)
        ]
        constants.append(llm.constant(build, weights.concat(biases, 0), (total,)))
    name = first.result.name_hint and f"{first.result.name_hint}.joined"
    joined, start = build(llm.LinearOp, first.input, *constants, name=name, **marks_of(first)), 0
    for op, width in zip(group, widths, strict=True):
        replace(op, Build.before(op)(llm.SliceOp, joined, axis=1, start=start, stop=start + width))
        start += width
