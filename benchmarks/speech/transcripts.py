"""How many words of a bundle's transcripts differ from transformers', on 20 spoken clips.

    python -m benchmarks.speech.transcripts openai/whisper-tiny BUNDLE... --work FOLDER

One clip is three minutes long. Words are compared without case and punctuation, and then with.
The folder keeps the clips and transformers' transcripts for the next run.
"""

import argparse
import itertools
import json
import re
import time
import tomllib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile

import npuc
from benchmarks.speech.voices import speak
from npuc.dialects.model.ports import Audio
from npuc.importers.media.audio import read_audio


def clips_in(folder: Path) -> list[Path]:
    texts = tomllib.loads(Path(__file__).with_name("clips.toml").read_text())
    files = [folder / f"clip{number:02}.flac" for number in range(len(texts["short"]) + 1)]
    scripts = [[line] for line in zip(itertools.cycle(texts["voices"]), texts["short"])]
    scripts.append([(voice, line) for voice in texts["voices"][:3] for line in texts["long"]])
    for file, script in zip(files, scripts, strict=True):
        if not file.exists():
            soundfile.write(file, speak(script)[0][: 180 * Audio.RATE], Audio.RATE)
    return files


def by_transformers(name: str, files: list[Path]) -> list[str]:
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    model = WhisperForConditionalGeneration.from_pretrained(name)
    processor, texts = WhisperProcessor.from_pretrained(name), []
    for sound in map(read_audio, files):
        is_long = len(sound) > 30 * Audio.RATE
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        inputs = processor(sound, sampling_rate=Audio.RATE, return_tensors="pt", **whole)
        tokens = model.generate(inputs.input_features, return_timestamps=is_long)
        texts.append(processor.batch_decode(tokens, skip_special_tokens=True)[0].strip())
    return texts


def edits(expected: list[str], found: list[str]) -> int:
    """The fewest words to put in, leave out or change."""
    row = np.arange(len(found) + 1)
    for word in expected:
        above, row = row, row + 1
        for at, other in enumerate(found):
            row[at + 1] = min(row[at + 1], row[at] + 1, above[at] + (word != other))
    return int(row[-1])


def share(expected: list[str], found: list[str], words: Callable[[str], list[str]]) -> str:
    wrong = sum(edits(words(a), words(b)) for a, b in zip(expected, found, strict=True))
    return f"{wrong} of {(total := sum(len(words(x)) for x in expected))}, {wrong / total:.1%}"


def _bare_words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("bundles", type=Path, nargs="*")
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)
    files, kept = clips_in(args.work), args.work / f"{Path(args.model).name}.json"
    if not kept.exists():
        kept.write_text(json.dumps(by_transformers(args.model, files)))
    expected = json.loads(kept.read_text())
    print("| bundle | words that differ | as written | CPU seconds |\n|---|---|---|---|")
    for path in args.bundles:
        with npuc.load(path, threads=1) as model:
            started, found = time.process_time(), [model.transcribe(file).text for file in files]
        (args.work / f"{path.name}.found.json").write_text(json.dumps(found))
        shares = " | ".join(share(expected, found, words) for words in (_bare_words, str.split))
        print(f"| {path.name} | {shares} | {time.process_time() - started:.0f} |", flush=True)


if __name__ == "__main__":
    main()
