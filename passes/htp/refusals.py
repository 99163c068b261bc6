"""Whether the NPU can run an op: it is lowered on its own, and the HTP's rules are asked."""

from __future__ import annotations

from collections.abc import Hashable

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Operation, SSAValue

from npuc.dialects import llm, qdq
from npuc.dialects.encodings import PerTensor
from npuc.dialects.interfaces.quantization import inner_tensors
from npuc.dialects.llm.mixtures import Mixture
from npuc.dialects.qnn.convert import FunctionGraph
from npuc.ir import progress, remarks
from npuc.ir.diagnostics import Diagnostic, RefusalError
from npuc.ir.rewriting import functions, retype
from npuc.ir.tensors import OPEN, element_of, shape_of, tensor
from npuc.passes.htp.lower_to_qnn import LowerToQnnPass
from npuc.passes.steps.marks import marks_of
from npuc.targets.htp.explain.report import Problems, judge_for
from npuc.targets.htp.repair.graphs import repair
from npuc.targets.htp.repair.search import Planner
from npuc.targets.socs import Soc


def refusal(op: Operation, soc: Soc | None) -> Diagnostic | None:
    module = ModuleOp([_alone(op)])
    try:
        with remarks.receiving(lambda _: None), progress.listening(progress.Listener()):
            LowerToQnnPass().apply(Context(), module)
    except RefusalError as error:
        return error.diagnostics[0]
    if soc is None:
        return None
    (function,), planner = functions(module), Planner(judge_for(soc))
    result, left = repair(FunctionGraph(function).graph, planner), Problems(planner.judge)
    left.add(result.graph, (finding for finding in result.left if finding.stage), {})
    worst = max(left.all(), key=lambda problem: problem.is_refusal, default=None)
    return worst.diagnostic() if worst else None


def likeness(op: Operation) -> Hashable:
    """Equal for ops that the rules cannot tell apart, so that one layer answers for all."""

    def of_value(value: SSAValue) -> Hashable:
        element: Hashable = element_of(value)
        if isinstance(element, qdq.QuantizedType):
            encoding = element.encoding
            if isinstance(encoding, PerTensor):
                element = (element.storage_name, encoding.offset in (0, -128, -32768))
            else:
                bits, blocks = (getattr(encoding, name, None) for name in ("bits", "blocks"))
                element = (element.storage_name, encoding.axis, bits, blocks)
        return shape_of(value), element, llm.weight_of(value) is not None

    ignored = {"layer", "scores", *inner_tensors(op), *marks_of(op)}
    settings = frozenset(item for item in op.attributes.items() if item[0] not in ignored)
    return op.name, settings, tuple(map(of_value, (*op.operands, *op.results)))


def _alone(op: Operation) -> FuncOp:
    """A graph of just this op, or its mixture. Open rows are the wanted rows: one at a time."""

    def fixed(value: SSAValue) -> TensorType[Attribute]:
        return tensor([1 if size == OPEN else size for size in shape_of(value)], element_of(value))

    ops = mixture.ops if (mixture := Mixture.around(op)) else (op,)
    operands = dict.fromkeys(x for each in ops for x in each.operands if x.owner not in ops)
    constants = [x.owner for x in operands if isinstance(x.owner, llm.WeightOp)]
    inputs = [x for x in operands if not isinstance(x.owner, llm.WeightOp)]
    graph = FuncOp("probe", ([*map(fixed, inputs)], [*map(fixed, ops[-1].results)]))
    copies: dict[SSAValue, SSAValue] = dict(zip(inputs, graph.args, strict=True))
    graph.body.block.add_ops(clones := [each.clone(copies) for each in (*constants, *ops)])
    for clone in clones:
        for mark in marks_of(clone):
            del clone.attributes[mark]
        for result in clone.results:
            retype(result, fixed(result))
    graph.body.block.add_op(ReturnOp(*clones[-1].results))
    return graph
