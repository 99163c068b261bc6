"""A module as a Graphviz picture, in which a run of alike layers is drawn once."""

import itertools
import re
from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.ir.locations import module_path
from npuc.ir.rewriting import functions
from npuc.ir.tensors import describe, shape_of

_LAYER = re.compile(r".*?\.\d+(?=\.|$)")


def picture(module: ModuleOp) -> str:
    lines = [line for at, each in enumerate(functions(module)) for line in _function(each, at)]
    return "\n".join(["digraph module {", "node [shape=box, fontname=Helvetica];", *lines, "}\n"])


def _quoted(*lines: str) -> str:
    escaped = (re.sub(r'["\\]', r"\\\g<0>", " ".join(line.split())) for line in lines if line)
    return '"' + "\\n".join(escaped) + '"'


def _layer_of(op: Operation) -> str:
    return found[0] if (found := _LAYER.match(module_path(op) or "")) else ""


def _function(function: FuncOp, number: int) -> Iterator[str]:
    """Constants are left out: they would double the boxes, and tell nothing of the flow."""
    ops = [op for op in function.body.ops if op.operands or op.dialect_name() == "step"]
    layers: dict[str, list[Operation]] = {}
    for op in ops:
        layers.setdefault(_layer_of(op), []).append(op)
    loose, node = layers.pop("", []), dict[Operation | SSAValue, str]()

    def box(thing: Operation | SSAValue, *label: str) -> str:
        node[thing] = f"n{number}_{len(node)}"
        return f"{node[thing]} [label={_quoted(*label)}];"

    def op_box(op: Operation) -> str:
        path = (module_path(op) or "").removeprefix(_layer_of(op)).lstrip(".")
        return box(op, op.name, path, " ".join(describe(shape_of(each)) for each in op.results))

    yield f"subgraph cluster_{number} {{ label={_quoted('@' + function.sym_name.data)};"
    for argument in function.args:
        yield box(argument, f"%{argument.name_hint or 'argument'}", describe(shape_of(argument)))
    yield from map(op_box, loose)
    runs = itertools.groupby(
        layers, lambda name: [(op.name, *map(shape_of, op.results)) for op in layers[name]]
    )
    for at, (first, *others) in enumerate([*run] for _, run in runs):
        title = f"{first} to {others[-1]} (×{len(others) + 1})" if others else first
        yield f"subgraph cluster_{number}_{at} {{ label={_quoted(title)}; style=rounded;"
        yield from map(op_box, layers[first])
        yield "}"
        for other in others:
            node.update(zip(layers[other], [node[op] for op in layers[first]], strict=True))
    edges: dict[tuple[str, str], str] = {}
    for op in ops:
        for value in op.operands:
            source = value.owner if isinstance(value.owner, Operation) else value
            if source in node:
                goes_round = isinstance(source, Operation) and _goes_round(source, op, layers, node)
                style = " [style=dashed, constraint=false]" if goes_round else ""
                edges.setdefault((node[source], node[op]), style)
    yield from (f"{start} -> {end}{style};" for (start, end), style in edges.items())
    yield "}"


def _goes_round(
    source: Operation,
    user: Operation,
    layers: dict[str, list[Operation]],
    node: dict[Operation | SSAValue, str],
) -> bool:
    """Whether the value passes from one layer to another that the same boxes stand for."""
    here, there = _layer_of(source), _layer_of(user)
    return bool(
        here and there and here != there and node[layers[here][0]] == node[layers[there][0]]
    )
