"""Running a transformers model with stand-ins for its weights, so that it holds none of them."""

from __future__ import annotations

import contextlib
import enum
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import transformers

from npuc.ir.weights import Weight

_VIEWS = ("T", "mT", "data")
_ABOUT_SHAPE = ("size", "dim", "numel", "is_floating_point")


class Task(enum.Enum):
    """What is traced, by the class of transformers that builds it."""

    GENERATE = "AutoModelForCausalLM"
    EMBED = "AutoModel"
    SCORE = "AutoModelForSequenceClassification"


class Forward(torch.nn.Module):
    """One call of a model on `[1, rows]` tokens, with no cache."""

    def __init__(self, model: Any, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, tokens: torch.Tensor, types: torch.Tensor | None = None) -> torch.Tensor:
        taken = inspect.signature(self.model.forward).parameters.values()
        takes_cache = any(
            each.name == "use_cache" or each.kind == each.VAR_KEYWORD for each in taken
        )
        options = {"use_cache": False} if takes_cache else {}
        options |= {} if types is None else {"token_type_ids": types}
        result = self.model(input_ids=tokens, **options)
        if isinstance(result, Mapping):
            return result["last_hidden_state" if self.task is Task.EMBED else "logits"]
        return result[0] if isinstance(result, tuple) else result


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without the libraries' advice on training and speed, and torch's dumps of failed graphs."""
    verbosity, disabled = transformers.logging.get_verbosity(), logging.root.manager.disable
    transformers.logging.set_verbosity_error()
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
        transformers.logging.set_verbosity(verbosity)


@contextlib.contextmanager
def changing() -> Iterator[Callable[[dict[str, Any], str, Any], None]]:
    """Gives a function that sets a key of a dictionary until the block ends."""
    with contextlib.ExitStack() as stack:

        def change(entries: dict[str, Any], key: str, value: Any) -> None:
            if key in entries:
                stack.callback(entries.__setitem__, key, entries[key])
            else:
                stack.callback(entries.pop, key)
            entries[key] = value

        yield change


@contextlib.contextmanager
def hollowed(model: Any, attention: str | None = "eager") -> Iterator[None]:
    """Within the block, the model is on the CPU, in float32, and not in training.

    Each parameter is a stand-in that takes no memory, and none is tied to another. Attention is
    "eager", which spells out all its mathematics, unless `attention` is None.
    """
    with changing() as change, quietly():
        for module in model.modules():
            change(vars(module), "training", False)
            if attention and hasattr(config := vars(module).get("config"), "_attn_implementation"):
                change(vars(config), "_attn_implementation_internal", attention)
            for key, parameter in module._parameters.items():
                if parameter is not None:
                    zeros = torch.zeros(()).expand(parameter.shape)
                    change(module._parameters, key, torch.nn.Parameter(zeros, requires_grad=False))
            for key, buffer in module._buffers.items():
                if buffer is not None:
                    dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
                    change(module._buffers, key, buffer.to("cpu", dtype, copy=True))
        yield


class WithWeights(torch.overrides.TorchFunctionMode):
    """Reads each weight of a hollowed model when an op needs it, and keeps none.

    Those that are not given stay zeros.
    """

    def __init__(self, model: Any, weights: Mapping[str, Weight]) -> None:
        super().__init__()
        tensors = (*model.named_parameters(), *model.named_buffers())
        self._weights = {id(each): weights[name] for name, each in tensors if name in weights}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _ABOUT_SHAPE or (name == "__get__" and func.__self__.__name__ not in _VIEWS):
            return func(*args, **kwargs or {})
        table = self._weights.get(id(args[1])) if func is torch.nn.functional.embedding else None
        if table and table.function == "stored":  # it may be gigabytes
            needed, places = args[0].unique(return_inverse=True)
            return torch.cat([as_tensor(table.slice(0, at, at + 1)) for at in needed.tolist()])[
                places
            ]
        return func(*map(self._real, args), **{k: self._real(v) for k, v in (kwargs or {}).items()})

    def _real(self, argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)(map(self._real, argument))
        return as_tensor(weight) if (weight := self._weights.get(id(argument))) else argument


def as_tensor(weight: Weight) -> torch.Tensor:
    return torch.from_numpy(np.require(weight.read(), np.float32, "W"))
