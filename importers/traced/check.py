"""Comparing an import with the PyTorch module that it stands for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.interfaces.state import Stateful
from npuc.dialects.interfaces.structure import Chooses
from npuc.dialects.model import ports
from npuc.dialects.step.ops import PoolOp
from npuc.importers.contents import Checkpoint
from npuc.importers.settings import Settings
from npuc.importers.traced.config import TracedConfig, usual_tokens
from npuc.importers.traced.loading import by_own_names, empty_model, is_in_transformers, stacks
from npuc.importers.traced.program import first_line
from npuc.importers.traced.running import Forward, Task, WithWeights, changing, hollowed
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError, RefusalError
from npuc.ir.interpreter import Context, run_op
from npuc.ir.locations import module_path
from npuc.ir.ops import TensorOp
from npuc.ir.tensors import OPEN, shape_of
from npuc.ir.weights import Weight

_TOLERANCE = 1e-3
"""Of the logits' spread. A tenth as much of their size is added, for float32's own rounding."""
_TOKENS = 48
_PAST_A_WINDOW = 16
_WIDEST_WINDOW = 8192
_CHUNKS = 3


def check_traced(checkpoint: Checkpoint) -> float:
    """Refuse an import that is not its module, and else give the largest difference."""
    config = checkpoint.config
    assert isinstance(config, TracedConfig)
    with hollowed(config.model):
        return _check(
            checkpoint, checkpoint, Forward(config.model, config.task), checkpoint.weights
        )


def check_family(checkpoint: Checkpoint) -> float | None:
    """The same for the first layers of a family's import, if transformers has that model."""
    saved = Settings.read(checkpoint.files[0])
    if not is_in_transformers(saved) or any(
        e.gives_state for e in checkpoint.config.other_entries()
    ):
        return None
    task = Task.EMBED if checkpoint.config.pooled else Task.GENERATE
    text = checkpoint.config.without_images()
    tower = checkpoint.config.tensor_shapes().keys() - text.tensor_shapes().keys()
    own = {name: each for name, each in checkpoint.weights.items() if name not in tower}
    checkpoint = attrs.evolve(checkpoint, config=text, weights=own)
    model = empty_model(saved, task, trusted=False, text_only=True)
    names = by_own_names(model, checkpoint.weights)
    weights = {own: checkpoint.weights[name] for own, name in names.items()}
    for name, stack in stacks(model, checkpoint.weights).items():
        weights[name] = stack.weight(checkpoint.weights.__getitem__)
    with hollowed(model, attention=None):
        return _check(checkpoint, checkpoint.first_layers(2), Forward(model, task), weights)


def _check(
    checkpoint: Checkpoint, deepest: Checkpoint, forward: Forward, weights: Mapping[str, Weight]
) -> float:
    """A short text goes through `deepest`, and one longer than any window through a few layers."""
    config, function = checkpoint.config, checkpoint.config.function()
    longest = min(config.longest_context, config.unbuilt_window(function) or 2**31)
    windows = [
        op.option("window", 0) for op in function.body.ops if isinstance(op, llm.AttentionOp)
    ]
    long = _PAST_A_WINDOW + max((each for each in windows if each <= _WIDEST_WINDOW), default=0)
    runs = [(deepest, _TOKENS), *[(checkpoint.first_layers(1), long)] * (long > _TOKENS)]
    layers, errors = _layers_of(forward.model, config.layers), []

    def difference(part: Checkpoint, count: int, seed: int) -> float:
        random = np.random.RandomState(seed)
        tokens = random.choice(usual_tokens(forward.model), min(count, longest))
        text = ports.Text(tokens.tolist(), random.randint(2, size=len(tokens)).tolist())
        inputs, depth = config.entry.arguments(text), part.config.layers
        reference = _Reference(forward, weights, [inputs[0], *inputs[2:]], layers, depth)
        return _compare(part.config.function(part.weights), inputs, reference)

    with progress.stage("compare with PyTorch"):
        for part, count in runs:
            try:
                errors.append(difference(part if layers else checkpoint, count, 0))
            except RefusalError:
                if not any(isinstance(op, Chooses) for op in function.body.ops):
                    raise
                # Even float32 may break a router's near tie either way, but hardly in two texts.
                errors.append(difference(part if layers else checkpoint, count, 1))
    return max(errors)


def _layers_of(model: Any, count: int) -> list[Any]:
    lists = (x for x in model.modules() if isinstance(x, torch.nn.ModuleList) and len(x) == count)
    return [*max(lists, key=lambda each: sum(x.numel() for x in each.parameters()), default=())]


