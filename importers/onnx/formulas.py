"""ONNX ops that the provider lacks, spelled out in ones that it has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx
from onnx import NodeProto, helper, inliner

from npuc.importers.onnx.tensors import UnmodelledError
from npuc.importers.onnx.units import ComputedSettingError
from npuc.importers.onnx.writer import Writer

APPROXIMATE = {"Erf": "an error of up to 0.0004"}
_MOST_FACTORS = 64


def _number(write: Writer, value: object) -> str:
    element = write.unit.values.element(write.unit.node.output[0])
    return write.constant(value, helper.tensor_dtype_to_np_dtype(element))


def _erf(write: Writer, x: str) -> str:
    """The tanh that Gelu's usual approximation has."""
    x = write("Clip", x, _number(write, -4), _number(write, 4))
    cubic = write("Mul", write("Mul", x, x), _number(write, 0.10091094))
    return write(
        "Tanh", write("Mul", x, write("Add", cubic, _number(write, 2 / math.sqrt(math.pi))))
    )


def _hyperbolic(op: str, write: Writer, x: str) -> str:
    both = write(op, write("Exp", x), write("Exp", write("Neg", x)))
    return write("Mul", both, _number(write, 0.5))


def _area(shift: int, write: Writer, x: str) -> str:
    size = write("Abs", x)
    root = write("Sqrt", write("Add", write("Mul", x, x), _number(write, shift)))
    return write("Mul", write("Sign", x), write("Log", write("Add", size, root)))


def _atanh(write: Writer, x: str) -> str:
    ratio = write("Div", write("Add", _number(write, 1), x), write("Sub", _number(write, 1), x))
    return write("Mul", write("Log", ratio), _number(write, 0.5))


def _asin(write: Writer, x: str) -> str:
    cosine = write("Sqrt", write("Sub", _number(write, 1), write("Mul", x, x)))
    half = write("Atan", write("Div", x, write("Add", cosine, _number(write, 1))))
    return write("Add", half, half)


def _pairwise(op: str, write: Writer, *parts: str) -> str:
    if len(parts) == 2:
        raise UnmodelledError
    return functools.reduce(lambda left, right: write(op, left, right), parts)


def _mean(write: Writer, *parts: str) -> str:
    total = functools.reduce(lambda left, right: write("Add", left, right), parts)
    return write("Mul", total, _number(write, 1 / len(parts)))


def _gemm(write: Writer, left: str, right: str, bias: str = "") -> str:
    setting = write.unit.setting
    left = write("Transpose", left) if setting("transA") else left
    right = write("Transpose", right) if setting("transB") else right
    product = write("Mul", write("MatMul", left, right), _number(write, setting("alpha", 1)))
    if not bias:
        return product
    return write("Add", product, write("Mul", bias, _number(write, setting("beta", 1))))


def _trilu(write: Writer, x: str, *_: str) -> str:
    shape, shift = write.unit.values.shape(x) or (), write.unit.setting("k", 0, 1)
    triangle = np.triu if write.unit.setting("upper", 1) else np.tril
    kept = write.constant(triangle(np.ones(shape[-2:], bool), int(np.ravel(shift)[0])))
    return write("Where", kept, x, _number(write, 0))


def _product(write: Writer, x: str, *_: str) -> str:
    values = write.unit.values
    shape = values.shape(x) or ()
    for axis in write.unit.setting("axes", [], 1) or range(len(shape)):
        if not 0 < shape[axis] <= _MOST_FACTORS:
            raise UnmodelledError
        ones = write.constant([1] * shape[axis], np.int64)
        factors = write.many("Split", [x, ones], shape[axis], axis=axis)
        x = functools.reduce(lambda left, right: write("Mul", left, right), factors)
    return write("Reshape", x, write.constant(values.shape(write.unit.node.output[0]), np.int64))


def _same(write: Writer, x: str, *_: str) -> str:
    return write("Reshape", x, write.constant(write.unit.values.shape(x), np.int64))


