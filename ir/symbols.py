"""Finding a module's symbols without searching it each time."""

import weakref
from typing import TypeVar

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation
from xdsl.utils.exceptions import VerifyException

from npuc.ir.diagnostics import nearest

_Op = TypeVar("_Op", bound=Operation)
_tables: weakref.WeakKeyDictionary[Operation, weakref.WeakValueDictionary[str, Operation]] = (
    weakref.WeakKeyDictionary()
)


def symbol_name(op: Operation) -> str | None:
    name = op.get_attr_or_prop("sym_name")
    return name.data if isinstance(name, StringAttr) else None


def lookup(user: Operation, name: str, kind: type[_Op]) -> _Op:
    """The op of that kind and name in the module around `user`."""
    module = user.parent_op()
    while module is not None and not isinstance(module, ModuleOp):
        module = module.parent_op()
    if module is None:
        raise VerifyException(f"@{name} is used outside any module")
    found = _tables[module].get(name) if module in _tables else None
    if found is None or found.parent_op() is not module or symbol_name(found) != name:
        named = {key: op for op in module.ops if (key := symbol_name(op)) is not None}
        _tables[module] = weakref.WeakValueDictionary(named)
        found = named.get(name)
    if not isinstance(found, kind):
        match = nearest(name, (key for key, op in _tables[module].items() if isinstance(op, kind)))
        hint = f": did you mean @{match}?" if match else ""
        raise VerifyException(f"there is no {kind.name} named @{name}{hint}")
    return found
