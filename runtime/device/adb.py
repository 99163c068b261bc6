"""A phone, through the `adb` command."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

import attrs

from npuc.ir.diagnostics import Diagnostic, InputError, NpucError
from npuc.targets.socs import Soc, find_soc

SOC_VARIABLE = "NPUC_DEVICE_SOC"
SOC_PROPERTY = "ro.soc.model"
_PATIENCE_SECONDS = 60
_PLUG_IN = "plug it in with a data cable, and turn on USB debugging in its Developer options"
_STATES = {
    "unauthorized": (
        "has not authorized this computer",
        "unlock it and accept the USB debugging prompt; if none shows, unplug it and plug it in",
    ),
    "no permissions": (
        "cannot be opened by this user",
        "add yourself to the plugdev group and install Android's udev rules, then plug it in again",
    ),
    "offline": ("is offline", "unplug it and plug it in, or run `adb reconnect`"),
}


def find_adb() -> str:
    if found := shutil.which("adb"):
        return found
    raise InputError(
        "adb is not on PATH",
        help="install Android's platform tools (Debian: apt install adb), from "
        "https://developer.android.com/tools/releases/platform-tools",
    )


def _run(
    command: list[str], text: str = "", patience: float | None = _PATIENCE_SECONDS
) -> subprocess.CompletedProcess[str]:
    try:
        # Bytes in, since Windows would turn the text's line ends into its own.
        done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=patience)
    except subprocess.TimeoutExpired:
        message = f"adb gave no answer in {patience} seconds"
        raise InputError(message, help="plug the phone in again, or run `adb reconnect`") from None
    out, err = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    return subprocess.CompletedProcess(command, done.returncode, out, err)


def _failed(action: str, done: subprocess.CompletedProcess[str]) -> InputError:
    said = [line for line in f"{done.stdout}\n{done.stderr}".splitlines() if line.strip()]
    notes = tuple(f"adb says: {line}" for line in said[-3:])
    return InputError(Diagnostic(f"adb could not {action} (status {done.returncode})", notes=notes))


def list_devices(adb: str) -> dict[str, str]:
    """Each device's state, by its serial number."""
    if (done := _run([adb, "devices"])).returncode:
        raise _failed("list devices", done)
    rows = (line.split("\t", 1) for line in done.stdout.splitlines() if "\t" in line)
    return {serial: state.strip() for serial, state in rows}


@attrs.frozen
class Phone:
    adb: str
    serial: str

    @staticmethod
    def find(serial: str | None = None) -> Phone:
        """The one that is named, here or in ANDROID_SERIAL, or else the only one."""
        adb, serial = find_adb(), serial or os.environ.get("ANDROID_SERIAL")
        devices = list_devices(adb)
        if not devices:
            raise InputError("adb sees no device", help=_PLUG_IN)
        choose = f"choose with --serial, from: {', '.join(devices)}"
        if serial and serial not in devices:
            raise InputError(f"adb sees no device with the serial number {serial}", help=choose)
        if not serial and len(devices) > 1:
            raise InputError(f"adb sees more than one device: {', '.join(devices)}", help=choose)
        serial = serial or next(iter(devices))
        if (state := devices[serial]) != "device":
            known = (entry for name, entry in _STATES.items() if state.startswith(name))
            fault, remedy = next(known, ("is not ready", "wait until Android has started"))
            raise InputError(f"the device {serial} {fault} (adb says: {state})", help=remedy)
        return Phone(adb, serial)

    def command(self, *words: str) -> list[str]:
        return [self.adb, "-s", self.serial, *words]

    def shell(self, line: str, text: str = "") -> str:
        """Run a line in the phone's shell, with `text` as its input. adb quotes nothing."""
        if (done := _run(self.command("shell", line), text)).returncode:
            raise self._explain(f"run `{line[:60]}`", done)
        return done.stdout

    def push(self, source: Path, destination: str) -> None:
        done = _run(self.command("push", str(source.absolute()), destination), patience=None)
        if done.returncode:
            raise self._explain(f"push {source.name}", done)

    def property(self, name: str) -> str:
        return self.shell(f"getprop {name}").strip()

    def soc(self) -> Soc:
        if assumed := os.environ.get(SOC_VARIABLE):
            return find_soc(assumed)
        name = self.property(SOC_PROPERTY)
        # A trailing P marks the same chip without a modem.
        for spelling in filter(None, (name, name.removesuffix("P"))):
            try:
                return find_soc(spelling)
            except InputError:
                continue
        fault = f"has the SoC {name}, which npuc does not know" if name else "does not name its SoC"
        raise InputError(
            f"the device {self.serial} {fault}",
            help=f"if it is, or is built like, one in `npuc socs`, name that in {SOC_VARIABLE}; "
            "a bundle made with --mode cpu runs on any 64-bit phone",
        )

    def check_architecture(self) -> None:
        if (abi := self.property("ro.product.cpu.abi")) and abi != "arm64-v8a":
            raise InputError(f"the device {self.serial} is {abi}, and npuc needs arm64-v8a")

    def check_connection(self) -> None:
        if list_devices(self.adb).get(self.serial) != "device":
            raise InputError(
                f"the device {self.serial} was disconnected",
                help="plug it in and run this again: files that arrived whole are not sent twice",
            )

    def _explain(self, action: str, done: subprocess.CompletedProcess[str]) -> NpucError:
        self.check_connection()
        if "No space left on device" in done.stdout + done.stderr:
            return self.full(f"there was no space left to {action}")
        return _failed(action, done)

    def full(self, cause: str) -> InputError:
        return InputError(
            f"the device {self.serial} is full: {cause}",
            help="free some space; `adb shell rm -r /data/local/tmp/npuc` removes npuc's own files",
        )
