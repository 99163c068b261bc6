"""Which nodes of an ONNX model would not get onto the NPU, and why."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

import attrs
from onnx import ModelProto

from npuc.dialects.qnn.graph import Graph, Node
from npuc.dialects.qnn.op_table import operation_of
from npuc.importers.onnx.open_sizes import depends_on_data, open_sizes
from npuc.importers.onnx.translation import KNOWN_OPS, translate
from npuc.importers.onnx.units import ComputedSettingError, Unit, Values, units_of
from npuc.targets.htp.explain.causes import Cause, cause_of, unchecked
from npuc.targets.htp.explain.wording import listed
from npuc.targets.htp.provider import Answer, Left
from npuc.targets.htp.repair import masks
from npuc.targets.htp.rules.facts import PRODUCTS, Neighbours
from npuc.targets.htp.rules.judge import Judge, Objection
from npuc.tools.explain.onnx_varying import Finding, Varier

# The provider has these too, but npuc does not follow them offline.
_ALSO_BUILT = frozenset(
    {"ArrayFeatureExtractor", "Attention", "Bernoulli", "Einsum", "Expand", "FusedMatMul", "GRU"}
    | {"GatherBlockQuantized", "GroupQueryAttention", "Identity", "If", "Inverse", "IsInf", "LSTM"}
    | {"LeakyRelu", "LpNormalization", "LpPool", "MatMulNBits", "MaxRoiPool", "Mean", "Mod"}
    | {"NonMaxSuppression", "NonZero", "OneHot", "QLinearConv", "QLinearMatMul", "QuickGelu"}
    | {"RandomNormalLike", "RandomUniformLike", "Range", "Reciprocal", "ReduceL2", "RoiAlign"}
    | {"ReduceLogSumExp", "RotaryEmbedding", "STFT", "Selu", "Shape", "Sum", "Swish", "Tan"}
    | {"ThresholdedRelu", "Upsample"}
)
# Its log calls these unsupported wherever they do not go into another op.
_ONLY = {
    "Erf": "as a part of a Gelu",
    **dict.fromkeys(
        ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"),
        "in some patterns of dynamic quantization",
    ),
    **dict.fromkeys(("ConstantOfShape", "Size"), "where it can be computed beforehand"),
}
_PROVIDER = "ONNX Runtime's QNN provider"
# It gets around these by itself, with a conversion, a transpose or an encoding of its own.
_MENDED = {
    **{op: {"H020"} for op in PRODUCTS},
    **{op: {"H031"} for op in ("Softmax", "LogSoftmax")},
    **{op: {"H020", "H021"} for op in ("Tanh", "Sigmoid")},
}
_STATIC_QDQ = (
    "quantize it statically, in QDQ format: ONNX Runtime's `get_qnn_qdq_config` gives the settings"
)
_UNFUSED = "leave out ONNX Runtime's transformer optimizations, which fuse ops into this"
_CUT_OFF = "end the model before this node, and do the rest in the app"
_IN_THE_EXPORT = {
    **dict.fromkeys(
        ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "QGemm"), _STATIC_QDQ
    ),
    **dict.fromkeys(
        ("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "DynamicQuantizeLSTM"), _STATIC_QDQ
    ),
    **dict.fromkeys(("Attention", "MultiHeadAttention", "GroupQueryAttention"), _UNFUSED),
    **dict.fromkeys(("EmbedLayerNormalization", "FastGelu", "BiasGelu"), _UNFUSED),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _UNFUSED),
    **dict.fromkeys(("If", "Loop", "Scan"), "export one branch, or unroll the loop, by tracing it"),
    **dict.fromkeys(("NonMaxSuppression", "Unique", "Compress"), _CUT_OFF),
    "NonZero": "replace indexing by a mask, as in x[mask], with a Where; or " + _CUT_OFF,
}
_BY_CODE = {
    "H002": "write it with other ops in the source model, and export again",
    "H006": "give the tensor a fixed size in the source model, by padding or masking; "
    "or cut the model in two here, and compile the second part for a fixed size",
    "H010": "export it in float32, int32 or one quantized type throughout",
    "H011": f"{_STATIC_QDQ}; leave no op in float",
    "H012": "quantize the weights to 8 bits",
    "H023": "make the infinite value, usually a mask, finite, and calibrate again",
    "H030": "reshape so that no tensor, and above all no input or output, has over five axes",
    "H040": "export it with smaller inputs, or with a shorter last axis",
}


@attrs.frozen(eq=False)
class Fault:
    """`node` is what QNN would be given, if npuc knows. A warning does not keep it off the NPU.

    The units that `follow` are kept off it only by this one.
    """

    unit: Unit
    cause: Cause
    node: Node | None = None
    finding: Objection | None = None
    is_warning: bool = False
    is_late: bool = False
    follow: Sequence[Unit] = ()

    @property
    def is_fatal(self) -> bool:
        """Whether it fails the whole session, as the provider finds out too late to fall back."""
        return self.is_late or bool(self.finding and self.finding.stage in ("addNode", "finalize"))

    def unconfirmed(self) -> Fault:
        """Until the backend fails, a guess only leaves its node unchecked."""
        if self.finding and self.finding.stage and not self.finding.is_refusal:
            cause = unchecked(self.finding.node, self.cause)
            return attrs.evolve(self, cause=cause, is_warning=True)
        return self

    @property
    def kind(self) -> Hashable:
        """Equal for the faults of one error. Ops that one step of an export made are one fault."""
        op = self.unit.node.op_type
        origin = _IN_THE_EXPORT.get(op) if self.cause.code == "H002" else None
        return origin if origin in (_UNFUSED, _STATIC_QDQ) else (self.cause.headline, op)

    @property
    def in_the_export(self) -> str:
        op = self.unit.node.op_type
        usual = _BY_CODE.get(self.cause.code, "change or replace this op in the source model")
        return _STATIC_QDQ if op.startswith("QLinear") else _IN_THE_EXPORT.get(op, usual)


def headline_of(alike: Sequence[Fault]) -> str:
    ops = dict.fromkeys(fault.unit.node.op_type for fault in alike)
    return f"{_PROVIDER} has no {listed(ops, 'or')}" if len(ops) > 1 else alike[0].cause.headline


def _varied_cause(op: str, left: Left, finding: Finding | None) -> Cause:
    said = f"the provider says: {left.reason}" * bool(left.reason)
    if left.qnn_op:
        said = f"Qualcomm's compiler refuses the {left.qnn_op} that it becomes"
    code, headline = "H060" if left.qnn_op else "H005", f"{_PROVIDER} does not take this {op}"
    varied = ""
    if finding and finding.passes_alone:
        varied = "it is taken alone, so the fault lies in how it joins the nodes beside it"
    elif finding and finding.passed:
        code, headline = finding.passed[0].code, f"{op} is refused for {finding.passed[0].what}"
        ways = listed((change.how for change in finding.passed), "or")
        varied = f"npuc varied the node: the provider takes it {ways}"
    elif finding and finding.tried:
        headline = f"{_PROVIDER} takes no {op} like this one"
        varied = f"npuc varied its attributes, types and rank: all {finding.tried} were refused too"
    return Cause(code, headline, notes=(*filter(None, (varied, said)),))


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
        self._unit_of = {m.name: name for name, unit in self.units.items() for m in unit.members}
        self._opened = {
            self._unit_of[name]: dict.fromkeys(self._unit_of[node.name] for node in after)
            for name, after in open_sizes(model, Values(model)).items()
        }
        self._followers = {name for after in self._opened.values() for name in after}
        self._followers -= self._opened.keys()

    def _by_the_rules(self, name: str, judge: Judge) -> Fault | None:
        node = self.nodes[name]
        for finding in judge.findings(node, self.neighbours):
            cause = cause_of(finding, judge, self.neighbours)
            if cause.code not in _MENDED.get(operation_of(node), ()):
                return Fault(self.units[name], cause, node, finding, finding.stage is None)
        return None

    def _missing(self, name: str) -> Fault | None:
        unit, op = self.units[name], self.units[name].node.op_type
        is_there = op in KNOWN_OPS or op in _ALSO_BUILT or op in _ONLY
        return None if is_there else Fault(unit, Cause("H002", f"{_PROVIDER} has no {op}"))

    def _at_sight(self, name: str) -> Fault | None:
        """What is wrong with a node that has no translation, where that is plain."""
        unit, op = self.units[name], self.units[name].node.op_type
        if name in self._computed:
            return Fault(unit, Cause("H031", f"{op}'s `{self._computed[name]}` is not a constant"))
        return None

    def _open_size(self, name: str, refused: Collection[str]) -> Fault:
        unit, op = self.units[name], self.units[name].node.op_type
        headline = f"ONNX cannot infer the size of {op}'s result"
        if depends_on_data(unit.node, unit.values):
            headline = f"the size of {op}'s result depends on the data"
        fault = Fault(unit, Cause("H006", headline, notes=("QNN compiles only for fixed sizes",)))
        follow = [self.units[n] for n in self._opened[name] if n in refused and n != name]
        return attrs.evolve(self._missing(name) or fault, follow=follow)

    def predicted(self, judge: Judge, trust_guesses: bool = False) -> Iterator[Fault]:
        for name, unit in self.units.items():
            if name in self._opened:
                yield self._open_size(name, self._followers)
            elif name in self._followers:
                yield from filter(None, [self._missing(name)])
            elif name in self.nodes:
                if fault := self._by_the_rules(name, judge):
                    yield fault if trust_guesses else fault.unconfirmed()
            else:
                remedy = "run without --offline, on Linux, to have ONNX Runtime check it"
                headline = f"{unit.node.op_type} is unchecked: npuc has no rule for it"
                unknown = Fault(unit, Cause("H003", headline, help=(remedy,)), is_warning=True)
                yield self._missing(name) or self._at_sight(name) or unknown

    def _explained(self, name: str, left: Left, judge: Judge) -> Fault | None:
        """Why the provider leaves a node, if that is known without varying it."""
        unit, op = self.units[name], self.units[name].node.op_type
        if left.has_no_builder and op in _ONLY:
            return Fault(unit, Cause("H005", f"{_PROVIDER} takes {op} only {_ONLY[op]}"))
        if left.has_no_builder:
            return Fault(unit, Cause("H002", f"{_PROVIDER} has no {op}"))
        fault = self._by_the_rules(name, judge) if name in self.nodes else self._at_sight(name)
        is_cause = fault and not (fault.is_warning or fault.is_fatal or fault.cause.code == "H002")
        return fault if is_cause else None

    def _blamed(self, unit: Unit, finding: Finding | None, faults: Collection[str]) -> str | None:
        """The refused neighbour without which the provider would take this unit."""
        values, near = unit.values, []
        if unit.node.op_type == "DynamicQuantizeLinear":
            near = values.readers[unit.node.output[0]]
        elif finding and finding.passes_alone:
            operands = (name for member in unit.members for name in member.input)
            near = [values.makers[name] for name in operands if name in values.makers]
        names = (self._unit_of[node.name] for node in near)
        return next((name for name in names if name in faults and name != unit.node.name), None)

    def confirmed(self, judge: Judge, answer: Answer, varier: Varier) -> list[Fault]:
        """The provider says which nodes fail; and the rules, or else varying them, say why.

        It stops before addNode and finalize if it leaves any node, so there the rules stand in.
        """
        left = {
            self._unit_of[own]: each
            for name, each in answer.left.items()
            if (own := traced(name, self._unit_of))
        }
        late = (f for f in self.predicted(judge, trust_guesses=not left) if f.is_fatal)
        faults = {fault.unit.node.name: fault for fault in late if not answer.ok}
        unexplained = []
        for name in self.units:
            if name in self._opened and not left.keys().isdisjoint((name, *self._opened[name])):
                faults[name] = self._open_size(name, left)
            elif name in left and name in self._followers:
                if fault := self._missing(name):
                    faults[name] = fault
            elif name in left and (fault := self._explained(name, left[name], judge)):
                faults[name] = fault
            elif name in left:
                unexplained.append(self.units[name])
        findings = varier.findings(unexplained)
        for unit in unexplained:
            name = unit.node.name
            cause = _varied_cause(unit.node.op_type, left[name], findings.get(unit))
            faults[name] = Fault(unit, cause, self.nodes.get(name))
        for name, unit in reversed(self.units.items()):
            if name in faults and (blamed := self._blamed(unit, findings.get(unit), faults)):
                follow = (*faults[blamed].follow, unit, *faults.pop(name).follow)
                faults[blamed] = attrs.evolve(faults[blamed], follow=follow)
        return [faults[name] for name in self.units if name in faults]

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
