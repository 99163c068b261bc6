"""lm-eval's score for a multiple-choice task through `npuc serve`, beside transformers'.

    python -m benchmarks.serving.harness HuggingFaceTB/SmolLM2-135M-Instruct BUNDLE...

It needs `pip install 'lm-eval[api,hf]'`. The task is the hundred questions of questions.txt.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np


def task_in(folder: Path) -> dict[str, Any]:
    lines = Path(__file__).with_name("questions.txt").read_text().splitlines()[1:]
    with (data := folder / "questions.jsonl").open("w") as file:
        for opening, *endings in (line.split(" | ") for line in lines):
            choices = sorted(endings)
            item = {"opening": opening, "choices": choices, "right": choices.index(endings[0])}
            print(json.dumps(item), file=file)
    return {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "opening",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }


@contextmanager
def serving(bundle: str) -> Iterator[str]:
    command = [Path(sys.executable).with_name("npuc"), "serve", bundle, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            yield next(line for line in server.stderr if line.startswith("serving")).split()[1]
        finally:
            server.terminate()


def scored(task: dict[str, Any], kind: str, **options: Any) -> tuple[float, np.ndarray]:
    """The share of right answers, and each ending's log probability."""
    found = lm_eval.simple_evaluate(
        kind, options, [dict(task)], batch_size=16, device="cpu", bootstrap_iters=0
    )
    samples = sorted(found["samples"]["endings"], key=lambda sample: sample["doc_id"])
    logprobs = [[logprob for logprob, _ in sample["filtered_resps"]] for sample in samples]
    return found["results"]["endings"]["acc,none"], np.array(logprobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("bundles", nargs="+")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        task = task_in(Path(folder))
        score, exact = scored(task, "hf", pretrained=args.model, dtype="float32")
        rows = [f"| transformers, in float | {score:.0%} | | |"]
        for bundle in args.bundles:
            with serving(bundle) as url:
                place = {"model": args.model, "base_url": f"{url}/completions"}
                score, found = scored(task, "local-completions", **place)
            same, off = np.mean(found.argmax(1) == exact.argmax(1)), np.abs(found - exact).mean()
            rows.append(f"| {bundle} | {score:.0%} | {same:.0%} | {off:.3f} |")
    print(
        "| through | right | the same answer | mean error in log probability |\n|---|---|---|---|"
    )
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
