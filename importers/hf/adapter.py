"""A LoRA adapter as PEFT saves it, merged into a checkpoint. No weight is read to do so."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from pathlib import Path

import attrs

from npuc.importers.config import LM_HEAD
from npuc.importers.contents import Checkpoint
from npuc.importers.family import families
from npuc.importers.hf import multimodal
from npuc.importers.settings import Settings
from npuc.importers.stored import Place, places_in
from npuc.importers.tokenizers import hf as hf_tokenizer
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import remarks
from npuc.ir.diagnostics import InputError
from npuc.ir.tensors import Shape
from npuc.ir.weights import Weight

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
FILES = (CONFIG, TENSORS, *hf_tokenizer.FILES)
_ROLE = re.compile(
    r"(?P<module>.+?)\.(?:base_layer\.|modules_to_save\.(?:default\.)?)?"
    r"(?P<role>lora_\w+(?:\.bias)?|weight|bias)(?:\.default)?(?:\.weight)?"
)
# The settings that are applied, that the tensors show, or that matter only in training. Any other
# may make the adapter more than a fixed sum of the base's weight and a product.
_KNOWN = (
    *("lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out", "lora_bias"),
    *("r", "rank_pattern", "bias", "target_modules", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "ensure_weight_tying", "*_to_tie", "task_type"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "merge_weights"),
    *("peft_type", "init_lora_weights", "unsloth_*", "loraplus_lr_ratio", "lorap_*", "lora_dtype"),
    # These do nothing unless init_lora_weights names them.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_FEATURES = {
    "lora_magnitude_vector": "DoRA's magnitudes (use_dora)",
    "weight": "a whole weight (modules_to_save)",
    "bias": "a trained bias (bias, or modules_to_save)",
    "lora_B.bias": "a bias (lora_bias)",
    "lora_embedding_A": "factors for the embedding",
}
_MERGE_IT = "merge it with PEFT's merge_and_unload, and compile what that saves"
_WRONG_BASE = "check that it was trained on this model"
_MOST_WILDCARDS = 3


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and any(folder.glob("adapter_model.*"))


def base_of(folder: Path) -> str | Path:
    """The model that the adapter says it was trained on."""
    settings = Settings.read(folder / CONFIG)
    if not settings.get(key := "base_model_name_or_path"):
        raise settings.wrong(key, "names no model", f"give both: BASE --lora {folder}")
    name = settings.text(key)
    if beside := next((p for p in (folder / name, folder.parent / name) if p.exists()), None):
        return beside
    return f"{name}@{settings.text('revision')}" if settings.get("revision") else name


def merged(base: Checkpoint, folder: Path, name: str) -> Checkpoint:
    """The model as PEFT runs it: a tied LM head that the adapter doesn't change stays as it was."""
    settings, modules = _read_settings(folder), _read_modules(folder, base)
    config, weights, embedding = base.config, dict(base.weights), base.config.EMBEDDING
    given = {
        f"{module}.{role}": place for module, own in modules.items() for role, place in own.items()
    }
    if embedding in given and given[embedding].shape[1:] == (config.width,):  # with new tokens
        config = attrs.evolve(config, vocabulary=given[embedding].shape[0])
        if config.vocabulary != base.config.vocabulary and LM_HEAD not in given:
            if not config.tied:
                raise settings.error(f"the adapter changes the vocabulary, but has no {LM_HEAD}")
            weights[LM_HEAD] = given[embedding].floats
    shapes = attrs.evolve(config, tied=False).tensor_shapes()
    for module, own in modules.items():
        for role in {"weight", "bias"} & own.keys():
            weights[f"{module}.{role}"] = _fitting(own.pop(role), shapes.get(f"{module}.{role}"))
        if own:
            _add_product(module, own, settings, weights, shapes)
    files = (folder / file for file in FILES)
    return attrs.evolve(
        base,
        config=attrs.evolve(config, tied=weights[embedding] == weights[LM_HEAD]),
        weights=weights,
        tokenizer=_tokenizer(base, folder),
        files=(*base.files, *(file for file in files if file.is_file())),
        stored_tied_head=None,
        merged=(*base.merged, name),
    )


def switchable_rank(base: Checkpoint, folder: Path) -> int:
    """Its highest rank. It is refused if it does more than add products to layers' projections."""
    _read_settings(folder)
    for place in places_in(folder / TENSORS) if (folder / TENSORS).exists() else ():
        if part := multimodal.other_part(place.name.removeprefix("base_model.model.")):
            raise cannot_switch(folder, f"it changes {part}, and not only the text model")
    modules = _read_modules(folder, base)
    for module, own in modules.items():
        if role := min(own.keys() - {"lora_A", "lora_B"}, default=None):
            feature = _FEATURES.get(role, f"the tensor {own[role].name}")
            raise cannot_switch(folder, f"it has {feature}, at {module}")
        if f"{module}.weight" == LM_HEAD:
            raise cannot_switch(folder, f"it changes {module}")
    downs = (own["lora_A"] for own in modules.values() if "lora_A" in own)
    return max((size for place in downs for size in place.shape[:1]), default=1)


def cannot_switch(folder: Path, cause: str) -> InputError:
    message = f"{folder} cannot be switched at run time: {cause}"
    return InputError(message, help=f"merge it into a bundle of its own, with --lora {folder}")


