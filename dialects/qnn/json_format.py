"""Graphs as QNN JSON: the form that ONNX Runtime and the SDK's converters dump, and Netron opens.

Ours add a node's `source`, a constant's `weight`, and an encoding's `scale_weight` and
`multiplier_weight`, so that a graph can be run from its file.
"""

import graphlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from npuc.dialects.encodings import Blockwise, Encoding, PerAxis, PerTensor
from npuc.dialects.qnn.converter_json import as_qnn_node
from npuc.dialects.qnn.graph import (
    STOCK_PACKAGE,
    DataType,
    EncodingKind,
    Graph,
    Node,
    Role,
    Scalar,
    Tensor,
    literal,
)
from npuc.ir import blobs
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.files import read_text, replacing
from npuc.ir.weights import Weight

Json = dict[str, Any]

_DETAIL_KEYS = {
    EncodingKind.PER_AXIS: "axis_scale_offset",
    EncodingKind.NARROW_PER_AXIS: "bw_axis_scale_offset",
    EncodingKind.BLOCKWISE: "blockwise_expansion",
}
_DEFINED = 1
_UNDEFINED = 0x7FFFFFFF
_NARROW_PER_TENSOR = 2
# Tensors whose encodings an adapter may update have numbers of their own.
_UPDATEABLE = {
    6: Role.CONSTANT,
    7: Role.INNER,
    8: Role.INPUT,
    9: Role.OUTPUT,
    10: Role.INPUT_OUTPUT,
}
_MEANING = ("type", "scalar_params", "tensor_params")
_LARGEST_DIMENSION = 2**32 - 1


def read_graph(path: Path) -> Graph:
    """The graph in a file. Its name is the file's, unless the file gives one."""
    return from_document(read_document(path), path.stem, str(path))


