"""Serve bundles with OpenAI's API, under /v1."""

import argparse
import os
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from npuc.dialects.model import ports
from npuc.ir import remarks
from npuc.ir.diagnostics import InputError
from npuc.tools.adapting.files import files_for
from npuc.tools.cli.run import add_model_arguments, opened_model
from npuc.tools.cli.support.arguments import Parser, add_flags, given_flags
from npuc.tools.cli.support.generation import (
    add_adapters_argument,
    add_setting_arguments,
    named,
    settings_of,
)
from npuc.tools.running.model import Model, choose_drafter
from npuc.tools.running.reading import Reading, prompt_for
from npuc.tools.running.settings import TOOL_FIELDS, Settings

_KEY_VARIABLE = "NPUC_API_KEY"
OF_ONE_REPLY = {"seed", "raw", "stop", "max_tokens", "json_schema", "reuse_block", *TOOL_FIELDS}
OF_ONE_REPLY |= {"logprobs", "prompt_logprobs", "adapter", "adapter_strength"}


def add_arguments(parser: Parser) -> None:
    add_model_arguments(
        parser,
        nargs="+",
        metavar="[NAME=]DIR|MODEL",
        help="bundles, or hub names, checkpoints or GGUF files; requests choose one by its name",
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default %(default)s)")
    add("--port", type=int, default=8000, metavar="N", help="default %(default)s; 0 takes any")
    add(
        "--api-key",
        default=os.environ.get(_KEY_VARIABLE),
        metavar="KEY",
        help=f"what clients must send; {_KEY_VARIABLE} keeps it off the command line",
    )
    add(
        "--max-queue",
        type=int,
        default=16,
        metavar="N",
        help="the requests that may wait while another is answered (default %(default)s)",
    )
    add_adapters_argument(parser, "which requests choose by its name")
    add_setting_arguments(parser, skip=OF_ONE_REPLY)
    add_flags(parser, [Reading], "embedding and reranking")


def run(args: argparse.Namespace) -> int:
    import uvicorn

    from npuc.tools.serve.app import LOCAL_NAMES, Server

    if args.max_queue < 0:
        raise InputError(f"--max-queue must be 0 or more, not {args.max_queue}")
    if args.api_key == "":
        raise InputError("the API key is empty")
    defaults, is_local = settings_of(args), args.host in LOCAL_NAMES
    Reading.of(reading := given_flags(args, [Reading]))
    sources = _apart([*map(named, args.model)])
    _apart([*sources.items(), *args.adapters])
    with _listen(args.host, args.port) as listener, ExitStack() as opened:
        models = {
            name: opened.enter_context(
                opened_model(argparse.Namespace(**vars(args) | {"model": s}))
            )
            for name, s in sources.items()
        }
        _check(models, Settings.of(defaults), Reading.of(reading))
        if not is_local and args.api_key is None:
            remarks.warn(f"whoever can reach {args.host} can use the model", help="add --api-key")
        server = Server(
            models,
            adapters={name: _adapted(models, each) for name, each in args.adapters},
            most_waiting=args.max_queue,
            api_key=args.api_key,
            is_local=is_local,
            defaults=defaults,
            reading=reading,
        )
        host = f"[{args.host}]" if ":" in args.host else args.host
        print(f"serving http://{host}:{listener.getsockname()[1]}/v1", file=sys.stderr, flush=True)
        config = uvicorn.Config(server.app, log_level="warning", timeout_graceful_shutdown=1)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
    return 0


def _adapted(models: dict[str, Model], adapter: str) -> tuple[Model, Path]:
    (bundle, file), *others = files_for([model.bundle for model in models.values()], adapter)
    if others:
        message = f"{adapter} could be for {bundle.path} or for {others[0][0].path}"
        raise InputError(message, help="make a file for the one that you mean, with `npuc adapt`")
    return next(model for model in models.values() if model.bundle is bundle), file


def _apart(pairs: list[tuple[str, str]]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for name, source in pairs:
        if name in sources:
            raise InputError(
                f"{sources[name]} and {source} would both be called '{name}'",
                help=f"give one a name of its own, as NAME={source}",
            )
        sources[name] = source
    return sources


def _check(models: dict[str, Model], defaults: Settings, reading: Reading) -> None:
    """A flag must suit the models that it is for, and is refused if it is for none."""
    for name, model in models.items():
        if model.tokenizer is None:
            raise InputError(
                f"{name} has no tokenizer, so it cannot take text",
                help="put tokenizer.json beside its weights, and compile it again",
            )
    bundles = [model.bundle for model in models.values()]
    entries = [(bundle, entry) for bundle in bundles for entry in bundle.manifest.entries]
    texts = [(bundle, entry) for bundle, entry in entries if entry.port(ports.Tokens)]
    for bundle, _ in [each for each in texts if each[1].port(ports.Logits)] or texts:
        choose_drafter(bundle, defaults)
    for _, entry in [each for each in texts if not each[1].port(ports.Logits)] or texts:
        prompt_for(entry, reading)


def _listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is found at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        cause = os.strerror(code) if (code := getattr(error, "errno", 0) or 0) > 0 else error
        message = f"cannot listen on {host}, port {port}: {cause}"
        raise InputError(message, help="choose another --port or --host") from None
