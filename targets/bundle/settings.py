"""The attributes of a module that tell the emitter what to build for."""

from __future__ import annotations

from typing import Any, Literal, TypeVar

import attrs
import cattrs
from xdsl.ir import Operation

from npuc.ir.diagnostics import InputError
from npuc.ir.syntax import to_attribute, to_python

TARGET = "htp.target"
GRAPH_OPTIONS = "htp.options"
"""On a graph: the fields of `GraphOptions`."""
LOOKAHEAD = "step.lookahead"
DRAFT = "step.draft"
"""The module is a draft model, which was named so."""
REPORT = "report."
"""The prefix of module attributes that are copied to the manifest's `reports`."""

_Record = TypeVar("_Record")
_converter = cattrs.Converter(forbid_extra_keys=True)


@attrs.frozen
class Target:
    soc: str
    share_weights: bool = True
    runtime: Literal["npuc", "genie"] = "npuc"


def read_setting(op: Operation, name: str, kind: type[_Record]) -> _Record | None:
    if name not in op.attributes:
        return None
    try:
        return _converter.structure(to_python(op.attributes[name]), kind)
    except (cattrs.BaseValidationError, TypeError, ValueError) as error:
        raise InputError(f"the attribute {name} has {cattrs.transform_error(error)[0]}") from None


def write_setting(op: Operation, name: str, record: Any) -> None:
    op.attributes[name] = to_attribute(attrs.asdict(record, filter=lambda _, v: v is not None))
