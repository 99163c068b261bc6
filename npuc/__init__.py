"""A compiler that puts language models on Qualcomm's Hexagon NPU."""

__version__ = "0.1.0"
