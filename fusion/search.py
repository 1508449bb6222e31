"""Ensemble selection: the search for the best subset of voters of each size."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from emovote.core.folds import compute_balanced_weights
from emovote.fusion.base import LinearForm
from emovote.fusion.engine import Fusion, RankBy, rank_voters

MAX_EXHAUSTIVE = 16
# For rules that must be refitted to each subset.
MAX_EXHAUSTIVE_REFITTING = 10
_BLOCK_VALUES = 1 << 18

# Maps boolean masks of shape (n_subsets, n_voters) to one score per subset.
Scorer = Callable[[np.ndarray], np.ndarray]


def find_best_subsets(
    votes: np.ndarray,
    labels: np.ndarray,
    rule: str = "sign",
    weights: str | Sequence[float] = "equal",
    *,
    ties: Literal["best", "listed"] = "best",
    rank_by: RankBy = "uar",
) -> tuple[np.ndarray, np.ndarray]:
    """Find the subset of voters with the highest UAR for each size.

    The search is exhaustive up to `get_exhaustive_limit` voters, and greedy forward selection above that.

    Parameters
    ----------
    votes : ndarray of shape (n_voters, n_utterances, n_classes)
    labels : ndarray of shape (n_utterances,)
    rule, weights, ties, rank_by
        As in `Fusion`. Numeric weights have one entry for each of all the voters.

    Returns
    -------
    masks : ndarray of shape (n_voters, n_voters), bool
        Row i is the best subset of size i + 1.
    scores : ndarray of shape (n_voters,)
        Their UAR on `votes`. As maxima they are optimistically biased: evaluate the subsets on other utterances.
    """
    order = rank_voters(votes, labels, rank_by) if ties == "best" else np.arange(len(votes))
    scorer = build_subset_scorer(votes[order], labels, rule, select_weights(weights, order))
    return search_subsets(order, scorer, get_exhaustive_limit(rule, weights))


def select_weights(weights: str | Sequence[float], indices: np.ndarray) -> str | list[float]:
    """Return the numeric `weights` at `indices`, which may be a boolean mask. A weighting's name is unchanged."""
    return weights if isinstance(weights, str) else np.asarray(weights, float)[indices].tolist()


def build_refitting_scorer(
    weights: str | Sequence[float], score_subset: Callable[[np.ndarray, str | list[float]], float]
) -> Scorer:
    """Build a scorer that calls `score_subset(mask, subset_weights)` for each subset with a non-zero weight."""

    def score_mask(mask: np.ndarray) -> float:
        subset_weights = select_weights(weights, mask)
        is_valid = isinstance(subset_weights, str) or any(subset_weights)
        return score_subset(mask, subset_weights) if is_valid else -np.inf

    return lambda masks: np.array([score_mask(mask) for mask in masks])


def search_subsets(order: np.ndarray, score: Scorer, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Search with `score`, which takes the voters in `order`, best first, so that ties favor better voters."""
    voter_count = len(order)
    subsets = list_all_subsets(voter_count) if voter_count <= limit else None
    subset = np.zeros(voter_count, bool)
    masks, scores = [], []
    for size in range(1, voter_count + 1):
        candidates = _list_extensions(subset) if subsets is None else subsets[subsets.sum(1) == size]
        candidate_scores = score(candidates).round(6)
        subset = candidates[candidate_scores.argmax()]
        masks.append(subset)
        scores.append(candidate_scores.max())
    return np.array(masks)[:, np.argsort(order)], np.array(scores)


def get_exhaustive_limit(rule: str, weights: str | Sequence[float]) -> int:
    return MAX_EXHAUSTIVE if Fusion(rule, weights=weights).build_rule().is_linear else MAX_EXHAUSTIVE_REFITTING


def list_all_subsets(voter_count: int) -> np.ndarray:
    """Return all non-empty masks. Row i is i + 1 in binary, with the first voter as the lowest bit."""
    numbers = np.arange(1, 2**voter_count)[:, None]
    return ((numbers >> np.arange(voter_count)) & 1).astype(bool)


def _list_extensions(subset: np.ndarray) -> np.ndarray:
    """Return the masks that add one voter to `subset`."""
    additions = np.eye(len(subset), dtype=bool)[~subset]
    return subset | additions


def build_subset_scorer(
    votes: np.ndarray,
    labels: np.ndarray,
    rule: str,
    weights: str | Sequence[float] = "equal",
    credit: np.ndarray | None = None,
) -> Scorer:
    """Build a scorer of voter subsets. `votes` is ordered best voter first.

    `credit` is each utterance's contribution when it is classified correctly. By default, the sum is the UAR.
    """
    if credit is None:
        credit = compute_balanced_weights(labels) / len(labels)
    fusion = Fusion(rule, weights=weights, ties="listed")
    if fusion.build_rule().is_linear:
        return _build_linear_scorer(fusion.build_rule().linear_form(votes, labels), labels, credit)

    def score_subset(mask: np.ndarray, subset_weights: str | list[float]) -> float:
        subset_fusion = Fusion(rule, weights=subset_weights, ties="listed").fit(votes[mask], labels, calibrate=False)
        return (subset_fusion.predict(votes[mask]) == labels) @ credit

    return build_refitting_scorer(weights, score_subset)


def _build_linear_scorer(form: LinearForm, labels: np.ndarray, credit: np.ndarray) -> Scorer:
    """Score all subsets by one matrix product: a prediction is correct if all the true class's margins are positive."""
    margins = _compute_true_class_margins(form.tables, labels)
    flat_margins = margins.reshape(len(margins), -1)
    block_size = max(8, _BLOCK_VALUES // flat_margins.shape[1])

    def score_masks(masks: np.ndarray) -> np.ndarray:
        coefficients = form.coefficients(masks).astype(float)
        scores = []
        for start in range(0, len(masks), block_size):
            is_positive = coefficients[start : start + block_size] @ flat_margins > 0
            is_correct = is_positive.reshape(-1, *margins.shape[1:]).all(1)
            scores.append(is_correct @ credit)
        return np.concatenate(scores)

    return score_masks


def _compute_true_class_margins(tables: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the true class's margin over each other class, of shape (n_tables, n_classes - 1, n_utterances)."""
    rows, class_count = np.arange(len(labels)), tables.shape[2]
    other_classes = (labels + np.arange(1, class_count)[:, None]) % class_count
    return np.ascontiguousarray(tables[:, rows, labels][:, None] - tables[:, rows, other_classes])
