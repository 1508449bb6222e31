"""The interface of a fusion rule, as `Fusion` and the subset search use it."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np


class LinearForm(NamedTuple):
    """A rule expressed, for every voter subset, as a weighted sum of the same score tables.

    Attributes
    ----------
    tables : ndarray of shape (n_tables, n_utterances, n_classes)
    coefficients : callable
        Maps boolean masks of shape (n_subsets, n_voters) to weights of shape (n_subsets, n_tables).
    """

    tables: np.ndarray
    coefficients: Callable[[np.ndarray], np.ndarray]


class BaseRule:
    """The base class of fusion rules. `fit` stores learned state in attributes that end in `_`.

    Attributes
    ----------
    weights_ : ndarray of shape (n_voters,)
        The weights that reports show. Every rule sets it.
    calibrated : bool
        Whether `shares` returns calibrated probabilities, so that no temperature is fitted.
    gives_tallies : bool
        Whether `shares` returns fractions of votes or points. The temperature then scales them, not their logarithms.
    """

    weights_: np.ndarray

    calibrated = False
    gives_tallies = False

    def fit(self, votes: np.ndarray, labels: np.ndarray) -> Self:
        """Fit the rule to out-of-fold predictions.

        Parameters
        ----------
        votes : ndarray of shape (n_voters, n_utterances, n_classes)
            Each voter's class probabilities.
        labels : ndarray of shape (n_utterances,)
            The true class indices.

        Returns
        -------
        self
        """
        raise NotImplementedError

    def shares(self, votes: np.ndarray, order: np.ndarray) -> np.ndarray:
        """Fuse the voters' probabilities.

        Parameters
        ----------
        votes : ndarray of shape (n_voters, n_utterances, n_classes)
        order : ndarray of shape (n_voters,)
            The voter indices, best first, for breaking ties.

        Returns
        -------
        ndarray of shape (n_utterances, n_classes)
            Rows sum to 1.
        """
        raise NotImplementedError

    @property
    def is_linear(self) -> bool:
        """Whether the rule has a `linear_form`. Without one, the search refits the rule to every subset."""
        return False

    def linear_form(self, votes: np.ndarray, labels: np.ndarray) -> LinearForm:
        """Return the rule as a `LinearForm`. The arguments are those of `fit`, with the voters ordered best first."""
        raise NotImplementedError
