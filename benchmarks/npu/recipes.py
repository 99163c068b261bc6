"""Decode speed against KL, for each quantization recipe."""

from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from benchmarks.npu.common import Setting, Tables, millions
from npuc.dialects.qnn.convert import graph_of
from npuc.dialects.step.simulate import logits_of
from npuc.dialects.step.variants import graphs
from npuc.importers.checkpoint import open_checkpoint
from npuc.importers.model import import_model
from npuc.ir.pass_manager import run_pipeline
from npuc.passes.accuracy.precision import PRECISIONS
from npuc.passes.bind_kv_cache import BindKvCachePass
from npuc.passes.stages.lowering import BASELINE, Tuning, default_tuning
from npuc.runtime import scoring
from npuc.tools.compile import Request
from npuc.tools.estimate import Estimator
from npuc.tools.staging import content_key, run_cached

WINDOW = 512
MOST_CYCLES, MOST_KL = 0.80, 0.15
MIXED = Path(__file__).with_name("w4a16-pc-8-bit-head.toml")


def _decode_cycles(module: ModuleOp, tuning: Tuning, estimator: Estimator) -> float:
    module = module.clone()
    run_pipeline(module, "bind-kv-cache,specialize{decode=1},outline,assign-io,clean-up")
    run_pipeline(module, tuning.passes())
    (decode,) = graphs(module)
    return estimator.whole(graph_of(decode)).cycles


def recipes(setting: Setting) -> Tables:
    """KL is that of the quantized IR, whose lowering adds only 16-bit rounding."""
    exact, first = import_model(setting.model), scoring.first_scored(WINDOW)
    tokenizer = open_checkpoint(setting.model).require_tokenizer()
    windows = scoring.windows(setting.text, tokenizer, WINDOW)[: setting.windows]
    float_logits = [logits_of(exact, tokens[:-1])[first:].copy() for tokens in windows]
    names = [*dict.fromkeys(precision.name for precision in PRECISIONS.values()), str(MIXED)]
    points, baseline = {}, 0.0
    with Estimator(setting.soc) as estimator:
        for name in names:
            request = Request.from_flags(soc=setting.soc, quant=name)
            passes = [each for each in request.passes() if each.name != "gate"]
            end = next(at for at, each in enumerate(passes) if isinstance(each, BindKvCachePass))
            module, score = (
                run_cached(exact.clone(), passes[:end], content_key(exact)),
                scoring.Score(),
            )
            for tokens, expected in zip(windows, float_logits, strict=True):
                score.add(logits_of(module, tokens[:-1])[first:], expected, tokens[first + 1 :])
            baseline = baseline or _decode_cycles(module, BASELINE, estimator)
            tuning = default_tuning(request.options.lowering, estimator.soc)
            points[Path(name).stem] = (_decode_cycles(module, tuning, estimator), score.kl)
    plot({name: (c / baseline, kl) for name, (c, kl) in points.items()}, setting)
    rows: list[dict[str, Any]] = [
        {"recipe": name, "decode": millions(c), "ratio": f"{c / baseline:.3f}", "KL": f"{kl:.4f}"}
        for name, (c, kl) in points.items()
    ]
    return {f"Recipes on {setting.soc}, over {len(windows)} windows": rows}


def plot(points: dict[str, tuple[float, float]], setting: Setting) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for (name, (ratio, kl)), marker in zip(points.items(), "osD^v<>PX*", strict=False):
        axes.scatter(kl, ratio, s=50, marker=marker, label=name)
    axes.axhline(1, color="grey", linewidth=1, label="the baseline, at W8A16")
    axes.set_xscale("log")
    (left, _), (bottom, _) = axes.get_xlim(), axes.get_ylim()
    corner = ([left, MOST_KL, MOST_KL], [MOST_CYCLES, MOST_CYCLES, bottom])
    axes.plot(*corner, "k:", scalex=False, scaley=False, label=f"{MOST_CYCLES}× at KL {MOST_KL}")
    axes.set_xlabel("KL from the float model, in nats a token")
    axes.set_ylabel("decode cycles over the baseline's")
    axes.set_title(f"{Path(setting.model).name} on {setting.soc}, by Qualcomm's estimate", size=10)
    figure.legend(loc="outside right center", fontsize=8)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "npuc"}):
        figure.savefig(setting.work / "recipes.svg", metadata={"Date": None})
