"""Inputs that tests make for themselves."""

import csv
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
from scipy.io import wavfile
from scipy.signal import resample_poly

from emovote.corpus.records import Utterance
from emovote.evaluation.held_out_votes import Fold
from emovote.evaluation.run import Run
from emovote.tasks import ClassificationTask, RegressionTask

ROOT = Path(__file__).parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"
RATE = 16_000


def _make_tiny_encoder_overrides(name):
    return {f"features.{name}.encoder.model": "openai/whisper-tiny", f"features.{name}.encoder.layers": [1, 2]}


_FEW_MIXTURES = {"features.supervector.supervector.mixtures": 4}
_CLASSIC = _FEW_MIXTURES | {"features.centered.supervector.mixtures": 4}
_BRIEF_DSCNN = {"recognizers.dscnn.epochs": 2, "recognizers.dscnn.width": 0.25}
# Every shipped recipe, at a size for tests.
SMALL_OVERRIDES = {
    "ann-cnn": _FEW_MIXTURES | _BRIEF_DSCNN,
    "best": _make_tiny_encoder_overrides("encoder") | _make_tiny_encoder_overrides("small-encoder"),
    "classic": _CLASSIC,
    "dscnn": _BRIEF_DSCNN,
    "modern": _make_tiny_encoder_overrides("encoder"),
    "paper-ann": _FEW_MIXTURES,
    "paper-dscnn": _BRIEF_DSCNN,
    "paper-vggish": {"recognizers.vggish.epochs": 1, "recognizers.vggish.width": 1 / 32},
    "quick": {},
}


def run_command(*arguments, **options):
    """Run emovote in a new process."""
    line = [sys.executable, "-m", "emovote", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, **options)


def synthesize_tone(frequency_hz=220.0, seconds=1.0, rate=RATE):
    return (0.3 * np.sin(2 * np.pi * frequency_hz * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


def synthesize_chord(seconds):
    return sum(synthesize_tone(frequency_hz, seconds) for frequency_hz in (220, 277, 330, 440)) / 7


def write_wav(path, samples, rate=RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    wavfile.write(path, rate, np.rint(np.clip(samples, -1, 1) * 32767).astype(np.int16))
    return path


def resample_to(samples, rate):
    return resample_poly(samples, rate, RATE).astype(np.float32)


def encode_audio(path, samples, container, codec, rate=RATE):
    with av.open(str(path), "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.asarray(samples, np.float32)[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def simulate_run(skills, seed=0, speakers=10, utterances_per_speaker=40, classes=4):
    """A run whose recognizers add `skills` to the true class's score, and independent noise to all."""
    rng = np.random.default_rng(seed)
    speaker_indices, labels = (
        np.repeat(np.arange(speakers), utterances_per_speaker),
        np.arange(speakers * utterances_per_speaker) % classes,
    )

    def draw_votes(rows):
        scores = {
            f"r{index}": np.exp(rng.normal(size=(len(rows), classes)) + skill * np.eye(classes)[labels[rows]])
            for index, skill in enumerate(skills)
        }
        return {name: values / values.sum(1, keepdims=True) for name, values in scores.items()}

    utterances = [
        Utterance(f"{i}.wav", f"/{i}.wav", f"c{labels[i]}", speaker=f"s{speaker_indices[i]}")
        for i in range(len(labels))
    ]
    return _build_run(
        ClassificationTask([f"c{n}" for n in range(classes)]), utterances, speaker_indices, draw_votes, seed
    )


def simulate_regression_run(noises, seed=0, speakers=10, utterances_per_speaker=40):
    """A run of two targets, whose recognizers add independent noise of these deviations to the ratings."""
    rng, task = np.random.default_rng(seed), RegressionTask(["arousal", "valence"])
    speaker_indices, y_true = (
        np.repeat(np.arange(speakers), utterances_per_speaker),
        rng.normal(3, 1, (speakers * utterances_per_speaker, 2)),
    )

    def draw_votes(rows):
        return {f"r{index}": rng.normal(y_true[rows], noise) for index, noise in enumerate(noises)}

    utterances = [
        Utterance(
            f"{i}.wav", f"/{i}.wav", speaker=f"s{speaker_indices[i]}", ratings=dict(zip(task.names, row, strict=True))
        )
        for i, row in enumerate(y_true.tolist())
    ]
    return _build_run(task, utterances, speaker_indices, draw_votes, seed)


def _build_run(task, utterances, speakers, draw_votes, seed):
    """Five folds of whole speakers. `draw_votes` samples each recognizer's outputs for some rows."""
    folds = []
    for index in range(5):
        train, test = np.flatnonzero(speakers % 5 != index), np.flatnonzero(speakers % 5 == index)
        folds.append(fold := Fold(str(index), train, test, draw_votes(train), draw_votes(test)))
        fold.fused["fusion:mean"] = np.mean(list(fold.votes.values()), 0)
    recipe = {"name": "simulated", "fusions": {"mean": {"rule": "sum", "weights": "equal"}}}
    return Run("simulated", task, recipe, {"words": "simulated"}, seed, utterances, folds)


def add_ratings(rows):
    """Rate the synthetic corpus's rows by their styles, with a little disagreement."""
    rng = np.random.default_rng(0)
    styles = {"anger": (4.5, 1.5), "happiness": (4, 4.5), "neutral": (2.5, 3), "sadness": (1.5, 2)}
    ratings = [rng.normal(styles[row["emotion"]], 0.2).round(2).tolist() for row in rows]
    return [
        row | {"arousal": arousal, "valence": valence} for row, (arousal, valence) in zip(rows, ratings, strict=True)
    ]
