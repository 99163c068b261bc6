"""The model that a compile is held to, and what each pass made of it.

The module's `float.history` attribute lists snapshots: the printed module, in a blob. The first is
the model as imported. The others are kept only to name the pass that moved it, should the gate
fail: one after each pass on the float model, and later one on each side of a plugin's pass.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.dialects.llm import WeightAttr
from npuc.dialects.model.entries import entries
from npuc.dialects.step.ops import CacheOp, MaskOp
from npuc.ir import blobs, progress, registry, remarks
from npuc.ir.diagnostics import InputError, NpucError
from npuc.ir.pass_manager import Observer
from npuc.ir.syntax import to_attribute, to_python
from npuc.ir.tensors import is_quantized
from npuc.ir.text import blob_names, parse_module, print_module
from npuc.ir.weights import Weight
from npuc.targets.bundle.manifest import IR_FILE, Bundle
from npuc.targets.bundle.settings import REPORT

HISTORY = "float.history"
IMPORT, EDIT, UNTRACKED = "(import)", "(edit)", "(other passes)"
"""What a snapshot comes after, if not a pass."""
_REPORT = "float_model"
_NOISE = 1e-6


@attrs.frozen
class Snapshot:
    after: str
    text: str
    """The name of its blob."""
    reads: tuple[str, ...] = ()
    """The blobs that it is the first to read, which must travel with it."""

    def module(self) -> ModuleOp:
        text = blobs.load(self.text).tobytes().decode(errors="replace")
        return parse_module(text, name=str(getattr(self.text, "source", HISTORY)), is_input=False)


@attrs.frozen
class History:
    """It starts afresh after a pass that says `changes_model`, and after one that removes a
    plugin's ops, which `npuc emit` may not know. How far the model had moved by then is kept."""

    snapshots: tuple[Snapshot, ...] = attrs.field(validator=attrs.validators.min_len(1))
    changed_by: tuple[str, ...] = ()
    moved: tuple[tuple[str, float], ...] = ()
    """The culprit and the KL of each earlier stretch that did not keep the model."""

    def model(self) -> ModuleOp:
        """What the bundle should compute."""
        return self.snapshots[0].module()

    def furthest(self) -> str:
        """The culprit that accounts for most of `moved`."""
        return max(self.moved, key=lambda each: each[1])[0]

    def before_rounding(self) -> History:
        early = itertools.takewhile(lambda each: each.after != UNTRACKED, self.snapshots)
        return attrs.evolve(self, snapshots=tuple(early))

    def culprit(self, distance: Callable[[ModuleOp], float], least: float) -> str | None:
        """What first took the model further than `least` from the first snapshot."""

        def is_far(snapshot: Snapshot) -> bool:
            return not distance(snapshot.module()) <= least

        later = self.snapshots[1:]
        if not later or not is_far(later[-1]):
            return None
        return later[bisect.bisect_left(later, True, hi=len(later) - 1, key=is_far)].after

    @staticmethod
    def of(module: ModuleOp) -> History | None:
        if (fields := to_python(module.attributes.get(HISTORY))) is None:
            return None
        try:
            snapshots = []
            for each in fields["snapshots"]:
                text, *reads = (blob.data.arguments[0] for blob in each["blobs"])
                snapshots.append(Snapshot(str(each["after"]), text, tuple(reads)))
            moved = tuple((str(name), float(kl)) for name, kl in fields["moved"])
            return History(tuple(snapshots), tuple(map(str, fields["changed_by"])), moved)
        except (TypeError, ValueError, LookupError, AttributeError):
            raise InputError(
                f"the module's {HISTORY} attribute is malformed",
                help="delete it, and the gate takes this IR as the model",
            ) from None

    @staticmethod
    def in_bundle(bundle: Bundle) -> History | None:
        if (report := bundle.manifest.reports.get(_REPORT)) is None:
            return None
        text = blobs.named_in(bundle.path / IR_FILE, str(report["text"]))
        return History((Snapshot(IMPORT, text),), tuple(report["changed_by"]))

    def attach(self, module: ModuleOp) -> None:
        snapshots = [
            {
                "after": each.after,
                "blobs": [WeightAttr(Weight("blob", (n,))) for n in (each.text, *each.reads)],
            }
            for each in self.snapshots
        ]
        fields = {"snapshots": snapshots, "changed_by": self.changed_by, "moved": self.moved}
        # First, so that the text is the same wherever a pipeline is cut.
        others = {name: value for name, value in module.attributes.items() if name != HISTORY}
        module.attributes = {HISTORY: to_attribute(fields), **others}


def take_history(module: ModuleOp) -> History | None:
    """The whole history. The module, which is to become a bundle, keeps only its first snapshot."""
    if (history := History.of(module)) is not None:
        attrs.evolve(history, snapshots=history.snapshots[:1]).attach(module)
        report = {"text": history.snapshots[0].text, "changed_by": history.changed_by}
        module.attributes[REPORT + _REPORT] = to_attribute(report)
    return history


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
    from npuc.tools.gate.whole_texts import distance_of_whole_texts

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
