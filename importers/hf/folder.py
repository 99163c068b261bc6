"""A Hugging Face checkpoint: a folder with `config.json` and safetensors, single or sharded."""

import re
from pathlib import Path

import attrs

from npuc.importers.config import LM_HEAD, ModelConfig
from npuc.importers.contents import Checkpoint, check_tensors
from npuc.importers.decoder import DecoderConfig
from npuc.importers.family import Family, families, multimodal_families
from npuc.importers.hf import multimodal, processor, quantized, sentence
from npuc.importers.hf.config import refuse_unread
from npuc.importers.hf.quantization_config import SETTINGS_FILES, quantization_of
from npuc.importers.settings import Settings
from npuc.importers.stored import Place, places_in
from npuc.importers.tokenizers import hf as hf_tokenizer
from npuc.importers.traced import extra
from npuc.ir import remarks
from npuc.ir.diagnostics import InputError, nearest
from npuc.ir.plugins import blaming
from npuc.ir.weights import Weight

CONFIG = "config.json"
_BODY = "model."
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
CONFIG_FILES = (CONFIG, *sentence.SETTINGS_FILES, *processor.FILES)
ALL_FILES = (
    *CONFIG_FILES,
    *sentence.WEIGHT_FILES,
    "model*.safetensors",
    "gptq_model*.safetensors",
    _INDEX,
    *SETTINGS_FILES,
    *hf_tokenizer.FILES,
)


def folder_of(path: Path) -> Path:
    """The checkpoint's folder, when the user named it or one of its files."""
    if path.is_dir():
        return path
    if path.name in (CONFIG, _INDEX, "adapter_config.json") or path.suffix == ".safetensors":
        return path.parent
    raise InputError(
        f"{path} is not a model",
        help="name a folder with config.json and safetensors, a GGUF file or a hub model",
    )


