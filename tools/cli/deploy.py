"""Put a bundle on a phone with all that it needs, and check that it loads or run a prompt."""

import argparse
import shlex
import shutil
from pathlib import Path
from typing import Any

from npuc.dialects.model import ports
from npuc.dialects.model.ports import Audio
from npuc.ir.diagnostics import InputError
from npuc.ir.files import replacing
from npuc.ir.sizes import parse_size, size_text
from npuc.runtime.decoding import check_prompt
from npuc.runtime.device.build import android_compiler, build_runner
from npuc.runtime.device.layout import ROOT
from npuc.runtime.device.places import RUNNER_PLACES, open_decoder
from npuc.runtime.device.sites import OnPhone
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.cpu.build import Compiler
from npuc.tools.adapting.files import carried_by
from npuc.tools.cli.run import prompt_of, respond
from npuc.tools.cli.support.arguments import add_format, print_json
from npuc.tools.cli.support.generation import (
    add_adapters_argument,
    add_reply_arguments,
    settings_of,
)
from npuc.tools.device.deploy import Run, describe_steps, write_script
from npuc.tools.running.model import Model, choose_bundle
from npuc.tools.running.prompts import encode_prompt, load_tokenizer
from npuc.tools.running.reading import entry_for
from npuc.tools.running.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "bundles", type=Path, nargs="+", metavar="DIR", help="with --app, one for each model"
    )
    parser.add_argument(
        "--on",
        choices=RUNNER_PLACES,
        default="adb",
        help="a phone (the default), this machine's own NPU, or the runner on Qualcomm's emulator",
    )
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--dry-run", action="store_true", help="only print the steps, as a shell script")
    instead("--script", action="store_true", help="only write the steps to DIR/deploy.sh")
    instead(
        "--write-runner",
        type=Path,
        metavar="FILE",
        help="only build the runner: with the NDK, or for --on npu with the compiler in CC",
    )
    instead("--app", type=Path, metavar="OUT", help="only write a CMake and Android project there")
    parser.add_argument(
        "--ids-only", action="store_true", help="with --app: leave out the tokenizer and template"
    )
    parser.add_argument(
        "--npu-memory",
        metavar="SIZE",
        help="with --app: the most that its models may hold together (default for several: 3.75GB)",
    )
    add_adapters_argument(parser, "to send along under that name")
    add_reply_arguments(parser, "run it on this prompt", skip={"adapter"})
    add_format(parser)


def run(args: argparse.Namespace) -> int:
    if args.app:
        return _write_app(args)
    if args.ids_only or args.npu_memory:
        raise InputError(f"{'--ids-only' if args.ids_only else '--npu-memory'} needs --app")
    if len(args.bundles) > 1:
        raise InputError("only --app takes several bundles", help="deploy them one at a time")
    bundle = Bundle.open(choose_bundle(args.bundles[0].expanduser(), args.on, args.serial))
    adapters = carried_by([bundle], args.adapters)[bundle.path]
    if len(adapters) > 1 and (args.prompt is not None or args.dry_run or args.script):
        raise InputError("a run is under one adapter", help="give --adapter once")
    args.adapter = min(adapters.values(), default=None)
    if args.dry_run or args.script:
        steps = _scripted_run(bundle, args, adapters)
        if args.dry_run:
            text = describe_steps(bundle, steps)
            _say(args, {"script": text}, text.rstrip())
        else:
            path = write_script(bundle, steps)
            _say(args, {"path": str(path)}, str(path))
    elif args.write_runner:
        built = build_runner(android_compiler() if args.on == "adb" else Compiler.of_host())
        with replacing(args.write_runner) as partial:
            shutil.copy(built, partial)
        _say(args, {"path": str(args.write_runner)}, str(args.write_runner))
    elif args.prompt is None:
        _load(bundle, args, adapters)
    else:
        settings = settings_of(args)
        with Model(bundle, args.on, args.threads, args.serial, native=True) as model:
            respond(model, args, settings)
    return 0


