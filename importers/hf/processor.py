"""A checkpoint's processor of images, as transformers 4 or 5 saves it."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from npuc.dialects.model.ports import Pixels
from npuc.dialects.model.tiling import Tiling
from npuc.importers.settings import Settings
from npuc.importers.tokenizers.tokenizer import Tokenizer

FILES = ("preprocessor_config.json", "processor_config.json")

_REMEDY = "compile it with --text-only, to leave images out"
_LONGEST_EDGE = 4096
_MOST_TILES = 64
_FILTERS: dict[int, Any] = {1: "lanczos", 2: "bilinear", 3: "bicubic"}
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_DEVIATION = (0.26862954, 0.26130258, 0.27577711)
_READ_FOR_ALL = ["image_processor_type", "resample", "image_mean", "image_std", "do_normalize"]
_READ_FOR_ALL += ["do_rescale", "rescale_factor", "size"]
# They choose the form of transformers' results, or concern video.
_HARMLESS = ["processor_class", "_processor_class", "do_convert_rgb", "do_pad", "device"]
_HARMLESS += ["*data_format", "default_to_square", "disable_grouping", "return_*", "video_*"]
_HARMLESS += ["chat_template", "transformers_version"]

_Marks = Callable[[str, str], str]
"""Gives a token that the tokenizer's settings may rename, by its role and its usual text."""


