"""Running the native runner on this machine: on its own NPU, or on Qualcomm's emulator."""

from __future__ import annotations

import importlib.util
import os
import platform
from pathlib import Path

import attrs

from npuc.ir.diagnostics import InputError
from npuc.runtime.device import sdk
from npuc.runtime.device.build import build_runner
from npuc.runtime.device.sites import Here
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.cpu.build import Compiler
from npuc.targets.htp.library import require_libraries
from npuc.targets.socs import SOCS, find_soc

_SYSTEMS = {"Linux": sdk.LINUX, "Windows": sdk.WINDOWS}
_VERSIONS = sorted({soc.arch for soc in SOCS})


def own_system() -> sdk.System | None:
    """None unless this machine could have a Hexagon NPU."""
    on_arm = platform.machine().lower() in ("aarch64", "arm64")
    return _SYSTEMS.get(platform.system()) if on_arm else None


def npu_environment(arch: int | None) -> dict[str, str]:
    """The variables by which the runner finds QNN, and QNN finds the skel for `arch`, or any."""
    if (system := own_system()) is None:
        raise InputError(
            f"--on npu needs Linux or Windows on a Snapdragon, and this is {platform.system()} on "
            f"{platform.machine()}",
            help="use --on adb for a phone, or --on emulator or twin here",
        )
    files = sdk.needed_files(system, arch)
    if (root := sdk.named_root()) is None:
        root = _wheel_folder()
    if (root / files[0].name).is_file():  # a wheel keeps them all in one folder
        files, skels = [attrs.evolve(file, path=file.name) for file in files], [root]
    else:
        skels = [root / sdk.skel_folder(each) for each in ([arch] if arch else _VERSIONS)]
    sdk.require_files(root, files)
    libraries = _searching(system.search_variable, [(root / files[0].path).parent])
    return libraries | _searching("ADSP_LIBRARY_PATH", skels, ";")


def _wheel_folder() -> Path:
    wheel = importlib.util.find_spec("onnxruntime_qnn")
    if wheel is None or wheel.origin is None:
        raise InputError(
            "Qualcomm's libraries are not installed",
            help="run `pip install onnxruntime-qnn`, or set QNN_SDK_ROOT",
        )
    return Path(wheel.origin).parent


def _searching(variable: str, folders: list[Path], separator: str = os.pathsep) -> dict[str, str]:
    return {variable: separator.join(filter(None, [*map(str, folders), os.environ.get(variable)]))}


def site_here(bundle: Bundle, emulated: bool) -> Here:
    manifest, variables = bundle.manifest, {}
    if manifest.binaries and emulated:
        variables = _searching("LD_LIBRARY_PATH", [require_libraries()])
    elif manifest.binaries:
        variables = npu_environment(find_soc(str(manifest.soc)).arch)
    runner = build_runner(Compiler.of_host())
    return Here((str(runner),), bundle.path, os.environ | variables)


def probe_here() -> Here:
    """The runner and QNN alone, which is enough to find out whether the NPU opens."""
    variables = os.environ | npu_environment(None)
    return Here((str(build_runner(Compiler.of_host())),), Path(), variables)
