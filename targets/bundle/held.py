"""The tensors that the host holds for graphs, as a bundle lists and stores them."""

from __future__ import annotations

from pathlib import Path

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.step.ops import HeldOp, buffer_of
from npuc.dialects.step.program import Buffer
from npuc.ir import progress
from npuc.ir.diagnostics import InputError
from npuc.ir.locations import at_op

FILE = "held.bin"
_ALIGNMENT = 4096


@attrs.frozen
class HeldTensor:
    """Its values start `offset` bytes into `FILE`. With no offset, they are real zeros."""

    name: str
    type: Buffer
    offset: int | None = None


def held_in(module: ModuleOp) -> dict[str, HeldOp]:
    """One op for each name. Any others of that name are like it."""
    found: dict[str, HeldOp] = {}
    for op in module.walk():
        if isinstance(op, HeldOp):
            first = found.setdefault(op.tensor.data, op)
            if (first.value, first.result.type) != (op.value, op.result.type):
                message = f"two held tensors are named {op.tensor.data}, but they differ"
                raise InputError(at_op(op, message))
    return found


def write_held(module: ModuleOp, folder: Path) -> tuple[HeldTensor, ...]:
    listed = []
    for name, op in progress.track([*held_in(module).items()]):
        offset = None
        if op.value is not None:
            with (folder / FILE).open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offset = file.tell()
                file.write(np.ascontiguousarray(op.stored()).data)
        listed.append(HeldTensor(name, buffer_of(op.result), offset))
    return tuple(listed)