def read_tiling(folder: Path, tokenizer: Tokenizer, port: Pixels) -> Tiling:
    """The processor must agree with the tower's `port`."""
    outer = Settings.read_if_present(folder / FILES[1])
    own = outer.section("image_processor")
    if not own.values:
        own = Settings.read_if_present(folder / FILES[0])
    if not own.values:
        raise own.error("the checkpoint has no settings for its processor of images", _REMEDY)
    given = {key: value for key, value in own.values.items() if value is not None}
    settings = Settings({**outer.values, **given, "image_processor": None}, own.source)
    kind = settings.text("image_processor_type").partition("ImageProcessor")[0]
    if kind not in _READERS:
        known = f"is not implemented: npuc reads those of {', '.join(_READERS)}"
        raise settings.wrong("image_processor_type", known, _REMEDY)
    tiling = _READERS[kind](settings, port, tokenizer.special_tokens.get)
    patches = (tiling.tile // port.patch) ** 2
    if tiling.tile // port.patch % port.merge or (port.is_fixed and patches != port.longest):
        raise settings.error(f"the tower cannot take tiles of {tiling.tile} pixels", _REMEDY)
    for token in (tiling.mark, tiling.placeholder):
        # A message could spell any other token, and so take an image's place.
        if token not in tokenizer.control_tokens:
            raise settings.error(f"{token} is not one of the tokenizer's special tokens", _REMEDY)
    if tokenizer.token_id(tiling.placeholder) != port.token:
        complaint = f"{tiling.placeholder} is not token {port.token}, which config.json names"
        raise settings.error(f"{complaint} for images", _REMEDY)
    return _with_colours(settings, tiling)


def _only(settings: Settings, *known: str, **fixed: int) -> None:
    values = {key: [value] for key, value in fixed.items()} | {"do_resize": [True]}
    settings.only([*_READ_FOR_ALL, *_HARMLESS, *known], _REMEDY, values)


def _with_colours(settings: Settings, tiling: Tiling) -> Tiling:
    def by_colour(key: str, usual: tuple[float, float, float]) -> list[float]:
        value = settings.get(key, [*usual])
        values = value if isinstance(value, list) else [value] * 3
        if len(values) != 3 or not all(type(x) in (int, float) and abs(x) < 1e9 for x in values):
            raise settings.wrong(key, "must be a number for each of red, green and blue")
        return values

    mean, deviation = [0.0] * 3, [1.0] * 3
    if settings.flag("do_normalize", True):
        mean = by_colour("image_mean", tiling.mean)
        deviation = by_colour("image_std", tiling.deviation)
    if min(deviation) < 1e-9:
        raise settings.wrong("image_std", "must be positive")
    rescales = settings.flag("do_rescale", True)
    white = 255 * (settings.positive("rescale_factor", 1 / 255) if rescales else 1)
    resample = settings.get("resample")
    if resample is not None and resample not in [*_FILTERS]:
        complaint = "is not implemented: npuc reads 1 (Lanczos), 2 (bilinear) and 3 (bicubic)"
        raise settings.wrong("resample", complaint, _REMEDY)
    scaled: Any = [tuple(x / white for x in each) for each in (mean, deviation)]
    chosen = _FILTERS.get(resample, tiling.filter)
    return attrs.evolve(tiling, mean=scaled[0], deviation=scaled[1], filter=chosen)


def _sizes(settings: Settings, key: str, limit: int, **usual: int) -> list[int]:
    section = settings.section(key)
    section.only(usual, _REMEDY)
    return [section.count(name, limit, default) for name, default in usual.items()]


def _idefics3(settings: Settings, port: Pixels, marks: _Marks) -> Tiling:
    [tile] = _sizes(settings, "max_image_size", _LONGEST_EDGE, longest_edge=364)
    [edge] = _sizes(settings, "size", min(_LONGEST_EDGE, 8 * tile), longest_edge=4 * 364)
    blocks = (tile // port.block) ** 2
    _only(settings, "max_image_size", "do_image_splitting", image_seq_len=blocks)
    image = marks("image_token", "<image>")
    around = marks("fake_image_token", "<fake_token_around_image>")
    before_whole = around + marks("global_image_token", "<global-img>")
    return Tiling(
        filter="lanczos",
        tile=tile,
        longest_edge=edge,
        covers=settings.flag("do_image_splitting", True),
        mark=image,
        placeholder=image,
        before_tile=around + "<row_{row}_col_{column}>",
        after_row="\n",
        before_overview="\n" + before_whole,
        before_uncut=before_whole,
        closing=around,
    )


def _gemma3(settings: Settings, port: Pixels, marks: _Marks) -> Tiling:
    height, width = _sizes(settings, "size", _LONGEST_EDGE, height=224, width=224)
    if height != width:
        raise settings.wrong("size", "must be a square", _REMEDY)
    _only(settings, "pan_and_scan_*", image_seq_length=(width // port.block) ** 2)
    start, end = marks("boi_token", "<start_of_image>"), marks("eoi_token", "<end_of_image>")
    return Tiling(
        tile=width,
        mark=start,
        placeholder=marks("image_token", "<image_soft_token>"),
        opening=f"\n\n{start}",
        closing=f"{end}\n\n",
    )


def _qwen2_vl(settings: Settings, port: Pixels, marks: _Marks) -> Tiling:
    limits = ("min_pixels", "max_pixels")
    _only(settings, *limits, "temporal_patch_size", patch_size=port.patch, merge_size=port.merge)
    size = settings.section("size")
    size.only([*limits, "shortest_edge", "longest_edge"], _REMEDY)
    least = settings.count(limits[0], 1 << 30, size.count("shortest_edge", 1 << 30, 56 * 56))
    most = settings.count(limits[1], 1 << 30, size.count("longest_edge", 1 << 30, 28 * 28 * 1280))
    image = marks("image_token", "<|image_pad|>")
    return Tiling(
        mean=_CLIP_MEAN,
        deviation=_CLIP_DEVIATION,
        filter="bicubic",
        least_pixels=least,
        most_pixels=most,
        mark=image,
        placeholder=image,
    )


def _lfm2_vl(settings: Settings, port: Pixels, marks: _Marks) -> Tiling:
    known = ["do_image_splitting", "m??_tiles", "m??_image_tokens", "tile_size", "use_thumbnail"]
    known += ["max_pixels_tolerance", "max_num_patches", "use_image_special_tokens"]
    _only(settings, *known, encoder_patch_size=port.patch, downsample_factor=port.merge)
    fewest = settings.count("min_tiles", _MOST_TILES, 2)
    most = settings.count("max_tiles", _MOST_TILES, 10)
    # Of two grids that fit an image equally well, transformers takes the later in this order.
    grids = {
        (columns, rows)
        for count in range(fewest, most + 1)
        for columns in range(1, count + 1)
        for rows in range(1, count // columns + 1)
        if columns * rows >= fewest
    }
    cuts = settings.flag("do_image_splitting", True) and most > 1
    most_pixels = settings.count("max_image_tokens", 1 << 14, 256) * port.block**2
    if cuts and fewest == 1:
        raise settings.wrong("min_tiles", "is not implemented: it must be 2 or more", _REMEDY)
    image = marks("image_token", "<image>")
    tiling = Tiling(
        starts_across=True,
        tile=settings.count("tile_size", _LONGEST_EDGE, 512) if cuts else 0,
        grids=tuple(sorted(grids, key=math.prod)) if cuts else (),
        cut_above=int(min(most_pixels * settings.positive("max_pixels_tolerance", 2), 1 << 30)),
        has_overview=settings.flag("use_thumbnail", True),
        least_pixels=settings.count("min_image_tokens", 1 << 14, 64) * port.block**2,
        most_pixels=most_pixels,
        least_side=port.block,
        mark=image,
        placeholder=image,
    )
    if not settings.flag("use_image_special_tokens", True):
        return tiling
    return attrs.evolve(
        tiling,
        opening=marks("image_start_token", "<|image_start|>"),
        before_tile="<|img_row_{row}_col_{column}|>",
        before_overview=marks("image_thumbnail_token", "<|img_thumbnail|>"),
        closing=marks("image_end_token", "<|image_end|>"),
    )


_READERS = {
    "Idefics3": _idefics3,
    "SmolVLM": _idefics3,
    "Gemma3": _gemma3,
    "Qwen2VL": _qwen2_vl,
    "Lfm2Vl": _lfm2_vl,
}
