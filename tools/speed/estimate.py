"""Qualcomm's cycle estimates for a bundle's graphs, and the speeds that follow from them.

They are the vendor's predictions, and nothing here is measured on a phone.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Self

import attrs

from npuc.dialects.qnn.graph import Graph, Role, Tensor
from npuc.dialects.qnn.json_format import read_graph, to_document
from npuc.dialects.qnn.subgraphs import without_weights
from npuc.dialects.step.program import Program
from npuc.ir import cache, progress, remarks
from npuc.ir.diagnostics import RefusalError
from npuc.runtime.planning import cheapest, plan_prefill
from npuc.targets.bundle.binaries import sdk_digest
from npuc.targets.bundle.manifest import DRAFT, Bundle, Manifest
from npuc.targets.bundle.step_costs import (
    A_CALL,
    host_microseconds,
    layout_microseconds,
    sampling_microseconds,
)
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.library import find_libraries
from npuc.targets.htp.records import Estimate, GraphOptions
from npuc.targets.socs import SOCS, Soc, find_soc
from npuc.tools.speed.layers import alike_layers, last_layers, layers_of

REPORT = "estimates"
"""The manifest's report that holds each graph's estimate, where compiling gave them."""
_SAMPLED_LAYERS = 4
_LARGE_LAYER = 40 * 10**6  # its weights then hide how it overlaps with the next


@attrs.frozen
class Cost:
    """What one run is estimated to take. Costs add up, and scale."""

    cycles: float = 0
    microseconds: float = 0
    ddr_bytes: float = 0

    @staticmethod
    def of(estimate: Estimate) -> Cost:
        return Cost(estimate.cycles, estimate.microseconds, estimate.ddr_bytes)

    def __add__(self, other: Cost) -> Cost:
        return Cost(*map(sum, zip(attrs.astuple(self), attrs.astuple(other), strict=True)))

    def __mul__(self, factor: float) -> Cost:
        return Cost(*(figure * factor for figure in attrs.astuple(self)))

    def to_json(self) -> dict[str, int]:
        return {name: round(figure) for name, figure in attrs.asdict(self).items()}


def estimating_soc(soc: Soc) -> Soc:
    """The SoC itself if it has an estimator, or else the nearest that has."""
    candidates = [each for each in SOCS if each.has_estimate]
    return min(candidates, key=lambda each: (each != soc, abs(each.arch - soc.arch)))


def borrowing_note(soc: Soc) -> str | None:
    lender = estimating_soc(soc)
    return None if lender == soc else f"{soc.name} has no estimator, so it borrows {lender.name}'s"


class Estimator:
    """Asks the backend what graphs cost, and keeps the answers in the cache."""

    def __init__(self, soc: Soc | str) -> None:
        self.target = find_soc(soc)
        self.soc = estimating_soc(self.target)
        self._backend = Backend(self.soc)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._backend.close()

    def whole(self, graph: Graph, options: GraphOptions | None = None) -> Cost:
        options = options or GraphOptions()
        vtcm_mb = min(options.vtcm_mb or self.target.vtcm_mb, self.soc.vtcm_mb)
        options, graph = attrs.evolve(options, vtcm_mb=vtcm_mb), without_weights(graph)
        key = cache.key_of(sdk_digest(), self.soc.name, repr(options), str(to_document(graph)))
        path = cache.folder("estimates") / f"{key}.json"
        if (text := cache.read(path)) is not None:
            return Cost(**json.loads(text))
        cost = Cost.of(self._backend.estimate(graph, options))
        cache.write(path, json.dumps(cost.to_json()))
        return cost

    def extrapolated(self, graph: Graph, options: GraphOptions | None = None) -> Cost:
        """From the last layer and the last few, or one of each kind, in a tenth of the time."""
        count = len(layers_of(graph))
        weights = sum(t.size for t in graph.tensors().values() if t.role is Role.CONSTANT)
        sampled = 2 if weights > count * _LARGE_LAYER else _SAMPLED_LAYERS
        if count <= sampled + 1:
            return self.whole(graph, options)

        def last(layers: int, skipped: int = 0) -> Cost:
            return self.whole(last_layers(graph, layers, skipped), options)

        if len(groups := alike_layers(graph)) > 1:
            # A layer costs what it adds to the next, with which it overlaps.
            each = ((last(2, g[0] - 1) + last(1, g[0] - 1) * -1) * len(g) for g in groups)
            return sum(each, last(1))
        return last(1) + (last(sampled) + last(1) * -1) * ((count - 1) / (sampled - 1))


class BundleCosts:
    """Each graph's cost: from compiling it where that gave one, or else extrapolated."""

    def __init__(self, bundle: Bundle, estimator: Estimator) -> None:
        self.bundle, self.estimator = bundle, estimator
        self.options = GraphOptions(vtcm_mb=bundle.manifest.vtcm_mb)
        recorded = bundle.manifest.reports.get(REPORT, {})
        is_own = estimator.soc.name == bundle.manifest.soc
        self._known = {name: Cost.of(Estimate(**e)) for name, e in recorded.items() if is_own}
        self.is_extrapolated = not self._known
        self._by_outline: dict[Hashable, Cost] = {}

    def graph(self, name: str) -> Graph:
        file = str(self.bundle.manifest.graphs[name].file)
        self.bundle.check([file])
        return read_graph(self.bundle.path / file)

    def __call__(self, name: str) -> Cost:
        if name not in self._known:
            graph = self.graph(name)
            if (outline := _outline(graph)) not in self._by_outline:
                self._by_outline[outline] = self.estimator.extrapolated(graph, self.options)
            self._known[name] = self._by_outline[outline]
        return self._known[name]


