"""Where an op came from: a module path in the source model, or a place in a file."""

from xdsl.dialects.builtin import FileLineColLoc, NameLoc, NoneAttr, StringAttr
from xdsl.ir import Operation


def module_location(path: str) -> NameLoc:
    return NameLoc(StringAttr(path), NoneAttr())


def module_path(op: Operation) -> str | None:
    """Such as `model.layers.3.mlp.down_proj`, if the op came from a checkpoint."""
    return op.location.desc.data if isinstance(op.location, NameLoc) else None


def source_of(op: Operation) -> str | None:
    """The op's module path, or else its `file:line:column`."""
    place = op.location
    if isinstance(place, FileLineColLoc):
        return f"{place.filename.data}:{place.line.data}:{place.column.data}"
    return module_path(op)
