"""Writing the project for an app: the library's sources, and what a device needs of bundles."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import attrs

from npuc.importers.tokenizers.tokenizer import FILES as TOKENIZER_FILES
from npuc.ir import progress, remarks
from npuc.ir.diagnostics import InputError, RefusalError
from npuc.ir.sizes import size_text
from npuc.runtime.device import build, engine, maven
from npuc.runtime.device.layout import Layout
from npuc.runtime.library import Library
from npuc.targets.bundle.folder import add_files
from npuc.targets.bundle.manifest import MANIFEST, Bundle, bundles_within, is_bundle
from npuc.targets.bundle.shipping import shipped_manifest
from npuc.targets.htp.limits import SESSION_BYTES
from npuc.targets.socs import Soc, find_soc
from npuc.targets.text.tables import TEXT_TABLES, text_tables
from npuc.targets.text.words import NotReproducibleError
from npuc.tools.adapting.files import carried_by
from npuc.tools.running.prompts import load_tokenizer

PROJECT = build.SOURCES.with_name("app")
BUNDLE, BUNDLES = "bundle", "bundles"
"""The folder of an app's only model, and the one with a folder for each of several."""
_HEADER = "npuc.h"
_GRADLE = "android/build.gradle.kts"
_Files: TypeAlias = Iterator[tuple[str, bytes | Path]]


@attrs.frozen
class Shipped:
    """One model of an app: its `folder` there, and its bundles by their folders within that."""

    folder: str
    bundles: Mapping[str, Bundle]

    @staticmethod
    def of(source: Path, folder: str) -> Shipped:
        """`source` is a bundle, or a folder with one for each SoC."""
        paths = [source] if is_bundle(source) else [*bundles_within(source).values()] or [source]
        places = ["."] if len(paths) == 1 else [path.name for path in paths]
        return Shipped(folder, dict(zip(places, map(Bundle.open, paths), strict=True)))

    @property
    def on_npu(self) -> dict[str, Bundle]:
        return {place: each for place, each in self.bundles.items() if each.manifest.binaries}

    @property
    def fallback(self) -> str | None:
        return next((place for place in self.bundles if place not in self.on_npu), None)

    def for_htp(self, version: int) -> list[Bundle]:
        return [each for each in self.on_npu.values() if _soc_of(each).arch == version]

    def npu_bytes(self, version: int) -> int:
        return max(map(_npu_bytes, self.for_htp(version)), default=0)


@attrs.frozen
class App:
    models: Sequence[Shipped]
    budget: int | None
    """Of the NPU's memory, for all of them together."""

    @property
    def socs(self) -> list[Soc]:
        return [*dict.fromkeys(_soc_of(b) for m in self.models for b in m.on_npu.values())]

    @property
    def htp_versions(self) -> list[int]:
        return sorted({soc.arch for soc in self.socs})

    @property
    def qnn_runtime(self) -> str | None:
        """The version on Maven that loads them all. None if they don't use the NPU."""
        sdks = [str(b.manifest.sdk) for model in self.models for b in model.on_npu.values()]
        return maven.maven_version(max(sdks, key=maven.version_in)) if sdks else None

    @functools.cached_property
    def npu_bytes(self) -> dict[int, dict[str, int]]:
        """What each model takes of the budget, on each version of the HTP."""
        return {
            version: {model.folder: model.npu_bytes(version) for model in self.models}
            for version in (self.htp_versions if self.budget else ())
        }


def write_app(
    sources: Sequence[Path],
    output: Path,
    ids_only: bool = False,
    budget: int | None = None,
    adapters: Sequence[tuple[str, str]] = (),
) -> App:
    """Others' files in `output` stay. Several models get one session of the NPU to share."""
    models = [*map(Shipped.of, sources, _folders_for(sources))]
    app = App(models, budget or (SESSION_BYTES if len(models) > 1 else None))
    _check_output(sources, output)
    carried = carried_by([each for model in models for each in model.bundles.values()], adapters)
    with progress.stage("write the app"):
        files = dict(_project(app))
        for model in models:
            for place, bundle in model.bundles.items():
                within = Path(model.folder, place).as_posix()
                own = _device_files(bundle, ids_only, carried[bundle.path])
                files |= {f"{within}/{name}": each for name, each in own}
            if model.on_npu:
                files[f"{model.folder}/chips.json"] = _chips(model, app.budget)
        _check_chips(app)
        output.mkdir(parents=True, exist_ok=True)
        add_files(output, files)
    return app


