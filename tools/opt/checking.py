"""Finding the pass that changes a module's results, and the rewrite in it that does."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.ir import progress, registry
from npuc.ir.diagnostics import Diagnostic, InputError, NpucError, RefusalError
from npuc.ir.pass_manager import Observer, unobserved
from npuc.ir.plugins import crash_error
from npuc.ir.rewriting import Rewritten, watching_rewrites
from npuc.ir.text import print_module
from npuc.ir.verify import verify
from npuc.tools.opt.observers import described
from npuc.tools.opt.results import Results, tokens_for

EXACT_TOLERANCE = 1e-4
ROUNDED_TOLERANCE = 0.1


def _results(module: ModuleOp, tokens: int, when: str) -> Results:
    headline = f"the module cannot be run {when}"
    try:
        with progress.stage("check the results"):
            return Results.of(module, tokens)
    except NpucError as error:
        raise InputError(headline, *error.diagnostics) from None
    except Exception as error:
        raise crash_error(headline, error) from error


@attrs.define
class ResultChecker(Observer):
    """Runs the module after each pass, and stops at the first that changes its results."""

    tolerance: float | None = None
    verbose: bool = True
    bisects: bool = False
    _input: ModuleOp | None = None
    _earlier: Results | None = None
    _context: int = sys.maxsize

    def before(self, index: int, step: ModulePass, module: ModuleOp) -> None:
        self._input = module.clone()
        # A pass that is given a context need keep the results only within it.
        if isinstance(context := getattr(step, "context", None), int):
            self._context = min(self._context, context)

    def after(self, index: int, step: ModulePass, module: ModuleOp, seconds: float) -> None:
        assert self._input is not None
        earlier, self._earlier = self._earlier, None
        if getattr(step, "changes_model", False):
            self._say(f"{step.name}: not checked, since it means to change the model")
            return
        tokens = min(self._context, tokens_for(self._input, module))
        if earlier is None or earlier.tokens != tokens:
            earlier = _results(self._input, tokens, f"before the pass '{step.name}'")
        if not earlier.arrays:
            raise RefusalError("the module has no function whose results could be compared")
        is_same = print_module(module) == print_module(self._input)
        later = earlier if is_same else _results(module, tokens, f"after the pass '{step.name}'")
        self._earlier, (change, output) = later, later.change_from(earlier)
        usual = ROUNDED_TOLERANCE if earlier.rounded or later.rounded else EXACT_TOLERANCE
        tolerance = usual if self.tolerance is None else self.tolerance
        if change <= tolerance:
            self._say(f"{step.name}: results moved by {change:.2g}")
            return
        size = f"{change:.3g} of the values' size" if math.isfinite(change) else "beyond comparison"
        notes = [
            f"the change in {output} is {size}; the tolerance is {tolerance:g}",
            f"it is pass {index + 1} of the pipeline, and the first to do so",
        ]
        if self.bisects:
            notes += _Bisection(step, self._input, earlier, tolerance).findings(later)
        remedy = f"see what it did with --print-ir-diff --print-ir-after={step.name}"
        raise RefusalError(
            Diagnostic(
                f"the pass '{step.name}' changed the module's results",
                notes=(*notes,),
                help=(remedy + ", or narrow it down with --bisect" * (not self.bisects),),
            )
        )

    def _say(self, line: str) -> None:
        if self.verbose:
            print(line, file=sys.stderr)


class _Enough(BaseException):
    """Stops a pass midway, past its own handlers."""


@attrs.frozen
class _Bisection:
    step: ModulePass
    module: ModuleOp
    earlier: Results
    tolerance: float

    def findings(self, later: Results) -> Iterator[str]:
        _, rewrites = self._replay(None)
        # The whole pass is the last candidate, since it may also change ops in place.
        good, bad = 0, len(rewrites) + 1
        candidates = [*range(1, bad)]
        while candidates := [count for count in candidates if good < count < bad]:
            count = candidates.pop(len(candidates) // 2)
            if (is_broken := self._is_broken_after(count)) is not None:
                good, bad = (good, count) if is_broken else (count, bad)
        if bad <= len(rewrites):
            which = f"rewrite {bad}" if bad == good + 1 else f"one of rewrites {good + 1} to {bad}"
            yield f"they first go wrong after {which}, of {len(rewrites)}: {rewrites[bad - 1]}"
        if departure := later.first_departure(self.earlier, self.tolerance):
            yield f"the first value to change is {departure}"

    def _replay(self, most: int | None) -> tuple[ModuleOp, list[str]]:
        module, rewrites = self.module.clone(), list[str]()

        def count(rewrite: Rewritten) -> None:
            rewrites.append(described(rewrite))
            if len(rewrites) == most:
                raise _Enough

        with suppress(_Enough), unobserved(), watching_rewrites(count):
            self.step.apply(registry.current().context(), module)
        return module, rewrites

    def _is_broken_after(self, count: int) -> bool | None:
        """None if the pass is then in the middle of something, and the module cannot run."""
        module, _ = self._replay(count)
        try:
            verify(module)
            results = _results(module, self.earlier.tokens, "midway")
        except NpucError:
            return None
        return not results.change_from(self.earlier)[0] <= self.tolerance
