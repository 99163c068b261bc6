"""Watching a pipeline: the IR around each pass, and each pass's time and ops."""

import difflib
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from npuc.ir.locations import source_of
from npuc.ir.pass_manager import Observer
from npuc.ir.rewriting import Rewritten
from npuc.ir.text import print_module
from npuc.targets.bundle.folder import add_files

_MOST_KINDS_SHOWN = 6


@attrs.define
class IrPrinter(Observer):
    """Writes the IR to standard error, before or after the passes named."""

    render: Callable[[ModuleOp], str]
    before_passes: Collection[str] = ()
    after_passes: Collection[str] = ()
    only_if_changed: bool = False
    as_diff: bool = False
    _earlier: str = ""

    def before(self, index: int, step: ModulePass, module: ModuleOp) -> None:
        if step.name in self.before_passes:
            _dump("Before", step, self.render(module))
        if step.name in self.after_passes and (self.only_if_changed or self.as_diff):
            self._earlier = self.render(module)

    def after(self, index: int, step: ModulePass, module: ModuleOp, seconds: float) -> None:
        if step.name not in self.after_passes or (text := self.render(module)) == self._earlier:
            return
        if self.as_diff:
            lines = difflib.unified_diff(self._earlier.splitlines(True), text.splitlines(True), n=1)
            text = "".join(list(lines)[2:])
        _dump("After", step, text)


def _dump(when: str, step: ModulePass, text: str) -> None:
    print(f"// -----// IR Dump {when} {step.name} //----- //\n{text}", file=sys.stderr)


class FailurePrinter(Observer):
    def failed(self, index: int, step: ModulePass, module: ModuleOp) -> None:
        # An op's own syntax may rely on rules that no longer hold.
        _dump("After Failed", step, print_module(module, generic=True))


@attrs.define
class Dumper(Observer):
    """Writes the input, and the IR after each pass that changes it, to numbered files."""

    render: Callable[[ModuleOp], str]
    folder: Path
    _files: dict[str, bytes | Path] = attrs.Factory(dict)
    _latest: bytes = b""

    def before(self, index: int, step: ModulePass, module: ModuleOp) -> None:
        if index == 0:
            self._add("00-input", self.render(module))

    def after(self, index: int, step: ModulePass, module: ModuleOp, seconds: float) -> None:
        self._add(f"{index + 1:02}-{step.name}", self.render(module))

    def failed(self, index: int, step: ModulePass, module: ModuleOp) -> None:
        self._add(f"{index + 1:02}-{step.name}.failed", print_module(module, generic=True))

    def _add(self, stem: str, text: str) -> None:
        if (contents := text.encode()) != self._latest:
            self._latest, name = contents, re.sub(r"[^\w.-]", "_", stem) + ".mlir"
            # It takes an earlier run's dumps away, and refuses to replace any other file.
            add_files(self.folder, self._files | {name: contents})
            self._files[name] = self.folder / name


def described(rewrite: Rewritten) -> str:
    op = rewrite.op
    name = next((f"%{value.name_hint} = " for value in op.results if value.name_hint), "")
    makers = (value.owner for value in rewrite.values)
    new = ", ".join(each.name if isinstance(each, Operation) else "an argument" for each in makers)
    by, place = rewrite.pattern and f"by {rewrite.pattern}", source_of(op) and f"at {source_of(op)}"
    return " ".join(filter(None, [f"{name}{op.name}", new and f"-> {new}", by, place]))


@attrs.define
class RewriteTracer(Observer):
    """A line for each rewrite, numbered within its pass."""

    _name: str = ""
    _count: int = 0

    def before(self, index: int, step: ModulePass, module: ModuleOp) -> None:
        self._name, self._count = step.name, 0

    def rewritten(self, rewrite: Rewritten) -> None:
        self._count += 1
        print(f"{self._name} #{self._count}: {described(rewrite)}", file=sys.stderr)


@attrs.define
class Statistics(Observer):
    """Each pass's time, the ops left after it, and the kinds whose numbers it changed most."""

    _rows: list[tuple[str, float, int, str]] = attrs.Factory(list)
    _counts: Counter[str] = attrs.Factory(Counter)

    def before(self, index: int, step: ModulePass, module: ModuleOp) -> None:
        if index == 0:
            self._counts = _count_ops(module)

    def after(self, index: int, step: ModulePass, module: ModuleOp, seconds: float) -> None:
        earlier, self._counts = self._counts, _count_ops(module)
        changes = {kind: self._counts[kind] - earlier[kind] for kind in earlier | self._counts}
        kinds = sorted(filter(changes.get, changes), key=lambda kind: (-abs(changes[kind]), kind))
        shown = [f"{changes[kind]:+} {kind}" for kind in kinds[:_MOST_KINDS_SHOWN]]
        summary = ", ".join(shown + ["…"] * (len(kinds) > len(shown)))
        self._rows.append((step.name, seconds, self._counts.total(), summary))

    def table(self) -> str:
        total = ("total", sum(row[1] for row in self._rows), self._counts.total(), "")
        width = max(len(row[0]) for row in (*self._rows, total))
        lines = [f"{'pass':{width}}  seconds      ops  change"]
        for name, seconds, ops, summary in (*self._rows, total):
            lines.append(f"{name:{width}}  {seconds:7.3f}  {ops:7}  {summary}".rstrip())
        return "\n".join(lines)


def _count_ops(module: ModuleOp) -> Counter[str]:
    return Counter(op.name for op in module.body.walk())
