"""Times npuc-opt on a small file, beside xdsl-opt, and on up to ten times SmolLM2's layers.

python -m benchmarks.opt_time
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import attrs
from xdsl.dialects.builtin import ModuleOp

from npuc.importers.checkpoint import read_config
from npuc.ir.text import save_module
from npuc.ir.weights import stored

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIPELINE = "decompose-rmsnorm,fuse-rmsnorm,name-tensors,clean-up"
NPUC_OPT, XDSL_OPT = "npuc.tools.cli.opt", "xdsl.tools.xdsl_opt"
SMALL = Path(__file__).parents[1] / "tests" / "tools" / "opt" / "attention_block.mlir"


def measure(folder: Path, runs: int, module: str, *words: object) -> str:
    """The median wall and CPU seconds, with bytecode cached as it is once installed."""
    variables = {**os.environ, "PYTHONPYCACHEPREFIX": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-m", module, *map(str, words), "-o", str(folder / "out.mlir")]
    walls, cpus = [], []
    for _ in range(runs):
        start, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(command, env=variables, check=True)
        walls.append(time.perf_counter() - start)
        cpus.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used)
    return f"{statistics.median(walls):.2f} s ({statistics.median(cpus):.2f} s of CPU)"


def main(folder: Path) -> None:
    (folder / "empty.mlir").write_text("func.func @nothing() {\n  func.return\n}\n")
    print("xdsl-opt, an empty function:", measure(folder, 7, XDSL_OPT, folder / "empty.mlir"))
    print("npuc-opt, an empty function:", measure(folder, 7, NPUC_OPT, folder / "empty.mlir"))
    print("npuc-opt, an attention block:", measure(folder, 7, NPUC_OPT, SMALL, "-p", PIPELINE))
    for layers in (30, 60, 150, 300):
        config = attrs.evolve(read_config(MODEL), layers=layers, tied=False)
        weights = {name: stored(folder / "unread", name) for name in config.tensor_shapes()}
        module = ModuleOp([config.function(weights)])
        save_module(module, folder / "model.mlir")
        timing = measure(folder, 3, NPUC_OPT, folder / "model.mlir", "-p", PIPELINE)
        print(f"npuc-opt, {layers} layers, {sum(1 for _ in module.walk())} ops:", timing)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
