"""A phone, an SDK and an NDK for a machine that has none. The programs in them are x86 builds."""

import json
import shutil
import sys
from pathlib import Path

from npuc.targets.htp.library import require_libraries

HERE = Path(__file__).parent
SERIAL = "R5CT1234"
# Asked which chip it drives, Qualcomm's x86 library names this one. So the runner meets it just as
# it would meet a phone's.
SOC, ARCH = "SM8350", 68


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


class StandInPhone:
    def __init__(self, home):
        self.home, self.storage = home, home / "storage"
        (self.storage / "npuc").mkdir(parents=True)
        # The wheel's libraries look for their C++ runtime in a folder beside their own.
        for runtime in require_libraries().resolve().parent.glob("onnxruntime_qnn.libs"):
            (self.storage / "npuc" / runtime.name).symlink_to(runtime)
        script = HERE / "adb_stand_in.py"
        write_program(
            home / "bin/adb", f'#!/bin/sh\nexec "{sys.executable}" -IS "{script}" "{home}" "$@"\n'
        )
        write_program(
            home / "tools/getprop", f'#!/bin/sh\nsed -n "s/^$1=//p" "{home}/properties"\n'
        )
        if toybox := shutil.which("toybox"):
            for name in ("cat", "chmod", "df", "find", "mkdir", "rm", "stat", "touch"):
                (home / "tools" / name).symlink_to(toybox)
        self.set()
        self.set_chip(SOC)

    def set(self, devices=None, **faults):
        state = {"devices": {SERIAL: "device"} if devices is None else devices, **faults}
        (self.home / "state.json").write_text(json.dumps(state))

    def set_chip(self, soc, abi="arm64-v8a"):
        (self.home / "properties").write_text(
            f"ro.soc.model={soc}\nro.product.cpu.abi={abi}\nro.product.model=Stand-in\n"
            "ro.build.version.release=14\n"
        )

    def set_free_kilobytes(self, free):
        (self.home / "tools/df").unlink(missing_ok=True)
        write_program(
            self.home / "tools/df",
            "#!/bin/sh\necho Filesystem 1K-blocks Used Available Use% Mounted on\n"
            f"echo /dev/block/dm-48 110000000 109000000 {free} 99% /data\n",
        )

    def take_calls(self):
        """Those since it was last asked."""
        path = self.home / "calls.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return [json.loads(line) for line in lines]

    def take_pushes(self):
        return sorted(Path(call[-1]).name for call in self.take_calls() if "push" in call)

    def files(self):
        root = self.storage / "npuc"
        notes = (".pushed", ".receipt")
        paths = (p for p in root.rglob("*") if p.is_file() and p.suffix not in notes)
        return sorted(path.relative_to(root).as_posix() for path in paths)


def write_sdk(root, version="99.0.0"):
    """Laid out as QAIRT is, with the files that are easily taken for the right ones."""
    android, real = root / "lib/aarch64-android", require_libraries()
    android.mkdir(parents=True)
    for name in ("QnnHtp", "QnnSystem", "Genie", "QnnHtpNetRunExtensions"):
        (android / f"lib{name}.so").symlink_to(real / f"lib{name}.so")
    (root / "lib/x86_64-linux-clang").symlink_to(real)
    (android / "libQnnHtpPrepare.so").write_text("not needed")
    for arch in (ARCH, 75):
        hexagon = root / f"lib/hexagon-v{arch}/unsigned"
        hexagon.mkdir(parents=True)
        (android / f"libQnnHtpV{arch}Stub.so").write_text("stub")
        for name in (f"QnnHtpV{arch}Skel", f"QnnHtpV{arch}", "QnnSystem"):
            (hexagon / f"lib{name}.so").write_text("for the NPU")
    genie = (HERE / "genie_t2t_run.py").read_text()
    write_program(root / "bin/aarch64-android/genie-t2t-run", f"#!{sys.executable} -IS\n{genie}")
    (root / "sdk.yaml").write_text(f"product: QAIRT\nversion: {version}\nbuild_id: 260101\n")
    return root


def write_ndk(root):
    """Its clang insists on an Android target, and then builds for this machine."""
    write_program(
        root / "toolchains/llvm/prebuilt/linux-x86_64/bin/clang",
        "#!/bin/sh\ncase $1 in --target=aarch64-linux-android*) shift ;; *) exit 1 ;; esac\n"
        'exec cc "$@" -O0\n',
    )
    return root
