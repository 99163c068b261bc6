"""How a function declares which entry it does the work of.

```mlir
func.func @forward(%tokens: tensor<?xi32> {model.port = "tokens"},
                   %positions: tensor<?xi32> {model.port = "positions"})
    -> (tensor<?x8xf32> {model.port = {kind = "embedding", normalize = true}})
    attributes {model.entry = "embed"}
```
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cattrs
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, StringAttr, i32
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument

from npuc.dialects.model import ports
from npuc.dialects.model.ports import GENERATE, Entry
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.locations import source_of
from npuc.ir.rewriting import functions
from npuc.ir.syntax import to_attribute, to_python
from npuc.ir.tensors import element_of, shape_of

ENTRY = "model.entry"
PORT = "model.port"


def declare(function: FuncOp, entry: Entry) -> None:
    function.attributes[ENTRY] = StringAttr(entry.name)
    function.arg_attrs = with_each(None, PORT, [*map(_spelt, entry.inputs)])
    function.res_attrs = with_each(None, PORT, [*map(_spelt, entry.outputs)])


def entry_of(function: FuncOp) -> Entry | None:
    """None for a graph, and for any function that is no entry."""
    if ENTRY not in function.attributes:
        return GENERATE if _is_an_undeclared_decoder(function) else None
    signature = function.function_type
    try:
        inputs = tuple(map(ports.read_input, _declared(function.arg_attrs, len(signature.inputs))))
        outputs = map(ports.read_output, _declared(function.res_attrs, len(signature.outputs)))
        entry = Entry(str(to_python(function.attributes[ENTRY])), inputs, tuple(outputs))
        _check_types(entry, function)
        return entry
    except cattrs.BaseValidationError as error:
        cause = f"a port has {cattrs.transform_error(error)[0]}"
    except (TypeError, ValueError) as error:
        cause = str(error)
    message = f"the entry @{function.sym_name.data} is malformed: {cause}"
    remedy = f'write each argument and result like tensor<?xi32> {{{PORT} = "tokens"}}'
    raise InputError(Diagnostic(message, place=source_of(function), help=(remedy,)))


def entries(module: ModuleOp) -> dict[Entry, list[FuncOp]]:
    """Each entry, with the functions that do its work."""
    found: dict[Entry, list[FuncOp]] = {}
    for function in functions(module):
        if entry := entry_of(function):
            found.setdefault(entry, []).append(function)
    if len({entry.name for entry in found}) < len(found):
        raise InputError("two functions of one entry declare different ports")
    return found


def generates(function: FuncOp) -> bool:
    """Whether its result is logits."""
    return (entry := entry_of(function)) is not None and entry.generates


def argument(function: FuncOp, kind: type[ports.Input]) -> BlockArgument | None:
    """The argument that is a port of this kind."""
    inputs = entry.inputs if (entry := entry_of(function)) else ()
    return next((function.args[at] for at, p in enumerate(inputs) if isinstance(p, kind)), None)


def with_each(
    known: ArrayAttr[DictionaryAttr] | None, key: str, values: Sequence[Any]
) -> ArrayAttr[DictionaryAttr] | None:
    """The attributes of a function's arguments or results, with one more on each."""
    earlier = [dict(each.data) for each in known] if known else [{}] * len(values)
    pairs = zip(earlier, values, strict=True)
    merged = [DictionaryAttr({**old, key: to_attribute(value)}) for old, value in pairs]
    return ArrayAttr(merged) if merged else None


def _check_types(entry: Entry, function: FuncOp) -> None:
    signature = function.function_type
    types = (*signature.inputs, *signature.outputs)
    for port, type_ in zip((*entry.inputs, *entry.outputs), types, strict=True):
        is_matrix = isinstance(port, ports.Output | ports.Features)
        axes = 3 if isinstance(port, ports.State) else 2 if is_matrix else 1
        if len(shape_of(type_)) != axes or (element_of(type_) == i32) != (axes == 1):
            wanted = "a list of i32" if axes == 1 else f"real numbers on {axes} axes"
            raise ValueError(f"its {port.kind} must be {wanted}, not {type_}")
        if isinstance(port, ports.Features | ports.Added) and shape_of(type_)[1] != port.width:
            raise ValueError(f"its {port.kind} must be {port.width} wide, not {type_}")


def _spelt(port: ports.Port) -> Any:
    return fields if len(fields := port.fields()) > 1 else port.kind


def _declared(attributes: ArrayAttr[DictionaryAttr] | None, count: int) -> list[Any]:
    found = [to_python(each.data[PORT]) for each in attributes or () if PORT in each.data]
    if len(found) != count:
        raise ValueError(f"each of its arguments and results needs a {PORT}")
    return found


def _is_an_undeclared_decoder(function: FuncOp) -> bool:
    """A module that declares no entry, as the first releases wrote, has only `generate`."""
    kinds = [(element_of(arg), len(shape_of(arg))) for arg in function.args]
    if kinds != [(i32, 1)] * 2 or len(function.function_type.outputs) != 1:
        return False
    module = function.parent_op()
    siblings = module.ops if isinstance(module, ModuleOp) else ()
    return not any(ENTRY in op.attributes for op in siblings)
