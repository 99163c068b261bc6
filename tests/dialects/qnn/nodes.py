"""Building single nodes and small graphs, with seeded codes."""

import attrs
import numpy as np

from npuc.dialects.encodings import Blockwise, PerAxis, PerTensor
from npuc.dialects.qnn.graph import DataType, Graph, Node, Role, Scalar, Tensor
from npuc.ir.weights import from_array


def activation(name, dims, low=-4.0, high=4.0, dtype=DataType.QU16, role=Role.INPUT):
    """A tensor whose codes span `low` to `high`."""
    if not dtype.is_quantized:
        return Tensor(name, role, dtype, tuple(dims))
    scale = (high - low) / (2**dtype.bits - 1)
    return Tensor(name, role, dtype, tuple(dims), PerTensor(scale, round(low / scale - 1e-3)))


def result(dims, low=-4.0, high=4.0, dtype=DataType.QU16, name="y"):
    return activation(name, dims, low, high, dtype, Role.OUTPUT)


def random_codes(tensor, rng):
    if tensor.dtype.is_float:
        return rng.normal(size=tensor.dims).astype(tensor.dtype.numpy)
    high = 1 if tensor.dtype == DataType.BOOL else np.iinfo(tensor.dtype.numpy).max
    return rng.integers(0, high, tensor.dims, tensor.dtype.numpy, endpoint=True)


def constant(tensor, codes):
    data = from_array(np.asarray(codes, tensor.dtype.numpy).reshape(tensor.dims))
    return attrs.evolve(tensor, role=Role.CONSTANT, data=data)


def weights(kind, outputs, inputs, rng, for_convolution=False):
    """A constant of kind "w8", "w4" or "lpbq", and its real values as [outputs, inputs]."""
    top = 127 if kind == "w8" else 7
    codes = rng.integers(-top, top + 1, (outputs, inputs), np.int8)
    scales = (rng.uniform(0.5, 1, outputs) / (top * inputs**0.5)).astype(np.float32)
    axis, real = 3 if for_convolution else 0, codes.astype(np.float64)
    if kind == "lpbq":
        scales /= 16
        multipliers = rng.integers(1, 17, (outputs, inputs // 32), np.uint8)
        encoding = Blockwise(axis, inputs // 32, from_array(scales), from_array(multipliers))
        real *= np.repeat(multipliers, 32, axis=1)
    else:
        encoding = PerAxis(axis, from_array(scales), 4 if kind == "w4" else None)
    codes = codes.T[None, None] if for_convolution else codes
    tensor = Tensor("w", Role.CONSTANT, DataType.QS8, codes.shape, encoding)
    return constant(tensor, codes), real * scales[:, None]


def node(op_type, inputs, outputs, **params):
    def parameter(key, value):
        if isinstance(value, Scalar):
            return value
        if isinstance(value, list):
            dtype = DataType.I32 if key == "ranges" else DataType.U32
            return constant(
                Tensor(f"{op_type}_{key}", Role.CONSTANT, dtype, np.shape(value)), value
            )
        kinds = {bool: DataType.BOOL, float: DataType.F32, int: DataType.U32}
        return Scalar(kinds[type(value)], value)

    typed = {key: parameter(key, value) for key, value in params.items()}
    return Node(f"{op_type}_{outputs[0].name}", op_type, tuple(inputs), tuple(outputs), typed)


def graph_of(*nodes):
    tensors = {t.name: t for each in nodes for t in (*each.inputs, *each.outputs)}.values()
    inputs, outputs = (tuple(t for t in tensors if t.role == r) for r in (Role.INPUT, Role.OUTPUT))
    return Graph("graph", inputs, outputs, nodes)


def real_values(tensor, codes):
    return (codes.astype(np.float64) + tensor.encoding.offset) * tensor.encoding.scale
