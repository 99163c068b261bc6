"""libnpuc's processor of images, which needs no model: `native/host/views.c`."""

from __future__ import annotations

import json
from ctypes import c_int
from typing import Any

import attrs
import numpy as np

from npuc.dialects.model.ports import Pixels, Text
from npuc.dialects.model.tiling import Layout
from npuc.importers.media.images import tiling_of
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.runtime.binding import last_error, native
from npuc.runtime.decoding import LARGEST_COUNT


@attrs.frozen
class Processor:
    port: Pixels
    max_tiles: int = 0

    def lay_out(self, pixels: Array) -> Layout:
        self._call("npuc_host_lay_out", pixels, fields := (c_int * 6)())
        return Layout(*fields[:4])

    def text(self, pixels: Array) -> str:
        """What stands for the image in a prompt."""
        return tiling_of(self.port).text(self.lay_out(pixels), self.port.block)

    def views(self, pixels: Array) -> list[Text]:
        layout, port = self.lay_out(pixels), self.port
        sizes = [(tiling_of(port).tile,) * 2] * (layout.columns * layout.rows)
        sizes += [(layout.width, layout.height)] if layout.width else []
        ends = np.cumsum(np.prod(np.floor_divide(sizes, port.patch), axis=1))
        rows, places = np.empty((ends[-1], port.width), np.float32), np.empty((ends[-1], 2), "i4")
        given = np.ascontiguousarray(pixels)
        self._call("npuc_host_cut", pixels, given.ctypes, rows.ctypes, places.ctypes)
        return [
            attrs.evolve(Text.of_features(own), places=dict(zip("yx", at.T, strict=True)))
            for own, at in zip(np.split(rows, ends[:-1]), np.split(places, ends[:-1]), strict=True)
        ]

    def _call(self, name: str, pixels: Array, *more: Any) -> None:
        tiling_of(self.port)
        port, (height, width, _) = json.dumps(self.port.fields()).encode(), pixels.shape
        if getattr(native(), name)(port, width, height, min(self.max_tiles, LARGEST_COUNT), *more):
            raise InputError(last_error())
