"""Speech from text, by espeak-ng or by Piper (`pip install piper-tts`)."""

import functools
import io
import subprocess
from collections.abc import Sequence
from typing import Any

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download

from npuc.dialects.model.ports import Audio

_PIPER = ("ljspeech", "john")
"""Voices that were trained on recordings in the public domain."""


@functools.cache
def _piper(name: str) -> Any:
    from piper import PiperVoice

    path = f"en/en_US/{name}/medium/en_US-{name}-medium.onnx"
    return PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", path + x) for x in ("", ".json"))
    )


def _say(voice: str, text: str) -> np.ndarray:
    if voice in _PIPER:
        chunks = list(_piper(voice).synthesize(text))
        samples = np.concatenate([chunk.audio_float_array for chunk in chunks])
        rate = chunks[0].sample_rate
    else:
        command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
        wave = subprocess.run(command, capture_output=True, check=True).stdout
        samples, rate = soundfile.read(io.BytesIO(wave), dtype="float32")
    return 0.7 * soxr.resample(samples, rate, Audio.RATE)


def speak(lines: Sequence[tuple[str, str]]) -> tuple[np.ndarray, list[tuple[float, float, str]]]:
    """Each voice says its text, in turn. Gives the samples, and when each text starts and ends."""
    sound, times = np.zeros(0, np.float32), []
    for voice, text in lines:
        start, sound = len(sound), np.concatenate([sound, _say(voice, text)])
        times.append((round(start / Audio.RATE, 2), round(len(sound) / Audio.RATE, 2), text))
        sound = np.pad(sound, (0, Audio.RATE // 4))
    return sound, times
