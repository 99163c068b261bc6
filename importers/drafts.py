"""Making a model into another's draft: a small one of the same vocabulary, or its own head."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import blocks, llm
from npuc.dialects.interfaces.structure import Normalization, RowWise
from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.model import ports
from npuc.dialects.model.entries import declare, entry_of
from npuc.dialects.step.ops import HiddenOp
from npuc.dialects.step.simulate import language_models
from npuc.importers.config import LM_HEAD
from npuc.importers.contents import Checkpoint, check_tensors
from npuc.importers.stored import places_in
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import progress
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.interpreter import run_function
from npuc.ir.rewriting import Build, erase_unused, returned, retype
from npuc.ir.syntax import to_attribute, to_python
from npuc.ir.tensors import OPEN, element_of, shape_of, tensor
from npuc.ir.weights import from_array

HEAD = "mtp"
"""The module of a checkpoint that holds its prediction head."""
_TEXTS, _HIDDEN = "calibration.texts", "calibration.hidden"


def generator_of(module: ModuleOp, name: str) -> FuncOp:
    found = language_models(module)
    if len(found) != 1 or shape_of(found[0].args[0]) != (OPEN,):
        raise InputError(f"{name} is not a model that generates text, as it is imported")
    return found[0]


def vocabulary_of(function: FuncOp) -> int:
    return shape_of(returned(function).operands[0])[-1]


def check_vocabulary(model: ModuleOp, draft: ModuleOp, name: str) -> None:
    """Refuse a draft whose token ids mean something else.

    The sizes of one family pad their tables differently, and rename reserved control tokens.
    """
    remedy = ("take a smaller model of the same family",)
    stored = [ModelInfo.of(each).tokenizer for each in (model, draft)]
    if None in stored:
        sizes = [vocabulary_of(generator_of(each, name)) for each in (model, draft)]
        fault = f"it has {sizes[1]:,} tokens, not {sizes[0]:,}" if sizes[0] != sizes[1] else None
    else:
        fault = _first_difference(*(Tokenizer.from_blob(str(each)) for each in stored))
    if fault:
        raise InputError(Diagnostic(f"{name} has another vocabulary: {fault}", help=remedy))


def _first_difference(ours: Tokenizer, theirs: Tokenizer) -> str | None:
    pairs = itertools.zip_longest(ours.spellings(), theirs.spellings(), fillvalue=(None, False))
    for token, ((own, is_text), (other, is_other_text)) in enumerate(pairs):
        if own != other and (is_text or is_other_text):
            names = (repr(each) if each else "unused" for each in (other, own))
            return "its token {} is {}, and the model's is {}".format(token, *names)
    return None


def trim_head(function: FuncOp, tokens: int) -> None:
    """Leave logits for only the first so many tokens. It still takes them all, and says so."""
    entry, known = entry_of(function), vocabulary_of(function)
    assert entry is not None
    first = attrs.evolve(entry.tokens, size=known)
    declare(function, attrs.evolve(entry, inputs=(first, *entry.inputs[1:])))
    if tokens >= known:
        return
    after: list[Operation] = []
    op = returned(function).operands[0].owner
    while isinstance(op, RowWise | llm.MulOp) and not isinstance(op, llm.LinearOp):
        after.append(op)
        op = op.operands[0].owner
    weights = [*map(llm.weight_of, op.operands[1:])] if isinstance(op, llm.LinearOp) else [None]
    if not isinstance(op, llm.LinearOp) or None in weights:
        raise InputError("the draft model does not end in an LM head that can be cut short")
    for index, weight in enumerate(filter(None, weights), 1):
        shape = tokens, *shape_of(op.operands[index])[1:]
        part = blocks.sliced(weight, 0, 0, tokens)
        op.operands[index] = llm.constant(Build.before(op), part, shape)
    for each in (op, *after):
        retype(each.results[0], tensor([OPEN, tokens], element_of(each.results[0])))
    function.update_function_type()
    erase_unused(function)


def keep_hidden(function: FuncOp) -> SSAValue:
    """Have the runtime keep the final norm's rows. They get a norm of their own, since the LM
    head's takes on rotations, and runs only for the rows whose logits are wanted."""
    norm = returned(function).operands[0].owner
    while not isinstance(norm, Normalization):
        assert isinstance(norm, Operation)
        norm = norm.operands[0].owner
    build = Build.before(norm)
    hidden = build.insert(norm.clone()).results[0]
    build.insert(HiddenOp.make(hidden))
    return hidden


def prediction_head(checkpoint: Checkpoint) -> Checkpoint | None:
    """The checkpoint's own, as a model of one layer. It shares the embedding and the LM head."""
    files = (file for file in checkpoint.files if file.suffix == ".safetensors")
    places = {p.name.removeprefix("model."): p for file in files for p in places_in(file)}
    own = {name: place for name, place in places.items() if name.startswith(f"{HEAD}.")}
    if not (own and (config := checkpoint.config.prediction_head())):
        return None
    shapes, shared = config.tensor_shapes(), (config.EMBEDDING, LM_HEAD)
    names = {name: HEAD + name.removeprefix("model") for name in shapes if name not in shared}
    expected = {stored: shapes[name] for name, stored in names.items()}
    found = {name: place.shape for name, place in own.items()}
    check_tensors(expected, found, config.layers, checkpoint.path)
    weights = {name: own[stored].floats for name, stored in names.items()}
    weights |= {name: checkpoint.weights[name] for name in shared}
    return Checkpoint(config, weights, checkpoint.tokenizer, checkpoint.files, checkpoint.path)


def record_hidden(head: ModuleOp, model: FuncOp, sequences: Sequence[Sequence[int]]) -> None:
    """Give the head texts to calibrate on, with what `keep_hidden` made the float model keep."""
    entry, reader = entry_of(model), model.clone()
    assert entry is not None
    (kept,) = (op for op in reader.body.ops if isinstance(op, HiddenOp))
    returned(reader).operands = [kept.input]
    reader.body.block.erase_op(kept)
    erase_unused(reader)
    with progress.stage("sample the model for its prediction head"):
        texts = [each for each in sequences if len(each) > 1]
        inputs = (entry.arguments(ports.Text(each[:-1])) for each in progress.track(texts))
        hidden = np.concatenate([run_function(reader, each)[0] for each in inputs])
    head.attributes[_TEXTS] = to_attribute([[*each[1:]] for each in texts])
    head.attributes[_HIDDEN] = llm.WeightAttr(from_array(hidden))


def recorded_texts(head: ModuleOp) -> list[ports.Text]:
    """Each token, beside the hidden row of the one before it."""
    if not isinstance(hidden := head.attributes.get(_HIDDEN), llm.WeightAttr):
        return []
    texts = to_python(head.attributes[_TEXTS])
    parts = np.split(hidden.data.read(), np.cumsum([*map(len, texts)])[:-1])
    return [ports.Text(tokens, added=[rows]) for tokens, rows in zip(texts, parts, strict=True)]
