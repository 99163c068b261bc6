"""Generate text from a bundle, or from a model that is compiled first. With no prompt, chat."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from npuc.dialects.model import ports
from npuc.dialects.step.lookahead import LookaheadOptions
from npuc.importers.media.images import port_in
from npuc.ir import remarks
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.options import declared
from npuc.runtime.decoding import ContextError
from npuc.runtime.device import DEVICES
from npuc.runtime.executors import NPU_EXECUTORS
from npuc.targets.bundle.manifest import bundles_within, is_bundle
from npuc.targets.modes import mode_in
from npuc.tools.cli.support.arguments import Parser, add_flags, add_format, given_flags, print_json
from npuc.tools.cli.support.generation import add_reply_arguments, settings_of
from npuc.tools.cli.support.images import add_image_argument, given_images, typed_image
from npuc.tools.cli.support.speech import add_speech_arguments, check_speech_flags, transcribe
from npuc.tools.cli.support.streams import read_input
from npuc.tools.running.model import Model, bundle_for
from npuc.tools.running.reading import entry_for
from npuc.tools.running.reply import Reply
from npuc.tools.running.seeing import require_port, user_turn

_LOOKAHEAD_FLAGS = declared(LookaheadOptions)


def add_arguments(parser: Parser) -> None:
    add_model_arguments(parser)
    add_reply_arguments(parser, "without it, each line that you type is a turn of a chat")
    add_image_argument(parser)
    add_speech_arguments(parser)
    add_format(parser)


def add_model_arguments(parser: Parser, **several: Any) -> None:
    add, places = parser.add_argument, (*NPU_EXECUTORS, *DEVICES)
    about = "a bundle, or a hub name, a checkpoint or a GGUF file"
    add("model", **dict[str, Any](metavar="DIR|MODEL", help=about) | several)
    add("--on", choices=places, default="twin", help="what runs NPU graphs (default twin)")
    parser.set_defaults(option_classes=())
    parser.on_unknown_flags(_add_compile_flags)


def _add_compile_flags(parser: argparse.ArgumentParser) -> None:
    from npuc.tools.compiling.compile import (
        ALL_OPTIONS,  # running a bundle does without the compiler
    )

    add_flags(parser, ALL_OPTIONS, "compile options, for a MODEL", skip=_LOOKAHEAD_FLAGS)
    parser.set_defaults(option_classes=ALL_OPTIONS)


def run(args: argparse.Namespace) -> int:
    check_speech_flags(args)
    images = given_images(args)
    if args.audio:
        transcribe(args, opened_model(args))
        return 0
    settings = settings_of(args)
    if args.prompt is None and (args.format == "json" or args.raw):
        raise InputError(f"{'--raw' if args.raw else '--format json'} needs --prompt")
    if args.format != "json" and settings.keys() & {"logprobs", "prompt_logprobs"}:
        raise InputError("log probabilities are printed only with --format json")
    with opened_model(args) as model:
        entry_for(model.bundle.manifest, ports.Logits)
        if images:
            require_port(port_in(model.bundle.manifest.entries))
        if args.prompt is None:
            return _chat(model, _opening(args), settings, images)
        respond(model, args, settings, images)
    return 0


@contextmanager
def opened_model(args: argparse.Namespace) -> Iterator[Model]:
    """The one that `add_model_arguments`' flags name, compiled if it must be."""
    options = given_flags(args, args.option_classes)
    if not (looks_ahead := mode_in(options).looks_ahead):
        options = {name: value for name, value in options.items() if name not in _LOOKAHEAD_FLAGS}
    drafts = vars(args).get("speculate", "none") != "none" and not looks_ahead
    is_adapted = vars(args).get("adapter") or vars(args).get("adapters")
    if is_adapted and "adapter_rank" not in options and _is_a_model(Path(args.model).expanduser()):
        remedy = "add --adapter-rank 16, or the adapter's own rank; or merge it, with --lora"
        raise InputError(f"{args.model} would be compiled with no room for an adapter", help=remedy)
    with ExitStack() as plugins:
        if "load" in options:
            from npuc.ir import registry

            plugins.enter_context(registry.loaded(options["load"]))
        bundle = bundle_for(args.model, args.on, options, drafts, args.serial)
        if Path(args.model).expanduser() not in (bundle.path, bundle.path.parent):
            from npuc.tools.gate.gate import gate_summary

            print(f"[gate: {gate_summary(bundle.manifest.reports['gate'])}]", file=sys.stderr)
        with Model(bundle, args.on, args.threads, args.serial) as model:
            yield model


def _is_a_model(path: Path) -> bool:
    return not (is_bundle(path) or bundles_within(path))


def _opening(args: argparse.Namespace) -> list[dict[str, str]]:
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def prompt_of(args: argparse.Namespace, images: Sequence[Array] = ()) -> str | list[dict[str, Any]]:
    chat = [*_opening(args), user_turn(args.prompt, images)]
    return chat if _opening(args) or images else args.prompt