def _folders_for(sources: Sequence[Path]) -> list[str]:
    if len(sources) == 1:
        return [BUNDLE]
    names: dict[str, Path] = {}
    for source in sources:
        if (name := _name_of(source).casefold()) in names:
            raise InputError(
                f"{names[name]} and {source} would both be {BUNDLES}/{_name_of(source)} in the app",
                help="give one of the folders another name",
            )
        names[name] = source
    return [f"{BUNDLES}/{_name_of(source)}" for source in sources]


def _name_of(source: Path) -> str:
    """A link keeps its own name."""
    return source.name if source.name.strip(".") else source.resolve().name


def _check_output(sources: Sequence[Path], output: Path) -> None:
    there = output.resolve()
    if is_bundle(output) or any(
        there.is_relative_to(here) or {there / BUNDLE, there / BUNDLES} & {here, *here.parents}
        for here in map(Path.resolve, sources)
    ):
        raise InputError(f"{output} would mix the app with a bundle", help="name another folder")
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is not a folder", help="name a new or an empty one")


def _check_chips(app: App) -> None:
    for version, sizes in app.npu_bytes.items():
        if app.budget and (total := sum(sizes.values())) > app.budget:
            each = ", ".join(f"{name} {size_text(size)}" for name, size in sizes.items() if size)
            raise RefusalError(
                f"on HTP v{version} the models need {size_text(total)} of the NPU's memory "
                f"({each}), and the budget is {size_text(app.budget)}",
                help="compile one with --mode cpu, a shorter --context or fewer bits, or raise "
                "--npu-memory if the chip has more",
            )
    for model, soc in itertools.product(app.models, app.socs):
        if model.fallback is None and not model.for_htp(soc.arch):
            remedy = f"compile that model with --soc {soc.name} too, or with --soc cpu"
            remarks.warn(f"nothing in {model.folder} runs on {soc.name}", help=remedy)
    if app.qnn_runtime:
        maven.warn_of_gaps(app.qnn_runtime, app.htp_versions)


def _npu_bytes(bundle: Bundle) -> int:
    """The library counts, so that it comes to the same on the phone."""
    with Library(bundle, threads=1) as library:
        return int(library.facts["npu_bytes"])


def _project(app: App) -> _Files:
    for path in PROJECT.rglob("*"):
        if path.is_file():
            yield path.relative_to(PROJECT).as_posix(), path
    for name, path in build.library_sources(with_host=False).items():
        yield f"{'include' if name == _HEADER else 'src'}/{name}", path
    yield from engine.engine_files()
    gradle = (PROJECT / _GRADLE).read_text(encoding="utf-8")
    if app.qnn_runtime is None:
        gradle = gradle.partition("\n// Qualcomm's runtime")[0]
    gradle = gradle.replace("@HTP_VERSIONS@", ",".join(map(str, app.htp_versions)))
    yield _GRADLE, gradle.replace("@QNN_VERSION@", str(app.qnn_runtime)).encode()


def _device_files(bundle: Bundle, ids_only: bool, adapters: Mapping[str, Path]) -> _Files:
    layout = Layout.of(bundle, adapters)
    if layout.uses_genie or not bundle.manifest.steps:
        cause = "is for Genie" if layout.uses_genie else "holds no language model"
        raise InputError(
            f"the bundle {bundle.path} {cause}", help="compile the model without --runtime genie"
        )
    bundle.check(layout.listed_files)
    yield from ((name, bundle.path / name) for name in layout.listed_files)
    yield from (dict(layout.upgraded) | {MANIFEST: shipped_manifest(bundle, adapters)}).items()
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


def _chips(model: Shipped, budget: int | None) -> bytes:
    """What `chips.c` chooses by."""
    chips = [
        {
            "folder": place,
            "soc": (soc := _soc_of(bundle)).name,
            "soc_model": soc.model,
            "htp_version": soc.arch,
            "vtcm_mb": bundle.manifest.vtcm_mb or 0,
            "sdk": ".".join(map(str, maven.version_in(str(bundle.manifest.sdk)))),
        }
        for place, bundle in model.on_npu.items()
    ]
    fields = {"bundles": chips, "fallback": model.fallback, "npu_memory": budget}
    return json.dumps({key: value for key, value in fields.items() if value}, indent=1).encode()


def _soc_of(bundle: Bundle) -> Soc:
    return find_soc(str(bundle.manifest.soc))
