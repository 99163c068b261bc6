"""Decode speed for each quantization recipe. benchmarks.npu.decoding has `fast`."""

from benchmarks.npu.common import Setting, Tables, millions
from benchmarks.npu.sweeps import LAYERS, short_bench
from npuc.passes.htp.tuning import default_tuning
from npuc.passes.stages.lowering import LoweringOptions
from npuc.tools.speed.estimate import Estimator

RECIPES = ("w8a16", "w8a16:kv16", "w8a8", "auto", "w4a16", "w4a16-pc")


def _decode_cycles(setting: Setting, estimator: Estimator, recipe: str, lowering: str) -> float:
    quant, _, cache = recipe.partition(":kv")
    flags = {"quant": quant, "kv_bits": int(cache or 8), "lowering": lowering, "verify_rows": 0}
    bench = short_bench(setting.model, estimator, None, soc=setting.soc, **flags)
    tuning = default_tuning(LoweringOptions(lowering), estimator.soc)
    return bench.cycles(bench.samples()["decode"], tuning.decode)


def recipes(setting: Setting) -> Tables:
    with Estimator(setting.soc) as estimator:
        baseline = _decode_cycles(setting, estimator, "w8a16", "baseline")
        cycles = {name: _decode_cycles(setting, estimator, name, "tuned") for name in RECIPES}
    rows = [
        {"recipe": name, "decode": millions(count), "ratio": f"{count / baseline:.3f}"}
        for name, count in cycles.items()
    ]
    return {f"Recipes on {setting.soc}, with cycles scaled up from {LAYERS} layers": rows}
