"""Tiny seeded models that see, and what transformers makes of a chat about two pictures.

python -m tests.seers     records its logits
"""

import tempfile
from pathlib import Path

import attrs
import numpy as np
from safetensors.numpy import save_file

from npuc.dialects.step.simulate import Simulation
from npuc.importers.checkpoint import read_config
from npuc.importers.media import images
from npuc.importers.tokenizers.hf import read_tokenizer
from npuc.runtime.images import Processor
from tests.checkpoints import _COMMON, _draw, write_json
from tests.importers import families, processors

RECORDED = Path(__file__).parent / "importers" / "recorded" / "transformers_images.npz"
TOKEN = 257
# LFM2-VL takes these sizes as they are. It resizes others with torch, a level away from Pillow.
PICTURES = [processors.picture(64, 48), processors.picture(32, 80)]
_IMAGE, _TEXT = {"type": "image"}, {"type": "text", "text": "And this, the other one?"}
CHAT = [{"role": "user", "content": [_IMAGE, _TEXT, _IMAGE, _TEXT]}]
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 8}
_SIGLIP = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2, "layer_norm_eps": 1e-4}
_QWEN = _SIZES | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 25}
_TURNING = {"rope_type": "default", "rope_theta": 900.0, "mrope_section": [7, 5, 4]}
_QWEN_SIZE = {"size": {"shortest_edge": 256, "longest_edge": 4096}, "patch_size": 8}


@attrs.frozen
class Case:
    architecture: str
    text: dict
    vision: dict
    outer: dict
    processor: processors.Case


def _processor(name, settings, **outer):
    return attrs.evolve(processors.CASES[name], settings=settings, outer=outer)


_SMOL = Case(
    "Idefics3",
    {"model_type": "llama"},
    _SIGLIP | {"image_size": 64},
    {"scale_factor": 4},
    _processor(
        "idefics3",
        {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}},
        image_seq_len=4,
    ),
)
CASES = {
    "idefics3": _SMOL,
    "smolvlm": attrs.evolve(
        _SMOL, architecture="SmolVLM", processor=attrs.evolve(_SMOL.processor, kind="SmolVLM")
    ),
    "gemma3": Case(
        "Gemma3",
        families.CASES["gemma3"],
        _SIGLIP | {"image_size": 64, "vision_use_head": False},
        {"mm_tokens_per_image": 16, "image_token_index": TOKEN},
        _processor("gemma3", {"size": {"height": 64, "width": 64}}, image_seq_length=16),
    ),
    "qwen3_vl": Case(
        "Qwen3VL",
        {"model_type": "qwen3_vl_text", "head_dim": 32, "rope_parameters": _TURNING},
        _QWEN | {"deepstack_visual_indexes": [1, 0]},
        {},
        _processor("qwen3_vl", _QWEN_SIZE),
    ),
    "qwen3_5": Case(
        "Qwen3_5", families.CASES["qwen3_5"], _QWEN, {}, _processor("qwen3_vl", _QWEN_SIZE)
    ),
    "lfm2_vl": Case(
        "Lfm2Vl",
        families.CASES["lfm2"],
        _SIGLIP | {"num_patches": 36, "vision_use_head": False},
        {"projector_hidden_size": 96},
        _processor(
            "lfm2_vl",
            {"encoder_patch_size": 8, "tile_size": 64, "max_num_patches": 64}
            | {"min_image_tokens": 4, "max_image_tokens": 16},
        ),
    ),
}


def write_seer(folder, name, change=lambda tensors: None, **vision):
    case = CASES[name]
    processors.write_processor(folder, case.processor)
    text = _COMMON | {"vocab_size": 320, "bos_token_id": 1, "eos_token_id": 2} | case.text
    text = {key: value for key, value in text.items() if key != "architectures"}
    outer = {"model_type": name, "architectures": [f"{case.architecture}ForConditionalGeneration"]}
    outer |= {"image_token_id": TOKEN} if name != "gemma3" else {}
    outer |= {"text_config": text, "vision_config": case.vision | vision, **case.outer}
    write_json(folder / "config.json", outer)
    config, random, tensors = read_config(folder), np.random.RandomState(0), {}
    of_text = config.without_images().tensor_shapes()
    body = "text" if case.text is _SMOL.text else "language"
    for own, shape in sorted(config.tensor_shapes().items()):
        if own in of_text:
            values = _draw(random, own, shape)
            values -= config.norm_offset * ("norm" in own and "linear_attn" not in own)
            tensors[own.replace("model.", f"model.{body}_model.")] = values
        else:
            flat = _draw(random, own, (shape[0], np.prod(shape[1:], dtype=int))[: len(shape)])
            tensors[f"model.{own}"] = flat.reshape(shape) * (4 if "pos" in own[-26:] else 1)
    change(tensors)
    stored = {own: values.astype(np.float32) for own, values in tensors.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return folder


def prompt(folder, port):
    """The chat's tokens, and its views."""
    processor = Processor(port, 0)
    texts, views = [*map(processor.text, PICTURES)], map(processor.views, PICTURES)
    tokens = read_tokenizer(folder).encode_chat(CHAT, images=texts, mark=port.tiling.mark)
    return tokens, [view for each in views for view in each]


def ours(folder, module):
    """The logits of the tokens that are no placeholders, by interpreting the IR."""
    request = Simulation(module)
    port, generate = (
        images.port_in(request.entries),
        next(e for e in request.entries if e.generates),
    )
    tokens, views = prompt(folder, port)
    shown = generate.showing(port, tokens, [(view, request.see(view)) for view in views])
    return request.logits(shown)[np.not_equal(tokens, TOKEN)]


def theirs(folder, name, model=None):
    """The same from transformers, whose own processor makes its inputs."""
    import torch
    import transformers
    from PIL import Image

    if model is None:
        kind = transformers.AutoModelForImageTextToText
        model, found = kind.from_pretrained(folder, output_loading_info=True, dtype="float32")
        assert not found["missing_keys"] | found["unexpected_keys"]
    processor = processors.their_processor(folder, CASES[name].processor)
    text = processor.tokenizer.apply_chat_template(CHAT, tokenize=False)
    inputs = processor(images=[[*map(Image.fromarray, PICTURES)]], text=[text], return_tensors="pt")
    with torch.no_grad():
        return model.eval()(**inputs).logits[0][inputs["input_ids"][0] != TOKEN].numpy()


def some(logits):
    return logits[::3, ::16]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        found = {name: some(theirs(write_seer(Path(root, name), name), name)) for name in CASES}
    np.savez_compressed(RECORDED, **found)
