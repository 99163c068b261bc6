"""Moved to `npuc.targets.socs`."""

from npuc.targets.socs import *  # noqa: F403
