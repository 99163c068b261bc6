"""The parts that kernels are built from: turning codes into real numbers, and back."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import numpy as np

from npuc.dialects.encodings import Blockwise, PerAxis, PerTensor
from npuc.dialects.qnn.graph import DataType, Node, Tensor
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.weights import Weight

Kernel: TypeAlias = Callable[..., tuple[Array, ...]]
Reader: TypeAlias = Callable[[Weight], Array]
Coder: TypeAlias = Callable[[Array], Array]
Builder: TypeAlias = Callable[[Node, "Context"], Kernel]


@attrs.frozen
class Context:
    htp_version: int | None
    read: Reader

    def decoder(self, tensor: Tensor) -> Coder:
        """From the tensor's codes to real numbers. Plain integers stay as they are."""
        if not isinstance(tensor.encoding, PerAxis | Blockwise):
            return _decoder(tensor.dtype, tensor.encoding)
        steps = self._steps(tensor)
        return lambda codes: codes * steps

    def encoder(self, tensor: Tensor, lean: float = 0) -> Coder:
        """From real numbers to the tensor's nearest codes, saturating.

        `lean` is how many 16-bit codes the HTP's result lies above the true one.
        """
        if not isinstance(tensor.encoding, PerAxis | Blockwise):
            return _encoder(tensor.dtype, tensor.encoding, lean if self.is_16_bit(tensor) else 0)
        steps, finish = self._steps(tensor), rounder(tensor.dtype, 0)
        return lambda real: finish(real / steps)

    def is_16_bit(self, tensor: Tensor) -> bool:
        """Whether the tensor is subject to the HTP's 16-bit fixed-point rounding."""
        return (
            self.htp_version is not None and tensor.dtype.is_quantized and tensor.dtype.bits == 16
        )

    def channel_scales(self, tensor: Tensor) -> Array:
        assert isinstance(tensor.encoding, PerAxis | Blockwise)
        return self._detail(tensor, tensor.encoding.scales).reshape(-1)

    def multipliers(self, tensor: Tensor) -> Array:
        """LPBQ's multipliers, as [channels, blocks]."""
        assert isinstance(tensor.encoding, Blockwise)
        return self._detail(tensor, tensor.encoding.multipliers).reshape(-1, tensor.encoding.blocks)

    def _steps(self, tensor: Tensor) -> Array:
        """The real value of code 1, broadcastable to the tensor."""
        assert isinstance(tensor.encoding, PerAxis | Blockwise)
        axis = tensor.encoding.axis % len(tensor.dims)
        others = [size for at, size in enumerate(tensor.dims) if at != axis]
        steps = self.channel_scales(tensor)
        if isinstance(tensor.encoding, PerAxis):
            return np.moveaxis(steps.reshape(-1, *[1] * len(others)), 0, axis)
        block = int(np.prod(others)) // tensor.encoding.blocks
        steps = np.repeat(steps[:, None] * self.multipliers(tensor), block, axis=1)
        return np.moveaxis(steps.reshape(-1, *others), 0, axis)

    def _detail(self, tensor: Tensor, weight: Weight | None) -> Array:
        if weight is None:
            raise InputError(f"cannot simulate {tensor.name}: the graph leaves out its scales")
        return self.read(weight)


def code_range(dtype: DataType) -> tuple[int, int]:
    if dtype.numpy.kind == "u":
        return 0, 2**dtype.bits - 1
    return -(2 ** (dtype.bits - 1)), 2 ** (dtype.bits - 1) - 1


def per_tensor(tensor: Tensor) -> PerTensor | None:
    """The tensor's one scale and offset, if it is quantized that way."""
    is_simple = tensor.dtype.is_quantized and isinstance(tensor.encoding, PerTensor)
    return tensor.encoding if is_simple else None  # type: ignore[return-value]


@functools.lru_cache(maxsize=8192)
def rounder(dtype: DataType, offset: float) -> Coder:
    """From a number of steps to the nearest code."""
    storage, real = dtype.numpy, _real_type(dtype)
    low, high = (np.array(bound, real) for bound in code_range(dtype))
    shift = np.array(0.5 - offset, real)
    return lambda steps: np.asarray(np.clip(np.floor(steps + shift), low, high), storage)


def _real_type(dtype: DataType) -> type[np.floating[Any]]:
    return np.float64 if dtype.bits > 16 else np.float32


@functools.lru_cache(maxsize=8192)
def _decoder(dtype: DataType, encoding: PerTensor | None) -> Coder:
    if dtype == DataType.F16:
        return lambda values: values.astype(np.float32)
    if not dtype.is_quantized or encoding is None:
        return lambda values: values
    real = _real_type(dtype)
    scale, offset = np.array(encoding.scale, real), np.array(encoding.offset, real)

    def decode(codes: Array) -> Array:
        values = codes.astype(real)
        values += offset
        values *= scale
        return values

    return decode


@functools.lru_cache(maxsize=8192)
def _encoder(dtype: DataType, encoding: PerTensor | None, lean: float) -> Coder:
    storage = dtype.numpy
    if dtype == DataType.BOOL:
        return lambda values: (values != 0).astype(storage)
    if not dtype.is_quantized or encoding is None:
        return lambda values: values.astype(storage, copy=False)
    scale = np.array(encoding.scale, _real_type(dtype))
    finish = rounder(dtype, encoding.offset - lean)
    return lambda values: finish(np.asarray(values / scale))


def in_reals(node: Node, context: Context, function: Callable[..., Any], lean: float = 0) -> Kernel:
    """The kernel that decodes its inputs, applies `function` and encodes the one result."""
    decoders = [context.decoder(tensor) for tensor in node.inputs]
    encode, dims = context.encoder(node.outputs[0], lean), node.outputs[0].dims

    def kernel(*inputs: Array) -> tuple[Array, ...]:
        reals = [decode(codes) for decode, codes in zip(decoders, inputs, strict=True)]
        return (encode(np.asarray(function(*reals))).reshape(dims),)

    return kernel


def keeps_codes(source: Tensor, target: Tensor) -> bool:
    """Whether a code means the same in both."""
    is_alike = source.encoding == target.encoding or not source.dtype.is_quantized
    return source.dtype == target.dtype and is_alike


def recoder(source: Tensor, target: Tensor, context: Context) -> Coder | None:
    """From one tensor's codes to another's, or None if they are the same."""
    if keeps_codes(source, target):
        return None
    decode, encode = context.decoder(source), context.encoder(target)
    return lambda codes: encode(decode(codes))
