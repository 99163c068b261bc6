"""Bringing a phone's folders up to date, by pushing only what changed.

Once a file has arrived whole, an empty stamp is made beside it. The stamp's name holds the file's
checksum, and its size and time on the phone, so one listing shows what is current.
"""

from __future__ import annotations

import posixpath
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path

import attrs

from npuc.ir import progress
from npuc.ir.files import FileCheck
from npuc.ir.sizes import size_text
from npuc.runtime.device.adb import Phone
from npuc.runtime.device.layout import ROOT

_STAMP = ".pushed"
_STAMPED_FACTS = "%s-%Y"


@attrs.frozen
class Transfer:
    source: Path
    check: FileCheck


@attrs.frozen
class Changes:
    """Paths are within `ROOT`. `obsolete` has each file's size."""

    outdated: dict[str, Transfer]
    obsolete: dict[str, int]

    @property
    def size(self) -> int:
        return sum(transfer.check.size for transfer in self.outdated.values())


def _stamp(name: str, check: FileCheck, facts: str) -> str:
    return f"{name}.{check.crc32:08x}-{facts}{_STAMP}"


def _receipt(name: str, check: FileCheck) -> str:
    """Where the runner notes that it has checked the file."""
    return f"{posixpath.dirname(name)}/{check.crc32:08x}.receipt"


def find_changes(phone: Phone, folders: Collection[str], wanted: Mapping[str, Transfer]) -> Changes:
    """What it takes for these folders to hold the wanted files, and nothing else."""
    listing = phone.shell(
        f"mkdir -p {ROOT} && cd {ROOT} && mkdir -p {shlex.join(folders)} && "
        f"find {shlex.join(folders)} -type f -exec stat -c '{_STAMPED_FACTS} %n' {{}} +"
    )
    rows = (line.partition(" ") for line in listing.splitlines())
    held = {name: facts for facts, _, name in rows if facts[:1].isdigit()}
    stamps = {name: _stamp(name, each.check, held.get(name, "")) for name, each in wanted.items()}
    current = {name for name, stamp in stamps.items() if stamp in held}
    kept = current | {stamps[name] for name in current}
    kept |= {_receipt(name, wanted[name].check) for name in current}
    return Changes(
        {name: transfer for name, transfer in wanted.items() if name not in current},
        {name: int(facts.partition("-")[0]) for name, facts in held.items() if name not in kept},
    )


def free_space(phone: Phone) -> int | None:
    """In bytes. None if `df` doesn't answer in the usual columns."""
    columns = phone.shell(f"df -k {posixpath.dirname(ROOT)}").split()
    return int(columns[-3]) * 1024 if len(columns) > 3 and columns[-3].isdigit() else None


def apply_changes(phone: Phone, changes: Changes) -> None:
    """It checks first that everything will fit, so that a full phone keeps what it has."""
    if changes.outdated and (free := free_space(phone)) is not None:
        needed = changes.size - sum(changes.obsolete.values())
        if needed > free:
            raise phone.full(f"it needs {size_text(needed)} more, and has {size_text(free)} free")
    if changes.obsolete:
        phone.shell(f"cd {ROOT} && rm -f {shlex.join(changes.obsolete)}")
    for name, transfer in progress.track(changes.outdated.items()):
        with progress.stage(f"{posixpath.basename(name)}, {size_text(transfer.check.size)}"):
            phone.push(transfer.source, f"{ROOT}/{name}")
        quoted = shlex.quote(name)
        stamp = _stamp(quoted, transfer.check, f"$(stat -c {_STAMPED_FACTS} {quoted})")
        # A file pushed from Windows has no execute bit.
        phone.shell(f"cd {ROOT} && chmod 755 {quoted} && touch {stamp}")


def forget(phone: Phone, folder: str) -> None:
    """Have a folder's files pushed again next time."""
    phone.shell(f"find {ROOT}/{folder} -name '*{_STAMP}' -exec rm -f {{}} +")
