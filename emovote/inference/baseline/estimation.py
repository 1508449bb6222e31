"""Estimate one speaker's offset in the class scores, and remove it. `parameters` describes the statistical model.

Without labels, the offset cannot be told from an emotion that lasts for the whole recording. It is therefore estimated
under one hypothesis per class, that this class dominates, and the hypotheses are weighted by the absolute scores.

All `probabilities` arguments have shape (segment_count, class_count) and assume equal priors. `seconds` has each
segment's duration. `prior` has shape (class_count,) and sums to 1; a class with prior 0 is never predicted.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from emovote.core.probability import softmax
from emovote.inference.baseline.parameters import BaselineParameters, compute_duration_variances

# A single utterance can be split at its pauses, and must not become its own baseline.
MIN_SEGMENT_COUNT, MIN_SPEECH_SECONDS = 4, 8.0
STREAM_HISTORY_SEGMENT_COUNT = 64

_MIN_NEUTRAL_PRIOR = 0.5
_EM_ITERATION_COUNT = 8
_DEGREES_OF_FREEDOM = 6
# The nominal noise variance has the weight of this many segments in a speaker's variance factor.
_VARIANCE_PRIOR_COUNT = 2.0
# The prior probability that one emotion dominates a recording, and the fraction of segments that then have it.
_DOMINANT_EMOTION_PRIOR, _DOMINANT_EMOTION_FRACTION = 0.12, 0.8
# The variance, in whitened units, of the class shift between speakers.
_CLASS_SHIFT_VARIANCE = 0.3
# The weight of a recording's own class frequencies against the prior is n / (n + _CLASS_PRIOR_COUNT) for n segments.
# n is capped, so that a rare emotion in a long recording can still be detected.
_CLASS_PRIOR_COUNT, _MAX_CLASS_EVIDENCE_COUNT = 20.0, 10.0
# Short segments are mostly backchannels, which resemble sobs and laughs. Under a mostly neutral prior, a segment's log
# prior of neutral is raised by _SHORT_SEGMENT_WEIGHT * log(_SHORT_SEGMENT_SECONDS / seconds), if that is positive.
_SHORT_SEGMENT_SECONDS, _SHORT_SEGMENT_WEIGHT = 1.5, 3.0


@dataclass(frozen=True)
class SpeakerBaseline:
    """One speaker's baseline. The first axis of each array is the hypothesis; a reference baseline has only one."""

    parameters: BaselineParameters
    hypothesis_probabilities: np.ndarray
    offsets: np.ndarray
    variance_factors: np.ndarray
    class_priors: np.ndarray
    neutral_bias: float
    short_segment_weight: float

    def predict_proba(self, probabilities: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """Return the corrected probabilities. They include the prior and the decision threshold."""
        neutral_gains = self.short_segment_weight * np.maximum(np.log(_SHORT_SEGMENT_SECONDS / seconds), 0)
        log_priors = _compute_log(self.class_priors)[:, None] + np.outer(neutral_gains, self.parameters.is_neutral)
        return self._mix_hypotheses(probabilities, seconds, self.neutral_bias, log_priors)

    def compute_evidence(self, probabilities: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """Return the corrected probabilities under equal priors, as arousal and valence need them."""
        return self._mix_hypotheses(probabilities, seconds, 0.0, 0.0)

    def _mix_hypotheses(
        self, probabilities: np.ndarray, seconds: np.ndarray, neutral_bias: float, log_priors: np.ndarray | float
    ) -> np.ndarray:
        parameters = self.parameters
        residuals = parameters.whiten_scores(probabilities) - self.offsets[:, None]
        corrected = residuals / np.sqrt(self.variance_factors)[:, None, None]
        logits = corrected @ parameters.coefficients + parameters.intercepts + neutral_bias * parameters.is_neutral
        posteriors = softmax(logits / compute_duration_variances(seconds)[:, None] + log_priors)
        return np.tensordot(self.hypothesis_probabilities, posteriors, 1)


def is_mostly_neutral(prior: np.ndarray, neutral_index: int) -> bool:
    """Return whether `prior` expects at least half of the speech to be neutral."""
    return bool(round(prior[neutral_index], 9) >= _MIN_NEUTRAL_PRIOR)


def has_enough_speech(seconds: np.ndarray) -> bool:
    """Return whether unlabelled segments of these durations suffice for a baseline."""
    return len(seconds) >= MIN_SEGMENT_COUNT and bool(seconds.sum() >= MIN_SPEECH_SECONDS)


def estimate_baseline(
    parameters: BaselineParameters, prior: np.ndarray, probabilities: np.ndarray, seconds: np.ndarray
) -> SpeakerBaseline | None:
    """Estimate the baseline from one speaker's unlabelled segments, in time linear in their number.

    Return None if `prior` is not mostly neutral, or if there is too little speech.
    """
    if not has_enough_speech(seconds) or not is_mostly_neutral(prior, parameters.neutral_index):
        return None
    scores = parameters.whiten_scores(probabilities)
    dominant_fractions = np.where(parameters.is_neutral, 0.0, _DOMINANT_EMOTION_FRACTION)
    class_priors = np.diag(dominant_fractions) + np.outer(1 - dominant_fractions, prior)
    initial_offsets = np.median(scores, axis=0) - parameters.class_shifts
    estimate = _run_em(parameters, scores, seconds, class_priors, initial_offsets)
    center = estimate.unshrunk_offsets[parameters.neutral_index]
    return SpeakerBaseline(
        parameters,
        _compute_hypothesis_probabilities(parameters, prior, center, len(seconds)),
        estimate.offsets,
        estimate.variance_factors,
        estimate.class_priors,
        parameters.neutral_bias,
        _SHORT_SEGMENT_WEIGHT,
    )


def estimate_reference_baseline(
    parameters: BaselineParameters, prior: np.ndarray, probabilities: np.ndarray, seconds: np.ndarray
) -> SpeakerBaseline:
    """Estimate the baseline from one or more segments that are known to be neutral. Any `prior` is valid."""
    if not len(seconds):
        raise ValueError("A reference baseline needs at least 1 segment; got 0.")
    scores = parameters.whiten_scores(probabilities)
    estimate = _run_em(parameters, scores, seconds, parameters.is_neutral[None] * 1.0, np.median(scores, axis=0)[None])
    expects_neutral = is_mostly_neutral(prior, parameters.neutral_index)
    return SpeakerBaseline(
        parameters,
        np.ones(1),
        estimate.offsets,
        estimate.variance_factors,
        prior[None],
        parameters.reference_neutral_bias if expects_neutral else 0.0,
        _SHORT_SEGMENT_WEIGHT if expects_neutral else 0.0,
    )


class StreamingBaseline:
    """Causal estimate for one speaker, from the last `STREAM_HISTORY_SEGMENT_COUNT` segments."""

    def __init__(self, parameters: BaselineParameters, prior: np.ndarray) -> None:
        self._parameters, self._prior = parameters, prior
        self._history: deque[tuple[np.ndarray, float]] = deque(maxlen=STREAM_HISTORY_SEGMENT_COUNT)

    def add_segment(self, probabilities: np.ndarray, seconds: float) -> SpeakerBaseline | None:
        """Add one segment's probabilities, of shape (class_count,), and return `estimate_baseline` of the history."""
        self._history.append((probabilities, seconds))
        return estimate_baseline(self._parameters, self._prior, *map(np.array, zip(*self._history, strict=True)))


@dataclass(frozen=True)
class _Estimate:
    offsets: np.ndarray
    unshrunk_offsets: np.ndarray
    variance_factors: np.ndarray
    class_priors: np.ndarray


def _run_em(
    parameters: BaselineParameters,
    scores: np.ndarray,
    seconds: np.ndarray,
    class_priors: np.ndarray,
    offsets: np.ndarray,
) -> _Estimate:
    """Run expectation maximization for all hypotheses. 3-D arrays have the axes (hypothesis, segment, class)."""
    segment_count, score_count = scores.shape
    shifts, neutral_index = parameters.class_shifts, parameters.neutral_index
    nominal_variances = np.outer(compute_duration_variances(seconds), parameters.class_variances)
    evidence_count = min(segment_count, _MAX_CLASS_EVIDENCE_COUNT)
    adaptation_rate = evidence_count / (evidence_count + _CLASS_PRIOR_COUNT)
    # From a variance that is too small, EM would assign every segment to an emotion and never correct it.
    initial_variance = np.median(((scores - np.median(scores, axis=0)) ** 2).mean(1))
    variance_factors, adapted_priors = np.full(len(offsets), max(initial_variance, 1.0)), class_priors
    for _ in range(_EM_ITERATION_COUNT):
        residuals = scores - offsets[:, None]
        squared_errors = (residuals**2).sum(-1, keepdims=True) - 2 * residuals @ shifts.T + (shifts**2).sum(-1)
        variances = variance_factors[:, None, None] * nominal_variances
        tail_terms = _DEGREES_OF_FREEDOM + squared_errors / variances
        log_densities = (
            -(score_count * np.log(variances) + (_DEGREES_OF_FREEDOM + score_count) * np.log(tail_terms)) / 2
        )
        responsibilities = softmax(log_densities + _compute_log(adapted_priors)[:, None])
        precisions = responsibilities * (_DEGREES_OF_FREEDOM + score_count) / (tail_terms * variances)

        weighted_sums = precisions.sum(2) @ scores - precisions.sum(1) @ shifts
        total_precisions = precisions.sum((1, 2))[:, None]
        offsets = weighted_sums / (total_precisions + 1 / parameters.offset_variances)
        neutral_errors = variance_factors * (precisions * squared_errors)[..., neutral_index].sum(1) / score_count
        # The offset takes one degree of freedom.
        neutral_counts = np.maximum(responsibilities[..., neutral_index].sum(1) - 1, 0)
        variance_factors = (neutral_errors + _VARIANCE_PRIOR_COUNT) / (neutral_counts + _VARIANCE_PRIOR_COUNT)
        adapted_priors = (1 - adaptation_rate) * class_priors + adaptation_rate * responsibilities.mean(1)
    return _Estimate(offsets, weighted_sums / total_precisions, variance_factors, adapted_priors)


def _compute_hypothesis_probabilities(
    parameters: BaselineParameters, prior: np.ndarray, center: np.ndarray, segment_count: int
) -> np.ndarray:
    """Return the probability that each class dominates, given the `center` of the speaker's main cluster of scores.

    The full likelihood is not used: conversation varies as much as acted emotion does, and would be taken for it.
    """
    is_neutral = parameters.is_neutral
    emotion_priors = _DOMINANT_EMOTION_PRIOR * prior / prior[~is_neutral].sum()
    hypothesis_priors = np.where(is_neutral, 1 - _DOMINANT_EMOTION_PRIOR, emotion_priors)
    class_variances = parameters.class_variances / segment_count + _CLASS_SHIFT_VARIANCE * ~is_neutral
    variances = parameters.offset_variances + class_variances[:, None]
    log_densities = -((center - parameters.class_shifts) ** 2 / variances + np.log(variances)).sum(1) / 2
    return softmax(log_densities + _compute_log(hypothesis_priors))


def _compute_log(probabilities: np.ndarray) -> np.ndarray:
    """Return the logarithm, with -inf for 0 and no warning."""
    return np.log(probabilities, out=np.full(probabilities.shape, -np.inf), where=probabilities > 0)
