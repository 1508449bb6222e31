"""The built-in model, on real speech. benchmarks/unseen.py has the full figures."""

import csv
from collections import Counter

import numpy as np
import pytest
from support import RATE, ROOT, read_csv

import emovote
from emovote.audio import load_audio
from emovote.audio.dsp.augmentation import limit_bandwidth
from emovote.inference.serialization.model_file import get_built_in_model_path
from emovote.recipes.loading import load_recipe

RAVDESS = {"01": "neutral", "03": "happiness", "04": "sadness", "05": "anger", "06": "fear", "07": "disgust"}


@pytest.fixture(scope="module")
def model():
    return emovote.load(jobs=1)


def collect_labels(predictions):
    return np.array([prediction.label for prediction in predictions])


def test_model_is_small_and_was_built_from_the_recipe_in_scripts(model):
    assert get_built_in_model_path().stat().st_size < 1_000_000
    assert set(model.classes) == set(RAVDESS.values())
    stored, source = model.fitted.recipe.to_dict(), load_recipe(ROOT / "scripts" / "built-in.toml").to_dict()
    for table in (stored, source):
        table["features"]["encoder"]["encoder"] |= {"checksum": None, "revision": None}
    for key in ("augment", "features", "recognizers", "fusions"):
        assert stored[key] == source[key]


def test_model_was_trained_only_on_permitted_corpora(model):
    assert model.card["corpus"] == "EMO-DB + CREMA-D + BanglaSER + EmoGator + Harper Valley + ordinary speech"


def test_accuracy_on_unseen_actors_in_wideband_and_telephone_band(model, shared):
    files = sorted(shared.glob("ravdess/Actor_0[1-4]/03-01-0[134567]-01-01-01-*"))
    y_true = [RAVDESS[file.name.split("-")[2]] for file in files]
    for clips in (files, [(limit_bandwidth(load_audio(file)), RATE) for file in files]):
        assert np.mean(collect_labels(model.predict(clips, prior="equal")) == y_true) > 0.82


def test_by_default_a_meeting_is_mostly_neutral(model, shared):
    segments = model.predict(sorted(shared.glob("ordinary/ami/dev*.opus")), timeline=True)
    assert np.mean(collect_labels(segments) == "neutral") > 0.82


def test_by_default_an_angry_call_in_an_unseen_language_stays_angry(model, shared):
    with (shared / "urdu" / "table.csv").open() as table:
        files = [shared / "urdu" / row["file"] for row in csv.DictReader(table) if row["emotion"] == "anger"]
    call = np.concatenate([np.pad(load_audio(file), (0, RATE)) for file in files[:12]])
    label_counts = Counter(collect_labels(model.predict((call, RATE), timeline=True)))
    assert label_counts["anger"] >= 0.9 * label_counts.total()


def test_by_default_sad_sentences_stand_out_from_neutral_ones_in_label_and_values(model, shared):
    """Each of the first three speakers of EMOVO says seven neutral and then three sad sentences."""
    rows, segments = read_csv(shared / "emovo" / "table.csv"), {"neutral": [], "sadness": []}
    for speaker in sorted({row["speaker"] for row in rows})[:3]:
        parts = []
        for emotion, clip_count in (("neutral", 7), ("sadness", 3)):
            files = [row["file"] for row in rows if (row["speaker"], row["emotion"]) == (speaker, emotion)]
            parts.append(
                np.concatenate([np.pad(load_audio(shared / "emovo" / f), (0, RATE)) for f in files[:clip_count]])
            )
        for segment in model.predict((np.concatenate(parts), RATE), timeline=True):
            segments["neutral" if segment.end * RATE < len(parts[0]) else "sadness"].append(segment)
    recalls = {emotion: np.mean(collect_labels(rows) == emotion) for emotion, rows in segments.items()}
    assert recalls["neutral"] >= 0.8
    assert recalls["sadness"] >= 0.45
    for name in ("arousal", "valence"):
        neutral, sad = (np.mean([segment.values[name] for segment in rows]) for rows in segments.values())
        assert -1 < sad < neutral < 1
