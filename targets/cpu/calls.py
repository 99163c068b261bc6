"""The C call for each op of the `cpu` dialect."""

from __future__ import annotations

import math
from typing import Protocol

from xdsl.dialects.builtin import f16
from xdsl.ir import SSAValue

from npuc.dialects import cpu, qdq
from npuc.dialects.cpu.base import expect_floats, row_stride, row_width
from npuc.dialects.encodings import PerTensor
from npuc.dialects.llm.delta_rule import levels_of
from npuc.ir.tensors import element_of, shape_of
from npuc.targets.cpu.c_text import call, number


class Scope(Protocol):
    """The C expressions for a function's values."""

    def pointer(self, value: SSAValue | None) -> str: ...

    def matrix(self, *values: SSAValue) -> str: ...

    def rows(self, op: cpu.RowOp) -> str:
        """How many rows the op computes."""


def _encoding(value: SSAValue) -> str:
    element = element_of(value)
    if isinstance(element, qdq.QuantizedType) and isinstance(element.encoding, PerTensor):
        scale, offset = number(element.encoding.scale), element.encoding.offset
        return f"(npuc_encoding){{NPUC_{element.storage_name.upper()}, {scale}, {offset}}}"
    return "F16" if element == f16 else "F32"


def _braced(numbers: list[int] | tuple[int, ...]) -> str:
    return f"{{{', '.join(map(str, numbers))}}}"


def lines_of(op: cpu.KernelOp, scope: Scope) -> list[str]:
    """Raises `VerifyException` if the op has types that only a pass may leave it."""
    if isinstance(op, cpu.RowOp):
        kernel, *arguments = _row_call(op, scope)
        return call(f"npuc_{kernel}", "context", *map(scope.pointer, op.results), *arguments)
    at, y = scope.pointer, scope.pointer(op.results[0])
    expect_floats(op.operands[0], op.results[0])
    match op:
        case cpu.AttentionOp():
            return call("npuc_attention", "context", y, *_attention_arguments(op, scope))
        case cpu.WantedRowsOp(input=x):
            table = (at(x), row_stride(x), f"{at(op.extent)}[ROWS]")
            rows = (at(op.wanted), f"{at(op.extent)}[WANTED]", row_width(x))
            return call("npuc_gather_rows", "context", y, *table, *rows)
        case cpu.StridedOp():
            a = f"{at(op.inputs[0])} + {op.option('start')}" if op.start else at(op.inputs[0])
            b = at(op.inputs[1] if len(op.inputs) > 1 else None)
            lists = map(_braced, [op.sizes, *op.option("strides"), [0]][:3])
            loops = f"&(npuc_loops){{{len(op.sizes) - 1}, {', '.join(lists)}}}"
            return call("npuc_strided", f"NPUC_{op.function.data.upper()}", y, a, b, loops)
        case cpu.ConcatOp():
            sides = [(at(x), math.prod(shape_of(x)[op.along :])) for x in op.operands]
            return call(
                "npuc_concat", y, *sides[0], *sides[1], math.prod(shape_of(op.left)[: op.along])
            )
    raise AssertionError(f"{op.name} has no kernel")


def _row_call(op: cpu.RowOp, scope: Scope) -> tuple[object, ...]:
    """The kernel's name, and its arguments after the results."""
    at, rows, x = scope.pointer, scope.rows(op), op.operands[op.BY_ROW[0]]
    shape, width = shape_of(x), row_width(x)
    match op:
        case cpu.EmbeddingOp():
            return "embedding", scope.matrix(op.table), at(x), rows
        case cpu.QuantizeRowsOp():
            return "quantize_rows", at(x), row_stride(x), rows, width
        case cpu.MatMulOp():
            return "matmul", at(x), scope.matrix(op.matrix), at(op.bias), rows
        case cpu.MatMulSwiGluOp():
            return "matmul_swiglu", at(x), scope.matrix(op.gate, op.up), rows, row_width(op.result)
        case cpu.RmsNormOp():
            norm = (at(op.weight), number(op.option("epsilon")))
            return "rms_norm", at(x), row_stride(x), *norm, rows, width // shape[-1], shape[-1]
        case cpu.LayerNormOp():
            affine = map(at, (*op.affine, None, None)[:2])
            sizes = (number(op.option("epsilon")), rows, width // shape[-1], shape[-1])
            return "layer_norm", at(x), row_stride(x), *affine, *sizes
        case cpu.ActivationOp():
            return op.function.data, at(x), row_stride(x), rows, width
        case cpu.AddOp():
            return "add", at(x), at(op.right), rows, width
        case cpu.MulOp(right=other):
            stride = row_stride(other) if shape_of(other) == shape else 0
            return "mul", at(x), row_stride(x), at(other), stride, rows, width
        case cpu.ConvOp():
            state = (at(op.past), f"*{at(op.kept)}")
            return "conv", at(x), row_stride(x), at(op.taps), *state, rows, *op.state_shape()[1:]
        case cpu.DeltaRuleOp():
            return "delta_rule", _delta_rule(op, scope), at(op.past), f"*{at(op.kept)}", rows
        case cpu.AddRmsNormOp():
            norm = (at(op.weight), number(op.option("epsilon")))
            return "add_rms_norm", at(x), at(op.right), *norm, rows, width
        case cpu.RopeOp():
            return "rope", at(x), row_stride(x), at(op.cos), at(op.sin), rows, *shape[1:]
        case cpu.SwiGluOp():
            return "swiglu", at(x), row_stride(x), at(op.up), row_stride(op.up), rows, width
        case cpu.QuantizeOp():
            return "encode", _encoding(op.result), at(x), row_stride(x), rows, width
        case cpu.DequantizeOp():
            return "decode", at(x), _encoding(x), "NULL", rows, width
        case cpu.DequantizeAddOp():
            return "decode", at(x), _encoding(x), at(op.bias), rows, width
        case cpu.CacheEntriesOp():
            expect_floats(x)
            cache = (shape[0], _encoding(op.result), str(op.holds.data == "key").lower())
            return "cache_entries", *cache, at(x), row_stride(x), rows, *shape[1:]
    raise AssertionError(f"{op.name} has no kernel")


def _delta_rule(op: cpu.DeltaRuleOp, scope: Scope) -> str:
    fields = [
        *(f"{{{scope.pointer(x)}, {row_stride(x)}}}" for x in op.operands[:5]),
        *map(scope.pointer, (op.log_rates, op.gain)),
        f"(const float[]){{{', '.join(map(number, levels_of(op)))}}}",
        number(op.option("epsilon")),
        *map(str, (shape_of(op.key)[1], *op.state_shape())),
    ]
    return f"&(npuc_delta){{{', '.join(fields)}}}"


def _attention_arguments(op: cpu.AttentionOp, scope: Scope) -> list[object]:
    at, (rows, heads, size) = scope.pointer, shape_of(op.query)
    keys, values = op.cache or (None, None)
    window = op.option("window", 0)
    geometry = f"{heads}, {shape_of(op.keys)[0]}, {size}, {number(op.option('scale'))}"
    return [
        at(op.query),
        row_stride(op.query),
        f"(npuc_entries){{{at(keys)}, {at(values)}, {shape_of(keys)[2] if keys else 0}}}",
        f"(npuc_entries){{{at(op.keys)}, {at(op.values)}, {rows}}}",
        at(op.parents),
        f"(npuc_heads){{{geometry}, {_encoding(op.keys)}, {_encoding(op.values)}, {window}}}",
        f"{at(op.extent)}[ROWS]",
        f"{at(op.extent)}[PAST]",
    ]
