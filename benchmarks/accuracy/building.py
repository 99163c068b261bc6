"""Bundles with just the graphs that scoring needs, and the texts to score."""

import dataclasses
import inspect
import textwrap
import tomllib
from collections.abc import Sequence
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from npuc.importers.model import import_model
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.arrays import Array
from npuc.ir.pass_manager import run_pipeline
from npuc.passes.steps.bind_kv_cache import BindKvCachePass
from npuc.passes.steps.specialize import SpecializePass
from npuc.runtime import scoring
from npuc.runtime.executors import Executor, graph_loader
from npuc.runtime.stepper import Stepper
from npuc.runtime.twin import Twin
from npuc.targets.bundle.emitter import Unfinished, begin_bundle
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.socs import find_soc
from npuc.tools.compiling.compile import Request
from npuc.tools.compiling.staging import content_key, run_cached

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


def quantize(model: str, soc: str, context: int = WINDOW, **flags: object) -> ModuleOp:
    """The model as `npuc compile` quantizes it. They share cached stages."""
    passes = Request.from_flags(soc=soc, context=context, **flags).passes()
    end = next(at for at, each in enumerate(passes) if isinstance(each, BindKvCachePass))
    module = import_model(model)
    return run_cached(module, passes[:end], content_key(module))


def build(
    quantized: ModuleOp,
    folder: Path,
    soc: str,
    rows: int,
    context: int,
    rungs: Sequence[int] = (),
    **flags: object,
) -> Unfinished:
    """Only prefill steps, with a wide head so that the emulator does not take a row at a time."""
    passes = Request.from_flags(soc=soc, context=context, share_weights=False, **flags).passes()
    start = next(at for at, each in enumerate(passes) if isinstance(each, BindKvCachePass))
    prefill = tuple(f"{rows}x{length}" for length in (context, *rungs))
    shapes = {"prefill": prefill, "decode": (), "verify": (), "head_rows": 64}
    module = quantized.clone()
    for each in passes[start:]:
        is_specialize = isinstance(each, SpecializePass)
        run_pipeline(module, [dataclasses.replace(each, **shapes) if is_specialize else each])
    folder.mkdir(parents=True)
    return begin_bundle(module, folder)


def twin_of(bundle: Bundle) -> Executor:
    return Twin(graph_loader(bundle), find_soc(str(bundle.manifest.soc)).arch)


def logits(
    bundle: Bundle, npu: Executor, windows: list[list[int]], whole: bool = False
) -> list[Array]:
    """Each window's, for its second half as `npuc eval` takes them, or else for all of it."""
    stepper, found = Stepper(bundle, npu), []
    for tokens in windows:
        stepper.start(len(tokens) - 1)
        found.append(stepper.prefill(tokens[:-1], 0 if whole else len(tokens) // 2))
    return found
