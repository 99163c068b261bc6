"""Building a checkpoint's PyTorch module without its weights, and finding those by their names."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
import transformers
from transformers import conversion_mapping, core_model_loading
from transformers.models.auto import modeling_auto

from npuc.importers.family import families
from npuc.importers.hf import sentence
from npuc.importers.settings import Settings
from npuc.importers.traced.extra import has_own_code
from npuc.importers.traced.program import first_line
from npuc.importers.traced.running import Task, quietly
from npuc.ir.diagnostics import InputError, nearest


def is_in_transformers(saved: Settings) -> bool:
    return saved.text("model_type") in transformers.CONFIG_MAPPING


def is_encoder(saved: Settings) -> bool:
    classes = str(saved.get("architectures"))
    is_masked = saved.text("model_type") in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    generates = "CausalLM" in classes or "LMHead" in classes or saved.get("is_decoder")
    return not generates and (is_masked or "MaskedLM" in classes)


def task_of(saved: Settings) -> Task:
    """A decoder's classifier is one more layer on its last row, which npuc adds itself."""
    is_classifier = sentence.CLASSIFIER in str(saved.get("architectures"))
    if is_encoder(saved):
        return Task.SCORE if is_classifier else Task.EMBED
    has_modules = (saved.source.parent / sentence.MODULES).exists()
    return Task.EMBED if is_classifier or has_modules else Task.GENERATE


def empty_model(saved: Settings, task: Task, trusted: bool, text_only: bool = False) -> Any:
    """The model as transformers builds it, with no memory for its parameters."""
    if not (is_in_transformers(saved) or (trusted and has_own_code(saved))):
        raise _unknown(saved)
    folder = saved.source.parent
    with quietly(), _without_parameters():
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
            config = config.get_text_config() if text_only else config
            build = getattr(transformers, task.value).from_config
            return build(config, trust_remote_code=trusted, dtype=torch.float32)
        except Exception as error:  # a model's own code may raise anything
            why = first_line(error)
            if "Unrecognized configuration class" in why:
                why = f"model_type '{saved.text('model_type')}' has no such class"
            raise InputError(
                f"transformers' {task.value} cannot build the model in {folder}: {why}",
                help="npuc compiles decoders that generate text, embedders and rerankers",
            ) from error


def _unknown(saved: Settings) -> InputError:
    name = saved.text("model_type")
    if has_own_code(saved):
        return saved.error(
            f"model_type '{name}' is defined by the checkpoint's own code, which npuc has not run",
            "read its Python files, and if you trust them, add --trust-remote-code",
        )
    match = nearest(name, [*families(), *transformers.CONFIG_MAPPING])
    remedy = "if the model is newer than that, run `pip install -U transformers`"
    return saved.error(
        f"unknown architecture: model_type '{name}' is no family of npuc's, nor in transformers "
        + transformers.__version__,
        f"the nearest is '{match}'; {remedy}" if match else remedy,
    )


@contextlib.contextmanager
def _without_parameters() -> Iterator[None]:
    """Buffers and frozen tables stay real, since a model may compute them and not store them."""

    def emptied(module: Any, name: str, parameter: Any) -> Any:
        is_learned = parameter.requires_grad and not parameter.is_meta
        return torch.nn.Parameter(parameter.to("meta")) if is_learned else None

    with torch.nn.modules.module.register_module_parameter_registration_hook(emptied):
        yield


def by_own_names(model: Any, stored: Iterable[str], needed: Container[str] = ()) -> dict[str, str]:
    """For each tensor of the model that loads unchanged from one of these, that one's name.

    It refuses a `needed` one that transformers would cut or join as it loads.
    """
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [x for x in transforms if isinstance(x, core_model_loading.WeightRenaming)]
    converters = [x for x in transforms if isinstance(x, core_model_loading.WeightConverter)]
    state, prefix = model.state_dict(keep_vars=True), model.base_model_prefix
    found: dict[str, str] = {}
    for name in stored:
        for ways in ((renamings, converters), ([], [])):
            own, converter = core_model_loading.rename_source_key(name, *ways, prefix, state)
            if converter and own in needed:
                raise InputError(
                    f"transformers rearranges the tensor {name} as it loads, which npuc cannot",
                    help="load the model in Python, and give it to npuc.compile",
                )
            if own in state:
                found |= {} if converter else {own: name}
                break
    twins: dict[int, list[str]] = defaultdict(list)
    for own, name in found.items():
        twins[id(state[own])].append(name)
    return {own: twins[id(each)][0] for own, each in state.items() if twins[id(each)]} | found
