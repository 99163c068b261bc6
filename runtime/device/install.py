"""Putting a bundle on a phone. Whatever can be refused is refused before anything is pushed."""

from __future__ import annotations

from pathlib import Path

from npuc.ir import progress, remarks
from npuc.ir.files import FileCheck
from npuc.runtime.device import compatibility, push, sdk
from npuc.runtime.device.adb import Phone
from npuc.runtime.device.build import RUNNER, android_compiler, build_runner
from npuc.runtime.device.layout import ROOT, Layout
from npuc.runtime.device.sites import OnPhone
from npuc.targets.bundle.manifest import Bundle


def program_of(layout: Layout) -> str:
    return f"{ROOT}/{layout.libraries}/{sdk.GENIE_PROGRAM}" if layout.uses_genie else f"./{RUNNER}"


def install(bundle: Bundle, phone: Phone) -> OnPhone:
    layout, manifest, root = Layout.of(bundle), bundle.manifest, Path()
    bundle.check(layout.listed_files, contents=False)
    if manifest.binaries:
        compatibility.check_chip(manifest, phone.soc())
        root = sdk.require_root(layout.sdk_files)
        if version := sdk.version_of(root):
            compatibility.check_sdk(manifest, version)
        else:
            remarks.warn(f"{root} has no sdk.yaml; the bundle needs QNN {manifest.sdk} or later")
    phone.check_architecture()
    return _update(phone, layout, layout.sources(bundle.path, root), bundle)


def install_probe(phone: Phone) -> OnPhone:
    """The runner and QNN alone, which is enough to find out whether the NPU opens."""
    layout = Layout.for_probe(phone.soc().arch)
    return _update(phone, layout, layout.sources(Path(), sdk.require_root(layout.sdk_files)), None)


def _update(
    phone: Phone, layout: Layout, sources: dict[str, Path], bundle: Bundle | None
) -> OnPhone:
    if not layout.uses_genie:
        sources[f"{layout.folder}/{RUNNER}"] = build_runner(android_compiler())
    listed = {f"{layout.folder}/{name}": name for name in layout.listed_files}
    checks = (
        {place: bundle.manifest.files[name] for place, name in listed.items()} if bundle else {}
    )
    wanted = {
        place: push.Transfer(source, checks.get(place) or FileCheck.of(source))
        for place, source in sources.items()
    }
    folders = [layout.folder, *([layout.libraries] if layout.sdk_files else [])]
    with progress.stage("push to the phone"):
        changes = push.find_changes(phone, folders, wanted)
        if bundle:
            bundle.check(name for place, name in listed.items() if place in changes.outdated)
        push.apply_changes(phone, changes)
    return OnPhone(phone, layout, program_of(layout), changes)
