"""Checking a host and a device for what deploying needs, each part on its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Literal

import attrs

from npuc.ir.diagnostics import Diagnostic, NpucError
from npuc.ir.sizes import size_text
from npuc.runtime.decoding import Record, Request
from npuc.runtime.device import build, compatibility, in_place, push, sdk
from npuc.runtime.device.adb import Phone, find_adb
from npuc.runtime.device.install import install_probe
from npuc.runtime.device.layout import Layout
from npuc.runtime.device.places import open_decoder
from npuc.runtime.device.runner import Runner
from npuc.runtime.device.sites import Site
from npuc.targets import genie
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.cpu.build import Compiler
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.library import require_libraries
from npuc.targets.socs import SOCS, Soc

Status = Literal["ok", "warning", "failed"]


@attrs.frozen
class Checkup:
    """A warning is something that only other uses of npuc need."""

    subject: str
    status: Status
    detail: str
    diagnostics: tuple[Diagnostic, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return attrs.asdict(self) | {"diagnostics": [each.to_json() for each in self.diagnostics]}


@attrs.define
class Examination:
    """A check is left out when one that it rests on has failed."""

    bundle: Bundle | None = None
    on: str = "adb"
    serial: str | None = None
    failed: bool = attrs.field(default=False, init=False)
    _phone: Phone | None = attrs.field(default=None, init=False)
    _chip: Soc | None = attrs.field(default=None, init=False)
    _has_ndk: bool = attrs.field(default=False, init=False)

    def findings(self) -> Iterator[Checkup]:
        yield self._check("QNN compiler", _describe_compiler, needed=self.on == "emulator")
        yield self._check("C compiler", _describe_c_compiler, needed=self.on != "adb")
        if self.bundle:
            yield self._check("bundle", self._describe_bundle)
        if self.on == "adb":
            yield from self._phone_findings()
        if self.failed:
            return
        if self.bundle:
            yield self._check("first token", self._generate)
        elif self.on == "npu" or (self._phone and self._has_ndk):
            yield self._check("NPU", self._probe)

    def _check(self, subject: str, look: Callable[[], str], needed: bool = True) -> Checkup:
        try:
            return Checkup(subject, "ok", look())
        except NpucError as error:
            self.failed |= needed
            status: Status = "failed" if needed else "warning"
            return Checkup(subject, status, error.diagnostics[0].message, error.diagnostics)

    def _phone_findings(self) -> Iterator[Checkup]:
        manifest = self.bundle.manifest if self.bundle else None
        needs_ndk = manifest is not None and not genie.is_for_genie(manifest)
        yield (ndk := self._check("Android NDK", _describe_ndk, needs_ndk))
        self._has_ndk = ndk.status == "ok"
        yield (adb := self._check("adb", find_adb))
        if adb.status == "ok":
            yield self._check("phone", self._describe_phone)
        if manifest is None or manifest.binaries:
            if self._phone:
                yield self._check("SoC", self._describe_chip)
            yield self._check("QAIRT SDK", self._describe_sdk)

    def _describe_bundle(self) -> str:
        assert self.bundle
        manifest = self.bundle.manifest
        self.bundle.check(manifest.files)
        return (
            f"whole, for {f'{manifest.soc} and QNN {manifest.sdk}' if manifest.soc else 'the CPU'}"
        )

    def _describe_phone(self) -> str:
        phone = Phone.find(self.serial)
        phone.check_architecture()
        self._phone, free = phone, push.free_space(phone)
        return (
            f"{phone.serial}, {phone.property('ro.product.model')}, Android "
            f"{phone.property('ro.build.version.release')}"
            + ("" if free is None else f", {size_text(free)} free")
        )

    def _describe_chip(self) -> str:
        assert self._phone
        self._chip = self._phone.soc()
        if self.bundle:
            compatibility.check_chip(self.bundle.manifest, self._chip)
        return f"{self._chip}, {self._chip.vtcm_mb} MB of VTCM"

    def _describe_sdk(self) -> str:
        if self.bundle:
            files = Layout.of(self.bundle).sdk_files
        elif self._chip:
            files = Layout.for_probe(self._chip.arch).sdk_files
        else:  # with no chip known, those that every chip needs
            files = tuple(sdk.needed_files(sdk.ANDROID, None))
        version = sdk.version_of(root := sdk.require_root(files))
        if self.bundle and version:
            compatibility.check_sdk(self.bundle.manifest, version)
        return f"{version or 'of unknown version'}, in {root}"

    def _probe(self) -> str:
        site: Site = install_probe(self._phone) if self._phone else in_place.probe_here()
        runner = Runner(site, ["--probe"], None)
        runner.process.close()
        return f"it opens ({_listed(runner.facts)})"

    def _generate(self) -> str:
        assert self.bundle
        with open_decoder(self.bundle, self.on, serial=self.serial) as decoder:
            record = Record()
            [*decoder.generate(Request([0], max_tokens=1), record)]
        facts = f" ({_listed(decoder.facts)})" if decoder.facts else ""
        return f"in {record.first_token_s:.2f} s, after {decoder.load_seconds:.2f} s to load{facts}"


def _listed(facts: dict[str, str]) -> str:
    return ", ".join(f"{name.replace('_', ' ')}: {value}" for name, value in facts.items())


def _describe_compiler() -> str:
    folder = require_libraries()
    with Backend(SOCS[0]) as backend:
        return f"QNN {backend.sdk()}, in {folder}"


def _describe_c_compiler() -> str:
    return " ".join(Compiler.of_host().command)


def _describe_ndk() -> str:
    return build.android_compiler().command[0]
