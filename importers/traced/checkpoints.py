"""Traced models as checkpoints: from a folder, whose weights stay in its files, or from memory."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from npuc.importers.config import LM_HEAD, MOST_LAYERS
from npuc.importers.contents import Checkpoint, check_tensors
from npuc.importers.hf import quantized, sentence
from npuc.importers.hf.quantization_config import quantization_of
from npuc.importers.settings import Settings
from npuc.importers.stored import FLOAT_TYPES, Place
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.importers.traced import extra
from npuc.importers.traced.config import TracedConfig, trace
from npuc.importers.traced.loading import by_own_names, empty_model, is_encoder, stacks, task_of
from npuc.importers.traced.running import Task, as_tensor
from npuc.importers.traced.trust import is_trusted
from npuc.ir import blobs, cache, progress, remarks
from npuc.ir.diagnostics import InputError
from npuc.ir.weights import Weight

# Old checkpoints store masks and frequencies, and an embedder's may have heads that it never uses.
_NOT_WEIGHTS = r"inv_freq$|att\w*\.(masked_)?bias$|_ids$"
_traces: dict[str, TracedConfig] = {}
"""The last one, since a compile reads a model's configuration before its weights."""


def read_config(saved: Settings, places: Mapping[str, Place]) -> TracedConfig:
    """`places` are the checkpoint's tensors, if those are at hand."""
    for key in ("num_hidden_layers", "n_layer", "num_layers"):
        if isinstance(saved.get(key), int):
            saved.count(key, MOST_LAYERS)
    quantization_of(saved)
    folder, task = saved.source.parent, task_of(saved)
    model = empty_model(saved, task, is_trusted())
    names, buffers = by_own_names(model, places), []
    for name, buffer in model.named_buffers():
        if name in names and (place := places[names[name]]).type in FLOAT_TYPES:
            check_tensors({name: tuple(buffer.shape)}, {name: place.shape}, MOST_LAYERS, folder)
            buffer.copy_(as_tensor(place.floats))
            buffers.append(blobs.name_of(np.asarray(buffer)))
    sources = [saved.source, *sorted(folder.glob(extra.CODE_FILES))]
    key = cache.key_of(task.name, is_trusted(), *map(cache.digest_of, sources), *buffers)
    if key not in _traces:
        _traces.clear()
        _traces[key] = trace(model, task, is_encoder(saved))
    config = sentence.with_pooling(_traces[key], saved)
    assert isinstance(config, TracedConfig)
    return config


def stored_weights(
    config: TracedConfig, places: dict[str, Place], saved: Settings
) -> dict[str, Weight]:
    """By the module's names for them, which transformers finds as it does in `from_pretrained`."""
    model, expected, folder = config.model, config.shapes_with_head(), saved.source.parent
    scheme = quantization_of(saved)
    weights = quantized.take_quantized(places, expected, scheme) if scheme else {}
    names = {name: name for name in expected if name in places} | by_own_names(
        model, places, expected
    )
    for name, parameter in model.named_parameters():
        if name not in names and not parameter.is_meta:
            weights[name] = _in_blob(parameter)
    stacked = {own: each for own, each in stacks(model, places).items() if own in expected}
    parts = {name: shape for each in stacked.values() for name, shape in each.shapes().items()}
    names |= {name: name for name in parts if name in places}
    taken, had = {*names.values()}, weights.keys() | stacked.keys()
    spare = {name: place.shape for name, place in places.items() if name not in taken}
    wanted = {name: shape for name, shape in expected.items() if name not in had} | parts
    found = {name: places[names[name]].shape for name in wanted if name in names}
    check_tensors(
        wanted, found if len(found) == len(wanted) else spare | found, MOST_LAYERS, folder
    )
    ignored = "|".join([_NOT_WEIGHTS, *(model._keys_to_ignore_on_load_unexpected or ())])
    if not config.pooled and (unused := [name for name in spare if not re.search(ignored, name)]):
        more = f" and {len(unused) - 1} more" if unused[1:] else ""
        remarks.warn(f"{type(model).__name__} has no place for the tensor {unused[0]}{more}")
    weights |= {name: places[names[name]].floats for name in wanted}
    weights |= {own: each.weight(weights.pop) for own, each in stacked.items()}
    return _with_head(weights, config)


def from_memory(model: Any, tokenizer: Tokenizer | None) -> Checkpoint:
    """Its weights are copied to the cache, one at a time. The model is left as it was."""
    kind = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel):
        is_peft = hasattr(model, "merge_and_unload")
        raise InputError(
            f"a {kind} is neither a model's name or path, nor a model of transformers",
            help="give its merge_and_unload()" if is_peft else "derive it from PreTrainedModel",
        )
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise InputError(
            f"a {kind} is not a decoder with an LM head",
            help="for an embedder or a reranker, save it, and compile the folder",
        )
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, each in parameters.items():
        if each.is_meta or not each.is_floating_point():
            raise InputError(
                f"the parameter {name} holds no floats", help="load it in full, as floats"
            )
    config = trace(model, Task.GENERATE)
    with progress.stage("copy the weights"):
        used = {id(parameters[name]): parameters[name] for name in config.shapes_with_head()}
        copies = {key: _in_blob(used[key]) for key in progress.track(used)}
    weights = {name: copies[id(each)] for name, each in parameters.items() if id(each) in copies}
    return Checkpoint(config, _with_head(weights, config), tokenizer, (), Path(kind), traced=kind)


def _in_blob(parameter: Any) -> Weight:
    return Weight("blob", (blobs.store(parameter.detach().to("cpu", torch.float32).numpy()),))


def _with_head(weights: dict[str, Weight], config: TracedConfig) -> dict[str, Weight]:
    """An adapter asks for the LM head by its usual name."""
    return {LM_HEAD: weights[config.EMBEDDING], **weights} if config.EMBEDDING else weights
