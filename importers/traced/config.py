"""A traced model as a `ModelConfig`, which is planned, shortened and adapted as a family's is."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

import attrs
import numpy as np
import torch
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.importers.blocks import Blocks
from npuc.importers.config import ModelConfig
from npuc.importers.pooled import Dense, Pooling
from npuc.importers.traced.known import DERIVED, PARAMETER
from npuc.importers.traced.program import export
from npuc.importers.traced.running import Task
from npuc.importers.traced.translation import KNOWN_OPS, Translated, translate
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.graphs import producers
from npuc.ir.locations import module_path
from npuc.ir.rewriting import returned
from npuc.ir.tensors import Shape, shape_of
from npuc.ir.weights import Weight, from_array

_LONGEST_TEXT = 131_072
_LENGTH_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "seq_length")
_LAYER = re.compile(r"(.*?)\.(\d+)(?:\.|$)")
_IN_TEXTS = ("bos", "eos", "sep", "cls", "unk", "decoder_start")


@attrs.frozen(kw_only=True)
class TracedConfig(ModelConfig):
    """With fewer `layers` than were traced, it leaves out the later ones."""

    model: Any = attrs.field(repr=False, eq=False)
    """The PyTorch module. Its own weights are never read."""
    traced: Translated = attrs.field(repr=False, eq=False)
    task: Task
    is_encoder: bool  # type: ignore[misc]
    EMBEDDING: str  # type: ignore[misc]

    @property
    def telling_layers(self) -> int:
        kinds = [
            [(op.name, {**op.attributes, "layer": None}) for op in ops if op.operands]
            for ops in layers_of(self.traced.function).values()
        ]
        # The first layer may also hold what all of them share.
        return 1 + max((kinds.index(kind) for kind in kinds), default=0)

    def unbuilt_window(self, function: FuncOp) -> int | None:
        return self.traced.limit

    def shapes_with_head(self) -> dict[str, Shape]:
        return attrs.evolve(self, tied=False).tensor_shapes()

    def classifier(self, labels: int) -> tuple[Pooling, tuple[Dense, ...]]:
        return ("first", ()) if self.task is Task.SCORE else super().classifier(labels)

    def hidden(self, net: Blocks) -> SSAValue:
        return self.build(net)

    def build(self, net: Blocks) -> SSAValue:
        function = self.traced.function
        given = zip(function.args, (net.tokens, net.positions, net.token_types), strict=True)
        copies: dict[SSAValue, SSAValue] = {old: new for old, new in given if new}
        ends = [ops[-1].results[0] for ops in layers_of(function).values()]
        skipped: dict[SSAValue, SSAValue] = (
            {ends[-1]: ends[self.layers - 1]} if self.layers < len(ends) else {}
        )
        for op in _needed(returned(function), skipped):
            copies |= {old: copies[new] for old, new in skipped.items() if new in copies}
            copy = net.at(module_path(op) or "").insert(op.clone(copies))
            if isinstance(copy, llm.WeightOp):
                copy.value = llm.WeightAttr(self._filled(copy.weight, net))
        return copies[returned(function).operands[0]]

    def _filled(self, weight: Any, net: Blocks) -> Any:
        if not isinstance(weight, Weight):
            return weight
        arguments: Any = weight.arguments
        if weight.function == PARAMETER:
            return net.weight(arguments[0], *arguments[1])
        if weight.function != DERIVED:
            return Weight(weight.function, tuple(self._filled(each, net) for each in arguments))
        derived = self.traced.derived[arguments[0]]
        given = {name: net.weight(name, *shape) for name, shape in derived.shapes.items()}
        if all(each.function == "full" for each in given.values()):
            return Weight("full", (arguments[1], 0.0))
        return from_array(derived.compute(given))


def trace(model: Any, task: Task, is_encoder: bool = False) -> TracedConfig:
    settings = model.config.get_text_config()
    stated = (getattr(settings, key, None) for key in _LENGTH_KEYS)
    longest = next((each for each in stated if isinstance(each, int) and each > 0), _LONGEST_TEXT)
    types = getattr(settings, "type_vocab_size", 0) if task is Task.SCORE else 0
    with progress.stage("trace"):
        program = export(model, task, KNOWN_OPS, takes_types=types > 1)
        traced = translate(program, min(longest, _LONGEST_TEXT), usual_tokens(model), task)
    function = traced.function
    embedding = next(op for op in function.body.ops if function.args[0] in op.operands)
    table = llm.weight_of(embedding.operands[0])
    names = (
        [part.arguments[0] for part in table.walk() if part.function == PARAMETER] if table else []
    )
    head, outputs = model.get_output_embeddings(), shape_of(returned(function).operands[0])[-1]
    return TracedConfig(
        family=model.config.model_type,
        layers=max(1, len(layers_of(function))),
        width=shape_of(embedding.results[0])[-1],
        vocabulary=outputs if task is Task.GENERATE else shape_of(embedding.operands[0])[0],
        token_types=types,
        task=task,
        is_encoder=is_encoder,
        longest_context=min(longest, traced.limit or longest),
        tied=bool(names) and getattr(head, "weight", None) is model.get_parameter(names[0]),
        model=model,
        traced=traced,
        EMBEDDING=str(names[0]) if names else "",
    )


def usual_tokens(model: Any) -> Array:
    """All but those that only pad a batch, or hold the place of an image or a sound."""
    ids: dict[bool, set[int]] = {True: set(), False: set()}
    for config in (model.config, model.config.get_text_config()):
        for key, value in vars(config).items():
            if key.endswith(("_token_id", "_token_index")):
                listed = value if isinstance(value, list | tuple) else [value]
                ids[key.startswith(_IN_TEXTS)].update(x for x in listed if isinstance(x, int))
    tables = (len(x.weight) for x in model.modules() if isinstance(x, torch.nn.Embedding))
    count = getattr(model.config.get_text_config(), "vocab_size", None) or next(tables, 1)
    return np.setdiff1d(np.arange(count), [*ids[False] - ids[True]])


def layers_of(function: FuncOp) -> dict[str, list[Operation]]:
    """The ops of each numbered module of the list that has the most, by the module's path.

    There are none unless they run in turn, and each ends in a value like the last one's.
    """
    lists: dict[str, dict[str, list[Operation]]] = defaultdict(lambda: defaultdict(list))
    for op in function.body.ops:
        if numbered := _LAYER.match(module_path(op) or ""):
            lists[numbered[1]][f"{numbered[1]}.{numbered[2]}"].append(op)
    layers = max(lists.values(), key=lambda each: sum(map(len, each.values())), default={})
    ops = [op for own in layers.values() for op in own]
    members = set(ops)
    in_turn = ops == [op for op in function.body.ops if op in members]
    is_stack = in_turn and len({own[-1].results[0].type for own in layers.values()}) == 1
    return dict(layers) if is_stack else {}


def _needed(end: ReturnOp, skipped: dict[SSAValue, SSAValue]) -> list[Operation]:
    assert end.parent is not None
    needed = set(producers(end))
    for op in reversed(end.parent.ops):
        if op in needed:
            owners = (skipped.get(operand, operand).owner for operand in op.operands)
            needed.update(owner for owner in owners if isinstance(owner, Operation))
    return [op for op in end.parent.ops if op in needed]
