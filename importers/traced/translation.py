"""From a program of ATen ops to a function of `llm`'s primitives."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch.fx import Node
from xdsl.dialects.func import FuncOp
from xdsl.utils.exceptions import VerifyException

from npuc.dialects.interfaces.state import Stateful
from npuc.dialects.model import ports
from npuc.importers.blocks import Blocks
from npuc.importers.traced import attention, experts, ops
from npuc.importers.traced.known import Derived, Known
from npuc.importers.traced.program import (
    Program,
    UntranslatableError,
    at_source,
    first_line,
    layout_of,
    name_of,
    open_axes,
    operands_of,
    path_of,
)
from npuc.importers.traced.running import Task, quietly
from npuc.importers.traced.scope import Scope
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import OPEN, tensor

_WITH_TYPES = ports.Entry(
    "traced", (ports.Tokens(), ports.Positions(), ports.TokenTypes()), (ports.Score(),)
)
KNOWN_OPS = {*ops.TRANSLATIONS, *attention.OWN_OPS, *experts.OWN_OPS}
_LOST = object()
"""The value of an op that was refused, when nothing can stand for it."""


@attrs.frozen
class Translated:
    function: FuncOp
    """Of tokens, positions and token types. Its weights only name what they will be."""
    derived: Sequence[Derived]
    longest: int
    limit: int | None
    """The most tokens for which the function is the model, unless it always is."""


def translate(program: Program, longest: int, usual_tokens: Array, task: Task) -> Translated:
    """It refuses all the ops that it cannot translate in one error."""
    net, known = Blocks(None, _WITH_TYPES), Known(program, longest, usual_tokens)
    to = Scope(net, known, is_causal=task is Task.GENERATE)
    to.values.update(zip(program.inputs, (net.tokens, net.token_types), strict=False))
    refused: dict[Node, str] = {}
    with quietly():
        for node in program.nodes:
            to.node, to.path = node, path_of(node)
            try:
                if node not in program.inputs:
                    _visit(to, node)
                if node is program.nodes[-1] and not refused:
                    result = to.rows(node, (to.layout.count,))
            except Exception as error:  # torch may raise anything, on an op that it is given anew
                is_ours = isinstance(error, UntranslatableError | VerifyException)
                refused[node] = str(error) if is_ours else f"npuc fails on it ({first_line(error)})"
                to.values[node] = _stand_in(to, node)
    if refused:
        raise InputError(*_diagnostics(refused))
    function = net.returning(result)
    stateful = (op for op in function.body.ops if isinstance(op, Stateful))
    for number, op in enumerate(stateful):
        op.attributes["layer"] = to_attribute(number)
    return Translated(function, known.derived, known.longest, known.limit)


def _visit(to: Scope, node: Node) -> None:
    if node.op != "call_function" or _is_known(to, node):
        to.known.add(node)
        return
    translation = attention.translation_of(to, node) or ops.TRANSLATIONS.get(name_of(node))
    is_lost = any(to.values.get(each) is _LOST for each in node.all_input_nodes)
    if is_lost and (translation or name_of(node) in attention.PRODUCTS):
        to.values[node] = _stand_in(to, node)
    elif translation is None:
        raise UntranslatableError("npuc has no such op")
    else:
        try:
            inspect.signature(translation).bind(to, *node.args, **node.kwargs)
        except TypeError:
            raise UntranslatableError("npuc lacks this form of it") from None
        to.values[node] = translation(to, *node.args, **node.kwargs)


def _is_known(to: Scope, node: Node) -> bool:
    """Whether it can be left as a constant, a mask or a table, until an op needs it."""
    known, operands = to.known, operands_of(node)
    if any(each in to.values for each in operands):
        return known.answer_for_any_token(node) is not None
    if name_of(node) in ("cos", "sin"):
        return ops.frequencies_of(to, operands[0]) is None
    if not any(map(known.is_learned, operands)) or not open_axes(node.meta.get("val")):
        return True
    return not any(map(known.varies, operands)) and (
        name_of(node) != "slice" or bool(open_axes(operands[0].meta["val"]))
    )


def _stand_in(to: Scope, node: Node) -> Any:
    """So that the ops after a refused one are tried too."""
    example, block = node.meta.get("val"), to.net.tokens.block
    try:
        if isinstance(example, torch.Tensor) and example.is_floating_point():
            return block.insert_arg(tensor([OPEN, layout_of(example).count]), len(block.args))
    except UntranslatableError:
        pass
    return _LOST


def _diagnostics(refused: dict[Node, str]) -> list[Diagnostic]:
    """One for each op on each line of the source, however many layers have it."""
    alike: dict[Diagnostic, list[Node]] = defaultdict(list)
    for node, why in refused.items():
        message = f"cannot translate {name_of(node)}: {why}"
        alike[at_source(message, None, node.meta.get("stack_trace") or "")].append(node)
    found = []
    for diagnostic, nodes in alike.items():
        first, *others = dict.fromkeys(map(path_of, nodes))
        module = f"{first} (and {len(others)} more)" if others else first
        found.append(at_source(diagnostic.message, module, nodes[0].meta.get("stack_trace") or ""))
    remedy = "write it with other ops in the model's forward, or add the model as a family"
    return [*found[:-1], attrs.evolve(found[-1], help=(remedy,))]
