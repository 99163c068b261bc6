"""Copies the IR's step functions into the plain programs of a manifest."""

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import SSAValue

from npuc.dialects.model.entries import entries
from npuc.dialects.model.ports import Added, Entry, Features, Place, Port
from npuc.dialects.step import ops as step
from npuc.dialects.step.program import Instruction, Program
from npuc.dialects.step.variants import (
    Variant,
    caches,
    constant_bytes,
    most_past,
    target_of,
    variant_of,
)
from npuc.ir.diagnostics import InputError
from npuc.ir.locations import at_op
from npuc.targets.bundle.settings import DRAFT
from npuc.targets.bundle.step_costs import step_costs
from npuc.targets.bundle.unread import unread_bytes


def step_programs(module: ModuleOp) -> tuple[Program, ...]:
    return tuple(
        program
        for entry, functions in entries(module).items()
        for program in _programs_of(entry, functions, module)
    )


def _programs_of(entry: Entry, functions: list[FuncOp], module: ModuleOp) -> tuple[Program, ...]:
    steps = {f: _program(entry, f, variant) for f in functions if (variant := variant_of(f))}
    buffers = [op.describe() for op in caches(module) if entry.generates and not op.lifetime]
    # A target's steps differ only in their shapes, so one figure for its weights prices them all.
    weights = {program.target: _weight_bytes(function) for function, program in steps.items()}
    is_draft = DRAFT in module.attributes

    def priced(function: FuncOp, program: Program) -> Program:
        graphs = (op.graph for op in function.body.ops if isinstance(op, step.CallOp))
        unread = unread_bytes([op for graph in graphs for op in graph.body.ops], program.rows)
        costs = step_costs(program, buffers, weights[program.target], is_draft, unread)
        return attrs.evolve(program, costs=costs)

    return tuple(map(priced, steps, steps.values()))


def _weight_bytes(function: FuncOp) -> int:
    return sum(constant_bytes(op.graph) for op in function.body.ops if isinstance(op, step.CallOp))


def _at_port(port: Port, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Instruction:
    match port:
        case Added():
            return Instruction(port.kind, inputs, outputs, {"part": port.part})
        case Place():
            return Instruction(port.kind, inputs, outputs, {"of": port.of})
    return Instruction(Features.kind if isinstance(port, Features) else port.kind, inputs, outputs)


def _program(entry: Entry, function: FuncOp, variant: Variant) -> Program:
    numbers: dict[SSAValue, int] = {value: index for index, value in enumerate(function.args)}
    instructions = [_at_port(port, (), (at,)) for at, port in enumerate(entry.inputs)]
    for op in function.body.ops:
        inputs = tuple(numbers[operand] for operand in op.operands)
        outputs = tuple(numbers.setdefault(result, len(numbers)) for result in op.results)
        if isinstance(op, ReturnOp):
            instructions += [_at_port(p, (inputs[at],), ()) for at, p in enumerate(entry.outputs)]
        elif isinstance(op, step.HostOp):
            name = op.name.removeprefix("step.")
            instructions.append(Instruction(name, inputs, outputs, op.instruction_options()))
        else:
            raise InputError(at_op(op, f"{op.name} is still in a step: run `outline` first"))
    calls = (op for op in function.body.ops if isinstance(op, step.CallOp))
    return Program(
        name=function.sym_name.data,
        kind=variant.kind,
        rows=variant.rows,
        past=most_past(function),
        context=variant.context,
        target="npu" if any(target_of(call.graph) == "npu" for call in calls) else "cpu",
        buffers=tuple(step.buffer_of(value) for value in numbers),
        instructions=tuple(instructions),
        entry=entry.name,
    )
