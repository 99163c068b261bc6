"""Bundles with just the graphs that scoring needs, and the texts to score."""

import dataclasses
import inspect
import textwrap
import time
import tomllib
from contextlib import ExitStack
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from npuc.importers.model import import_model
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.arrays import Array
from npuc.ir.pass_manager import run_pipeline
from npuc.passes.steps.bind_kv_cache import BindKvCachePass
from npuc.passes.steps.specialize import SpecializePass
from npuc.runtime import scoring
from npuc.runtime.executors import open_executors
from npuc.runtime.stepper import Stepper
from npuc.targets.bundle.emitter import begin_bundle
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.compiling.compile import Request
from npuc.tools.compiling.jobs import JobOptions, run_jobs

WINDOW = 512


def texts(tokenizer: Tokenizer, prose: str) -> dict[str, list[list[int]]]:
    """Windows of the given prose, of two conversations, and of a module of Python's library."""
    chats = tomllib.loads(Path(__file__).with_name("chats.toml").read_text("utf-8"))["chats"]
    roles = ("user", "assistant")
    messages = [[{"role": roles[i % 2], "content": t} for i, t in enumerate(c)] for c in chats]
    return {
        "prose": scoring.windows(prose, tokenizer, WINDOW),
        "chat": [tokenizer.encode_chat(each, reply=False)[:WINDOW] for each in messages],
        "code": scoring.windows(inspect.getsource(textwrap), tokenizer, WINDOW)[3:6],
    }


def quantize(model: str, **flags: object) -> tuple[ModuleOp, float]:
    """The model as `npuc compile` quantizes it, and the CPU seconds that took."""
    passes = Request.from_flags(soc="SM8650", **flags).passes()
    end = next(at for at, each in enumerate(passes) if isinstance(each, BindKvCachePass))
    module, started = import_model(model), time.process_time()
    run_pipeline(module, passes[:end])
    return module, time.process_time() - started


def build(
    quantized: ModuleOp, folder: Path, soc: str, rows: int, context: int, finalize: bool
) -> Bundle:
    """One prefill step, with a wide head so that the emulator does not take a row at a time."""
    passes = Request.from_flags(soc=soc, context=context, share_weights=False).passes()
    start = next(at for at, each in enumerate(passes) if isinstance(each, BindKvCachePass))
    shapes = {"prefill": (f"{rows}x{context}",), "decode": (), "verify": (), "head_rows": 64}
    module = quantized.clone()
    for each in passes[start:]:
        is_specialize = isinstance(each, SpecializePass)
        run_pipeline(module, [dataclasses.replace(each, **shapes) if is_specialize else each])
    folder.mkdir(parents=True)
    begun = begin_bundle(module, folder)
    if not finalize:
        return begun.preview()
    begun.finish(run_jobs(begun.jobs, JobOptions()))
    return Bundle.open(folder)


def logits(bundle: Bundle, on: str, windows: list[list[int]], whole: bool = False) -> list[Array]:
    """Each window's, for its second half as `npuc eval` takes them, or else for all of it."""
    with ExitStack() as stack:
        stepper, found = Stepper(bundle.manifest, open_executors(bundle, on, None, stack)), []
        for tokens in windows:
            stepper.rewind(0)
            found.append(stepper.prefill(tokens[:-1], 0 if whole else len(tokens) // 2))
    return found
