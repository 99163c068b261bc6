"""NPU speed by Qualcomm's cycle estimate, beside the usual lowering built in the same run.

    python -m benchmarks.npu.speed --text wikitext.txt --work DIR [SECTION ...]

Nothing here is measured on a phone. Each section's figures go to DIR/results.json, and the report
covers every section that is there, so sections can be run one at a time.
"""

import argparse
import json
from pathlib import Path

from benchmarks.npu import bundles, recipes, sweeps
from benchmarks.npu.common import Setting
from npuc.tools.cli.support.display import showing_progress

SECTIONS = {
    "steps": bundles.steps,
    "alone": bundles.alone,
    "accuracy": bundles.accuracy,
    "emulator": bundles.emulator,
    "others": sweeps.others,
    "choices": sweeps.choices,
    "recipes": recipes.recipes,
}


def table(rows: list[dict[str, object]]) -> str:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [columns, ["---"] * len(columns)]
    cells += [[str(row.get(column, "")) for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"by default all: {', '.join(SECTIONS)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--soc", default="SA8255", help="one that has an estimator")
    parser.add_argument("--text", type=Path, required=True, help="to measure KL on")
    parser.add_argument("--work", type=Path, required=True, help="for bundles and results")
    parser.add_argument(
        "--confirm",
        metavar="COMMAND",
        help="alone: ask this program, which prints the vendor's profile of a QNN JSON file",
    )
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    args.work.mkdir(parents=True, exist_ok=True)
    setting = Setting(args.model, args.soc, args.text, args.work, args.confirm)
    path, results = args.work / "results.json", {}
    for name in args.sections or SECTIONS:
        with showing_progress():
            tables = SECTIONS[name](setting)
        results = (json.loads(path.read_bytes()) if path.exists() else {}) | tables
        path.write_text(json.dumps(results, indent=1), encoding="utf-8")
    for title, rows in results.items():
        print(f"\n## {title}\n\n{table(rows)}")


if __name__ == "__main__":
    main()
