"""Whisper: an encoder of sound, whose keys and values a decoder of text attends to."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import attrs
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.dialects.model import ports
from npuc.dialects.model.ports import Audio, Entry
from npuc.importers import config
from npuc.importers.blocks import Blocks
from npuc.importers.config import ModelConfig
from npuc.importers.family import Family
from npuc.importers.settings import Settings
from npuc.ir import remarks
from npuc.ir.weights import Weight, concat

_EPSILON = 1e-5
_OPEN = "frames"
_MULTILINGUAL = 51865
"""The models for English alone have one token fewer, and are told no language and no task."""
# They stand in this order, just before the timestamps.
_MARKS = ("translate", "transcribe", "unused", "previous", "no_speech", "no_timestamps")
_DEFAULTS = {
    **{"vocab_size": 51865, "num_mel_bins": 80, "d_model": 384, "tie_word_embeddings": True},
    **{"encoder_layers": 4, "encoder_attention_heads": 6, "encoder_ffn_dim": 1536},
    **{"decoder_layers": 4, "decoder_attention_heads": 6, "decoder_ffn_dim": 1536},
    **{"max_source_positions": 1500, "max_target_positions": 448},
    **{"decoder_start_token_id": 50257, "eos_token_id": 50256},
}
# For training, for other heads, or for timing each word. transformers ignores `scale_embedding`.
_IDLE = (
    *(
        "encoder_layerdrop",
        "decoder_layerdrop",
        "init_std",
        "is_encoder_decoder",
        "scale_embedding",
    ),
    *("forced_decoder_ids", "num_hidden_layers", "apply_spec_augment", "median_filter_width"),
    *("classifier_proj_size", "use_weighted_layer_sum"),
    *(f"mask_{x}_{y}" for x in ("time", "feature") for y in ("prob", "length", "min_masks")),
)


@attrs.frozen
class _Stack:
    layers: int
    heads: int
    mlp_width: int


@attrs.frozen(kw_only=True)
class WhisperConfig(ModelConfig):
    EMBEDDING: ClassVar[str] = "model.decoder.embed_tokens.weight"

    encoder: _Stack
    decoder: _Stack
    audio: Audio

    def other_entries(self) -> Mapping[Entry, Callable[[Blocks], Sequence[SSAValue]]]:
        state = tuple(port for number in self._numbers(self.decoder) for port in _state(number))
        return {Entry("listen", (self.audio, ports.Positions(open=_OPEN)), state): self._listen}

    def build(self, net: Blocks) -> SSAValue:
        path, heads = "model.decoder", self.decoder.heads
        x = net.embedding(f"{path}.embed_tokens", net.tokens, self.vocabulary, self.width)
        x = self._placed(net, path, x, self.longest_context)
        for number in self._numbers(self.decoder):
            layer = f"{path}.layers.{number}"
            x = self._attended(net, f"{layer}.self_attn", x, heads, number)
            heard = [net.state(port, heads, self.width // heads) for port in _state(number)]
            cache = self.layers + number
            x = self._attended(net, f"{layer}.encoder_attn", x, heads, cache, heard, both_ways=True)
            x = self._mlp(net, layer, x, self.decoder.mlp_width)
        x = net.layer_norm(f"{path}.layer_norm", x, _EPSILON)
        return net.linear("lm_head", x, self.vocabulary)

    def _listen(self, net: Blocks) -> list[SSAValue]:
        path, heads = "model.encoder", self.encoder.heads
        x = self._placed(net, path, self._convolved(net, path), self.audio.longest)
        for number in self._numbers(self.encoder):
            layer, cache = f"{path}.layers.{number}", 2 * self.layers + number
            x = self._attended(net, f"{layer}.self_attn", x, heads, cache, both_ways=True)
            x = self._mlp(net, layer, x, self.encoder.mlp_width)
        x = net.layer_norm(f"{path}.layer_norm", x, _EPSILON)
        readers = (f"model.decoder.layers.{n}.encoder_attn" for n in self._numbers(self.decoder))
        return [
            self._heads(net, at, which, x, self.decoder.heads) for at in readers for which in "kv"
        ]

    def _numbers(self, stack: _Stack) -> range:
        return range(min(stack.layers, self.layers))

    def _convolved(self, net: Blocks, path: str) -> SSAValue:
        """Both convolutions as projections, since a row holds all the frames that it depends on.

        The first is made at three places. Before the first row the second one sees zeros, so there
        the flags take the first one's bias away again.
        """
        first, second, width, bands = f"{path}.conv1", f"{path}.conv2", self.width, self.audio.bands
        taps = net.weight(f"{first}.weight", width, bands, 3)
        tap = [taps.slice(2, at, at + 1).reshape((width, bands)) for at in range(3)]
        bias, none = net.weight(f"{first}.bias", width), Weight("full", ((width, bands), 0.0))
        flags = bias.reshape((width, 1)) @ Weight("full", ((1, Audio.FLAGS), -1 / Audio.FLAGS))
        places = (
            [*tap, none, none, none, flags],
            [none, tap[0], none, tap[1], tap[2], none, flags * 0.0],
            [none, none, none, *tap, flags * 0.0],
        )
        matrix = concat([concat(each, 1) for each in places], 0)
        operands = (
            net.constant(first, matrix, 3 * width, self.audio.width),
            net.constant(first, concat([bias] * 3, 0), 3 * width),
        )
        x = net.op(first, llm.GeluOp, net.op(first, llm.LinearOp, net.features, *operands))
        matrix = net.weight(f"{second}.weight", width, width, 3).transpose((0, 2, 1))
        operands = (
            net.constant(second, matrix.reshape((width, 3 * width)), width, 3 * width),
            net.constant(second, net.weight(f"{second}.bias", width), width),
        )
        return net.op(second, llm.GeluOp, net.op(second, llm.LinearOp, x, *operands))

    def _placed(self, net: Blocks, path: str, x: SSAValue, count: int) -> SSAValue:
        table = f"{path}.embed_positions"
        return net.add(table, x, net.embedding(table, net.positions, count, self.width))

    def _heads(self, net: Blocks, path: str, which: str, x: SSAValue, count: int) -> SSAValue:
        path = f"{path}.{which}_proj"
        return net.heads(path, net.linear(path, x, self.width, bias=which != "k"), count)

    def _attended(
        self,
        net: Blocks,
        path: str,
        x: SSAValue,
        count: int,
        cache: int,
        heard: Sequence[SSAValue] = (),
        both_ways: bool | None = None,
    ) -> SSAValue:
        normed = net.layer_norm(f"{path}_layer_norm", x, _EPSILON)
        own = [self._heads(net, path, which, normed, count) for which in ("q" if heard else "qkv")]
        mixed = net.attention(path, cache, *own, *heard, bidirectional=both_ways)
        return net.add(path, x, net.linear(f"{path}.out_proj", mixed, self.width, bias=True))

    def _mlp(self, net: Blocks, path: str, x: SSAValue, width: int) -> SSAValue:
        normed = net.layer_norm(f"{path}.final_layer_norm", x, _EPSILON)
        mlp = f"{path}.fc1", f"{path}.fc2"
        return net.add(path, x, net.gelu_mlp(mlp, normed, width, self.width))


def _state(layer: int) -> list[ports.State]:
    return [ports.State(name=f"heard_{each}.{layer}", open=_OPEN) for each in ("keys", "values")]


def _read(settings: Settings) -> WhisperConfig:
    if settings.text("activation_function", "gelu") != "gelu":
        raise settings.wrong("activation_function", "is not implemented: npuc reads gelu")
    settings.asked.update(_IDLE)
    width = settings.count("d_model", config.WIDEST_MODEL)
    encoder, decoder = (_stack(settings, side, width) for side in ("encoder", "decoder"))
    vocabulary = settings.count("vocab_size", config.LARGEST_VOCABULARY)
    return WhisperConfig(
        family="whisper",
        layers=max(encoder.layers, decoder.layers),
        width=width,
        vocabulary=vocabulary,
        longest_context=settings.count("max_target_positions", config.LARGEST_VOCABULARY),
        tied=settings.flag("tie_word_embeddings"),
        encoder=encoder,
        decoder=decoder,
        audio=_audio(settings, vocabulary),
    )


def _stack(settings: Settings, side: str, width: int) -> _Stack:
    if width % (heads := settings.count(f"{side}_attention_heads", config.MOST_HEADS)):
        raise settings.wrong(f"{side}_attention_heads", f"doesn't divide d_model = {width}")
    layers = settings.count(f"{side}_layers", config.MOST_LAYERS)
    return _Stack(layers, heads, settings.count(f"{side}_ffn_dim", config.WIDEST_MLP))


def _audio(settings: Settings, vocabulary: int) -> Audio:
    """`generation_config.json` has the last word on tokens, as in transformers."""
    rows, last = settings.count("max_source_positions", 4096), vocabulary - 1
    saved = Settings.read_if_present(settings.source.parent / "generation_config.json")
    both = settings.changed(**{k: v for k, v in saved.values.items() if v is not None})
    before_times = both.count("no_timestamps_token_id", last - 1, last - 1 - rows)
    marks = {name: before_times - back for back, name in enumerate(_MARKS[::-1])}
    del marks["unused"]
    marks["start"] = both.count("decoder_start_token_id", last)
    marks["end"] = both.count("eos_token_id", last)

    def tokens(key: str) -> tuple[int, ...]:
        if type(found := both.get(key, [])) is not list or {*map(type, found)} - {int}:
            raise both.wrong(key, "must be a list of tokens")
        return tuple(token for token in found if 0 <= token <= last)

    is_multilingual = both.flag("is_multilingual", vocabulary >= _MULTILINGUAL)
    languages = _languages(both, last) if is_multilingual else {}
    language = str(both.get("language", "")).strip("<|>")
    if language and languages and language not in languages:
        remarks.warn(
            f"the model's language is set to '{language}', which is no code: give --language"
        )
    bands = settings.count("num_mel_bins", 256)
    return Audio(
        open=_OPEN,
        width=len(Audio.FRAMES) * bands + Audio.FLAGS,
        longest=rows,
        is_fixed=True,
        marks=marks,
        languages=languages,
        language=language if language in languages else None,
        banned=tokens("suppress_tokens"),
        banned_first=tokens("begin_suppress_tokens"),
        latest_start=both.count("max_initial_timestamp_index", last, rows),
    )


def _languages(settings: Settings, last: int) -> dict[str, int]:
    folder, known = settings.source.parent, settings.section("lang_to_id")
    if not known.values:
        known = Settings.read_if_present(folder / "added_tokens.json")
    codes = {name: re.fullmatch(r"<\|([a-z]{2,3})\|>", name) for name in known.values}
    # Before its weights are downloaded, a folder may hold config.json alone.
    if not any(codes.values()) and any(folder.glob("*.safetensors")):
        remedy = "copy generation_config.json here, from the model that this one was tuned from"
        raise settings.error("the model is multilingual, but no file lists its languages", remedy)
    return {code[1]: known.count(name, last) for name, code in codes.items() if code}


WHISPER = Family(
    "whisper",
    "WhisperForConditionalGeneration",
    _read,
    _DEFAULTS,
    lambda name: name.replace("proj_out.", "lm_head."),
)
