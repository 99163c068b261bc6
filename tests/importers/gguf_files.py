"""Small GGUF files, laid out as llama.cpp's converter lays them out."""

import re
from collections import Counter
from itertools import pairwise

import gguf
import numpy as np

from npuc.importers.checkpoint import open_checkpoint
from npuc.importers.config import plain_frequencies
from tests.checkpoints import CHAT_TEMPLATE, SPECIAL_TOKENS, byte_symbols
from tests.importers.cases import TEXTS

SPLITTINGS = [
    "default",
    "gpt-2",
    "llama-bpe",
    "qwen2",
    "smollm",
    "tekken",
    "deepseek-coder",
    "dbrx",
    "gpt-4o",
]
TOKENIZERS = [*SPLITTINGS, "sentencepiece"]
_MERGES = 100
_NORMAL, _UNKNOWN, _CONTROL, _UNUSED, _BYTE = 1, 2, 3, 5, 6


def write_gguf(path, folder, kind="F32", tokenizer="bytes", settings=None, edit=None, parts=1):
    """Convert a checkpoint. `settings` override the header's, and `edit` may change the tensors."""
    checkpoint = open_checkpoint(folder)
    config = checkpoint.config
    tensors = _tensors(checkpoint, kind)
    if edit:
        edit(tensors)
    most = -(-len(tensors) // parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(path, config.family, split_max_tensors=most)
    header = _shape_settings(config) | tokenizer_settings(tokenizer, config.vocabulary)
    add_settings(writer, header | (settings or {}))
    for name, (data, stored_as) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[stored_as])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path if parts == 1 else path.with_name(f"{path.stem}-00001-of-{parts:05}.gguf")


def add_settings(writer, settings):
    kinds = gguf.GGUFValueType
    for key, value in settings.items():
        if value is not None:
            kind = kinds.UINT32 if type(value) is int else kinds.get_type(value)
            writer.add_key_value(key, value, kind)


def _theta(config):
    return float(np.round(config.rope_frequencies[1] ** (-config.head_size / 2), -3))


def _shape_settings(config):
    settings = {
        "block_count": config.layers,
        "context_length": config.longest_context,
        "embedding_length": config.width,
        "feed_forward_length": config.mlp_width,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "attention.layer_norm_rms_epsilon": config.norm_epsilon,
        "rope.freq_base": _theta(config),
    }
    return {f"{config.family}.{key}": value for key, value in settings.items()}


def _tensors(checkpoint, kind):
    config = checkpoint.config
    (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config.family)
    names = gguf.get_tensor_name_map(architecture, config.layers)
    tensors = {}
    for name in config.tensor_shapes():
        values = checkpoint.weights[name].read()
        if config.family == "llama" and re.search(r"\.[qk]_proj\.", name):
            half = config.head_size // 2
            within = np.ravel([np.arange(half), half + np.arange(half)], order="F")
            values = values[np.add.outer(np.arange(0, len(values), 2 * half), within).ravel()]
        stored_as = kind if values.ndim == 2 else "F32"
        data = gguf.quantize(values, gguf.GGMLQuantizationType[stored_as])
        tensors[names.get_name(name, (".weight", ".bias"))] = (data, stored_as)
    divisors = plain_frequencies(_theta(config), config.head_size) / config.rope_frequencies
    if not np.allclose(divisors, 1):
        tensors["rope_freqs.weight"] = (divisors.astype(np.float32), "F32")
    return tensors


def learn_merges(symbols):
    """Plain BPE training, with no splitting into words, so that a wrong split shows in the ids."""
    merges = []
    while len(merges) < _MERGES:
        counts = Counter(pair for pair in pairwise(symbols) if len("".join(pair)) <= 5)
        pair = max(counts, key=counts.get)
        merges.append(pair)
        joined = []
        for symbol in symbols:
            joined += [joined.pop() + symbol] if (*joined[-1:], symbol) == pair else [symbol]
        symbols = joined
    return merges


def tokenizer_settings(name, size):
    """The header's keys for one of `TOKENIZERS`, or for "bytes", the test checkpoints' own."""
    corpus = " ".join(text for text in TEXTS if "<s>" not in text)
    if name == "sentencepiece":
        letters = [letter for letter in corpus.replace(" ", "▁") if letter < "ÿ" or letter == "▁"]
        letters = [letter for letter in letters if letter.isprintable()]
        pieces = [*dict.fromkeys([*map("".join, learn_merges(letters)), *letters])]
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
        kinds = [_UNKNOWN, _CONTROL, _CONTROL] + [_BYTE] * 256 + [_NORMAL] * len(pieces)
        scores = [-float(rank) for rank in range(size)]
        settings = {"model": "llama", "scores": scores, "bos_token_id": 1, "eos_token_id": 2}
    else:
        symbols = byte_symbols()
        merges = [("ĕ", "ĕ")]
        if name != "bytes":
            merges = learn_merges([symbols[byte] for byte in corpus.encode()])
        pieces = [*dict.fromkeys(map("".join, merges))]
        tokens = [*symbols, *SPECIAL_TOKENS, *pieces]
        kinds = [_NORMAL] * 256 + [_CONTROL] * len(SPECIAL_TOKENS) + [_NORMAL] * len(pieces)
        settings = {
            "model": "gpt2",
            "pre": "gpt-2" if name == "bytes" else name,
            "merges": [" ".join(pair) for pair in merges],
            "bos_token_id": SPECIAL_TOKENS["<|begin|>"],
            "eos_token_id": SPECIAL_TOKENS["<|end|>"],
        }
    assert len(tokens) <= size
    settings["token_type"] = kinds + [_UNUSED] * (size - len(tokens))
    settings["tokens"] = tokens + [f"[PAD{number}]" for number in range(len(tokens), size)]
    named = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return named | {"tokenizer.chat_template": CHAT_TEMPLATE}
