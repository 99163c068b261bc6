"""Another tool's QNN JSON graph as a module, which can be written back without loss."""

import json
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from npuc.dialects.llm.weight import WeightAttr
from npuc.dialects.qnn import json_format
from npuc.dialects.qnn.convert import function_of, graph_of
from npuc.dialects.qnn.graph import Graph
from npuc.ir import blobs, weights
from npuc.ir.text import save_module

ORIGIN = "qnn.origin"
"""On a function: the document that it was read from, for the keys that npuc has no use for."""


def import_qnn_json(path: Path) -> ModuleOp:
    document = json_format.read_document(path)
    return ModuleOp(
        [_function(json_format.from_document(document, path.stem, str(path)), document)]
    )


def _function(graph: Graph, origin: json_format.Json | None) -> FuncOp:
    function = function_of(graph)
    if origin is not None:
        text = np.frombuffer(json.dumps(origin).encode(), np.uint8)
        function.attributes[ORIGIN] = WeightAttr(weights.Weight("blob", (blobs.store(text),)))
    return function


def save_as_ir(
    graphs: Sequence[Graph], path: Path, origins: Sequence[json_format.Json] = ()
) -> None:
    save_module(ModuleOp([_function(*pair) for pair in zip_longest(graphs, origins)]), path)


def export_qnn_json(function: FuncOp, path: Path) -> None:
    kept = function.attributes.get(ORIGIN)
    origin = json.loads(kept.data.read().tobytes()) if isinstance(kept, WeightAttr) else None
    json_format.save_graph(graph_of(function), path, origin)
