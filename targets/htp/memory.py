"""Estimates of the memory that Qualcomm's compiler needs on the host, fitted to measurements."""

_BASE = 150 * 10**6
_EACH_NODE = 36_000
_USUAL_NODES = 3000
# Until a binary is written, each of its graphs keeps about three copies of its weights.
_COPIES_A_GRAPH = 3.1
_COPIES_TO_WRITE = 2
_CHOSEN_EXTRA = 0.75  # a weight that a Mux chooses, as an expert's is, takes this much more


def burden(weight_bytes: int, chosen: int) -> int:
    """The ordinary weights that take as much memory as these, of which some are `chosen`."""
    return weight_bytes + int(_CHOSEN_EXTRA * chosen)


def finalize_memory(weight_bytes: int, graphs: int, nodes: int) -> int:
    """The worker's peak for one binary: so many graphs of so many nodes, over these weights."""
    return int(_BASE + graphs * nodes * _EACH_NODE + weight_bytes * _copies(graphs))


def most_weights(memory: int, graphs: int, nodes: int = _USUAL_NODES) -> int:
    """The inverse of `finalize_memory`."""
    return max(1, int((memory - finalize_memory(0, graphs, nodes)) / _copies(graphs)))


def _copies(graphs: int) -> float:
    return _COPIES_A_GRAPH * graphs + _COPIES_TO_WRITE