def _outline(graph: Graph) -> Hashable:
    """Equal for graphs that differ only in names and scales, as a model's middle shards do."""

    def sort_of(tensor: Tensor) -> tuple[object, ...]:
        encoding = tensor.encoding
        grid = type(encoding), getattr(encoding, "bits", None), getattr(encoding, "blocks", None)
        return tensor.role, tensor.dtype, tensor.dims, grid

    return tuple((node.type, *map(sort_of, (*node.inputs, *node.outputs))) for node in graph.nodes)


def prompt_graphs(steps: Iterable[Program], tokens: int) -> list[str]:
    """The graphs that the runtime calls for a prompt, up to its first token's logits."""
    *earlier, last = (step for step, _ in plan_prefill(list(steps), 0, tokens))
    return [name for step in earlier for name in step.graphs(with_logits=False)] + last.graphs()


def prompt_host_time(manifest: Manifest, tokens: int) -> float:
    """Microseconds of the host's own work on a prompt, up to its first token."""
    spent, cached, laid_for = sampling_microseconds(manifest.vocabulary), 0, None
    for step, rows in plan_prefill(_generating(manifest), 0, tokens):
        spent += layout_microseconds(laid_for or step, step, manifest.caches, cached)
        spent += host_microseconds(step, manifest.caches, rows, drafts=False)
        cached, laid_for = cached + rows, step if step.past else laid_for
    return spent


def step_host_time(manifest: Manifest, step: Program, rows: int | None = None) -> float:
    """The same for one step and the choice of a token. By default, all its rows are in use."""
    if step.kind == "encode":
        return host_microseconds(step, (), step.rows)
    own = host_microseconds(step, manifest.caches, rows or step.rows)
    return own + sampling_microseconds(manifest.vocabulary)


def total(names: Iterable[str], cost_of: Callable[[str], Cost]) -> Cost:
    return sum(map(cost_of, names), Cost())


def speed_report(bundle: Bundle) -> dict[str, Any] | None:
    """The time for a whole text, a prompt and each new token, where the NPU runs every graph."""
    manifest = bundle.manifest
    if not (manifest.soc and manifest.steps and find_libraries()):
        return None
    with Estimator(manifest.soc) as estimator, progress.stage("estimate"):
        costs = BundleCosts(bundle, estimator)
        try:
            report = _of_generation(manifest, costs) | _of_whole_texts(manifest, costs)
            report |= _with_drafts(bundle, costs) if report.get("decode") else {}
        except RefusalError as error:
            reason = error.diagnostics[0].message
            remarks.warn(f"there is no estimate of the bundle's speed: {reason}")
            return None
    # An older SDK may report no time at all.
    entries = [*report["first_token"], *report.get("whole_texts", ())]
    entries += filter(None, [report.get("decode")])
    if not entries or not all(entry["microseconds"] for entry in entries):
        return None
    return report | {
        "soc": estimator.soc.name,
        "borrowed": estimator.soc != estimator.target,
        "extrapolated": costs.is_extrapolated,
    }


def _are_on_npu(manifest: Manifest, names: list[str]) -> bool:
    return bool(names) and all(manifest.graphs[name].target == "npu" for name in names)


def _generating(manifest: Manifest) -> list[Program]:
    return [step for step in manifest.steps if step.kind != "encode"]