def write_graph(graph: Graph, path: Path, origin: Json | None = None) -> None:
    text = json.dumps(to_document(graph, origin), separators=(",", ":"))
    with replacing(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def save_graph(graph: Graph, path: Path, origin: Json | None = None) -> None:
    """Write the graph, with the blobs that it refers to in a `.weights` folder beside it."""
    weights = (
        weight
        for tensor in graph.tensors().values()
        for weight in (
            tensor.data,
            *(attrs.astuple(tensor.encoding, recurse=False) if tensor.encoding else ()),
        )
        if isinstance(weight, Weight)
    )
    write_graph(graph, path, origin)
    blobs.export({name for w in weights for name in w.blob_names()}, blobs.folder_beside(path))


def read_document(path: Path) -> Json:
    def located(found: Json) -> Json:
        match found:
            case {"blob": [str(name)]}:
                return found | {"blob": [blobs.named_in(path, name)]}
        return found

    try:
        document: Json = json.loads(read_text(path), object_hook=located)
    except json.JSONDecodeError as error:
        place = f"{path}:{error.lineno}:{error.colno}"
        raise InputError(Diagnostic(f"this is not valid JSON: {error.msg}", place=place)) from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not a QNN JSON graph: {error}") from None
    return document


@contextmanager
def _reading(what: str, place: str | None) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InputError(Diagnostic(f"{what} has no {error}", place=place)) from None
    except (TypeError, ValueError, AttributeError, OverflowError, IndexError) as error:
        raise InputError(Diagnostic(f"{what} is malformed: {error}", place=place)) from None


def from_document(document: Json, name: str = "graph", place: str | None = None) -> Graph:
    """Parse a document. `place` is its file, for errors."""
    body = document.get("graph") if isinstance(document, dict) else None
    if not isinstance(body, dict) or not all(
        isinstance(body.get(key), dict) for key in ("tensors", "nodes")
    ):
        message = "this is not a QNN JSON graph: it needs graph.tensors and graph.nodes, by name"
        raise InputError(Diagnostic(message, place=place))
    tensors, nodes = {}, []
    for key, spec in body["tensors"].items():
        with _reading(f"the tensor '{key}'", place):
            tensors[key] = _tensor(key, spec)
    for key, spec in body["nodes"].items():
        with _reading(f"the node '{key}'", place):
            nodes.append(_node(key, as_qnn_node(spec), tensors))
    inputs = tuple(t for t in tensors.values() if t.role in (Role.INPUT, Role.INPUT_OUTPUT))
    outputs = tuple(t for t in tensors.values() if t.role is Role.OUTPUT)
    with _reading("the graph", place):
        return Graph(str(body.get("name", name)), inputs, outputs, _ordered(nodes, outputs))


def _ordered(nodes: list[Node], outputs: tuple[Tensor, ...]) -> tuple[Node, ...]:
    """The file's order if it is valid, as the vendor's schedule depends on it."""
    makers: dict[str, int] = {}
    for place, node in enumerate(nodes):
        for tensor in node.outputs:
            if tensor.role in (Role.INPUT, Role.CONSTANT):
                kind = tensor.role.name.lower()
                raise ValueError(f"'{node.name}' writes to the {kind} '{tensor.name}'")
            if tensor.name in makers:
                raise ValueError(f"'{tensor.name}' is written twice")
            makers[tensor.name] = place
    for tensor in (*outputs, *(tensor for node in nodes for tensor in node.inputs)):
        if tensor.role in (Role.INNER, Role.OUTPUT) and tensor.name not in makers:
            raise ValueError(f"no node writes '{tensor.name}'")
    needs = {
        place: [makers[tensor.name] for tensor in node.inputs if tensor.name in makers]
        for place, node in enumerate(nodes)
    }
    if all(earlier < place for place, needed in needs.items() for earlier in needed):
        return tuple(nodes)
    try:
        return tuple(nodes[place] for place in graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"'{nodes[error.args[1][0]].name}' depends on itself") from None


def _whole(value: Any, what: str, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{what} is {value!r}, not a whole number from {low} to {high}")
    return value


def _tensor(name: str, spec: Json) -> Tensor:
    role = _UPDATEABLE[spec["type"]] if spec["type"] in _UPDATEABLE else Role(spec["type"])
    numbers = (spec["data_type"], spec.get("unquantized_data_type", _UNDEFINED), DataType.F32)
    dtype = DataType(next(number for number in numbers if number != _UNDEFINED))
    dims = tuple(_whole(size, "a dimension", 0, _LARGEST_DIMENSION) for size in spec["dims"])
    data = None
    if "weight" in spec:
        data = Weight.from_json(spec["weight"])
    elif "data" in spec:
        data = literal(np.reshape(spec["data"], dims), dtype)
    encoding = _encoding(spec.get("quant_params", {}), dims) if dtype.is_quantized else None
    return Tensor(name, role, dtype, dims, encoding, data)


def _encoding(params: Json, dims: tuple[int, ...]) -> Encoding | None:
    kind = params.get("encoding", EncodingKind.UNDEFINED)
    if kind == EncodingKind.PER_TENSOR or (
        kind == _NARROW_PER_TENSOR and "bw_scale_offset" in params
    ):
        pair = params.get("bw_scale_offset") or params["scale_offset"]
        offset = _whole(pair["offset"], "its offset", -(2**31), 2**31 - 1)
        return PerTensor(float(pair["scale"]), offset)
    if kind not in _DETAIL_KEYS:
        return None
    # Most dumps give only the kind. Channels are then taken to be the last axis.
    detail = params.get(_DETAIL_KEYS[kind], {})
    axis = _whole(detail.get("axis", len(dims) - 1), "its axis", -len(dims), len(dims) - 1)
    scales, multipliers = (
        Weight.from_json(detail[key]) if key in detail else None
        for key in ("scale_weight", "multiplier_weight")
    )
    if kind == EncodingKind.BLOCKWISE:
        blocks = _whole(detail.get("num_blocks_per_axis", 1), "its block count", 1, 2**24)
        return Blockwise(axis % len(dims), blocks, scales, multipliers)
    is_narrow = kind == EncodingKind.NARROW_PER_AXIS
    bits = _whole(detail.get("bitwidth", 4), "its bit width", 1, 32) if is_narrow else None
    return PerAxis(axis % len(dims), scales, bits)


def _scalar(typed: Json) -> Scalar:
    ((number, value),) = typed.items()
    dtype = DataType(int(number))
    if dtype is DataType.BOOL:
        return Scalar(dtype, bool(value))
    return Scalar(dtype, np.array(value, dtype.numpy).item())


def _node(name: str, spec: Json, tensors: Mapping[str, Tensor]) -> Node:
    params: dict[str, Scalar | Tensor] = {
        key: _scalar(typed) for key, typed in spec.get("scalar_params", {}).items()
    }
    for key, named in spec.get("tensor_params", {}).items():
        (param,) = named.values()
        params[key] = _tensor("", {**param, "data": param["data"]})
    if "" in spec["input_names"]:
        tensors = {"": Tensor("", Role.ABSENT, DataType.F32, ()), **tensors}
    for used in (*spec["input_names"], *spec["output_names"]):
        if used not in tensors:
            raise ValueError(f"it names the tensor '{used}', which the graph does not have")
    inputs = tuple(tensors[used] for used in spec["input_names"])
    outputs = tuple(tensors[made] for made in spec["output_names"])
    package, source = spec.get("package", STOCK_PACKAGE), spec.get("source")
    if not all(isinstance(text, str) for text in (spec["type"], package, source or "")):
        raise ValueError("its type, package and source must be strings")
    return Node(name, spec["type"], inputs, outputs, params, package, source)


def to_document(graph: Graph, origin: Json | None = None) -> Json:
    """The graph as JSON. If it was read from `origin`, all that is unchanged is kept as it was."""
    tensors = {
        name: {"id": number, **_tensor_spec(tensor)}
        for number, (name, tensor) in enumerate(graph.tensors().items(), 1)
    }
    nodes = {node.name: _node_spec(node) for node in graph.nodes}
    if origin is None:
        # Netron knows the format by the first key.
        return {
            "model.cpp": "N/A",
            "graph": {"name": graph.name, "tensors": tensors, "nodes": nodes},
        }
    return _merged(graph, tensors, nodes, origin)


def _merged(graph: Graph, tensors: Json, nodes: Json, origin: Json) -> Json:
    before, body = from_document(origin), origin["graph"]
    old_tensors, new_tensors = before.tensors(), graph.tensors()
    ids = [spec["id"] for spec in body["tensors"].values() if isinstance(spec.get("id"), int)]
    last_id = max(ids, default=0)
    kept = {}
    for name, spec in body["tensors"].items():
        if name in new_tensors and new_tensors[name] != old_tensors.get(name):
            unknown = {key: value for key, value in spec.items() if key not in ("data", "weight")}
            kept[name] = unknown | _tensor_spec(new_tensors[name])
        elif name in new_tensors or name not in old_tensors:
            kept[name] = spec
    for name, spec in tensors.items():
        kept.setdefault(name, spec | {"id": last_id + spec["id"]})
    for node in before.nodes:
        if node.name in nodes:
            was, now = _node_spec(node), nodes[node.name]
            changes = {key: value for key, value in now.items() if was.get(key) != value}
            changes.pop("source", None)  # a place in some IR file on the way is no news
            written = body["nodes"][node.name]
            if changes.keys() & _MEANING and as_qnn_node(written) is not written:
                # A converter's own words would no longer add up to the op.
                changes |= {key: now[key] for key in _MEANING} | {"param_map": {}}
            nodes[node.name] = written | changes
    if list(nodes) == [node.name for node in before.nodes]:
        nodes = {name: nodes[name] for name in body["nodes"]}
    document = origin | {"graph": body | {"tensors": kept, "nodes": nodes}}
    types = {spec["type"] for spec in nodes.values()}
    if "op_types" in origin and types != {spec["type"] for spec in body["nodes"].values()}:
        document["op_types"] = sorted(types)
    return document


def _tensor_spec(tensor: Tensor) -> Json:
    spec: Json = {
        "type": int(tensor.role),
        "dataFormat": 0,
        "data_type": int(tensor.dtype),
        "dims": list(tensor.dims),
        "quant_params": _encoding_spec(tensor.encoding),
    }
    if tensor.data and tensor.data.function == "values":
        spec["data"] = tensor.data.read().tolist()
    elif tensor.data:
        spec["weight"] = tensor.data.to_json()
    return spec


def _encoding_spec(encoding: Encoding | None) -> Json:
    if encoding is None:
        undefined = int(EncodingKind.UNDEFINED)
        pair = {"scale": 0.0, "offset": 0}
        return {"definition": undefined, "encoding": undefined, "scale_offset": pair}
    if isinstance(encoding, PerTensor):
        kind = EncodingKind.PER_TENSOR
        return {
            "definition": _DEFINED,
            "encoding": int(kind),
            "scale_offset": attrs.asdict(encoding),
        }
    detail: Json = {"axis": encoding.axis}
    if isinstance(encoding, Blockwise):
        kind, detail["num_blocks_per_axis"] = EncodingKind.BLOCKWISE, encoding.blocks
        if encoding.multipliers:
            detail["multiplier_weight"] = encoding.multipliers.to_json()
    elif encoding.bits:
        kind, detail["bitwidth"] = EncodingKind.NARROW_PER_AXIS, encoding.bits
    else:
        kind = EncodingKind.PER_AXIS
    if encoding.scales:
        detail["scale_weight"] = encoding.scales.to_json()
    return {"definition": _DEFINED, "encoding": int(kind), _DETAIL_KEYS[kind]: detail}


def _node_spec(node: Node) -> Json:
    spec: Json = {
        "package": node.package,
        "type": node.type,
        "input_names": [tensor.name for tensor in node.inputs],
        "output_names": [tensor.name for tensor in node.outputs],
        "scalar_params": {},
        "tensor_params": {},
    }
    for key, value in node.params.items():
        if isinstance(value, Scalar):
            spec["scalar_params"][key] = {str(int(value.dtype)): value.value}
        else:
            param = _tensor_spec(attrs.evolve(value, data=None)) | {"data": node.param(key)}
            spec["tensor_params"][key] = {f"{node.name}_{key}": param}
    if node.source:
        spec["source"] = node.source
    return spec
