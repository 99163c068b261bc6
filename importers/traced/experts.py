"""Mixtures of experts, for which transformers takes ops of our own while it is traced."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from transformers.integrations import moe
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.importers.traced.ops import translates
from npuc.importers.traced.program import EXPERTS, UntranslatableError, shape_at
from npuc.importers.traced.scope import Scope
from npuc.ir.tensors import shape_of

_LIBRARY = torch.library.Library("npuc", "DEF")
_LIBRARY.define("indexed_linear(Tensor x, Tensor weight, Tensor indices, bool flipped) -> Tensor")
_LIBRARY.define("mix(Tensor by_slot, Tensor shares) -> Tensor")


def _by_slot(x: Any, weight: Any, indices: Any, flipped: bool) -> Any:
    return x.new_empty((*indices.shape, weight.shape[1 + flipped]))


def _mixed(by_slot: Any, shares: Any) -> Any:
    return by_slot.new_empty((by_slot.shape[0], by_slot.shape[2]))


def _forward(self: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    if self.has_bias or getattr(self, "has_post_expert_norm", False):
        raise UntranslatableError(f"its experts have {'biases' if self.has_bias else 'norms'}")

    def project(x: Any, weight: Any) -> Any:
        return torch.ops.npuc.indexed_linear(x, weight, top_k_index, self.is_transposed)

    first = project(hidden_states, self.gate_up_proj if self.has_gate else self.up_proj)
    hidden = self._apply_gate(first) if self.has_gate else self.act_fn(first)
    return torch.ops.npuc.mix(project(hidden, self.down_proj), top_k_weights)


torch.library.register_fake("npuc::indexed_linear", _by_slot, lib=_LIBRARY)
torch.library.register_fake("npuc::mix", _mixed, lib=_LIBRARY)
moe.ExpertsInterface.register(EXPERTS, _forward)


def _is_by_token(node: Node, dim: int) -> bool:
    """Whether that axis is all that a token has."""
    *before, _ = shape = shape_at(node.meta["val"], 1)
    return dim % len(shape) == len(before) and set(before) == {1}


def _indices(to: Scope, node: Node) -> SSAValue:
    value = to.values.get(node)
    if not (isinstance(value, SSAValue) and isinstance(value.owner, llm.TopKOp)):
        raise UntranslatableError("its indices are not those of a topk")
    return value


@translates("topk")
def _best(
    to: Scope, x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[SSAValue]:
    if not (largest and _is_by_token(x, dim)):
        raise UntranslatableError("it chooses within groups, or among tokens")
    return [*to.net.at(to.path).results(llm.TopKOp, to.along(x, dim)[0], k=k)]


@translates("gather")
def _pick(to: Scope, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> SSAValue:
    if not _is_by_token(x, dim):
        raise UntranslatableError("it picks within groups, or among tokens")
    return to(llm.PickOp, to.along(x, dim)[0], _indices(to, index))


@translates("indexed_linear")
def _project(to: Scope, x: Node, weight: Node, indices: Node, flipped: bool) -> SSAValue:
    count, outputs, inputs = shape = shape_at(weight.meta["val"], 1)
    matrices = to.weight(weight, shape)
    if flipped:
        matrices, outputs, inputs = matrices.transpose([0, 2, 1]), inputs, outputs
    stacked = to.net.constant(to.path, matrices.reshape([-1, inputs]), count * outputs, inputs)
    rows = to.rows(x, shape_at(x.meta["val"], 1)[1:])
    return to(llm.IndexedLinearOp, rows, stacked, _indices(to, indices), experts=count)


@translates("mix")
def _mix(to: Scope, by_slot: Node, shares: Node) -> SSAValue:
    x = to.rows(by_slot, shape_at(by_slot.meta["val"], 1)[1:])
    return to(llm.MixOp, x, to.rows(shares, shape_of(x)[1:2]))


OWN_OPS = ("topk", "gather", "indexed_linear", "mix")
