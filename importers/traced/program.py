"""One call of a model as a graph of ATen ops, from `torch.export`, with its rows open."""

from __future__ import annotations

import contextlib
import io
import math
import re
import traceback
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from npuc.importers.traced.running import Forward, Task, changing, hollowed
from npuc.ir.diagnostics import Diagnostic, Excerpt, InputError
from npuc.ir.tensors import Shape

EXPERTS = "npuc"
"""Our name among transformers' ways to compute experts."""
_TRACED_ROWS = 7
# The operand, by its index, of which these ops read only the shape and the type.
_SHAPE_ONLY = {
    **dict.fromkeys(("zeros_like", "ones_like", "full_like", "empty_like", "copy"), 0),
    **dict.fromkeys(("new_zeros", "new_ones", "new_full", "new_empty"), 0),
    **dict.fromkeys(("type_as", "expand_as", "view_as", "reshape_as"), 1),
}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n\s+(?!File ")(.*))?')
_NOT_THE_MODELS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


class UntranslatableError(Exception):
    """Why an op has no translation, to follow its name: "it moves values between tokens"."""


@attrs.frozen
class Layout:
    """Where a tensor counts tokens. `sizes` is its shape for a single token."""

    axis: int
    sizes: Shape

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    def rows_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """As `[rows, count]`."""
        split = tensor.unflatten(self.axis, (-1, self.sizes[self.axis]))
        return split.movedim(self.axis, 0).reshape(-1, self.count)

    def restored(self, rows: torch.Tensor) -> torch.Tensor:
        moved = rows.reshape(-1, *self.sizes).movedim(0, self.axis)
        return moved.flatten(self.axis, self.axis + 1).contiguous()


@attrs.frozen
class Program:
    nodes: list[Node]
    """Those that the result needs, in order. It is the last."""
    inputs: list[Node]
    """The tokens, and perhaps their types."""
    parameters: Mapping[Node, str]
    constants: Mapping[Node, Any]
    most_rows: int | None
    """Past this many tokens, the model's code takes another path."""


def export(model: Any, task: Task, known: Container[str], takes_types: bool) -> Program:
    """`known` names the ops that can be translated."""
    with hollowed(model), changing() as change, contextlib.redirect_stderr(io.StringIO()):
        stretches = [m for m in model.modules() if "dynamic" in str(vars(m).get("rope_type"))]
        for module in stretches:  # it branches on the text's length, past `max_seq_len_cached`
            kinds = module.rope_type
            plain = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"
            change(vars(module), "rope_type", plain)
        for module in model.modules():
            if hasattr(config := vars(module).get("config"), "_experts_implementation"):
                change(vars(config), "_experts_implementation_internal", EXPERTS)
        try:
            exported = _export(Forward(model, task), 1 + takes_types, known)
        except Exception as error:  # the model's own code may raise anything
            raise InputError(_not_exported(model, error)) from error
    inputs = {node.name: node for node in exported.graph.nodes}
    given = [inputs[name] for name in exported.graph_signature.user_inputs]
    rows = exported.range_constraints[given[0].meta["val"].shape[1].node.expr]
    if rows.lower > 2:
        raise InputError(f"the model's code treats texts of under {rows.lower} tokens differently")
    limits = [module.original_max_seq_len for module in stretches]
    limits += [int(rows.upper)] if rows.upper < 2**31 else []
    stored = {**exported.state_dict, **exported.constants}
    parameters, constants = {}, {}
    for spec in exported.graph_signature.input_specs:
        if spec.kind.name == "PARAMETER":
            parameters[inputs[spec.arg.name]] = spec.target.removeprefix("model.")
        elif spec.target is not None:
            constants[inputs[spec.arg.name]] = stored[spec.target]
    result = inputs[exported.graph_signature.user_outputs[0]]
    needed = ancestors(result)
    nodes = [node for node in exported.graph.nodes if node in needed]
    if task is Task.SCORE:
        _keep_all_rows(nodes)
    return Program(nodes, given, parameters, constants, min(limits, default=None))


def _keep_all_rows(nodes: list[Node]) -> None:
    """Where a classifier takes its first token's row, go on with every row. Pooling comes last."""
    pooled: dict[Node, Any] = {}
    for node in nodes:
        if node.op != "call_function":
            continue
        source: Any = node.args[0].meta["val"] if name_of(node) == "select" else None
        if node.args[1:] == (1, 0) and open_axes(source) == [1] and source.is_floating_point():
            node.target, node.args = torch.ops.aten.squeeze.dim, (node.args[0], 0)
            pooled[node] = source.shape[1]
        elif earlier := [pooled[each] for each in node.all_input_nodes if each in pooled]:
            pooled[node] = earlier[0]
    for node, rows in pooled.items():
        if getattr(example := node.meta["val"], "shape", ())[:1] == (1,):
            node.meta["val"] = example.expand(rows, *example.shape[1:])


def _export(forward: Forward, count: int, known: Container[str]) -> Any:
    inputs = tuple(torch.zeros(1, _TRACED_ROWS, dtype=torch.long) for _ in range(count))
    rows = ({1: torch.export.Dim.DYNAMIC},) * count
    exported = torch.export.export(forward, inputs, dynamic_shapes=rows, strict=False)
    nodes = [*exported.graph.nodes]
    has_blocks = any(node.op == "get_attr" for node in nodes)  # such as those of `torch.autocast`
    writes = any(getattr(getattr(node.target, "_schema", None), "is_mutable", 0) for node in nodes)
    # Removing either takes longer than the export, so a model that will be refused is spared it.
    if has_blocks or (writes and not _has_unknown_op(nodes, known)):
        return exported.run_decompositions({})
    return exported


def _has_unknown_op(nodes: list[Node], known: Container[str]) -> bool:
    """Whether the result needs one, on numbers that come from the tokens."""
    needed = ancestors(nodes[-1])
    varying = {next(node for node in nodes if node.name == "tokens")}
    for node in (node for node in nodes[:-1] if node in needed):
        if operands := varying.intersection(operands_of(node)):
            dtypes = (getattr(each.meta["val"], "dtype", None) for each in operands)
            if torch.float32 in dtypes and name_of(node) not in known:
                return True
            varying.add(node)
    return False


def operands_of(node: Node) -> list[Node]:
    """The nodes whose values it reads."""
    if isinstance(node.meta.get("val"), SYMBOLIC) and name_of(node) != "_local_scalar_dense":
        return []
    shape_only = _SHAPE_ONLY.get(name_of(node)) if node.op == "call_function" else None
    read: list[Node] = []
    map_arg(([x for at, x in enumerate(node.args) if at != shape_only], node.kwargs), read.append)
    return read


def ancestors(
    node: Node, inputs: Callable[[Node], list[Node]] = lambda node: node.all_input_nodes
) -> set[Node]:
    found, waiting = {node}, [node]
    while waiting:
        new = set(inputs(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def name_of(node: Node) -> str:
    """Such as `add`, for `aten.add.Tensor` and for `aten.add_.Tensor`."""
    name = str(getattr(node.target, "overloadpacket", node.target).__name__)
    return name if name.endswith("__") else name.removesuffix("_")


def shape_at(example: Any, rows: int) -> Shape:
    """The shape of a node's example value, in a text of so many tokens."""
    return tuple(int(number_at(size, rows)) for size in example.shape)


def number_at(number: Any, rows: int) -> Any:
    if isinstance(number, int | float):
        return number
    expression = number.node.expr
    if not all(symbol.name.startswith("s") for symbol in expression.free_symbols):
        raise UntranslatableError("its size depends on the text")
    value = expression.subs(dict.fromkeys(expression.free_symbols, rows))
    return {torch.SymInt: int, torch.SymBool: bool}.get(type(number), float)(value)


def open_axes(example: Any) -> list[int]:
    sizes = enumerate(getattr(example, "shape", ()))
    return [
        axis for axis, size in sizes if not isinstance(size, int) and size.node.expr.free_symbols
    ]


def layout_of(example: Any) -> Layout:
    """Refuses a tensor that is not so many values for each token."""
    axes = open_axes(example)
    if len(axes) > 1:
        raise UntranslatableError("it relates pairs of tokens, and is not softmax attention")
    if not axes:
        raise UntranslatableError("it mixes tokens")
    sizes = shape_at(example, 1)
    if any(shape_at(example, rows)[axes[0]] != rows * sizes[axes[0]] for rows in (3, 1009)):
        raise UntranslatableError("it adds or drops tokens")
    return Layout(axes[0], sizes)


def path_of(node: Node) -> str:
    """The innermost module that the op is in. The model's own `forward` is called "model"."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].removeprefix("model.") if paths and paths[-1] else "model"


def at_source(message: str, module: str | None, trace: str, **more: Any) -> Diagnostic:
    """A diagnostic at the last line of the model's own code in a stack trace."""
    frames = [each for each in _FRAME.findall(trace) if not each[0].startswith(_NOT_THE_MODELS)]
    if not frames:
        return Diagnostic(message, place=module, **more)
    file, line, text = frames[-1]
    place = f"{module}, at {file}:{line}" if module else f"{file}:{line}"
    return Diagnostic(message, place=place, excerpt=Excerpt(text, 0, len(text)), **more)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _not_exported(model: Any, error: Exception) -> Diagnostic:
    kind = type(error).__name__
    why = str(error) if isinstance(error, UntranslatableError) else first_line(error)
    if "DataDependent" in kind or "data-dependent" in why:
        why = "its code branches on the values that it computes"
    elif kind in ("UserError", "ConstraintViolationError") and "onstraint" in str(error):
        why = "its code is fixed to one length of text"
    paths = {id(module): path for path, module in model.named_modules()}
    owners = (id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = [paths[owner] for owner in owners if owner in paths]
    trace = "".join(traceback.format_tb(error.__traceback__))
    message = f"{type(model).__name__} cannot be traced: {why}"
    remedy = "npuc reads what torch.export can record of one call, with only input_ids"
    return at_source(message, modules[-1] if modules else None, trace, help=(remedy,))
