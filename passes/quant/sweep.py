"""Running a function on many samples, an op at a time.

Each weight is read once and dropped after its last use, so memory follows one layer and the
samples, not the model.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import numpy as np
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.interfaces.quantization import HasMatrix, Projection
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.graphs import users
from npuc.ir.interpreter import Context, run_op
from npuc.ir.parallel import Threads
from npuc.ir.tensors import from_real, is_quantized, shape_of, to_real
from npuc.passes.quant.products import Factor, is_worthwhile
from npuc.passes.quant.samples import Sample
from npuc.passes.quant.statistics import as_rows, noise_share, rows_of, some

InnerObserver = Callable[[Operation, str, Array], None]

_OUTPUTS_AT_ONCE = 512
_TRIED, _MOST_NOISE = 16, 2e-3  # rows of a rough product, and their error's share of the energy


class Sweep:
    """The real values of a function's live tensors, one array for each sample.

    If it `may_be_rough`, a large projection is computed in 8 bits wherever that adds little noise.
    """

    def __init__(
        self, function: FuncOp, samples: Sequence[Sample], may_be_rough: bool = False
    ) -> None:
        self._may_be_rough = may_be_rough
        self.threads = Threads()
        """Ready while `ops` runs."""
        self._ops = list(function.body.block.ops)
        self._count = len(samples)
        self._values: dict[SSAValue, list[Array]] = {
            argument: [sample[argument.index] for sample in samples] for argument in function.args
        }
        self._reading: dict[SSAValue, Future[Array]] = {}
        self._followers: list[Sweep] = []

    def ops(self) -> Iterator[Operation]:
        """The ops that compute. Call `run` on each; what it alone needed is then dropped."""
        last_user = {operand: op for op in self._ops for operand in op.operands}
        unread = deque(op for op in self._ops if isinstance(op, HasMatrix))
        with self.threads:
            for op in progress.track(self._ops):
                if isinstance(op, llm.WeightOp | ReturnOp):
                    continue
                if unread and op is unread[0]:
                    self._start_reading(unread.popleft().matrix)
                    if unread:
                        self._start_reading(unread[0].matrix)
                operands = list(op.operands)
                yield op
                for value in (*operands, *op.operands, *op.results):
                    if last_user.get(value, op) is op:
                        for sweep in (self, *self._followers):
                            sweep._values.pop(value, None)
                        self._reading.pop(value, None)

    def _start_reading(self, value: SSAValue) -> None:
        is_new = value not in self._values and value not in self._reading
        if is_new and isinstance(value.owner, llm.WeightOp):
            self._reading[value] = self.threads.start(_real_values, value.owner)

    def __getitem__(self, value: SSAValue) -> list[Array]:
        if value not in self._values and isinstance(value.owner, llm.WeightOp):
            begun = self._reading.pop(value, None)
            real = begun.result() if begun else _real_values(value.owner)
            self._values[value] = [real] * self._count
        return self._values[value]

    def __setitem__(self, value: SSAValue, arrays: list[Array]) -> None:
        self._values[value] = arrays

    def run(self, op: Operation, on_inner: InnerObserver | None = None) -> None:
        """`on_inner` may be called from several threads."""
        if isinstance(op, Projection) and _is_one_product(op):
            inputs = self[op.input]
            if self._may_be_rough and (rough := self._project_roughly(op)):
                self[op.result] = rough
                return
            whole = self.project(op, as_rows(inputs))
            ends = np.cumsum([x.size // x.shape[-1] for x in inputs])
            parts = zip(np.split(whole, ends[:-1]), inputs, strict=True)
            self[op.result] = [part.reshape(*x.shape[:-1], -1) for part, x in parts]
            return
        operands = [self[operand] for operand in op.operands]
        by_sample = self.threads.map(
            lambda index: evaluate(op, [arrays[index] for arrays in operands], on_inner),
            range(self._count),
        )
        self._values.update(zip(op.results, map(list, zip(*by_sample, strict=True)), strict=True))

    def _project_roughly(self, op: Projection) -> list[Array] | None:
        inputs = [*map(rows_of, self[op.input])]
        weight, *bias = (self[constant][0] for constant in op.operands[1:])
        if is_quantized(op.result) or not is_worthwhile(sum(map(len, inputs)), *weight.shape):
            return None
        factor, few = Factor.of(weight, True), inputs[:: len(inputs) // 8 + 1]
        tried = np.concatenate([some(x[1:], _TRIED // len(few) + 1) for x in few])
        # A text's first row is often a giant, which later layers must cancel.
        exact = self.project(op, np.concatenate([tried, [x[0] for x in inputs]]))

        def project(x: Array) -> Array:
            result = Factor.of(x, True).times(factor)
            return np.add(result, bias[0], out=result) if bias else result

        if len(tried) < 2:
            return None
        middle = exact[: len(tried)].mean(axis=0)
        if not noise_share(exact[: len(tried)] - middle, project(tried) - middle) < _MOST_NOISE:
            return None
        results = self.threads.map(project, inputs)
        for result, first in zip(results, exact[len(tried) :], strict=True):
            result[0] = first
        shapes = (x.shape[:-1] for x in self[op.input])
        return [y.reshape(*shape, -1) for y, shape in zip(results, shapes, strict=True)]

    def project_some(self, op: Projection, count: int) -> None:
        """Run the op on about this many rows, which are then dealt among the samples."""
        rows = self.project(op, some(as_rows(self[op.input]), count))
        self[op.result] = [rows[at % len(rows) :: self._count] for at in range(self._count)]

    def project(self, op: Projection, rows: Array) -> Array:
        """The op's result for these rows, with a run of its outputs to each thread."""
        constants = [self[constant][0] for constant in op.operands[1:]]
        result = np.empty((len(rows), shape_of(op.result)[-1]), np.float32)

        def compute(first: int) -> None:
            run = slice(first, first + _OUTPUTS_AT_ONCE)
            with np.errstate(all="ignore"):
                result[:, run] = op.evaluate(rows, *(constant[run] for constant in constants))

        self.threads.map(compute, range(0, result.shape[1], _OUTPUTS_AT_ONCE))
        return to_real(from_real(result, op.result), op.result)


