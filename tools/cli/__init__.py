"""The `npuc` and `npuc-opt` commands."""
