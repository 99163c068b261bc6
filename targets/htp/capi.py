"""Declarations of the part of QNN's C API that npuc calls, for 64-bit hosts."""

import enum
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    Union,
    c_char_p,
    c_float,
    c_int32,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any, NamedTuple

TENSOR_VERSION = 2
OP_CONFIG_VERSION = 1
REGISTERED_MEMORY = 1
LOG_WARNINGS = 2
PROFILE_DETAILED = 2
ERROR_MASK = 0xFFFF
# In a provider, the function table follows its identity and API versions.
BACKEND_TABLE_OFFSET = 40
SYSTEM_TABLE_OFFSET = 32


class ParamKind(enum.IntEnum):
    SCALAR = 0
    TENSOR = 1


class DeviceOption(enum.IntEnum):
    SOC = 0


class ContextOption(enum.IntEnum):
    SHARE_WEIGHTS = 1


class GraphOption(enum.IntEnum):
    OPTIMIZATION = 1
    VTCM_MB = 3
    HVX_THREADS = 6
    FINALIZE_SETTING = 7


FINALIZE_LEVEL = 3  # the kind of GraphOption.OPTIMIZATION that sets the level


class Event(enum.IntEnum):
    """The entries of finalize's detailed profile that are the fields of an `Estimate`."""

    CYCLES = 2006
    CYCLES_LOW = 2007
    CYCLES_HIGH = 2008
    INPUT_FILL_BYTES = 2011
    INNER_FILL_BYTES = 2012
    INNER_SPILL_BYTES = 2013
    OUTPUT_SPILL_BYTES = 2016
    UNCOSTED_OPS = 2017
    MICROSECONDS = 2019


class ScaleOffset(Structure):
    _fields_ = [("scale", c_float), ("offset", c_int32)]


class AxisEncoding(Structure):
    _fields_ = [("axis", c_int32), ("count", c_uint32), ("scale_offsets", c_void_p)]


class NarrowAxisEncoding(Structure):
    _fields_ = [
        ("bits", c_uint32),
        ("axis", c_int32),
        ("count", c_uint32),
        ("scales", c_void_p),
        ("offsets", c_void_p),
    ]


class BlockwiseEncoding(Structure):
    _fields_ = [
        ("axis", c_int32),
        ("scale_offsets", c_void_p),
        ("blocks", c_uint32),
        ("multiplier_bits", c_uint32),
        ("multiplier_storage", c_uint32),
        ("multipliers", c_void_p),
    ]


class _AnyEncoding(Union):
    _fields_ = [
        ("per_tensor", ScaleOffset),
        ("per_axis", AxisEncoding),
        ("narrow_per_axis", NarrowAxisEncoding),
        ("blockwise", POINTER(BlockwiseEncoding)),
    ]


class Quantization(Structure):
    _anonymous_ = ("detail",)
    _fields_ = [("definition", c_uint32), ("kind", c_uint32), ("detail", _AnyEncoding)]


class Tensor(Structure):
    _fields_ = [
        ("version", c_uint32),
        ("_alignment", c_uint32),
        ("id", c_uint32),
        ("name", c_char_p),
        ("role", c_uint32),
        ("layout", c_uint32),
        ("dtype", c_uint32),
        ("quantization", Quantization),
        ("rank", c_uint32),
        ("dims", POINTER(c_uint32)),
        ("memory_kind", c_uint32),
        ("data", c_void_p),
        ("size", c_uint32),
        ("_dynamic_and_sparse", c_uint64 * 3),
    ]


class Scalar(Structure):
    _fields_ = [("dtype", c_uint32), ("bits", c_uint64)]


class _AnyParam(Union):
    _fields_ = [("scalar", Scalar), ("tensor", Tensor)]


class Param(Structure):
    _anonymous_ = ("value",)
    _fields_ = [("kind", c_uint32), ("name", c_char_p), ("value", _AnyParam)]


class OpConfig(Structure):
    _fields_ = [
        ("version", c_uint32),
        ("name", c_char_p),
        ("package", c_char_p),
        ("type", c_char_p),
        ("param_count", c_uint32),
        ("params", POINTER(Param)),
        ("input_count", c_uint32),
        ("inputs", POINTER(Tensor)),
        ("output_count", c_uint32),
        ("outputs", POINTER(Tensor)),
    ]


class CustomConfig(Structure):
    """An HTP option. Older SDKs read the SoC model from `early_value`."""

    _fields_ = [
        ("option", c_uint32),
        ("early_value", c_uint32),
        ("value", c_uint32),
        ("amount", c_float),
        ("_largest_member", c_uint64 * 16),
    ]


class FinalizeSetting(Structure):
    """The HTP option that gives finalize a named number."""

    _fields_ = [
        ("option", c_uint32),
        ("key", c_char_p),
        ("value", Scalar),
        ("_largest_member", c_uint64 * 16),
    ]


class Config(Structure):
    """A device's, context's or graph's configuration. Option 0 means a backend's own."""

    _fields_ = [("option", c_uint32), ("custom", c_void_p)]


