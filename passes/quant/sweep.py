"""Running a function on many samples, an op at a time.

Each weight is read once and dropped after its last use, so memory follows one layer and the
samples, not the model.
"""

from collections.abc import Callable, Iterator, Sequence

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.interpreter import Context, run_op
from npuc.ir.tensors import from_real, to_real
from npuc.passes.quant.samples import Sample

InnerObserver = Callable[[Operation, str, Array], None]


class Sweep:
    """The real values of a function's live tensors, one array for each sample."""

    def __init__(self, function: FuncOp, samples: Sequence[Sample]) -> None:
        self._ops = list(function.body.block.ops)
        self._count = len(samples)
        self._values: dict[SSAValue, list[Array]] = {
            argument: [sample[argument.index] for sample in samples] for argument in function.args
        }

    def ops(self) -> Iterator[Operation]:
        """The ops that compute. Call `run` on each; what it alone needed is then dropped."""
        last_user = {operand: op for op in self._ops for operand in op.operands}
        for op in progress.track(self._ops):
            if isinstance(op, llm.WeightOp | ReturnOp):
                continue
            operands = list(op.operands)
            yield op
            for value in (*operands, *op.operands, *op.results):
                if last_user.get(value, op) is op:
                    self._values.pop(value, None)

    def __getitem__(self, value: SSAValue) -> list[Array]:
        if value not in self._values and isinstance(value.owner, llm.WeightOp):
            (codes,) = run_op(value.owner, [], Context())
            self._values[value] = [to_real(codes, value)] * self._count
        return self._values[value]

    def __setitem__(self, value: SSAValue, arrays: list[Array]) -> None:
        self._values[value] = arrays

    def results(self, op: Operation, on_inner: InnerObserver | None = None) -> Iterator[Sample]:
        """The op's results for one sample after another, without keeping them."""
        operands = [self[operand] for operand in op.operands]
        for index in range(self._count):
            yield evaluate(op, [arrays[index] for arrays in operands], on_inner)

    def run(self, op: Operation, on_inner: InnerObserver | None = None) -> None:
        by_result = zip(*self.results(op, on_inner), strict=True)
        self._values.update(zip(op.results, map(list, by_result), strict=True))


def evaluate(op: Operation, inputs: Sample, on_inner: InnerObserver | None = None) -> Sample:
    """The op's real results for these real operands."""
    if isinstance(op, llm.LinearOp | llm.EmbeddingOp):  # too large to turn back into codes
        return [to_real(from_real(op.evaluate(*inputs), op.result), op.result)]
    codes = [from_real(*pair) for pair in zip(inputs, op.operands, strict=True)]
    results = run_op(op, codes, Context(on_inner=on_inner))
    return [to_real(*pair) for pair in zip(results, op.results, strict=True)]


def is_only_returned(op: Operation) -> bool:
    """Whether no later op needs its results. Logits are too large to keep for every sample."""
    return all(isinstance(use.operation, ReturnOp) for result in op.results for use in result.uses)
