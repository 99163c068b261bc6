"""Qualcomm's Hexagon Tensor Processor: its SoCs, its rules and its vendor library."""
