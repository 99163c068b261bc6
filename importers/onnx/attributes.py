"""Writing an op without an attribute that the HTP lacks. Each rewrite is exact."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from npuc.importers.onnx.tensors import UnmodelledError
from npuc.importers.onnx.units import FLOATS, Unit
from npuc.importers.onnx.writer import Way, Writer

_MOST_TAPS = 64


def _shape(write: Writer, name: str) -> tuple[int, ...]:
    return write.unit.values.shape(name) or ()


def _picked(write: Writer, x: str, indices: object, axis: int) -> str:
    return write("Gather", x, write.constant(indices, np.int32), axis=axis)


def _reshape(write: Writer, x: str, _: str) -> str:
    return write.reshape(x, _shape(write, write.unit.node.output[0]))


def _last_extreme(write: Writer, x: str) -> str:
    """The last of several equal extremes is the first from the other end."""
    unit, axis = write.unit, write.unit.setting("axis", 0)
    size = _shape(write, x)[axis]
    turned = _picked(write, x, np.arange(size)[::-1], axis)
    first = write(unit.node.op_type, turned, axis=axis, keepdims=unit.setting("keepdims", 1))
    return write("Sub", write.number(size - 1), first)


def _plain_sums(write: Writer, x: str, given_axis: str) -> str:
    setting, shape = write.unit.setting, _shape(write, x)
    axis = int(np.ravel(setting("axis", operand=1))[0]) % len(shape)
    order = np.arange(shape[axis])[:: -1 if setting("reverse") else 1]
    if setting("exclusive"):
        zeros = write.number(np.zeros((*shape[:axis], 1, *shape[axis + 1 :])))
        x = _picked(write, write("Concat", x, zeros, axis=axis), [len(order), *order[:-1]], axis)
    else:
        x = _picked(write, x, order, axis)
    sums = write("CumSum", x, given_axis)
    return _picked(write, sums, order, axis) if setting("reverse") else sums


def _pad(write: Writer, x: str, _: str, value: str = "", __: str = "") -> str:
    setting, shape = write.unit.setting, _shape(write, x)
    mode, pads = setting("mode", "constant"), np.zeros((2, len(shape)), int)
    pads[:, setting("axes", range(len(shape)), 3)] = np.reshape(setting("pads", operand=1), (2, -1))
    cut, added = np.maximum(-pads, 0), np.maximum(pads, 0)
    for axis, size in enumerate(shape):
        kept = np.arange(cut[0, axis], size - cut[1, axis])
        kept = kept if mode == "constant" else np.pad(kept, added[:, axis], mode)
        if not np.array_equal(kept, range(size)):
            x = _picked(write, x, kept, axis)
    if mode != "constant" or not added.any():
        return x
    return write("Pad", x, write.constant(added.ravel(), np.int64), *[value] * bool(value))


def pool_by_taps(write: Writer, x: str) -> str:
    """One slice for each place in the window, and then their maximum, mean or norm."""
    unit, op = write.unit, write.unit.node.op_type
    sizes, steps = (np.array(_shape(write, name)[2:]) for name in (x, unit.node.output[0]))
    window, ones = np.array(unit.setting("kernel_shape", sizes)), [1] * len(sizes)
    strides, gaps = (np.array(unit.setting(name, ones)) for name in ("strides", "dilations"))
    if math.prod(window) > _MOST_TAPS or unit.values.element(x) not in FLOATS:
        raise UnmodelledError
    spare = np.maximum((steps - 1) * strides + (window - 1) * gaps + 1 - sizes, 0)
    before, after = np.reshape(unit.setting("pads", [0] * 2 * len(sizes)), (2, -1))
    if (mode := unit.setting("auto_pad", "")).startswith("SAME"):
        before, after = (spare // 2, spare - spare // 2)[:: 1 if mode == "SAME_UPPER" else -1]
    power = unit.setting("p", 2)
    x = write("Pow", write("Abs", x), write.number(power)) if "Lp" in op else x
    if (pads := np.array([0, 0, *before, 0, 0, *np.maximum(spare - before, 0)])).any():
        filler = write.number(np.finfo(np.float16).min if "Max" in op else 0)
        x = write("Pad", x, write.constant(pads, np.int64), filler)
    taps, counts = [], np.zeros(steps)
    low, high = (0 * before, before + sizes + after)
    if not unit.setting("count_include_pad"):
        low, high = before, before + sizes
    for place in itertools.product(*map(range, window)):
        starts = np.array(place) * gaps
        ends = starts + (steps - 1) * strides + 1
        settings = (starts, ends, range(2, 2 + len(sizes)), strides)
        taps.append(write("Slice", x, *(write.constant(each, np.int64) for each in settings)))
        places = map(np.arange, starts, ends, strides)
        inside = ((a <= at) & (at < b) for at, a, b in zip(places, low, high, strict=True))
        counts += functools.reduce(np.multiply.outer, inside)
    total = functools.reduce(functools.partial(write, "Max" if "Max" in op else "Add"), taps)
    if "Average" in op:
        return write("Mul", total, write.number(1 / np.maximum(counts, 1)))
    return write("Pow", total, write.number(1 / power)) if "Lp" in op else total


def normalized(write: Writer, x: str) -> str:
    is_squared, axes = write.unit.setting("p", 2) == 2, [write.unit.setting("axis", -1)]
    parts = write("Mul", x, x) if is_squared else write("Abs", x)
    total = write("ReduceSum", parts, write.constant(axes, np.int64))
    norm = write("Sqrt", total) if is_squared else total
    is_zero = write("Equal", norm, write.number(0))
    return write("Div", x, write("Where", is_zero, write.number(1), norm))


def _remainder(write: Writer, x: str, y: str) -> str:
    """With the dividend's sign. A Div of integers already rounds towards zero."""
    whole = write("Div", x, y)
    if write.unit.values.element(x) in FLOATS:
        whole = write("Mul", write("Sign", whole), write("Floor", write("Abs", whole)))
    return write("Sub", x, write("Mul", whole, y))