def respond(
    model: Model, args: argparse.Namespace, settings: dict[str, Any], images: Sequence[Array] = ()
) -> None:
    """Answer `--prompt`, in the chosen format."""
    reply = model.stream(prompt_of(args, images), **settings)
    if args.format == "json":
        print_json(_document(model, reply.finish()))
    else:
        _show(reply)
        print(_speed(model, reply, args.on), file=sys.stderr)
    if reply.fault:
        raise reply.failure()
    if reply.stop == "context":
        remarks.warn(f"the context of {model.context} tokens is full, so the reply ends here")


def _show(reply: Reply) -> None:
    """The reasoning goes to standard error, so that standard output holds only the answer."""
    reasoned = shown = 0
    try:
        for _ in itertools.chain(reply.stream_tokens(), [None]):
            has_turned = reply.reasoning and not shown and reply.text
            print(
                reply.reasoning[reasoned:],
                end="\n\n" * bool(has_turned),
                file=sys.stderr,
                flush=True,
            )
            print(reply.text[shown:], end="", flush=True)
            reasoned, shown = len(reply.reasoning), len(reply.text)
    finally:
        if reasoned and not shown:
            print(file=sys.stderr)
        if reply.text or not reply.tool_calls:
            print(flush=True)
    for call in reply.tool_calls:
        print(json.dumps(call, ensure_ascii=False), flush=True)


def _document(model: Model, reply: Reply) -> dict[str, Any]:
    record, graphs = reply.record, model.bundle.manifest.graphs
    return {
        "text": reply.text,
        "reasoning": reply.reasoning,
        "tokens": reply.tokens,
        "stop": reply.stop,
        "tool_calls": reply.tool_calls,
        "logprobs": [each._asdict() for each in reply.logprobs],
        "prompt_logprobs": [each._asdict() for each in reply.prompt_logprobs],
        "steps": reply.steps,
        "draft_steps": len(record.draft_steps),
        "prompt_tokens": record.prefilled,
        "prefill_graphs": [graphs[g].file for g in record.prefill_graphs if graphs[g].file],
        "bundle": str(model.bundle.path),
        "load_s": model.load_seconds,
        "first_token_s": record.first_token_s,
        "prefill_tokens_per_s": record.prefill_rate,
        "decode_tokens_per_s": record.decode_rate,
    }


def _speed(model: Model, reply: Reply, on: str) -> str:
    record = reply.record
    parts = [f"{record.prefilled} prompt tokens in {record.first_token_s:.2f} s"]
    if record.decode_rate:
        parts.append(f"{len(reply.tokens)} generated at {record.decode_rate:.1f} a second")
    if reply.steps and reply.steps != len(reply.tokens) - 1:
        parts.append(f"{(len(reply.tokens) - 1) / reply.steps:.2f} a step")
    if on in DEVICES:
        parts.insert(0, f"loaded in {model.load_seconds:.2f} s")
    elif model.bundle.manifest.binaries:
        parts.append(f"on the {on}: this is not a phone's speed")
    return f"[{', '.join(parts)}]"


def _chat(
    model: Model, opening: list[dict[str, str]], settings: dict[str, Any], images: list[Array]
) -> int:
    """Each turn runs only the tokens that the cache does not already hold."""
    if model.tokenizer is None or model.tokenizer.chat_template is None:
        raise InputError("the model has no chat template", help="use --prompt with --raw")
    at_terminal, messages = sys.stdin.isatty(), list(opening)
    if at_terminal:
        shows = "/image FILE adds an image to it, " * model.takes_images
        print(f"Type a message. {shows}/clear starts again, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            line = read_input(lambda: input("> " if at_terminal else "")).strip()
        except EOFError:
            return 0
        if line == "/clear":
            messages, images = list(opening), []
        elif model.takes_images and line.partition(" ")[0] == "/image":
            try:
                images = [*images, typed_image(line.removeprefix("/image").strip())]
            except InputError as error:
                if not at_terminal:
                    raise
                print(error, file=sys.stderr)
        elif line:
            full, images = _take_turn(model, messages, user_turn(line, images), settings), []
            if full and not at_terminal:
                flags = "--drop-turns" + " or --max-tiles" * model.takes_images
                raise InputError(full, help=f"use {flags}, or compile with a larger --context")
            if full:
                print(f"[{full}. Type /clear to start again.]", file=sys.stderr)


def _take_turn(
    model: Model, messages: list[dict[str, Any]], turn: dict[str, Any], settings: dict[str, Any]
) -> str | None:
    """Answer and extend `messages`. If the context is full, returns a sentence that says so."""
    if messages and (calls := messages[-1].get("tool_calls")):
        turn = {"role": "tool", "tool_call_id": calls[0]["id"], "content": turn["content"]}
    try:
        reply = model.stream([*messages, turn], **settings)
    except ContextError as error:
        needs = f"this turn needs {error.needed} tokens"
        return f"the context is full: {needs}, and it holds {model.context}"
    _show(reply)
    if reply.fault:
        if not sys.stdin.isatty():
            raise reply.failure()
        print(reply.failure(), file=sys.stderr)
        return None
    messages += [turn, reply.message]
    opening = messages[0]["role"] == "system"
    del messages[opening : opening + reply.dropped]
    if reply.stop == "context":
        cut = f"the context is full at {model.context} tokens, so that reply was cut short"
        if not settings.get("drop_turns"):
            return cut
        remarks.warn(cut)
    return None
