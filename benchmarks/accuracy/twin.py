"""The KL that the twin reports, beside the one that Qualcomm's emulator gives.

python -m benchmarks.accuracy.twin --text wiki.test.raw [--quant RECIPE] [--tokens N] [SOC ...]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.accuracy import building
from npuc.dialects.step.simulate import logits_of
from npuc.importers.checkpoint import open_checkpoint
from npuc.importers.model import import_model
from npuc.ir.arrays import Array
from npuc.runtime.scoring import Score
from npuc.targets.htp.socs import find_soc

ROWS = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("socs", nargs="*", default=("SM8450", "SM8650"), metavar="SOC")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--quant", default="w8a16")
    parser.add_argument("--tokens", type=int, default=256, help="every one is scored")
    args = parser.parse_args()
    tokenizer = open_checkpoint(args.model).require_tokenizer()
    tokens = tokenizer.encode(args.text.read_text("utf-8"))[: args.tokens + 1]
    exact = logits_of(import_model(args.model), tokens[:-1])
    module, _ = building.quantize(args.model, quant=args.quant)

    def kl(found: Array, expected: Array = exact) -> float:
        score = Score()
        score.add(found, expected, tokens[1:])
        return score.kl

    print("| SoC | the twin's KL | the emulator's | ratio | between the two |\n" + "|---" * 5 + "|")
    for soc in map(find_soc, args.socs):
        with tempfile.TemporaryDirectory() as folder:
            place, context = Path(folder, "bundle"), max(args.tokens, ROWS)
            bundle = building.build(module, place, soc.name, ROWS, context, finalize=True)
            twin, emulator = (
                building.logits(bundle, on, [tokens], whole=True)[0] for on in ("twin", "emulator")
            )
        figures = f"{kl(twin):.5f} | {kl(emulator):.5f} | {kl(twin) / kl(emulator):.2f}"
        print(f"| {soc.name} (v{soc.arch}) | {figures} | {kl(twin, emulator):.5f} |", flush=True)


if __name__ == "__main__":
    main()
