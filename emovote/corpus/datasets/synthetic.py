"""Generate a small corpus with Praat's speech synthesizer, for the demo and the tests. It is no accuracy benchmark."""

import csv
import shutil
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import parselmouth
from parselmouth.praat import call

from emovote.audio.clip import SAMPLING_RATE

SYNTHETIC_NOTICE = "This speech is SYNTHETIC: the scores show that the pipeline runs, not its accuracy on human speech."

_VOICES = ("Male1", "Female1", "Male2", "Female2", "Male3", "Female3", "Male4", "Female4", "Male6", "Female5")
_SENTENCES = (
    "The train leaves at nine.",
    "I found your keys today.",
    "We are meeting them later.",
    "Nobody opened the window.",
)
# Pitch multiplier, pitch range multiplier, words per minute, gain and pre-emphasis coefficient.
_STYLES = {
    "anger": (1.25, 1.1, 200, 0.8, 0.8),
    "happiness": (1.45, 1.6, 185, 0.6, 0.4),
    "neutral": (1.0, 0.8, 170, 0.4, 0.0),
    "sadness": (0.85, 0.4, 135, 0.25, -0.6),
}


def make_synthetic_corpus(parent_directory: Path, speaker_count: int = len(_VOICES)) -> Path:
    """Return the path of the corpus's table under `parent_directory`, and synthesize the corpus if it is missing."""
    directory = parent_directory / f"synthetic-{speaker_count}-voices"
    if not directory.is_dir():
        parent_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent_directory) as staging_directory:
            _synthesize_corpus(Path(staging_directory, "corpus"), _VOICES[:speaker_count])
            if not directory.is_dir():  # another run may have finished first
                shutil.move(Path(staging_directory, "corpus"), directory)
    return directory / "synthetic.csv"


def _synthesize_corpus(directory: Path, voices: tuple[str, ...]) -> None:
    directory.mkdir()
    rng, rows = np.random.default_rng(0), [["file", "speaker", "gender", "emotion"]]
    for voice in voices:
        synthesizer = call("Create SpeechSynthesizer", "English (Great Britain)", voice)
        for (emotion, style), (sentence_index, sentence) in product(_STYLES.items(), enumerate(_SENTENCES)):
            pitch, pitch_range, words_per_minute, gain, preemphasis = style * rng.uniform(0.88, 1.12, len(style))
            call(
                synthesizer, "Speech output settings", SAMPLING_RATE, 0.01, pitch, pitch_range, words_per_minute, "IPA"
            )
            samples = call(synthesizer, "To Sound", sentence, False)[0].values[0]
            samples = np.convolve(samples, [1, -preemphasis])
            samples = gain * samples / np.abs(samples).max() + rng.normal(0, 1e-3, len(samples))
            name = f"{voice.lower()}_{emotion}_{sentence_index}.wav"
            parselmouth.Sound(samples, SAMPLING_RATE).save(str(directory / name), "WAV")
            rows.append([name, voice.lower(), voice[:-1].lower(), emotion])
    with (directory / "synthetic.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
