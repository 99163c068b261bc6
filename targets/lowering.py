"""Lowerings: the rewrite patterns that write an op for a target, npuc's own and plugins' alike."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import attrs
from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from npuc.ir import registry
from npuc.ir.diagnostics import unknown_name
from npuc.targets.parts import NAMES, module_name

Write: TypeAlias = Callable[[Any, Any], Any]
"""From the target's rewriter and an op to what stands for the op's result, or None to decline.

For an op with several results it gives a list or a tuple."""
Obstacle: TypeAlias = Callable[[Any], str | None]


class TargetRewriter(PatternRewriter):
    """What a target's lowerings write with."""

    @abstractmethod
    def replace_with(self, op: Operation, results: Sequence[Any]) -> None:
        """Let these stand for the op's results."""


@attrs.frozen
class Lowering(RewritePattern):
    plugin_kind: ClassVar[str] = "lowering"

    target: str
    kinds: tuple[type[Operation], ...]
    write: Write
    unless: Obstacle | None = None

    @property
    def name(self) -> str:
        names = (getattr(kind, "name", kind.__name__) for kind in self.kinds)
        return f"{', '.join(names)} for the {self.target.upper()}"

    def obstacle(self, op: Operation) -> str | None:
        return self.unless(op) if self.unless else None

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        assert isinstance(rewriter, TargetRewriter)
        matches = isinstance(op, self.kinds) and not self.obstacle(op)
        if matches and (result := self.write(rewriter, op)) is not None:
            rewriter.replace_with(op, result if isinstance(result, list | tuple) else [result])


def lowering(
    target: str, *kinds: type[Operation], unless: Obstacle | None = None
) -> Callable[[Write], Lowering]:
    """Makes a function `(to, op)` the lowering of these kinds of op for "npu" or "cpu".

    `unless(op)` gives the reason, if there is one, why it does not take that op.
    """
    if target not in NAMES:
        raise unknown_name("target", str(target), NAMES)
    return lambda write: Lowering(target, kinds, write, unless)


def lowerings_of(op: Operation, target: str) -> list[Lowering]:
    """Those to try, in turn: the plugins', then npuc's own."""
    added = registry.current().plugins(Lowering.plugin_kind).values()
    candidates = (*added, *registry.built_in(module_name(target, "passes", "lowering"), Lowering))
    return [each for each in candidates if each.target == target and isinstance(op, each.kinds)]


def why_not_lowered(op: Operation, target: str) -> str | None:
    """The reason, if it can be told without trying, why no lowering will take the op."""
    obstacles = [each.obstacle(op) for each in lowerings_of(op, target)]
    if not obstacles:
        return f"it has no lowering for the {target.upper()}"
    return obstacles[0] if all(obstacles) else None


def lower(op: Operation, target: str, rewriter: TargetRewriter) -> bool:
    """Apply the first lowering that takes the op. Returns whether one did."""
    for pattern in lowerings_of(op, target):
        rewriter.has_done_action = False
        pattern.match_and_rewrite(op, rewriter)
        if rewriter.has_done_action:
            return True
    return False
