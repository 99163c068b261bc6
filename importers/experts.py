"""A mixture of experts in the place of a decoder's MLP."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, Literal

import attrs
import numpy as np
from xdsl.ir import SSAValue

from npuc.dialects import blocks, llm
from npuc.importers import config
from npuc.importers.blocks import Blocks
from npuc.importers.settings import Settings
from npuc.ir.tensors import shape_of
from npuc.ir.weights import Weight, concat, from_array

MOST_EXPERTS = 1024
COUNT_KEYS = ("num_local_experts", "num_experts")
"""transformers takes either for the other."""
_ROLES = ("gate_proj", "up_proj", "down_proj")
_JOINED = "gate_up_proj"
_LEAST_SUM = 1e-6


@attrs.frozen(kw_only=True)
class Experts:
    """SwiGLU MLPs of one `width`, of which a router takes the `chosen` best for each token."""

    count: int
    chosen: int
    width: int
    dense_layers: frozenset[int] = frozenset()
    """Those that have the usual MLP instead."""
    shared_width: int = 0
    """Of one more expert that every token takes, through a gate of its own."""
    shared_gate_rows: tuple[int, ...] = (1,)
    """The axes of that gate's weight before its last. Some GGUF files have none."""
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    """Whether the chosen experts' scores are divided by their sum, to give their shares."""
    is_biased: bool = False
    """Whether a bias is added to the sigmoids, for the choice alone."""
    scale: float = 1.0
    block: str = "mlp"
    router: str = "gate"
    names: tuple[str, str, str] = _ROLES
    """Of an expert's gate, up and down projections, where each has a tensor of its own."""
    stored: Literal["apart", "joined", "stacked"] = "apart"
    """A tensor for each expert's projection; `gate_up_proj` and `down_proj`, each with an axis of
    experts; or three such tensors, as in GGUF."""

    @staticmethod
    def read(settings: Settings, width: str, usual_count: int, **others: Any) -> Experts:
        """From `config.json`, in which `width` is the key for theirs."""
        key = next((each for each in COUNT_KEYS if settings.get(each) is not None), COUNT_KEYS[0])
        count = settings.count(key, MOST_EXPERTS, usual_count)
        for each in ("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"):
            settings.get(each)  # they matter only in training
        return Experts(
            count=count,
            chosen=chosen_count(settings, "num_experts_per_tok", count),
            width=settings.count(width, config.WIDEST_MLP),
            **others,
        )

    def as_stored(self, names: Container[str], layers: int) -> Experts:
        """As a checkpoint with these tensors holds them."""
        joined = (f"model.layers.{at}.{self.block}.experts.{_JOINED}" for at in range(layers))
        return attrs.evolve(self, stored="joined") if any(x in names for x in joined) else self

    def build(self, net: Blocks, layer: str, x: SSAValue) -> SSAValue:
        """The block's result, in the layer at that path."""
        path, width = f"{layer}.{self.block}", shape_of(x)[-1]
        shares, indices = self._route(net, path, x)

        def project(role: int, y: SSAValue, outputs: int) -> SSAValue:
            module, inputs = f"{path}.experts.{_ROLES[role]}", shape_of(y)[-1]
            weight = self._weight(net, f"{path}.experts", role, outputs, inputs)
            matrix = net.constant(module, weight, self.count * outputs, inputs)
            return net.op(module, llm.IndexedLinearOp, y, matrix, indices, experts=self.count)

        gate, up = (project(role, x, self.width) for role in (0, 1))
        gated = net.op(f"{path}.experts", llm.SwiGluOp, gate, up)
        y = net.op(f"{path}.experts", llm.MixOp, project(2, gated, width), shares)
        return net.add(path, y, self._shared(net, path, x)) if self.shared_width else y

    def _route(self, net: Blocks, block: str, x: SSAValue) -> tuple[SSAValue, SSAValue]:
        path = f"{block}.{self.router}"
        logits = net.linear(path, x, self.count)

        def best(scores: SSAValue) -> tuple[SSAValue, SSAValue]:
            values, indices = net.at(path).results(llm.TopKOp, scores, k=self.chosen)
            return values, indices

        if self.scores == "softmax":
            # A softmax of the best alone is theirs among all, normalized.
            scores = logits if self.normalize else net.op(path, llm.SoftmaxOp, logits, axis=1)
            shares, indices = best(scores)
            shares = net.op(path, llm.SoftmaxOp, shares, axis=1) if self.normalize else shares
            return net.times(path, shares, self.scale), indices
        scores = net.op(path, llm.SigmoidOp, logits)
        if self.is_biased:
            bias = net.constant(path, net.weight(f"{block}.expert_bias", self.count), self.count)
            _, indices = best(net.add(path, scores, bias))
            shares = net.op(path, llm.PickOp, scores, indices)
        else:
            shares, indices = best(scores)
        if self.normalize:
            least = net.constant(path, from_array(np.array(_LEAST_SUM, np.float32)))
            total = net.add(path, net.op(path, llm.SumOp, shares, axis=1), least)
            shares = net.op(path, llm.DivOp, shares, total)
        return net.times(path, shares, self.scale), indices

    def _weight(self, net: Blocks, path: str, role: int, outputs: int, inputs: int) -> Weight:
        """One projection of every expert, as one matrix."""
        if self.stored == "apart":
            names = (f"{path}.{at}.{self.names[role]}.weight" for at in range(self.count))
            return concat([net.weight(name, outputs, inputs) for name in names], 0)
        is_joined = self.stored == "joined" and role < 2
        name, rows = (_JOINED, 2 * outputs) if is_joined else (_ROLES[role], outputs)
        weight = net.weight(f"{path}.{name}", self.count, rows, inputs)
        weight = weight if blocks.blocks_of(weight) else weight.reshape([-1, inputs])
        if not is_joined:
            return weight
        own = np.arange(self.count * rows).reshape(self.count, 2, outputs)[:, role]
        return blocks.taken_rows(weight, own.ravel().tolist())

    def _shared(self, net: Blocks, block: str, x: SSAValue) -> SSAValue:
        path, opening = f"{block}.shared_expert", f"{block}.shared_expert_gate"
        width = shape_of(x)[-1]
        gate, up = (net.linear(f"{path}.{role}", x, self.shared_width) for role in _ROLES[:2])
        y = net.linear(f"{path}.down_proj", net.op(path, llm.SwiGluOp, gate, up), width)
        row = net.weight(f"{opening}.weight", *self.shared_gate_rows, width).reshape([1, width])
        opened = net.op(opening, llm.LinearOp, x, net.constant(opening, row, 1, width))
        return net.op(block, llm.MulOp, y, net.op(opening, llm.SigmoidOp, opened))


def chosen_count(settings: Settings, key: str, experts: int) -> int:
    if (chosen := settings.count(key, MOST_EXPERTS)) > experts:
        raise settings.wrong(key, f"is more than the model's {experts} experts")
    return chosen
