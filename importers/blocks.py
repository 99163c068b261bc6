"""The blocks that families build their models from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs
import numpy as np
from xdsl.dialects.builtin import i32
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, SSAValue

from npuc.dialects import blocks, llm
from npuc.dialects.model import ports
from npuc.dialects.model.entries import declare
from npuc.dialects.model.ports import GENERATE, Entry
from npuc.dialects.step.ops import PoolOp, RopeTableOp
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.locations import module_location
from npuc.ir.ops import TensorOp
from npuc.ir.rewriting import Build, erase_unused, set_name
from npuc.ir.tensors import OPEN, Shape, shape_of, tensor
from npuc.ir.weights import Weight, from_array


class Blocks:
    """Writes one entry's function, with its rows open. By default that is `generate`.

    A `path` names a module, as in `model.layers.3.mlp.up_proj`. The module's tensors are
    `PATH.weight` and `PATH.bias`, and reports, pins and recipes know its ops by that name.
    """

    def __init__(self, weights: Mapping[str, Weight] | None, entry: Entry = GENERATE) -> None:
        """With no `weights` it builds on placeholders, which is enough to learn their `shapes`."""
        self._weights, self._entry = weights, entry
        self.shapes: dict[str, Shape] = {}
        """The checkpoint's tensors that have been asked for."""
        types = [*map(_type_of, entry.inputs)]
        self._function = FuncOp("forward" if entry.generates else entry.name, (types, []))
        self._inputs = dict(zip(map(type, entry.inputs), self._function.args, strict=True))
        for port, argument in zip(entry.inputs, self._function.args, strict=True):
            argument.name_hint = port.kind
        self.tokens = self.features = self._function.args[0]
        """The first input, by either name."""
        self.token_types = self._inputs.get(ports.TokenTypes)

    @property
    def positions(self) -> SSAValue:
        if ports.Positions not in self._inputs:
            raise InputError(f"the entry {self._entry.name} has no port for positions")
        return self._inputs[ports.Positions]

    def state(self, port: ports.State, heads: int, size: int) -> SSAValue:
        """One more input: the keys or the values that another entry gives by this port."""
        return self._input(port, tensor([OPEN, heads, size]), port.name)

    def added(self, width: int, part: int = 0) -> SSAValue:
        """One more input: what another entry has made of the images, and zeros elsewhere."""
        port = ports.Added(width=width, part=part)
        return self._input(port, _type_of(port), f"image_rows.part{part}")

    def place(self, of: Literal["y", "x", "ahead"]) -> SSAValue:
        """One more input, as `ports.Place` describes it."""
        port = ports.Place(of=of, open=self._entry.first.open)
        return self._input(port, _type_of(port), f"place.{of}")

    def _input(self, port: ports.Input, type_: Attribute, name: str) -> SSAValue:
        block, known = self._function.body.block, self._entry.inputs
        if port in known:
            return block.args[known.index(port)]
        self._entry = attrs.evolve(self._entry, inputs=(*known, port))
        set_name(value := block.insert_arg(type_, len(block.args)), name)
        return value

    def returning(self, *outputs: SSAValue) -> FuncOp:
        """The function, with a value for each of the entry's output ports."""
        self._function.body.block.add_op(ReturnOp(*outputs))
        self._function.update_function_type()
        declare(self._function, self._entry)
        erase_unused(self._function)
        return self._function

    def at(self, path: str) -> Build:
        build = Build.at_end(self._function.body.block)
        build.location = module_location(path)
        return build

    def op(self, path: str, kind: type[TensorOp], *operands: SSAValue, **options: Any) -> SSAValue:
        return self.at(path)(kind, *operands, **options)

    def weight(self, name: str, *shape: int) -> Weight:
        """A tensor of the checkpoint, which must have this shape."""
        self.shapes[name] = shape
        return Weight("full", (shape, 0.0)) if self._weights is None else self._weights[name]

    def constant(self, path: str, weight: Weight, *shape: int) -> SSAValue:
        """For a weight that a family has rearranged, or made itself."""
        return llm.constant(self.at(path), weight, shape)

    def parameters(self, path: str, *shape: int, bias: bool = False) -> list[SSAValue]:
        """The module's weight, of this shape, and perhaps its bias."""
        shapes = {"weight": shape, **({"bias": shape[:1]} if bias else {})}
        return [
            self.constant(path, self.weight(f"{path}.{role}", *sizes), *sizes)
            for role, sizes in shapes.items()
        ]

    def embedding(self, path: str, indices: SSAValue, rows: int, width: int) -> SSAValue:
        return self.op(path, llm.EmbeddingOp, *self.parameters(path, rows, width), indices)

    def linear(self, path: str, x: SSAValue, outputs: int, bias: bool = False) -> SSAValue:
        parameters = self.parameters(path, outputs, shape_of(x)[-1], bias=bias)
        return self.op(path, llm.LinearOp, x, *parameters)

    def gelu_mlp(
        self,
        paths: Sequence[str],
        x: SSAValue,
        width: int,
        outputs: int,
        approximate: str | None = None,
        bias: bool = True,
    ) -> SSAValue:
        """Two projections, with a GELU of this width between them."""
        first, second = paths
        wide = self.op(
            first, llm.GeluOp, self.linear(first, x, width, bias), approximate=approximate
        )
        return self.linear(second, wide, outputs, bias)

    def part(self, path: str, name: str, shape: Shape, axis: int, run: range) -> SSAValue:
        """Some rows or columns of a matrix that the checkpoint holds joined with others."""
        weight = blocks.sliced(self.weight(name, *shape), axis, run.start, run.stop)
        return self.constant(path, weight, *shape[:axis], len(run), *shape[axis + 1 :])

    def rms_norm(self, path: str, x: SSAValue, epsilon: float, offset: float = 0) -> SSAValue:
        """It multiplies by `offset` plus its weight."""
        weight = self.weight(f"{path}.weight", width := shape_of(x)[-1])
        gain = self.constant(path, weight + float(offset) if offset else weight, width)
        return self.op(path, llm.RmsNormOp, x, gain, epsilon=float(epsilon))

    def layer_norm(self, path: str, x: SSAValue, epsilon: float, bias: bool = True) -> SSAValue:
        affine = self.parameters(path, shape_of(x)[-1], bias=bias)
        return self.op(path, llm.LayerNormOp, x, *affine, epsilon=float(epsilon))

    def add(self, path: str, left: SSAValue, right: SSAValue) -> SSAValue:
        return self.op(path, llm.AddOp, left, right)

    def times(self, path: str, x: SSAValue, factor: float) -> SSAValue:
        if factor == 1:
            return x
        constant = self.constant(path, from_array(np.array(factor, np.float32)))
        return self.op(path, llm.MulOp, x, constant)

    def scale_channels(self, x: SSAValue, factors: Array) -> None:
        """Multiply the last axis of `x`, within the projection or the norm that made it."""
        op = x.owner
        if isinstance(op, llm.ReshapeOp):
            self.scale_channels(op.input, np.resize(factors, shape_of(op.input)[-1]))
            return
        assert isinstance(op, llm.LinearOp | llm.RmsNormOp)
        for constant in op.operands[1:]:
            column = np.asarray(factors, np.float32).reshape(
                -1, *[1] * (len(shape_of(constant)) - 1)
            )
            _set(constant, _weight(constant) * from_array(column))

    def shift_channels(self, x: SSAValue, shift: Weight) -> None:
        """Add to the last axis of `x`, within the projection that made it."""
        op = x.owner
        assert isinstance(op, llm.LinearOp)
        if op.bias is None:
            op.operands = [*op.operands, llm.constant(Build.before(op), shift, shape_of(x)[-1:])]
        else:
            _set(op.bias, _weight(op.bias) + shift)

    def reorder_channels(self, x: SSAValue, order: Sequence[int]) -> None:
        """Permute the last axis of `x`, within the projection and the norm that made it."""
        op = x.owner
        if isinstance(op, llm.ReshapeOp):
            starts = range(0, shape_of(op.input)[-1], len(order))
            self.reorder_channels(op.input, [start + at for start in starts for at in order])
            return
        assert isinstance(op, llm.LinearOp | llm.RmsNormOp)
        for constant in op.operands[1:]:
            _set(constant, blocks.taken_rows(_weight(constant), order))
        if isinstance(op, llm.RmsNormOp):
            self.reorder_channels(op.input, order)

    def rope_table(
        self, path: str, frequencies: Sequence[float], along: Sequence[SSAValue] = ()
    ) -> Sequence[SSAValue]:
        """The cosines and the sines that `llm.rope` takes.

        `along` gives each frequency its own list of positions.
        """
        half, lists = tensor([OPEN, len(frequencies)]), [*dict.fromkeys(along or [self.positions])]
        axes = {"axes": [*map(lists.index, along)]} if lists[1:] else {}
        table = RopeTableOp.make(*lists, types=[half, half], frequencies=frequencies, **axes)
        return self.at(path).insert(table).results

    def heads(self, path: str, x: SSAValue, count: int) -> SSAValue:
        """`[rows, count × size]` as `[rows, count, size]`."""
        return self.op(path, llm.ReshapeOp, x, shape=[OPEN, count, shape_of(x)[-1] // count])

    def attention(self, path: str, layer: int, *heads: SSAValue, **options: Any) -> SSAValue:
        """From the heads of queries, keys and values to `[rows, heads × size]`."""
        mixed = self.op(path, llm.AttentionOp, *heads, layer=layer, **options)
        _, count, size = shape_of(mixed)
        return self.op(path, llm.ReshapeOp, mixed, shape=[OPEN, count * size])

    def pool(self, path: str, x: SSAValue, mode: str) -> SSAValue:
        """A row for each text: the "mean" or the "max" of its rows, or its "first" or "last"."""
        return self.at(path).insert(PoolOp.make(x, types=[x.type], mode=mode)).result

    def convolved(
        self, path: str, x: SSAValue, taps: Weight, count: int, **options: Any
    ) -> SSAValue:
        """Each channel over its last `count` rows. The options are `llm.causal_conv`'s."""
        shape = shape_of(x)[-1], count
        constant = self.constant(path, taps.reshape(shape), *shape)
        return self.op(path, llm.CausalConvOp, x, constant, **options)


def _type_of(port: ports.Input) -> Attribute:
    if isinstance(port, ports.Features | ports.Added):
        return tensor([OPEN, port.width])
    return tensor([OPEN], i32)


def _weight(constant: SSAValue) -> Weight:
    assert isinstance(constant.owner, llm.WeightOp)
    return constant.owner.weight


def _set(constant: SSAValue, weight: Weight) -> None:
    assert isinstance(constant.owner, llm.WeightOp)
    constant.owner.value = llm.WeightAttr(weight)
