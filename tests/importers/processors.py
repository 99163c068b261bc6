"""Processors of images with their makers' settings, around a small tokenizer.

python -m tests.importers.processors     records what transformers makes of `SIZES`
"""

import json
import tempfile
import zlib
from pathlib import Path

import attrs
import numpy as np

from npuc.dialects.model.ports import Pixels
from npuc.importers.hf.processor import read_tiling
from npuc.importers.media.images import whole_patches
from npuc.importers.tokenizers.hf import read_tokenizer
from npuc.runtime.images import Processor
from tests.checkpoints import byte_symbols, write_json

RECORDED = Path(__file__).parent / "recorded" / "processors.json"
SIZES = [(640, 480), (37, 211), (1, 1), (1500, 1200), (2900, 15), (700, 1049)]
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_SMOL = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 64}, "resample": 1}
_GRID = [(row, column) for row in range(1, 7) for column in range(1, 7)]


@attrs.frozen
class Case:
    kind: str
    port: Pixels
    """Its `token` is the first of the `tokens`."""
    tokens: list
    part: str
    """What the template writes for an image."""
    settings: dict
    outer: dict = attrs.Factory(dict)
    named: dict = attrs.Factory(dict)


def _port(patch, merge, longest, grid=0, **more):
    width = 3 * patch**2 + grid**2
    sizes = {"patch": patch, "merge": merge, "longest": longest, "grid": grid, "width": width}
    return Pixels(**sizes, token=257, is_fixed=not grid, **more)


_IDEFICS = Case(
    "Idefics3",
    _port(8, 4, 64),
    ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    + [f"<row_{row}_col_{column}>" for row, column in _GRID],
    "<image>",
    _SMOL | _HALVES,
    {"image_seq_len": 4},
)
_LFM = Case(
    "Lfm2Vl",
    _port(16, 2, 4096, 4),
    ["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
    + [f"<|img_row_{row}_col_{column}|>" for row, column in _GRID],
    "<image>",
    {"resample": 3, "max_num_patches": 1024, "size": {"height": 512, "width": 512}},
)
CASES = {
    "idefics3": _IDEFICS,
    "smolvlm": attrs.evolve(
        _IDEFICS, kind="SmolVLM", settings=_SMOL | {"size": {"longest_edge": 200}}
    ),
    "rimmed": attrs.evolve(_IDEFICS, port=_port(10, 3, 36)),
    "uncut": attrs.evolve(_IDEFICS, settings=_SMOL | {"do_image_splitting": False}),
    "gemma3": Case(
        "Gemma3",
        _port(14, 4, 64),
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        {"size": {"height": 112, "width": 112}, "do_pan_and_scan": None, "resample": 2},
        {"image_seq_length": 4},
        {"image_token": 0, "boi_token": 1, "eoi_token": 2},
    ),
    "qwen3_vl": Case(
        "Qwen2VL",
        _port(16, 2, 4096, 5, aligns="corners"),
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
        {"size": {"shortest_edge": 65536, "longest_edge": 400_000}, "patch_size": 16},
    ),
    "lfm2_vl": _LFM,
    "lfm2_bare": attrs.evolve(
        _LFM, settings={"use_thumbnail": False, "max_tiles": 3, "tile_size": 128}
    ),
}


def write_processor(folder, case, **changes):
    """Its one merge joins two newlines, which Gemma's text for an image starts with."""
    folder.mkdir(parents=True, exist_ok=True)
    symbols, flags = byte_symbols(), ("single_word", "lstrip", "rstrip", "normalized")
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    level["use_regex"] = False
    vocabulary = {symbol: at for at, symbol in enumerate([*symbols, symbols[10] * 2])}
    added = [
        {"id": at, "content": text, "special": True, **dict.fromkeys(flags, False)}
        for at, text in enumerate(case.tokens, 257)
    ]
    model = {"type": "BPE", "vocab": vocabulary, "merges": [[symbols[10]] * 2]}
    definition = {"version": "1.0", "added_tokens": added, "model": model}
    write_json(folder / "tokenizer.json", definition | {"pre_tokenizer": level, "decoder": level})
    template = (
        "{% for m in messages %}{{ m.role + '\\n' }}"
        "{{ m.content if m.content is string }}{% for part in m.content if part is mapping %}"
        f"{{{{ part.text if part.type == 'text' else '{case.part}' }}}}{{% endfor %}}{{% endfor %}}"
    )
    named = {role: case.tokens[at] for role, at in case.named.items()}
    settings = {"chat_template": template, "extra_special_tokens": named, **named}
    write_json(folder / "tokenizer_config.json", settings)
    own = {"image_processor_type": f"{case.kind}ImageProcessor", **case.settings, **changes}
    write_json(folder / "preprocessor_config.json", own)
    write_json(folder / "processor_config.json", case.outer)
    return folder


def picture(width, height):
    """Noise at two scales, so that neither shrinking nor a wrong place is hidden."""
    random = np.random.RandomState(width * 7 + height)
    coarse = random.randint(0, 192, (height // 16 + 1, width // 16 + 1, 3), np.uint8)
    fine = random.randint(0, 64, (height, width, 3), np.uint8)
    return coarse.repeat(16, 0).repeat(16, 1)[:height, :width] + fine


CHAT = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "\nWhat?"}]}]


