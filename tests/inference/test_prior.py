"""The options `prior` and `classes`, against Bayes' rule computed by hand."""

import numpy as np
import pytest
from support import read_csv, run_command

import emovote
from emovote import EmovoteError
from emovote.inference.prior import make_prior

CLASSES = ["anger", "happiness", "neutral"]
DEFAULT = {"anger": 0.1, "happiness": 0.1, "neutral": 0.8}


@pytest.mark.parametrize(
    ("prior", "classes", "expected"),
    [
        (None, None, [5 / 24, 3 / 24, 16 / 24]),
        ("Equal", None, [0.5, 0.3, 0.2]),
        ("neutral=0.6", None, [10 / 28, 6 / 28, 12 / 28]),
        (" Neutral = 60%, angry=20%", None, [10 / 28, 6 / 28, 12 / 28]),
        ({"anger": 100, "happiness": 100, "neutral": 300}, None, [10 / 28, 6 / 28, 12 / 28]),
        (None, ["neutral", "anger"], [5 / 21, 16 / 21]),
        ("equal", "happy,anger", [5 / 8, 3 / 8]),
    ],
)
def test_a_prior_reweights_the_probabilities(prior, classes, expected):
    posterior = make_prior(CLASSES, DEFAULT, prior, classes).apply(np.array([[0.5, 0.3, 0.2], [np.nan] * 3]))
    assert posterior[0] == pytest.approx(expected)
    assert np.isnan(posterior[1]).all()


@pytest.mark.parametrize(
    ("prior", "classes", "message"),
    [
        ("nuetral=0.5", None, "Did you mean 'neutral'"),
        ("neutral=0,7", None, "one probability per class"),
        ("neutral", None, "one probability per class"),
        ("neutral=0.7,anger=0.3", None, "no probability for happiness"),
        ("neutral=0", None, "above 0"),
        ("neutral=nan", None, "above 0"),
        (None, ["anger"], "two classes or more"),
        ("neutral=0.5", ["anger", "happiness"], "Unknown class 'neutral'"),
    ],
)
def test_an_invalid_prior_is_rejected(prior, classes, message):
    with pytest.raises(EmovoteError, match=message):
        make_prior(CLASSES, None, prior, classes)


@pytest.mark.slow
def test_predict_and_evaluate_take_the_same_prior_and_classes(model_file, table, tmp_path):
    options = ["--model", model_file, "--prior", "sadness=0.9", "--classes", "neutral,sadness", "--jobs", 1]
    assert run_command("predict", table, "--out", tmp_path / "rows.csv", *options).returncode == 0
    assert run_command("evaluate", table, "--out", tmp_path / "run", *options).returncode == 0
    rows, run = {row["file"]: row for row in read_csv(tmp_path / "rows.csv")}, emovote.load_run(tmp_path / "run")
    assert (len(rows), len(run.test_utterances), run.classes) == (64, 32, ["neutral", "sadness"])
    assert {row["label"] for row in rows.values()} == {"neutral", "sadness"}
    expected = [float(rows[utterance.file]["p_sadness"]) for utterance in run.test_utterances]
    np.testing.assert_allclose(run.probabilities(run.fusions[0])[:, 1], expected, atol=1e-4)
    (default_prediction,) = emovote.predict(run.test_utterances[0].file, model=model_file)
    odds = default_prediction.probabilities["sadness"] / default_prediction.probabilities["neutral"]
    assert expected[0] / (1 - expected[0]) == pytest.approx(9 * odds, rel=1e-3)


def test_two_spellings_of_one_class_in_a_prior_are_rejected():
    with pytest.raises(EmovoteError, match="names one class twice"):
        make_prior(CLASSES, None, "angry=0.2,anger=0.3", None)
