"""Plain tensors and nodes as QNN's C structures."""

import ctypes
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from npuc.dialects.encodings import Blockwise, PerAxis, PerTensor
from npuc.dialects.qnn.graph import DataType, EncodingKind, Node, Role, Scalar, Tensor
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.weights import Weight
from npuc.targets.htp import capi

_DEFINED = 1
_MULTIPLIER_BITS = 4
_STRIP, _CACHE_LINE = 256, 64
_LARGEST_BUFFER = 2**32 - 1


class CTensor:
    """A tensor's structure, which owns the arrays that it points to.

    With `fill`, seeded values stand in for the data and scales that a dump left out. They differ
    between tensors, as the backend would merge equal constants and then misjudge their cost.
    """

    def __init__(self, tensor: Tensor, name: str, fill: bool) -> None:
        self._tensor, self._name, self._fill = tensor, name, fill
        self._owned: list[Array] = []
        self._values: Array | None = None
        self.struct = capi.Tensor(
            version=capi.TENSOR_VERSION,
            name=name.encode(),
            role=tensor.role,
            dtype=tensor.dtype,
            quantization=self._quantization(),
            rank=len(tensor.dims),
            dims=(ctypes.c_uint32 * len(tensor.dims))(*tensor.dims) if tensor.dims else None,
        )
        if tensor.role is Role.CONSTANT:
            if tensor.nbytes > _LARGEST_BUFFER:
                raise InputError(f"the constant '{name}' is over QNN's limit of 4 GiB")
            self._values = _contiguous(self._codes())
            self.struct.data, self.struct.size = self._values.ctypes.data, tensor.nbytes

    def drop_values(self) -> None:
        self._values = None

    def _own(self, array: Array) -> int:
        self._owned.append(_contiguous(array))
        return self._owned[-1].ctypes.data

    def _random(self, what: str) -> np.random.Generator:
        if not self._fill:
            raise InputError(
                f"the tensor '{self._name}' has no {what}, so it cannot be compiled",
                help="another tool's dump leaves weights out: it can be explained, but not run",
            )
        return np.random.default_rng(zlib.crc32(f"{self._name} {what}".encode()))

    def _read(self, weight: Weight, dtype: Any, count: int, what: str) -> Array:
        values = weight.read()
        if values.size != count:
            message = f"the tensor '{self._name}' needs {count} {what}, and has {values.size}"
            raise InputError(message)
        return values.astype(dtype, copy=False)

    def _codes(self) -> Array:
        tensor = self._tensor
        if tensor.data is None:
            codes = filler(tensor, self._random("data"))
        else:
            codes = self._read(tensor.data, tensor.dtype.numpy, tensor.size, "values")
        return codes & 0x0F if isinstance(tensor.encoding, Blockwise) else codes

    def _scales(self, encoding: PerAxis | Blockwise) -> Array:
        channels = self._tensor.dims[encoding.axis]
        if encoding.scales is None:
            return self._random("scales").uniform(5e-4, 1e-3, channels).astype(np.float32)
        return self._read(encoding.scales, np.float32, channels, "scales").reshape(-1)

    def _multipliers(self, encoding: Blockwise) -> Array:
        count = self._tensor.dims[encoding.axis] * encoding.blocks
        if encoding.multipliers is None:
            return self._random("multipliers").integers(1, 17, count, np.uint8)
        return self._read(encoding.multipliers, np.uint8, count, "multipliers")

    def _with_zero_offsets(self, scales: Array) -> int:
        return self._own(np.stack([scales, np.zeros_like(scales)], axis=1))

    def _quantization(self) -> capi.Quantization:
        encoding = self._tensor.encoding
        if encoding is None:
            return capi.Quantization(EncodingKind.UNDEFINED, EncodingKind.UNDEFINED)
        if isinstance(encoding, PerTensor):
            pair = capi.ScaleOffset(encoding.scale, encoding.offset)
            return capi.Quantization(_DEFINED, EncodingKind.PER_TENSOR, per_tensor=pair)
        scales = self._scales(encoding)
        if isinstance(encoding, Blockwise):
            blockwise = capi.BlockwiseEncoding(
                axis=encoding.axis,
                scale_offsets=self._with_zero_offsets(scales),
                blocks=encoding.blocks,
                multiplier_bits=_MULTIPLIER_BITS,
                multipliers=self._own(self._multipliers(encoding)),
            )
            pointer = ctypes.pointer(blockwise)
            return capi.Quantization(_DEFINED, EncodingKind.BLOCKWISE, blockwise=pointer)
        if encoding.bits is None:
            axis = capi.AxisEncoding(encoding.axis, scales.size, self._with_zero_offsets(scales))
            return capi.Quantization(_DEFINED, EncodingKind.PER_AXIS, per_axis=axis)
        narrow = capi.NarrowAxisEncoding(
            encoding.bits, encoding.axis, scales.size, self._own(scales)
        )
        return capi.Quantization(_DEFINED, EncodingKind.NARROW_PER_AXIS, narrow_per_axis=narrow)


