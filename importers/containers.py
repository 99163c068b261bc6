"""Where the context binaries are in the files of ExecuTorch, LiteRT and ONNX Runtime."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from npuc.importers.formats import Format
from npuc.ir.diagnostics import InputError

if TYPE_CHECKING:
    from onnx import ModelProto

_QNN_MAGIC = 0x5678ABCD
_QNN_HEADER = struct.Struct("<IqQ")  # the magic number, a signature, and the binary's size
_PADDED_HEADER = 256
_EXTENDED_HEADER = struct.Struct("<4sIQQ")  # "eh00", its length, the program's, the segments' base
_IN_A_SEGMENT = 1
_LITERT_LM_HEADER = struct.Struct("<8s3I4xQ")  # the magic, a version, and where the metadata ends
_TFLITE_SECTION = 3


@attrs.frozen
class Region:
    """Some bytes of a file; by default, all of them."""

    path: Path
    offset: int = 0
    size: int | None = None


@attrs.frozen
class Container:
    """`binaries` are by a name to show. `on_cpu` are the kinds of op that are outside them."""

    binaries: dict[str, Region]
    on_cpu: tuple[str, ...] = ()


class _Table:
    """A FlatBuffers table, whose fields are known by their numbers."""

    def __init__(self, contents: mmap.mmap, position: int) -> None:
        from flatbuffers.table import Table

        self._contents, self._table = contents, Table(contents, position)

    def _field(self, number: int) -> int:
        offset: int = self._table.Offset(4 + 2 * number)
        return offset

    def number(self, field: int, code: str) -> int:
        offset = self._field(field)
        return (
            struct.unpack_from(code, self._contents, self._table.Pos + offset)[0] if offset else 0
        )

    def span(self, field: int) -> tuple[int, int]:
        """Where a vector or a string starts, and its length."""
        offset = self._field(field)
        return (self._table.Vector(offset), self._table.VectorLen(offset)) if offset else (0, 0)

    def text(self, field: int) -> str:
        start, length = self.span(field)
        return self._contents[start : start + length].decode(errors="replace")

    def table(self, field: int) -> _Table:
        return _Table(self._contents, self._table.Indirect(self._table.Pos + self._field(field)))

    def tables(self, field: int) -> list[_Table]:
        start, count = self.span(field)
        return [_Table(self._contents, self._table.Indirect(start + 4 * i)) for i in range(count)]


def _payload(contents: mmap.mmap, program: _Table, reference: _Table) -> tuple[int, int]:
    """Where a delegate's binary is, past the header that ExecuTorch has put on it since 0.6."""
    index = reference.number(1, "<I")
    if reference.number(0, "<b") == _IN_A_SEGMENT:
        segment, base = program.tables(4)[index], _EXTENDED_HEADER.unpack_from(contents, 8)[3]
        start, length = base + segment.number(0, "<Q"), segment.number(1, "<Q")
    else:
        start, length = program.tables(3)[index].span(0)
    if start + length > len(contents):
        raise IndexError
    magic, _, size = _QNN_HEADER.unpack_from(contents, start)
    if magic != _QNN_MAGIC:
        return start, length
    return start + (_PADDED_HEADER if size + _PADDED_HEADER <= length else _QNN_HEADER.size), size


def _delegates(program: _Table) -> Iterator[tuple[str, str, _Table]]:
    for plan in program.tables(1):
        for index, delegate in enumerate(plan.tables(7)):
            yield f"{plan.text(0)}#{index}", delegate.text(0), delegate.table(1)


