"""How far a repair moved an ONNX model's outputs, both run by ONNX Runtime on the CPU."""

from __future__ import annotations

from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from onnx import ModelProto, helper

from npuc.importers.onnx.files import cpu_session, inputs_of, runtime_errors
from npuc.importers.onnx.units import QUANTIZE, Values
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.tools.explain.explanation import Movement


def _random_input(name: str, values: Values, random: np.random.Generator) -> Array:
    """Floats stay within what their Q holds. Integers are indices of the table that they pick
    from, or else ones, which is what a mask wants."""
    dtype, shape = helper.tensor_dtype_to_np_dtype(values.element(name)), values.shape(name) or ()
    readers = values.readers[name]
    if dtype.kind in "iu" and dtype.itemsize > 2:
        tables = (values.shape(n.input[0]) for n in readers if n.op_type == "Gather")
        rows = min((table[0] for table in tables if table), default=0)
        return np.asarray(random.integers(0, rows, shape) if rows else np.ones(shape), dtype)
    if dtype.kind in "iub":
        return np.asarray(random.integers(0, 2 if dtype.kind == "b" else 128, shape), dtype)
    numbers = random.standard_normal(shape)
    for reader in (node for node in readers if node.op_type == QUANTIZE and len(node.input) > 2):
        scale, zero = map(values.array, reader.input[1:])
        if scale is not None and zero is not None and zero.size == 1 and zero.dtype.kind in "iu":
            codes = np.iinfo(zero.dtype)
            low, high = ((code - zero.item()) * scale.item() for code in (codes.min, codes.max))
            numbers = (low + high) / 2 + numbers * (high - low) / 7
    return np.asarray(numbers, dtype)


def sample_inputs(model: ModelProto, given: Path | None) -> dict[str, Array]:
    values, random = Values(model), np.random.default_rng(0)
    feeds = {each.name: _random_input(each.name, values, random) for each in inputs_of(model)}
    if given is None:
        return feeds
    try:
        with np.load(given.expanduser()) as archive:
            arrays = dict(archive)
    except (OSError, ValueError, TypeError, EOFError, BadZipFile) as error:
        message = f"cannot read {given} as an .npz file: {error}"
        raise InputError(message, help="write it with numpy.savez(FILE, name=array, ...)") from None
    for name, like in feeds.items():
        if name not in arrays or arrays[name].shape != like.shape:
            raise InputError(f"{given} needs an array '{name}' of shape {list(like.shape)}")
    return {name: arrays[name].astype(like.dtype) for name, like in feeds.items()}


def _movement(before: Array, after: Array) -> Movement:
    old, new = (
        np.nan_to_num(np.asarray(each, np.float64), posinf=1e38, neginf=-1e38)
        for each in (before, after)
    )
    change, size = np.linalg.norm(new - old), np.linalg.norm(old)
    return Movement(float(np.abs(new - old).max(initial=0)), float(change / (size or 1)))


def movements(original: Path, repaired: Path, feeds: dict[str, Array]) -> dict[str, Movement] | str:
    """By output; or why the CPU could not run them."""
    try:
        sessions = [cpu_session(path) for path in (original, repaired)]
        names = [output.name for output in sessions[0].get_outputs()]
        before, after = (session.run(names, feeds) for session in sessions)
    except runtime_errors() as error:
        return str(error).split(" : ", 3)[-1]
    return dict(zip(names, map(_movement, before, after), strict=True))
