"""`legalize`: repairs the ops that a SoC would refuse."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.dialects.qnn.convert import FunctionGraph, is_lowered
from npuc.dialects.step.variants import graphs
from npuc.ir import progress, remarks
from npuc.ir.diagnostics import RefusalError
from npuc.targets.htp.explain.report import Problems, judge_for
from npuc.targets.htp.limits import with_vtcm
from npuc.targets.htp.repair.graphs import repair
from npuc.targets.htp.repair.search import Planner
from npuc.targets.socs import find_soc


@dataclass(frozen=True)
class LegalizePass(ModulePass):
    """Rewrites the qnn ops that the HTP of `soc` would refuse into ones that it takes.

    It narrows or re-centres an operand, inserts conversions, folds ranks, decomposes an op, cuts
    rows that do not fit VTCM, and replaces an infinite mask value, choosing what costs the least
    accuracy. Signatures stay as they are. A repair that is exact is reported as a remark, and any
    other as a warning with its cost. If any op has no repair, all such ops are listed and nothing
    changes. An op that only a guessed rule objects to is repaired if it can be, and otherwise left
    with a warning. docs/guides/explain.md lists the repairs. `vtcm` is the megabytes of VTCM to
    fit, if not all that the SoC has.

    ```mlir
    %y = qnn.matmul %q, %k : tensor<8x8x!qdq.q<u16, scale 0.01, offset -32768>>
    // becomes, on SM8450
    %k.u8 = qnn.convert %k : tensor<8x8x!qdq.q<u8, scale 0.256, offset -128>>
    %y = qnn.matmul %q, %k.u8 : tensor<8x8x!qdq.q<u16, scale 0.01, offset -32768>>
    ```
    """

    name = "legalize"

    soc: str
    vtcm: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        planner = Planner(judge_for(with_vtcm(find_soc(self.soc), self.vtcm)))
        fixed, left, changes = Problems(planner.judge), Problems(planner.judge), []
        for function in progress.track(list(filter(is_lowered, graphs(op, "npu")))):
            lowered = FunctionGraph(function)
            result = repair(lowered.graph, planner)
            repaired = (finding for finding in result.found if finding.node.name in result.repairs)
            fixed.add(lowered.graph, repaired, result.repairs)
            left.add(result.graph, result.left, {})
            changes += [(lowered, result.graph)] if result.repairs else []
        if refusals := [problem for problem in left.all() if problem.is_refusal]:
            raise RefusalError(*(problem.diagnostic() for problem in refusals))
        for lowered, graph in changes:
            lowered.update(graph)
        for problem in fixed.all():
            remarks.report(problem.repaired())
        for problem in left.all():
            remarks.report(problem.diagnostic())
