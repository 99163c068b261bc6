"""Small graphs for the tests of rules and repairs, and comparing what two of them compute."""

import zlib

import attrs
import numpy as np
import pytest

from npuc.dialects import encodings
from npuc.dialects.encodings import Blockwise, PerAxis, PerTensor
from npuc.dialects.qnn.graph import Graph, Role, Tensor
from npuc.dialects.qnn.subgraphs import with_tensors
from npuc.ir.weights import from_array
from npuc.targets.htp.library import find_libraries
from npuc.targets.htp.marshal import filler
from npuc.targets.htp.rules.facts import TYPES_BY_NAME, centre

needs_backend = pytest.mark.skipif(find_libraries() is None, reason="needs Qualcomm's libraries")


def tensor(name, type_name, dims, role=Role.INPUT, peak=4.0, offset=None, encoding=None):
    dtype = TYPES_BY_NAME[type_name]
    if dtype.is_quantized and encoding is None:
        encoding = PerTensor(2 * peak / 2**dtype.bits, centre(dtype) if offset is None else offset)
    return Tensor(name, role, dtype, tuple(dims), encoding)


def constant(name, type_name, dims, **options):
    return tensor(name, type_name, dims, Role.CONSTANT, **options)


def inner(name, type_name, dims, **options):
    return tensor(name, type_name, dims, Role.INNER, **options)


def output(type_name, dims, name="y", **options):
    return tensor(name, type_name, dims, Role.OUTPUT, **options)


def graph(*nodes):
    return with_values(Graph.of("graph", nodes))


def _random(tensor):
    return np.random.default_rng(zlib.crc32(tensor.name.encode()))


def with_values(graph):
    """The graph with seeded values for the constants and scales that it leaves out."""

    def filled(tensor):
        random, encoding = _random(tensor), tensor.encoding
        if isinstance(encoding, PerAxis | Blockwise) and encoding.scales is None:
            channels = tensor.dims[encoding.axis]
            scales = random.uniform(0.1, 0.4, channels) / 2 ** (tensor.dtype.bits - 1)
            encoding = attrs.evolve(encoding, scales=from_array(scales.astype(np.float32)))
            if isinstance(encoding, Blockwise):
                multipliers = random.integers(1, 17, (channels, encoding.blocks), np.uint8)
                encoding = attrs.evolve(encoding, multipliers=from_array(multipliers))
        lacks_data = tensor.role is Role.CONSTANT and tensor.data is None
        data = from_array(filler(tensor, random)) if lacks_data else tensor.data
        return attrs.evolve(tensor, encoding=encoding, data=data)

    changed = {name: filled(tensor) for name, tensor in graph.tensors().items()}
    return Graph.of(graph.name, with_tensors(graph.nodes, changed))


def inputs_for(graph):
    return {tensor.name: filler(tensor, _random(tensor)) for tensor in graph.inputs}


def real(tensor, codes):
    values = encodings.dequantize(codes, tensor.encoding) if tensor.encoding else codes
    return values.astype(np.float64)


def relative_error(graph, expected, found):
    """The largest difference in any output, as a share of that output's largest value."""
    pairs = [(real(t, expected[t.name]), real(t, found[t.name])) for t in graph.outputs]
    return max(np.abs(a - b).max() / max(np.abs(a).max(), 1e-9) for a, b in pairs)
