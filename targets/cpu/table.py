"""The table of kernel calls that libnpuc follows. docs/reference/cpu-kernels.md describes it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from npuc.dialects import cpu, llm, qdq
from npuc.dialects.cpu.base import is_dense, row_stride, storage_of
from npuc.dialects.cpu.buffers import ARENA
from npuc.dialects.cpu.checks import arena_offset, check_function, extent_of
from npuc.dialects.cpu.products import format_of
from npuc.dialects.encodings import PerTensor
from npuc.dialects.step.variants import io_names
from npuc.ir.locations import module_path
from npuc.ir.rewriting import returned
from npuc.ir.syntax import to_python
from npuc.ir.tensors import dtype_of, element_of, shape_of
from npuc.targets.cpu.packing import WeightLayout, matrix_shape

_Entry = dict[str, Any]
_PLACE_IN_EXTENT = {"rows": 0, "wanted": 2}


class Table:
    """Making it reads no weights: their places follow from their types."""

    def __init__(self, functions: Sequence[FuncOp]) -> None:
        for function in functions:
            check_function(function)
        self.weights = WeightLayout()
        self._functions = [_Function(function, self.weights).entry() for function in functions]

    def text(self) -> str:
        """JSON, with a line for each port, tensor and call."""

        def member(key: str, value: object) -> str:
            if not isinstance(value, list):
                return f'"{key}": {json.dumps(value)}'
            return f'"{key}": [\n  ' + ",\n  ".join(map(json.dumps, value)) + "\n ]"

        functions = (",\n ".join(member(*pair) for pair in f.items()) for f in self._functions)
        listed = ",\n".join(f"{{{function}}}" for function in functions)
        return f'{{"weight_bytes": {self.weights.size}, "functions": [\n{listed}\n]}}\n'


class _Function:
    def __init__(self, function: FuncOp, weights: WeightLayout) -> None:
        self._function, self._weights = function, weights
        self._extent = extent_of(function)
        ports = [*function.args, *returned(function).operands]
        self._ports = {storage_of(value)[0]: number for number, value in enumerate(ports)}
        self._tensors: dict[tuple[Any, ...], int] = {}

    def entry(self) -> _Entry:
        function, (inputs, outputs) = self._function, io_names(self._function)
        calls = [self._call(op) for op in function.body.ops if isinstance(op, cpu.KernelOp)]
        return {
            "name": function.sym_name.data,
            "arena": to_python(function.attributes[ARENA]),
            "inputs": [*map(_port, inputs, function.args)],
            "outputs": [*map(_port, outputs, returned(function).operands)],
            "tensors": [*map(dict, self._tensors)],
            "calls": calls,
        }

    def _call(self, op: cpu.KernelOp) -> _Entry:
        for value in (op.operands[index] for index in op.PACKED_FIRST if index < len(op.operands)):
            self._place(value)
        call: _Entry = {
            "kernel": op.kernel,
            "results": [*map(self._tensor, op.results)],
            "operands": [*self._operands(op)],
            "options": op.kernel_options,
        }
        if isinstance(op, cpu.RowOp) and op.live is not None:
            assert self._extent is not None
            place = self._place(self._extent[0], _PLACE_IN_EXTENT[op.live.data])
            call["live"] = self._number(type="int32", shape=(), **place)
        return call | ({"source": path} if (path := module_path(op)) else {})

    def _operands(self, op: cpu.KernelOp) -> Iterator[int]:
        matrices = [x for index, x in enumerate(op.operands) if index in op.MATRICES]
        for index, value in enumerate(op.operands):
            if index not in op.MATRICES:
                yield self._tensor(value)
            elif index == op.MATRICES[0]:
                place = {"in": "weights", "at": self._weights.matrix(matrices)}
                yield self._number(type=format_of(value), shape=matrix_shape(matrices), **place)

    def _tensor(self, value: SSAValue) -> int:
        stride = {} if is_dense(value) else {"stride": row_stride(value)}
        return self._number(**_type(value), shape=shape_of(value), **stride, **self._place(value))

    def _place(self, value: SSAValue, element: int = 0) -> _Entry:
        buffer, first = storage_of(value)
        skipped = (first + element) * dtype_of(element_of(value)).itemsize
        if buffer in self._ports:
            return {"in": self._ports[buffer], "at": skipped}
        if isinstance(buffer.owner, llm.WeightOp):
            return {"in": "weights", "at": self._weights.constant(buffer.owner) + skipped}
        return {"in": "arena", "at": arena_offset(buffer) + skipped}

    def _number(self, **fields: Any) -> int:
        return self._tensors.setdefault(tuple(fields.items()), len(self._tensors))


def _port(name: str, value: SSAValue) -> _Entry:
    return {"name": name, "dtype": dtype_of(element_of(value)).name, "shape": shape_of(value)}


def _type(value: SSAValue) -> _Entry:
    element = element_of(value)
    if element == cpu.BlocksType():
        return {"type": "blocks"}
    fields: _Entry = {"type": dtype_of(element).name}
    if isinstance(element, qdq.QuantizedType) and isinstance(element.encoding, PerTensor):
        fields |= {"scale": float(element.encoding.scale), "offset": int(element.encoding.offset)}
    return fields
