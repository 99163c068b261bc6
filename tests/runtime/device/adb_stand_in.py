"""Stands in for `adb`, with no server and no socket. The first word names the phone's folder.

Commands really run, in a bare environment, and files are really copied. It follows adb's manual and
source in what npuc relies on, which docs/guides/deploying.md lists.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

SCRATCH = "/data/local/tmp"
HUNG_UP = 255

home, *words = sys.argv[1:]
home = Path(home)
state = json.loads((home / "state.json").read_text())


def on_host(text):
    return text.replace(SCRATCH, str(home / "storage"))


def unplug():
    (home / "state.json").write_text(json.dumps(state | {"devices": {}}))


def choose_device(serial):
    devices = state["devices"]
    if serial and serial not in devices:
        sys.exit(f"adb: device '{serial}' not found")
    if not serial and len(devices) != 1:
        sys.exit(
            f"adb: {'more than one device/emulator' if devices else 'no devices/emulators found'}"
        )
    if (condition := devices[serial or next(iter(devices))]) != "device":
        sys.exit(f"adb: device {condition}")


def push(source, destination):
    assert destination.startswith(SCRATCH), destination
    target = Path(on_host(destination))
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    failure = f"adb: error: failed to copy '{source}' to '{destination}'"
    if target.name == state.get("no_space_for"):
        sys.exit(f"{failure}: remote write failed: No space left on device")
    if target.name == state.get("unplug_while_pushing"):
        target.write_bytes(bytes(Path(source).stat().st_size))
        unplug()
        sys.exit("adb: error: failed to read copy response")
    shutil.copy2(source, target)
    print(f"{source}: 1 file pushed, 0 skipped.")


def shell(line):
    # Android's own shell and tools, where they are installed.
    command = [shutil.which("mksh") or "/bin/sh", "-c", on_host(line)]
    env = {"PATH": f"{home}/tools:/usr/bin:/bin"}
    if not (last := state.get("unplug_after")):
        os.execve(command[0], command, env)
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as child:
        for output in child.stdout:
            os.write(1, output)
            if output.startswith(last.encode()):
                child.kill()
                unplug()
                sys.exit(HUNG_UP)
    sys.exit(child.returncode)


with (home / "calls.jsonl").open("a") as calls:
    print(json.dumps(words), file=calls)
serial = os.environ.get("ANDROID_SERIAL")
if words[0] == "-s":
    _, serial, *words = words
if words == ["devices"]:
    print("* daemon started successfully", file=sys.stderr)
    print("List of devices attached", *map("\t".join, state["devices"].items()), "", sep="\n")
    sys.exit()
choose_device(serial)
if words[0] == "push":
    push(*(word for word in words[1:] if word != "--sync"))
elif words[0] == "shell":
    shell(" ".join(words[1:]))
else:
    sys.exit(f"adb: unknown command {words[0]}")
