"""A model with a classification head and a regression head over one extraction."""

from dataclasses import replace

import numpy as np
import pytest
from support import RATE

import emovote
from emovote import EmovoteError
from emovote.audio import load_audio
from emovote.inference.model import Model
from emovote.inference.options import PredictionOptions
from emovote.pipeline.extractor import FeatureExtractor
from emovote.recipes.loading import load_recipe


@pytest.fixture(scope="module")
def classifier(model_file):
    return emovote.load(model_file, jobs=1)


@pytest.fixture(scope="module")
def regressor(ratings_model_file):
    return emovote.load(ratings_model_file, jobs=1)


@pytest.fixture(scope="module")
def model(classifier, regressor):
    return classifier.with_head("dimensions", regressor)


@pytest.fixture
def recording(rows):
    return np.concatenate([np.pad(load_audio(row["file"]), RATE // 2) for row in rows[:12:4]]), RATE


@pytest.mark.parametrize("timeline", [False, True])
def test_each_head_predicts_what_its_own_model_predicts(model, classifier, regressor, recording, timeline):
    options = {"timeline": timeline, "prior": "neutral=0.6"}
    pairs = zip(classifier.predict(recording, **options), regressor.predict(recording, timeline=timeline), strict=True)
    expected = [replace(classes, values=ratings.values, intervals=ratings.intervals) for classes, ratings in pairs]
    assert len(expected) == (3 if timeline else 1)
    assert model.predict(recording, **options) == expected


def test_heads_share_their_extraction(model, classifier, speech, monkeypatch):
    names, compute = [], FeatureExtractor.compute
    monkeypatch.setattr(
        FeatureExtractor, "compute", lambda self, batch: names.append(self.name) or compute(self, batch)
    )
    model.predict(speech)
    assert sorted(names) == sorted(step.name for step in classifier.fitted.recipe.extractors)


def test_a_further_head_appends_its_columns(model, classifier, regressor, recording):
    (prediction,) = model.predict(recording)
    row, class_row = (item.make_columns([], PredictionOptions()).format_row(prediction) for item in (model, classifier))
    targets = [f"{target}{suffix}" for target in ("arousal", "valence") for suffix in ("", "_low", "_high")]
    assert list(row) == [*class_row, *targets]
    (summary,), (class_summary,), (rating_summary,) = (
        item.summary(recording) for item in (model, classifier, regressor)
    )
    assert summary == rating_summary | class_summary


def test_incompatible_heads_are_rejected(model, classifier, regressor, tmp_path):
    recipe = load_recipe(regressor.fitted.recipe, {"segmenter.pause": 2})
    other_pause = Model(replace(regressor.stored, fitted=replace(regressor.fitted, recipe=recipe)), model.resources)
    for base, head, message in (
        (regressor, classifier, "must be a regression model"),
        (model, regressor, "does not have yet"),
        (classifier, other_pause, "segmenter settings"),
    ):
        with pytest.raises(EmovoteError, match=message):
            base.with_head("other", head)
    with pytest.raises(EmovoteError, match="stores one head"):
        model.save(tmp_path / "model")
