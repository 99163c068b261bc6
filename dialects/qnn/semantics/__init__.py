"""What each QNN op computes, in NumPy, on the codes that its tensors store."""

from npuc.dialects.qnn.graph import STOCK_PACKAGE, Node
from npuc.dialects.qnn.semantics import elementwise, movement, products, reductions
from npuc.dialects.qnn.semantics.kernels import Builder, Context, Kernel, Reader
from npuc.ir.diagnostics import InputError
from npuc.ir.weights import Weight

__all__ = ["MOVING_OP_TYPES", "OP_TYPES", "Kernel", "is_known", "prepare"]

_BUILDERS: dict[str, Builder] = {
    **elementwise.BUILDERS,
    **movement.BUILDERS,
    **products.BUILDERS,
    **reductions.BUILDERS,
}
OP_TYPES = frozenset(_BUILDERS)
MOVING_OP_TYPES = frozenset(movement.BUILDERS)


def is_known(node: Node) -> bool:
    return node.package == STOCK_PACKAGE and node.type in _BUILDERS


def prepare(node: Node, htp_version: int | None = None, read: Reader = Weight.read) -> Kernel:
    """A function from the codes of all the node's inputs to a tuple of its outputs' codes.

    With an HTP version it rounds as that version does. Without one, each result is the code
    nearest to the true value. `read` fetches per-channel scales.
    """
    if not is_known(node):
        raise InputError(
            f"cannot simulate {node.name}: npuc has no semantics for {node.package}'s {node.type}",
            help="run the graph with --on emulator",
        )
    return _BUILDERS[node.type](node, Context(htp_version, read))