def _contiguous(array: Array) -> Array:
    """A projection's weight is a transposed matrix, whose rows often lie a power of two apart.

    They then evict each other from the cache, unless they go through a strip with longer rows.
    """
    if array.flags.c_contiguous or array.ndim < 2 or array.size != math.prod(array.shape[-2:]):
        return np.ascontiguousarray(array)
    rows: Array = array.reshape(array.shape[-2:]).T
    result = np.empty(array.shape[-2:], array.dtype)
    strip = np.empty((_STRIP, rows.shape[1] + _CACHE_LINE), array.dtype)[:, : rows.shape[1]]
    for first in range(0, len(rows), _STRIP):
        part = strip[: len(rows) - first]
        part[:] = rows[first : first + _STRIP]
        result[:, first : first + _STRIP] = part.T
    return result


def filler(tensor: Tensor, random: np.random.Generator) -> Array:
    """Plausible stored values for a tensor. Indices and biases are zero."""
    dtype, encoding = tensor.dtype, tensor.encoding
    if dtype.is_float and dtype is not DataType.BF16:
        return np.asarray(random.standard_normal(tensor.dims, np.float32), dtype.numpy)
    if dtype is DataType.BOOL:
        return random.integers(0, 2, tensor.dims, np.uint8)
    if not dtype.is_quantized or dtype.bits == 32:
        return np.zeros(tensor.dims, dtype.numpy)
    bits = 4 if isinstance(encoding, Blockwise) else getattr(encoding, "bits", None) or dtype.bits
    bits = min(bits, dtype.bits)
    high = 2 ** (bits - 1) - 1 if dtype.numpy.kind == "i" else 2**bits - 1
    low = -high if dtype.numpy.kind == "i" else 0
    return random.integers(low, high, tensor.dims, dtype.numpy, endpoint=True)


def op_config(node: Node, create: Callable[[Tensor, str], CTensor]) -> capi.OpConfig:
    """The node's structure. `create` gives each tensor's by name, and must keep it alive."""

    def param(key: str, value: Scalar | Tensor) -> capi.Param:
        if isinstance(value, Tensor):
            struct = create(value, f"{node.name}#{key}").struct
            return capi.Param(capi.ParamKind.TENSOR, key.encode(), tensor=struct)
        stored = np.array(value.value).astype(value.dtype.numpy).tobytes()
        scalar = capi.Scalar(value.dtype, int.from_bytes(stored, "little"))
        return capi.Param(capi.ParamKind.SCALAR, key.encode(), scalar=scalar)

    params = [param(key, value) for key, value in node.params.items()]
    inputs = [create(tensor, tensor.name) for tensor in node.inputs]
    outputs = [create(tensor, tensor.name) for tensor in node.outputs]
    return capi.OpConfig(
        capi.OP_CONFIG_VERSION,
        node.name.encode(),
        node.package.encode(),
        node.type.encode(),
        len(params),
        (capi.Param * len(params))(*params),
        len(inputs),
        (capi.Tensor * len(inputs))(*(tensor.struct for tensor in inputs)),
        len(outputs),
        (capi.Tensor * len(outputs))(*(tensor.struct for tensor in outputs)),
    )


def config_list(*options: ctypes.Structure) -> Any:
    """The null-terminated list of pointers that QNN's `create` functions take."""
    customs = [ctypes.cast(ctypes.pointer(option), ctypes.c_void_p) for option in options]
    pointers = [ctypes.pointer(capi.Config(0, custom)) for custom in customs]
    return (ctypes.POINTER(capi.Config) * (len(pointers) + 1))(*pointers)
