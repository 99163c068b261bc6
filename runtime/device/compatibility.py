"""Whether a device can load a bundle's binaries. Left to itself, QNN would give only a number."""

from __future__ import annotations

from collections.abc import Mapping

from npuc.ir.diagnostics import RefusalError
from npuc.targets.bundle.manifest import Manifest
from npuc.targets.htp.versions import numbers_of
from npuc.targets.socs import Soc, find_soc, soc_with_model


def check_chip(manifest: Manifest, chip: Soc) -> None:
    made_for = find_soc(str(manifest.soc))
    if made_for != chip:
        raise RefusalError(
            f"the bundle was compiled for {made_for}, and the device has {chip}",
            help=f"compile the model again with --soc {chip.name}",
        )
    _check_vtcm(manifest, chip.vtcm_mb)


def _check_vtcm(manifest: Manifest, vtcm_mb: int) -> None:
    if (manifest.vtcm_mb or 0) > vtcm_mb:
        raise RefusalError(
            f"the bundle needs {manifest.vtcm_mb} MB of VTCM, and the device has {vtcm_mb} MB",
            help=f"compile the model again with --vtcm {vtcm_mb}",
        )


def check_sdk(manifest: Manifest, version: str) -> None:
    """`version` is that of the libraries that will run it."""
    have = numbers_of(version)
    if have and have < numbers_of(manifest.sdk or ""):
        shown = ".".join(map(str, have))
        raise RefusalError(
            f"the bundle was compiled with QNN {manifest.sdk}, which is newer than the SDK that "
            f"would run it, {shown}",
            help=f"set QNN_SDK_ROOT to QAIRT {manifest.sdk} or later, or compile the model again "
            "with QNN_SDK_ROOT as it is now",
        )


def check_facts(manifest: Manifest, facts: Mapping[str, str]) -> None:
    """Judge what the runner has heard from QNN itself, before it loads a binary."""
    if "qnn" in facts:
        check_sdk(manifest, facts["qnn"])
    if "soc_model" not in facts:
        return
    made_for, arch = find_soc(str(manifest.soc)), int(facts["htp_version"])
    if arch and arch != made_for.arch:
        chip = soc_with_model(int(facts["soc_model"]))
        raise RefusalError(
            f"the bundle was compiled for {made_for}, and the device has {chip or f'HTP v{arch}'}",
            help=f"compile the model again with --soc {chip.name if chip else f'v{arch}'}",
        )
    if vtcm_mb := int(facts["vtcm_mb"]):
        _check_vtcm(manifest, vtcm_mb)
