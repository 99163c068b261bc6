"""A mixture's estimated decode, beside computing every expert, and beside its active bytes.

    python -m benchmarks.npu.experts [SOC ...] [--shape NAME] [--quant RECIPE]

Times include the host's, and are scaled up from three layers, at the end of a context of 1,024.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

from xdsl.passes import ModulePass

from benchmarks.npu.scaled import Scaled
from npuc.dialects.llm.mixtures import idle_weights
from npuc.passes.htp.lower_to_qnn import LowerToQnnPass
from npuc.passes.steps.specialize import SpecializePass
from npuc.tools.speed.estimate import Estimator

_BYTES_A_CYCLE = {"SA8255": 30, "SA8797": 38}
"""How fast a layer streams weights that are plain constants."""


def decoding(step: ModulePass) -> ModulePass:
    """A prefill graph takes far longer to lower, and is not wanted."""
    return dataclasses.replace(step, prefill=()) if isinstance(step, SpecializePass) else step


def with_every_expert(step: ModulePass) -> ModulePass:
    step = decoding(step)
    return dataclasses.replace(step, experts="all") if isinstance(step, LowerToQnnPass) else step


def row(shape: str, soc: str, quant: str, folder: Path) -> str:
    with Estimator(soc) as estimator:
        ours = Scaled(shape, folder, estimator, decoding, quant=quant)
        every = Scaled(shape, folder, estimator, with_every_expert, quant=quant)
        step = next(each for each in ours.steps if each.kind == "decode")
        chosen, whole = (each.microseconds(step, 1, True) for each in (ours, every))
        cost = ours.npu(step, True)
    weights = ours.config.parameters - idle_weights(ours.config.function().body.ops)
    weights //= 1 + ours.options.quantization.recipe.has_4_bit_weights
    cycles = (weights + sum(cache.bytes for cache in ours.caches)) / _BYTES_A_CYCLE[soc]
    floor = cycles * cost.microseconds / cost.cycles
    times = f"{chosen / 1e3:.1f} | {whole / 1e3:.1f} | {chosen / whole:.2f} | {chosen / floor:.2f}"
    return f"| {soc} | {1e6 / chosen:.0f} | {times} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("socs", nargs="*", metavar="SOC", help=", ".join(_BYTES_A_CYCLE))
    parser.add_argument("--shape", default="granite-1b-a400m")
    parser.add_argument("--quant", default="w8a16", choices=("w8a16", "w4a16-pc"))
    args = parser.parse_args()
    print("| SoC | tokens/s | ms | ms with every expert | ratio | over its active bytes' time |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for soc in args.socs or _BYTES_A_CYCLE:
            print(row(args.shape, soc, args.quant, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
