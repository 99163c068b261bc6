"""`decompose-rmsnorm`: writes each RMSNorm out in primitives."""

from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, f32, f64
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.ir import remarks
from npuc.ir.ops import TensorOp
from npuc.ir.rewriting import Build, functions, replace
from npuc.ir.tensors import element_of, is_integer, is_quantized
from npuc.ir.weights import Weight


@dataclass(frozen=True)
class DecomposeRmsNormPass(ModulePass):
    """Writes each `llm.rms_norm` out in primitives. `fuse-rmsnorm` undoes it exactly.

    Narrow floats are widened first, since their squares overflow. A norm on quantized activations
    is left alone, with a remark: the tensors inside it have no encodings.

    ```mlir
    %y = llm.rms_norm %x {epsilon = 1.0e-05} : tensor<4x8xf32>
    // becomes
    %square = llm.mul %x, %x : tensor<4x8xf32>
    %mean = llm.mean %square {axis = -1} : tensor<4x1xf32>
    %epsilon = llm.weight 1.0e-05 : tensor<f32>
    %sum = llm.add %mean, %epsilon : tensor<4x1xf32>
    %scale = llm.rsqrt %sum : tensor<4x1xf32>
    %y = llm.mul %x, %scale : tensor<4x8xf32>
    ```
    """

    name = "decompose-rmsnorm"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for norm in [o for f in functions(op) for o in f.body.ops if isinstance(o, llm.RmsNormOp)]:
            if any(is_quantized(value) or is_integer(value) for value in (norm.input, norm.result)):
                remarks.remark(norm, "not decomposed: its activations are not floats")
            else:
                replace(norm, _written_out(norm))


def _written_out(norm: llm.RmsNormOp) -> SSAValue:
    build, stem = Build.before(norm), norm.result.name_hint
    placement = {key: value for key, value in norm.attributes.items() if key != "epsilon"}

    def add(part: str, kind: type[TensorOp], *operands: SSAValue, **options: Any) -> SSAValue:
        return build(kind, *operands, name=stem and f"{stem}.{part}", **options, **placement)

    x = norm.input
    if element_of(x) not in (f32, f64):
        x = add("wide", llm.CastOp, x, element=f32)
    mean = add("mean", llm.MeanOp, add("square", llm.MulOp, x, x), axis=-1)
    number = Weight("values", ("float32", norm.option("epsilon")))
    epsilon = llm.constant(build, number, (), name=stem and f"{stem}.epsilon")
    scale = add("scale", llm.RsqrtOp, add("sum", llm.AddOp, mean, epsilon))
    y = add("normal", llm.MulOp, x, scale)
    if norm.weight is not None:
        y = add("weighted", llm.MulOp, y, norm.weight)
    if element_of(y) != element_of(norm.result):
        y = add("narrow", llm.CastOp, y, element=element_of(norm.result))
    y.name_hint = stem
    return y