def _tokenizer(base: Checkpoint, folder: Path) -> Tokenizer | None:
    """Training often adds tokens or a chat template, and then saves the tokenizer too."""
    if (own := hf_tokenizer.read_tokenizer(folder)) is None or base.tokenizer is None:
        return own or base.tokenizer
    template = own.chat_template or base.tokenizer.chat_template
    ends = own.end_tokens or base.tokenizer.end_tokens
    return attrs.evolve(own, chat_template=template, end_tokens=ends)


def _read_settings(folder: Path) -> Settings:
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} has no {CONFIG}", help="name the folder that PEFT saved")
    settings = Settings.read(folder / CONFIG)
    if settings.text("peft_type", "LORA") != "LORA":
        raise settings.wrong("peft_type", "is not LoRA", _MERGE_IT)
    if str(settings.get("init_lora_weights", True)).lower() not in _KEEP_THE_BASE:
        complaint = "may have changed the base's weights too, as PiSSA and LoftQ do"
        raise settings.wrong("init_lora_weights", complaint, _MERGE_IT)
    settings.only(_KNOWN, _MERGE_IT)
    return settings


def _read_modules(folder: Path, base: Checkpoint) -> dict[str, dict[str, Place]]:
    """The adapter's tensors, by the module's name in the base and then by their role."""
    if not (folder / TENSORS).exists() and (folder / "adapter_model.bin").exists():
        raise InputError(
            f"{folder} has no {TENSORS}, and npuc won't open adapter_model.bin: "
            "a pickle can run code",
            help="load the adapter in PEFT and call save_pretrained, to get safetensors",
        )
    family, left_out = families().get(base.config.family), set[str]()
    taken = {*map(multimodal.other_part, base.weights)}
    modules: dict[str, dict[str, Place]] = defaultdict(dict)
    for place in places_in(folder / TENSORS):
        name = place.name.removeprefix("base_model.model.")
        if (part := multimodal.other_part(name)) and part not in taken:
            left_out.add(part)
        elif part and (found := _ROLE.fullmatch(multimodal.tower_name(name))):
            modules[found["module"]][found["role"]] = place
        elif found := _ROLE.fullmatch(multimodal.text_name(name)):
            weight = f"{found['module']}.weight"
            known = (family and family.tensor_name(weight)) or weight
            if known not in base.weights and f"model.{known}" in base.weights:
                known = f"model.{known}"  # it was trained on the model without its LM head
            modules[known.removesuffix(".weight")][found["role"]] = place
        else:
            raise _stranger(place)
    if not modules:
        raise InputError(f"{folder / TENSORS} changes nothing in the text model")
    if left_out:
        remarks.warn(f"the adapter's changes to {', '.join(sorted(left_out))} are left out")
    return modules


def _add_product(
    module: str,
    own: dict[str, Place],
    settings: Settings,
    weights: dict[str, Weight],
    shapes: dict[str, Shape],
) -> None:
    name, is_table = f"{module}.weight", "lora_embedding_A" in own
    some, roles = next(iter(own.values())), [f"lora_{'embedding_' * is_table}{x}" for x in "AB"]
    if len(shapes.get(name, ())) != 2 or not own.keys() >= {*roles}:
        raise _stranger(some)
    down, up = map(own.pop, roles)
    is_transposed = is_table or settings.flag("fan_in_fan_out")
    outputs, inputs = shapes[name][:: -1 if is_transposed else 1]
    rank = max(1, *down.shape[:1])
    scale = _alpha(settings, down) / (math.sqrt(rank) if settings.flag("use_rslora") else rank)
    change = (_fitting(up, (outputs, rank)) * scale) @ _fitting(down, (rank, inputs))
    weight = (weights[name].transpose() if is_transposed else weights[name]) + change
    if lengths := own.pop("lora_magnitude_vector", None):  # DoRA
        weight = Weight("unit_rows", (weight,)) * _fitting(lengths, (outputs,)).reshape([-1, 1])
    weights[name] = weight.transpose() if is_transposed else weight
    if (bias := f"{module}.bias") in shapes and "lora_B.bias" in own:
        weights[bias] += _fitting(own.pop("lora_B.bias"), shapes[bias]) * scale
    if own:
        raise _stranger(next(iter(own.values())))


def _alpha(settings: Settings, factor: Place) -> float:
    special, module = settings.section("alpha_pattern"), factor.name.rpartition(".lora_")[0]
    for key in special.values:
        # A stranger's pattern could otherwise take years to match.
        if sum(map(key.count, "*+?{")) > _MOST_WILDCARDS or re.search(r"\)[*+{]", key):
            raise special.wrong(key, "in alpha_pattern is too intricate a pattern", _MERGE_IT)
        try:
            if re.fullmatch(rf"(.*\.)?({key})", module.removeprefix("base_model.model.")):
                return special.positive(key)
        except re.error as error:
            raise special.wrong(key, f"in alpha_pattern is not a pattern: {error}") from None
    return settings.positive("lora_alpha", 8)


def _fitting(place: Place, shape: Shape | None) -> Weight:
    if shape is None:
        raise _stranger(place)
    if place.shape != shape:
        raise InputError(
            f"the tensor {place.name} in {place.file} has the shape {list(place.shape)}, but the "
            f"model calls for {list(shape)}",
            help=_WRONG_BASE,
        )
    return place.floats


def _stranger(place: Place) -> InputError:
    message = f"the model has no place for the tensor {place.name} in {place.file}"
    return InputError(message, help=_WRONG_BASE)
