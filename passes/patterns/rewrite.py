"""A rewrite in three short methods, and applying some to a module."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import attrs
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from npuc.ir import remarks
from npuc.ir.graphs import producers, users
from npuc.ir.ops import PlainOp, require
from npuc.ir.rewriting import Build, apply_patterns, replace, retype
from npuc.ir.tensors import describe, element_of, shape_of
from npuc.passes.patterns.matching import Found, matches, shown
from npuc.passes.patterns.reading import lineage, producer
from npuc.passes.patterns.terms import Ops, Term, Variable


@attrs.frozen
class Match:
    """Each variable is an attribute, as in `match.x`. One that its choice lacks is None."""

    root: Operation
    """The op that gives the pattern's result."""
    ops: tuple[Operation, ...]
    _bound: dict[str, Any]

    @property
    def result(self) -> SSAValue:
        return self.root.results[0]

    def __getattr__(self, name: str) -> Any:
        if name not in self._bound:
            raise AttributeError(f"the pattern has no variable '{name}'")
        return self._bound[name]


class Rewrite(ABC):
    """What to look for, why to leave it alone, and what to build in its place.

    A class that derives from `ModulePass` too, after this one, is a whole pass.
    """

    verb: ClassVar[str] = "fused"
    """For its remarks, as in "not fused: …"."""
    tolerance: ClassVar[float] = 1e-5
    """How far a constant may be from the pattern's, as a share of it."""
    allows_other_users: ClassVar[bool] = False
    """Whether a value inside may be needed elsewhere too. Its op then stays."""

    @abstractmethod
    def pattern(self, op: Ops, *variables: Any, **others: Any) -> Term:
        """Each parameter after `op` is a variable."""

    def considers(self, root: Operation) -> bool:
        """Whether to try the pattern on this op's result. Others get no remark."""
        return True

    def check(self, match: Match) -> str | None:
        """Why this match must be left alone, if it must."""
        return None

    @abstractmethod
    def replacement(self, build: Build, match: Match) -> SSAValue:
        """The value that stands for `match.result`. `build` adds ops there. Erase none."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_rewrites(op, [self])


def apply_rewrites(module: ModuleOp, rewrites: Sequence[Rewrite]) -> None:
    """Rewrite until nothing matches, and remark on each near miss that is still there."""
    attempts = [_Attempt(rewrite) for rewrite in rewrites]
    # From the end, so that a pattern's longest choice is met before its parts.
    apply_patterns(module, attempts, from_the_end=True)
    for attempt in attempts:
        misses = {root: miss for root, miss in attempt.misses.items() if _stands(miss[0])}
        for root, (ops, reason) in reversed(misses.items()):
            if not any(op in misses for op in ops if op is not root):
                remarks.remark(root, f"not {attempt.rewrite.verb}: {reason}")


def _stands(ops: Sequence[Operation]) -> bool:
    return all(op.parent is not None for op in ops)


class _Attempt(RewritePattern):
    def __init__(self, rewrite: Rewrite) -> None:
        self.rewrite, self.name = rewrite, type(rewrite).__name__
        self.misses: dict[Operation, tuple[tuple[Operation, ...], str]] = {}
        self._names = list(inspect.signature(rewrite.pattern).parameters)[1:]
        self._term = rewrite.pattern(Ops(), *map(Variable, self._names))

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if len(op.results) != 1 or not op.operands or not self.rewrite.considers(op):
            return
        misses = []
        for match, flaw in self._matches(op):
            if not (reason := flaw or self.rewrite.check(match) or self._other_user(match)):
                self._replace(match, rewriter)
                return
            misses.append((bool(flaw), -len(match.ops), match.ops, reason))
        self.misses.pop(op, None)
        if misses:
            self.misses[op] = min(misses, key=lambda miss: miss[:2])[2:]

    def _matches(self, root: Operation) -> Iterator[tuple[Match, str | None]]:
        element = element_of(root.results[0])
        for found in matches(self._term, root.results[0], Found(self.rewrite.tolerance)):
            bound: dict[str, Any] = {name: found.bound.get(name) for name in self._names}
            # Of a value and its casts, the rewrite gets the one that is most like the result.
            values = {n: lineage(v) for n, v in bound.items() if isinstance(v, SSAValue)}
            for name, casts in values.items():
                bound[name] = ([v for v in casts if element_of(v) == element] or casts)[-1]
            # A last cast is part of the match only if it goes back to the input's own type.
            is_alike = all(element_of(bound[name]) == element for name in [*values][:1])
            if root in found.ops and (is_alike or not producer(root.results[0], "cast")):
                yield Match(root, (*dict.fromkeys(found.ops),), bound), found.flaw

    def _other_user(self, match: Match) -> str | None:
        inner = () if self.rewrite.allows_other_users else match.ops
        for value in (result for op in inner if op is not match.root for result in op.results):
            if any(user not in match.ops for user in users(value)):
                return f"{shown(value)} has another user"
        return None

    def _replace(self, match: Match, rewriter: PatternRewriter) -> None:
        root, old = match.root, match.result
        before, feeding = root.prev_op, [*producers(root)]
        new = self.rewrite.replacement(Build.before(root), match)
        require(
            shape_of(new) == shape_of(old),
            f"its replacement has shape {describe(shape_of(new))}, not {describe(shape_of(old))}",
        )
        if (made := root.prev_op) is not before and made is new.owner:
            marks = {k: v for k, v in root.attributes.items() if k in PlainOp.MARKS or "." in k}
            made.attributes = {**marks, **made.attributes}
            new = retype(new, old.type)
        require(new.type == old.type, f"its replacement is a {new.type}, not a {old.type}")
        rewriter.handle_operation_removal(root)
        replace(root, new)
        rewriter.has_done_action = True
        while feeding:
            if (op := feeding.pop()).parent and is_trivially_dead(op):
                feeding += producers(op)
                rewriter.erase(op)
