"""How a model's processor makes views of an image, and what it writes for them in a prompt."""

from typing import Literal

import attrs
from attrs.validators import ge

MOST_PIXELS = 1 << 26
LONGEST_SIDE = 1 << 15


@attrs.frozen
class Layout:
    """An image's views: a grid of tiles, and then the whole image. Either may be 0 by 0."""

    columns: int
    rows: int
    width: int
    height: int


@attrs.frozen(kw_only=True)
class Tiling:
    """libnpuc chooses an image's `Layout` from these settings, in tasks/tiling.c."""

    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    deviation: tuple[float, float, float] = (0.5, 0.5, 0.5)
    filter: Literal["lanczos", "bilinear", "bicubic"] = "bilinear"
    starts_across: bool = False
    """Whether resizing always takes the width first, as torch does."""

    tile: int = attrs.field(default=0, validator=ge(0))
    """A tile's side, in pixels. What is left beyond its whole patches is not seen."""
    longest_edge: int = 0
    """The image is first scaled to this, if it is not 0."""
    covers: bool = False
    """Whether it is then cut into as many tiles as cover it."""
    grids: tuple[tuple[int, int], ...] = ()
    """Or else, with more than `cut_above` pixels, into the columns and rows nearest its shape."""
    cut_above: int = 0
    has_overview: bool = True
    """Whether the whole image follows its tiles."""

    most_pixels: int = 0
    """With 0, the whole image is stretched to one tile. Or else it keeps its shape."""
    least_pixels: int = 0
    least_side: int = 0

    mark: str = ""
    """What the chat template writes for an image. The texts below take its place."""
    placeholder: str = ""
    opening: str = ""
    before_tile: str = ""
    """`{row}` and `{column}` stand for the tile's, from 1."""
    after_row: str = ""
    before_overview: str = ""
    before_uncut: str = ""
    closing: str = ""

    def text(self, layout: Layout, block: int) -> str:
        """There is a placeholder for each square of `block` pixels a side."""
        parts, of_tile = [self.opening], self.placeholder * (self.tile // block) ** 2
        for row in range(1, layout.rows + 1):
            for column in range(1, layout.columns + 1):
                numbered = self.before_tile.replace("{row}", str(row))
                parts += [numbered.replace("{column}", str(column)), of_tile]
            parts.append(self.after_row)
        if blocks := (layout.width // block) * (layout.height // block):
            parts.append(self.before_overview if layout.rows else self.before_uncut)
            parts.append(self.placeholder * blocks)
        return "".join([*parts, self.closing])
