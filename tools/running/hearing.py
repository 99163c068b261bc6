"""Speech to text: a caller's sound and settings for libnpuc, and the transcript that it gives."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import numpy as np

from npuc.dialects.model.ports import Audio
from npuc.importers.media import audio
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError, unknown_name
from npuc.ir.options import option, sort_options
from npuc.runtime.library import Library
from npuc.targets.bundle.manifest import Manifest

Sound: TypeAlias = str | Path | bytes | Array
"""A file, its contents, or samples."""

_LONGEST_PROMPT = 1 << 14


@attrs.frozen(kw_only=True)
class Hearing:
    language: str | None = option(
        None, "the language that is spoken, such as de (default: detect it)", metavar="CODE"
    )
    translate: bool = option(False, "write the transcript in English")
    timestamps: bool = option(False, "cut the transcript into segments, and give their times")

    @staticmethod
    def of(given: Mapping[str, Any]) -> Hearing:
        return Hearing(**sort_options(given, "setting", Hearing)[0])


@attrs.frozen
class Segment:
    start: float
    end: float
    """In seconds."""
    text: str
    tokens: tuple[int, ...]


@attrs.frozen
class Transcript:
    text: str
    language: str | None
    """None if it was to be detected, and nobody spoke."""
    seconds: float
    segments: tuple[Segment, ...]

    def __str__(self) -> str:
        return self.text


def audio_port(manifest: Manifest) -> Audio:
    if (port := audio.port_in(manifest.entries)) is None:
        remedy = "use a model of speech, such as openai/whisper-tiny"
        raise InputError("this model takes no audio", help=remedy)
    return port


def samples_of(sound: Sound, rate: int | None = None) -> Array:
    if isinstance(sound, np.ndarray):
        return audio.from_samples(sound, Audio.RATE if rate is None else rate)
    if not isinstance(sound, str | Path | bytes):
        kind = type(sound).__name__
        raise InputError(f"the audio must be a path, a file's bytes or an array, not {kind}")
    if rate is not None:
        raise InputError("rate= is for an array of samples: a file says its own")
    return audio.read_audio(sound if isinstance(sound, bytes) else Path(sound).expanduser())


def transcribe(
    library: Library, tokenizer: Tokenizer | None, samples: Array, prompt: str, hearing: Hearing
) -> Transcript:
    port = audio_port(library.manifest)
    if tokenizer is None:
        raise InputError("the bundle has no tokenizer, so it cannot write a transcript")
    language, known = hearing.language and hearing.language.lower(), [*port.languages] or ["en"]
    if language is not None and language not in known:
        raise unknown_name("language code", language, known)
    if not isinstance(prompt, str):
        raise InputError(f"the prompt must be text, not {type(prompt).__name__}")
    hint = prompt.strip()[-_LONGEST_PROMPT:]
    words = tokenizer.encode(f" {hint}", add_special_tokens=False) if hint else []
    switches = {"translate": hearing.translate, "timestamps": hearing.timestamps}
    with progress.stage("transcribe"):
        language, timed = library.transcribe(samples, language, words, **switches)
    segments = tuple(
        Segment(start, end, tokenizer.decode(tokens).strip(), tuple(tokens))
        for start, end, tokens in timed
    )
    text = tokenizer.decode([token for each in segments for token in each.tokens]).strip()
    return Transcript(text, language, len(samples) / Audio.RATE, segments)


def clock(seconds: float, mark: str = ".") -> str:
    """As subtitles write a time."""
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"
