"""Estimates of the memory that Qualcomm's compiler needs on the host."""

# Until a binary is written, each of its graphs keeps about three copies of its weights.
_BASE = 400 * 10**6
_EACH_GRAPH = 150 * 10**6
_COPIES_A_GRAPH = 3.1
_COPIES_TO_WRITE = 2


def finalize_memory(weight_bytes: int, graphs: int) -> int:
    """The worker's peak for one binary of so many graphs over these weights."""
    return int(_BASE + graphs * _EACH_GRAPH + weight_bytes * _copies(graphs))


def most_weights(memory: int, graphs: int) -> int:
    """The inverse of `finalize_memory`."""
    return max(1, int((memory - _BASE - graphs * _EACH_GRAPH) / _copies(graphs)))


def _copies(graphs: int) -> float:
    return _COPIES_A_GRAPH * graphs + _COPIES_TO_WRITE
