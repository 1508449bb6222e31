"""An untrained rule together with its voters' weights."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from emovote.core.errors import EmovoteError
from emovote.fusion.base import BaseRule, LinearForm
from emovote.fusion.rules import COUNTING_RULES, RULES, TABLES, to_one_hot
from emovote.fusion.weights import INDEPENDENT_WEIGHTINGS, WEIGHTINGS

_TIE_BREAK_BONUS = 1e-7


class FixedRule(BaseRule):
    """The function of `RULES` with this `name`. `weights` names a weighting, or has one number per voter."""

    stored_attributes = ("weights_",)

    def __init__(self, name: str, weights: str | Sequence[float]) -> None:
        self.name = name
        self.weights = weights
        self.gives_tallies = name in COUNTING_RULES

    def fit(self, votes: np.ndarray, labels: np.ndarray) -> Self:
        if isinstance(self.weights, str):
            self.weights_ = WEIGHTINGS[self.weights](votes, labels)
        elif len(self.weights) == len(votes):
            self.weights_ = np.array(self.weights, float)
        else:
            raise EmovoteError(f"{len(votes)} voters need {len(votes)} weights, not {len(self.weights)}.")
        return self

    def shares(self, votes: np.ndarray, order: np.ndarray) -> np.ndarray:
        return RULES[self.name](votes[order], self.weights_[order])

    @property
    def is_linear(self) -> bool:
        return self.name in TABLES and isinstance(self.weights, str) and self.weights in INDEPENDENT_WEIGHTINGS

    def linear_form(self, votes: np.ndarray, labels: np.ndarray) -> LinearForm:
        weights = self.fit(votes, labels).weights_
        # Tie-break: each voter's bonus exceeds the sum of the bonuses of all lower-ranked voters.
        bonuses = _TIE_BREAK_BONUS * 0.5 ** np.arange(len(votes))
        tables = weights[:, None, None] * TABLES[self.name](votes) + bonuses[:, None, None] * to_one_hot(votes)
        return LinearForm(tables, lambda masks: masks)