class Follower(Sweep):
    """A second run beside a sweep, on every `step`th sample. Its values are dropped with those."""

    def __init__(
        self, leader: Sweep, function: FuncOp, samples: Sequence[Sample], step: int
    ) -> None:
        super().__init__(function, samples[::step], leader._may_be_rough)
        self._leader, self._step, self.threads = leader, step, leader.threads
        leader._followers.append(self)

    def __getitem__(self, value: SSAValue) -> list[Array]:
        return self.leading(value) if llm.weight_of(value) else self._values[value]

    def has(self, value: SSAValue) -> bool:
        return value in self._values

    def leading(self, value: SSAValue) -> list[Array]:
        """The leader's values, for the same samples."""
        return self._leader[value][:: self._step]

    def ahead_by(self, value: SSAValue) -> Array:
        """Its own rows, less the leader's."""
        return as_rows([a - b for a, b in zip(self[value], self.leading(value), strict=True)])


def _is_one_product(op: Projection) -> bool:
    return all(map(llm.weight_of, op.operands[1:]))


def _real_values(constant: llm.WeightOp) -> Array:
    (codes,) = run_op(constant, [], Context())
    return to_real(codes, constant.result)


def evaluate(op: Operation, inputs: Sample, on_inner: InnerObserver | None = None) -> Sample:
    """The op's real results for these real operands."""
    if isinstance(op, HasMatrix):  # too large to turn back into codes
        return [to_real(from_real(op.evaluate(*inputs), op.result), op.result)]
    codes = [from_real(*pair) for pair in zip(inputs, op.operands, strict=True)]
    results = run_op(op, codes, Context(on_inner=on_inner))
    return [to_real(*pair) for pair in zip(results, op.results, strict=True)]


def is_only_returned(op: Operation) -> bool:
    """Whether no later op but a cap needs its results. Logits are too large to keep for all."""
    return all(
        isinstance(user, ReturnOp) or (isinstance(user, llm.SoftCapOp) and is_only_returned(user))
        for result in op.results
        for user in users(result)
    )
