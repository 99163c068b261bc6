"""The names within a bundle's `cpu` folder."""

from pathlib import Path

NAME = "cpu"
MODEL = "model.c"
WEIGHTS = "weights.pack"
KERNELS = "kernels"
"""A copy of `KERNEL_SOURCES`, so that a bundle always meets the kernels that it was packed for."""

KERNEL_SOURCES = Path(__file__).parent / KERNELS
