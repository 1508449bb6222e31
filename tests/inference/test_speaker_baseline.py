"""The speaker baseline, on synthetic class scores whose offset and labels are known."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from emovote.inference.baseline.estimation import (
    MIN_SEGMENT_COUNT,
    STREAM_HISTORY_SEGMENT_COUNT,
    StreamingBaseline,
    estimate_baseline,
    estimate_reference_baseline,
)
from emovote.inference.baseline.fitting import SpeakerScores, _fit_logistic_regression, fit_parameters, fit_thresholds
from emovote.inference.baseline.parameters import BaselineParameters

ANGER, NEUTRAL, SADNESS = range(3)
PRIOR, EQUAL_PRIOR = np.array([0.2, 0.6, 0.2]), np.full(3, 1 / 3)
# Log odds of (anger, sadness) against neutral.
CLASS_MEANS = np.array([[4.0, -1.0], [-2.0, -2.0], [-1.5, 1.5]])
NOISE_STD, OFFSET_STD = 0.5, 1.0
MIXED_LABELS = np.array([NEUTRAL] * 7 + [SADNESS] * 3)
DEFAULT_PARAMETERS = BaselineParameters.create_default(3, NEUTRAL)


def generate_speaker(labels, offset=(0.0, 0.0), seed=0, noise_std=NOISE_STD):
    noise = np.random.default_rng(seed).normal(0, noise_std, (len(labels), 2))
    log_odds = np.insert(CLASS_MEANS[labels] + offset + noise, NEUTRAL, 0, axis=1)
    return SpeakerScores(softmax(log_odds, axis=1), np.full(len(labels), 2.5), np.asarray(labels))


def generate_corpus(labels, first_seed=0, noise_std=NOISE_STD):
    offsets = np.random.default_rng(first_seed).normal(0, OFFSET_STD, (150, 2))
    return [generate_speaker(labels, offset, seed, noise_std) for seed, offset in enumerate(offsets, first_seed + 1)]


def predict_labels(parameters, speaker, prior=PRIOR):
    baseline = estimate_baseline(parameters, prior, speaker.probabilities, speaker.seconds)
    return baseline.predict_proba(speaker.probabilities, speaker.seconds).argmax(1)


def estimate_offset(parameters, speaker, estimate=estimate_baseline):
    """Return the most probable hypothesis's offset in log odds."""
    baseline = estimate(parameters, PRIOR, speaker.probabilities, speaker.seconds)
    return baseline.offsets[baseline.hypothesis_probabilities.argmax()] @ np.linalg.inv(parameters.whitening)


@pytest.fixture(scope="module")
def parameters():
    return fit_parameters([generate_corpus([NEUTRAL] * 8 + [ANGER, SADNESS] * 3)], PRIOR, NEUTRAL)


def test_fit_recovers_the_generating_distribution(parameters):
    to_log_odds = np.linalg.inv(parameters.whitening)
    assert parameters.neutral_mean == pytest.approx(CLASS_MEANS[NEUTRAL], abs=0.2)
    assert parameters.class_shifts @ to_log_odds == pytest.approx(CLASS_MEANS - CLASS_MEANS[NEUTRAL], abs=0.1)
    assert to_log_odds.T @ to_log_odds == pytest.approx(NOISE_STD**2 * np.eye(2), abs=0.03)
    assert parameters.offset_variances == pytest.approx([(OFFSET_STD / NOISE_STD) ** 2] * 2, rel=0.3)
    assert parameters.emotion_variance == pytest.approx(1, abs=0.15)


def test_logistic_regression_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=300)
    X = CLASS_MEANS[labels] + rng.normal(0, 2, (300, 2))
    features = np.column_stack([X, np.ones(300)])
    solution = _fit_logistic_regression(features, labels, np.full(300, 1 / 300), np.zeros(3))
    expected = LogisticRegression(C=1 / (0.002 * 300), tol=1e-10, max_iter=1000).fit(X, labels).predict_proba(X)
    assert softmax(features @ solution, axis=1) == pytest.approx(expected, abs=1e-4)


def test_baseline_detects_an_emotion_that_the_offset_hides(parameters):
    speaker = generate_speaker(MIXED_LABELS, offset=(0, -2))
    assert ((speaker.probabilities * PRIOR).argmax(1) == NEUTRAL).all()
    assert predict_labels(parameters, speaker).tolist() == MIXED_LABELS.tolist()


