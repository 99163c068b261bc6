"""Makes the synthetic speech that npuc calibrates and gates on.

python -m benchmarks.speech.recordings importers/media/recordings
"""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.speech.voices import speak
from npuc.dialects.model.ports import Audio

# By name: the language, the loudness, and the noise's loudness beside the speech's, or 0 for a
# dry voice. Then each line, with its voice.
SCRIPTS = {
    "calibration_clear": ("en", 1.3, 0, [
        ("ljspeech", "The ferry leaves at a quarter past seven, unless the fog is too thick."),
        ("john", "Could you remind me to call Dr. Okafor on Thursday, March 12th?"),
        ("en-us", "Turn left in 300 meters, then keep to the right."),
        ("ljspeech", "Well, I wouldn't say that it was cheap, but we enjoyed every minute!"),
        ("john", "Heat the oil, add two chopped onions, and stir until they are soft."),
    ]),
    "calibration_room": ("de", 0.4, 0.15, [
        ("de", "Guten Morgen, der Zug nach Hamburg hat heute zehn Minuten Verspätung."),
        ("de+f3", "Wir treffen uns am Nachmittag vor der Bibliothek."),
        ("de", "Bitte schließen Sie die Fenster, bevor Sie gehen."),
    ]),
    "calibration_quiet": ("en", 0.03, 0.05, [("john", "Set a timer for nine minutes.")]),
    "held_out_room": ("en", 0.6, 0.08, [
        ("john", "Nobody expected the old bridge to survive the winter of 1947."),
        ("ljspeech", "Why do cats sleep so much, and do they dream?"),
        ("en-gb", "Your parcel will arrive between two and four this afternoon."),
        ("john", "She tuned the violin, nodded to the pianist, and began to play."),
        ("ljspeech", "Prices rose by 3% last year, which was less than the bank had feared."),
    ]),
    "held_out_clear": ("es", 1.0, 0, [
        ("es", "Mañana vamos a visitar el mercado con mis abuelos."),
        ("es+f2", "¿Cuánto cuesta un kilo de naranjas?"),
        ("es", "El museo abre a las nueve y cierra los lunes."),
    ]),
}  # fmt: skip


def in_a_room(sound: np.ndarray, noise: float, random: np.random.RandomState) -> np.ndarray:
    """With an echo, and noise whose power falls with its frequency."""
    echo = 0.02 * random.standard_normal(4000) * np.exp(-np.arange(4000) / 700)
    spectrum = np.fft.rfft(random.standard_normal(len(sound)))
    hum = np.fft.irfft(spectrum / np.sqrt(np.arange(len(spectrum)) + 500), len(sound))
    wet = sound + np.convolve(sound, echo)[: len(sound)]
    return wet + hum * noise * wet.std() / hum.std()


def main(folder: Path) -> None:
    listed, random = {}, np.random.RandomState(0)
    for name, (language, gain, noise, lines) in SCRIPTS.items():
        sound, times = speak(lines)
        sound = np.clip(gain * (in_a_room(sound, noise, random) if noise else sound), -1, 1)
        soundfile.write(folder / f"{name}.ogg", sound, Audio.RATE, "OPUS", compression_level=0.93)
        listed[name] = {"language": language, "lines": times}
    text = json.dumps(listed, ensure_ascii=False, indent=1)
    (folder / "transcripts.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