@attrs.frozen
class _Reference:
    forward: Forward
    weights: Mapping[str, Weight]
    inputs: list[Array]
    layers: list[Any]
    depth: int
    """The layers after so many only repeat the last one's result."""

    @property
    def model(self) -> Any:
        return self.forward.model

    def result(self) -> Array:
        """For a short text, or for a long one's end."""
        with contextlib.ExitStack() as stack:
            change, last = stack.enter_context(changing()), list[Any]()
            if self.layers[self.depth :]:
                ending = self.layers[self.depth - 1]
                stack.callback(ending.register_forward_hook(lambda *x: last.append(x[-1])).remove)
            for layer in self.layers[self.depth :]:
                change(vars(layer), "forward", lambda *_, **__: last[-1])
            if (head := self.model.get_output_embeddings()) is not None:
                last_rows = head.register_forward_pre_hook(lambda _, x: (x[0][..., -_TOKENS:, :],))
                stack.callback(last_rows.remove)
            stack.enter_context(WithWeights(self.model, self.weights))
            try:
                result = self.forward(*(torch.from_numpy(x)[None].long() for x in self.inputs))
            except Exception as error:  # the model's own code may raise anything
                kind = type(self.model).__name__
                raise InputError(f"{kind} itself fails in PyTorch: {first_line(error)}") from error
        return np.asarray(result).reshape(-1, result.shape[-1])[-_TOKENS:]

    @contextlib.contextmanager
    def watching(self, rows: int, row: int) -> Iterator[dict[str, Array]]:
        """Gives each module's result for that row, in the order in which they finish."""
        seen: dict[str, Array] = {}

        def watcher(path: str) -> Callable[..., None]:
            def watch(module: Any, inputs: Any, result: Any) -> None:
                result = result[0] if isinstance(result, tuple | list) else result
                if isinstance(result, torch.Tensor) and result.is_floating_point():
                    for axis in [at for at, size in enumerate(result.shape) if size == rows][:1]:
                        seen[path] = np.sort(np.asarray(result.select(axis, row)), axis=None)

            return watch

        with contextlib.ExitStack() as stack:
            for path, module in self.model.named_modules():
                stack.callback(module.register_forward_hook(watcher(path)).remove)
            yield seen


def _compare(function: FuncOp, inputs: list[Array], reference: _Reference) -> float:
    ours, theirs, count = _result(function, inputs), reference.result(), len(inputs[0])
    if not np.isfinite(theirs).all():
        raise InputError(f"{type(reference.model).__name__} itself gives NaN or infinity")
    errors = np.nan_to_num(np.abs(ours[: len(theirs)] - theirs), nan=np.inf).max(axis=1)
    if errors.max() <= _TOLERANCE * (np.ptp(theirs, axis=1).max() / 2 + np.abs(theirs).max() / 10):
        return float(errors.max())
    row = count - len(ours) + int(errors.argmax())
    raise RefusalError(
        Diagnostic(
            f"the import does not compute what {type(reference.model).__name__} does",
            place=_first_to_depart(function, inputs, reference, row),
            notes=(
                "that is the first module whose result differs",
                f"at token {row} of {count}, a result differs by {errors.max():.3g}, where "
                f"the largest is {np.abs(theirs).max():.3g}",
            ),
            help=("look there for state, randomness or Python that torch.export cannot see",),
        )
    )


def _first_to_depart(function: FuncOp, inputs: list[Array], reference: _Reference, row: int) -> str:
    """Values are sorted before they are compared, since an import may reorder channels."""
    ours, tokens = list[tuple[str, Array]](), inputs[0]

    def keep(op: Operation, chunks: list[Array]) -> None:
        rows = np.concatenate(chunks)
        if isinstance(op, TensorOp) and len(rows) >= len(tokens) - row:
            ours.append((f"{module_path(op)}.", np.sort(rows[row - len(tokens)], axis=None)))

    _result(function, inputs, keep)
    with reference.watching(len(tokens), row) as theirs:
        reference.result()
    prefix = f"{reference.model.base_model_prefix}."
    for path, wanted in theirs.items():
        names = (f"{path}.", f"{path.removeprefix(prefix)}.")
        alike = [x for own, x in ours if own.startswith(names) and x.shape == wanted.shape]
        allowed = _TOLERANCE / 10 * np.abs(wanted).max()
        if alike and not any(np.abs(x - wanted).max() <= allowed for x in alike):
            return path
    return "the model's own forward"


def _result(
    function: FuncOp,
    inputs: list[Array],
    watch: Callable[[Operation, list[Array]], None] | None = None,
) -> Array:
    """Up to any pooling. Only the ops that have state see more than a chunk of rows at once."""
    tokens, ops = inputs[0], list(function.body.ops)
    ops = ops[: next((at + 1 for at, op in enumerate(ops) if isinstance(op, PoolOp)), None)]
    ends = [max(len(tokens) - _TOKENS, 0) or len(tokens) // _CHUNKS, len(tokens) - 1]
    values: dict[SSAValue, list[Array]] = {
        argument: np.split(whole, ends)
        for argument, whole in zip(function.args, inputs, strict=True)
    }
    last_user = {operand: op for op in ops for operand in op.operands}
    across = [op for op in ops if isinstance(op, Stateful | llm.ByLengthOp)]
    chunks = range(_CHUNKS)
    for op in progress.track(ops[:-1]):
        given = [values[operand] for operand in op.operands]
        if not op.operands:
            results = [[each] * _CHUNKS for each in run_op(op, [], Context())]
        elif op in across:
            is_open = [shape_of(operand)[:1] == (OPEN,) for operand in op.operands]
            joined = [np.concatenate(x) if o else x[0] for x, o in zip(given, is_open, strict=True)]
            results = [np.split(each, ends) for each in run_op(op, joined, Context())]
            if op is across[-1] and len(tokens) > _TOKENS:
                chunks = range(1, _CHUNKS)
        else:
            each_chunk = [run_op(op, [x[at - _CHUNKS] for x in given], Context()) for at in chunks]
            results = [list(parts) for parts in zip(*each_chunk, strict=True)]
        values.update(zip(op.results, results, strict=True))
        if watch and shape_of(op.results[0])[:1] == (OPEN,):
            watch(op, results[0])
        for operand in op.operands:
            if last_user[operand] is op:
                values.pop(operand, None)
    return np.concatenate(values[ops[-1].operands[0]])[-_TOKENS:]
