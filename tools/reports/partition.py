"""What runs where in each step of a model, why, and what crosses between CPU and NPU."""

from __future__ import annotations

from pathlib import Path

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import cpu
from npuc.dialects.step import ops as step
from npuc.dialects.step.variants import io_names, target_of
from npuc.importers.model import import_model
from npuc.ir import registry
from npuc.ir.diagnostics import InputError
from npuc.ir.graphs import users
from npuc.ir.locations import source_of
from npuc.ir.pipeline import parse_pipeline, pass_text
from npuc.ir.rewriting import functions
from npuc.ir.tensors import size_in_bytes
from npuc.ir.text import load_module
from npuc.passes.steps.marks import WHY, placeable_ops, reason_for
from npuc.targets.bundle.manifest import IR_FILE, Bundle, is_bundle
from npuc.tools.compiling.compile import Request
from npuc.tools.compiling.staging import content_key, run_cached

_UNEXPLAINED = "no pass gave a reason"


@attrs.frozen
class PlacedOp:
    op: str
    source: str | None
    why: str


@attrs.frozen
class Region:
    """One call of an NPU graph or a CPU function."""

    graph: str
    target: str
    ops: tuple[PlacedOp, ...]


@attrs.frozen
class Flow:
    """A tensor that one region writes and a later one reads. Regions are given by number."""

    tensor: str
    bytes: int
    source: int
    reader: int
    crosses: bool


@attrs.frozen
class StepPartition:
    name: str
    regions: tuple[Region, ...]
    flows: tuple[Flow, ...]

    @property
    def crossings(self) -> list[Flow]:
        """Each tensor that goes between CPU and NPU, once."""
        return list({(f.source, f.tensor): f for f in self.flows if f.crosses}.values())


def partition_of(model: str | Path, **flags: object) -> list[StepPartition]:
    """The steps of a bundle, or of a model or IR as these options of `npuc compile` divide it."""
    request = Request.from_flags(**flags)
    with registry.loaded(request.edits.load):
        if not is_bundle(path := Path(model).expanduser()):
            return describe_steps(_outlined(import_model(model, request.source.lora), request))
        if flags.keys() - {"load"}:
            raise InputError(
                f"{model} is already compiled, so it takes no options of compiling",
                help="leave them out, or name the model in place of the bundle",
            )
        Bundle.open(path).check([IR_FILE])
        return describe_steps(load_module(path / IR_FILE))


def _outlined(module: ModuleOp, request: Request) -> ModuleOp:
    if any(isinstance(op, step.CallOp) for op in module.walk()):
        return module
    if any(WHY in function.attributes for function in functions(module)):
        passes = parse_pipeline(pass_text("outline"))
    else:
        passes = request.passes()
        names = [each.name for each in passes]
        passes = passes[: names.index("assign-io") + 1] if "assign-io" in names else passes
    return run_cached(module, passes, content_key(module))


def describe_steps(module: ModuleOp) -> list[StepPartition]:
    called = {op.symbol for op in module.walk() if isinstance(op, step.CallOp)}
    return [_describe(f) for f in functions(module) if f.sym_name.data not in called]


def _describe(function: FuncOp) -> StepPartition:
    calls = [op for op in function.body.ops if isinstance(op, step.CallOp)]
    number_of: dict[Operation, int] = {call: number for number, call in enumerate(calls)}
    regions = [_region(graph, function) for graph in [call.graph for call in calls] or [function]]
    flows = [
        Flow(
            name,
            abs(size_in_bytes(result)),
            source,
            reader,
            regions[source].target != regions[reader].target,
        )
        for source, call in enumerate(calls)
        for name, result in zip(io_names(call.graph)[1], call.results, strict=True)
        for reader in sorted(_readers(result, number_of))
    ]
    return StepPartition(function.sym_name.data, tuple(regions), tuple(flows))


def _readers(value: SSAValue, number_of: dict[Operation, int]) -> set[int]:
    """The calls that read a value, be it by way of the host's choice of rows."""
    found = set()
    for user in users(value):
        if user in number_of:
            found.add(number_of[user])
        elif isinstance(user, step.WantedRowsOp):
            found |= _readers(user.result, number_of)
    return found


def _region(graph: FuncOp, caller: FuncOp) -> Region:
    usual = reason_for(caller) or _UNEXPLAINED
    ops = [op for op in placeable_ops(graph) if not isinstance(op, cpu.ViewOp)]
    placed = (PlacedOp(op.name, source_of(op), reason_for(op) or usual) for op in ops)
    return Region(graph.sym_name.data, target_of(graph), tuple(placed))
