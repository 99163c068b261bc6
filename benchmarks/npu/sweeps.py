"""Other SoCs and shapes, and what each choice gains, scaled up from a model's first layers."""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import attrs

from benchmarks.npu.common import Setting, Tables, cycles_of, workloads
from benchmarks.random_checkpoints import SHAPES, write_random_checkpoint
from npuc.dialects.step.variants import graphs
from npuc.ir.pipeline import pipeline_text
from npuc.passes.htp.tuning import BASELINE, Tuning, default_tuning
from npuc.passes.steps.bind_kv_cache import BindKvCachePass
from npuc.targets.bundle.programs import step_programs
from npuc.tools.compiling.compile import Request
from npuc.tools.speed.estimate import Estimator
from npuc.tools.speed.tune import KINDS, Bench, kind_of, prepare, quickly

SOCS = ("SA8540", "SA8255", "SA8797")
OTHER_SHAPE = "qwen3-0.6b"
LAYERS = 4
UNTAKEN = [
    ("attention", "batched"),
    ("keys", "apart"),
    ("rope", "swap"),
    ("norm", "mirror"),
    ("norm", "centred"),
    ("mlp_pieces", 3),
    ("order", "head"),
    ("schedule", 19),
]


def short_bench(
    model: str | Path, estimator: Estimator, depth: float | None, **flags: Any
) -> Bench:
    module, _, own_depth = prepare(model, Request.from_flags(**flags), LAYERS)
    return Bench(module, [], depth or own_depth, estimator)


def _ratios(model: str | Path, soc: str, depth: float | None = None) -> dict[str, str]:
    totals = []
    with Estimator(soc) as estimator:
        for lowering in ("baseline", "tuned"):
            bench = short_bench(model, estimator, depth, soc=soc, lowering=lowering)
            options = Request.from_flags(lowering=lowering).options.lowering
            tuning = default_tuning(options, estimator.soc)
            work = workloads(step_programs(bench.module), lowering == "baseline")
            totals.append(cycles_of(work, _cost_by_name(bench, tuning)))
    return {title: f"{totals[1][title] / cycles:.3f}" for title, cycles in totals[0].items()}


def _cost_by_name(bench: Bench, tuning: Tuning) -> Any:
    functions = {function.sym_name.data: function for function in graphs(bench.module)}
    return lambda name: bench.cycles(functions[name], getattr(tuning, kind_of(functions[name])))


def others(setting: Setting) -> Tables:
    name = Path(setting.model).name
    rows = [{"model": name, "SoC": soc, **_ratios(setting.model, soc)} for soc in SOCS]
    with tempfile.TemporaryDirectory(dir=setting.work) as scratch:
        model = write_random_checkpoint(Path(scratch) / "model", OTHER_SHAPE, LAYERS)
        depth = SHAPES[OTHER_SHAPE]["num_hidden_layers"] / LAYERS
        shape = f"{OTHER_SHAPE}'s shape"
        rows += [{"model": shape, "SoC": soc, **_ratios(model, soc, depth)} for soc in SOCS]
    return {f"Cycles over the baseline's, scaled up from {LAYERS} layers": rows}


def choices(setting: Setting) -> Tables:
    """Each default put back to the baseline's, then each choice that the defaults don't take."""
    request = Request.from_flags(soc=setting.soc)
    tuned = default_tuning(request.options.lowering, request.options.chip)
    undone = [
        (name, value)
        for name, value in asdict(BASELINE.prefill).items()
        if any(getattr(getattr(tuned, kind), name) != value for kind in KINDS)
    ]
    with Estimator(setting.soc) as estimator:
        bench = short_bench(setting.model, estimator, None, soc=setting.soc)
        usual = {kind: bench.cycles(f, getattr(tuned, kind)) for kind, f in bench.samples().items()}

        def row(title: str, other: Bench, **change: Any) -> dict[str, str]:
            figures = {"change": title}
            for kind, function in other.samples().items():
                changed = replace(getattr(tuned, kind), **change)
                is_default = other is bench and changed == getattr(tuned, kind)
                gain = other.cycles(function, changed) / usual[kind] - 1
                figures[kind] = "default" if is_default else f"{gain:+.1%}"
            return figures

        rows = [
            row(f"`{name.replace('_', '-')}={value}`", bench, **{name: value})
            for name, value in [*undone, ("mask", "select"), ("attention", "group"), *UNTAKEN]
        ]
        for layout in ({"keys": "rows"}, {"values": "columns"}):
            passes = [
                replace(each, **layout) if isinstance(each, BindKvCachePass) else each
                for each in attrs.evolve(request, options=quickly(request.options)).passes()
            ]
            other = short_bench(setting.model, estimator, None, pipeline=pipeline_text(passes))
            ((holds, lay),) = layout.items()
            rows.append(row(f"`bind-kv-cache{{{holds}={lay}}}`", other))
    return {f"One change from the defaults on {setting.soc}, from {LAYERS} layers": rows}
