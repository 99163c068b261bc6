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
from npuc.ir.sizes import size_text
from npuc.runtime.decoding import check_prompt
from npuc.runtime.device.build import android_compiler, build_runner
from npuc.runtime.device.layout import ROOT
from npuc.runtime.device.places import RUNNER_PLACES, open_decoder
from npuc.runtime.device.sites import OnPhone
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.cpu.build import Compiler
from npuc.tools.cli.run import prompt_of, respond
from npuc.tools.cli.support.arguments import add_format, print_json
from npuc.tools.cli.support.generation import add_reply_arguments, settings_of
from npuc.tools.device.deploy import Run, describe_steps, write_script
from npuc.tools.running.model import Model, choose_bundle
from npuc.tools.running.prompts import encode_prompt, load_tokenizer
from npuc.tools.running.reading import entry_for
from npuc.tools.running.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="DIR")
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
    add_reply_arguments(parser, "run it on this prompt")
    add_format(parser)


def run(args: argparse.Namespace) -> int:
    if args.app:
        return _write_app(args)
    if args.ids_only:
        raise InputError("--ids-only needs --app")
    bundle = Bundle.open(choose_bundle(args.bundle.expanduser(), args.on, args.serial))
    if args.dry_run or args.script:
        steps = _scripted_run(bundle, args)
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
        _load(bundle, args)
    else:
        settings = settings_of(args)
        with Model(bundle, args.on, args.threads, args.serial, native=True) as model:
            respond(model, args, settings)
    return 0


def _write_app(args: argparse.Namespace) -> int:
    from npuc.tools.device.app import runtime_version, write_app

    if args.prompt is not None or args.system is not None or settings_of(args) != {"raw": False}:
        raise InputError(
            "--app runs nothing, so it takes no prompt or settings", help="the app gives its own"
        )
    bundles = write_app(args.bundle.expanduser(), output := args.app.expanduser(), args.ids_only)
    socs = [str(bundle.manifest.soc) for bundle in bundles if bundle.manifest.binaries]
    version = runtime_version(bundles)
    folder, build = (shlex.quote(str(path)) for path in (output, output / "build"))
    declared = bundles[0].manifest.entries
    hears = any(each.port(Audio) for each in declared)
    calls = "npuc_transcribe" if hears else "npuc_embed or npuc_rerank"
    lines = [
        f"wrote {output}, "
        + (f"for {', '.join(socs)} and QNN {version}" if socs else "for any CPU"),
        f"  cmake -S {folder} -B {build} && cmake --build {build}",
        f"  {shlex.join([str(output / 'build/npuc-chat'), str(output / 'bundle')])}"
        if any(entry.generates for entry in declared) and not hears
        else f"then call {calls}, as {output / 'include/npuc.h'} describes",
    ]
    _say(args, {"path": str(output), "socs": socs, "qnn_runtime": version}, "\n".join(lines))
    return 0


def _say(args: argparse.Namespace, document: dict[str, Any], text: str) -> None:
    if args.format == "json":
        print_json(document)
    else:
        print(text)


def _scripted_run(bundle: Bundle, args: argparse.Namespace) -> Run:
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
    return Run(tokens, settings, args.threads, args.serial)


def _load(bundle: Bundle, args: argparse.Namespace) -> None:
    with open_decoder(bundle, args.on, args.threads, args.serial) as decoder:
        document: dict[str, Any] = {"load_s": decoder.load_seconds or None, **decoder.facts}
        lines = [f"it loads in {decoder.load_seconds:.2f} s"] if decoder.load_seconds else []
        if isinstance(site := decoder.site, OnPhone):
            folder, pushed = f"{ROOT}/{site.layout.folder}", site.changes.outdated
            document |= {"serial": site.phone.serial, "folder": folder, "pushed": [*pushed]}
            work = f"pushed {len(pushed)} files, {size_text(site.changes.size)}"
            lines.insert(0, f"{site.phone.serial}:{folder}: {work if pushed else 'up to date'}")
    _say(args, document, "\n".join(lines))