def ours(folder, port):
    """A function from pixels to the prompt's tokens, and the rows of all the patches."""
    tokenizer = read_tokenizer(folder)
    port = attrs.evolve(port, tiling=read_tiling(folder, tokenizer, port))

    def process(pixels, max_tiles=0):
        processor = Processor(port, max_tiles)
        texts, mark = [processor.text(pixels)], port.tiling.mark
        rows = np.concatenate([view.features for view in processor.views(pixels)])
        return tokenizer.encode_chat(CHAT, images=texts, mark=mark), rows[:, : 3 * port.patch**2]

    return process


def their_processor(folder, case):
    """With Pillow's resizing, where transformers has that."""
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    backend = "" if case.kind == "Lfm2Vl" else "Pil"
    images = getattr(transformers, f"{case.kind}ImageProcessor{backend}").from_pretrained(folder)
    name = case.kind.replace("Qwen2", "Qwen3")
    videos = getattr(transformers, f"{name}VideoProcessor", None)
    more = case.outer | ({"video_processor": videos()} if videos else {})
    return getattr(transformers, f"{name}Processor")(images, tokenizer, **more)


def theirs(folder, case):
    """The same from transformers."""
    processor, port = their_processor(folder, case), case.port
    text = processor.tokenizer.apply_chat_template(CHAT, tokenize=False)

    def process(pixels, **options):
        from PIL import Image

        made = processor(images=[Image.fromarray(pixels)], text=text, **options)
        values, patch = np.asarray(made["pixel_values"]), port.patch
        if case.kind == "Qwen2VL":
            rows = values.reshape(len(values), 3, 2, -1)[:, :, 0].swapaxes(1, 2)
            return [*map(int, made["input_ids"][0])], rows.reshape(len(rows), -1)
        if case.kind == "Lfm2Vl":
            grids = zip(values, np.asarray(made["spatial_shapes"]), strict=True)
            cells = [x[: h * w].reshape(h, w, patch, -1).swapaxes(1, 2) for x, (h, w) in grids]
            views = [each.reshape(len(each) * patch, -1, 3) for each in cells]
        else:
            views = values.reshape(-1, *values.shape[-3:]).transpose(0, 2, 3, 1)
        rows = np.concatenate([port.view(whole_patches(port, view)).features for view in views])
        return [*map(int, made["input_ids"][0])], rows[:, : 3 * patch**2]

    return process


def summary(tokens, rows):
    """The tokens exactly, and a few of the numbers, from all over."""
    picked = np.random.RandomState(0).choice(rows.ravel(), 12).astype(float).round(4)
    return [zlib.crc32(np.int32(tokens).tobytes()), len(rows), *picked.tolist()]


if __name__ == "__main__":
    lines = []
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            process = theirs(write_processor(Path(folder), case), case)
            found = [summary(*process(picture(*size))) for size in SIZES]
        lines.append(f"{json.dumps(name)}: {json.dumps(found)}")
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
