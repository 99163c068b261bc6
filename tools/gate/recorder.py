"""Keeping a model's history as passes run on it."""

from __future__ import annotations

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.dialects.model.entries import entries
from npuc.dialects.step.ops import CacheOp, MaskOp
from npuc.ir import blobs, progress, registry, remarks
from npuc.ir.diagnostics import NpucError
from npuc.ir.pass_manager import Observer
from npuc.ir.tensors import is_quantized
from npuc.ir.text import blob_names, print_module
from npuc.targets.bundle.settings import REPORT
from npuc.tools.gate.history import EDIT, HISTORY, IMPORT, UNTRACKED, History, Snapshot

_NOISE = 1e-6


class Recorder(Observer):
    """Keeps the history of a model through a pipeline."""

    def __init__(self) -> None:
        self._history: History | None = None
        self._foreign_ops: set[str] = set()

    def before(self, index: int, step: ModulePass, module: ModuleOp) -> None:
        is_float = _is_float_model(module)
        if index == 0:
            self._history = History.of(module)
        if self._history is None:
            self._history = History((_snapshot(module, IMPORT),)) if is_float else None
        elif is_float and index == 0:
            self._history = _extended(self._history, module, EDIT)
        elif not is_float and _is_watched(step):
            self._history = _extended(self._history, module, UNTRACKED)
        self._foreign_ops = _foreign_ops(module) if is_float else set()

    def after(self, index: int, step: ModulePass, module: ModuleOp, seconds: float) -> None:
        if (history := self._history) is None:
            return
        is_float = _is_float_model(module)
        if is_float or _is_watched(step):
            earlier, history = history, _extended(history, module, step.name)
            if getattr(step, "changes_model", False) and history != earlier:
                changed_by = (*history.changed_by, step.name)
                history = History((_snapshot(module, step.name),), changed_by, _moved(earlier))
            elif is_float and self._foreign_ops - _foreign_ops(module):
                first = _snapshot(module, step.name)
                history = History((first,), history.changed_by, _moved(history))
        self._history = history
        if is_float and len(history.snapshots) == 1 and not (history.changed_by or history.moved):
            module.attributes.pop(HISTORY, None)  # the module is its own history
        else:
            history.attach(module)


def _is_float_model(module: ModuleOp) -> bool:
    """Whether it is a model that nothing has yet rounded, or bound to a cache."""
    if "float.reference" in module.attributes or not entries(module):
        return False
    if any(isinstance(op, CacheOp | MaskOp) for op in module.walk()):
        return False
    return not any(is_quantized(result) for op in module.walk() for result in op.results)


def _is_watched(step: ModulePass) -> bool:
    return bool(registry.current().origin(step.name) or getattr(step, "changes_model", False))


def _foreign_ops(module: ModuleOp) -> set[str]:
    kinds = {type(op) for op in module.walk()}
    return {kind.name for kind in kinds if not kind.__module__.startswith(("npuc.", "xdsl."))}


def _snapshot(module: ModuleOp, after: str, known: frozenset[str] = frozenset()) -> Snapshot:
    whole = module.attributes
    module.attributes = {k: v for k, v in whole.items() if not k.startswith(("float.", REPORT))}
    try:
        text = blobs.store(np.frombuffer(print_module(module).encode(), np.uint8))
        return Snapshot(after, text, tuple(sorted(blob_names(module) - known)))
    finally:
        module.attributes = whole


def _extended(history: History, module: ModuleOp, after: str) -> History:
    """A module that is as it once was needs nothing that came between."""
    known = frozenset(name for each in history.snapshots for name in each.reads)
    new, texts = _snapshot(module, after, known), [each.text for each in history.snapshots]
    if new.text in texts:
        return attrs.evolve(history, snapshots=history.snapshots[: texts.index(new.text) + 1])
    return attrs.evolve(history, snapshots=(*history.snapshots, new))


def _moved(history: History) -> tuple[tuple[str, float], ...]:
    """Its `moved`, with how far its last snapshot is from its first."""
    if len(history.snapshots) == 1:
        return history.moved
    # Slow to import, and seldom needed.
    from npuc.tools.gate.floats import distance_from
    from npuc.tools.gate.whole_floats import distance_of_whole_texts

    try:
        with progress.stage("compare with the model as imported"):
            model = history.model()
            only_generates = all(entry.generates for entry in entries(model))
            distance = distance_from(model) if only_generates else distance_of_whole_texts(model)
            if (kl := distance(history.snapshots[-1].module())) <= _NOISE:
                return history.moved
            culprit = history.culprit(distance, kl / 2)
    except NpucError as error:
        cause = error.diagnostics[0].message
        remarks.warn(f"the passes up to '{history.snapshots[-1].after}' go unchecked: {cause}")
        return history.moved
    return (*history.moved, (str(culprit), float(f"{kl:.3g}")))
