"""What a checkpoint holds, and the checks that every format's tensors go through."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.llm.model import ModelInfo
from npuc.importers.config import LM_HEAD, ModelConfig
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import progress, remarks
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError, nearest
from npuc.ir.syntax import to_attribute
from npuc.ir.verify import verify
from npuc.ir.weights import Weight

ADAPTERS = "lora"
"""The name of the manifest's report that lists them."""
TRACED = "traced"
MERGED = "merged_adapters"
_MOST_LISTED = 5
_VALUES_AT_ONCE = 1 << 22
LAYER_NUMBER = re.compile(r"(?:[a-z_]+\.){1,3}(\d{1,9})\.")


@attrs.frozen
class Checkpoint:
    """A model's configuration, its weights by reference, and its tokenizer."""

    config: ModelConfig
    weights: Mapping[str, Weight]
    """By Hugging Face name. `lm_head.weight` is always here: if tied, it is the embedding."""
    tokenizer: Tokenizer | None
    files: tuple[Path, ...]
    """Every file that the model is made from."""
    path: Path
    stored_tied_head: Weight | None = None
    """A tied model's own copy of its LM head, if it has one. It must equal the embedding."""
    adapters: tuple[Path, ...] = ()
    """The LoRA folders that were named beside the model, and are merged into its weights."""
    merged: tuple[str, ...] = ()
    """The name of each adapter in the weights, the model itself included if it is one."""
    traced: str | None = None
    """The PyTorch class that was traced, if the model has no family."""

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{self.path} has no tokenizer",
                help="copy tokenizer.json and tokenizer_config.json there from the base model",
            )
        return self.tokenizer

    def to_module(self, source: str | None) -> ModuleOp:
        """The model as IR. No weight is read: the module only refers to them."""
        config, function = self.config, self.config.function(self.weights)
        verify(module := ModuleOp([*config.other_functions(self.weights), function]), is_input=True)
        tokenizer = self.tokenizer.to_blob() if self.tokenizer else None
        window = config.unbuilt_window(function)
        ModelInfo(source, tokenizer, config.longest_context, window).attach(module)
        if self.adapters:
            module.attributes[f"report.{ADAPTERS}"] = to_attribute([*map(str, self.adapters)])
        if self.merged:
            module.attributes[f"report.{MERGED}"] = to_attribute([*self.merged])
        if self.traced:
            module.attributes[f"report.{TRACED}"] = to_attribute(self.traced)
        return module

    def first_layers(self, count: int) -> "Checkpoint":
        """A short model that stands for this one. It has each kind of layer that this has."""
        layers = min(max(count, self.config.telling_layers), self.config.layers)
        return attrs.evolve(self, config=self.config.shortened(layers))

    def check_values(self) -> None:
        """Read every weight once, a few rows at a time, and refuse NaN and infinity.

        The tokenizer is parsed too, so that a damaged one stops a compile at its start.
        """
        if self.tokenizer and self.tokenizer.size > self.config.vocabulary:
            remarks.warn(
                f"the tokenizer has {self.tokenizer.size} tokens, but the model only "
                f"{self.config.vocabulary}: it cannot take a text that uses the rest"
            )
        shapes = self.config.tensor_shapes()
        with progress.stage("check weights"):
            for name in progress.track(shapes):
                for start, rows in _pieces(self.weights[name], shapes[name]):
                    _require_finite(name, rows, start, self.path)
            if self.stored_tied_head:
                self._check_tied_head(self.stored_tied_head, shapes[self.config.EMBEDDING])

    def _check_tied_head(self, head: Weight, shape: tuple[int, ...]) -> None:
        embedding = self.config.EMBEDDING
        pairs = zip(_pieces(head, shape), _pieces(self.weights[embedding], shape), strict=True)
        if not all(np.array_equal(ours, theirs) for (_, ours), (_, theirs) in pairs):
            raise InputError(
                f"{self.path} has tie_word_embeddings = true, but its {LM_HEAD} differs from "
                f"its {embedding}",
                help="set tie_word_embeddings to false in config.json to use both",
            )


def _pieces(weight: Weight, shape: tuple[int, ...]) -> Iterator[tuple[int, Array]]:
    step = max(1, _VALUES_AT_ONCE // shape[-1])
    if weight.function != "stored" or len(shape) == 1 or shape[0] <= step:
        yield 0, weight.read()
        return
    for start in range(0, shape[0], step):
        stop = min(start + step, shape[0])
        yield start, Weight("stored", (*weight.arguments, start, stop)).read()


def _require_finite(name: str, rows: Array, start: int, path: Path) -> None:
    finite = np.isfinite(rows)
    if finite.all():
        return
    index = np.argwhere(~finite)[0]
    kind = "NaN" if np.isnan(rows[tuple(index)]) else "infinity"
    index[0] += start
    raise InputError(
        Diagnostic(
            f"the tensor {name} holds {kind}, first at {index.tolist()}",
            place=str(path),
            help=("the file is damaged, or training diverged or overflowed: use another copy",),
        )
    )


def check_tensors(
    expected: Mapping[str, tuple[int, ...]],
    found: Mapping[str, tuple[int, ...]],
    layers: int,
    path: Path,
) -> None:
    """Refuse missing, misshapen and unexplained tensors, all in one error."""
    others = [name for name in found if name not in expected]
    later_layers = {
        name for name in others if (match := LAYER_NUMBER.match(name)) and int(match[1]) >= layers
    }
    spare = [name for name in others if name not in later_layers]
    missing = [name for name in expected if name not in found]
    misshapen = [name for name in expected if found.get(name, expected[name]) != expected[name]]
    faults = []
    if missing:
        near = nearest(missing[0], spare[:1000])
        notes = (f"the nearest name in the checkpoint is {near}",) if near else ()
        faults.append(_fault(f"the tensor {missing[0]} is missing", missing, path, notes))
    if misshapen:
        name = misshapen[0]
        message = (
            f"the tensor {name} has the shape {list(found[name])}, but the configuration "
            f"calls for {list(expected[name])}"
        )
        faults.append(_fault(message, misshapen, path, ()))
    if spare and not missing:
        message = f"the configuration has no place for the tensor {spare[0]}"
        notes = ("leaving it out would change the model's mathematics",)
        faults.append(_fault(message, spare, path, notes))
    if faults:
        raise InputError(*faults)
    if later_layers:
        remarks.warn(f"{path} holds more layers than the {layers} that its configuration uses")


def _fault(message: str, names: list[str], path: Path, notes: tuple[str, ...]) -> Diagnostic:
    if others := names[1:]:
        more = f" and {len(others) - _MOST_LISTED} more" if len(others) > _MOST_LISTED else ""
        notes = (f"likewise {', '.join(others[:_MOST_LISTED])}{more}", *notes)
    remedy = "check that the configuration and the weights come from the same model"
    return Diagnostic(message, place=str(path), notes=notes, help=(remedy,))
