"""Writing the project for an app: the library's sources, and what a device needs of bundles."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from npuc.importers.tokenizers.tokenizer import FILES as TOKENIZER_FILES
from npuc.ir import progress, remarks
from npuc.ir.diagnostics import InputError
from npuc.runtime.device import build
from npuc.runtime.device.layout import Layout
from npuc.targets.bundle.folder import add_files
from npuc.targets.bundle.manifest import MANIFEST, Bundle, bundles_within, is_bundle
from npuc.targets.bundle.shipping import shipped_manifest
from npuc.targets.socs import find_soc
from npuc.targets.text.tables import TEXT_TABLES, text_tables
from npuc.targets.text.words import NotReproducibleError
from npuc.tools.running.prompts import load_tokenizer

PROJECT = build.SOURCES.with_name("app")
BUNDLE = "bundle"
_HEADER = "npuc.h"
_GRADLE = "android/build.gradle.kts"
_Files: TypeAlias = Iterator[tuple[str, bytes | Path]]


def write_app(source: Path, output: Path, ids_only: bool = False) -> list[Bundle]:
    """`source` is a bundle, or a folder with one for each SoC. Others' files in `output` stay."""
    paths = [source] if is_bundle(source) else [*bundles_within(source).values()] or [source]
    bundles = [Bundle.open(path) for path in paths]
    here, there = source.resolve(), output.resolve()
    if there.is_relative_to(here) or here.is_relative_to(there / BUNDLE) or is_bundle(output):
        raise InputError(f"{output} would mix the app with a bundle", help="name another folder")
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is not a folder", help="name a new or an empty one")
    places = ["."] if len(bundles) == 1 else [path.name for path in paths]
    with progress.stage("write the app"):
        files = dict(_project(bundles))
        for bundle, place in zip(bundles, places, strict=True):
            within = Path(BUNDLE, place).as_posix()
            files |= {f"{within}/{name}": each for name, each in _device_files(bundle, ids_only)}
        if chips := [
            _chip(b, place) for b, place in zip(bundles, places, strict=True) if b.manifest.binaries
        ]:
            files[f"{BUNDLE}/chips.json"] = json.dumps({"bundles": chips}, indent=1).encode()
        output.mkdir(parents=True, exist_ok=True)
        add_files(output, files)
    return bundles


def runtime_version(bundles: Sequence[Bundle]) -> str | None:
    """That of the Qualcomm runtime that loads them all. None if they don't use the NPU."""
    sdks = (str(bundle.manifest.sdk) for bundle in bundles if bundle.manifest.binaries)
    versions = [[*map(int, re.findall(r"\d+", sdk)[:3])] for sdk in sdks]
    return ".".join(map(str, max(versions))) if versions else None


def _project(bundles: Sequence[Bundle]) -> _Files:
    for path in PROJECT.rglob("*"):
        if path.is_file():
            yield path.relative_to(PROJECT).as_posix(), path
    for name, path in build.library_sources(with_host=False).items():
        yield f"{'include' if name == _HEADER else 'src'}/{name}", path
    gradle, version = (PROJECT / _GRADLE).read_text(encoding="utf-8"), runtime_version(bundles)
    if version is None:
        gradle = re.sub(r".*\n.*@QNN_VERSION@.*\n", "", gradle)
    yield _GRADLE, gradle.replace("@QNN_VERSION@", str(version)).encode()


def _device_files(bundle: Bundle, ids_only: bool) -> _Files:
    layout = Layout.of(bundle)
    if layout.uses_genie or not bundle.manifest.steps:
        cause = "is for Genie" if layout.uses_genie else "holds no language model"
        raise InputError(
            f"the bundle {bundle.path} {cause}", help="compile the model without --runtime genie"
        )
    bundle.check(layout.listed_files)
    yield from ((name, bundle.path / name) for name in layout.listed_files)
    yield from (dict(layout.upgraded) | {MANIFEST: shipped_manifest(bundle)}).items()
    if (tokenizer := load_tokenizer(bundle)) is None:
        if not ids_only:
            remarks.warn("the model has no tokenizer, so the app takes only token ids")
        return
    made_from = bundle.manifest.files[TOKENIZER_FILES[0]].crc32
    try:
        yield TEXT_TABLES, text_tables(tokenizer, made_from, with_text=not ids_only)
    except NotReproducibleError as error:
        raise InputError(
            f"the native library cannot reproduce {error}",
            help="add --ids-only, and have the app make its own token ids",
        ) from None


def _chip(bundle: Bundle, place: str) -> dict[str, object]:
    """What `chips.c` chooses by."""
    soc = find_soc(str(bundle.manifest.soc))
    return {
        "folder": place,
        "soc": soc.name,
        "soc_model": soc.model,
        "htp_version": soc.arch,
        "vtcm_mb": bundle.manifest.vtcm_mb or 0,
        "sdk": runtime_version([bundle]),
    }
