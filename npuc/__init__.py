"""A compiler that puts language models on Qualcomm's Hexagon NPU.

The names here and in `npuc.plugin` are the public API. Everything else may change.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npuc.ir.diagnostics import InputError, NpucError, RefusalError
    from npuc.tools.adapting.adapt import adapt
    from npuc.tools.compiling.compile import compile
    from npuc.tools.compiling.typed_flags import CompileFlags
    from npuc.tools.explain.explaining import explain
    from npuc.tools.explain.explanation import Explanation
    from npuc.tools.running.evaluate import Evaluation, evaluate, evaluate_examples
    from npuc.tools.running.examples import ExampleScores
    from npuc.tools.running.hearing import Transcript
    from npuc.tools.running.model import Model, Reply, load

__version__ = "0.2.0"
__all__ = [
    "CompileFlags",
    "Evaluation",
    "ExampleScores",
    "Explanation",
    "InputError",
    "Model",
    "NpucError",
    "RefusalError",
    "Reply",
    "Transcript",
    "adapt",
    "compile",
    "evaluate",
    "evaluate_examples",
    "explain",
    "load",
]

# ONNX Runtime and Hugging Face's clients report on their use, unless told not to before they start.
for _switch in ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"):
    os.environ.setdefault(_switch, "1")

# Imported on first use, so that running a bundle never loads the compiler.
_HOMES = {
    "npuc.ir.diagnostics": ("InputError", "NpucError", "RefusalError"),
    "npuc.tools.adapting.adapt": ("adapt",),
    "npuc.tools.compiling.compile": ("compile",),
    "npuc.tools.compiling.typed_flags": ("CompileFlags",),
    "npuc.tools.running.evaluate": ("Evaluation", "evaluate", "evaluate_examples"),
    "npuc.tools.running.examples": ("ExampleScores",),
    "npuc.tools.explain.explaining": ("explain",),
    "npuc.tools.explain.explanation": ("Explanation",),
    "npuc.tools.running.hearing": ("Transcript",),
    "npuc.tools.running.model": ("Model", "Reply", "load"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'npuc' has no attribute '{name}'")