def has_config(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and _has_parts(folder, with_weights=False)


def _has_parts(folder: Path, with_weights: bool) -> bool:
    lacks_processor = multimodal.lacks_processor(Settings.read_if_present(folder / CONFIG))
    return not (lacks_processor or sentence.lacks_files(folder, with_weights=with_weights))


def has_weights(folder: Path) -> bool:
    """Whether a download got as far as it needs to."""
    try:
        files = _weight_files(folder)
    except InputError:
        return False
    has_tokenizer = any((folder / name).is_file() for name in hf_tokenizer.VOCABULARY_FILES)
    has_modules = _has_parts(folder, with_weights=True)
    return has_modules and has_tokenizer and all(file.is_file() for file in files)


def weights_in(folder: Path) -> Path | None:
    """A file that stands for the folder's whole weights, if it has any."""
    patterns = (_SINGLE, _INDEX, "model-*.safetensors", "gptq_model*.safetensors", "pytorch_model*")
    return next((file for pattern in patterns for file in sorted(folder.glob(pattern))), None)


def read_config(folder: Path) -> ModelConfig:
    if not extra.is_traced(saved := _read_settings(folder)):
        return multimodal.with_tower(_config(text := _text_settings(saved)), saved, text)
    from npuc.importers.traced import checkpoints

    return checkpoints.read_config(saved, _places(folder) if has_weights(folder) else {})


def open_folder(folder: Path) -> Checkpoint:
    saved = _read_settings(folder)
    return (_open_traced if extra.is_traced(saved) else _open_family)(folder, saved)


def _open_traced(folder: Path, saved: Settings) -> Checkpoint:
    from npuc.importers.traced import checkpoints

    config = checkpoints.read_config(saved, places := _places(folder))
    weights = checkpoints.stored_weights(config, places | sentence.dense_places(folder), saved)
    opened = _checkpoint(folder, saved, config, weights)
    files = (*opened.files, *sorted(folder.glob(extra.CODE_FILES)))
    return attrs.evolve(opened, files=files, traced=type(config.model).__name__)


def _places(folder: Path) -> dict[str, Place]:
    return {place.name: place for file in _weight_files(folder) for place in places_in(file)}


def _open_family(folder: Path, saved: Settings) -> Checkpoint:
    settings = _text_settings(saved)
    family = _family(settings)
    places, others = _read_headers(_weight_files(folder), family)
    has_head = any(name.startswith("lm_head.") for name in places)
    if settings is not saved and has_head:
        # Multimodal checkpoints say in two places whether it is tied, and often wrongly.
        settings = settings.changed(tie_word_embeddings=False)
    config = multimodal.with_tower(_config(settings), saved, settings)
    if config.EMBEDDING.startswith(_BODY) and not any(name.startswith(_BODY) for name in places):
        # It was saved from the model without its LM head, such as LlamaModel.
        places = {n if n.startswith("lm_head.") else _BODY + n: p for n, p in places.items()}
    config = _with_parts(config, places, others, saved)
    config = config.as_stored(places)
    unused = {name.rpartition(".")[0] for name in config.unused_tensors()}
    if config.pooled:
        places |= sentence.dense_places(folder)
        unused, has_head = unused | {"lm_head"}, False
    places = {name: p for name, p in places.items() if name.rpartition(".")[0] not in unused}
    expected, embedding = config.tensor_shapes(), config.EMBEDDING
    # Of two tied tensors, a checkpoint may hold either or both.
    if config.tied and has_head:
        has_both = any(name.startswith(embedding) for name in places)
        expected[LM_HEAD] = expected[embedding] if has_both else expected.pop(embedding)
    scheme = quantization_of(settings)
    decoded = quantized.take_quantized(places, expected, scheme) if scheme else {}
    shapes = {name: place.shape for name, place in places.items()}
    check_tensors(
        expected, shapes | {name: expected[name] for name in decoded}, config.layers, folder
    )
    weights = {name: decoded.get(name) or places[name].floats for name in expected}
    if config.tied and LM_HEAD in decoded and embedding in weights:  # it was rounded on its own
        config = attrs.evolve(config, tied=False)
    stored_tied_head = None
    if config.tied:
        stored_tied_head = weights.get(LM_HEAD) if embedding in weights else None
        weights[LM_HEAD] = weights[embedding] = weights.get(embedding) or weights[LM_HEAD]
    opened = _checkpoint(folder, settings, config, weights)
    if isinstance(config, DecoderConfig) and (tower := config.tower):
        tiling = processor.read_tiling(folder, opened.require_tokenizer(), tower.pixels)
        config = attrs.evolve(config, tower=tower.with_pixels(tiling=tiling))
    return attrs.evolve(opened, config=config, stored_tied_head=stored_tied_head)


def _with_parts(
    config: ModelConfig, places: dict[str, Place], others: dict[str, list[Place]], saved: Settings
) -> ModelConfig:
    """Add the tower's tensors to `places`, or do without a tower that has none."""
    tower = config.tower if isinstance(config, DecoderConfig) else None
    taken = [place for part in (tower.PARTS if tower else ()) for place in others.pop(part, ())]
    named = {multimodal.tower_name(place.name): place for place in taken}
    # SigLIP's own head pools an image into one vector, and no projector reads it.
    places |= {name: place for name, place in named.items() if ".head." not in name}
    if config.prediction_head():  # a compile takes it as the draft model
        others.pop("mtp", None)
    parts = ", ".join(sorted(others))
    if tower and not taken:
        remarks.warn("only the text model is taken: the checkpoint holds none of its tower")
    elif others and not tower:
        missing = f"for images, put the model's {processor.FILES[0]} beside {CONFIG}"
        remedy = missing if multimodal.lacks_processor(saved) else None
        remarks.warn(f"only the text model is taken, which leaves out {parts}", help=remedy)
    elif others:
        remarks.warn(f"only the text model and its tower are taken, which leaves out {parts}")
    return config if taken else config.without_images()


def _checkpoint(
    folder: Path, settings: Settings, config: ModelConfig, weights: dict[str, Weight]
) -> Checkpoint:
    optional = (folder / name for name in (_INDEX, *hf_tokenizer.FILES))
    return Checkpoint(
        config,
        weights,
        sentence.tokenizer_of(folder, hf_tokenizer.read_tokenizer(folder, settings)),
        (folder / CONFIG, *_weight_files(folder), *(file for file in optional if file.is_file())),
        folder,
    )


def _text_settings(saved: Settings) -> Settings:
    if (outer := multimodal_families().get(saved.text("model_type"))) is None:
        return saved
    return multimodal.text_settings(saved, outer)


def _config(saved: Settings) -> ModelConfig:
    family = _family(saved)
    quantization_of(saved)
    settings = Settings({**family.defaults, **saved.values}, saved.source)
    with blaming(f"the family '{family.name}' cannot read {saved.source}"):
        config = family.read(settings)
    if family.name in family.built_in_names:
        refuse_unread(saved, settings.asked)
    return sentence.with_pooling(config, saved)


def _family(settings: Settings) -> Family:
    name = settings.text("model_type")
    architectures, known = settings.get("architectures", []), families()
    if name not in known:
        match = nearest(name, known)
        remedy = (
            f"to trace it from its PyTorch code, run {extra.INSTALL}. "
            f"Without that, npuc imports {', '.join(known)}; a plugin can add a family"
        )
        named = f" ({architectures[0]})" if architectures and type(architectures) is list else ""
        raise settings.error(
            f"unknown architecture: model_type '{name}'{named}{_what_it_is(settings)}",
            f"the nearest is '{match}'. {remedy}" if match else remedy,
        )
    family = known[name]
    heads = (sentence.CLASSIFIER, "ForPreTraining")
    classes = [re.sub(r"For[A-Z]\w+$", head, family.architecture) for head in heads]
    if not any(
        multimodal.is_saved_from(settings, each) for each in (family.architecture, *classes)
    ):
        remedy = f"npuc imports {family.architecture} and {classes[0]}"
        raise settings.wrong("architectures", "is an unknown architecture", remedy)
    return family


def _what_it_is(settings: Settings) -> str:
    return ", which is a vision model" if settings.get("vision_config") else ""


def _read_settings(folder: Path) -> Settings:
    if (folder / CONFIG).is_file():
        return Settings.read(folder / CONFIG)
    remedy = "name the folder that save_pretrained wrote"
    if (folder / "adapter_config.json").exists():
        remedy = "this is an adapter, whose adapter_model.safetensors is missing"
    elif inner := next(folder.glob("*.gguf"), None):
        remedy = f"name a GGUF file itself, such as {inner}"
    elif inner := next(folder.glob(f"*/{CONFIG}"), None):
        remedy = f"did you mean {inner.parent}?"
    raise InputError(f"{folder} has no {CONFIG}", help=remedy)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if (folder / _INDEX).exists():
        homes = Settings.read(folder / _INDEX).section("weight_map")
        for tensor in homes.values:
            if Path(name := homes.text(tensor)).name != name or "\0" in name:
                raise homes.wrong(tensor, "must name a file in the checkpoint's own folder")
        return [folder / name for name in sorted(set(homes.values.values()))]
    if by_autogptq := list(folder.glob("gptq_model*.safetensors")):
        return by_autogptq[:1]
    if next(folder.glob("model-*.safetensors"), None):
        raise InputError(f"{folder} has shards, but not their index, {_INDEX}")
    if pickled := next(
        (file for file in folder.glob("*") if file.suffix in (".bin", ".pth")), None
    ):
        raise InputError(
            f"{folder} has no {_SINGLE}, and npuc won't open {pickled.name}: a pickle can run code",
            help="load the model in transformers and call save_pretrained, to get safetensors",
        )
    raise InputError(f"{folder} has no weights: neither {_SINGLE} nor {_INDEX}")


def _read_headers(
    files: list[Path], family: Family
) -> tuple[dict[str, Place], dict[str, list[Place]]]:
    """The text model's tensors, by the names that it knows them by, and each other part's."""
    places: dict[str, Place] = {}
    others: dict[str, list[Place]] = {}
    for place in (place for file in files for place in places_in(file)):
        if part := multimodal.other_part(place.name):
            others.setdefault(part, []).append(place)
            continue
        name = family.tensor_name(multimodal.text_name(place.name))
        # Old checkpoints store RoPE's frequencies, which follow from the configuration.
        if name is None or name.endswith("emb.inv_freq"):
            continue
        if name in places:
            raise InputError(f"the tensor {name} is in both {places[name].file} and {place.file}")
        places[name] = place
    return places, others
