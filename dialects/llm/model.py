"""What a module knows of its model beyond the arithmetic."""

from __future__ import annotations

import attrs
from attrs.validators import instance_of, optional
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.llm.weight import WeightAttr
from npuc.ir.diagnostics import InputError
from npuc.ir.syntax import to_attribute, to_python
from npuc.ir.weights import Weight

_ATTRIBUTE = "llm.model"


@attrs.frozen
class ModelInfo:
    """The module's `llm.model` attribute. Hand-written IR may leave out any of it."""

    source: str | None = attrs.field(default=None, validator=optional(instance_of(str)))
    """The hub name or the path that was imported."""
    tokenizer: str | None = None
    """The blob that holds the tokenizer and its chat template."""
    longest_context: int | None = attrs.field(default=None, validator=optional(instance_of(int)))
    sliding_window: int | None = attrs.field(default=None, validator=optional(instance_of(int)))

    def attach(self, module: ModuleOp) -> None:
        fields = attrs.asdict(self, filter=lambda _, value: value is not None)
        if self.tokenizer:
            fields["tokenizer"] = WeightAttr(Weight("blob", (self.tokenizer,)))
        module.attributes[_ATTRIBUTE] = to_attribute(fields)

    @staticmethod
    def of(module: ModuleOp) -> ModelInfo:
        try:
            fields = dict(to_python(module.attributes.get(_ATTRIBUTE)) or {})
            if "tokenizer" in fields:
                (fields["tokenizer"],) = fields["tokenizer"].data.blob_names()
            return ModelInfo(**fields)
        except (TypeError, ValueError, AttributeError):
            known = ", ".join(attrs.fields_dict(ModelInfo))
            raise InputError(
                f"the module's {_ATTRIBUTE} attribute is malformed",
                help=f"write it as `npuc import` does; it may hold {known}",
            ) from None
