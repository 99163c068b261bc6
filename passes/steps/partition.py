"""`partition`: each op goes to the NPU or to the CPU, with its reason."""

from dataclasses import dataclass

import attrs
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from npuc.dialects.interfaces.structure import Product
from npuc.dialects.llm.mixtures import mixtures_in
from npuc.dialects.step.variants import TARGET, target_of
from npuc.ir import remarks
from npuc.ir.diagnostics import Diagnostic, InputError, RefusalError
from npuc.ir.locations import at_op
from npuc.ir.ops import is_index
from npuc.ir.rewriting import functions
from npuc.ir.syntax import to_python
from npuc.passes.steps import placement_costs
from npuc.passes.steps.marks import WHY, place, placeable_ops
from npuc.passes.steps.pins import Pin, parse_pin
from npuc.targets.parts import NAMES
from npuc.targets.target import Target, cpu, npu


@dataclass(frozen=True)
class PartitionPass(ModulePass):
    """Gives each op a `target`, and a `why` that says what decided it.

    The first of these that applies decides:

    1. a `pin`, such as `rms_norm=cpu` or `layers.3.mlp=cpu`; of several, the last;
    2. a `target` that the op has already;
    3. the NPU's rules for `soc`: an op that they refuse goes to the CPU with a warning, or stops
       the pass under `strict`. One that they only guess against goes too, but stays if it must;
    4. projections and attention stay on the NPU, as does an op that the CPU cannot run. A
       mixture's experts go wherever one of their ops has to;
    5. the least total cost, in which each tensor that crosses is counted once.

    A function's own `why` stands for the ops that have none: if all is for the NPU, no op is
    marked. `outline` then makes the regions into functions.

    ```mlir
    %y = llm.sigmoid %x : tensor<4x8xf32>
    // becomes, with pin=sigmoid=cpu
    %y = llm.sigmoid %x {target = "cpu", why = "pinned by sigmoid=cpu"} : tensor<4x8xf32>
    ```
    """

    name = "partition"

    soc: str | None = None
    pin: tuple[str, ...] = ()
    strict: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        pins = [parse_pin(text) for text in self.pin]
        ops = {f: placeable_ops(f) for f in functions(op) if target_of(f) != "cpu"}
        for pin in pins:
            pin.check_matches_any([each for group in ops.values() for each in group])
        placer = _Placer(pins, npu(self.soc), cpu(), self.strict)
        decisions = {function: placer.decide(group) for function, group in ops.items()}
        if stops := placer.impossible + (placer.refused if self.strict else []):
            raise RefusalError(*_by_cause(stops))
        for cause in _by_cause(placer.refused):
            remedy = "--strict stops here instead; --pin KIND=cpu accepts it without a warning"
            message = f"{cause.message}; it will run on the CPU"
            remarks.report(
                attrs.evolve(cause, message=message, severity="warning", help=(*cause.help, remedy))
            )
        for function, decided in decisions.items():
            _apply(function, ops[function], decided)


@attrs.define
class _Placer:
    pins: list[Pin]
    npu: Target
    cpu: Target
    strict: bool
    refused: list[Diagnostic] = attrs.Factory(list)
    impossible: list[Diagnostic] = attrs.Factory(list)

    def decide(self, ops: list[Operation]) -> dict[Operation, tuple[str, str]]:
        """The target and the reason of each op that the cost has no say over."""
        decided: dict[Operation, tuple[str, str]] = {}
        for op in ops:
            decision = self._decide(op)
            # The CPU holds indices as floats, so they cannot cross to it or from it.
            makers = [x.owner for x in op.operands if is_index(x)]
            if not decision and makers and isinstance(makers[0], Operation):
                decision = decided[makers[0]][0], "it reads indices that are made there"
            if not decision and any(map(is_index, op.results)):
                decision = "npu", "it gives indices, which do not cross"
            if decision:
                decided[op] = decision
        for mixture in mixtures_in(ops):
            has_left = any(decided.get(op, ("npu",))[0] == "cpu" for op in mixture.ops)
            target = "cpu" if has_left else "npu"
            for op in mixture.ops:
                if decided.get(op, ("",))[0] != target:
                    decided[op] = target, "the ops of a mixture of experts stay together"
        return decided

    def _decide(self, op: Operation) -> tuple[str, str] | None:
        demand, by_cpu = self._demand(op), self.cpu.refusal(op)
        not_on_cpu = by_cpu and by_cpu.message
        if demand and demand[0] == "cpu":
            if not_on_cpu:
                self.impossible.append(at_op(op, f"{op.name} is {demand[1]}, but {not_on_cpu}"))
            return demand
        refusal = self.npu.refusal(op)
        is_guess = refusal is not None and refusal.severity == "warning"
        if refusal and not (is_guess and (self.strict or demand or not_on_cpu)):
            cause = at_op(op, f"{self.npu} {'may not' if is_guess else 'cannot'} run {op.name}")
            cause = attrs.evolve(
                cause, code=refusal.code, notes=(refusal.message, *refusal.notes), help=refusal.help
            )
            if obstacle := f"it is {demand[1]}" if demand else not_on_cpu:
                self.impossible.append(
                    attrs.evolve(cause, message=f"{cause.message}, and {obstacle}")
                )
            else:
                self.refused.append(cause)
            return "cpu", f"the NPU {'may refuse' if is_guess else 'refuses'} it: {refusal.message}"
        if demand or not_on_cpu:
            return demand or ("npu", str(not_on_cpu))
        # They are what the NPU is for. Were they free to move, a one-row step would all leave it.
        return ("npu", "the mode keeps products on the NPU") if isinstance(op, Product) else None

    def _demand(self, op: Operation) -> tuple[str, str] | None:
        if pin := next((pin for pin in reversed(self.pins) if pin.matches(op)), None):
            return pin.target, f"pinned by {pin}"
        if TARGET not in op.attributes:
            return None
        if target_of(op) not in NAMES:
            raise InputError(at_op(op, 'a target must be "cpu" or "npu"'))
        return target_of(op), str(to_python(op.attributes.get(WHY)) or "marked so in the IR")


def _by_cause(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    """One for each cause, however many layers and steps share it."""
    places: dict[Diagnostic, dict[str | None, Diagnostic]] = {}
    for each in diagnostics:
        cause = attrs.evolve(each, place=None, excerpt=None)
        places.setdefault(cause, {}).setdefault(each.place, each)
    return [
        attrs.evolve(first, place=f"{first.place}, and {len(others)} more") if others else first
        for first, *others in (group.values() for group in places.values())
    ]


def _apply(
    function: FuncOp, ops: list[Operation], decided: dict[Operation, tuple[str, str]]
) -> None:
    if all(target == "npu" for target, _ in decided.values()):
        function.attributes[WHY] = StringAttr("the NPU can run every op, so nothing crosses")
        return
    function.attributes[WHY] = StringAttr("nothing moves it from the NPU")
    targets = placement_costs.cheapest_targets(
        ops, {op: target for op, (target, _) in decided.items()}
    )
    for op, target in targets.items():
        if op in decided:
            place(op, *decided[op])
        elif target == "cpu":
            place(op, target, "beside its neighbours on the CPU, less has to cross")
        else:
            place(op, target, "it is faster on the NPU, crossings counted")