def _open_pte(path: Path) -> Container:
    """Methods that share one binary, as prefill and decode do, give it once."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            program = _root(data)
            delegates, names = list(_delegates(program)), dict[Region, str]()
            for name, backend, reference in delegates:
                if backend == "QnnBackend":
                    region = Region(path, *_payload(data, program, reference))
                    names.setdefault(region, f"{path.name}:{name}")
            on_cpu = [op.text(0) for plan in program.tables(1) for op in plan.tables(6)]
    except (struct.error, IndexError, TypeError, ValueError):
        message = f"{path} is not an ExecuTorch program, or it is damaged or cut short"
        raise InputError(message, help="copy it again, or export it again") from None
    if not names:
        others = ", ".join(sorted({backend for _, backend, _ in delegates})) or "the CPU"
        raise InputError(
            f"{path} holds no QNN context binary: it was exported for {others}",
            help="export it with ExecuTorch's QnnPartitioner, and give npuc that export's log",
        )
    return Container({name: region for region, name in names.items()}, (*dict.fromkeys(on_cpu),))


def _root(contents: mmap.mmap, start: int = 0) -> _Table:
    return _Table(contents, start + struct.unpack_from("<I", contents, start)[0])


def _tflite_starts(contents: mmap.mmap, kind: Format) -> list[int]:
    if kind is Format.TFLITE:
        return [0]
    if (major := _LITERT_LM_HEADER.unpack_from(contents)[1]) != 1:
        raise InputError(f"this is version {major} of LiteRT-LM's format, and npuc reads only 1")
    sections = _root(contents, _LITERT_LM_HEADER.size).table(1).tables(0)
    return [each.number(1, "<Q") for each in sections if each.number(3, "<B") == _TFLITE_SECTION]


def _open_litert(path: Path, kind: Format) -> Container:
    """Each DISPATCH_OP's options say where its binary lies, from the start of its own model."""
    from flatbuffers import flexbuffers

    names, on_cpu = dict[Region, str](), dict[str, None]()
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for start in _tflite_starts(data, kind):
                model = _root(data, start)
                codes = model.tables(1)
                for op in (op for graph in model.tables(2) for op in graph.tables(3)):
                    code = codes[op.number(0, "<I")]
                    if code.text(1) != "DISPATCH_OP":
                        builtin = max(code.number(0, "<b"), code.number(3, "<i"))
                        on_cpu[code.text(1) or f"TFLite's op {builtin}"] = None
                        continue
                    at, length = op.span(5)
                    given = flexbuffers.Loads(data[at : at + length])
                    region = Region(path, start + given["bytecode_offset"], given["bytecode_size"])
                    if region.offset + given["bytecode_size"] > len(data):
                        raise IndexError
                    _check_vendor(path, model)
                    names.setdefault(region, f"{path.name}:{given['name']}#{len(names)}")
    except (struct.error, IndexError, KeyError, TypeError, ValueError):
        message = f"{path} is not {kind.value}, or it is damaged or cut short"
        raise InputError(message, help="copy it again, or export it again") from None
    if not names:
        raise InputError(
            f"{path} is {kind.value} that is not compiled for an NPU: npuc cannot read its ops",
            help="convert it with `python -m tf2onnx.convert --tflite FILE --output model.onnx`, "
            "or with `qnn-tflite-converter`, which writes a *_net.json; or give npuc its log",
        )
    return Container({name: region for region, name in names.items()}, (*on_cpu,))


def _check_vendor(path: Path, model: _Table) -> None:
    """The build stamp, where there is one, opens with the chip's maker."""
    for entry in (each for each in model.tables(6) if each.text(0) == "LiteRtStamp"):
        maker = model.tables(4)[entry.number(1, "<I")].text(0).partition("\0")[0]
        if maker and maker.lower() != "qualcomm":
            raise InputError(f"{path} was compiled for {maker}'s NPU, not for Qualcomm's")


def _open_compiled_onnx(path: Path, model: ModelProto) -> Container:
    """Each main EPContext node holds a binary, or the name of a file beside the model."""
    from onnx.helper import get_attribute_value

    binaries: dict[str, Region] = {}
    for node in (node for node in model.graph.node if node.op_type == "EPContext"):
        given: dict[str, Any] = {each.name: get_attribute_value(each) for each in node.attribute}
        source = given.get("source", b"QNN").decode(errors="replace")
        if not source.lower().startswith("qnn"):
            raise InputError(f"{path} was compiled for {source}, not for QNN")
        if not (given.get("main_context", 1) and (context := given.get("ep_cache_context"))):
            continue
        if given.get("embed_mode", 1):
            with (
                path.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                binaries[f"{path.name}:{node.name}"] = Region(
                    path, data.find(context), len(context)
                )
        elif (
            beside := path.parent / context.decode(errors="replace").replace("\\", "/")
        ).is_file():
            binaries[beside.name] = Region(beside)
        else:
            raise InputError(
                f"{path} keeps its binary in {beside}, which is missing", help="copy both"
            )
    if not binaries:
        raise InputError(f"{path} holds no binary: it shares that of another model")
    at_the_edges = ("EPContext", "QuantizeLinear", "DequantizeLinear")
    on_cpu = (node.op_type for node in model.graph.node if node.op_type not in at_the_edges)
    return Container(binaries, (*dict.fromkeys(on_cpu),))


def container_of(path: Path, kind: Format) -> Container | None:
    """The binaries that a file is or holds; None if it is of another kind, or ordinary ONNX."""
    if kind is Format.BINARY:
        return Container({path.name: Region(path)})
    if kind is Format.PTE:
        return _open_pte(path)
    if kind in (Format.TFLITE, Format.LITERT_LM):
        return _open_litert(path, kind)
    if kind is Format.ONNX:
        from npuc.importers.onnx.files import read_structure

        model = read_structure(path)
        if any(node.op_type == "EPContext" for node in model.graph.node):
            return _open_compiled_onnx(path, model)
    return None
