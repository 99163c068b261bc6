"""Compiles one model by its family and by tracing, and compares the estimated cycles and the KL.

python -m benchmarks.traced.beside_family [MODEL]
"""

import sys
import tempfile
from pathlib import Path

import transformers

import npuc
from npuc.tools.speed.estimate import speed_report


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    module = transformers.AutoModelForCausalLM.from_pretrained(name)
    print("| route | prefill cycles | decode cycles | KL |\n|---|---|---|---|")
    for route, model, tokenizer in (("traced", module, name), ("family", name, None)):
        with tempfile.TemporaryDirectory() as folder:
            bundle = npuc.compile(
                model,
                Path(folder, "bundle"),
                tokenizer=tokenizer,
                soc="SM8650",
                extra_graphs=False,
                emulator_check="none",
            )
            speed, kl = speed_report(bundle), bundle.manifest.reports["gate"]["kl"]
        assert speed is not None
        prefill, decode = speed["first_token"][0]["cycles"], speed["decode"]["cycles"]
        print(f"| {route} | {prefill:,.0f} | {decode:,.0f} | {kl:.5f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
