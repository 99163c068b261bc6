"""Passes that write the NPU's graphs as QNN nodes that a SoC accepts."""
