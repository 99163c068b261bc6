"""Where each size that is open at compile time begins, and which nodes it reaches."""

from __future__ import annotations

from onnx import ModelProto, NodeProto

from npuc.importers.onnx.units import Values

_MEASURES = ("Shape", "Size")
# The size of their result is a count of some of the data.
_COUNTING = ("NonZero", "NonMaxSuppression", "Unique", "Compress")
# The operands whose values give the size of the result.
_SIZED_BY = {
    **dict.fromkeys(("Range", "ConstantOfShape"), slice(0, None)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Slice", "Split", "TopK"), slice(1, None)),
    **dict.fromkeys(("Resize", "Upsample", "Squeeze", "Unsqueeze", "Col2Im"), slice(1, None)),
    **dict.fromkeys(("Pad", "OneHot"), slice(1, 2)),
}


def open_sizes(model: ModelProto, values: Values) -> dict[str, list[NodeProto]]:
    """By the name of each node that makes an open size out of fixed ones, the nodes that follow.

    Those read a tensor of open size, or a number that is worked out from such a size.
    """
    found: dict[str, list[NodeProto]] = {}
    causes, sizes = dict[str, str](), set[str]()
    for node in model.graph.node:
        operands = [name for name in node.input if name and name not in values.constants]
        results = [name for name in node.output if name]
        opened = [name for name in results if values.shape(name) is None]
        if cause := next((causes[name] for name in operands if name in causes), None):
            found[cause].append(node)
            causes |= dict.fromkeys(opened, cause)
            if node.op_type in _MEASURES or sizes.issuperset(operands):
                causes |= dict.fromkeys(results, cause)
                sizes.update(results)
        elif opened:
            found[node.name] = []
            causes |= dict.fromkeys(opened, node.name)
    return found


def depends_on_data(node: NodeProto, values: Values) -> bool:
    """Whether the size of its result does. Any other open size is one that ONNX fails to infer."""
    deciding = node.input[_SIZED_BY.get(node.op_type, slice(0))]
    return node.op_type in _COUNTING or any(n and n not in values.constants for n in deciding)
