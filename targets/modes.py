"""What each `--mode` means: the target that reads prompts, and the one that decodes."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import attrs

from npuc.targets.parts import NAMES

ModeName: TypeAlias = Literal["hybrid", "npu-prefill", "cpu", "lookahead"]
USUAL_MODE: ModeName = "hybrid"


@attrs.frozen
class Mode:
    prefill: str
    decode: str
    looks_ahead: bool = False

    @property
    def targets(self) -> list[str]:
        """The CPU is always one, since it takes the ops that another refuses."""
        return [name for name in NAMES if name in ("cpu", self.prefill, self.decode)]

    @property
    def is_split(self) -> bool:
        """Whether each phase has its own copy of the model."""
        return self.prefill != self.decode


MODES: dict[str, Mode] = {
    "hybrid": Mode("npu", "npu"),
    "npu-prefill": Mode("npu", "cpu"),
    "cpu": Mode("cpu", "cpu"),
    "lookahead": Mode("npu", "npu", looks_ahead=True),
}


def mode_in(options: Mapping[str, Any]) -> Mode:
    """Of options that are not checked yet. A wrong name is refused when they are."""
    return MODES.get(str(options.get("mode")), MODES[USUAL_MODE])
