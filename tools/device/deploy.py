"""A deployment as a plain shell script, which needs only adb, Qualcomm's SDK and the NDK."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from npuc.runtime.device import build, genie, sdk
from npuc.runtime.device.adb import SOC_PROPERTY, SOC_VARIABLE
from npuc.runtime.device.install import program_of
from npuc.runtime.device.layout import ROOT, Layout
from npuc.runtime.device.places import runner_options
from npuc.runtime.device.runner import request_line
from npuc.targets.bundle.folder import add_files
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.cpu.build import KERNEL_FLAGS
from npuc.targets.genie import CONFIGURATION
from npuc.tools.running.model import request_for
from npuc.tools.running.prompts import load_tokenizer
from npuc.tools.running.settings import Settings

SCRIPT = "deploy.sh"
RUNNER_SOURCES = "runner"
UPGRADED = "upgraded"


@attrs.frozen
class Run:
    """What the script generates. With no `prompt`, it takes one from its own arguments."""

    prompt: Sequence[int] | None = None
    settings: Settings = attrs.Factory(Settings)
    threads: int | None = None
    serial: str | None = None
    adapters: Mapping[str, Path] = attrs.Factory(dict)
    """The files to push, by their places in the bundle's folder. It runs under the only one."""


@attrs.frozen
class _Places:
    """Where the script finds its files, as words for the shell."""

    pushed: Mapping[str, str]
    """By their places on the phone."""
    sources: Sequence[str]
    """The runner's C files, and the flags that find their headers."""


def _runner_sources() -> dict[str, Path]:
    return build.library_sources() | {build.RUNNER_MAIN: build.SOURCES / build.RUNNER_MAIN}


def describe_steps(bundle: Bundle, run: Run) -> str:
    """The steps for this machine, with full paths. It needs no device and no NDK."""
    layout = Layout.of(bundle, run.adapters)
    bundle.check(layout.listed_files, contents=False)
    root = sdk.require_root(layout.sdk_files) if layout.sdk_files else Path()
    pushed = layout.sources(bundle.path.absolute(), root)
    sources = [f"-I{folder.resolve()}" for folder in build.INCLUDED_FOLDERS]
    sources += [str(path.resolve()) for path in _runner_sources().values() if path.suffix == ".c"]
    quoted = {place: shlex.quote(str(path)) for place, path in pushed.items()}
    return _script(bundle, layout, run, [], _Places(quoted, [*map(shlex.quote, sources)]))


def write_script(bundle: Bundle, run: Run) -> Path:
    """Put the steps and the runner's sources in the bundle, so that it deploys without npuc."""
    layout = Layout.of(bundle, run.adapters)
    opening = ['bundle=$(cd "$(dirname "$0")" && pwd)']
    if layout.sdk_files:
        opening.append(f': "${{{sdk.ROOT_VARIABLE}:?set it to the folder of the QAIRT SDK}}"')
    added = {f"{UPGRADED}/{name}": path for name, path in layout.upgraded.items()}
    if not layout.uses_genie:
        added |= {f"{RUNNER_SOURCES}/{name}": path for name, path in _runner_sources().items()}

    def own(name: str) -> str:
        return f'"$bundle"/{shlex.quote(name)}'

    pushed = {
        f"{layout.libraries}/{file.name}": f'"${sdk.ROOT_VARIABLE}"/{shlex.quote(file.path)}'
        for file in layout.sdk_files
    }
    for name in layout.bundle_files:
        is_upgraded = name in layout.upgraded
        pushed[f"{layout.folder}/{name}"] = own(f"{UPGRADED}/{name}" if is_upgraded else name)
    sources = [f"-I {own(RUNNER_SOURCES)}", *(own(name) for name in added if name.endswith(".c"))]
    text = _script(bundle, layout, run, opening, _Places(pushed, sources))
    add_files(bundle.path, {SCRIPT: text.encode(), **added})
    (bundle.path / SCRIPT).chmod(0o755)
    return bundle.path / SCRIPT


def _script(bundle: Bundle, layout: Layout, run: Run, opening: list[str], places: _Places) -> str:
    if run.serial:
        opening = [*opening, f"export ANDROID_SERIAL={shlex.quote(run.serial)}"]
    files = dict(places.pushed)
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
        [] if layout.uses_genie else [*_build(places.sources)],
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


def _build(sources: Sequence[str]) -> Iterator[str]:
    first, second = build.NDK_VARIABLES
    yield "# Build the runner."
    yield f"ndk=${{{first}:-${{{second}:?set {first} to the folder of the Android NDK}}}}"
    yield "work=$(mktemp -d)"
    yield "trap 'rm -r \"$work\"' EXIT"
    yield " \\\n    ".join(
        [
            f'"$ndk"/{build.NDK_CLANG} {" ".join(build.ANDROID_FLAGS)}',
            " ".join(KERNEL_FLAGS),
            *sources,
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
    request = request_for(bundle, load_tokenizer(bundle), run.prompt or [], run.settings)
    words = shlex.quote(
        request_line(attrs.evolve(request, adapter=min(run.adapters, default=None)))
    )
    if run.prompt is None:
        words = words.replace("[]", '[\'"$(IFS=,; echo "$*")"\']', 1)
    yield "# Run it. Token ids go in, and each `token` line that comes back has one."
    yield f"printf '%s\\n' {words} |"
    yield f"    {_shell(layout.line([program_of(layout), '.', *runner_options(run.threads)]))}"


def _run_genie(bundle: Bundle, layout: Layout, run: Run) -> Iterator[str]:
    arguments = genie.ARGUMENTS
    yield "# Run it. The prompt goes in a file, so that no shell reads it."
    if run.prompt is None:
        texts = {genie.PROMPT: '"$*"'}
        arguments = ("--config", CONFIGURATION, "--prompt_file", genie.PROMPT)
    else:
        files = genie.request_files(bundle, request_for(bundle, None, run.prompt, run.settings))
        texts = {name: shlex.quote(text) for name, text in files.items()}
    for name, text in texts.items():
        yield f"printf %s {text} |\n    {_shell(layout.writing(name))}"
    yield _shell(layout.line([program_of(layout), *arguments]))
