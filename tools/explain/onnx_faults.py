"""Which nodes of an ONNX model would not get onto the NPU, and why."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import attrs
from onnx import ModelProto

from npuc.dialects.qnn.graph import Graph, Node
from npuc.dialects.qnn.op_table import operation_of
from npuc.importers.onnx.translation import KNOWN_OPS, translate
from npuc.importers.onnx.units import ComputedSettingError, Unit, units_of
from npuc.targets.htp.explain.causes import Cause, cause_of
from npuc.targets.htp.provider import Answer, Left
from npuc.targets.htp.repair import masks
from npuc.targets.htp.rules.facts import PRODUCTS, Neighbours
from npuc.targets.htp.rules.judge import Judge, Objection

# The provider has a way with these, alone or in a pattern, which npuc does not follow offline.
_ALSO_BUILT = frozenset(
    {
        "Einsum",
        "Erf",
        "Expand",
        "FusedMatMul",
        "GRU",
        "LSTM",
        "LeakyRelu",
        "LpNormalization",
        "Mean",
    }
    | {"MatMulNBits", "Mod", "QuickGelu", "RandomUniformLike", "Reciprocal", "RoiAlign", "STFT"}
    | {"Sum", "Tan", "ThresholdedRelu", "Upsample"}
)
# It gets around these by itself, with a conversion, a transpose or an encoding of its own.
_MENDED = {
    **{op: {"H020"} for op in PRODUCTS},
    **{op: {"H031"} for op in ("Softmax", "LogSoftmax")},
    **{op: {"H020", "H021"} for op in ("Tanh", "Sigmoid")},
}
_STATIC_QDQ = (
    "quantize it statically, in QDQ format: ONNX Runtime's `get_qnn_qdq_config` gives the settings"
)
_UNFUSED = "export it without ONNX Runtime's transformer optimizations, which fuse ops into this"
_CUT_OFF = "end the model before this node, and do the rest in the app"
_IN_THE_EXPORT = {
    **dict.fromkeys(
        ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "QGemm"), _STATIC_QDQ
    ),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), _STATIC_QDQ),
    **dict.fromkeys(("Attention", "MultiHeadAttention", "GroupQueryAttention"), _UNFUSED),
    **dict.fromkeys(("EmbedLayerNormalization", "SkipLayerNormalization"), _UNFUSED),
    **dict.fromkeys(("If", "Loop", "Scan"), "export one branch, or unroll the loop, by tracing it"),
    **dict.fromkeys(("NonZero", "NonMaxSuppression", "Unique", "Compress"), _CUT_OFF),
}
_BY_CODE = {
    "H002": "write it with other ops in the source model, and export again",
    "H006": "give the tensor a fixed size in the source model, by padding or masking",
    "H010": "export it in float32, int32 or one quantized type throughout",
    "H011": f"{_STATIC_QDQ}; leave no op in float",
    "H012": "quantize the weights to 8 bits",
    "H023": "make the infinite value, usually a mask, finite, and calibrate again",
    "H030": "reshape so that no tensor, and above all no input or output, has over five axes",
    "H040": "export it with smaller inputs, or with a shorter last axis",
}


@attrs.frozen(eq=False)
class Fault:
    """`node` is what QNN would be given, if npuc knows. A warning does not keep it off the NPU."""

    unit: Unit
    cause: Cause
    node: Node | None = None
    finding: Objection | None = None
    is_warning: bool = False
    is_late: bool = False

    @property
    def is_fatal(self) -> bool:
        """Whether it fails the whole session, as the provider finds out too late to fall back."""
        return self.is_late or bool(self.finding and self.finding.stage in ("addNode", "finalize"))

    @property
    def in_the_export(self) -> str:
        op = self.unit.node.op_type
        usual = _BY_CODE.get(self.cause.code, "change or replace this op in the source model")
        return _STATIC_QDQ if op.startswith("QLinear") else _IN_THE_EXPORT.get(op, usual)


class Examined:
    """A simplified model, as units and as the QNN nodes that npuc can tell they become."""

    def __init__(self, model: ModelProto) -> None:
        self.model, self.units = model, {unit.node.name: unit for unit in units_of(model)}
        self.nodes: dict[str, Node] = {}
        self._computed: dict[str, str] = {}
        for name, unit in self.units.items():
            try:
                if translation := translate(unit):
                    self.nodes[name] = translation.node
            except ComputedSettingError as error:
                self._computed[name] = str(error)
        self.graph = Graph.of(model.graph.name, list(self.nodes.values()))
        self.neighbours = Neighbours.of(self.graph)

    def _by_the_rules(self, name: str, judge: Judge) -> Fault | None:
        node = self.nodes[name]
        for finding in judge.findings(node, self.neighbours):
            cause = cause_of(finding, judge, self.neighbours)
            if cause.code not in _MENDED.get(operation_of(node), ()):
                return Fault(self.units[name], cause, node, finding, finding.stage is None)
        return None

    def _at_sight(self, name: str) -> Fault | None:
        """What is wrong with a node that has no translation, where that is plain."""
        unit, op = self.units[name], self.units[name].node.op_type
        if op not in KNOWN_OPS and op not in _ALSO_BUILT:
            return Fault(unit, Cause("H002", f"ONNX Runtime's QNN provider has no {op}"))
        if name in self._computed:
            return Fault(unit, Cause("H031", f"{op}'s `{self._computed[name]}` is not a constant"))
        if tensor := unit.open_sized:
            note = f"the shape of '{tensor}' is not known until the model runs"
            return Fault(unit, Cause("H006", f"{op} has a tensor of open size", notes=(note,)))
        return None

    def predicted(self, judge: Judge) -> Iterator[Fault]:
        for name, unit in self.units.items():
            if name in self.nodes:
                yield from filter(None, [self._by_the_rules(name, judge)])
            else:
                remedy = "run without --offline, on Linux, to have ONNX Runtime check it"
                headline = f"{unit.node.op_type} is unchecked: npuc has no rule for it"
                unchecked = Fault(unit, Cause("H003", headline, help=(remedy,)), is_warning=True)
                yield self._at_sight(name) or unchecked

    def _explained(self, name: str, left: Left, judge: Judge) -> Fault:
        unit, op = self.units[name], self.units[name].node.op_type
        fault = self._by_the_rules(name, judge) if name in self.nodes else self._at_sight(name)
        if left.has_no_builder:
            return Fault(unit, Cause("H002", f"ONNX Runtime's QNN provider has no {op}"))
        if fault and not fault.is_warning and not fault.is_fatal and fault.cause.code != "H002":
            return fault
        if left.qnn_op:
            headline = f"Qualcomm's compiler refuses the {left.qnn_op} that this {op} becomes"
            return Fault(unit, Cause("H060", headline), self.nodes.get(name))
        notes = (f"the provider says: {left.reason}",) * bool(left.reason)
        headline = f"ONNX Runtime's QNN provider does not take this {op}"
        return Fault(unit, Cause("H005", headline, notes=notes), self.nodes.get(name))

    def confirmed(self, judge: Judge, answer: Answer) -> list[Fault]:
        """The provider says which nodes fail, and the rules why.

        It stops before addNode and finalize if it leaves any node, so there the rules stand in.
        """
        members = {m.name: name for name, unit in self.units.items() for m in unit.members}
        left = {
            members[own]: each
            for name, each in answer.left.items()
            if (own := traced(name, members))
        }
        late = {f.unit.node.name: f for f in self.predicted(judge) if f.is_fatal and not answer.ok}
        return [
            self._explained(name, left[name], judge) if name in left else late[name]
            for name in self.units
            if name in left or name in late
        ]

    def masks(self, judge: Judge) -> Iterator[Fault]:
        infinite = (node for node in self.graph.nodes if masks.infinite_operand(node) is not None)
        findings = [Objection(node, "mask") for node in infinite]
        for finding in (*findings, *(Objection(n, "coarse") for n in masks.coarsened(self.graph))):
            cause = cause_of(finding, judge, self.neighbours)
            yield Fault(self.units[finding.node.name], cause, finding.node, finding, True)


def traced(name: str, known: Mapping[str, object] | Sequence[str]) -> str | None:
    """The known name that this was made from. ONNX Runtime and npuc both add to a name's end."""
    ends = (end for end in range(len(name), 0, -1) if name[end : end + 1] in ("", "/", "_"))
    return next((name[:end] for end in ends if name[:end] in known), None)
