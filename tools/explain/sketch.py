"""Lowering a model without its data, to see what the NPU will be asked before that takes minutes.

Ranges and rounded weights are placeholders of the right kinds. Every op, type and shape is the one
that a compile would give, but for the few ops that it adds where calibration finds outliers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.dialects.encodings import Blockwise, Encoding, PerAxis
from npuc.dialects.interfaces.quantization import inner_tensors
from npuc.dialects.model.entries import entry_of
from npuc.dialects.qdq import QuantizedType
from npuc.dialects.qnn.convert import is_lowered
from npuc.dialects.step import ops as step
from npuc.dialects.step import variants
from npuc.importers.contents import Checkpoint
from npuc.ir import progress, remarks
from npuc.ir.diagnostics import InputError
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.pipeline import parse_pipeline
from npuc.ir.rewriting import functions
from npuc.ir.tensors import is_quantized, shape_of
from npuc.ir.weights import Weight
from npuc.passes.options import CompileOptions
from npuc.passes.pipelines import compile_pipeline
from npuc.passes.quant import ranges
from npuc.passes.quant.constants import set_constant
from npuc.passes.quant.precision import precision_of
from npuc.passes.quant.quantize import keeps_16_bits
from npuc.passes.quant.ranges import Range, is_float
from npuc.passes.quant.samples import SamplingPass
from npuc.passes.quant.scope import npu_functions

# Off centre, as most calibrated ranges are.
_ASSUMED_RANGE = Range(-7.0, 9.0)
_ASSUMED_SCALE = 1e-3
_ROUNDED = (llm.LinearOp, llm.IndexedLinearOp, llm.EmbeddingOp)
_AFTER_LOWERING = ("legalize", "set-target")
_READ_WEIGHTS = (
    "choose-probes",
    "balance-cache",
    "quantize-blocks",
    "lower-to-cpu",
    "skip-spare-rows",
    "plan-buffers",
)


def _filled(dtype: str, value: float, shape: Sequence[int]) -> Weight:
    return Weight("broadcast", (Weight("values", (dtype, value)), tuple(shape)))


def _assume_rounded(op: Operation, index: int, number: int) -> None:
    outputs, inputs = shape = shape_of(op.operands[index])
    precision = precision_of(op).fitting(inputs)
    scales = _filled("float32", _ASSUMED_SCALE, [outputs])
    encoding: Encoding = PerAxis(0, scales, 4 if precision.weight_bits == 4 else None)
    if precision.block and isinstance(op, llm.LinearOp):
        blocks = inputs // precision.block
        encoding = Blockwise(0, blocks, scales, _filled("uint8", 1, [outputs, blocks]))
    # Weights that are written alike would be held once, and so be estimated to stream once.
    one = Weight("values", ("int8", (1, *map(int, str(number))))).slice(0, 0, 1)
    set_constant(op, index, Weight("broadcast", (one, shape)), QuantizedType.of("s8", encoding))


def _assume_calibrated(function: FuncOp) -> None:
    for key in (ranges.argument_key(each.index) for each in function.args if is_float(each)):
        if key not in function.attributes:
            _ASSUMED_RANGE.record(function, key)
    for number, op in enumerate(list(function.body.block.ops)):
        if isinstance(op, llm.WeightOp) or not any(map(is_float, op.results)):
            continue
        if ranges.FULL not in op.attributes:
            _ASSUMED_RANGE.record(op, ranges.FULL)
        for name in inner_tensors(op):
            if name not in op.attributes:
                _ASSUMED_RANGE.record(op, ranges.inner_key(name))
        if not isinstance(op, _ROUNDED) or keeps_16_bits(op):
            continue
        if is_float(op.matrix) and llm.weight_of(op.matrix):
            _assume_rounded(op, op.MATRIX, number)


def is_model(module: ModuleOp) -> bool:
    """Whether it is a model that has not been lowered, rather than a set of graphs."""
    found = list(functions(module))
    has_steps = any(variants.is_step(f) or entry_of(f) for f in found)
    return has_steps and not any(map(is_lowered, found))


def _next_pass(module: ModuleOp) -> str | None:
    """The first pass of the compile pipeline that a model has still to go through."""
    steps = [function for function in functions(module) if variants.variant_of(function)]
    if any(isinstance(op, step.CallOp) for function in steps for op in function.body.ops):
        is_assigned = all(graph.arg_attrs for graph in variants.graphs(module, "npu"))
        return "clean-up" if is_assigned else "assign-io"
    if steps:
        return "partition"
    if variants.caches(module) or any(isinstance(op, step.MaskOp) for op in module.walk()):
        return "specialize"
    ops = (op for f in npu_functions(module) for op in f.body.ops if op.operands)
    is_rounded = any(is_quantized(result) for op in ops for result in op.results)
    return "bind-kv-cache" if is_rounded else None


def _passes_left(module: ModuleOp, options: CompileOptions) -> list[ModulePass]:
    passes = parse_pipeline(compile_pipeline(options))
    names = [each.name for each in passes]
    start = _next_pass(module)
    return passes[names.index(start) if start in names else 0 :]


def sketch(
    module: ModuleOp,
    options: CompileOptions,
    legalize: bool = False,
    changed: Callable[[ModulePass], ModulePass] = lambda step: step,
) -> bool:
    """Take a model, at any stage, as far as `qnn` ops. Returns whether any data was made up."""
    is_made_up = False
    for each in progress.track(_passes_left(module, options)):
        if each.name == "quantize":
            is_made_up = True
            for function in npu_functions(module):
                _assume_calibrated(function)
        is_wanted = each.name not in _AFTER_LOWERING or (legalize and each.name == "legalize")
        is_cheap = not isinstance(each, SamplingPass) and each.name not in _READ_WEIGHTS
        if is_wanted and is_cheap:
            run_pipeline(module, [changed(each)])
        is_made_up |= not is_cheap
    return is_made_up


def treats_layers_alike(options: CompileOptions) -> bool:
    names_modules = options.quantization.recipe.overrides or options.placement.pin
    return not (names_modules or options.max_shard_size)


def check_early(checkpoint: Checkpoint, options: CompileOptions) -> None:
    """Raise `RefusalError` now if the compile would stop at an op that has no repair.

    One layer of each kind is lowered. Options that name other layers are left to the compile.
    """
    if "npu" not in options.phases.targets:
        return
    short = checkpoint.first_layers(1)
    with progress.stage("check the target"), remarks.receiving(lambda _: None):
        try:
            sketch(short.to_module(""), options, legalize=True)
        except InputError:
            return
