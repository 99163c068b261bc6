"""Decode speed against KL, for each quantization recipe."""

import re
import subprocess
import sys
from pathlib import Path

from benchmarks.npu.common import Setting, Tables, millions
from benchmarks.npu.sweeps import LAYERS, short_bench
from npuc.ir.files import read_text
from npuc.passes.htp.tuning import default_tuning
from npuc.passes.stages.lowering import LoweringOptions
from npuc.tools.speed.estimate import Estimator

MOST_CYCLES, MOST_KL = 0.80, 0.15
# A recipe's name, its SoC, its size, and then its KL on prose. benchmarks.npu.decoding has `fast`.
_ROW = re.compile(r"^\| (?!fast )(\S+) on \S+ \| [^|]+ \| ([\d.]+),", re.MULTILINE)


def _divergences(setting: Setting) -> dict[str, float]:
    """Each recipe's KL on the twin, from the accuracy benchmark."""
    command = [sys.executable, "-m", "benchmarks.accuracy.recipes", "--model", setting.model]
    command += ["--text", str(setting.text)]
    table = read_text(setting.kl) if setting.kl else subprocess.check_output(command, text=True)
    return {recipe: float(kl) for recipe, kl in _ROW.findall(table)}


def _decode_cycles(setting: Setting, estimator: Estimator, recipe: str, lowering: str) -> float:
    quant, _, cache = recipe.partition(":kv")
    flags = {"quant": quant, "kv_bits": int(cache or 8), "lowering": lowering, "verify_rows": 0}
    bench = short_bench(setting.model, estimator, None, soc=setting.soc, **flags)
    tuning = default_tuning(LoweringOptions(lowering), estimator.soc)
    return bench.cycles(bench.samples()["decode"], tuning.decode)


def recipes(setting: Setting) -> Tables:
    divergences = _divergences(setting)
    with Estimator(setting.soc) as estimator:
        baseline = _decode_cycles(setting, estimator, "w8a16", "baseline")
        cycles = {name: _decode_cycles(setting, estimator, name, "tuned") for name in divergences}
    points = {Path(name).stem: (cycles[name] / baseline, kl) for name, kl in divergences.items()}
    plot(points, setting)
    rows = [
        {"recipe": name, "decode": millions(ratio * baseline), "ratio": f"{ratio:.3f}", "KL": kl}
        for name, (ratio, kl) in points.items()
    ]
    return {f"Recipes on {setting.soc}, with cycles scaled up from {LAYERS} layers": rows}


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
