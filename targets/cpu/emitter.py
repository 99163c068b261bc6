"""The CPU's `Emitter`: a table of kernel calls, and the weights that they read."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from npuc.ir import progress
from npuc.targets.bundle.binaries import BinaryJob
from npuc.targets.bundle.manifest import Manifest
from npuc.targets.cpu import folder
from npuc.targets.cpu.table import Table


def check(module: ModuleOp, graphs: Sequence[FuncOp]) -> None:
    """The table names any op that it cannot hold."""


def add_to(
    module: ModuleOp, functions: Sequence[FuncOp], bundle: Path, manifest: Manifest
) -> tuple[Manifest, Sequence[BinaryJob]]:
    return attrs.evolve(manifest, cpu=emit(functions, bundle)), ()


def emit(functions: Sequence[FuncOp], bundle: Path) -> dict[str, Any]:
    """Write the bundle's `cpu` folder, and return what its manifest should say of it."""
    table = Table(functions)
    (bundle / folder.NAME).mkdir()
    (bundle / folder.TABLE).write_text(table.text(), encoding="ascii")
    with (bundle / folder.WEIGHTS).open("wb") as file, progress.stage("pack the CPU's weights"):
        table.weights.write(file)
    return {"weight_bytes": table.weights.size, "formats": table.weights.formats}
