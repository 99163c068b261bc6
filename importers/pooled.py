"""The end of a model that gives one row for each text: its pooling, and any dense layers."""

from __future__ import annotations

from typing import Literal, TypeAlias

import attrs
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.dialects.model.ports import Entry
from npuc.importers.blocks import Blocks

Pooling: TypeAlias = Literal["mean", "max", "first", "last"]


@attrs.frozen
class Dense:
    path: str
    outputs: int
    bias: bool = True
    tanh: bool = False


@attrs.frozen
class Pooled:
    entry: Entry
    pooling: Pooling
    dense: tuple[Dense, ...] = ()

    def build(self, net: Blocks, hidden: SSAValue) -> SSAValue:
        x = net.pool("pooling", hidden, self.pooling)
        for layer in self.dense:
            x = net.linear(layer.path, x, layer.outputs, layer.bias)
            x = net.op(layer.path, llm.TanhOp, x) if layer.tanh else x
        return x
