"""The float model as it stood before any rounding, kept for the gate and `npuc diff`.

It is each entry's printed function, in one blob. The module's `float.reference` names that blob and
then those that the function reads, so that they travel with the IR and into the bundle.
"""

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.llm import WeightAttr
from npuc.dialects.model.entries import entries
from npuc.ir import blobs
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import is_quantized
from npuc.ir.text import blob_names, parse_module, print_module
from npuc.ir.weights import Weight
from npuc.targets.bundle.manifest import IR_FILE, Bundle
from npuc.targets.bundle.settings import REPORT

_BLOBS = "float.reference"
_REPORT = "reference"


def keep_reference(module: ModuleOp) -> None:
    """Call it before rounding anything. Only the first call on a model has an effect."""
    models = [each[0] for each in entries(module).values()]
    if _BLOBS in module.attributes or not models:
        return
    if any(is_quantized(result) for f in models for op in f.walk() for result in op.results):
        return
    alone = ModuleOp([model.clone() for model in models])
    text = blobs.store(np.frombuffer(print_module(alone).encode(), np.uint8))
    names = [text, *sorted(blob_names(alone))]
    module.attributes[_BLOBS] = to_attribute([WeightAttr(Weight("blob", (n,))) for n in names])
    module.attributes[REPORT + _REPORT] = to_attribute(text)


def reference_of(bundle: Bundle) -> ModuleOp | None:
    if (name := bundle.manifest.reports.get(_REPORT)) is None:
        return None
    name = blobs.named_in(bundle.path / IR_FILE, str(name))
    text = blobs.load(name).tobytes().decode(errors="replace")
    return parse_module(text, name=str(bundle.path / IR_FILE))
