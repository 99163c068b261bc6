"""The float model as it stood before any rounding, kept for the gate and `npuc diff`.

It is each entry's printed function, in one blob. The module's `float.reference` names that blob and
then those that the function reads, so that they travel with the IR and into the bundle. Other IR
is kept in the same way.
"""

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.llm import WeightAttr
from npuc.dialects.model.entries import entries
from npuc.ir import blobs
from npuc.ir.syntax import to_attribute, to_python
from npuc.ir.tensors import is_quantized
from npuc.ir.text import blob_names, parse_module, print_module
from npuc.ir.weights import Weight
from npuc.passes.quant.couplings import forget_couplings
from npuc.targets.bundle.manifest import IR_FILE, Bundle
from npuc.targets.bundle.settings import REPORT

_BLOBS = "float."
_REFERENCE = "reference"


def keep_reference(module: ModuleOp) -> None:
    """Call it before rounding anything. Only the first call on a model has an effect."""
    models = [each[0] for each in entries(module).values()]
    if _BLOBS + _REFERENCE in module.attributes or not models:
        return
    if any(is_quantized(result) for f in models for op in f.walk() for result in op.results):
        return
    alone = ModuleOp([model.clone() for model in models])
    for op in alone.walk():
        forget_couplings(op)  # they are large, and would travel into the bundle
    keep(module, _REFERENCE, alone)


def reference_of(bundle: Bundle) -> ModuleOp | None:
    return kept_in(bundle, _REFERENCE)


def keep(module: ModuleOp, what: str, alone: ModuleOp) -> None:
    text = blobs.store(np.frombuffer(print_module(alone).encode(), np.uint8))
    named = (WeightAttr(Weight("blob", (name,))) for name in (text, *sorted(blob_names(alone))))
    module.attributes[_BLOBS + what] = to_attribute([*named])
    module.attributes[REPORT + what] = to_attribute(text)


def kept_by(module: ModuleOp, what: str) -> ModuleOp | None:
    if not (named := to_python(module.attributes.get(_BLOBS + what))):
        return None
    (name,) = named[0].data.arguments
    return _parsed(name, str(getattr(name, "source", what)))


def kept_in(bundle: Bundle, what: str) -> ModuleOp | None:
    if (name := bundle.manifest.reports.get(what)) is None:
        return None
    return _parsed(blobs.named_in(bundle.path / IR_FILE, str(name)), str(bundle.path / IR_FILE))


def _parsed(blob: str, source: str) -> ModuleOp:
    return parse_module(blobs.load(blob).tobytes().decode(errors="replace"), name=source)
