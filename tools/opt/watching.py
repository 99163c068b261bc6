"""The options for watching a pipeline, which `npuc-opt` and `npuc compile` share."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.ir import remarks
from npuc.ir.diagnostics import Diagnostic, InputError, nearest, unknown_name
from npuc.ir.options import option
from npuc.ir.pass_manager import Observer
from npuc.ir.text import print_module
from npuc.tools.opt import observers

# Each stage ends before the first run of one of these passes.
_STAGES = {
    "float": ("fold-norms", "balance-cache", "place-on-cpu", "calibrate", "bind-kv-cache"),
    "quantized": ("bind-kv-cache",),
    "cached": ("specialize",),
    "steps": ("partition", "bind-cpu-steps", "outline"),
    "graphs": ("dequantize-cpu", "lower-to-cpu", "split-heads", "lower-to-qnn"),
    "lowered": (),
}
STOPS = f"a pass, or a stage: {', '.join(_STAGES)}"


@attrs.frozen
class WatchOptions:
    """For watching the passes, on standard error. None changes what they make."""

    print_ir_before: tuple[str, ...] = option((), "print the IR before these", metavar="PASS,…")
    print_ir_after: tuple[str, ...] = option((), "print the IR after these", metavar="PASS,…")
    print_ir_before_all: bool = option(False, "print the IR before every pass")
    print_ir_after_all: bool = option(False, "print the IR after every pass")
    print_ir_after_change: bool = option(False, "print the IR only after passes that change it")
    print_ir_diff: bool = option(False, "print only the lines that each pass changes")
    print_ir_after_failure: bool = option(False, "print what a failing pass left")
    print_ir_tree_dir: Path | None = option(
        None, "write the IR after each pass to a file in this folder", metavar="DIR"
    )
    trace_rewrites: bool = option(False, "print a line for each op that a pass replaces")
    timing: bool = option(False, "print each pass's time and op counts")
    remarks: bool = option(False, "say why rewrites were declined")
    check_results: bool = option(
        False, "run the module after each pass; name the first to change it"
    )
    bisect: bool = option(False, "do that, and then find the rewrite or the value at fault")
    tolerance: float | None = option(None, "the relative change to allow", metavar="X", least=0)

    @contextmanager
    def watching(
        self, passes: Sequence[ModulePass], render: Callable[[ModuleOp], str] = print_module
    ) -> Iterator[list[Observer]]:
        """The observers for a run of these passes, which the block makes."""
        statistics = observers.Statistics()
        shown = functools.cache(_show)
        chosen = [*self._observers(passes, render), *[statistics] * self.timing]
        if self.remarks:
            with remarks.receiving(shown):
                yield chosen
        else:
            yield chosen
        if self.timing:
            print(statistics.table(), file=sys.stderr)

    def _observers(
        self, passes: Sequence[ModulePass], render: Callable[[ModuleOp], str]
    ) -> Iterator[Observer]:
        before = _named(self.print_ir_before, self.print_ir_before_all, passes)
        comparing = self.print_ir_after_change or self.print_ir_diff
        everywhere = self.print_ir_after_all or (comparing and not self.print_ir_after)
        after = _named(self.print_ir_after, everywhere, passes)
        if before or after:
            yield observers.IrPrinter(render, before, after, comparing, self.print_ir_diff)
        if self.print_ir_after_failure:
            yield observers.FailurePrinter()
        if self.print_ir_tree_dir:
            yield observers.Dumper(render, Path(self.print_ir_tree_dir))
        if self.trace_rewrites:
            yield observers.RewriteTracer()
        if self.check_results or self.bisect:
            from npuc.tools.opt.checking import ResultChecker

            yield ResultChecker(self.tolerance, bisects=self.bisect)


def _show(diagnostic: Diagnostic) -> None:
    print(diagnostic.render(), file=sys.stderr)


def _named(lists: Sequence[str], every: bool, passes: Sequence[ModulePass]) -> list[str]:
    running = [step.name for step in passes]
    names = " ".join(lists).replace(",", " ").split()
    for name in (name for name in names if name not in running):
        match = nearest(name, running)
        message = f"cannot print the IR around '{name}': it is not in the pipeline"
        raise InputError(message, help=match and f"did you mean '{match}'?")
    return running if every else names


def until(stop: str, passes: Sequence[ModulePass]) -> list[ModulePass]:
    """The passes up to the first run of one, or to the end of a stage."""
    names = [step.name for step in passes]
    if stop in names:
        return [*passes[: names.index(stop) + 1]]
    if stop not in _STAGES:
        raise unknown_name("pass or stage", stop, [*_STAGES, *dict.fromkeys(names)])
    later = {name for stage in [*_STAGES][[*_STAGES].index(stop) :] for name in _STAGES[stage]}
    return [*passes[: next((at for at, name in enumerate(names) if name in later), None)]]