def _resize(write: Writer, x: str, *settings: str) -> str:
    """Resizing is linear along each axis. So resizing an identity matrix shows what it takes."""
    from onnx.reference import ReferenceEvaluator

    unit, values = write.unit, write.unit.values
    before, after = values.shape(x) or (), values.shape(unit.node.output[0]) or ()
    scales = unit.setting("scales", [], 2)
    if (
        unit.setting("axes")
        or unit.setting("coordinate_transformation_mode") == "tf_crop_and_resize"
    ):
        raise UnmodelledError
    for axis in (axis for axis, size in enumerate(before) if size != after[axis]):
        probe = helper.make_node(
            "Resize", ["x", "", "scales"] if scales else ["x", "", "", "sizes"], ["y"]
        )
        probe.attribute.extend(unit.node.attribute)
        given = {
            "x": np.eye(before[axis], dtype=np.float32),
            "sizes": np.array([before[axis], after[axis]]),
        }
        given["scales"] = np.array([1, scales[axis] if scales else 1], np.float32)
        matrix = np.asarray(ReferenceEvaluator(probe).run(None, given)[0])  # type: ignore[index]
        if unit.setting("mode", "nearest") == "nearest":
            x = write("Gather", x, write.constant(matrix.argmax(0), np.int32), axis=axis)
        else:
            order = list(range(len(before)))
            order[axis], order[-1] = order[-1], order[axis]
            product = write("MatMul", write("Transpose", x, perm=order), _number(write, matrix))
            x = write("Transpose", product, perm=order)
    return x


_FORMULAS: dict[str, Callable[..., str]] = {
    "Erf": _erf,
    "Sinh": functools.partial(_hyperbolic, "Sub"),
    "Cosh": functools.partial(_hyperbolic, "Add"),
    "Asinh": functools.partial(_area, 1),
    "Acosh": functools.partial(_area, -1),
    "Atanh": _atanh,
    "Asin": _asin,
    "Acos": lambda w, x: w("Sub", _number(w, math.pi / 2), _asin(w, x)),
    "Xor": lambda w, a, b: w("And", w("Or", a, b), w("Not", w("And", a, b))),
    "Sum": functools.partial(_pairwise, "Add"),
    "Max": functools.partial(_pairwise, "Max"),
    "Min": functools.partial(_pairwise, "Min"),
    "Mean": _mean,
    "Gemm": _gemm,
    "Trilu": _trilu,
    "ReduceProd": _product,
    "Resize": _resize,
    "Identity": _same,
    "Dropout": _same,
    "BiasGelu": lambda w, x, bias: w("Gelu", w("Add", x, bias), domain="com.microsoft"),
    "FastGelu": lambda w, x, bias="": w(
        "Gelu", w("Add", x, bias) if bias else x, domain="com.microsoft"
    ),
}


def write_formula(write: Writer) -> bool:
    """Write what the unit's node computes in other ops, if npuc knows how."""
    node = write.unit.node
    formula, results = _FORMULAS.get(node.op_type), [name for name in node.output if name]
    if formula is None or len(results) != 1 or write.unit.open_sized:
        return False
    try:
        write.rename(formula(write, *node.input), results[0])
    except (UnmodelledError, ComputedSettingError):
        return False
    return True


def write_definition(write: Writer) -> bool:
    """Write the function by which the ONNX standard defines the unit's op, if it has one."""
    node, values = write.unit.node, write.unit.values
    if node.domain or write.unit.open_sized:
        return False

    def described(names: list[str]) -> list[onnx.ValueInfoProto]:
        kept = dict.fromkeys(filter(None, names))
        return [helper.make_tensor_value_info(n, values.element(n), values.shape(n)) for n in kept]

    graph = helper.make_graph([node], "alone", described([*node.input]), described([*node.output]))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", write.opset)])
    try:
        inlined = inliner.inline_selected_functions(
            model, [("", node.op_type)], inline_schema_functions=True
        )
    except RuntimeError:
        return False
    body: list[NodeProto] = list(inlined.graph.node)
    has_subgraphs = any(each.HasField("g") for part in body for each in part.attribute)
    if has_subgraphs or any(part.op_type == node.op_type for part in body):
        return False
    names = {name: name for name in ("", *node.input, *node.output)}
    for part in body:
        names |= {name: write.fresh("inner") for name in part.output if name not in names}
        part.name = write.fresh(part.op_type)
        part.input[:], part.output[:] = (
            [names[n] for n in each] for each in (part.input, part.output)
        )
    write.nodes += body
    return True
