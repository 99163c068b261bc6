"""Sound: reading its files, and samples of speech for an `audio` port.

libnpuc makes a port's rows when a model runs, in tasks/log_mel.c. Those here are the same.
"""

import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npuc.dialects.model.ports import Audio, Entry, Text
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError

LONGEST_HOURS = 4
_RECORDINGS = Path(__file__).parent / "recordings"
_BLOCK = 1 << 16
_RATES = range(1000, 768_001)
_HOP, _FRAME = 160, 400


def read_audio(source: str | Path | bytes, name: str | None = None) -> Array:
    """A file's sound, or that of its contents, as one channel at `Audio.RATE`."""
    import soundfile  # it loads a C library, which a model of text does without

    name = name or ("the audio" if isinstance(source, bytes) else str(source))
    try:
        with (
            io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as opened,
            soundfile.SoundFile(opened) as file,
        ):
            # A stream's header may not know its length, so it is read until it ends.
            blocks = (file.read(_BLOCK, "float32", always_2d=True) for _ in itertools.count())
            return _resampled(blocks, file.samplerate, name)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        remedy = "npuc reads WAV, FLAC, MP3 and Ogg; `ffmpeg -i FILE speech.wav` converts others"
        raise InputError(f"cannot read {name}: {error.error_string}", help=remedy) from None


def from_samples(samples: Array, rate: int) -> Array:
    """The same for `[time]` or `[time, channels]`, from -1 to 1 or else 16-bit."""
    if samples.dtype == np.int16:
        samples = samples / 32768
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2) or samples.shape[1:] > (8,):
        raise InputError(
            f"the audio is an array of {samples.dtype} with shape {list(samples.shape)}",
            help="give floats from -1 to 1 or int16, as [time] or [time, channels]",
        )
    block = (samples if samples.ndim == 2 else samples[:, None]).astype(np.float32)
    return _resampled(iter([block, block[:0]]), rate, "the audio")


def _resampled(blocks: Iterator[Array], rate: int, name: str) -> Array:
    """An empty block ends them."""
    import soxr

    if rate not in _RATES:
        raise InputError(f"{name} has {rate} samples a second, which is no rate for speech")
    stream, pieces, seconds = soxr.ResampleStream(rate, Audio.RATE, 1), [], 0.0
    for block in blocks:
        if (seconds := seconds + len(block) / rate) > LONGEST_HOURS * 3600:
            raise InputError(f"{name} is longer than {LONGEST_HOURS} hours", help="cut it in parts")
        if not np.isfinite(mono := block.mean(axis=1)).all():
            raise InputError(f"{name} has samples that are not finite numbers")
        pieces.append(mono if rate == Audio.RATE else stream.resample_chunk(mono, not len(block)))
        if not len(block):
            break
    return np.concatenate(pieces)


def log_mel(samples: Array, bands: int) -> Array:
    """Whisper's spectrogram, `[frames, bands]`."""
    padded = np.pad(samples.astype(np.float64), _FRAME // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, _FRAME)[::_HOP][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(_FRAME + 1)[:-1])) ** 2
    # Slaney's scale: linear up to 1 kHz, which is 15 mels, and logarithmic above.
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(Audio.RATE / 2000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    hertz, corners = (
        np.fft.rfftfreq(_FRAME, 1 / Audio.RATE),
        (edges[at : at + 3] for at in range(bands)),
    )
    filters = [np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners]
    logs = np.log10(np.maximum(power @ np.transpose(filters), 1e-10))
    return np.asarray(np.maximum(logs, logs.max() - 8) / 4 + 1, np.float32)


def window_of(port: Audio, samples: Array) -> Text:
    """The port's rows for the start of a sound, with silence after its end."""
    size = 2 * port.longest * _HOP
    frames = log_mel(np.pad(samples[:size], (0, max(0, size - len(samples)))), port.bands)
    taken = 2 * np.arange(port.longest)[:, None] + Audio.FRAMES
    rows = np.pad(frames, ((2, 2), (0, 0)))[taken + 2].reshape(port.longest, -1)
    rows = np.pad(rows, ((0, 0), (0, Audio.FLAGS)))
    rows[0, : 3 * port.bands], rows[0, -Audio.FLAGS :] = 0, 1
    return Text.of_features(rows)


def from_file(port: Audio, file: Path) -> Sequence[Text]:
    samples, size = read_audio(file), 2 * port.longest * _HOP
    starts = range(0, max(1, len(samples)), size)
    return [window_of(port, samples[at : at + size]) for at in starts[:: -(-len(starts) // 4)]]


def built_in(port: Audio, held_out: bool) -> Sequence[Text]:
    return [window_of(port, read_audio(_RECORDINGS / f"{name}.ogg")) for name in _names(held_out)]


def port_in(entries: Iterable[Entry]) -> Audio | None:
    return next((entry.first for entry in entries if isinstance(entry.first, Audio)), None)


def replies(
    entries: Iterable[Entry], tokenizer: Tokenizer | None, held_out: bool
) -> list[list[list[int]]]:
    """For each built-in sample, what a model that hears should write: with times, and without."""
    if (port := port_in(entries)) is None or tokenizer is None:
        return []
    marks, found = port.marks, []
    for name in _names(held_out):
        language = port.languages.get((known := _transcripts()[name])["language"])
        opening = [marks["start"], *([language, marks["transcribe"]] if language else [])]
        timed, plain = [*opening], [*opening, marks["no_timestamps"]]
        for *times, line in known["lines"]:
            words = tokenizer.encode(f" {line}", add_special_tokens=False)
            first = marks["no_timestamps"] + 1
            start, end = (first + min(round(50 * each), port.longest) for each in times)
            timed, plain = [*timed, start, *words, end], [*plain, *words]
        found.append([timed, plain])
    return found


def _transcripts() -> dict[str, dict[str, Any]]:
    return dict(json.loads((_RECORDINGS / "transcripts.json").read_bytes()))


def _names(held_out: bool) -> list[str]:
    return [name for name in _transcripts() if name.startswith("held_out") == held_out]
