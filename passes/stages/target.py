"""What a target adds to a compile. Each has a subclass, in its `stages.py`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from npuc.importers.config import ModelConfig
    from npuc.passes.options import CompileOptions


class TargetStages(ABC):
    """The methods that give passes stand in the order in which pipelines.py calls them."""

    has_fixed_shapes: ClassVar[bool]
    """Whether a step computes all its rows and context, used or not, and is slow to build."""
    state_bytes: ClassVar[int]
    """Of each number in a recurrent state, if this target decodes."""
    factor_bytes: ClassVar[int]
    """Of each number in an adapter's factors."""
    narrow_weights: ClassVar[str]
    """The `--quant` that halves its weights."""

    def __init__(self, options: CompileOptions) -> None:
        self.options = options

    @abstractmethod
    def check(self) -> None:
        """Refuse options that it would have to ignore."""

    def check_host(self) -> None:
        """Refuse at once if this machine lacks what builds its part."""
        return

    def settled(self) -> CompileOptions:
        """The options, with what they mean for this target spelled out."""
        return self.options

    @property
    @abstractmethod
    def cache_bits(self) -> int: ...

    @property
    @abstractmethod
    def compensates(self) -> bool:
        """Whether all its weights are rounded with their errors compensated, which is slow."""

    def unsharded_bytes(self, config: ModelConfig) -> int:
        """Its weights that lie in no binary."""
        return 0

    def copies_weights(self, parameters: int) -> bool:
        """Whether each graph is one more copy of them."""
        return False

    def ladders(self, weights: int, cache: Callable[[int], int]) -> list[tuple[int, ...]]:
        """The lists of rungs that pay, best first, given the bytes that a step reads."""
        return []

    def as_imported(self) -> list[str]:
        return []

    def rewrites(self) -> list[str]:
        """Passes that are exact in float."""
        return []

    @abstractmethod
    def rounding(self) -> list[str]: ...

    @abstractmethod
    def cache(self) -> list[str]:
        """Only the target that reads prompts is asked."""

    @property
    def tile(self) -> int | None:
        """A long step is faster if its rows are a multiple of this."""
        return None

    def own_steps(self) -> dict[str, str]:
        """For `specialize`, if it decodes from a copy of the model: how to find that."""
        return {}

    @abstractmethod
    def placement(self) -> list[str]:
        """For the specialized steps."""

    @abstractmethod
    def lowering(self) -> list[str]: ...
