"""A scikit-learn classifier that fuses any estimators."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import Bunch, _safe_indexing, get_tags, indexable
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, has_fit_parameter

from emovote.core.errors import EmovoteError
from emovote.core.folds import assign_folds
from emovote.fusion.engine import Fusion


class FusionClassifier(ClassifierMixin, BaseEstimator):
    """An ensemble of scikit-learn classifiers under a rule of `Fusion`.

    Ranks, weights and calibration are fitted to out-of-fold predictions. `X` is passed on unchanged, so the
    estimators may be pipelines that start from file paths.

    Parameters
    ----------
    estimators : sequence of (str, estimator)
        The named voters. One without `predict_proba` votes with its label.
    rule, weights, ties
        As in `Fusion`.
    folds : int, default=4
        The number of inner folds.
    random_state : int or None, default=0
        The seed of the fold assignment.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    estimators_ : list of estimators
        The voters, fitted to all rows.
    named_estimators_ : Bunch
    fusion_ : Fusion
    """

    def __init__(
        self,
        estimators: Sequence[tuple[str, Any]],
        *,
        rule: str = "sign",
        weights: str | Sequence[float] = "equal",
        ties: Literal["best", "listed"] = "best",
        folds: int = 4,
        random_state: int | None = 0,
    ) -> None:
        self.estimators = estimators
        self.rule = rule
        self.weights = weights
        self.ties = ties
        self.folds = folds
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the voters and the fusion.

        Parameters
        ----------
        X : array-like of length n_samples
        y : array-like of shape (n_samples,)
        groups : array-like of shape (n_samples,), optional
            Rows of one group, such as a speaker, stay in one inner fold.

        Returns
        -------
        self
        """
        fusion = Fusion(self.rule, weights=self.weights, ties=self.ties)
        if not self.estimators or self.folds < 2:
            raise EmovoteError("A fusion needs one (name, estimator) pair or more, and two folds or more.")
        X, y, groups = indexable(X, column_or_1d(y, warn=True), groups)
        groups = None if groups is None else np.asarray(groups)
        self.estimators_ = [_fit_clone(estimator, X, y, groups) for _, estimator in self.estimators]
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        self.named_estimators_ = Bunch(**dict(zip(dict(self.estimators), self.estimators_, strict=True)))
        folds = assign_folds(labels, groups, self.folds, self.random_state)
        self.fusion_ = fusion.fit(self._predict_out_of_fold(X, y, groups, folds), labels)
        return self

    def _predict_out_of_fold(self, X: Any, y: np.ndarray, groups: np.ndarray | None, folds: np.ndarray) -> np.ndarray:
        votes = np.empty((len(self.estimators), len(y), len(self.classes_)))
        for fold in np.unique(folds):
            train_indices, validation_indices = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
            X_train = _safe_indexing(X, train_indices)
            train_groups = None if groups is None else groups[train_indices]
            members = [
                _fit_clone(estimator, X_train, y[train_indices], train_groups) for _, estimator in self.estimators
            ]
            votes[:, validation_indices] = self._collect_votes(members, _safe_indexing(X, validation_indices))
        return votes

    def _collect_votes(self, members: Sequence[Any], X: Any) -> np.ndarray:
        votes = []
        for member in members:
            if hasattr(member, "predict_proba"):
                votes.append(member.predict_proba(X) @ (member.classes_[:, None] == self.classes_))
            else:
                votes.append(np.asarray(member.predict(X))[:, None] == self.classes_)
        return np.array(votes, float)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return fused probabilities, of shape (n_samples, n_classes), in the order of `classes_`."""
        check_is_fitted(self)
        return self.fusion_.predict_proba(self._collect_votes(self.estimators_, X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted labels, of shape (n_samples,)."""
        probabilities = self.predict_proba(X)
        return self.classes_[probabilities.argmax(1)]

    @property
    def n_features_in_(self) -> int:
        return self.estimators_[0].n_features_in_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        members = [get_tags(estimator).input_tags for _, estimator in self.estimators]
        tags.input_tags.allow_nan = all(member.allow_nan for member in members)
        tags.input_tags.sparse = all(member.sparse for member in members)
        return tags


def _fit_clone(estimator: Any, X: Any, y: np.ndarray, groups: np.ndarray | None) -> Any:
    if groups is not None and has_fit_parameter(estimator, "groups"):
        return clone(estimator).fit(X, y, groups=groups)
    return clone(estimator).fit(X, y)
