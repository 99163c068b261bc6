"""Each family as llama.cpp's own converter writes it. To record those that the archive lacks:

python -m tests.importers.converted LLAMA_CPP_SOURCE
"""

import json
import sys
import tempfile
import zipfile
from pathlib import Path

from safetensors.numpy import load_file, save_file

ARCHIVE = Path(__file__).with_name("recorded") / "converted.zip"
# Narrow, to keep the files small. GGUF has no place for the settings that are changed back.
_NARROW = {"hidden_size": 32, "intermediate_size": 32, "dtype": "bfloat16"}
CHANGES = {
    "gemma3": {"head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 2}
    | {"sliding_window_pattern": 6},
    "gemma4": {"hidden_size_per_layer_input": 8, "global_head_dim": 32, "head_dim": 8},
    "phi3": {"num_attention_heads": 2, "num_key_value_heads": 1},
    "lfm2": {},
    "qwen3_5": {},
    "ministral3": {"head_dim": 16},
    "smollm3": {"no_rope_layers": [1, 0, 1, 1]},
    "granite": {},
    "qwen3-yarn": {"head_dim": 16},
    **{name: {"num_hidden_layers": 1} for name in ("granitemoe", "mixtral", "olmoe", "qwen3_moe")},
    "qwen3_5_moe": {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 16},
    "lfm2_moe": {"moe_intermediate_size": 8, "rms_norm_eps": 1e-4},
}
# The converter knows these tensors only by the names in their makers' own checkpoints.
_PUBLISHED = {
    "granitemoe": {
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
        "router.weight": "router.layer.weight",
    },
    "mixtral": {".mlp.": ".block_sparse_moe."},
}


def write_narrow(folder, name):
    from tests.importers.families import write_case

    path = write_case(folder, name, **_NARROW | CHANGES[name]) / "model.safetensors"
    for new, old in _PUBLISHED.get(name, {}).items():
        save_file({key.replace(new, old): x.copy() for key, x in load_file(path).items()}, path)
    return folder


def convert(folder, path):
    """The converter knows only published tokenizers, so the tests' own is written for it."""
    import conversion
    import gguf

    from tests.importers.gguf_files import add_settings, tokenizer_settings

    settings = conversion.ModelBase.load_hparams(folder, False)
    converter = conversion.get_model_class(settings["architectures"][0])
    converter.no_mtp = True
    options = {"model_name": "small", "fuse_qkv": path.stem in ("granite", "qwen3-yarn")}
    model = converter(folder, gguf.LlamaFileType.MOSTLY_BF16, path, **options)
    model = getattr(model, "impl", model)
    tokenizer = tokenizer_settings("bytes", settings["vocab_size"])
    model.set_vocab = lambda: add_settings(model.gguf_writer, tokenizer)
    # It counts these, to cut Gemma's embedding to the tokenizer's size.
    counted = {"model": {"vocab": tokenizer["tokenizer.ggml.tokens"]}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(counted))
    model.write()
    return path


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]  # before anything imports gguf
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(ARCHIVE, "a") as archive:
        for name in (name for name in CHANGES if f"{name}.gguf" not in archive.namelist()):
            path = convert(write_narrow(Path(scratch, name), name), Path(scratch, f"{name}.gguf"))
            archive.write(path, path.name, zipfile.ZIP_LZMA)
