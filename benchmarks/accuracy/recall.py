"""Whether facts from the start of a long prompt are recalled at its end, up a ladder of rungs.

    python -m benchmarks.accuracy.recall --text wiki.test.raw [--tokens N]

A fact is recalled if each token of its answer is the likeliest one. Floats run on the CPU.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import npuc
from benchmarks.accuracy import building
from npuc.importers.checkpoint import open_checkpoint
from npuc.runtime.executors import open_npu
from npuc.runtime.stepper import Stepper

FACTS = {
    "The code of the north gate is": " 48213",
    "The name of the keeper's parrot is": " Marmalade",
    "The spare key is hidden under the": " blue kettle",
    "The ferry to the island leaves at": " 17:35",
}
SOC, ROWS = "SM8650", 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, required=True, help="what comes in between")
    parser.add_argument("--tokens", type=int, default=7000)
    args = parser.parse_args()
    encode = open_checkpoint(args.model).require_tokenizer().encode
    tokens = encode("Remember these facts.\n" + "".join(f"{q}{a}.\n" for q, a in FACTS.items()))
    tokens += encode(args.text.read_text("utf-8"))[: args.tokens - len(tokens)]
    tokens += encode("\n\nHere are the facts from the start again.")
    answers = []
    for question, answer in reversed(FACTS.items()):
        tokens += encode(f"\n{question}")
        answers.append(range(len(tokens), len(tokens := tokens + encode(answer))))
        tokens += encode(".")
    context = -(-len(tokens) // 1024) * 1024

    def report(title: str, stepper: Stepper) -> None:
        best = np.pad(stepper.prefill(tokens, args.tokens).argmax(axis=1), (args.tokens + 1, 0))
        recalled = [all(best[at] == tokens[at] for at in answer) for answer in answers]
        print(f"{title}: {sum(recalled)} of {len(recalled)} {recalled}", flush=True)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        exact = npuc.compile(
            args.model, Path(folder, "cpu"), mode="cpu", quant="f32", context=context, gate=False
        )
        report("float", Stepper(exact, open_npu(exact, "twin", stack), None))
        module = building.quantize(args.model, SOC, context=context)
        rungs = [context // 8, context // 4, context // 2]
        bundle = building.build(module, Path(folder, "npu"), SOC, ROWS, context, rungs).preview()
        report("w8a16, on the twin", Stepper(bundle, building.twin_of(bundle)))


if __name__ == "__main__":
    main()
