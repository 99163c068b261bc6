"""What the SDK's converters write in a `*_net.json` that QNN itself never sees.

They dump their own IR. That has one op for a whole kind (`Pool`), whose member a string parameter
names, and parameters that are only notes for the converter.
"""

from collections.abc import Mapping
from typing import Any

from npuc.dialects.qnn.graph import DataType
from npuc.dialects.qnn.op_table import FAMILIES, NEURONS, SPECS

Json = dict[str, Any]

_KINDS = {
    "Eltwise_Binary": "ElementWiseBinary",
    "Eltwise_Unary": "ElementWiseUnary",
    "Eltwise_Ternary": "ElementWiseSelect",
    "Neuron": "ElementWiseNeuron",
    "Identity": "Reshape",
}
_MEMBER_PARAMS = ("eltwise_type", "neuron_type", "pool_type", "reduce_type", "arg_type")
_FOR_QNN = 1  # in `param_map`
_UNTYPED = str(0x7FFFFFFF)
_TYPE_OF = {bool: DataType.BOOL, int: DataType.U32, float: DataType.F32}


def _value(typed: Mapping[str, Any]) -> Any:
    (value,) = typed.values()
    return value


def _typed(typed: Json) -> Json:
    """Older converters give some numbers no type."""
    value = _value(typed)
    return {str(int(_TYPE_OF[type(value)])): value} if _UNTYPED in typed else typed


def as_qnn_node(spec: Json) -> Json:
    """The node as it would reach QNN. Any other tool's is returned as it is."""
    scalars, usage = spec.get("scalar_params", {}), spec.get("param_map", {})
    notes = {key: _value(typed) for key, typed in scalars.items() if isinstance(_value(typed), str)}
    if not notes and not usage and spec["type"] not in _KINDS:
        return spec
    scalars = {key: _typed(typed) for key, typed in scalars.items() if key not in notes}
    op: str = _KINDS.get(spec["type"]) or spec["type"]
    member = next((notes[key] for key in _MEMBER_PARAMS if key in notes), None)
    if member and not (op in FAMILIES and "operation" in scalars):
        neuron = member.removeprefix("ElementWise")
        if member not in SPECS and neuron in NEURONS:
            scalars["operation"] = {str(int(DataType.U32)): NEURONS.index(neuron)}
        else:
            op = member

    def for_qnn(params: Json) -> Json:
        if op in SPECS and op != spec["type"]:
            return {key: value for key, value in params.items() if key in SPECS[op].param_names}
        return {key: value for key, value in params.items() if usage.get(key, 1) == _FOR_QNN}

    tensors = for_qnn(spec.get("tensor_params", {}))
    return spec | {"type": op, "scalar_params": for_qnn(scalars), "tensor_params": tensors}