class EventData(Structure):
    _fields_ = [("type", c_uint32), ("unit", c_uint32), ("value", c_uint64), ("name", c_char_p)]


class GraphSettings(Structure):
    _fields_ = [
        ("version", c_uint32),
        ("spill_fill_bytes", c_uint64),
        ("vtcm", c_uint32),
        ("optimization_level", c_uint32),
        ("compresses_bandwidth", c_uint8),
        ("hvx_threads", c_uint64),
    ]


class GraphMemory(Structure):
    """Follows `GraphSettings` in binaries that record it."""

    _fields_ = [
        ("version", c_uint32),
        ("_native_cache_tiles", c_uint64 * 2),
        ("_can_share_io", c_uint32),
        ("io_bytes", c_uint64),
        ("op_data_bytes", c_uint64),
        ("constant_bytes", c_uint64),
        ("ddr_tensor_bytes", c_uint64),
        ("shared_weight_bytes", c_uint64),
    ]


class GraphInfo(Structure):
    """`settings` is there from version 3 on."""

    _fields_ = [
        ("version", c_uint32),
        ("name", c_char_p),
        ("input_count", c_uint32),
        ("inputs", POINTER(Tensor)),
        ("output_count", c_uint32),
        ("outputs", POINTER(Tensor)),
        ("_updatable_count", c_uint32),
        ("_updatable", c_void_p),
        ("settings_size", c_uint32),
        ("settings", c_void_p),
        ("_first_op_and_last_op", c_uint32 * 2),
    ]


_BINARY_HEAD: list[tuple[str, Any]] = [
    ("version", c_uint32),
    ("_alignment", c_uint32),
    ("backend", c_uint32),
    ("build", c_char_p),
    ("core_api", c_uint32 * 3),
    ("backend_api", c_uint32 * 3),
    ("soc_version", c_char_p),
]
_BINARY_GRAPHS: list[tuple[str, Any]] = [
    ("context_size", c_uint64),
    ("_tensor_count", c_uint32),
    ("_tensors", c_void_p),
    ("graph_count", c_uint32),
    ("graphs", POINTER(GraphInfo)),
]


class EarlyBinaryInfo(Structure):
    """Versions 1 and 2, which name no SoC model."""

    _fields_ = [
        *_BINARY_HEAD,
        ("_blob_versions", c_uint32 * 6),
        ("_hardware_size", c_uint32),
        ("_hardware", c_void_p),
        *_BINARY_GRAPHS,
    ]


class ContextSettings(Structure):
    _fields_ = [("version", c_uint32), ("arch", c_uint32)]


class BinaryInfo(Structure):
    _fields_ = [
        *_BINARY_HEAD,
        ("_blob_version", c_uint32 * 3),
        *_BINARY_GRAPHS,
        ("_platform", c_void_p),
        ("settings_size", c_uint32),
        ("settings", POINTER(ContextSettings)),
        ("soc_model", c_uint32),
    ]


LogCallback = CFUNCTYPE(None, c_char_p, c_uint32, c_uint64, c_void_p)


class Function(NamedTuple):
    """A place in a provider's function table, and the types of the arguments."""

    slot: int
    arguments: tuple[Any, ...]


_P = c_void_p
BACKEND_FUNCTIONS = {
    "backendCreate": Function(1, (_P, _P, _P)),
    "getBuildId": Function(4, (_P,)),
    "validateOpConfig": Function(7, (_P, OpConfig)),
    "contextCreate": Function(9, (_P, _P, _P, _P)),
    "getBinarySize": Function(11, (_P, _P)),
    "getBinary": Function(12, (_P, _P, c_uint64, _P)),
    "createFromBinary": Function(13, (_P, _P, _P, _P, c_uint64, _P, _P)),
    "contextFree": Function(14, (_P, _P)),
    "graphCreate": Function(15, (_P, c_char_p, _P, _P)),
    "addNode": Function(18, (_P, OpConfig)),
    "finalize": Function(19, (_P, _P, _P)),
    "graphRetrieve": Function(20, (_P, c_char_p, _P)),
    "execute": Function(21, (_P, _P, c_uint32, _P, c_uint32, _P, _P)),
    "createGraphTensor": Function(24, (_P, _P)),
    "logCreate": Function(25, (LogCallback, c_uint32, _P)),
    "profileCreate": Function(28, (_P, c_uint32, _P)),
    "getEvents": Function(30, (_P, _P, _P)),
    "getSubEvents": Function(31, (c_uint64, _P, _P)),
    "getEventData": Function(32, (c_uint64, _P)),
    "profileFree": Function(34, (_P,)),
    "deviceCreate": Function(40, (_P, _P, _P)),
}
SYSTEM_FUNCTIONS = {
    "systemContextCreate": Function(0, (_P,)),
    "getMetadata": Function(2, (_P, _P, c_uint64, _P)),
    "systemContextFree": Function(3, (_P,)),
}
