"""Lower bounds on the built-in model's default accuracy, on small samples of benchmarks/unseen.py's real speech."""

import runpy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas
import pytest
from support import ROOT

import emovote


@pytest.fixture(scope="module")
def model():
    return emovote.load(jobs=1)


@pytest.fixture
def unseen(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "unseen.py")))


def score_first_speakers(unseen, model, shared, **composition):
    """Return the mean recalls over the first speakers of EmoTale and EMOVO."""
    tables = [unseen.read_table(shared / name) for name in ("emotale", "emovo")]
    clips = pandas.concat([table[table.speaker == table.speaker.min()] for table in tables], ignore_index=True)
    return unseen.score_recordings(clips, partial(unseen.predict_timeline, model), 0, **composition)


def test_emotions_are_detected_among_neutral_sentences(unseen, model, shared):
    recalls = score_first_speakers(unseen, model, shared)
    assert recalls["neutral"] >= 0.8
    assert recalls["anger"] >= 0.6
    assert recalls["happiness"] >= 0.45
    assert recalls["sadness"] >= 0.45


def test_lasting_anger_is_not_taken_for_the_baseline(unseen, model, shared):
    recalls = score_first_speakers(unseen, model, shared, neutral_count=0, emotion_count=8, emotions=["anger"])
    assert recalls["anger"] >= 0.48


def test_telephone_calls_are_mostly_neutral(unseen, model, shared):
    files = list(unseen.read_table(shared / "harper", "calls.csv").file[:3])
    assert np.mean([segment.label == "neutral" for segment in model.predict(files, timeline=True)]) >= 0.85