def test_default_parameters_improve_accuracy_over_no_baseline():
    speakers = generate_corpus(MIXED_LABELS)
    uncorrected = np.mean([(s.probabilities * PRIOR).argmax(1) != s.labels for s in speakers])
    corrected = np.mean([predict_labels(DEFAULT_PARAMETERS, s) != s.labels for s in speakers])
    assert corrected < uncorrected / 2


@pytest.mark.parametrize("emotion", [ANGER, SADNESS])
@pytest.mark.parametrize("segment_count", [8, 500])
def test_an_emotion_in_every_segment_is_not_normalized(parameters, emotion, segment_count):
    assert np.mean(predict_labels(parameters, generate_speaker([emotion] * segment_count)) == emotion) > 0.95


def test_neutral_minority_is_detected_in_an_angry_recording(parameters):
    labels = [ANGER] * 7 + [NEUTRAL] * 3
    assert predict_labels(parameters, generate_speaker(labels)).tolist() == labels


def test_rare_emotion_is_detected_in_a_long_recording(parameters):
    assert predict_labels(parameters, generate_speaker([NEUTRAL] * 2000 + [SADNESS]))[-1] == SADNESS


def test_offset_is_robust_to_outliers(parameters):
    speaker = generate_speaker([NEUTRAL] * 40, offset=(1, -1))
    speaker.probabilities[:4] = [0, 1, 0]
    assert estimate_offset(parameters, speaker) == pytest.approx([1, -1], abs=0.25)


def test_offset_shrinks_with_little_speech(parameters):
    one, many = (generate_speaker([NEUTRAL] * count, offset=(2, 0), noise_std=0) for count in (1, 100))
    assert 1 < estimate_offset(parameters, one, estimate_reference_baseline)[0] < 1.85
    assert estimate_offset(parameters, many, estimate_reference_baseline)[0] == pytest.approx(2, abs=0.2)


def test_short_segment_is_closer_to_the_prior(parameters):
    speaker = generate_speaker(MIXED_LABELS)
    baseline = estimate_reference_baseline(parameters, EQUAL_PRIOR, speaker.probabilities[:7], speaker.seconds[:7])
    short, long = baseline.predict_proba(speaker.probabilities[[-1, -1]], np.array([0.15, 5]))[:, SADNESS]
    assert EQUAL_PRIOR[SADNESS] < short < long - 0.1


@pytest.mark.parametrize(("seconds", "odds_ratio"), [(0.75, 8), (1.5, 1), (5, 1)])
def test_short_segment_has_higher_odds_of_neutral_under_a_mostly_neutral_prior(parameters, seconds, odds_ratio):
    speaker = generate_speaker([NEUTRAL] * 3)
    baseline = estimate_reference_baseline(parameters, PRIOR, speaker.probabilities, speaker.seconds)
    arguments = generate_speaker([SADNESS]).probabilities, np.array([seconds])
    ratios = baseline.predict_proba(*arguments) / replace(baseline, short_segment_weight=0).predict_proba(*arguments)
    assert ratios[0, NEUTRAL] / ratios[0, SADNESS] == pytest.approx(odds_ratio)


def test_no_baseline_for_little_speech_or_a_balanced_prior(parameters):
    few, enough = (generate_speaker([NEUTRAL] * count) for count in (MIN_SEGMENT_COUNT - 1, MIN_SEGMENT_COUNT))
    assert estimate_baseline(parameters, PRIOR, few.probabilities, few.seconds) is None
    assert estimate_baseline(parameters, PRIOR, enough.probabilities, np.full(MIN_SEGMENT_COUNT, 1.9)) is None
    assert estimate_baseline(parameters, EQUAL_PRIOR, enough.probabilities, enough.seconds) is None
    assert estimate_baseline(parameters, PRIOR, enough.probabilities, enough.seconds) is not None


@pytest.mark.parametrize("prior", [PRIOR, EQUAL_PRIOR])
def test_reference_resolves_a_neutral_voice_that_sounds_sad(parameters, prior):
    reference, speaker = generate_speaker([NEUTRAL] * 3, (0, 3), seed=1), generate_speaker(MIXED_LABELS, (0, 3))
    baseline = estimate_reference_baseline(parameters, prior, reference.probabilities, reference.seconds)
    assert baseline.predict_proba(speaker.probabilities, speaker.seconds).argmax(1).tolist() == MIXED_LABELS.tolist()


