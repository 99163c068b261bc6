"""ONNX ops that the provider lacks, spelled out in ones that it has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx
from onnx import NodeProto, helper, inliner

from npuc.importers.onnx.attributes import normalized, pool_by_taps
from npuc.importers.onnx.tensors import UnmodelledError
from npuc.importers.onnx.units import CONTRIB, FLOATS, Unit
from npuc.importers.onnx.writer import Way, Writer

_APPROXIMATE = {"Erf": "an error of up to 0.0004", "FastGelu": "an error of up to 0.0005"}
_MOST_FACTORS = 64


def _erf(write: Writer, x: str) -> str:
    """The tanh that Gelu's usual approximation has."""
    x = write("Clip", x, write.number(-4), write.number(4))
    cubic = write("Mul", write("Mul", x, x), write.number(0.10091094))
    return write("Tanh", write("Mul", x, write("Add", cubic, write.number(2 / math.sqrt(math.pi)))))


def _hyperbolic(op: str, write: Writer, x: str) -> str:
    both = write(op, write("Exp", x), write("Exp", write("Neg", x)))
    return write("Mul", both, write.number(0.5))


def _area(shift: int, write: Writer, x: str) -> str:
    size = write("Abs", x)
    root = write("Sqrt", write("Add", write("Mul", x, x), write.number(shift)))
    return write("Mul", write("Sign", x), write("Log", write("Add", size, root)))


def _atanh(write: Writer, x: str) -> str:
    ratio = write("Div", write("Add", write.number(1), x), write("Sub", write.number(1), x))
    return write("Mul", write("Log", ratio), write.number(0.5))


def _asin(write: Writer, x: str) -> str:
    cosine = write("Sqrt", write("Sub", write.number(1), write("Mul", x, x)))
    half = write("Atan", write("Div", x, write("Add", cosine, write.number(1))))
    return write("Add", half, half)


def _pairwise(op: str, write: Writer, *parts: str) -> str:
    if len(parts) == 2 and op == write.unit.node.op_type:
        raise UnmodelledError
    return functools.reduce(lambda left, right: write(op, left, right), parts)


def _mean(write: Writer, *parts: str) -> str:
    total = functools.reduce(lambda left, right: write("Add", left, right), parts)
    return write("Mul", total, write.number(1 / len(parts)))


def _gemm(write: Writer, left: str, right: str, bias: str = "") -> str:
    setting = write.unit.setting
    left = write("Transpose", left) if setting("transA") else left
    right = write("Transpose", right) if setting("transB") else right
    product = write("Mul", write("MatMul", left, right), write.number(setting("alpha", 1)))
    if not bias:
        return product
    # ONNX Runtime would fuse an Add into a Gemm again.
    return write("Sub", product, write("Mul", bias, write.number(-setting("beta", 1))))


def _trilu(write: Writer, x: str, *_: str) -> str:
    shape, shift = write.unit.values.shape(x) or (), write.unit.setting("k", 0, 1)
    triangle = np.triu if write.unit.setting("upper", 1) else np.tril
    kept = write.constant(triangle(np.ones(shape[-2:], bool), int(np.ravel(shift)[0])))
    return write("Where", kept, x, write.number(0))


def _product(write: Writer, x: str, *_: str) -> str:
    values = write.unit.values
    shape = values.shape(x) or ()
    for axis in write.unit.setting("axes", [], 1) or range(len(shape)):
        if not 0 < shape[axis] <= _MOST_FACTORS:
            raise UnmodelledError
        ones = write.constant([1] * shape[axis], np.int64)
        factors = write.many("Split", [x, ones], shape[axis], axis=axis)
        x = functools.reduce(lambda left, right: write("Mul", left, right), factors)
    return _same(write, x)


def _same(write: Writer, x: str, *_: str) -> str:
    return write.reshape(x, write.unit.values.shape(write.unit.node.output[0]) or ())