def _has_odd_pads(unit: Unit) -> bool:
    is_cropping = min(unit.setting("pads", operand=1)) < 0
    return (
        is_cropping
        or unit.setting("mode", "constant") != "constant"
        or bool(unit.setting("axes", None, 3))
    )


def _is_dilated(unit: Unit) -> bool:
    return bool(max(unit.setting("dilations", [1])) > 1)


_REWRITES: tuple[tuple[str, Callable[[Unit], object], str, Callable[..., str]], ...] = (
    ("Reshape", lambda u: u.setting("allowzero"), "write it without `allowzero`", _reshape),
    (
        "ArgMax ArgMin",
        lambda u: u.setting("select_last_index"),
        "search from the other end, in place of `select_last_index`",
        _last_extreme,
    ),
    (
        "CumSum",
        lambda u: u.setting("exclusive") or u.setting("reverse"),
        "shift or reverse the operand, in place of `exclusive` and `reverse`",
        _plain_sums,
    ),
    ("Pad", _has_odd_pads, "crop, repeat and wrap with a Gather", _pad),
    (
        "MaxPool AveragePool LpPool",
        _is_dilated,
        "take a slice for each place in the window, in place of `dilations`",
        pool_by_taps,
    ),
    (
        "LpNormalization",
        lambda u: u.setting("p", 2) != 2,
        "divide by the norm, in place of `p`",
        normalized,
    ),
    ("Mod", lambda u: u.setting("fmod"), "divide and subtract, in place of `fmod`", _remainder),
)


def _without_unread(write: Writer) -> bool:
    node, values = write.unit.node, write.unit.values
    first, *others = filter(None, node.output)
    is_optional = node.op_type in ("MaxPool", "Dropout") or "LayerNorm" in node.op_type
    is_read = any(values.readers[name] or name in values.outputs for name in others)
    if not is_optional or not others or is_read:
        return False
    write.rename(write.like(node, *node.input), first)
    return True


def _write_if(applies: Callable[[Unit], object], formula: Callable[..., str], w: Writer) -> bool:
    return w.spell(lambda _, *operands: formula(w, *operands) if applies(w.unit) else None)


def ways(unit: Unit) -> Iterator[Way]:
    yield Way("leave out the results that nothing reads", "exact", _without_unread, [unit.node])
    for ops, applies, action, formula in _REWRITES:
        if unit.node.op_type in ops.split():
            yield Way(action, "exact", functools.partial(_write_if, applies, formula), [unit.node])
