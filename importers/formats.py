"""Telling what kind of file someone has brought, by its first bytes where those tell."""

import enum
import re
import zipfile
from pathlib import Path

from npuc.ir.diagnostics import InputError

_HEAD = 1 << 16
_IR = re.compile(rb'^\s*(#\w+ =|![\w.]+ =|"?(func\.func|builtin\.module)|module\b)', re.MULTILINE)
# A ModelProto opens with its IR version, and then a producer, a domain or the graph.
_ONNX = re.compile(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]")


class Format(enum.Enum):
    """`MODEL` is whatever `npuc compile` reads: a hub name, a folder, GGUF or IR."""

    MODEL = "a model"
    QNN_JSON = "QNN JSON"
    ONNX = "ONNX"
    LOG = "a log"
    BINARY = "a context binary"
    PTE = "an ExecuTorch program"
    DLC = "a DLC, Qualcomm's container for a converted model"
    TFLITE = "a TFLite (LiteRT) model"
    LITERT_LM = "a LiteRT-LM model"
    ORT = "a model in ONNX Runtime's own format"
    TORCH = "a PyTorch archive"
    ARCHIVE = "a zip archive"
    BINARY_INFO = "a description of a context binary, from qnn-context-binary-utility"
    GENIE_CONFIG = "a Genie configuration"
    CONVERTER_CODE = "a converted model's code or weights"


_WAYS_ON = {
    Format.DLC: "give npuc the ONNX file that it was made from; or make a context binary of it, "
    "with `qnn-context-binary-generator --dlc_path`, and give npuc that binary or the log",
    Format.ORT: "give npuc the .onnx file that it was made from",
    Format.TORCH: "export it with `torch.onnx.export`, and give npuc the .onnx file",
    Format.ARCHIVE: "unpack it, and give npuc the .onnx, .pte, .bin or *_net.json file in it",
    Format.BINARY_INFO: "it holds no ops: run `npuc inspect BINARY --soc SOC` on the binary itself",
    Format.GENIE_CONFIG: "run `npuc inspect BINARY --soc SOC` on each of its `ctx-bins`",
    Format.CONVERTER_CODE: "give npuc the *_net.json that the converter wrote beside it",
}


def _zipped(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        names = []
    if path.suffix.lower() == ".dlc" or any(name.startswith("dlc.metadata") for name in names):
        return Format.DLC
    is_torch = any(name.endswith((".pkl", "archive_format")) for name in names)
    return Format.TORCH if is_torch else Format.ARCHIVE


def _json(head: bytes) -> Format:
    if b'"nodes"' not in head and b'"tensors"' not in head:
        if re.search(rb'"(backendId|graphInputs)"', head):
            return Format.BINARY_INFO
        if b'"ctx-bins"' in head:
            return Format.GENIE_CONFIG
    return Format.QNN_JSON


def format_of(path: Path) -> Format:
    suffix = path.suffix.lower()
    by_suffix = {".json": Format.QNN_JSON, ".onnx": Format.ONNX, ".pte": Format.PTE}
    by_suffix |= {".log": Format.LOG, ".txt": Format.LOG, ".bin": Format.BINARY}
    if path.name == "config.json" or suffix in (".mlir", ".gguf", ".safetensors") or path.is_dir():
        return Format.MODEL
    if not path.exists() and suffix not in by_suffix:
        return Format.MODEL
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is only a Git LFS pointer", help="fetch it: `git lfs pull`")
    if head.startswith(b"PK\x03\x04"):
        return _zipped(path)
    if head.startswith(b"GGUF"):
        return Format.MODEL
    if head.startswith(b"LITERTLM"):
        return Format.LITERT_LM
    if re.fullmatch(rb"ET\d\d", head[4:8]):
        return Format.PTE
    if head[4:8] in (b"TFL3", b"ORTM"):
        return Format.TFLITE if head[4:8] == b"TFL3" else Format.ORT
    is_model_code = suffix == ".cpp" and b"QnnModel" in head
    if is_model_code or head.startswith(b"\x7fELF") or head[257:262] == b"ustar":
        return Format.CONVERTER_CODE
    if suffix == ".json" or re.match(rb'\W*\{\s*"(model\.cpp|graph)"', head):
        return _json(head)
    if suffix in by_suffix or suffix == ".dlc":
        return by_suffix.get(suffix, Format.DLC)
    if _ONNX.match(head):
        return Format.ONNX
    if b"\0" in head and not head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return Format.BINARY
    return Format.MODEL if _IR.search(head) else Format.LOG


def readable_format(path: Path) -> Format:
    """The file's format; or an error that says how to get something that npuc can read."""
    found = format_of(path)
    if found in _WAYS_ON:
        raise InputError(f"{path} is {found.value}, which npuc cannot read", help=_WAYS_ON[found])
    return found
