"""The Android module, held to those of Android's own tools that run without an SDK or a phone."""

import hashlib
import re
import shutil
import socket
import subprocess
import time
import zipfile
from pathlib import Path

import pytest

from npuc.ir import remarks
from npuc.ir.diagnostics import InputError
from npuc.runtime.device import maven
from npuc.runtime.device.adb import Phone, find_adb
from npuc.runtime.device.build import INCLUDED_FOLDERS, SOURCES
from npuc.tools.device.app import PROJECT
from tests.commands import files_of, refusal
from tests.runtime.device.stand_ins import SOC
from tests.runtime.device.test_app import run, with_fallback, written
from tests.runtime.device.test_opening import opened, tokens_of

FRAMEWORK = Path("/usr/share/android-framework-res/framework-res.apk")
JNI_H = Path("/usr/include/android/nativehelper/jni.h")
LIBLOG = next(Path("/usr/lib").glob("*/android/liblog.so"), Path("/no/liblog.so"))


def needs(*things):
    """.ci/run installs them all."""
    missing = [
        str(t) for t in things if not (t.exists() if isinstance(t, Path) else shutil.which(t))
    ]
    skip = pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")
    return lambda test: pytest.mark.extended(skip(test))


@pytest.mark.parametrize(
    ("sdk", "version"),
    [("v2.51.0.260930", "2.51.0"), ("2.49.40", "2.50.0"), ("2.48.40", "2.49.0")],
)
def test_mavens_version_is_the_first_that_loads_the_sdks_binaries(sdk, version):
    assert maven.maven_version(sdk) == version


def test_what_maven_may_lack_gets_a_warning(monkeypatch):
    said = []
    monkeypatch.setattr(remarks, "warn", lambda message, help: said.append(message))
    for case in (("2.51.0", [68, 81]), ("2.51.0", [75, 85]), ("2.99.0", [75])):
        maven.warn_of_gaps(*case)
    assert len(said) == 2
    assert "HTP v85" in said[0]
    assert "2.99.0" in said[1]


@needs("aapt2", "zipalign", FRAMEWORK)
def test_bundles_open_within_an_apk_that_aapt2_made(bundles, tmp_path):
    app = written(with_fallback(bundles, "hybrid", tmp_path / "both"), tmp_path / "app")
    shutil.copytree(app / "bundle", tmp_path / "assets/bundle")
    own = (app / "android/src/main/AndroidManifest.xml").read_text()
    (manifest := tmp_path / "AndroidManifest.xml").write_text(
        own.replace("<manifest ", '<manifest package="an.app" ')  # as Gradle would
    )

    def linked(name, *flags):
        # Debian's aapt2 is Android 10's, and <uses-native-library> came with Android 12.
        link = ("aapt2", "link", "--warn-manifest-validation", "-I", FRAMEWORK)
        run(*link, "--manifest", manifest, "-A", tmp_path / "assets", "-o", tmp_path / name, *flags)
        return tmp_path / name

    guide = (Path(__file__).parents[3] / "docs/guides/apps.md").read_text()
    endings = re.findall(r'"(\.\w+)"', re.search(r"noCompress.*", guide)[0])
    stored = linked("stored.apk", *(word for each in endings for word in ("-0", each)))
    run("zipalign", "4", stored, apk := tmp_path / "aligned.apk")  # aapt2 leaves that to others
    assert "uses-feature-not-required: name='android.hardware.npu'" in run(
        "aapt2", "dump", "badging", apk
    )
    assert "libcdsprpc.so" in run("aapt2", "dump", "xmltree", "--file", manifest.name, apk)

    said = opened(f"{apk}!/assets/bundle", "--soc", "cpu", "--in", apk, 0, -1, "assets/bundle")
    assert said["opened"] == [f"{SOC} 0 ", "cpu 0 "]
    assert said["tokens"] == [tokens_of(bundles("hybrid"), "emulator"), tokens_of(bundles("cpu"))]
    (error,) = opened(f"{linked('usual.apk')}!/assets/bundle")["error"]
    assert re.search(r'chips.json is compressed.*"\.json".*noCompress', error)


@needs("aarch64-linux-gnu-gcc", JNI_H)
def test_the_jni_layer_compiles_against_androids_header():
    flags = (
        "-fsyntax-only",
        "-D__ANDROID__",
        "-Wall",
        "-Werror",
        "-I",
        JNI_H.parent,
        "-I",
        SOURCES,
    )
    run("aarch64-linux-gnu-gcc", *flags, PROJECT / "android/src/main/cpp/jni.c")


@needs(LIBLOG)
def test_trouble_reaches_androids_log(tmp_path):
    """On a desktop, Android's liblog writes to standard error as logcat would show it."""
    (main := tmp_path / "main.c").write_text(
        '#include "system/report.h"\nint main(void) { report("qnn error %s", "100% full");'
        ' report("warning slow"); report("fact threads 2"); report("step 1"); }'
    )
    system = [
        SOURCES / f"system/{name}.c" for name in ("report", "heap", "turns", "system", "archive")
    ]
    includes = (f"-I{folder}" for folder in INCLUDED_FOLDERS)
    run(
        "cc", "-D__ANDROID__", *includes, main, *system, "-ldl", "-pthread", "-o", tmp_path / "logs"
    )
    done = subprocess.run(
        tmp_path / "logs", env={"LD_LIBRARY_PATH": LIBLOG.parent}, capture_output=True, text=True
    )
    logged = re.findall(r"(?m)^npuc ([EWI]) .*? ((?:qnn|warning|fact|step) .*)", done.stderr)
    assert logged == [("E", "qnn error 100% full"), ("W", "warning slow"), ("I", "fact threads 2")]


