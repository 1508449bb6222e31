"""Diagnostics of a run: the diversity and contributions of its recognizers, and an analysis of its errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from emovote.core.folds import group_indices_by_value
from emovote.core.probability import REJECTED, to_class_indices
from emovote.evaluation.run import Run
from emovote.fusion.diversity import compute_disagreement, compute_double_error_rates, compute_oracle_uar

_TOP_ERROR_COUNT = 60
_MAX_ERRORS_PER_GROUP = 25
_MAX_ERRORS_OF_ALL_GROUPS = 500
_REGIONS_PER_AXIS = 3


class Misclassification(NamedTuple):
    test_index: int
    true_class: int
    predicted_class: int
    confidence: float


class RegressionResidual(NamedTuple):
    test_index: int
    target: str
    true_value: float
    predicted_value: float


@dataclass(frozen=True)
class TargetPredictions:
    """One target's (true, predicted) `pairs`, of shape (n, 2), for the `test_indices` that have both values."""

    name: str
    test_indices: np.ndarray
    pairs: np.ndarray


def compute_diversity(run: Run) -> dict[str, Any]:
    """Return the oracle UAR and the pairwise disagreement and double-fault rates of a classification run."""
    y_pred = to_class_indices(_stack_votes(run))
    return {
        "oracle": compute_oracle_uar(y_pred, run.y_true),
        "disagreement": compute_disagreement(y_pred),
        "double_faults": compute_double_error_rates(y_pred, run.y_true),
    }


def compute_error_correlations(run: Run) -> np.ndarray:
    """Correlate a regression run's residuals. Return the mean over targets, of shape (n_recognizers, n_recognizers)."""
    by_target = []
    for errors in np.moveaxis(_stack_votes(run) - run.y_true, 2, 0):
        complete = errors[:, ~np.isnan(errors).any(0)]
        if complete.shape[1] > 1 and complete.std(1).all():
            by_target.append(np.corrcoef(complete))
    return np.mean(by_target, 0) if by_target else np.eye(len(run.recognizers))


def compute_contributions(run: Run) -> dict[str, float]:
    """Return, for each recognizer, the score that the mean of all votes loses without it."""
    votes = _stack_votes(run)
    total, count = votes.sum(0), len(votes)
    full_score = run.task.score(run.y_true, total / count)
    ablated_scores = [run.task.score(run.y_true, (total - vote) / (count - 1)) for vote in votes]
    return {name: full_score - score for name, score in zip(run.recognizers, ablated_scores, strict=True)}


def compute_chance_uar(run: Run) -> float:
    return 1 / len(np.unique(run.y_true))


def select_misclassifications(run: Run) -> list[Misclassification]:
    """Return the most confident errors, overall and per cell of the confusion matrix, in display order."""
    probabilities, y_true = run.get_outputs(run.fusions[0]), run.y_true
    y_pred, confidences = to_class_indices(probabilities), probabilities.max(1)
    errors = np.flatnonzero((y_pred != y_true) & (y_pred != REJECTED))
    cells = y_true * len(run.task.names) + y_pred
    selected = errors[rank_errors(confidences[errors], run.fold_names[errors], cells[errors])]
    return [Misclassification(index, y_true[index], y_pred[index], confidences[index]) for index in selected.tolist()]


def collect_target_predictions(run: Run) -> list[TargetPredictions]:
    """Return the pairs of each target that has any."""
    y_pred, targets = run.get_outputs(run.fusions[0]), []
    for column, name in enumerate(run.task.names):
        pairs = np.column_stack([run.y_true[:, column], y_pred[:, column]])
        test_indices = np.flatnonzero(~np.isnan(pairs).any(1))
        if len(test_indices):
            targets.append(TargetPredictions(name, test_indices, pairs[test_indices]))
    return targets


def select_regression_errors(run: Run, targets: Sequence[TargetPredictions]) -> list[RegressionResidual]:
    """Return the largest errors in display order. They are standardized per target, so that no scale dominates."""
    if not targets:
        return []
    test_indices = np.concatenate([target.test_indices for target in targets])
    pairs = np.concatenate([target.pairs for target in targets])
    target_indices = np.repeat(np.arange(len(targets)), [len(target.pairs) for target in targets])
    deviations = np.array([target.pairs[:, 0].std() or 1 for target in targets])
    magnitudes = np.abs(pairs[:, 0] - pairs[:, 1]) / deviations[target_indices]
    return [
        RegressionResidual(int(test_indices[index]), targets[target_indices[index]].name, *pairs[index])
        for index in rank_errors(magnitudes, run.fold_names[test_indices], target_indices).tolist()
    ]


def group_pairs_by_speaker(run: Run, target: TargetPredictions) -> dict[str, np.ndarray]:
    """Return each known speaker's rows of `target.pairs`."""
    indices_by_speaker = group_indices_by_value([run.test_utterances[index].speaker for index in target.test_indices])
    return {speaker: target.pairs[indices] for speaker, indices in indices_by_speaker.items() if speaker}


def compute_speaker_means(run: Run, target: TargetPredictions) -> np.ndarray:
    """Return each known speaker's mean (true, predicted) pair."""
    return np.array([pairs.mean(0) for pairs in group_pairs_by_speaker(run, target).values()])


def stack_targets(first: TargetPredictions, second: TargetPredictions) -> np.ndarray:
    """Return the utterances that have both targets, with the axes (utterance, true or predicted, target)."""
    _, first_indices, second_indices = np.intersect1d(first.test_indices, second.test_indices, return_indices=True)
    return np.stack([first.pairs[first_indices], second.pairs[second_indices]], axis=2)


def compute_region_means(points: np.ndarray) -> list[np.ndarray]:
    """Bin the `points` of `stack_targets` on a 3 by 3 grid of their true values, and average each non-empty bin."""
    y_true = points[:, 0]
    fractions = (y_true - y_true.min(0)) / np.maximum(np.ptp(y_true, axis=0), 1e-12)
    bins = np.minimum(fractions * _REGIONS_PER_AXIS, _REGIONS_PER_AXIS - 1).astype(int)
    return [points[indices].mean(0) for indices in group_indices_by_value(bins @ [_REGIONS_PER_AXIS, 1]).values()]


def rank_errors(magnitudes: np.ndarray, folds: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the indices of the largest errors, overall and within each of `groups`, in display order.

    The folds are interleaved, because one fold's model may be more confident than the others and would fill the list.
    """
    if not len(magnitudes):
        return np.zeros(0, int)
    by_magnitude = np.argsort(-magnitudes, kind="stable")
    order = by_magnitude[np.argsort(_count_previous_occurrences(folds[by_magnitude]), kind="stable")]
    ranks_in_group = _count_previous_occurrences(groups[order])
    first_of_groups = np.argsort(ranks_in_group, kind="stable")[:_MAX_ERRORS_OF_ALL_GROUPS]
    is_selected = np.arange(len(order)) < _TOP_ERROR_COUNT
    is_selected[first_of_groups] |= ranks_in_group[first_of_groups] < _MAX_ERRORS_PER_GROUP
    return order[is_selected]


def _count_previous_occurrences(values: np.ndarray) -> np.ndarray:
    """Return, for each element, the number of equal elements before it."""
    counts = np.empty(len(values), int)
    for rows in group_indices_by_value(values).values():
        counts[rows] = np.arange(len(rows))
    return counts


def _stack_votes(run: Run) -> np.ndarray:
    return np.stack([run.get_outputs(name) for name in run.recognizers])
