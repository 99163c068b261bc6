"""Ops that work on each element alone: arithmetic, activations and changes of type."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import numpy as np

from npuc.dialects.qnn.graph import Node
from npuc.dialects.qnn.semantics.kernels import Builder, Context, Kernel, in_reals
from npuc.dialects.qnn.semantics.rounding import SIGMOID_SHORTFALL
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError

_Function: TypeAlias = Callable[..., Any]
_erf = np.vectorize(math.erf, otypes=[np.float32])


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-np.maximum(x, -80)))


# Each table is in the order of the `operation` parameter of the op that stands for all of them.
_BINARY: dict[str, _Function] = {
    "Add": np.add,
    "And": np.logical_and,
    "Divide": np.divide,
    "Equal": np.equal,
    "FloorDiv": np.floor_divide,
    "Fmod": np.fmod,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mod": np.mod,
    "Multiply": np.multiply,
    "NotEqual": np.not_equal,
    "Or": np.logical_or,
    "Power": np.power,
    "SquaredDifference": lambda a, b: np.square(a - b),
    "Subtract": np.subtract,
    "Xor": np.logical_xor,
}
_UNARY: dict[str, _Function] = {
    "Abs": np.abs,
    "Asin": np.arcsin,
    "Atan": np.arctan,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Exp": np.exp,
    "Floor": np.floor,
    "Log": np.log,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": lambda x: 1 / x,
    "Round": np.rint,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Sign": np.sign,
    "Sin": np.sin,
    "SquareRoot": np.sqrt,
}
_NEURONS: dict[str, Callable[[Node, Array], Any]] = {
    "Elu": lambda node, x: np.where(x > 0, x, node.param("alpha", 1) * np.expm1(np.minimum(x, 0))),
    "Gelu": lambda _, x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "HardSigmoid": lambda node, x: np.clip(
        node.param("alpha", 0.2) * x + node.param("beta", 0.5), 0, 1
    ),
    "HardSwish": lambda _, x: x * np.clip(x + 3, 0, 6) / 6,
    "Relu": lambda _, x: np.maximum(x, 0),
    "ReluMinMax": lambda node, x: np.clip(x, node.param("min_value"), node.param("max_value")),
    "Sigmoid": lambda _, x: _sigmoid(x),
    "Softplus": lambda node, x: np.logaddexp(0, node.param("beta", 1) * x) / node.param("beta", 1),
    "Tanh": lambda _, x: np.tanh(x),
}
_OTHERS: dict[str, _Function] = {
    "ElementWiseSelect": np.where,
    "Prelu": lambda x, slope: np.where(x > 0, x, slope * x),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "Convert": lambda x: x,
    "Quantize": lambda x: x,
    "Dequantize": lambda x: x,
}


def _applying(function: _Function) -> Builder:
    return lambda node, context: in_reals(node, context, function)


def _neuron(function: Callable[[Node, Array], Any], lean: float) -> Builder:
    return lambda node, context: in_reals(node, context, lambda x: function(node, x), lean)


def _cast(node: Node, context: Context) -> Kernel:
    """It sees only the codes of a quantized tensor."""
    encode = context.encoder(attrs.evolve(node.outputs[0], encoding=None))
    return lambda x: (encode(x),)


def _by_operation(builders: dict[str, Builder]) -> Builder:
    choices = list(builders.values())

    def build(node: Node, context: Context) -> Kernel:
        operation = node.param("operation")
        if operation not in range(len(choices)):
            raise InputError(f"cannot simulate {node.name}: unknown operation {operation}")
        builder: Builder = choices[operation]
        return builder(node, context)

    return build


_BINARY_OPS = {f"ElementWise{name}": _applying(function) for name, function in _BINARY.items()}
_UNARY_OPS = {f"ElementWise{name}": _applying(function) for name, function in _UNARY.items()}
_NEURON_OPS = {
    name: _neuron(function, SIGMOID_SHORTFALL if name == "Sigmoid" else 0)
    for name, function in _NEURONS.items()
}

FUNCTIONS_OF_ONE = frozenset(
    {*_UNARY_OPS, *_NEURON_OPS, "Relu6", "ElementWiseUnary", "ElementWiseNeuron"}
)
"""The ops whose result at each place follows from their one input's code there."""

BUILDERS: dict[str, Builder] = {
    **_BINARY_OPS,
    **_UNARY_OPS,
    **_NEURON_OPS,
    **{name: _applying(function) for name, function in _OTHERS.items()},
    "Cast": _cast,
    "ElementWiseBinary": _by_operation(_BINARY_OPS),
    "ElementWiseUnary": _by_operation(_UNARY_OPS),
    "ElementWiseNeuron": _by_operation(_NEURON_OPS),
}
