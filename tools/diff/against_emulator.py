"""Comparing the twin with the vendor's emulator, a QNN node at a time."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence

from npuc.dialects.model.ports import Text
from npuc.dialects.qnn import semantics
from npuc.dialects.qnn.graph import Node
from npuc.dialects.qnn.semantics.kernels import Coder, Context
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.weights import Weight
from npuc.runtime.saturation import clipped_values
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.socs import find_soc
from npuc.tools.diff.findings import Divergence, combined, signal_to_noise
from npuc.tools.diff.tracing import Source, trace
from npuc.tools.diff.visits import Visit

FLOOR = 25.0


def compare_with_emulator(
    bundle: Bundle, text: Text, visits: Sequence[Visit], sources: Sequence[Source] = ()
) -> tuple[list[Divergence], Array, Array]:
    """A finding for each node that computes, then the twin's logits and the emulator's."""
    version = find_soc(str(bundle.manifest.soc)).arch
    waiting = defaultdict[str, deque[Array]](deque)
    calls = defaultdict[str, list[tuple[Node, float, float, float]]](list)

    def keep(node: Node, _: Sequence[Array], outputs: Sequence[Array]) -> None:
        if node.type not in semantics.MOVING_OP_TYPES:
            waiting[node.name].append(outputs[0])

    def compare(node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if node.type in semantics.MOVING_OP_TYPES:
            return
        alone, decode = semantics.prepare(node, version)(*inputs)[0], _rows_of(node)
        truth = decode(outputs[0])
        isolated = signal_to_noise(truth, decode(alone))
        accumulated = signal_to_noise(truth, decode(waiting[node.name].popleft()))
        clipped = clipped_values(node, inputs, outputs) / truth.size
        calls[node.name].append((node, isolated, accumulated, clipped))

    with progress.stage("run on the twin"):
        twin = trace(bundle, "twin", text, visits, keep, sources=sources)
    with progress.stage("run on the emulator"):
        emulator = trace(bundle, "emulator", text, visits, compare, sources=sources)
    findings = []
    for records in calls.values():
        nodes, isolated, accumulated, clipped = zip(*records, strict=True)
        name, ratios = nodes[0].outputs[0].name, (combined(isolated), combined(accumulated))
        place = (name, nodes[0].type, nodes[0].source)
        findings.append(
            Divergence(*place, *ratios, FLOOR, max(clipped), name if max(clipped) else None)
        )
    return findings, twin, emulator


def _rows_of(node: Node) -> Coder:
    result = node.outputs[0]
    decode = Context(None, Weight.read).decoder(result)
    return lambda codes: decode(codes).astype("f4").reshape(-1, result.dims[-1])
