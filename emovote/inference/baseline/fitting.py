"""Fit a model's `BaselineParameters` to its scores on corpora that it was not trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from emovote.core.probability import softmax
from emovote.inference.baseline.estimation import (
    MIN_SEGMENT_COUNT,
    MIN_SPEECH_SECONDS,
    SpeakerBaseline,
    estimate_baseline,
    estimate_reference_baseline,
    has_enough_speech,
    is_mostly_neutral,
)
from emovote.inference.baseline.parameters import BaselineParameters, compute_duration_variances, compute_scores

_MIN_SOURCE_SEGMENT_COUNT = 30
_REFERENCE_SEGMENT_COUNT = 3
_RIDGE_PENALTY, _NEWTON_ITERATION_COUNT = 0.002, 25
_MAX_NEUTRAL_BIAS, _BISECTION_COUNT = 16.0, 13


@dataclass(frozen=True)
class SpeakerScores:
    """One speaker's segments, predicted by a model that was trained without the speaker's corpus.

    `labels` has each segment's class index, and contains neutral at least once.
    """

    probabilities: np.ndarray
    seconds: np.ndarray
    labels: np.ndarray


def fit_parameters(
    corpora: Sequence[Sequence[SpeakerScores]], prior: np.ndarray, neutral_index: int
) -> BaselineParameters:
    """Fit the score distribution and the calibration of corrected scores. Each corpus has the same weight.

    A corpus may have only neutral speech. The thresholds are 0; see `fit_thresholds`.
    """
    class_count = len(prior)
    moments = [_compute_moments(speakers, class_count, neutral_index) for speakers in corpora]
    is_present = np.array([corpus.class_counts > 0 for corpus in moments])
    noise_covariances = [corpus.noise_covariance for corpus in moments if corpus.noise_covariance is not None]
    if not is_present.any(0).all():
        raise ValueError(f"corpora has no segment of the class indices {np.flatnonzero(~is_present.any(0)).tolist()}.")
    if not noise_covariances:
        raise ValueError(
            f"One corpus needs {_MIN_SOURCE_SEGMENT_COUNT} neutral segments from speakers that have at least 2."
        )
    neutral_mean = np.mean([corpus.speaker_means.mean(0) for corpus in moments], axis=0)
    offsets = [corpus.speaker_means - neutral_mean for corpus in moments]
    offset_covariance = np.mean([values.T @ values / len(values) for values in offsets], axis=0)
    whitening = np.linalg.inv(np.linalg.cholesky(np.mean(noise_covariances, axis=0))).T
    offset_variances, rotation = np.linalg.eigh(whitening.T @ offset_covariance @ whitening)
    whitening = whitening @ rotation
    class_shifts = np.sum([corpus.class_shifts for corpus in moments], axis=0) / is_present.sum(0)[:, None]
    uncalibrated = replace(
        BaselineParameters.create_default(class_count, neutral_index),
        neutral_mean=neutral_mean,
        whitening=whitening,
        offset_variances=offset_variances,
        class_shifts=class_shifts @ whitening,
    )
    return _fit_calibration(uncalibrated, corpora, prior)


def fit_thresholds(
    parameters: BaselineParameters, corpora: Sequence[Sequence[SpeakerScores]], prior: np.ndarray, neutral_recall: float
) -> BaselineParameters:
    """Fit both thresholds so that `neutral_recall` of neutral speech is predicted as neutral, as a mean over corpora.

    `corpora` has only neutral speech. Speakers with too little speech for a baseline are skipped.
    """

    def estimate_from_all(speaker: SpeakerScores) -> tuple[SpeakerBaseline | None, slice]:
        return estimate_baseline(parameters, prior, speaker.probabilities, speaker.seconds), slice(None)

    def estimate_from_first(speaker: SpeakerScores) -> tuple[SpeakerBaseline | None, slice]:
        count = _REFERENCE_SEGMENT_COUNT
        baseline = estimate_reference_baseline(
            parameters, prior, speaker.probabilities[:count], speaker.seconds[:count]
        )
        return baseline, slice(count, None)

    def fit_bias(estimate: Callable[[SpeakerScores], tuple[SpeakerBaseline | None, slice]]) -> float:
        cases = [[(speaker, *estimate(speaker)) for speaker in speakers] for speakers in eligible]
        low, high = -_MAX_NEUTRAL_BIAS, _MAX_NEUTRAL_BIAS
        for _ in range(_BISECTION_COUNT):
            bias = (low + high) / 2
            recall = np.mean([_compute_neutral_recall(corpus_cases, bias) for corpus_cases in cases])
            low, high = (bias, high) if recall < neutral_recall else (low, bias)
        return high

    eligible = [[speaker for speaker in speakers if has_enough_speech(speaker.seconds)] for speakers in corpora]
    if not eligible or not all(eligible) or not is_mostly_neutral(prior, parameters.neutral_index):
        raise ValueError(
            "prior must be mostly neutral, and each corpus needs a speaker with at least "
            f"{MIN_SEGMENT_COUNT} segments and {MIN_SPEECH_SECONDS:g} s of speech."
        )
    return replace(
        parameters, neutral_bias=fit_bias(estimate_from_all), reference_neutral_bias=fit_bias(estimate_from_first)
    )


def _compute_neutral_recall(
    cases: Sequence[tuple[SpeakerScores, SpeakerBaseline | None, slice]], neutral_bias: float
) -> float:
    is_neutral = [
        replace(baseline, neutral_bias=neutral_bias)
        .predict_proba(speaker.probabilities, speaker.seconds)[test]
        .argmax(1)
        == baseline.parameters.neutral_index
        for speaker, baseline, test in cases
        if baseline
    ]
    return float(np.concatenate(is_neutral).mean())


@dataclass(frozen=True)
class _Moments:
    """Of one corpus. `class_shifts` is 0 for an absent class, and `noise_covariance` None with too few segments."""

    speaker_means: np.ndarray
    class_counts: np.ndarray
    class_shifts: np.ndarray
    noise_covariance: np.ndarray | None


def _compute_moments(speakers: Sequence[SpeakerScores], class_count: int, neutral_index: int) -> _Moments:
    speaker_means, noise = [], []
    class_counts, shift_sums = np.zeros(class_count), np.zeros((class_count, class_count - 1))
    for speaker in speakers:
        scores, is_neutral = compute_scores(speaker.probabilities, neutral_index), speaker.labels == neutral_index
        variances = compute_duration_variances(speaker.seconds[is_neutral])
        speaker_means.append(np.average(scores[is_neutral], axis=0, weights=1 / variances))
        residuals = scores - speaker_means[-1]
        np.add.at(class_counts, speaker.labels, 1)
        np.add.at(shift_sums, speaker.labels[~is_neutral], residuals[~is_neutral])
        if len(variances) > 1:
            # A residual's variance is its segment's minus that of the weighted mean.
            noise.extend(residuals[is_neutral] / np.sqrt(variances - 1 / (1 / variances).sum())[:, None])
    covariance = np.transpose(noise) @ noise / len(noise) if len(noise) >= _MIN_SOURCE_SEGMENT_COUNT else None
    return _Moments(
        np.array(speaker_means), class_counts, shift_sums / np.maximum(class_counts, 1)[:, None], covariance
    )


def _fit_calibration(
    parameters: BaselineParameters, corpora: Sequence[Sequence[SpeakerScores]], prior: np.ndarray
) -> BaselineParameters:
    """Fit `emotion_variance` and the logistic regression, on leave-one-out corrected scores."""
    rows = []
    for speakers in corpora:
        corrected = np.concatenate([_correct_leave_one_out(parameters, speaker) for speaker in speakers])
        labels = np.concatenate([speaker.labels for speaker in speakers])
        seconds = np.concatenate([speaker.seconds for speaker in speakers])
        is_valid = ~np.isnan(corrected[:, 0])
        if is_valid.sum() >= _MIN_SOURCE_SEGMENT_COUNT:
            labels = labels[is_valid]
            rows.append((corrected[is_valid], labels, seconds[is_valid], 1 / np.bincount(labels)[labels]))
    corrected, labels, seconds, weights = map(np.concatenate, zip(*rows, strict=True))
    weights /= np.bincount(labels, weights)[labels]
    variances = compute_duration_variances(seconds)
    squared_errors = ((corrected - parameters.class_shifts[labels]) ** 2).mean(1) / variances
    class_variances = np.bincount(labels, weights * squared_errors)
    features = np.column_stack([corrected, np.ones(len(labels))]) / variances[:, None]
    solution = _fit_logistic_regression(features, labels, weights * prior[labels], np.log(prior))
    return replace(
        parameters,
        emotion_variance=float(
            class_variances[~parameters.is_neutral].mean() / class_variances[parameters.neutral_index]
        ),
        coefficients=solution[:-1],
        intercepts=solution[-1],
    )


def _correct_leave_one_out(parameters: BaselineParameters, speaker: SpeakerScores) -> np.ndarray:
    """Subtract the shrunk mean of the other neutral segments. A row is NaN if there are none."""
    scores = parameters.whiten_scores(speaker.probabilities)
    precisions = (speaker.labels == parameters.neutral_index) / compute_duration_variances(speaker.seconds)
    other_precisions = (precisions.sum() - precisions)[:, None]
    other_sums = precisions @ scores - precisions[:, None] * scores
    return np.where(
        other_precisions > 0, scores - other_sums / (other_precisions + 1 / parameters.offset_variances), np.nan
    )


def _fit_logistic_regression(
    X: np.ndarray, labels: np.ndarray, weights: np.ndarray, log_prior: np.ndarray
) -> np.ndarray:
    """Return the multinomial ridge solution by Newton's method. The last column of `X` is the unpenalized intercept."""
    feature_count, class_count = X.shape[1], len(log_prior)
    # The intercepts get a negligible penalty, because softmax determines them only up to a constant.
    penalties = np.repeat(np.r_[np.full(feature_count - 1, _RIDGE_PENALTY), 1e-8], class_count)
    identity, solution = np.eye(class_count), np.zeros((feature_count, class_count))
    for _ in range(_NEWTON_ITERATION_COUNT):
        posteriors = softmax(X @ solution + log_prior)
        gradient = (X.T * weights) @ (posteriors - identity[labels])
        curvatures = posteriors[:, :, None] * (identity - posteriors[:, None])
        hessian = np.einsum("ni,nj,nab->iajb", X * weights[:, None], X, curvatures, optimize=True)
        step = np.linalg.solve(
            hessian.reshape(solution.size, -1) + np.diag(penalties), gradient.ravel() + penalties * solution.ravel()
        )
        # A full step from 0 can overshoot.
        solution -= step.reshape(solution.shape) / max(1.0, np.abs(step).max())
    return solution
