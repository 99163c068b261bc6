"""Running a bundle outside Python: on a phone through adb, or on this machine's own NPU."""

DEVICES = ("adb", "npu")
