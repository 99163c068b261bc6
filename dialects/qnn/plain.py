"""What a lowering for the NPU handles. `npuc.plugin` offers this module as `qnn`."""

from npuc.dialects.encodings import PerTensor
from npuc.dialects.qnn.elements import CannotLowerError, Element
from npuc.dialects.qnn.graph import DataType, Tensor

__all__ = ["CannotLowerError", "DataType", "Element", "PerTensor", "Tensor"]
