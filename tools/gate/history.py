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
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.llm import WeightAttr
from npuc.ir import blobs
from npuc.ir.diagnostics import InputError
from npuc.ir.syntax import to_attribute, to_python
from npuc.ir.text import parse_module
from npuc.ir.weights import Weight
from npuc.targets.bundle.manifest import IR_FILE, Bundle
from npuc.targets.bundle.settings import REPORT

HISTORY = "float.history"
IMPORT, EDIT, UNTRACKED = "(import)", "(edit)", "(other passes)"
"""What a snapshot comes after, if not a pass."""
_REPORT = "float_model"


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
