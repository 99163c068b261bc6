"""`leave-room`: projections get a product of low rank, whose factors the host holds."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, f16
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.dialects.interfaces.quantization import Projection
from npuc.dialects.llm.low_rank import MOST_RANK
from npuc.dialects.model.entries import generates
from npuc.dialects.step.ops import HeldOp
from npuc.dialects.step.variants import target_of
from npuc.ir import progress
from npuc.ir.diagnostics import InputError, nearest
from npuc.ir.locations import module_path
from npuc.ir.rewriting import Build, functions, set_name
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import shape_of, tensor
from npuc.ir.weights import Weight
from npuc.passes.quant import channels, rooms
from npuc.passes.quant.constants import float_weight, require_finite
from npuc.passes.quant.ranges import Range
from npuc.passes.quant.recipes import matches
from npuc.passes.quant.reference import keep_reference
from npuc.passes.quant.rooms import Room
from npuc.passes.quant.statistics import row_energies
from npuc.targets.bundle.settings import REPORT

_CREST = 4.0  # a factor's largest element, over its root mean square
_LARGEST_CHANGE = 0.5  # of a weight's norm
_LARGEST_SHIFT = 16.0  # times the bias


@dataclass(frozen=True)
class LeaveRoom(ModulePass):
    """Leaves room for any adapter up to `rank`, in the functions that generate on `target`.

    `modules` are patterns, as for `assign-precision`. By default every projection of the checkpoint
    gets room, but the LM head. The factors are zeros until a runtime replaces them, so no result
    changes. On the NPU they have 8 bits, and can change a weight by about half of its own size.

    It records each weight's expression, by which `npuc adapt` carries an adapter through whatever
    rewrote that weight. So run it after the rewrites, and before any rounding.

    ```mlir
    %y = llm.linear %x, %w : tensor<?x16xf32>
    // is followed by
    %y.down = step.held {tensor = "npu.y.down"} : tensor<8x4x!qdq.q<u8, scale …, offset -128>>
    %y.up = step.held {tensor = "npu.y.up"} : tensor<4x16x!qdq.q<u8, scale …, offset -128>>
    %y.adapted = llm.low_rank %y, %x, %y.down, %y.up : tensor<?x16xf32>
    ```
    """

    name = "leave-room"
    rank: int = 16
    modules: tuple[str, ...] = ()
    target: Literal["npu", "cpu"] = "npu"

    def __post_init__(self) -> None:
        if not 1 <= self.rank <= MOST_RANK:
            raise ValueError(f"the rank must be from 1 to {MOST_RANK}")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        own = (f for f in functions(op) if generates(f) and target_of(f) == self.target)
        if not (chosen := [each for function in own for each in self._chosen(function)]):
            remedy = "adapters switch in a model that generates text, read from a checkpoint"
            raise InputError("no projection can be given room for an adapter", help=remedy)
        keep_reference(op)
        left: dict[str, Room] = {}
        for each in progress.track(chosen):
            name = f"{self.target}.{each.result.name_hint or module_path(each)}"
            name += f".{len(left)}" * (name in left)
            left[name] = self._leave(each, name)
        rooms.record(op, [*left.values()])
        op.attributes[REPORT + rooms.RANK] = to_attribute(self.rank)

    def _chosen(self, function: FuncOp) -> list[Projection]:
        body = [op for op in function.body.ops if isinstance(op, Projection)][:-1]
        names = {
            op: [module_path(op) or "", *_tensors_in(float_weight(op.weight))[:1]]
            for op in filter(channels.is_adjustable, body)
            if len(shape_of(op.input)) == len(shape_of(op.weight)) == 2
        }
        if not self.modules:
            return [op for op, own in names.items() if own[1:]]
        chosen = set[Projection]()
        for pattern in self.modules:
            found = {op for op, own in names.items() if any(matches(x, pattern) for x in own)}
            if not found:
                kinds = dict.fromkeys(path.rpartition(".")[2] for path, *_ in names.values())
                match = nearest(pattern, kinds)
                raise InputError(
                    f"no projection that can have an adapter matches '{pattern}'",
                    help=f"did you mean '{match}'?" if match else f"there are {', '.join(kinds)}",
                )
            chosen |= found
        return [op for op in names if op in chosen]

    def _leave(self, op: Projection, name: str) -> Room:
        weight, bias = float_weight(op.weight), float_weight(op.bias)
        assert weight is not None
        follows = not {*_tensors_in(weight)[:1]}.isdisjoint(_tensors_in(bias))
        room = Room(name, self.target, weight, bias if follows else None)
        outputs, inputs = shape_of(op.weight)
        shapes = {"down": (inputs, self.rank), "up": (self.rank, outputs), "shift": (outputs,)}
        build, uses, label = Build.after(op), list(op.result.uses), op.result.name_hint or "y"

        def held(role: str, element: Attribute) -> SSAValue:
            made = HeldOp.make(types=[tensor(shapes[role], element)], tensor=room.tensor(role))
            set_name(build.insert(made).result, f"{label}.{role}")
            return made.result

        factors = [held(*pair) for pair in self._elements(op, room).items()]
        adapted = build(llm.LowRankOp, op.result, op.input, *factors, name=f"{label}.adapted")
        for use in uses:
            use.operation.operands[use.index] = adapted
        return room

    def _elements(self, op: Projection, room: Room) -> dict[str, Attribute]:
        if self.target == "cpu":
            return dict.fromkeys(("down", "up", "shift")[: 3 if room.bias else 2], f16)
        lengths = np.sqrt(row_energies(require_finite(op, room.weight.read(), "weight")))
        # Smoothing scales a row of the change as it does that row of the weight.
        longest = max(_CREST * _LARGEST_CHANGE * math.sqrt(np.square(lengths).mean()), max(lengths))
        elements = {
            "down": factor_type(min(1, _CREST / math.sqrt(shape_of(op.weight)[1])), 8),
            "up": factor_type(float(longest) / math.sqrt(self.rank), 8),
        }
        if room.bias:
            elements["shift"] = factor_type(_LARGEST_SHIFT * np.abs(room.bias.read()).max(), 16)
        return elements


def factor_type(peak: float, bits: int) -> Attribute:
    return Range(-float(peak), float(peak)).element(bits, centred=True)


def _tensors_in(weight: Weight | None) -> list[str]:
    """The checkpoint's tensors that it reads. A matrix comes before those that scale it."""
    parts = weight.walk() if weight else ()
    return [str(part.arguments[1]) for part in parts if part.function == "stored"]
