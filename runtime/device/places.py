"""Opening a bundle in a program of its own: on a phone, on this NPU, or on the emulator."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import closing
from typing import TypeAlias

from npuc.ir import cache, remarks
from npuc.ir.diagnostics import InputError, unknown_name
from npuc.runtime.device import DEVICES
from npuc.runtime.device.adb import Phone
from npuc.runtime.device.genie import GenieDecoder
from npuc.runtime.device.in_place import site_here
from npuc.runtime.device.install import install
from npuc.runtime.device.runner import RunnerDecoder
from npuc.runtime.threads import check_threads
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.bundle.released_cpu import table_for
from npuc.targets.htp.backend import read_metadata
from npuc.targets.socs import CPU_ONLY, find_soc

RUNNER_PLACES = (*DEVICES, "emulator")
"""On the emulator, the runner rehearses what it would do on a device."""

DeviceDecoder: TypeAlias = RunnerDecoder | GenieDecoder


def phone_soc(serial: str | None = None, offered: Collection[str] = ()) -> str:
    """If the bundles on offer have one for the CPU, that is for any phone that has no other."""
    phone = Phone.find(serial)
    if CPU_ONLY not in offered:
        return phone.soc().name
    try:
        if (name := phone.soc().name) in offered:
            return name
        cause = f"no bundle is for the phone's {name}"
    except InputError as error:
        cause = error.diagnostics[0].message
    remarks.warn(f"{cause}, so the CPU's bundle runs")
    return CPU_ONLY


def runner_options(threads: int | None) -> list[str]:
    check_threads(threads)
    return ["--threads", str(threads)] if threads else []


def open_decoder(
    bundle: Bundle, on: str, threads: int | None = None, serial: str | None = None
) -> closing[DeviceDecoder]:
    manifest, options = bundle.manifest, runner_options(threads)
    if on not in RUNNER_PLACES:
        raise unknown_name("place to run", on, RUNNER_PLACES)
    if serial and on != "adb":
        raise InputError("--serial chooses a phone, so it needs --on adb")
    if not manifest.steps:
        raise InputError("this bundle holds graphs, but no model to run")
    if on == "adb":
        site = install(bundle, Phone.find(serial))
        if site.layout.uses_genie:
            return closing(GenieDecoder(bundle, site))
        return closing(RunnerDecoder(manifest, site, [*options, "--receipts", "."]))
    if on == "emulator" and manifest.binaries:
        _check_emulable(bundle)
        options += ["--emulate", str(find_soc(str(manifest.soc)).model)]
    if table := table_for(bundle):
        options += ["--cpu-table", str(table)]
    options += ["--receipts", str(cache.folder("digests").absolute())]
    return closing(RunnerDecoder(manifest, site_here(bundle, on == "emulator"), options))


def _check_emulable(bundle: Bundle) -> None:
    bundle.check(bundle.binaries)
    if any(read_metadata(bundle.path / name).shares_weights for name in bundle.binaries):
        raise InputError(
            "Qualcomm's emulator cannot load a binary whose graphs share weights",
            help="compile with --no-share-weights",
        )