def _resize(write: Writer, x: str, *settings: str) -> str:
    """Resizing is linear along each axis. So resizing an identity matrix shows what it takes."""
    from onnx.reference import ReferenceEvaluator

    unit, values = write.unit, write.unit.values
    before, after = values.shape(x) or (), values.shape(unit.node.output[0]) or ()
    scales = unit.setting("scales", [], 2)
    is_cropped = unit.setting("coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_cropped or unit.setting("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnmodelledError
    axes = [axis % len(before) for axis in unit.setting("axes", range(len(before)))]
    for axis in (axis for axis, size in enumerate(before) if size != after[axis]):
        probe = helper.make_node(
            "Resize", ["x", "", "scales"] if scales else ["x", "", "", "sizes"], ["y"]
        )
        probe.attribute.extend(each for each in unit.node.attribute if each.name != "axes")
        given = {
            "x": np.eye(before[axis], dtype=np.float32),
            "sizes": np.array([before[axis], after[axis]]),
        }
        given["scales"] = np.array([1, scales[axes.index(axis)] if scales else 1], np.float32)
        matrix = np.asarray(ReferenceEvaluator(probe).run(None, given)[0])  # type: ignore[index]
        if unit.setting("mode", "nearest") == "nearest":
            x = write("Gather", x, write.constant(matrix.argmax(0), np.int32), axis=axis)
        else:
            order = list(range(len(before)))
            order[axis], order[-1] = order[-1], order[axis]
            product = write("MatMul", write("Transpose", x, perm=order), write.number(matrix))
            x = write("Transpose", product, perm=order)
    return x


def _biased_gelu(write: Writer, x: str, bias: str = "") -> str:
    return write("Gelu", write("Add", x, bias) if bias else x, domain=CONTRIB)


def _skip_norm(write: Writer, x: str, skip: str, gamma: str, beta: str = "", bias: str = "") -> str:
    total = functools.reduce(functools.partial(write, "Add"), filter(None, (x, skip, bias)))
    affine, epsilon = filter(None, (gamma, beta)), write.unit.setting("epsilon", 1e-12)
    return write("LayerNormalization", total, *affine, epsilon=epsilon)


def _batch_norm(write: Writer, x: str, *statistics: str) -> str:
    values = write.unit.values
    shape = [-1, *[1] * (len(values.shape(x) or ()) - 2)]
    gamma, beta, mean, variance = (write.reshape(name, shape) for name in statistics)
    spread = write(
        "Sqrt", write("Add", variance, write.number(write.unit.setting("epsilon", 1e-5)))
    )
    factor = write("Div", gamma, spread)
    return write("Add", write("Mul", x, factor), write("Sub", beta, write("Mul", mean, factor)))


def _power(write: Writer, x: str, exponent: str) -> str:
    element = write.unit.values.element
    if element(x) == element(exponent) or element(x) not in FLOATS:
        raise UnmodelledError
    return write("Pow", x, write("Cast", exponent, to=element(x)))


def _expand(write: Writer, x: str, _: str) -> str:
    before, after = (write.unit.values.shape(n) or () for n in (x, write.unit.node.output[0]))
    before = (1,) * (len(after) - len(before)) + before
    repeats = write.constant(np.floor_divide(after, before), np.int64)
    return write("Tile", write.reshape(x, before), repeats)


def _einsum(write: Writer, *operands: str) -> str:
    """Of one operand or two: a sum over the axes that only one has, and then a MatMul."""
    given, arrow, result = write.unit.setting("equation").replace(" ", "").partition("->")
    terms, shapes = given.split(","), [write.unit.values.shape(name) or () for name in operands]
    extra = (len(s) - len(t) + 3 for t, s in zip(terms, shapes, strict=True) if "..." in t)
    spread = "0123456789"[: max(extra, default=0)]
    once = sorted(axis for axis in given if axis.isalpha() and given.count(axis) == 1)
    result = result if arrow else "..." * ("..." in given) + "".join(once)
    result, *terms = (term.replace("...", spread) for term in (result, *terms))
    sizes = dict(zip("".join(terms), (size for shape in shapes for size in shape), strict=False))
    is_plain = all(
        len(set(term)) == len(term) and tuple(sizes.get(axis) for axis in term) == shape
        for term, shape in zip(terms, shapes, strict=True)
    )
    if len(terms) > 2 or not is_plain:
        raise UnmodelledError

    def grouped(x: str, axes: str, *groups: str) -> str:
        kept = [axis for axis in axes if axis in "".join(groups)]
        if summed := [place for place, axis in enumerate(axes) if axis not in kept]:
            x = write("ReduceSum", x, write.constant(summed, np.int64), keepdims=0)
        if len(kept) > 1:
            x = write("Transpose", x, perm=[*map(kept.index, "".join(groups))])
        return write.reshape(x, [math.prod(sizes[axis] for axis in group) for group in groups])

    if len(terms) == 1:
        return grouped(operands[0], terms[0], *result)
    left, right = terms
    batch = "".join(axis for axis in result if axis in left and axis in right)
    rows, columns = ("".join(a for a in t if a in result and a not in batch) for t in terms)
    inner = "".join(axis for axis in left if axis in right and axis not in result)
    first = grouped(operands[0], left, batch, rows, inner)
    product = write("MatMul", first, grouped(operands[1], right, batch, inner, columns))
    axes = batch + rows + columns
    return grouped(write.reshape(product, [sizes[axis] for axis in axes]), axes, *result)


_FORMULAS: dict[str, Callable[..., str]] = {
    "Erf": _erf,
    "Sinh": functools.partial(_hyperbolic, "Sub"),
    "Cosh": functools.partial(_hyperbolic, "Add"),
    "Asinh": functools.partial(_area, 1),
    "Acosh": functools.partial(_area, -1),
    "Atanh": _atanh,
    "Asin": _asin,
    "Acos": lambda w, x: w("Sub", w.number(math.pi / 2), _asin(w, x)),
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
    **dict.fromkeys(("BiasGelu", "FastGelu"), _biased_gelu),
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool", "GlobalLpPool"), pool_by_taps),
    "LpNormalization": normalized,
    "BatchNormalization": _batch_norm,
    "SkipLayerNormalization": _skip_norm,
    "Pow": _power,
    "Einsum": _einsum,
    "Expand": _expand,
    "LeakyRelu": lambda w, x: w("PRelu", x, w.number([w.unit.setting("alpha", 0.01)])),
    "Reciprocal": lambda w, x: w("Div", w.number(1), x),
    "Tan": lambda w, x: w("Div", w("Sin", x), w("Cos", x)),
}


def _write_definition(write: Writer) -> bool:
    """Write the function by which the ONNX standard defines the unit's op, if it has one."""
    node, values = write.unit.node, write.unit.values
    if node.domain:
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


def ways(unit: Unit) -> Iterator[Way]:
    op, node = unit.node.op_type, [unit.node]
    if formula := _FORMULAS.get(op):
        cost = _APPROXIMATE.get(op, "exact")
        yield Way("spell it out in other ops", cost, lambda write: write.spell(formula), node)
    yield Way("write out the ONNX standard's definition of it", "exact", _write_definition, node)
