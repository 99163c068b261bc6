"""The images in a chat: found among its messages' parts, read, and given their text in a prompt."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote_to_bytes

import attrs

from npuc.dialects.model.ports import Pixels
from npuc.dialects.model.tiling import MOST_PIXELS
from npuc.importers.media.images import Picture, read_image, tiling_of
from npuc.importers.tokenizers.chat import Message
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.runtime.images import Processor

_MOST_PIXELS_A_CHAT = 4 * MOST_PIXELS
_MOST_IMAGES = 256
_DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)


@attrs.frozen(eq=False)
class Image:
    message: int
    pixels: Array
    text: str
    """What takes the place of the template's `mark`."""
    mark: str


def require_port(port: Pixels | None) -> Pixels:
    if port is None:
        remedy = "use a model that sees, such as HuggingFaceTB/SmolVLM-256M-Instruct"
        raise InputError(
            "this model takes no images",
            help=f"{remedy}, and compile it without --text-only or --runtime genie",
        )
    return port


def user_turn(text: str, images: Sequence[Picture]) -> dict[str, Any]:
    parts = [{"type": "image", "image": image} for image in images]
    parts += [{"type": "text", "text": text}] if text else []
    return {"role": "user", "content": parts if images else text}


def take_images(
    messages: Sequence[Message], port: Pixels | None, max_tiles: int
) -> tuple[list[Message], list[Image]]:
    """The messages as a template takes them, and the images that were in them."""
    images: list[Image] = []

    def bare(part: Any, number: int) -> Any:
        if not _is_image(part):
            return part
        processor = Processor(require_port(port), max_tiles)
        source = _source_of(part)
        is_named = isinstance(source, str) or hasattr(source, "__fspath__")
        pixels = read_image(source, None if is_named else f"image {len(images) + 1}")
        images.append(Image(number, pixels, processor.text(pixels), tiling_of(processor.port).mark))
        if (
            len(images) > _MOST_IMAGES
            or sum(x.pixels.size for x in images) > 3 * _MOST_PIXELS_A_CHAT
        ):
            limit = f"{_MOST_IMAGES} images, or {_MOST_PIXELS_A_CHAT:,} pixels in all"
            raise InputError(f"the chat has more than {limit}", help="send fewer, or smaller ones")
        return {"type": "image"}

    return [
        {**message, "content": [bare(part, number) for part in message["content"]]}
        if isinstance(message["content"], list | tuple)
        else message
        for number, message in enumerate(messages)
    ], images


def _is_image(part: Any) -> bool:
    """Templates also know one by its keys alone."""
    if not isinstance(part, Mapping):
        return False
    return part.get("type") in ("image", "image_url") or "image" in part or "image_url" in part


def _source_of(part: Mapping[str, Any]) -> Any:
    """A part may be in transformers' form, or in OpenAI's."""
    match part:
        case {"image_url": {"url": str(url)}} | {"image_url": str(url)} | {"url": str(url)}:
            return from_data_url(url)
        case {"image": str(url)} if re.match(r"data:|\w+://", url):
            return from_data_url(url)
        case {"image": source} | {"path": source}:
            return source
    raise InputError('an image\'s part must be like {"type": "image", "image": "photo.jpg"}')


def from_data_url(url: str) -> bytes:
    if not (opening := _DATA_URL.match(url)):
        raise InputError(
            f"the image's URL {url!r:.60} is not a data URL in base64, and npuc fetches nothing",
            help="put the file in the URL, as in data:image/png;base64,iVBORw0...",
        )
    try:
        digits = b"".join(unquote_to_bytes(url[opening.end() :]).split())
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        raise InputError("the image's data URL is not valid base64") from None
