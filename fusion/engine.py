"""The fusion engine: it fits voter ranks, weights and calibration to out-of-fold predictions, under any rule."""

from collections.abc import Sequence
from typing import Literal, Self, get_args

import numpy as np

from emovote.core.errors import EmovoteError, make_unknown_name_error
from emovote.core.probability import fit_inverse_temperature, score_uar, softmax
from emovote.core.storage.state import get_learned_attributes, validate_stored_attributes
from emovote.fusion.base import BaseRule
from emovote.fusion.fixed import FixedRule
from emovote.fusion.greedy import GreedyRule
from emovote.fusion.logistic import LogisticRule
from emovote.fusion.rules import RULES, UNWEIGHTED_RULES
from emovote.fusion.weights import WEIGHTINGS

TRAINED_RULES: dict[str, type[BaseRule]] = {"logistic": LogisticRule, "greedy": GreedyRule}
RULE_NAMES = (*RULES, *TRAINED_RULES)
DEFAULT_TRAINED_RULE = "logistic"
RankBy = Literal["uar", "accuracy"]


def rank_voters(votes: np.ndarray, labels: np.ndarray, by: RankBy = "uar") -> np.ndarray:
    """Return the voter indices, best first. The sort is stable."""
    y_pred = votes.argmax(2)
    scores = score_uar(labels, y_pred) if by == "uar" else (y_pred == labels).mean(1)
    return np.argsort(-scores.round(12), kind="stable")


def _validate_weights(rule: str, weights: str | Sequence[float]) -> None:
    if isinstance(weights, str):
        if weights not in WEIGHTINGS:
            raise make_unknown_name_error("weighting", weights, WEIGHTINGS)
        if weights == "equal":
            return
        if rule == "logistic":
            raise EmovoteError(f"The rule 'logistic' takes weights only as numbers, not as '{weights}'.")
    if rule in (*UNWEIGHTED_RULES, *TRAINED_RULES) and rule != "logistic":
        raise EmovoteError(f"The rule '{rule}' takes no weights.")


class Fusion:
    """Decision fusion of class probabilities under a named rule.

    Parameters
    ----------
    rule : str, default="sign"
        One of `RULE_NAMES`.
    weights : {"equal", "accuracy", "log-odds", "fitted"} or sequence of float, default="equal"
        A weighting, or one number per voter. The logistic rule uses numbers as the mean of its prior.
    ties : {"best", "listed"}, default="best"
        Which voter breaks a tie: the best on the out-of-fold predictions, or the first listed.
    rank_by : {"uar", "accuracy"}, default="uar"
        The score by which the best voter is chosen.

    Attributes
    ----------
    order_ : ndarray of shape (n_voters,)
        The voter indices, best first.
    weights_ : ndarray of shape (n_voters,)
    sharpness_ : float or None
        The inverse temperature of the calibration, if one was fitted.
    """

    order_: np.ndarray
    weights_: np.ndarray
    sharpness_: float | None

    def __init__(
        self,
        rule: str = "sign",
        *,
        weights: str | Sequence[float] = "equal",
        ties: Literal["best", "listed"] = "best",
        rank_by: RankBy = "uar",
    ) -> None:
        if rule not in RULE_NAMES:
            raise make_unknown_name_error("rule", rule, RULE_NAMES)
        if ties not in ("best", "listed"):
            raise make_unknown_name_error("tie-break", ties, ("best", "listed"))
        if rank_by not in get_args(RankBy):
            raise make_unknown_name_error("score to rank by", rank_by, get_args(RankBy))
        _validate_weights(rule, weights)
        self.rule = rule
        self.weights = weights
        self.ties = ties
        self.rank_by = rank_by

    def build_rule(self) -> BaseRule:
        """Return the unfitted rule."""
        if self.rule not in TRAINED_RULES:
            return FixedRule(self.rule, self.weights)
        return TRAINED_RULES[self.rule]() if isinstance(self.weights, str) else LogisticRule(self.weights)

    @property
    def must_learn(self) -> bool:
        """Whether the rule requires out-of-fold predictions. Others work without, unranked and uncalibrated."""
        return self.rule in TRAINED_RULES or (isinstance(self.weights, str) and self.weights != "equal")

    def fit(self, votes: np.ndarray, labels: np.ndarray, *, calibrate: bool = True) -> Self:
        """Fit the ranks, weights and calibration.

        Parameters
        ----------
        votes : ndarray of shape (n_voters, n_utterances, n_classes)
            Out-of-fold class probabilities.
        labels : ndarray of shape (n_utterances,)
            The true class indices.
        calibrate : bool, default=True
            Whether to fit a temperature for `predict_proba`.

        Returns
        -------
        self
        """
        if self.must_learn and not len(labels):
            raise EmovoteError(
                f"The rule '{self.rule}' with {self.weights} weights learns from inner votes, and some voter has none. "
                f"Use equal weights and one of: {', '.join(RULES)}."
            )
        ranked = self.ties == "best" and len(labels) > 0
        self.order_ = rank_voters(votes, labels, self.rank_by) if ranked else np.arange(len(votes))
        rule = self.build_rule().fit(votes, labels)
        validate_stored_attributes(rule)
        # The rule's state is kept here, so that a fusion is saved and restored like any other component.
        vars(self).update(get_learned_attributes(rule))
        self.sharpness_ = None
        if calibrate and len(labels) and not rule.calibrated:
            self.sharpness_ = fit_inverse_temperature(self._compute_logits(votes), labels)
        return self

    def shares(self, votes: np.ndarray) -> np.ndarray:
        """Return the rule's uncalibrated output, of shape (n_utterances, n_classes)."""
        rule = self.build_rule()
        vars(rule).update(get_learned_attributes(self))
        return rule.shares(votes, self.order_)

    def predict_proba(self, votes: np.ndarray) -> np.ndarray:
        """Return calibrated probabilities. Their argmax is that of `shares`.

        Parameters
        ----------
        votes : ndarray of shape (n_voters, n_utterances, n_classes)

        Returns
        -------
        ndarray of shape (n_utterances, n_classes)
        """
        return self.shares(votes) if self.sharpness_ is None else softmax(self.sharpness_ * self._compute_logits(votes))

    def fuse(self, votes: np.ndarray) -> np.ndarray:
        """Return `predict_proba(votes)`. `NumberFusion` has the same method, so callers serve both tasks."""
        return self.predict_proba(votes)

    def predict(self, votes: np.ndarray) -> np.ndarray:
        """Return the predicted class indices, of shape (n_utterances,)."""
        return self.shares(votes).argmax(1)

    def _compute_logits(self, votes: np.ndarray) -> np.ndarray:
        fused = self.shares(votes)
        return fused if self.build_rule().gives_tallies else np.log(fused + 1e-9)
