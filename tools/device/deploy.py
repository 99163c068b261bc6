"""A deployment as a plain shell script, which needs only adb, Qualcomm's SDK and the NDK."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from npuc.runtime.device import build, genie, sdk
from npuc.runtime.device.adb import SOC_PROPERTY, SOC_VARIABLE
from npuc.runtime.device.install import listed_files, program_of
from npuc.runtime.device.layout import ROOT, Layout
from npuc.runtime.device.places import runner_options
from npuc.runtime.device.runner import request_line
from npuc.runtime.sampling import Sampler
from npuc.targets.bundle.folder import add_files
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.cpu import folder as cpu_folder
from npuc.targets.cpu.build import KERNEL_FLAGS
from npuc.targets.genie import CONFIGURATION
from npuc.tools.running.model import choose_drafter
from npuc.tools.running.prompts import load_tokenizer
from npuc.tools.running.settings import Settings

SCRIPT = "deploy.sh"
RUNNER_SOURCES = "runner"


@attrs.frozen
class Run:
    """What the script generates. With no `prompt`, it takes one from its own arguments."""

    prompt: Sequence[int] | None = None
    settings: Settings = attrs.Factory(Settings)
    threads: int | None = None
    serial: str | None = None


@attrs.frozen
class _Folder:
    """A folder as the script names it: by its full path, or by a variable."""

    path: Path = Path()
    variable: str | None = None

    def __truediv__(self, name: str) -> str:
        if self.variable:
            return f'"${self.variable}"/{shlex.quote(name)}'
        return shlex.quote(str(self.path / name))


def describe_steps(bundle: Bundle, run: Run) -> str:
    """The steps for this machine, with full paths. It needs no device and no NDK."""
    layout = Layout.of(bundle)
    bundle.check(listed_files(layout), contents=False)
    root = sdk.require_root(layout.sdk_files) if layout.sdk_files else Path()
    folders = map(_Folder, (bundle.path.absolute(), root, build.SOURCES.resolve()))
    return _script(bundle, run, [], *folders)


def write_script(bundle: Bundle, run: Run) -> Path:
    """Put the steps and the runner's sources in the bundle, so that it deploys without npuc."""
    layout = Layout.of(bundle)
    opening = ['bundle=$(cd "$(dirname "$0")" && pwd)']
    if layout.sdk_files:
        opening.append(f': "${{{sdk.ROOT_VARIABLE}:?set it to the folder of the QAIRT SDK}}"')
    if not layout.uses_genie:
        opening.append(f'sources="$bundle"/{RUNNER_SOURCES}')
    folders = (_Folder(variable=name) for name in ("bundle", sdk.ROOT_VARIABLE, "sources"))
    text = _script(bundle, run, opening, *folders)
    sources = [] if layout.uses_genie else [*build.library_sources(), build.RUNNER_MAIN]
    files = {f"{RUNNER_SOURCES}/{name}": (build.SOURCES / name).read_bytes() for name in sources}
    add_files(bundle.path, {SCRIPT: text.encode(), **files})
    (bundle.path / SCRIPT).chmod(0o755)
    return bundle.path / SCRIPT