@needs("gradle")
def test_gradle_takes_only_the_libraries_that_the_bundles_need(bundles, tmp_path):
    """Android's plugin and Maven are out of reach, so it gets a local AAR of the same layout."""
    android = written(bundles("lookahead").path, tmp_path / "app") / "android"
    extras = dict(
        re.findall(r'extra\["(\w+)"\] = "(.*)"', (android / "build.gradle.kts").read_text())
    )
    version = extras["qnnCoordinates"].split(":")[2]
    (place := tmp_path / f"maven/com/qualcomm/qti/qnn-runtime/{version}").mkdir(parents=True)
    pairs = [f"HtpV{each}{side}" for each in (68, 73, 75, 81) for side in ("Stub", "Skel")]
    with zipfile.ZipFile(place / f"qnn-runtime-{version}.aar", "w") as aar:
        for name in ("Htp", "System", "HtpPrepare", "Gpu", "Dsp", *pairs):
            aar.writestr(f"jni/arm64-v8a/libQnn{name}.so", name)
    for name in ("Htp", "System", "HtpV85Stub", "HtpV85Skel"):
        within = "hexagon-v85/unsigned" if "Skel" in name else "aarch64-android"
        (tmp_path / "sdk/lib" / within).mkdir(parents=True, exist_ok=True)
        (tmp_path / f"sdk/lib/{within}/libQnn{name}.so").write_text("the SDK's")

    # Three modules in one build, since Gradle is slow to start.
    modules = {
        "usual": "",
        "own": "npuc.htpVersions=85\nnpuc.qnnSdk=sdk",
        "lacking": "npuc.htpVersions=75, 85",
    }
    (tmp_path / "settings.gradle").write_text("".join(f'include "{name}"\n' for name in modules))
    for name, properties in modules.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "gradle.properties").write_text(properties)
        (tmp_path / name / "build.gradle").write_text(
            'repositories { maven { url = "../maven"; metadataSources { artifact() } } }\n'
            + "".join(f'ext.{key} = "{value}"\n' for key, value in extras.items())
            + 'apply from: "../app/android/qnn.gradle"\n'
        )
    (tmp_path / "gradle.properties").write_text("org.gradle.jvmargs=-XX:TieredStopAtLevel=1")
    flags = (
        "--offline",
        "--no-daemon",
        "--continue",
        "--warning-mode=fail",
        "-g",
        tmp_path / "home",
    )
    said = run("gradle", *flags, "-p", tmp_path, "takeQnn", status=1)
    assert re.search(r"has no libQnnHtpV85Stub.so\. Set npuc.qnnVersion", said)
    assert said.count("What went wrong") == 1
    index = f"QnnHtpV75Skel {hashlib.sha256(b'HtpV75Skel').hexdigest()}\n"
    assert files_of(tmp_path / "usual/build/qnn") == {
        **{
            f"libraries/arm64-v8a/libQnn{n}.so": n.encode() for n in ("Htp", "System", "HtpV75Stub")
        },
        "resources/npuc/skels/QnnHtpV75Skel": b"HtpV75Skel",
        "resources/npuc/skels/index": index.encode(),
    }
    assert [*files_of(tmp_path / "own/build/qnn").values()].count(b"the SDK's") == 4


@pytest.fixture
def adb_server(tmp_path, monkeypatch):
    """A real one of its own, which looks for no emulator and no device."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"ADB_LOCAL_TRANSPORT_MAX_PORT": 0, "ADB_USB": 0, "ADB_MDNS": 0, "HOME": tmp_path}
    for name, value in (settings | {"ADB_SERVER_SOCKET": f"tcp:{port}"}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    with subprocess.Popen(["adb", "server", "nodaemon"], stderr=subprocess.DEVNULL) as server:
        while server.poll() is None:
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        assert server.poll() is None
        yield
        server.kill()


@needs("adb")
def test_the_real_adb_takes_our_commands_and_we_read_its_answers(adb_server, bundles):
    if subprocess.run(["adb", "get-serialno"], capture_output=True).stdout:
        pytest.skip("a device is plugged in")
    assert "adb sees no device" in refusal("deploy", bundles("cpu").path)
    gone = Phone(find_adb(), "R5CT1234")
    for work in (
        lambda: gone.shell("true"),
        lambda: gone.push(Path(__file__), "/data/local/tmp/a"),
    ):
        with pytest.raises(InputError, match="R5CT1234 was disconnected"):
            work()
    said = subprocess.run(gone.command("push", "--sync", __file__, "/a"), capture_output=True)
    assert b"device 'R5CT1234' not found" in said.stdout + said.stderr
