"""Choose the precision of projections."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.dialects.interfaces.quantization import HasMatrix, Projection
from npuc.dialects.llm.mixtures import is_router
from npuc.ir.diagnostics import InputError, nearest
from npuc.ir.locations import module_path
from npuc.ir.remarks import remark
from npuc.ir.tensors import shape_of
from npuc.passes.quant.precision import precision_named, precision_of
from npuc.passes.quant.recipes import matches
from npuc.passes.quant.scope import is_tower, npu_functions


@dataclass(frozen=True)
class AssignPrecision(ModulePass):
    """Marks projections and embeddings with a `precision`, for the quantization passes to follow.

    `modules` is a pattern with `*` and `[…]` that matches a module's path or any dotted part of it,
    such as `down_proj`, `layers.3` or `model.layers.*.mlp`. A later run overrides an earlier one.
    A vision tower is left out unless the pattern names it: fewer bits would not make it faster.
    So is a router of experts, which is small, and whose errors change what is computed.

    ```mlir
    %y = llm.linear %x, %w : tensor<?x8xf32>
    // becomes, under assign-precision{precision=w4a16-b16}
    %y = llm.linear %x, %w {precision = "w4a16-b16"} : tensor<?x8xf32>
    ```
    """

    name = "assign-precision"
    precision: str = "w8a16"
    modules: str = "*"

    def __post_init__(self) -> None:
        precision_named(self.precision)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        precision = precision_named(self.precision)
        wanted = [f for f in npu_functions(op) if self.modules != "*" or not is_tower(f)]
        ops = [each for function in wanted for each in function.body.block.ops]
        projections = [each for each in ops if isinstance(each, HasMatrix)]
        chosen = [each for each in projections if matches(module_path(each) or "", self.modules)]
        if not chosen and self.modules != "*":
            paths = [path for each in projections if (path := module_path(each))]
            match = nearest(self.modules, [*paths, *(path.split(".")[-1] for path in paths)])
            raise InputError(
                f"no projection's module matches '{self.modules}'",
                help=f"did you mean '{match}'?" if match else f"the first are {paths[:7]}",
            )
        for each in (each for each in chosen if self.modules != "*" or not is_router(each)):
            precision.assign(each)
            if (possible := precision_of(each)) != precision:
                remark(each, f"{possible.name}: experts cannot have {precision.name}")
                possible.assign(each)
            if isinstance(each, Projection):
                inputs = shape_of(each.weight)[1]
                if (fitting := precision.fitting(inputs)) != precision:
                    remark(each, f"{fitting.name}: {precision.block} does not divide {inputs}")
                    fitting.assign(each)
