"""A Hugging Face checkpoint: a folder with `config.json` and safetensors, single or sharded."""

from pathlib import Path

from npuc.importers.config import EMBEDDING, LM_HEAD, DecoderConfig
from npuc.importers.contents import Checkpoint, check_tensors
from npuc.importers.hf import config as hf_config
from npuc.importers.settings import Settings
from npuc.importers.stored import open_stored, require_dequantizable
from npuc.importers.tokenizers import hf as hf_tokenizer
from npuc.ir.diagnostics import InputError
from npuc.ir.weights import stored

CONFIG = "config.json"
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
ALL_FILES = (CONFIG, "model*.safetensors", _INDEX, *hf_tokenizer.FILES)


def folder_of(path: Path) -> Path:
    """The checkpoint's folder, when the user named it or one of its files."""
    if path.is_dir():
        return path
    if path.name in (CONFIG, _INDEX) or path.suffix == ".safetensors":
        return path.parent
    raise InputError(
        f"{path} is not a model",
        help="name a folder with config.json and safetensors, a GGUF file or a hub model",
    )


def has_config(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def has_weights(folder: Path) -> bool:
    """Whether a download got as far as it needs to."""
    try:
        files = _weight_files(folder)
    except InputError:
        return False
    has_tokenizer = any((folder / name).is_file() for name in hf_tokenizer.VOCABULARY_FILES)
    return has_config(folder) and has_tokenizer and all(file.is_file() for file in files)


def read_config(folder: Path) -> DecoderConfig:
    return hf_config.decoder_config(_read_settings(folder))


def open_folder(folder: Path) -> Checkpoint:
    settings = _read_settings(folder)
    config = hf_config.decoder_config(settings)
    weight_files = _weight_files(folder)
    homes, shapes = _read_headers(weight_files)
    weights = {name: stored(file, name) for name, file in homes.items()}
    expected = config.tensor_shapes()
    # Of two tied tensors, a checkpoint may hold either or both.
    if config.tied and LM_HEAD in shapes:
        expected[LM_HEAD] = expected[EMBEDDING] if EMBEDDING in shapes else expected.pop(EMBEDDING)
    check_tensors(expected, shapes, config.layers, folder)
    weights = {name: weights[name] for name in expected}
    stored_tied_head = None
    if config.tied:
        stored_tied_head = weights.get(LM_HEAD) if EMBEDDING in weights else None
        weights[LM_HEAD] = weights[EMBEDDING] = weights.get(EMBEDDING) or weights[LM_HEAD]
    optional = (folder / name for name in (_INDEX, *hf_tokenizer.FILES))
    return Checkpoint(
        config,
        weights,
        hf_tokenizer.read_tokenizer(folder, settings),
        (folder / CONFIG, *weight_files, *(file for file in optional if file.is_file())),
        folder,
        stored_tied_head,
    )


def _read_settings(folder: Path) -> Settings:
    if has_config(folder):
        return Settings.read(folder / CONFIG)
    remedy = "name the folder that save_pretrained wrote"
    if (folder / "adapter_config.json").exists():
        remedy = "this is an adapter: merge it into its base model first"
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


def _read_headers(files: list[Path]) -> tuple[dict[str, Path], dict[str, tuple[int, ...]]]:
    """Each tensor's file, and each tensor's shape."""
    homes: dict[str, Path] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for path in files:
        for name, tensor in open_stored(path).tensors.items():
            # Old checkpoints store RoPE's frequencies, which follow from the configuration.
            if name.endswith("rotary_emb.inv_freq"):
                continue
            if name in homes:
                raise InputError(f"the tensor {name} is in both {homes[name]} and {path}")
            require_dequantizable(path, name)
            homes[name], shapes[name] = path, tensor.shape
    return homes, shapes
