"""Images: reading their files as a person sees them, and making views to calibrate on.

libnpuc makes the views when a model runs, in tasks/tiling.c. Those here have the same form.
"""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from npuc.dialects.model.ports import Entry, Pixels, Text
from npuc.dialects.model.tiling import LONGEST_SIDE, MOST_PIXELS, Layout, Tiling
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

Picture: TypeAlias = "str | Path | bytes | Array | Image"
"""A file, its contents, pixels, or one of Pillow's images."""

# Pillow knows many more, and runs other programs for some.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
_SHRINK = "scale it down: the model sees no more than a few million pixels of it anyway"


def read_image(source: Picture, name: str | None = None) -> Array:
    """`[height, width, 3]` bytes, upright and on white. Of an animation, the first frame."""
    from PIL import Image, UnidentifiedImageError  # a model of text does without it

    name = name or (str(source) if isinstance(source, str | Path) else "the image")
    if isinstance(source, np.ndarray):
        return _from_array(source, name)
    if not isinstance(source, str | Path | bytes | Image.Image):
        kinds = "a path, a file's bytes, an array or a PIL image"
        raise InputError(f"{name} must be {kinds}, not {type(source).__name__}")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # of size, and of odd metadata
            if isinstance(source, Image.Image):
                return _as_seen(source, name)
            file = io.BytesIO(source) if isinstance(source, bytes) else Path(source).expanduser()
            with Image.open(file, formats=_FORMATS) as image:
                return _as_seen(image, name)
    except Image.DecompressionBombError:
        limit = f"npuc's limit of {MOST_PIXELS:,} pixels"
        raise InputError(f"{name} is far past {limit}", help=_SHRINK) from None
    except UnidentifiedImageError:
        remedy = f"npuc reads {', '.join(_FORMATS)}; save it as one of those"
        raise InputError(
            f"cannot read {name}: it is no image of a known kind", help=remedy
        ) from None
    except InputError:
        raise
    except Exception as error:  # Pillow's decoders raise every kind for a damaged file
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', 0) or error}") from None


def _check_size(width: int, height: int, name: str) -> None:
    if not width * height:
        raise InputError(f"{name} has no pixels")
    if width * height > MOST_PIXELS or max(width, height) > LONGEST_SIDE:
        limit = f"npuc's limit of {MOST_PIXELS:,} pixels and {LONGEST_SIDE:,} a side"
        raise InputError(f"{name} is {width} by {height}, which is past {limit}", help=_SHRINK)


def _from_array(pixels: Array, name: str) -> Array:
    from PIL import Image

    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            f"{name} is an array of {pixels.dtype} with shape {list(pixels.shape)}",
            help="give uint8, as [height, width] or [height, width, 3] for RGB, or 4 for RGBA",
        )
    _check_size(pixels.shape[1], pixels.shape[0], name)
    is_rgb = pixels.shape[2:] == (3,)
    return np.ascontiguousarray(pixels) if is_rgb else _as_seen(Image.fromarray(pixels), name)


def _as_seen(image: Image, name: str) -> Array:
    from PIL import Image, ImageCms, ImageOps

    _check_size(*image.size, name)  # only the header has been read so far
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow would clip these to 255, where it should scale them.
        levels = np.nan_to_num(np.asarray(image))
        white = 1 if image.mode == "F" else 65535
        grey = np.rint(np.clip(levels, 0, white) * np.float32(255 / white)).astype(np.uint8)
        grey[levels == image.info.get("transparency", np.nan)] = 255
        image = Image.fromarray(grey)
    elif image.mode == "CMYK" and (inks := image.info.get("icc_profile")):
        screen, profile = ImageCms.createProfile("sRGB"), io.BytesIO(inks)
        with suppress(ImageCms.PyCMSError):  # viewers, too, pass over one that is not for inks
            image = ImageCms.profileToProfile(image, profile, screen, outputMode="RGB") or image
    elif image.has_transparency_data:
        white_page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white_page, image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def port_in(entries: Iterable[Entry]) -> Pixels | None:
    return next((entry.first for entry in entries if isinstance(entry.first, Pixels)), None)


def tiling_of(port: Pixels) -> Tiling:
    if port.tiling is None:
        remedy = "put preprocessor_config.json beside its weights, and compile it again"
        raise InputError("the model does not say how to prepare an image", help=remedy)
    return port.tiling


def whole_patches(port: Pixels, view: Array) -> Array:
    height, width = (side - side % port.patch for side in view.shape[:2])
    return view[:height, :width]


def shown(port: Pixels, pixels: Array, most_views: int = 1) -> tuple[str, list[Text]]:
    """An image's text in a prompt, and its views: as many tiles as may be, and then the whole."""
    from PIL import Image

    tiling, shape = tiling_of(port), pixels.shape[0] / pixels.shape[1]

    def resized(width: int, height: int) -> Array:
        resample = Image.Resampling[tiling.filter.upper()]
        levels = np.asarray(Image.fromarray(pixels).resize((width, height), resample))
        return np.asarray((levels / 255 - tiling.mean) / tiling.deviation)

    def in_shape(count: int) -> tuple[int, int]:
        down = int(np.clip(np.sqrt(count * shape), 1, count))
        return count // down, down

    width = height = tile = tiling.tile
    if tiling.most_pixels:
        area = min(max(pixels.size // 3, tiling.least_pixels), tiling.most_pixels)
        blocks = min(max(area // port.block**2, 1), port.longest // port.merge**2)
        width, height = (side * port.block for side in in_shape(blocks))
    cuts = most_views > 2 and (tiling.covers or tiling.grids)
    columns, rows = in_shape(most_views - 1) if cuts else (0, 0)
    lines = np.vsplit(resized(columns * tile, rows * tile), rows) if cuts else []
    pieces = [*(piece for line in lines for piece in np.hsplit(line, columns))]
    views = [port.view(whole_patches(port, x)) for x in (*pieces, resized(width, height))]
    return tiling.text(Layout(columns, rows, width, height), port.block), views
