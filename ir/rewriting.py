"""Building and rewriting ops so that locations and names survive."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import attrs
from xdsl.dialects.builtin import LocationAttr, ModuleOp, UnknownLoc
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
)
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from npuc.ir.diagnostics import InputError
from npuc.ir.locations import at_op
from npuc.ir.ops import TensorOp
from npuc.ir.plugins import blaming

_MOST_REWRITES_AN_OP = 10
_Op = TypeVar("_Op", bound=Operation)


def valid_name(name: str) -> str:
    """The nearest to `name` that an SSA name can be."""
    name = re.sub(r"[^A-Za-z0-9_$.-]", "_", name)
    # xDSL takes a final `_7` for its own numbering, and would drop it.
    name = re.sub(r"(_\d+)+$", lambda end: end[0].replace("_", "."), name)
    return f"t{name}" if name[:1].isdigit() else name


def set_name(value: SSAValue, name: str | None) -> None:
    value.name_hint = valid_name(name) if name else None


@attrs.define
class Build:
    """Adds ops at one place, under one location: `y = build(llm.MulOp, x, x, name="square")`."""

    point: InsertPoint
    location: LocationAttr = attrs.Factory(UnknownLoc)

    @staticmethod
    def before(op: Operation) -> Build:
        return Build(InsertPoint.before(op), op.location)

    @staticmethod
    def after(op: Operation) -> Build:
        return Build(InsertPoint.after(op), op.location)

    @staticmethod
    def at_end(block: Block) -> Build:
        return Build(InsertPoint.at_end(block))

    def insert(self, op: _Op) -> _Op:
        op.location = self.location
        Rewriter.insert_op(op, self.point)
        return op

    def __call__(
        self, kind: type[TensorOp], *operands: SSAValue, name: str | None = None, **options: Any
    ) -> SSAValue:
        result = self.insert(kind.make(*operands, **options)).result
        set_name(result, name)
        return result

    def results(
        self, kind: type[TensorOp], *operands: SSAValue, **options: Any
    ) -> Sequence[SSAValue]:
        """Add an op that has several results, and give them all."""
        return self.insert(kind.make(*operands, **options)).results


@attrs.frozen
class Rewritten:
    """One rewrite: the op that was there, and what stands for its results, if that is known."""

    op: Operation
    values: Sequence[SSAValue] = ()
    pattern: str | None = None


_watchers = ContextVar[tuple[Callable[[Rewritten], None], ...]]("watchers", default=())


@contextmanager
def watching_rewrites(watcher: Callable[[Rewritten], None], alone: bool = False) -> Iterator[None]:
    """Tell `watcher` of each `replace`, and of each pattern that applies, once it is done."""
    token = _watchers.set((*(() if alone else _watchers.get()), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


def _announce(rewritten: Rewritten) -> None:
    for watcher in _watchers.get():
        watcher(rewritten)


def replace(op: Operation, *values: SSAValue) -> None:
    """Erase `op`, and give its uses to `values`. Those with no name take its results' names."""
    for old, new in zip(op.results, values, strict=True):
        new.name_hint = new.name_hint or old.name_hint
        old.replace_all_uses_with(new)
    Rewriter.erase_op(op)
    _announce(Rewritten(op, values))


def retype(value: SSAValue, type_: Attribute) -> SSAValue:
    """The same result or argument with another type. `value` itself is stale afterwards."""
    return value if value.type == type_ else Rewriter.replace_value_with_new_type(value, type_)


def functions(module: ModuleOp) -> Iterator[FuncOp]:
    """The module's functions that have a body, as they stand now."""
    return iter([op for op in module.ops if isinstance(op, FuncOp) and op.body.blocks])


def returned(function: FuncOp) -> ReturnOp:
    last = function.body.block.last_op
    assert isinstance(last, ReturnOp), "the verifier requires it"
    return last


def erase_unused(function: FuncOp) -> None:
    """Erase the pure ops whose results nothing needs."""
    for op in reversed(list(function.body.block.ops)):
        if is_trivially_dead(op):
            Rewriter.erase_op(op)


@attrs.define
class _Watched(RewritePattern):
    """Keeps locations, and stops a pattern that never settles."""

    pattern: RewritePattern
    most: int
    rewrites: int = 0

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        location, name = op.location, getattr(self.pattern, "name", type(self.pattern).__name__)

        def locate(inserted: Operation) -> None:
            if isinstance(inserted.location, UnknownLoc):
                inserted.location = location

        rewriter.operation_insertion_handler.append(locate)
        within: list[Rewritten] = []
        token = _watchers.set((within.append,))
        try:
            self.pattern.match_and_rewrite(op, rewriter)
        except Exception as error:
            raise _Stopped(name, error) from None
        finally:
            _watchers.reset(token)
            rewriter.operation_insertion_handler.remove(locate)
        if rewriter.has_done_action:
            self.rewrites += 1
            _announce(Rewritten(op, within[-1].values if within else (), name))
        if self.rewrites > self.most:
            message = f"the pattern {name} never settles: it has rewritten {self.most:,} times"
            remedy = "make sure that it doesn't match what it builds, or undo another pattern"
            raise _Stopped(name, InputError(attrs.evolve(at_op(op, message), help=(remedy,))))


class _Stopped(BaseException):
    """Carries an error past xDSL's walker, which would print the whole module into it."""


def apply_patterns(
    module: ModuleOp, patterns: Sequence[RewritePattern], from_the_end: bool = False
) -> None:
    """Rewrite until nothing matches. New ops take the location of the op that matched."""
    most = _MOST_REWRITES_AN_OP * sum(1 for _ in module.walk()) + 1000
    applier = GreedyRewritePatternApplier([_Watched(pattern, most) for pattern in patterns])
    try:
        PatternRewriteWalker(applier, walk_reverse=from_the_end).rewrite_module(module)
    except _Stopped as stopped:
        name, error = stopped.args
        with blaming(f"the pattern {name} failed"):
            raise error from None
