"""npuc's CPU mode beside llama.cpp: speed, memory and accuracy, in one run on the same threads.

    python benchmarks/cpu/compare.py MODEL --gguf q8_0=Q8.gguf --gguf q4_0=Q4.gguf --text FILE

The engines take turns, and each speed is the median of the rounds. llama.cpp runs with and without
flash attention, and is credited with the better of the two for each figure. It needs Linux.
"""

import argparse
import ctypes
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import npuc
from npuc.dialects.llm.mixtures import idle_weights
from npuc.dialects.step.simulate import logits_of
from npuc.importers.checkpoint import open_checkpoint
from npuc.importers.model import import_model
from npuc.ir.files import read_text
from npuc.runtime import scoring
from npuc.runtime.threads import default_threads
from npuc.targets.bundle.manifest import Bundle, is_bundle
from npuc.targets.cpu import folder
from npuc.targets.cpu.build import Compiler
from npuc.tools.running.prompts import load_tokenizer

HERE = Path(__file__).parent
PEERS = ("llama.cpp", "llama.cpp-flash")
WINDOW, FULL_CACHE = 512, 900
TOKENS = np.random.RandomState(0).randint(100, 250, FULL_CACHE).tolist()
PREFILLS = {"prefill, 128 tokens": 128, "prefill, 512 tokens": 512}
DECODES = {f"decode, {FULL_CACHE} cached": FULL_CACHE, "decode, empty cache": 0}


class Engine:
    def __init__(self, python: str, kind: str, path: Path, threads: int, stack: ExitStack) -> None:
        command = [python, str(HERE / "engines.py"), kind, str(path), str(threads)]
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process: Any = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        self.about = self.ask("about")

    def ask(self, task: str, tokens: list[int] | None = None, **details: Any) -> Any:
        request = json.dumps({"task": task, "tokens": tokens, **details})
        print(request, file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            sys.exit(f"{self._process.args} stopped:\n{self._log.read()[-2000:]}")
        time.sleep(0.02)  # its threads stop spinning before another engine's turn
        return json.loads(line)


def bandwidth_meter(weights: Path, threads: int, scratch: Path) -> Any:
    """A function that gives the bytes a second at which these threads can read the weights."""
    Compiler.of_host().write(scratch / "read.so", "-O2", "-shared", "-fPIC", HERE / "bandwidth.c")
    read_all = ctypes.CDLL(str(scratch / "read.so")).read_all
    read_all.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    mapped, passes = np.memmap(weights, np.uint8, "r"), 24
    share = len(mapped) // threads // 64 * 64

    def read_share(thread: int) -> None:
        for _ in range(passes):
            read_all(mapped.ctypes.data + thread * share, share)

    def measure() -> float:
        with ThreadPoolExecutor(threads) as pool:
            started = time.perf_counter()
            list(pool.map(read_share, range(threads)))
            return passes * threads * share / (time.perf_counter() - started)

    measure()
    return measure


def compare_speed(engines: dict[str, Engine], bundle: Bundle, args: Any, scratch: Path) -> None:
    weights = bundle.path / folder.WEIGHTS
    meter, bandwidths = bandwidth_meter(weights, args.threads, scratch), []
    speeds: dict[tuple[str, str], list[float]] = {}

    def take_turns(title: str, task: str, tokens: list[int], **details: int) -> None:
        for _ in range(args.rounds):
            for kind, engine in engines.items():
                speeds.setdefault((title, kind), []).append(engine.ask(task, tokens, **details))
            if task == "decode":
                bandwidths.append(meter())

    for engine in engines.values():
        engine.ask("prefill", TOKENS[:16])  # brings the weights into memory
    for title, count in PREFILLS.items():
        take_turns(title, "prefill", TOKENS[:count])
    for engine in engines.values():
        engine.ask("prefill", TOKENS[WINDOW:], cached=WINDOW)
    for title, cached in DECODES.items():
        take_turns(title, "decode", TOKENS[:1], cached=cached)

    bandwidth, config = median(bandwidths), open_checkpoint(args.model).config
    active = 1 - idle_weights(config.function().body.ops) / config.parameters
    token_bytes = sum(
        np.prod(c.type.shape) * np.dtype(c.type.dtype).itemsize / c.capacity
        for c in bundle.manifest.caches
    )
    for title in (*PREFILLS, *reversed(DECODES)):
        ours, theirs = median(speeds[title, "npuc"]), max(median(speeds[title, p]) for p in PEERS)
        note = ""
        if title in DECODES:
            limit = bandwidth / (active * weights.stat().st_size + DECODES[title] * token_bytes)
            note = f"{ours / limit:.0%} of the {limit:.0f} that {bandwidth / 1e9:.0f} GB/s allows"
        print(f"| {title} (tokens/s) | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} | {note} |")
    ours, *peers = (engine.ask("peak_bytes") / 1e6 for engine in engines.values())
    print(
        f"| peak resident memory (MB) | {ours:.0f} | {min(peers):.0f} | {ours / min(peers):.2f} | |"
    )


def compare_accuracy(engines: dict[str, Engine], bundle: Bundle, args: Any, scratch: Path) -> None:
    tokenizer, first = load_tokenizer(bundle), scoring.first_scored(WINDOW)
    assert tokenizer is not None
    exact, scores = import_model(args.model), {kind: scoring.Score() for kind in engines}
    for tokens in scoring.windows(read_text(args.text), tokenizer, WINDOW):
        reference = logits_of(exact, tokens[:-1])[first:]
        for kind, engine in engines.items():
            path = scratch / "logits.npy"
            engine.ask("save_logits", list(tokens[:-1]), first=first, path=str(path))
            scores[kind].add(np.load(path), reference, tokens[first + 1 :])
    for title, figure, digits in (("KL from float32", "kl", 4), ("perplexity", "perplexity", 2)):
        ours, *peers = (getattr(score, figure) for score in scores.values())
        print(
            f"| {title} | {ours:.{digits}f} | {min(peers):.{digits}f} | {ours / min(peers):.2f} | |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="the float checkpoint")
    parser.add_argument("--gguf", action="append", required=True, metavar="FORMAT=FILE")
    parser.add_argument("--text", type=Path, help="also compare KL and perplexity on this text")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=5, help="0 skips speed and memory")
    parser.add_argument("--bundles", type=Path, help="keep the bundles here, and reuse them")
    parser.add_argument("--llama-python", default=sys.executable, help="a Python with llama_cpp")
    args = parser.parse_args()
    for format, _, gguf in (pair.partition("=") for pair in args.gguf):
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            place = (args.bundles or scratch) / format
            if not is_bundle(place):
                npuc.compile(args.model, place, mode="cpu", quant=format)
            engines = {"npuc": Engine(sys.executable, "npuc", place, args.threads, stack)}
            for kind in PEERS:
                engines[kind] = Engine(args.llama_python, kind, Path(gguf), args.threads, stack)
            print(f"\n{args.threads} threads; {engines['npuc'].about}; {engines[PEERS[0]].about}\n")
            print(f"| {format} | npuc | llama.cpp | ratio | |\n|---|---|---|---|---|")
            if args.rounds:
                compare_speed(engines, Bundle.open(place), args, scratch)
            if args.text:
                compare_accuracy(engines, Bundle.open(place), args, scratch)


if __name__ == "__main__":
    main()
