"""The CPU as a target."""

from xdsl.ir import Operation

from npuc.ir.diagnostics import Diagnostic
from npuc.passes.cpu.lowering.rewriter import why_not_on_cpu
from npuc.targets.target import Target


class Cpu(Target):
    name = "cpu"

    def __str__(self) -> str:
        return "the CPU"

    def refusal(self, op: Operation) -> Diagnostic | None:
        return Diagnostic(reason) if (reason := why_not_on_cpu(op)) else None