def _write_app(args: argparse.Namespace) -> int:
    from npuc.tools.device.app import write_app

    if args.prompt is not None or args.system is not None or settings_of(args) != {"raw": False}:
        raise InputError(
            "--app runs nothing, so it takes no prompt or settings", help="the app gives its own"
        )
    output, sources = args.app.expanduser(), [each.expanduser() for each in args.bundles]
    budget = None if args.npu_memory is None else parse_size(args.npu_memory, "--npu-memory")
    app = write_app(sources, output, args.ids_only, budget, args.adapters)
    socs = [soc.name for soc in app.socs]
    folder, build = (shlex.quote(str(path)) for path in (output, output / "build"))
    lines = [
        f"wrote {output}, "
        + (f"for {', '.join(socs)} and QNN {app.qnn_runtime}" if socs else "for any CPU"),
        *(f"{m.folder} falls back to the CPU" for m in app.models if m.on_npu and m.fallback),
        *(
            f"on HTP v{version} it takes {size_text(sum(sizes.values()))} of the NPU's memory, "
            f"within the budget of {size_text(app.budget or 0)}"
            for version, sizes in app.npu_bytes.items()
        ),
        f"  cmake -S {folder} -B {build} && cmake --build {build}",
        *(_way_to_use(output, m.folder, next(iter(m.bundles.values()))) for m in app.models),
    ]
    document = {
        "path": str(output),
        "socs": socs,
        "qnn_runtime": app.qnn_runtime,
        "models": [{"folder": m.folder, "runs_on_any_cpu": bool(m.fallback)} for m in app.models],
        "npu_memory": app.budget,
        "npu_bytes": {f"v{version}": sizes for version, sizes in app.npu_bytes.items()},
    }
    _say(args, document, "\n".join(lines))
    return 0


def _way_to_use(app: Path, folder: str, bundle: Bundle) -> str:
    declared = bundle.manifest.entries
    hears = any(each.port(Audio) for each in declared)
    if any(entry.generates for entry in declared) and not hears:
        return f"  {shlex.join([str(app / 'build/npuc-chat'), str(app / folder)])}"
    calls = "npuc_transcribe" if hears else "npuc_embed or npuc_rerank"
    return f"on {app / folder}, call {calls}, as {app / 'include/npuc.h'} describes"


def _say(args: argparse.Namespace, document: dict[str, Any], text: str) -> None:
    if args.format == "json":
        print_json(document)
    else:
        print(text)


def _scripted_run(bundle: Bundle, args: argparse.Namespace, adapters: dict[str, Path]) -> Run:
    if args.on != "adb":
        raise InputError(f"the script is for a phone, and --on {args.on} has nothing to push")
    settings, tokens = Settings(**settings_of(args)), None
    if settings.stop or settings.tools or settings.json_schema is not None:
        raise InputError(
            "the script gives only token ids, so it has no --stop, --tools or --json-schema",
            help="use `npuc run --on adb`",
        )
    if args.prompt is not None:
        entry_for(bundle.manifest, ports.Logits)
        context = bundle.manifest.context
        tokens = encode_prompt(prompt_of(args), load_tokenizer(bundle), settings, context).tokens
        check_prompt(tokens, bundle.manifest.context, bundle.manifest.vocabulary)
    return Run(tokens, settings, args.threads, args.serial, adapters)


def _load(bundle: Bundle, args: argparse.Namespace, adapters: dict[str, Path]) -> None:
    with open_decoder(bundle, args.on, args.threads, args.serial) as decoder:
        document: dict[str, Any] = {"load_s": decoder.load_seconds or None, **decoder.facts}
        lines = [f"it loads in {decoder.load_seconds:.2f} s"] if decoder.load_seconds else []
        if isinstance(site := decoder.site, OnPhone):
            folder, pushed = f"{ROOT}/{site.layout.folder}", site.changes.outdated
            document |= {"serial": site.phone.serial, "folder": folder, "pushed": [*pushed]}
            work = f"pushed {len(pushed)} files, {size_text(site.changes.size)}"
            lines.insert(0, f"{site.phone.serial}:{folder}: {work if pushed else 'up to date'}")
            lines += [f"pushed {site.put(file, place)}" for place, file in adapters.items()]
    _say(args, document, "\n".join(lines))
