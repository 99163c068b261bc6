"""Building a checkpoint's PyTorch module without its weights, and finding those by their names."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import attrs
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
from npuc.ir.tensors import Shape
from npuc.ir.weights import Weight, concat

_EXPERT = re.compile(r"\.\d+\.(?!.*\.\d+\.)")  # the last number in a name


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

    It refuses a `needed` one that transformers would cut or join as it loads, but for experts.
    """
    state, found = model.state_dict(keep_vars=True), dict[str, str]()
    for name, own, converter, _ in _loaded(model, stored):
        if converter and own in needed and not _stacks_experts(converter):
            raise InputError(
                f"transformers rearranges the tensor {name} as it loads, which npuc cannot",
                help="load the model in Python, and give it to npuc.compile",
            )
        found |= {} if converter else {own: name}
    twins: dict[int, list[str]] = defaultdict(list)
    for own, name in found.items():
        twins[id(state[own])].append(name)
    return {own: twins[id(each)][0] for own, each in state.items() if twins[id(each)]} | found


@attrs.frozen
class Stack:
    """A tensor `[experts, outputs, inputs]` that a checkpoint holds an expert at a time."""

    parts: list[list[str]]
    """Each projection's tensors, by expert. An expert's projections lie one after the other."""
    shape: Shape

    def shapes(self) -> dict[str, Shape]:
        part = (self.shape[1] // len(self.parts), self.shape[2])
        return {name: part for names in self.parts for name in names}

    def weight(self, read: Callable[[str], Weight]) -> Weight:
        by_expert = zip(*self.parts, strict=True)
        return concat([read(name) for names in by_expert for name in names], 0).reshape(self.shape)


def stacks(model: Any, stored: Iterable[str]) -> dict[str, Stack]:
    """By the model's names for them. Their parts are named whether or not each one is stored."""
    found: dict[str, dict[int, str]] = defaultdict(dict)
    counts = {}
    for name, own, converter, pattern in _loaded(model, stored):
        if converter and _stacks_experts(converter):
            found[own][converter.source_patterns.index(pattern)] = name
            counts[own] = len(converter.source_patterns)

    def stack(own: str) -> Stack:
        shape, around = model.get_parameter(own).shape, sorted(found[own].items())
        ends = [_EXPERT.split(name) for _, name in around]
        return Stack([[f"{a}.{at}.{b}" for at in range(shape[0])] for a, b in ends], tuple(shape))

    return {own: stack(own) for own in found if len(found[own]) == counts[own]}


def _stacks_experts(converter: Any) -> bool:
    steps = [(type(each).__name__, vars(each).get("dim")) for each in converter.operations]
    return steps == [("MergeModulelist", 0), ("Concatenate", 1)][: len(converter.source_patterns)]


def _loaded(model: Any, stored: Iterable[str]) -> Iterator[tuple[str, str, Any, str | None]]:
    """Each name that has a place; the model's name for it; and any converter, with its pattern."""
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [x for x in transforms if isinstance(x, core_model_loading.WeightRenaming)]
    converters = [x for x in transforms if isinstance(x, core_model_loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state, prefix = model.state_dict(keep_vars=True), model.base_model_prefix
    for name in stored:
        for ways in ((renamings, converters), ([], [])):
            own, pattern = core_model_loading.rename_source_key(name, *ways, prefix, state)
            if own in state:
                yield name, own, by_pattern.get(pattern), pattern
                break