def test_empty_reference_is_an_error(parameters):
    with pytest.raises(ValueError, match="at least 1 segment"):
        estimate_reference_baseline(parameters, PRIOR, np.empty((0, 3)), np.empty(0))


def test_class_with_zero_prior_is_never_predicted(parameters):
    speaker = generate_speaker([ANGER] * 4 + [NEUTRAL] * 4)
    baseline = estimate_baseline(parameters, np.array([0, 0.7, 0.3]), speaker.probabilities, speaker.seconds)
    probabilities = baseline.predict_proba(speaker.probabilities, speaker.seconds)
    assert (probabilities[:, ANGER] == 0).all()
    assert probabilities.sum(1) == pytest.approx(1)


@pytest.mark.parametrize("class_count", [2, 12])
def test_identical_one_hot_probabilities_keep_their_label(class_count):
    parameters, seconds = BaselineParameters.create_default(class_count, 0), np.full(6, 2.0)
    prior = np.r_[0.6, np.full(class_count - 1, 0.4 / (class_count - 1))]
    for label in (0, 1):
        probabilities = np.eye(class_count)[[label] * 6]
        corrected = estimate_baseline(parameters, prior, probabilities, seconds).predict_proba(probabilities, seconds)
        assert corrected.argmax(1).tolist() == [label] * 6


def test_evidence_does_not_depend_on_the_threshold(parameters):
    speaker = generate_speaker(MIXED_LABELS)
    baseline = estimate_baseline(parameters, PRIOR, speaker.probabilities, speaker.seconds)
    biased, arguments = replace(baseline, neutral_bias=-2.0), (speaker.probabilities, speaker.seconds)
    assert (biased.compute_evidence(*arguments) == baseline.compute_evidence(*arguments)).all()
    assert (biased.predict_proba(*arguments)[:, NEUTRAL] < baseline.predict_proba(*arguments)[:, NEUTRAL]).all()


def test_stream_uses_only_the_most_recent_segments(parameters):
    speaker = generate_speaker([NEUTRAL] * (STREAM_HISTORY_SEGMENT_COUNT + 10), offset=(1, 1))
    stream = StreamingBaseline(parameters, PRIOR)
    baselines = list(map(stream.add_segment, speaker.probabilities, speaker.seconds))
    expected = estimate_baseline(parameters, PRIOR, speaker.probabilities[10:], speaker.seconds[10:])
    assert baselines[MIN_SEGMENT_COUNT - 2] is None
    assert baselines[MIN_SEGMENT_COUNT - 1] is not None
    assert baselines[-1].offsets == pytest.approx(expected.offsets)


def test_memory_is_linear_in_the_segment_count(parameters):
    speaker = generate_speaker([NEUTRAL] * 10_000)
    tracemalloc.start()
    predict_labels(parameters, speaker)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2000 * len(speaker.labels)


def test_threshold_gives_the_requested_recall_on_new_speakers(parameters):
    train, test = (generate_corpus([NEUTRAL] * 8, seed, noise_std=1.0) for seed in (1000, 2000))
    for neutral_recall in (0.85, 0.95):
        fitted = fit_thresholds(parameters, [train[:60]], PRIOR, neutral_recall)
        recall = np.mean([predict_labels(fitted, speaker) == NEUTRAL for speaker in test])
        assert recall == pytest.approx(neutral_recall, abs=0.04)


def test_fit_names_a_missing_class():
    with pytest.raises(ValueError, match=r"class indices \[0\]"):
        fit_parameters([generate_corpus(MIXED_LABELS)], PRIOR, NEUTRAL)


def test_json_round_trip_is_exact(parameters):
    restored = BaselineParameters.from_dict(json.loads(json.dumps(parameters.to_dict())))
    speaker = generate_speaker(MIXED_LABELS)
    arguments = speaker.probabilities, speaker.seconds
    expected, actual = (
        estimate_baseline(p, PRIOR, *arguments).predict_proba(*arguments) for p in (parameters, restored)
    )
    assert (actual == expected).all()
