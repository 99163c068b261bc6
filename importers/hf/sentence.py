"""What makes a checkpoint an embedder or a reranker, as sentence-transformers saves it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import attrs

from npuc.dialects.model import ports
from npuc.dialects.model.ports import Entry
from npuc.importers import config as limits
from npuc.importers.config import ModelConfig
from npuc.importers.pooled import Dense, Pooled, Pooling
from npuc.importers.settings import Settings, read_json
from npuc.importers.stored import Place, places_in
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import remarks
from npuc.ir.diagnostics import InputError

MODULES = "modules.json"
CLASSIFIER = "ForSequenceClassification"
_BODY_SETTINGS = "sentence_bert_config.json"
_OWN_SETTINGS = "config_sentence_transformers.json"
_TOKENIZER_SETTINGS = "tokenizer_config.json"
SETTINGS_FILES = (MODULES, _BODY_SETTINGS, _OWN_SETTINGS, _TOKENIZER_SETTINGS, "[0-9]*/config.json")
WEIGHT_FILES = ("[0-9]*/model.safetensors",)

_KINDS = ("Transformer", "Pooling", "Dense", "Normalize")
_POOLINGS: dict[str, Pooling] = {"mean": "mean", "max": "max", "cls": "first", "lasttoken": "last"}
_POOLING_SWITCHES = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
}
_WHOLE_TEXT = {"module_input_name": ["sentence_embedding"]}
_REMEDY = "npuc reads a Transformer, a Pooling, any Dense layers and a Normalize, in that order"
_MOST_LABELS = 65_536


@attrs.frozen
class _Module:
    kind: str
    path: str
    folder: Path

    @property
    def settings(self) -> Settings:
        file = self.folder / "config.json"
        return Settings.read_if_present(file) if self.kind == "Normalize" else Settings.read(file)


def with_pooling(config: ModelConfig, saved: Settings) -> ModelConfig:
    """The model as an embedder or a reranker, if it was saved as one."""
    folder = saved.source.parent
    modules = _modules(folder)
    if CLASSIFIER in str(saved.get("architectures")) and not modules[1:]:
        pooled = _classifier(config, saved)
    elif modules:
        pooled = _pipeline(config, saved, modules[1:])
    elif config.is_encoder:
        remarks.warn(
            f"{folder} has no {MODULES}, so a text's embedding will be its tokens' mean",
            help="for another pooling, save the model with sentence-transformers",
        )
        pooled = Pooled(_entry(config, folder, ports.Embedding()), "mean")
    else:
        return config
    # A decoder's LM head is not read, so it need not be there.
    return attrs.evolve(config, pooled=pooled, tied=not config.is_encoder)


def dense_places(folder: Path) -> dict[str, Place]:
    """The dense layers' tensors, each under its folder's name."""
    layers = (module for module in _modules(folder) if module.kind == "Dense")
    return {f"{each.path}.{p.name}": p for each in layers for p in places_in(_weights_of(each))}


def tokenizer_of(folder: Path, saved: Tokenizer | None) -> Tokenizer | None:
    is_lowered = Settings.read_if_present(folder / _BODY_SETTINGS).flag("do_lower_case")
    return saved.lowercased() if saved and is_lowered else saved


def lacks_files(folder: Path, with_weights: bool) -> bool:
    """Whether a download may have left out the modules that follow the model."""
    try:
        if not (modules := _modules(folder)):
            saved = Settings.read(folder / "config.json")
            is_encoder = "type_vocab_size" in saved.values or saved.get("model_type") == "mpnet"
            return is_encoder and CLASSIFIER not in str(saved.get("architectures"))
        for module in modules[1:]:
            _ = module.settings, with_weights and module.kind == "Dense" and _weights_of(module)
    except InputError:
        return True
    return False


def _weights_of(module: _Module) -> Path:
    if not (file := module.folder / "model.safetensors").is_file():
        raise InputError(
            f"{module.folder} has no model.safetensors, and npuc opens no pickle: it can run code",
            help="load the model in sentence-transformers and call save, to get safetensors",
        )
    return file


def _modules(folder: Path) -> list[_Module]:
    if not (file := folder / MODULES).exists():
        return []
    listed = read_json(file)
    if not (isinstance(listed, list) and listed and all(isinstance(x, dict) for x in listed)):
        raise InputError(f"{file} must hold a list of modules")
    modules = [*_read_modules(listed, file)]
    kinds = [module.kind for module in modules]
    usual = [*_KINDS[:2], *["Dense"] * kinds.count("Dense"), _KINDS[-1]]
    if kinds != usual[: len(kinds)]:
        raise InputError(f"{file} lists {', '.join(kinds)}, which is not implemented", help=_REMEDY)
    if modules[0].path:
        message = f"{file} keeps the Transformer in the folder {modules[0].path}"
        raise InputError(message, help="load it in sentence-transformers, and save it again")
    return modules


def _read_modules(listed: list[dict[str, Any]], file: Path) -> Iterator[_Module]:
    for each in (Settings(fields, file) for fields in listed):
        each.only(("idx", "name", "path", "type"), _REMEDY)
        package, _, kind = each.text("type").rpartition(".")
        if package.partition(".")[0] != "sentence_transformers" or kind not in _KINDS:
            raise each.wrong("type", "is not implemented", _REMEDY)
        if Path(path := each.text("path", "")).name != path or path == ".." or "\0" in path:
            raise each.wrong("path", "must name a folder in the model's own")
        yield _Module(kind, path, file.parent / path)


def _classifier(config: ModelConfig, saved: Settings) -> Pooled:
    labels = len(saved.section("id2label").values) or saved.count("num_labels", _MOST_LABELS, 2)
    output = ports.Score(activation=_activation(saved, labels))
    return Pooled(_entry(config, saved.source.parent, output), *config.classifier(labels))


def _pipeline(config: ModelConfig, saved: Settings, modules: list[_Module]) -> Pooled:
    folder = saved.source.parent
    if not modules:
        raise InputError(f"{folder / MODULES} lists no Pooling", help=_REMEDY)
    dense, gives = [], "sentence_embedding"
    for module in modules[1:]:
        settings = module.settings
        known = ("in_features", "out_features", "bias", "activation_function")
        allowed = ["sentence_embedding", *(["scores"] if module.kind == "Dense" else [])]
        settings.only(known, _REMEDY, _WHOLE_TEXT | {"module_output_name": allowed})
        gives = settings.text("module_output_name", "sentence_embedding")
        if module.kind == "Dense":
            outputs = settings.count("out_features", limits.WIDEST_MODEL)
            is_tanh = _torch_class(settings, "activation_function", "Tanh", "Identity") == "Tanh"
            dense.append(
                Dense(f"{module.path}.linear", outputs, settings.flag("bias", True), is_tanh)
            )
    output: ports.Output = ports.Embedding(normalize=modules[-1].kind == "Normalize")
    if gives == "scores":
        output = ports.Score(activation=_activation(saved, dense[-1].outputs))
    return Pooled(_entry(config, folder, output), _pooling(modules[0].settings), tuple(dense))


def _pooling(settings: Settings) -> Pooling:
    remedy = f"npuc pools in one of these ways: {', '.join(_POOLINGS)}"
    settings.only(
        ("*embedding_dimension", "include_prompt", "pooling_mode", *_POOLING_SWITCHES), remedy
    )
    switched = [mode for key, mode in _POOLING_SWITCHES.items() if settings.flag(key)]
    asked = settings.get("pooling_mode", switched or "mean")
    modes = [*map(str, asked if isinstance(asked, list) else [asked])]
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise settings.error(f"pooling by {' and '.join(modes)} is not implemented", remedy)
    pooling = _POOLINGS[modes[0]]
    if not settings.flag("include_prompt", True) and pooling != "last":
        raise settings.wrong(
            "include_prompt", "is not implemented: a prompt is pooled with its text"
        )
    return pooling


def _activation(saved: Settings, labels: int) -> Literal["none", "sigmoid"]:
    """It has been kept in three places, of which the latest counts."""
    places = (
        (Settings.read_if_present(saved.source.parent / _OWN_SETTINGS), "activation_fn"),
        (saved.section("sentence_transformers"), "activation_fn"),
        (saved, "sbert_ce_default_activation_function"),
    )
    named = (_torch_class(at, key, "Sigmoid", "Identity") for at, key in places if at.get(key))
    return "sigmoid" if next(named, labels == 1 and "Sigmoid") == "Sigmoid" else "none"


def _torch_class(settings: Settings, key: str, *known: str) -> str:
    """The first of those that are `known` is the default."""
    name = settings.text(key, f"torch.nn.{known[0]}")
    if not name.startswith("torch.nn.") or (kind := name.rpartition(".")[2]) not in known:
        raise settings.wrong(key, f"is not implemented: npuc reads torch's {' and '.join(known)}")
    return kind


def _entry(config: ModelConfig, folder: Path, output: ports.Output) -> Entry:
    body, own = (
        Settings.read_if_present(folder / name) for name in (_BODY_SETTINGS, _OWN_SETTINGS)
    )
    remedy = "if the model does without it, remove it"
    text = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    pair = {"text": {"method": "forward", "method_output_name": "logits"}}
    values: dict[str, list[Any]] = {
        "transformer_task": ["feature-extraction", "sequence-classification"],
        "modality_config": [text, pair],
        "module_output_name": ["token_embeddings", "scores"],
    }
    body.only(("max_seq_length", "do_lower_case", "unpad_inputs"), remedy, values)
    known = ("__version__", "prompts", "default_prompt_name", "similarity_fn_name", "activation_fn")
    own.only(known, remedy, {"model_type": ["SentenceTransformer", "CrossEncoder"]})
    prompts = {
        name: own.section("prompts").text(name, "") for name in own.section("prompts").values
    }
    if (default := own.text("default_prompt_name", "")) and default not in prompts:
        raise own.wrong("default_prompt_name", "is not among the prompts")
    tokens = ports.Tokens(
        size=config.vocabulary,
        longest=min(_longest(body, folder), config.longest_context),
        prompts=prompts,
        default_prompt=default or None,
    )
    if not isinstance(output, ports.Score):
        return Entry("embed", (tokens, ports.Positions()), (output,))
    types = [ports.TokenTypes(size=config.token_types)] if config.token_types > 1 else []
    return Entry("rerank", (tokens, ports.Positions(), *types), (output,))


def _longest(body: Settings, folder: Path) -> int:
    if body.get("max_seq_length") is not None:
        return body.count("max_seq_length", limits.LONGEST_CONTEXT)
    # A tokenizer with no limit has a huge number for one.
    tokenizer = Settings.read_if_present(folder / _TOKENIZER_SETTINGS)
    return tokenizer.count("model_max_length", 10**40, limits.LONGEST_CONTEXT)
