"""Estimates of what Qualcomm's compiler needs from the host."""


def finalize_memory(weight_bytes: int, graphs: int) -> int:
    """The worker's peak for one binary of so many graphs over these weights."""
    return (300 << 20) + weight_bytes * (3 + graphs)
