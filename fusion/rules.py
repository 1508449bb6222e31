"""Fixed combination rules (Kittler, Hatef, Duin and Matas 1998).

Each takes `votes`, class probabilities of shape (n_voters, n_utterances, n_classes) with the best voter first, and
returns shape (n_utterances, n_classes) with rows that sum to 1. The argmax is the prediction. A tie goes to the tied
class that the best voter predicts.
"""

from collections.abc import Callable, Sequence

import numpy as np

from emovote.core.errors import EmovoteError
from emovote.core.probability import softmax

Weights = Sequence[float] | np.ndarray | None
Rule = Callable[[np.ndarray, Weights], np.ndarray]

# Without a floor, one voter's zero would veto a class.
PROBABILITY_FLOOR = 1e-6
_TIE_TOLERANCE = 1e-12
_TIE_BREAK_INCREMENT = 1e-9


def to_one_hot(votes: np.ndarray) -> np.ndarray:
    """Return 1 for each voter's predicted class, and 0 for the others."""
    return np.eye(votes.shape[-1])[votes.argmax(-1)]


def to_log_probabilities(votes: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(votes, PROBABILITY_FLOOR))


def to_rank_points(votes: np.ndarray) -> np.ndarray:
    """Return Borda points: 1 for each class with a lower probability, and 0.5 for each with an equal one."""
    total = np.zeros_like(votes, np.result_type(votes, 0.5))
    for other_class in range(votes.shape[-1]):
        total += (np.sign(votes - votes[..., [other_class]]) + 1) / 2
    return total.astype(float) - 0.5  # each class also tied with itself


def sign_vote(votes: np.ndarray, weights: Weights = None) -> np.ndarray:
    """Weighted majority vote: P(c) = sum of w_k [voter k predicts c] / sum of w_k (Xu, Xu and Yang 2009).

    Parameters
    ----------
    votes : ndarray of shape (n_voters, n_utterances, n_classes)
        Class probabilities, with the best voter first.
    weights : array-like of shape (n_voters,), optional
        Non-negative weights. They are equal by default.

    Returns
    -------
    ndarray of shape (n_utterances, n_classes)
        Each class's fraction of the weighted votes.
    """
    return _break_ties(_compute_weighted_mean(to_one_hot, votes, weights), votes)


def sum_rule(votes: np.ndarray, weights: Weights = None) -> np.ndarray:
    """The weighted mean of the probabilities: score fusion."""
    return _break_ties(_compute_weighted_mean(np.asarray, votes, weights), votes)


def product_rule(votes: np.ndarray, weights: Weights = None) -> np.ndarray:
    """The weighted geometric mean of the probabilities."""
    return _break_ties(softmax(_compute_weighted_mean(to_log_probabilities, votes, weights)), votes)


def borda_count(votes: np.ndarray, weights: Weights = None) -> np.ndarray:
    """The weighted fraction of Borda rank points."""
    return _break_ties(_compute_weighted_mean(to_rank_points, votes, weights), votes)


def max_rule(votes: np.ndarray, weights: Weights = None) -> np.ndarray:
    """Each class's highest probability, among the voters whose weight is not zero."""
    return _break_ties(votes[_validate_and_normalize(votes, weights) > 0].max(0), votes)


def median_rule(votes: np.ndarray, weights: Weights = None) -> np.ndarray:
    """Each class's median probability, among the voters whose weight is not zero."""
    ordered = np.sort(votes[_validate_and_normalize(votes, weights) > 0], 0)
    return _break_ties((ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2, votes)


RULES: dict[str, Rule] = {
    "sign": sign_vote,
    "sum": sum_rule,
    "product": product_rule,
    "borda": borda_count,
    "max": max_rule,
    "median": median_rule,
}
UNWEIGHTED_RULES = ("max", "median")
COUNTING_RULES = ("sign", "borda")
# These rules decide by a weighted sum of one table per voter, which the subset search turns into a matrix product.
TABLES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sign": to_one_hot,
    "sum": np.asarray,
    "product": to_log_probabilities,
    "borda": to_rank_points,
}


def _validate_and_normalize(votes: np.ndarray, weights: Weights) -> np.ndarray:
    if votes.ndim != 3 or not len(votes) or not np.isfinite(votes).all():
        raise EmovoteError(f"Votes must be finite numbers, voters x utterances x classes; got shape {votes.shape}.")
    return normalize_weights(len(votes), weights)


def normalize_weights(voter_count: int, weights: Weights) -> np.ndarray:
    """Validate the weights and scale them to sum to 1. None means equal weights."""
    normalized = np.ones(voter_count) if weights is None else np.asarray(weights, float)
    if normalized.shape != (voter_count,) or not (
        np.isfinite(normalized).all() and normalized.min() >= 0 and normalized.any()
    ):
        raise EmovoteError(
            f"{voter_count} voters need {voter_count} weights, none negative and not all 0; got {weights}."
        )
    return normalized / normalized.sum()


def _compute_weighted_mean(
    table: Callable[[np.ndarray], np.ndarray], votes: np.ndarray, weights: Weights
) -> np.ndarray:
    return np.tensordot(_validate_and_normalize(votes, weights), table(votes), 1)


def _break_ties(scores: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """Normalize the rows, and add 1e-9 to the winner of each tie, so that `argmax` always gives the prediction."""
    scores = scores.astype(float) + _TIE_TOLERANCE
    scores /= scores.sum(1, keepdims=True)
    tied = scores >= scores.max(1, keepdims=True) - _TIE_TOLERANCE
    rows = np.flatnonzero(tied.sum(1) > 1)
    winners = _find_tie_winners(tied[rows], votes[:, rows])
    scores[rows] *= 1 - _TIE_BREAK_INCREMENT
    scores[rows, winners] += _TIE_BREAK_INCREMENT
    return scores


def _find_tie_winners(tied: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """Return the winning class of each row. `tied` marks the classes with the highest score."""
    rows = np.arange(len(tied))
    y_pred = votes.argmax(2)
    predicts_tied_class = tied[rows, y_pred]
    first_such_vote = y_pred[predicts_tied_class.argmax(0), rows]
    # Except under the sign vote, no voter may predict a tied class. The best voter's probabilities then decide.
    preferred = np.where(tied, votes[0], -1).argmax(1)
    return np.where(predicts_tied_class.any(0), first_such_vote, preferred)
