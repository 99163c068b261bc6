"""What drafts gain: the NPU's estimated speed-up with host time, and the CPU's measured one.

    python -m benchmarks.speculation npu --work DIR [--model olmo] [--prompts NAME]
    python -m benchmarks.speculation cpu --work DIR [--threads N]

docs/guides/speculation.md says what is replayed, estimated and measured. Bundles, replies and
estimates are kept in DIR and used again, so empty it after a change to the compiler.
"""

import argparse
import json
import shutil
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import attrs

import npuc
from benchmarks.npu.replay import Prices, Replay, planned_as_npu, stand_in
from benchmarks.random_checkpoints import config_of
from npuc.importers.checkpoint import open_checkpoint
from npuc.ir import cache
from npuc.ir.pipeline import fingerprint
from npuc.runtime.decoding import Record, Request
from npuc.runtime.executors import graph_loader
from npuc.runtime.library import Library
from npuc.runtime.planning import cheapest
from npuc.runtime.sampling import Sampling
from npuc.runtime.twin import Twin
from npuc.targets.bundle.emitter import begin_bundle
from npuc.targets.bundle.manifest import Bundle, is_bundle
from npuc.targets.bundle.step_costs import sampling_microseconds
from npuc.targets.socs import find_soc
from npuc.tools.compiling import compile as compiling
from npuc.tools.compiling.staging import content_key, run_cached
from npuc.tools.speed.estimate import Estimator

PROMPTS = tomllib.loads(Path(__file__).with_name("speculation_prompts.toml").read_text())
SOC, CONTEXT, LOOP = "SA8255", 1024, 12


@attrs.frozen
class Subject:
    model: str
    shape: str
    draft: str | None = None
    draft_shape: str = ""


SUBJECTS = {
    "smollm2": Subject(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "smollm2-1.7b",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "smollm2-135m",
    ),
    "olmo": Subject("allenai/OLMo-2-0425-1B-Instruct", "olmo-2-1b-as-llama"),
}


@attrs.frozen
class Outcome:
    """A reply with drafts, and its time without and with them."""

    record: Record
    plain: float
    drafted: float


def before_any_loop(tokens: list[int]) -> list[int]:
    """The reply up to where it starts to repeat a run of its own, which any drafter would guess."""
    seen = set()
    for start in range(len(tokens) - LOOP + 1):
        if (run := tuple(tokens[start : start + LOOP])) in seen:
            return tokens[:start]
        seen.add(run)
    return tokens


def report(title: str, each: Iterable[Outcome]) -> None:
    outcomes = [*each]
    tokens = sum(len(x.record.tokens) - 1 for x in outcomes)
    steps = sum(len(x.record.step_rows) for x in outcomes)
    passes = sum(len(x.record.draft_steps) for x in outcomes)
    gain = sum(x.plain for x in outcomes) / sum(x.drafted for x in outcomes)
    worst = min(x.plain / x.drafted for x in outcomes)
    figures = (
        f"{tokens:,} | {tokens / steps:.2f} | {passes / steps:.1f} | {gain:.2f}× | {worst:.2f}×"
    )
    print(f"| {title} | {figures} |", flush=True)


class Benchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.subject, self.work = args, SUBJECTS[args.model], args.work / args.model
        self.prompts = PROMPTS[args.prompts][: args.count]
        if not is_bundle(folder := self.work / "cpu"):
            draft = self.subject.draft
            npuc.compile(self.subject.model, folder, mode="cpu", draft=draft, gate=False)
        self.bundle = Bundle.open(folder)

    def replies(self, temperature: float) -> Iterator[tuple[list[int], list[int]]]:
        """Each prompt's tokens, and what the CPU's 8-bit model answers."""
        path = self.work / "replies.json"
        known = json.loads(path.read_text()) if path.exists() else {}
        with npuc.Model(self.bundle, threads=self.args.threads) as model:
            assert model.tokenizer is not None
            for seed, text in enumerate(self.prompts):
                prompt = model.tokenizer.encode_chat([{"role": "user", "content": text}])
                settings = {
                    "max_tokens": self.args.tokens,
                    "temperature": temperature,
                    "seed": seed,
                }
                if (key := json.dumps([text, settings])) not in known:
                    known[key] = model.generate(prompt, **settings).tokens
                    path.write_text(json.dumps(known))
                yield prompt, before_any_loop(known[key])

    def race(self) -> Iterator[Outcome]:
        """Two conversations take turns at each token, so that other work slows them alike."""
        clock: Callable[[], float] = (
            time.process_time if self.args.threads == 1 else time.perf_counter
        )
        with npuc.Model(self.bundle, threads=self.args.threads) as model:
            for text in self.prompts:
                replies = [
                    model.conversation().stream(text, speculate=name, max_tokens=self.args.tokens)
                    for name in ("none", None)
                ]
                streams, seconds = [reply.stream_tokens() for reply in replies], [0.0, 0.0]
                while before_any_loop(replies[0].tokens) == replies[0].tokens:
                    tokens = []
                    for side, stream in enumerate(streams):
                        is_decoding, started = bool(replies[side].tokens), clock()
                        tokens.append(next(stream, None))
                        seconds[side] += is_decoding * (clock() - started)
                    if tokens[0] != tokens[1]:
                        raise SystemExit(f"drafts changed the reply to: {text}")
                    if tokens[0] is None:
                        break
                yield Outcome(replies[1].record, *seconds)

    def draft_on_twin(self, request: compiling.Request) -> Bundle:
        """As a compile makes it, but for its context binary."""
        opened = open_checkpoint(str(self.subject.draft))
        module = request.drafting.module_of(
            opened, open_checkpoint(self.subject.model).to_module(None)
        )
        passes, key = request.passes(), content_key(module)
        if not is_bundle(folder := self.work / cache.key_of(key, fingerprint(passes))[:16]):
            lowered = run_cached(module, passes, key)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            begin_bundle(lowered, folder).preview()
        return Bundle.open(folder)

    def estimate(self, quant: str, estimator: Estimator, scratch: Path) -> None:
        subject, config = self.subject, config_of(self.subject.shape)
        flags = {"soc": SOC, "context": CONTEXT, "quant": quant, "draft": subject.draft}
        request = compiling.Request.from_flags(**flags, **json.loads(self.args.options))
        request = request.for_model(config)
        prices = Prices(subject.shape, request.options, self.work, estimator)
        if subject.draft is None:
            bundle = planned_as_npu(self.bundle, prices.steps, scratch)
            library, replay, of_draft = Library(bundle, threads=self.args.threads), None, None
        else:
            own = request.for_draft(config_of(subject.draft_shape), config)
            draft = self.draft_on_twin(attrs.evolve(own, drafting=request.drafting))
            of_draft = Prices(subject.draft_shape, own.options, self.work, estimator)
            bundle = stand_in(prices.steps, config.vocabulary, draft, scratch)
            twin = Twin(graph_loader(draft), find_soc(SOC).arch, self.args.threads)
            library = Library(bundle, replay := Replay(config.vocabulary), 1, twin)
            quant += f", draft at {own.options.quantization.quant or 'w8a16'}"

        def outcome(prompt: Sequence[int], reply: list[int], sampling: Sampling) -> Outcome:
            if replay:
                replay.text = [*prompt, *reply]
            asked, record = Request(prompt, len(reply), sampling, drafter="default"), Record()
            if [*library.conversation().generate(asked, record)] != reply:
                raise SystemExit("drafts changed a reply")

            def price(rows: int) -> float:
                step = cheapest(prices.steps, len(prompt) + len(reply), rows)
                assert step is not None
                return prices(step, rows)

            drafting = 0.0
            if of_draft:
                steps = draft.manifest.steps
                drafting = sum(of_draft(steps[at], rows) for at, rows in record.draft_steps)
            choosing = (count := len(reply) - 1) * sampling_microseconds(config.vocabulary)
            checking = sum(map(price, record.step_rows))
            return Outcome(record, count * price(1) + choosing, drafting + checking + choosing)

        for temperature in self.args.temperatures:
            replies = enumerate(self.replies(temperature))
            outcomes = (outcome(*x, Sampling(temperature=temperature, seed=n)) for n, x in replies)
            report(f"{quant}, temperature {temperature:g}", outcomes)
        for name, priced in (("model", prices), ("draft", of_draft)):
            if priced:
                print(f"  the {name}: {priced.describe()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("on", choices=("npu", "cpu"))
    parser.add_argument("--work", type=Path, required=True, metavar="DIR")
    parser.add_argument("--model", choices=SUBJECTS, default="smollm2")
    parser.add_argument("--prompts", choices=PROMPTS, default="held out")
    parser.add_argument("--count", type=int, help="of the prompts, from the first")
    parser.add_argument("--tokens", type=int, default=128, help="the most in a reply")
    parser.add_argument("--quant", nargs="+", choices=("w8a16", "fast"), default=["w8a16", "fast"])
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.0, 0.7])
    parser.add_argument("--options", default="{}", help="more of the NPU's compile, as JSON")
    parser.add_argument("--threads", type=int, help="with 1, the CPU's time is in CPU seconds")
    benchmark = Benchmark(args := parser.parse_args())
    columns = ("tokens", "tokens a step", "draft passes a step", "speed-up", "worst prompt")
    print(f"| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    if args.on == "cpu":
        report("CPU, measured", benchmark.race())
        return
    with Estimator(SOC) as estimator, tempfile.TemporaryDirectory(dir=args.work) as scratch:
        for quant in args.quant:
            benchmark.estimate(quant, estimator, Path(scratch, quant))


if __name__ == "__main__":
    main()
