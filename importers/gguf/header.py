"""The header of a GGUF file: its settings, and where its tensors lie.

The `gguf` package has a reader, but it takes seconds on a vocabulary and trusts every count.
"""

import math
import mmap
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from npuc.ir.diagnostics import InputError

MOST_TENSORS = 65_536
MOST_SETTINGS = 65_536
MOST_ARRAY_ITEMS = 1 << 22
LARGEST_HEADER = 256 << 20

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@attrs.frozen
class Header:
    settings: Mapping[str, Any]
    tensors: Mapping[str, tuple[str, tuple[int, ...], int]]
    """Each tensor's type, its shape in NumPy's order, and its offset in the file."""


def row_bytes(type_name: str, width: int) -> int:
    block, size = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    return width // block * size


def read_header(path: Path) -> Header:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _Reader(path, data).header()


@attrs.define
class _Reader:
    path: Path
    data: mmap.mmap
    position: int = 4
    doing: str = "its header"

    def header(self) -> Header:
        (version,) = self._numbers("I")
        if version not in (2, 3):
            kind = "big-endian" if version % 65536 == 0 else f"version {version}"
            message = f"{self.path} is a {kind} GGUF file"
            raise InputError(message, help="npuc reads little-endian files of versions 2 and 3")
        tensor_count = self._count("tensors", MOST_TENSORS)
        settings = dict(self._setting() for _ in range(self._count("settings", MOST_SETTINGS)))
        self.doing = "its list of tensors"
        listed = [self._tensor() for _ in range(tensor_count)]
        alignment = settings.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise self._damaged(f"general.alignment is {alignment!r}")
        start = self.position + -self.position % alignment
        tensors = {name: (kind, shape, start + offset) for name, kind, shape, offset in listed}
        if len(tensors) < len(listed):
            raise self._damaged("it lists a tensor twice")
        for name, (kind, shape, offset) in tensors.items():
            self.doing = f"the tensor {name}"
            self._require(offset + math.prod(shape[:-1]) * row_bytes(kind, shape[-1]))
        return Header(settings, tensors)

    def _setting(self) -> tuple[str, Any]:
        (key,) = self._strings(1)
        self.doing = f"the setting {key[:80]}"
        (kind,), count = self._numbers("I"), None
        if kind == _ARRAY:
            (kind,), count = self._numbers("I"), self._count(f"items in {key}", MOST_ARRAY_ITEMS)
        if kind != _STRING and kind not in _NUMBERS:
            raise self._damaged(f"{self.doing} has the unknown or nested type {kind}")
        wanted = 1 if count is None else count
        values = self._strings(wanted) if kind == _STRING else self._numbers(_NUMBERS[kind], wanted)
        return key, values[0] if count is None else values

    def _tensor(self) -> tuple[str, str, tuple[int, ...], int]:
        (name,), (rank,) = self._strings(1), self._numbers("I")
        if not 1 <= rank <= 4:
            raise self._damaged(f"the tensor {name} has {rank} axes")
        shape = tuple(reversed(self._numbers("Q", rank)))
        (number,), (offset,) = self._numbers("I"), self._numbers("Q")
        if number not in GGML_QUANT_SIZES:
            raise InputError(
                f"the tensor {name} in {self.path} has the unknown type {number}",
                help="use a file quantized another way, such as Q8_0 or Q4_K_M",
            )
        kind = GGMLQuantizationType(number)
        if shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"the rows of {name} are not whole {kind.name} blocks")
        return name, kind.name, shape, offset

    def _count(self, things: str, limit: int) -> int:
        count: int = self._numbers("Q")[0]
        if count > limit:
            raise InputError(f"{self.path} claims {count} {things}, past npuc's limit of {limit}")
        return count

    def _numbers(self, code: str, count: int = 1) -> list[Any]:
        start, self.position = self.position, self.position + count * struct.calcsize(f"<{code}")
        self._require_header(self.position)
        return list(struct.unpack_from(f"<{count}{code}", self.data, start))

    def _strings(self, count: int) -> list[str]:
        data, position, strings = self.data, self.position, []
        end = min(len(data), LARGEST_HEADER)
        for _ in range(count):
            start = position + 8
            position = start + (_LENGTH.unpack_from(data, position)[0] if start <= end else 0)
            if position > end:
                self._require_header(position)
            strings.append(data[start:position].decode(errors="replace"))
        self.position = position
        return strings

    def _require_header(self, end: int) -> None:
        self._require(end)
        if end > LARGEST_HEADER:
            limit = f"{LARGEST_HEADER >> 20} MiB"
            raise InputError(f"the header of {self.path} is past npuc's limit of {limit}")

    def _require(self, end: int) -> None:
        if end > len(self.data):
            raise InputError(
                f"{self.path} is truncated: it has {len(self.data)} bytes, and {self.doing} "
                f"ends at byte {end}",
                help="download or copy it again",
            )

    def _damaged(self, reason: str) -> InputError:
        return InputError(f"{self.path} is damaged: {reason}", help="download or copy it again")
