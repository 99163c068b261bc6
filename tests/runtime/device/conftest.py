import functools
import os
import shutil

import pytest

import npuc
from npuc.targets.htp.library import find_libraries
from tests.checkpoints import write_checkpoint
from tests.runtime.device.stand_ins import SOC, StandInPhone, write_ndk, write_sdk

SMALL = {"context": 64, "chunk": 16}
ON_NPU = SMALL | {"soc": SOC, "extra_graphs": False, "calibration_tokens": 512, "gate": False}
KINDS = {
    "hybrid": ON_NPU | {"verify_rows": 8},
    "ladder": ON_NPU | {"verify_rows": 8, "rung": (24, 40)},
    "sharded": ON_NPU | {"max_shard_size": "60kB", "verify_rows": 0},
    "lookahead": ON_NPU | {"mode": "lookahead", "soc": "SM8650"},
    "npu-prefill": ON_NPU | {"mode": "npu-prefill", "soc": "SM8650"},
    "pinned": ON_NPU | {"pin": ("attention=cpu", "lm_head=cpu"), "verify_rows": 0},
    "cpu": SMALL | {"mode": "cpu", "verify_rows": 8, "gate": False},
    "genie": ON_NPU | {"runtime": "genie", "max_shard_size": "60kB"},
}


@pytest.fixture(scope="session")
def bundles(tmp_path_factory, private_cache):
    """A bundle of each kind, compiled when first asked for. Copy one before changing it."""
    model = write_checkpoint(tmp_path_factory.mktemp("device-model"), "llama3")
    folder = tmp_path_factory.mktemp("device-bundles")

    @functools.cache
    def of(kind):
        if kind != "cpu" and not find_libraries():
            pytest.skip("Qualcomm's libraries are not installed")
        return npuc.compile(model, folder / kind, **KINDS[kind])

    of.model = model
    return of


@pytest.fixture(scope="session")
def ndk(tmp_path_factory):
    return write_ndk(tmp_path_factory.mktemp("ndk"))


@pytest.fixture
def sdk(tmp_path, monkeypatch):
    root = write_sdk(tmp_path / "qairt sdk")
    monkeypatch.setenv("QNN_SDK_ROOT", str(root))
    return root


@pytest.fixture
def phone(tmp_path, monkeypatch, sdk, ndk):
    """Its `adb` comes first on PATH, so no real one is ever started."""
    phone = StandInPhone(tmp_path / "phone")
    monkeypatch.setenv("PATH", f"{phone.home}/bin{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("ANDROID_NDK_HOME", str(ndk))
    for name in ("ANDROID_SERIAL", "ANDROID_NDK_ROOT", "ANDROID_HOME", "NPUC_DEVICE_SOC"):
        monkeypatch.delenv(name, raising=False)
    yield phone
    shutil.rmtree(phone.storage)
