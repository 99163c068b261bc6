"""Checkpoints that hold a text model beside towers for images or sound."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import attrs

from npuc.importers.config import ModelConfig
from npuc.importers.decoder import DecoderConfig
from npuc.importers.family import Multimodal, multimodal_families
from npuc.importers.hf import processor
from npuc.importers.hf.config import refuse_unread
from npuc.importers.settings import Settings
from npuc.importers.towers import MOST_PATCHES, USUAL_TOKENS, Tower
from npuc.ir.diagnostics import InputError
from npuc.ir.options import option

_TEXT_MODEL = re.compile(r"^(model\.)?(language|text)_model\.(model\.)?")
_OTHER_PART = re.compile(
    r"(?:model\.)?(vision_\w+|visual|audio_\w+|embed_vision|embed_audio|multi_modal_projector"
    r"|connector|mtp)\."
)
_WITHOUT_IT = "to leave images out, add --text-only"
# The checkpoint's tensors say the same, or they concern parts that are not run.
_IDLE_IN_A_TOWER = ("vision_use_head", "out_hidden_size", "deepstack_visual_indexes", "rope_type")


@attrs.frozen(kw_only=True, slots=False)
class ImageOptions:
    """What is taken of a checkpoint that has a vision tower."""

    text_only: bool = option(False, "leave out a model's vision tower, so that it takes only text")
    image_tokens: int | None = option(
        None,
        "for a tower that takes images of any size, the most tokens for one; a larger image is "
        f"scaled down (default {USUAL_TOKENS})",
        metavar="N",
        least=1,
    )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """To the checkpoints that are opened within the block."""
        token = _options.set(self)
        try:
            yield
        finally:
            _options.reset(token)


_options = ContextVar("image options", default=ImageOptions())  # noqa: B039


def lacks_processor(saved: Settings) -> bool:
    """Whether a tower would be taken, but for the files that say how to prepare its images."""
    return _wants_tower(saved) and not any(
        (saved.source.parent / x).is_file() for x in processor.FILES
    )


def _wants_tower(saved: Settings) -> bool:
    outer = multimodal_families().get(str(saved.get("model_type")))
    return bool(outer and outer.tower) and not _options.get().text_only


def with_tower(config: ModelConfig, saved: Settings, text: Settings) -> ModelConfig:
    """The text model, with its tower if it has one that is wanted. That has no `tiling` yet."""
    tokens, tower = _options.get().image_tokens, None
    if _wants_tower(saved) and not (lacks_processor(saved) or config.pooled):
        try:
            tower = _tower(config, saved, text)
        except InputError as error:
            first, *others = error.diagnostics
            raise InputError(
                attrs.evolve(first, help=(*first.help, _WITHOUT_IT)), *others
            ) from None
    if tokens and (tower is None or tower.pixels.is_fixed):
        why = f"a view always takes {tower.tokens} tokens" if tower else "it takes only text"
        raise InputError(f"--image-tokens has no use for this model: {why}", help="leave it out")
    if tower and tokens:
        if tokens > (most := MOST_PATCHES // (block := tower.pixels.merge**2)):
            raise InputError(f"--image-tokens may be at most {most} for this model, not {tokens}")
        tower = tower.with_pixels(longest=tokens * block)
    if tower is None or not isinstance(config, DecoderConfig):
        return config
    return attrs.evolve(config, tower=tower)


def _tower(config: ModelConfig, saved: Settings, text: Settings) -> Tower:
    read = multimodal_families()[saved.text("model_type")].tower
    assert read is not None
    tower = read(saved, text)
    if not isinstance(config, DecoderConfig) or type(config).build is not DecoderConfig.build:
        raise saved.error(f"a {config.family} text model cannot be given images")
    if tower.pixels.token >= config.vocabulary:
        raise saved.error(f"the images' token, {tower.pixels.token}, is past the vocabulary")
    if len(tower.taps) > config.layers:
        raise saved.error(f"the tower adds rows after {len(tower.taps)} layers of {config.layers}")
    origin = {key: saved.get(key) for key in ("auto_map", "transformers_version")}
    refuse_unread(
        saved.section("vision_config").changed(**origin), {*saved.asked, *_IDLE_IN_A_TOWER}
    )
    return tower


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


def tower_name(name: str) -> str:
    """The same for a tower's tensor. transformers 4 had one more module around SigLIP."""
    return name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")


def other_part(name: str) -> str | None:
    """The part that a tensor belongs to, unless that is the text model."""
    return match[1] if (match := _OTHER_PART.match(name)) else None
