"""Rotate the residual stream, so that no channel of it stands out."""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.dialects.interfaces.linearity import PassesRotation
from npuc.dialects.interfaces.quantization import Lookup
from npuc.dialects.model import ports
from npuc.dialects.model.entries import entries, entry_of
from npuc.ir import remarks
from npuc.ir.locations import at_op, source_of
from npuc.ir.rewriting import Build, returned
from npuc.ir.tensors import OPEN, shape_of
from npuc.ir.weights import Weight, from_array
from npuc.passes.quant import channels
from npuc.passes.quant.constants import float_weight
from npuc.passes.quant.precision import DEFAULT
from npuc.passes.quant.ranges import is_float
from npuc.passes.quant.scope import rewritable_functions
from npuc.passes.quant.streams import first_norm, is_sum, rotated_with, streams_of

_LONGEST_RUN = 128


@dataclass(frozen=True)
class RotateResidual(ModulePass):
    """Multiplies the residual stream by a Hadamard matrix R, within the weights. Exact in float.

    A few channels of the stream hold values thousands of times the rest, and one scale must cover
    them all. R spreads them over every channel. Sums and norms with no weight commute with R, so
    whatever writes the stream is multiplied by R, and whatever reads it by its transpose. Run
    `fold-norms` first.

    A writer with no weight to take R, such as a norm after a block, gets a product by R after it.
    To keep those small, R then mixes runs of at most 128 channels. The rows that another entry
    adds, such as an image's, are rotated in that entry's last projection.

    ```mlir
    %table = llm.weight random(1, [32, 8]) : tensor<32x8xf32>
    // becomes
    %table = llm.weight rotate(random(1, [32, 8]), 1, 8, 0) : tensor<32x8xf32>
    ```
    """

    name = "rotate-residual"
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise ValueError("the seed must be from 0 to 2**32 - 1")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in rewritable_functions(op):
            for stream in streams_of(function):
                self._consider(stream, is_model=entry_of(function) is not None)

    def _consider(self, stream: list[SSAValue], is_model: bool) -> None:
        norm, is_summed = first_norm(stream), any(is_sum(value.owner) for value in stream)
        assert norm is not None
        if obstacle := next(filter(None, map(_obstacle, stream)), None):
            is_unexpected = is_model and is_summed and isinstance(norm, PassesRotation)
            message = f"the residual stream is not rotated: {obstacle}"
            remarks.report(at_op(norm, message, "warning" if is_unexpected else "remark"))
        elif is_summed or all(map(_takes_rotation, stream)):
            self._rotate(stream)

    def _rotate(self, stream: list[SSAValue]) -> None:
        size = shape_of(stream[0])[-1]
        unweighted = [value for value in stream if not _takes_rotation(value)]
        if unweighted:
            size = max(run for run in range(1, _LONGEST_RUN + 1) if size % run == 0)
        for value in stream:
            writer, uses = _writer_of(value), list(value.uses)
            assert isinstance(writer, Operation)
            for use in uses:
                if channels.has_float_weights(use.operation):
                    channels.rotate_inputs(use.operation, size, self.seed)
            if value in unweighted:
                remarks.remark(writer, "a product after it rotates what it adds to the stream")
                self._rotate_after(writer, value, size)
            elif channels.has_float_weights(writer):
                channels.rotate_outputs(writer, size, self.seed)
            elif isinstance(writer, Lookup):
                channels.rotate(writer, writer.MATRIX, 1, size, self.seed)
            elif isinstance(writer, llm.WeightOp):
                for use in uses:
                    channels.rotate(use.operation, use.index, -1, size, self.seed)

    def _rotate_after(self, writer: Operation, value: SSAValue, size: int) -> None:
        build, uses, shape = Build.after(writer), list(value.uses), shape_of(value)
        name = f"{value.name_hint or 'block'}.rotated"
        matrix = Weight("rotate", (from_array(np.eye(size, dtype=np.float32)), 0, size, self.seed))
        runs = (*shape[:-1], shape[-1] // size, size)
        x = value if size == shape[-1] else build(llm.ReshapeOp, value, shape=runs)
        weight = llm.constant(build, matrix, (size, size), name=f"{name}.weight")
        x = build(llm.LinearOp, x, weight, name=name, precision=DEFAULT.name)
        x = x if size == shape[-1] else build(llm.ReshapeOp, x, shape=shape)
        for use in uses:
            use.operation.operands[use.index] = x


def _writer_of(value: SSAValue) -> Operation | None:
    """Of an argument, the projection that makes it for this function alone, if there is one."""
    if isinstance(value.owner, Operation):
        return value.owner
    function = value.owner.parent_op()
    module = function.parent_op() if function else None
    if not isinstance(module, ModuleOp):
        return None
    inputs, outputs = dict[SSAValue, ports.Port](), dict[SSAValue, ports.Port]()
    for entry, group in entries(module).items():
        for each in group:
            inputs.update(zip(each.args, entry.inputs, strict=True))
            outputs.update(zip(returned(each).operands, entry.outputs, strict=True))
    port = inputs.get(value)
    taken, given = ([x for x in side if side[x] == port] for side in (inputs, outputs))
    if not (isinstance(port, ports.Added) and len(taken) == len(given) == 1):
        return None
    return channels.sole_writer(given[0])


def _takes_rotation(value: SSAValue) -> bool:
    """Whether its writer can give it rotated at no cost."""
    writer = _writer_of(value)
    constant = writer.table if isinstance(writer, Lookup) else value
    has_weights = channels.has_float_weights(writer)
    return bool(rotated_with(writer) or has_weights or float_weight(constant))


def _obstacle(value: SSAValue) -> str | None:
    if _writer_of(value) is None:
        return "it is an argument of the function"
    if not is_float(value) or shape_of(value)[-1] == OPEN:
        return "it is not a float tensor of a fixed width"
    for reader in (use.operation for use in value.uses):
        if not (value in rotated_with(reader) or channels.has_float_weights(reader)):
            return f"{reader.name} reads it, at {source_of(reader)}"
    return None