def _of_generation(manifest: Manifest, costs: BundleCosts) -> dict[str, Any]:
    if not (steps := _generating(manifest)):
        return {"first_token": []}
    chunk = min(step.rows for step in [s for s in steps if s.kind == "prefill"] or steps)
    decoding = {"decode": cheapest(steps, manifest.context - 1, 1)}
    if (lowest := cheapest(steps, 1, 1)) and lowest.context < manifest.context:
        decoding["decode_on_lowest_rung"] = lowest
    # A second length would more than double the wait where graphs must be estimated anew.
    lengths = {chunk} if costs.is_extrapolated else {chunk, max(1, manifest.context - chunk)}
    prompts = {tokens: prompt_graphs(steps, tokens) for tokens in sorted(lengths)}
    report: dict[str, Any] = {
        "first_token": [
            {
                "prompt_tokens": tokens,
                **total(names, costs).to_json(),
                "host_microseconds": round(prompt_host_time(manifest, tokens)),
            }
            for tokens, names in prompts.items()
            if _are_on_npu(manifest, names)
        ]
    }
    for key, step in decoding.items():
        if step and _are_on_npu(manifest, step.graphs()):
            cost, host = total(step.graphs(), costs), round(step_host_time(manifest, step, 1))
            report[key] = {
                "tokens_per_s": round(1e6 / (cost.microseconds + host), 1),
                **cost.to_json(),
                "host_microseconds": host,
                "context": step.context,
            }
    return report


def _with_drafts(bundle: Bundle, costs: BundleCosts) -> dict[str, Any]:
    """At full context, if the draft model does as well as it did when it was tried."""
    tried, draft = bundle.manifest.reports.get(DRAFT, {}), bundle.draft
    if draft is None or not tried.get("passes_a_step"):
        return {}
    of_draft, times = BundleCosts(draft, costs.estimator), []
    for each in (costs, of_draft):
        manifest = each.bundle.manifest
        verifiers = (step for step in manifest.steps if step.kind == "verify")
        step = max(verifiers, key=lambda step: step.context, default=None)
        if step is None or not _are_on_npu(manifest, step.graphs()):
            return {}
        times.append(total(step.graphs(), each).microseconds + step_host_time(manifest, step))
    a_step = times[0] + tried["passes_a_step"] * (times[1] + A_CALL)
    steps = _generating(draft.manifest)
    chunk = min(step.rows for step in [s for s in steps if s.kind == "prefill"] or steps)
    reading = total(prompt_graphs(steps, chunk), of_draft).microseconds
    report = {"tokens_per_s": round(1e6 * tried["tokens_a_step"] / a_step, 1)}
    return {"with_drafts": report | {"prompt_tokens": chunk, "prompt_microseconds": round(reading)}}


def _of_whole_texts(manifest: Manifest, costs: BundleCosts) -> dict[str, Any]:
    steps = [
        {"entry": step.entry, "tokens": step.rows, **total(step.graphs(), costs).to_json()}
        | {"host_microseconds": round(host_microseconds(step, (), step.rows))}
        | {"takes": step.instructions[0].op}
        for step in manifest.steps
        if step.kind == "encode" and _are_on_npu(manifest, step.graphs())
    ]
    return {"whole_texts": steps} if steps else {}


def estimate_ahead(bundle: Bundle) -> None:
    """Put in the cache what `speed_report` will need that building the binaries won't give."""
    if bundle.manifest.soc and not find_soc(bundle.manifest.soc).has_estimate:
        with remarks.receiving(lambda _: None):  # the report itself will warn
            speed_report(bundle)


def speed_lines(report: dict[str, Any]) -> list[str]:
    """`speed_report` in words."""
    lines = [
        f"{(prompt['microseconds'] + prompt['host_microseconds']) / 1000:,.1f} ms "
        "to the first token after "
        f"{prompt['prompt_tokens']} tokens of prompt"
        for prompt in report["first_token"]
    ]
    lines += [
        f"{(step['microseconds'] + step['host_microseconds']) / 1000:,.1f} ms "
        + (
            f"to {step['entry']} up to {step['tokens']} tokens, of one text or several"
            if step["takes"] == "tokens"
            else f"for each step of '{step['entry']}', of {step['tokens']:,} rows"
        )
        for step in report.get("whole_texts", ())
    ]
    if short := report.get("decode_on_lowest_rung"):
        lines.append(f"{short['tokens_per_s']:,.0f} tokens/s up to {short['context']:,} tokens")
    if decode := report.get("decode"):
        lines.append(f"{decode['tokens_per_s']:,.0f} tokens/s at full context")
    if drafted := report.get("with_drafts"):
        lines.append(
            f"{drafted['tokens_per_s']:,.0f} with drafts, after the draft has read the prompt: "
            f"{drafted['prompt_microseconds'] / 1000:,.1f} ms for {drafted['prompt_tokens']} tokens"
        )
    whose = f"Qualcomm's estimate for {report['soc']}"
    whose += ", the nearest SoC that has one" if report["borrowed"] else ""
    return [*lines, f"({whose}, and ours of the host's time; not measured)"]