def _script(
    bundle: Bundle, run: Run, opening: list[str], own: _Folder, root: _Folder, sources: _Folder
) -> str:
    layout = Layout.of(bundle)
    if run.serial:
        opening = [*opening, f"export ANDROID_SERIAL={shlex.quote(run.serial)}"]
    files = {
        **{f"{layout.libraries}/{file.name}": root / file.path for file in layout.sdk_files},
        **{f"{layout.folder}/{name}": own / name for name in layout.bundle_files},
    }
    if not layout.uses_genie:
        files[f"{layout.folder}/{build.RUNNER}"] = f'"$work"/{build.RUNNER}'
    arguments = "TEXT, in the model's chat template" if layout.uses_genie else "TOKEN_ID..."
    usage = [f'[ $# -gt 0 ] || {{ echo "usage: $0 {arguments}" >&2; exit 2; }}']
    sections = [
        [
            "#!/bin/sh",
            "# Puts a bundle on a phone, and runs it. Written by npuc deploy.",
            "set -eu",
        ],
        [*(usage if run.prompt is None else []), *opening],
        [*_check_soc(bundle)],
        [] if layout.uses_genie else [*_build(bundle, own, sources)],
        [*_push(layout, files)],
        [*(_run_genie if layout.uses_genie else _run_runner)(bundle, layout, run)],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _shell(line: str) -> str:
    return f"adb shell {shlex.quote(line)}"


def _check_soc(bundle: Bundle) -> Iterator[str]:
    if bundle.manifest.binaries:
        soc = shlex.quote(str(bundle.manifest.soc))
        yield "# A context binary runs only on the SoC that it was compiled for."
        yield f"soc=${{{SOC_VARIABLE}:-$(adb shell getprop {SOC_PROPERTY} </dev/null)}}"
        yield f"case $soc in {soc}*) ;; *)"
        yield f'    echo "the bundle is for" {soc} "and the phone has \'$soc\'" >&2; exit 1'
        yield "esac"


def _build(bundle: Bundle, own: _Folder, sources: _Folder) -> Iterator[str]:
    first, second = build.NDK_VARIABLES
    names = [*build.library_sources(), build.RUNNER_MAIN]
    parts = [f"-I {sources / '.'}", *(sources / name for name in names if name.endswith(".c"))]
    if bundle.manifest.cpu:
        parts += [own / name for name in build.cpu_sources(bundle) if name.endswith(".c")]
        parts.append(f"{shlex.join(build.model_definitions(bundle))} -I {own / cpu_folder.NAME}")
    yield "# Build the runner."
    yield f"ndk=${{{first}:-${{{second}:?set {first} to the folder of the Android NDK}}}}"
    yield "work=$(mktemp -d)"
    yield "trap 'rm -r \"$work\"' EXIT"
    yield " \\\n    ".join(
        [
            f'"$ndk"/{build.NDK_CLANG} {" ".join(build.ANDROID_FLAGS)}',
            " ".join(KERNEL_FLAGS),
            *parts,
            f'{" ".join(build.POSIX_LIBRARIES)} -o "$work"/{build.RUNNER}',
        ]
    )


def _push(layout: Layout, files: dict[str, str]) -> Iterator[str]:
    folders = dict.fromkeys(f"{ROOT}/{place.rpartition('/')[0]}" for place in files)
    yield "# Push what the phone needs."
    yield _shell(f"mkdir -p {shlex.join(folders)}")
    for place, source in files.items():
        yield f"adb push --sync {source} {shlex.quote(f'{ROOT}/{place}')}"
    yield _shell(f"cd {ROOT}/{layout.folder} && chmod 755 {program_of(layout)}")


def _run_runner(bundle: Bundle, layout: Layout, run: Run) -> Iterator[str]:
    tokenizer, settings = load_tokenizer(bundle), run.settings
    request = request_line(
        run.prompt or [],
        settings.max_tokens,
        Sampler(settings.sampling()),
        tokenizer.stop_tokens if tokenizer else (),
        choose_drafter(bundle, settings),
    )
    words = shlex.quote(request)
    if run.prompt is None:
        words = words.replace("[]", '[\'"$(IFS=,; echo "$*")"\']', 1)
    yield "# Run it. Token ids go in, and each `token` line that comes back has one."
    yield f"printf '%s\\n' {words} |"
    yield f"    {_shell(layout.line([program_of(layout), '.', *runner_options(run.threads)]))}"


def _run_genie(bundle: Bundle, layout: Layout, run: Run) -> Iterator[str]:
    settings, arguments = run.settings, genie.ARGUMENTS
    yield "# Run it. The prompt goes in a file, so that no shell reads it."
    if run.prompt is None:
        texts = {genie.PROMPT: '"$*"'}
        arguments = ("--config", CONFIGURATION, "--prompt_file", genie.PROMPT)
    else:
        drafter = choose_drafter(bundle, settings)
        files = genie.request_files(
            bundle, run.prompt, settings.max_tokens, settings.sampling(), drafter
        )
        texts = {name: shlex.quote(text) for name, text in files.items()}
    for name, text in texts.items():
        yield f"printf %s {text} |\n    {_shell(layout.writing(name))}"
    yield _shell(layout.line([program_of(layout), *arguments]))
