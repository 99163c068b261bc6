"""Which files go where on a phone, and the line that starts a program among them."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from npuc.runtime.device import sdk
from npuc.targets import genie
from npuc.targets.bundle.manifest import DRAFT, MANIFEST, Bundle
from npuc.targets.bundle.shipping import upgraded_files
from npuc.targets.cpu import folder as cpu_folder
from npuc.targets.socs import find_soc

ROOT = "/data/local/tmp/npuc"
_SYSTEM_SKELS = ("/vendor/dsp/cdsp", "/vendor/lib/rfsa/adsp", "/system/lib/rfsa/adsp", "/dsp")
_LONGEST_NAME = 64


@attrs.frozen
class Layout:
    """The `folder` that the program runs in, and the one with Qualcomm's files, within `ROOT`."""

    folder: str
    bundle_files: tuple[str, ...]
    sdk_files: tuple[sdk.SdkFile, ...]
    uses_genie: bool = False
    upgraded: Mapping[str, Path] = attrs.Factory(dict)
    """Those of the `bundle_files` that are not in the bundle: they are cached, or adapters."""

    @staticmethod
    def of(bundle: Bundle, adapters: Mapping[str, Path] = {}) -> Layout:
        manifest, uses_genie = bundle.manifest, genie.is_for_genie(bundle.manifest)
        own = [*_files_to_run(bundle), *adapters]
        arch = find_soc(str(manifest.soc)).arch if manifest.binaries else None
        name = re.sub(r"[^\w.-]", "_", bundle.path.resolve().name, flags=re.ASCII)
        return Layout(
            f"bundles/{name[:_LONGEST_NAME]}",
            tuple(genie.files_for_genie(manifest) if uses_genie else own),
            tuple(sdk.needed_files(sdk.ANDROID, arch, uses_genie) if arch else ()),
            uses_genie,
            {**upgraded_files(bundle), **adapters},
        )

    @staticmethod
    def for_probe(arch: int) -> Layout:
        """Enough to open the NPU, with no bundle."""
        return Layout("probe", (), tuple(sdk.needed_files(sdk.ANDROID, arch)))

    @property
    def libraries(self) -> str:
        return "genie" if self.uses_genie else "qnn"

    @property
    def listed_files(self) -> list[str]:
        """Those that the bundle's manifest has a checksum for."""
        return [name for name in self.bundle_files if name not in (MANIFEST, *self.upgraded)]

    def sources(self, bundle: Path, sdk_root: Path) -> dict[str, Path]:
        """Each file but the runner, by its place within `ROOT`."""
        return {
            **{f"{self.libraries}/{file.name}": sdk_root / file.path for file in self.sdk_files},
            **{f"{self.folder}/{name}": bundle / name for name in self.bundle_files},
            **{f"{self.folder}/{name}": path for name, path in self.upgraded.items()},
        }

    def line(self, words: Sequence[str]) -> str:
        """For the phone's shell."""
        libraries = f"{ROOT}/{self.libraries}"
        parts = [f"cd {ROOT}/{self.folder}"]
        if self.sdk_files:
            skels = ";".join([libraries, *_SYSTEM_SKELS])
            parts.append(f'export LD_LIBRARY_PATH={libraries} ADSP_LIBRARY_PATH="{skels}"')
        return " && ".join([*parts, f"exec {shlex.join(words)}"])

    def writing(self, name: str) -> str:
        """A line that saves its input as a file in the folder."""
        return f"cat > {ROOT}/{self.folder}/{name}"


def _files_to_run(bundle: Bundle) -> list[str]:
    manifest, draft = bundle.manifest, bundle.draft
    for_cpu = [cpu_folder.TABLE, cpu_folder.WEIGHTS] if manifest.cpu else []
    own = [MANIFEST, *manifest.binaries, *for_cpu]
    return [*own, *(f"{DRAFT}/{name}" for name in (_files_to_run(draft) if draft else ()))]
