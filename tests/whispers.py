"""A tiny seeded Whisper, whose window is one second."""

import numpy as np
from safetensors.numpy import save_file

from npuc.importers.checkpoint import read_config
from npuc.importers.media import audio
from tests.checkpoints import _write_tokenizer, write_json

RATE = 16000
SPEECH = audio.read_audio(audio._RECORDINGS / "held_out_room.ogg")[RATE // 4 : 4 * RATE]
ROWS, END, START, NO_TIMESTAMPS = 50, 258, 259, 268
LANGUAGES = {"<|en|>": 260, "<|de|>": 261, "<|es|>": 262}
_CONFIG = {
    "model_type": "whisper",
    "architectures": ["WhisperForConditionalGeneration"],
    "d_model": 64,
    "vocab_size": NO_TIMESTAMPS + 2 + ROWS,
    "max_source_positions": ROWS,
    "max_target_positions": 24,
    "tie_word_embeddings": False,
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 128 for side in ("encoder", "decoder")},
    **{"encoder_layers": 2, "decoder_layers": 1},
}
_TOKENS = {
    "decoder_start_token_id": START,
    **dict.fromkeys(("eos_token_id", "bos_token_id", "pad_token_id"), END),
    "suppress_tokens": [*range(97), *range(123, END), *range(START, NO_TIMESTAMPS)],
    "begin_suppress_tokens": [97, END],
}
_GENERATION = {
    "is_multilingual": True,
    "lang_to_id": LANGUAGES,
    "task_to_id": {"translate": 263, "transcribe": 264},
    "prev_sot_token_id": 266,
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "max_initial_timestamp_index": 5,
    "max_length": 24,
}


def write_whisper(folder, seed=0):
    folder.mkdir()
    write_json(folder / "config.json", _CONFIG | _TOKENS)
    write_json(folder / "generation_config.json", _GENERATION | _TOKENS)
    _write_tokenizer(folder, adds_start_token=False)
    random, tensors = np.random.RandomState(seed), {}
    for name, shape in sorted(read_config(folder).tensor_shapes().items()):
        values = random.standard_normal(shape)
        if name.endswith("norm.weight"):
            values = 1 + 0.2 * values
        elif name.endswith(".bias"):
            values *= 0.1
        else:
            values *= 1 if "embed" in name else 1.5 / np.sqrt(np.prod(shape[1:]))
        tensors[name.replace("lm_head", "proj_out")] = values.astype(np.float32)
    tensors["proj_out.weight"][END] = 0  # so that it has more to say
    tensors["model.decoder.layers.0.self_attn.out_proj.weight"] *= 3  # so that its prompt matters
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
