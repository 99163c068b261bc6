"""CPU functions as a folder of C and weights: everything that is needed to build and run them."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import f32
from xdsl.dialects.func import FuncOp
from xdsl.ir import OpResult, SSAValue
from xdsl.utils.exceptions import VerifyException

from npuc.dialects import cpu, llm
from npuc.dialects.cpu.base import storage_of
from npuc.dialects.cpu.buffers import ARENA
from npuc.dialects.cpu.checks import arena_offset, check_function, extent_of
from npuc.dialects.cpu.products import format_of
from npuc.dialects.step.variants import io_names
from npuc.ir import progress
from npuc.ir.diagnostics import InputError
from npuc.ir.locations import source_of
from npuc.ir.rewriting import returned
from npuc.ir.syntax import to_python
from npuc.ir.tensors import dtype_of, element_of, shape_of
from npuc.ir.verify import at_op
from npuc.targets.cpu import c_text, calls, folder
from npuc.targets.cpu.packing import PANEL, WeightFile

_PREAMBLE = """\
/* A model's CPU functions, written by npuc. Build with the C files in kernels/. */
#include <math.h>

#include "kernels/npuc_kernels.h"

#define ARENA(offset) ((void *)(arena + (offset)))
#define CONSTANT(type, offset) ((const type *)(weights + (offset)))
#define MATRIX(offset, format, outputs, inputs) \\
    ((npuc_matrix){weights + (offset), NPUC_WEIGHTS_##format, outputs, inputs})
#define F16 ((npuc_encoding){.storage = NPUC_F16})
#define F32 ((npuc_encoding){.storage = NPUC_F32})

/* A step's extent: its rows in use, the entries in the cache, and the rows that want logits. */
enum { ROWS, PAST, WANTED };
"""


def emit(functions: Sequence[FuncOp], bundle: Path) -> dict[str, Any]:
    """Write the bundle's `cpu` folder, and return what its manifest should say of it."""
    for function in functions:
        check_function(function)
    root = bundle / folder.NAME
    shutil.copytree(folder.KERNEL_SOURCES, root / folder.KERNELS)
    names, texts, table = c_text.Names("run_"), [_PREAMBLE], []
    with (root / folder.WEIGHTS).open("wb") as file, progress.stage("pack the CPU's weights"):
        weights = WeightFile(file)
        for function in functions:
            name = names.new(function.sym_name.data)
            texts.append(_Writer(function, weights).text(name))
            sizes = (_arena(function), len(function.args), len(returned(function).operands))
            fields = (c_text.string(function.sym_name.data), name, *sizes)
            table.append(f"    {{{', '.join(map(str, fields))}}},\n")
        weight_bytes = file.tell()
    texts.append(
        f"NPUC_API const npuc_entry npuc_functions[] = {{\n{''.join(table)}    {{0}},\n}};\n"
        f"NPUC_API const uint64_t npuc_weight_bytes = {weight_bytes};\n"
    )
    (root / folder.MODEL).write_text("\n".join(texts), encoding="ascii")
    return {
        "weight_bytes": weight_bytes,
        "formats": sorted(weights.formats),
        "functions": [*map(_signature, functions)],
    }


def _arena(function: FuncOp) -> int:
    return int(to_python(function.attributes[ARENA]))


def _signature(function: FuncOp) -> dict[str, Any]:
    def ports(names: list[str], values: Sequence[SSAValue]) -> list[dict[str, Any]]:
        return [
            {"name": name, "dtype": dtype_of(element_of(value)).name, "shape": [*shape_of(value)]}
            for name, value in zip(names, values, strict=True)
        ]

    inputs, outputs = io_names(function)
    return {
        "name": function.sym_name.data,
        "inputs": ports(inputs, function.args),
        "outputs": ports(outputs, returned(function).operands),
    }


class _Writer:
    """One function's C. It is also the `calls.Scope` of that function."""

    def __init__(self, function: FuncOp, weights: WeightFile) -> None:
        self._function, self._weights = function, weights
        self._names = c_text.Names("t_")
        self._variables: dict[SSAValue, str] = {}
        self._lines: list[str] = []
        self._extent = extent_of(function)

    def text(self, name: str) -> str:
        buffers = [*self._function.args, *returned(self._function).operands]
        for index, value in enumerate(buffers):
            self._declare(storage_of(value)[0], f"buffers[{index}]")
        self._lines += self._extent_check()
        place = None
        for op in progress.track(list(self._function.body.ops)):
            if isinstance(op, cpu.KernelOp):
                if place != (place := source_of(op)) and place:
                    self._lines += ["", c_text.comment(place)]
                self._call(op)
        self._lines += ["", "return npuc_take_status(context);"]
        opening = f"static npuc_status {name}("
        return (
            f"{opening}npuc_context *context, const uint8_t *weights,\n"
            f"{' ' * len(opening)}uint8_t *arena, void *const *buffers) {{\n"
            + "".join(f"    {line}".rstrip() + "\n" for line in self._lines)
            + "}\n"
        )

    def _extent_check(self) -> Iterator[str]:
        if self._extent is not None:
            extent, rows = self.pointer(self._extent[0]), self._extent[1]
            yield ""
            yield f"if ((uint32_t){extent}[ROWS] > {rows} || (uint32_t){extent}[WANTED] > {rows})"
            yield "    return NPUC_BAD_EXTENT;"

    def _call(self, op: cpu.KernelOp) -> None:
        for result in op.results:
            if result not in self._variables:
                self._declare(result, f"ARENA({arena_offset(result)})")
        try:
            self._lines += calls.lines_of(op, self)
        except VerifyException as error:
            message = f"{op.name}: {error}; run dequantize-cpu before lower-to-cpu"
            raise InputError(at_op(op, message)) from None

    def _declare(self, value: SSAValue, address: str) -> None:
        fallback = value.op.name.partition(".")[2] if isinstance(value, OpResult) else "input"
        name = self._variables[value] = self._names.new(value.name_hint or fallback)
        self._lines.append(f"{_c_type(value)} *{name} = {address};")

    def pointer(self, value: SSAValue | None) -> str:
        if value is None:
            return "NULL"
        buffer, first = storage_of(value)
        if isinstance(buffer.owner, llm.WeightOp):
            skipped = first * dtype_of(element_of(value)).itemsize
            return f"CONSTANT({_c_type(value)}, {self._weights.constant(buffer.owner) + skipped})"
        return f"{self._variables[buffer]} + {first}" if first else self._variables[buffer]

    def matrix(self, *values: SSAValue) -> str:
        ops = [value.owner for value in values if isinstance(value.owner, llm.WeightOp)]
        format, (outputs, inputs) = format_of(values[0]), shape_of(values[0])
        if len(values) == 2:
            outputs = -(-2 * outputs // PANEL) * PANEL
        return f"MATRIX({self._weights.matrix(ops, format)}, {format.upper()}, {outputs}, {inputs})"

    def rows(self, op: cpu.RowOp) -> str:
        if op.live is not None and self._extent is not None:
            return f"{self.pointer(self._extent[0])}[{op.live.data.upper()}]"
        return str((*shape_of(op.operands[op.BY_ROW[0]]), 1)[0])


def _c_type(value: SSAValue) -> str:
    element = element_of(value)
    if element == cpu.BlocksType():
        return "void"
    dtype = dtype_of(element)
    return (
        "float"
        if element == f32
        else f"{'' if dtype.kind == 'i' else 'u'}int{8 * dtype.itemsize}_t"
    )
