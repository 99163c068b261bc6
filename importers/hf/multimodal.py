"""Checkpoints that hold a text model beside towers for images or sound."""

import re

from npuc.importers.family import Multimodal
from npuc.importers.settings import Settings

_TEXT_MODEL = re.compile(r"^(model\.)?language_model\.(model\.)?")
_OTHER_PART = re.compile(
    r"(?:model\.)?(vision_\w+|visual|audio_\w+|embed_vision|embed_audio|multi_modal_projector|mtp)\."
)


def is_saved_from(saved: Settings, architecture: str) -> bool:
    """Whether config.json names this class, or the class of the same model without its head."""
    body = re.sub(r"For[A-Z]\w+$|LMHeadModel$", "", architecture)
    # The first Llama conversions spelled their class LLaMAForCausalLM.
    named = str(saved.get("architectures") or architecture).lower().split("'")
    return any(each.lower() in named for each in (architecture, f"{body}Model", f"{body}TextModel"))


def text_settings(saved: Settings, outer: Multimodal) -> Settings:
    """The text model's settings, as if it had been saved alone."""
    if not is_saved_from(saved, outer.architecture):
        remedy = f"npuc imports {outer.architecture}"
        raise saved.wrong("architectures", "is an unknown architecture", remedy)
    if saved.get("text_config") is None:
        raise saved.error(
            f"the setting text_config is missing, so this {outer.name} has no text model"
        )
    text, key = saved.section("text_config"), "tie_word_embeddings"
    return text.changed(
        model_type=text.text("model_type", outer.text_family),
        architectures=None,
        auto_map=saved.get("auto_map"),
        transformers_version=saved.get("transformers_version"),
        tie_word_embeddings=text.flag(key) or saved.flag(key, text.flag(key, outer.tied)),
        eos_token_id=saved.get("eos_token_id", text.get("eos_token_id")),
        quantization_config=saved.get("quantization_config", text.get("quantization_config")),
    )


def text_name(name: str) -> str:
    """A tensor's or a module's name in the text model alone. transformers has had three layouts."""
    return _TEXT_MODEL.sub("model.", name).replace("model.lm_head", "lm_head")


def other_part(name: str) -> str | None:
    """The part that a tensor belongs to, unless that is the text model."""
    return match[1] if (match := _OTHER_PART.match(name)) else None
