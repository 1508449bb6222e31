"""Fusion of regression outputs.

`votes` has the shape (n_voters, n_samples, n_targets). `y_true` has (n_samples, n_targets), with NaN where missing.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np

from emovote.core.errors import EmovoteError, make_unknown_name_error
from emovote.fusion.regression.concordance import fit_scales, score_ccc
from emovote.fusion.rules import normalize_weights
from emovote.fusion.search import MAX_EXHAUSTIVE_REFITTING, build_refitting_scorer, search_subsets, select_weights

REGRESSION_RULES = ("mean", "median", "stacking")
REGRESSION_WEIGHTINGS = ("equal", "fitted")
MAX_EXHAUSTIVE_REGRESSION = MAX_EXHAUSTIVE_REFITTING


class NumberFusion:
    """Fusion of regressors, followed by a linear rescaling of each target and clipping to its training range.

    Parameters
    ----------
    rule : {"mean", "median", "stacking"}, default="mean"
        Stacking is non-negative least squares.
    weights : {"equal", "fitted"} or sequence of float, default="equal"
        "fitted" is inverse to each voter's squared error. Stacking uses numbers as the mean of its prior.

    Attributes
    ----------
    target_weights_ : ndarray of shape (n_voters, n_targets)
    weights_ : ndarray of shape (n_voters,)
        The mean of `target_weights_` over the targets.
    """

    stored_attributes = ("order_", "weights_", "target_weights_", "slopes_", "offsets_", "limits_")

    order_: np.ndarray
    weights_: np.ndarray
    target_weights_: np.ndarray  # voters x targets; each column sums to 1
    slopes_: np.ndarray
    offsets_: np.ndarray
    limits_: np.ndarray  # the lowest and the highest rating of each target

    def __init__(self, rule: str = "mean", weights: str | Sequence[float] = "equal") -> None:
        if rule not in REGRESSION_RULES:
            raise make_unknown_name_error("rule for numbers", rule, REGRESSION_RULES)
        if isinstance(weights, str) and weights not in REGRESSION_WEIGHTINGS:
            raise make_unknown_name_error("weighting for numbers", weights, REGRESSION_WEIGHTINGS)
        if rule == "median" and not (isinstance(weights, str) and weights == "equal"):
            raise EmovoteError("The rule 'median' takes no weights.")
        self.rule = rule
        self.weights = weights

    @property
    def must_learn(self) -> bool:
        """Whether the rule requires out-of-fold predictions. Others work without, and keep the voters' scale."""
        return self.rule == "stacking" or (isinstance(self.weights, str) and self.weights == "fitted")

    def fit(self, votes: np.ndarray, y_true: np.ndarray) -> Self:
        """Fit the weights and the rescaling to out-of-fold predictions."""
        if self.must_learn and not len(y_true):
            raise EmovoteError(
                f"The rule '{self.rule}' with {self.weights} weights learns from inner votes, and some voter has none. "
                "Use the median, or the mean with equal weights."
            )
        by_target = zip(np.moveaxis(votes, 2, 0), y_true.T, strict=True)
        self.order_ = rank_regression_voters(votes, y_true)
        self.target_weights_ = np.column_stack([self._fit_target_weights(*target) for target in by_target])
        self.weights_ = self.target_weights_.mean(1)
        self.slopes_, self.offsets_ = fit_scales(self._combine_votes(votes), y_true)
        self.limits_ = np.column_stack([compute_limits(ratings) for ratings in y_true.T])
        return self

    def fuse(self, votes: np.ndarray) -> np.ndarray:
        """Return the fused values, of shape (n_samples, n_targets)."""
        return np.clip(self.slopes_ * self._combine_votes(votes) + self.offsets_, *self.limits_)

    def _fit_target_weights(self, votes: np.ndarray, y_true: np.ndarray) -> np.ndarray:
        """Return one target's weights, from `votes` of shape (n_voters, n_samples)."""
        prior_weights = normalize_weights(len(votes), None if isinstance(self.weights, str) else self.weights)
        is_usable = ~(np.isnan(y_true) | np.isnan(votes).any(0))
        if not (self.must_learn and is_usable.any()):
            return prior_weights
        votes, y_true = votes[:, is_usable], y_true[is_usable]
        return (
            fit_stacking_weights(votes, y_true, prior_weights)
            if self.rule == "stacking"
            else compute_precision_weights(votes, y_true)
        )

    def _combine_votes(self, votes: np.ndarray) -> np.ndarray:
        if self.rule == "median":
            return np.median(votes, 0)
        return np.einsum("vt,vrt->rt", self.target_weights_, votes)


def compute_limits(ratings: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest of one target's ratings, or infinite limits if all are NaN."""
    ratings = ratings[~np.isnan(ratings)]
    return (ratings.min(), ratings.max()) if len(ratings) else (-np.inf, np.inf)


def score_mean_ccc(y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
    """Return the mean CCC over the targets. `y_pred` may have a leading voter axis."""
    return score_ccc(y_true.T, y_pred.swapaxes(-1, -2)).mean(-1)


def rank_regression_voters(votes: np.ndarray, y_true: np.ndarray) -> np.ndarray:
    """Return the voter indices, best first. The sort is stable."""
    return np.argsort(-score_mean_ccc(y_true, votes).round(12), kind="stable")


def find_best_regression_subsets(
    votes: np.ndarray, y_true: np.ndarray, rule: str = "mean", weights: str | Sequence[float] = "equal"
) -> tuple[np.ndarray, np.ndarray]:
    """Like `find_best_subsets`, by the mean CCC. The search is exhaustive up to `MAX_EXHAUSTIVE_REGRESSION` voters."""
    order = rank_regression_voters(votes, y_true)

    def score_subset(mask: np.ndarray, subset_weights: str | list[float]) -> float:
        subset_votes = votes[order[mask]]
        fusion = NumberFusion(rule, subset_weights).fit(subset_votes, y_true)
        return float(score_mean_ccc(y_true, fusion.fuse(subset_votes)))

    scorer = build_refitting_scorer(select_weights(weights, order), score_subset)
    return search_subsets(order, scorer, MAX_EXHAUSTIVE_REGRESSION)


# The strength of the prior on the expected weights, in rows. It matters only up to a few hundred rows.
_PRIOR_ROWS = 30.0
_MIN_SQUARED_ERROR = 1e-12


def fit_stacking_weights(votes: np.ndarray, y_true: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return one target's weights by non-negative least squares (Breiman 1996), or `expected` if all are 0.

    `votes` has the shape (n_voters, n_samples), without NaN. The weights sum to 1.
    """
    from scipy.optimize import nnls

    prior_scale = np.sqrt(_PRIOR_ROWS) * y_true.std()
    design = np.vstack([votes.T - votes.mean(1), prior_scale * np.eye(len(votes))])
    weights, _ = nnls(design, np.r_[y_true - y_true.mean(), prior_scale * expected])
    return weights / weights.sum() if weights.any() else expected


def compute_precision_weights(votes: np.ndarray, y_true: np.ndarray) -> np.ndarray:
    """Return weights inverse to each voter's mean squared error, which are optimal for independent errors."""
    precisions = 1 / np.maximum(np.square(votes - y_true).mean(1), _MIN_SQUARED_ERROR)
    return precisions / precisions.sum()
