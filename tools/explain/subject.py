"""Whatever `explain` is given, as QNN graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import attrs

from npuc.dialects.qnn import json_format
from npuc.dialects.qnn.graph import Graph
from npuc.ir.diagnostics import InputError


@attrs.frozen
class Subject:
    """`save` writes the graphs' repaired forms to a file, as IR or as QNN JSON.

    A model that `npuc compile` has still to lower `is_model`: the compile will repair it too.
    `scope` says so if only a part of the input is here.
    """

    graphs: Sequence[Graph]
    save: Callable[[Sequence[Graph], Path], None]
    is_model: bool = False
    has_placeholders: bool = False
    scope: str = ""


def only_graph(graphs: Sequence[Graph], path: Path) -> Graph:
    if len(graphs) != 1:
        message = f"{path} can hold one graph, and there are {len(graphs)}"
        raise InputError(message, help="name a .mlir file, or one of a bundle's graphs/*.json")
    return graphs[0]


def json_subject(paths: Sequence[Path]) -> Subject:
    """This needs no xDSL, which takes longer to import than a small graph takes to explain."""
    documents = [json_format.read_document(path) for path in paths]
    graphs = []
    for path, document in zip(paths, documents, strict=True):
        graphs.append(json_format.from_document(document, path.stem, str(path)))

    def save(repaired: Sequence[Graph], output: Path) -> None:
        if is_json(output):
            json_format.save_graph(only_graph(repaired, output), output, documents[0])
        else:
            from npuc.importers.qnn_json import save_as_ir

            save_as_ir(repaired, output, documents)

    return Subject(graphs, save)


def is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"
