"""Running passes: verifying after each, and naming the one that fails."""

import secrets
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.ir import progress, registry, remarks
from npuc.ir.diagnostics import Diagnostic, InputError, NpucError
from npuc.ir.files import cache_root
from npuc.ir.pipeline import parse_pipeline, pipeline_text
from npuc.ir.plugins import crash_error
from npuc.ir.rewriting import Rewritten, watching_rewrites
from npuc.ir.text import save_module
from npuc.ir.verify import verify

_LONGEST_REPLAY_SECONDS = 2.0


class Observer:
    """Sees the module around each pass. `index` counts the passes from 0."""

    def before(self, index: int, step: ModulePass, module: ModuleOp) -> None:
        """The pass is about to run."""

    def rewritten(self, rewrite: Rewritten) -> None:
        """The pass has made one rewrite."""

    def after(self, index: int, step: ModulePass, module: ModuleOp, seconds: float) -> None:
        """The pass has run, and its result has been verified."""

    def failed(self, index: int, step: ModulePass, module: ModuleOp) -> None:
        """The pass has failed, and this is what it left, which may not be valid."""


@attrs.frozen
class Reproducing:
    """Which failures leave a file that repeats them, and where: by default, in the cache."""

    crashes: bool = True
    """An unforeseen exception, or IR that no longer verifies."""
    refusals: bool = False
    """An error that the pass raised on purpose."""
    path: Path | None = None


def run_pipeline(
    module: ModuleOp,
    pipeline: str | Sequence[ModulePass],
    observers: Sequence[Observer] = (),
    *,
    verify_each: bool = True,
    reproducing: Reproducing = Reproducing(),
) -> None:
    """Apply the passes to `module` in place. The last one's result is always verified."""
    passes = parse_pipeline(pipeline) if isinstance(pipeline, str) else pipeline
    history = _History(module, reproducing) if passes else None
    for index, step in enumerate(passes):
        assert history is not None
        for observer in observers:
            observer.before(index, step, module)
        try:
            with progress.stage(step.name), ExitStack() as stack:
                history.about_to_run(step, module)
                for observer in observers:
                    stack.enter_context(watching_rewrites(observer.rewritten))
                seconds = _run(step, module, verify_each or index == len(passes) - 1, history)
        except NpucError:
            for observer in observers:
                observer.failed(index, step, module)
            raise
        history.seconds += seconds
        for observer in observers:
            observer.after(index, step, module, seconds)


def _run(step: ModulePass, module: ModuleOp, verifying: bool, history: "_History") -> float:
    start = time.perf_counter()
    try:
        step.apply(registry.current().context(), module)
    except NpucError as error:
        _annotate(error, f"in the pass '{step.name}'", history.save(crashed=False))
        raise
    except (Exception, SystemExit) as error:
        crash = crash_error(f"the pass '{step.name}' failed", error)
        origin = registry.current().origin(step.name)
        _annotate(crash, origin and f"it comes from {origin}", history.save(crashed=True))
        raise crash from error
    seconds = time.perf_counter() - start
    try:
        if verifying:
            verify(module)
    except InputError as error:
        headline = Diagnostic(f"the IR is invalid after the pass '{step.name}'")
        invalid = InputError(headline, *error.diagnostics)
        _annotate(invalid, None, history.save(crashed=True))
        raise invalid from None
    return seconds


@contextmanager
def unobserved() -> Iterator[None]:
    """For running a pass again: its remarks, progress and rewrites have been shown already."""
    with (
        remarks.receiving(lambda _: None),
        progress.listening(progress.Listener()),
        watching_rewrites(lambda _: None, alone=True),
    ):
        yield


def _annotate(error: NpucError, *notes: str | None) -> None:
    *others, last = error.diagnostics
    error.diagnostics = (*others, attrs.evolve(last, notes=(*last.notes, *filter(None, notes))))


class _History:
    """Enough to rebuild the IR that a failing pass was given, without a copy before every pass.

    It keeps one copy and the passes since, and takes a new copy once those are slow to repeat.
    """

    def __init__(self, module: ModuleOp, reproducing: Reproducing) -> None:
        self._reproducing = reproducing
        self._start_from(module)

    def _start_from(self, module: ModuleOp) -> None:
        wanted = self._reproducing.crashes or self._reproducing.refusals
        self._copy = module.clone() if wanted else None
        self._since: list[ModulePass] = []
        self.seconds = 0.0

    def about_to_run(self, step: ModulePass, module: ModuleOp) -> None:
        if self.seconds > _LONGEST_REPLAY_SECONDS:
            self._start_from(module)
        self._since.append(step)

    def save(self, crashed: bool) -> str | None:
        """Write the reproducer, and return a note that says how to run it."""
        wanted = self._reproducing.crashes if crashed else self._reproducing.refusals
        if not wanted or self._copy is None:
            return None
        module, passes = self._replay(self._copy)
        loads = [word for file in registry.current().files for word in ("--load", str(file))]
        flags = shlex.join([*loads, f"--pipeline={pipeline_text(passes)}"])
        try:
            path = self._reproducing.path or _new_reproducer_path(passes[-1].name)
            save_module(module, path, header=f"RUN: npuc-opt %s {flags}")
        except Exception as error:
            return f"no reproducer could be saved: {error}"
        return f"to reproduce it: npuc-opt {shlex.quote(str(path))} {flags}"

    def _replay(self, copy: ModuleOp) -> tuple[ModuleOp, list[ModulePass]]:
        module = copy.clone()
        try:
            with unobserved():
                for step in self._since[:-1]:
                    step.apply(registry.current().context(), module)
            verify(module)
        except Exception:
            return copy, self._since
        return module, self._since[-1:]


def _new_reproducer_path(name: str) -> Path:
    folder = cache_root() / "reproducers"
    folder.mkdir(parents=True, exist_ok=True)
    stem = "".join(letter if letter.isalnum() else "-" for letter in name)
    return folder / f"{stem}-{secrets.token_hex(4)}.mlir"
