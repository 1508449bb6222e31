"""Base classes of the classifiers and regressors: input validation, target encoding and out-of-fold predictions.

Each method is written once, as a `BaseModel` that computes scores. Its classifier applies a softmax to them, and its
regressor treats them as standardized targets.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from emovote.core.contracts import validate_estimator_options
from emovote.core.errors import EmovoteError
from emovote.core.folds import assign_folds, compute_balanced_weights
from emovote.core.probability import fit_inverse_temperature, softmax

_INNER_FOLD_COUNT = 4
_PREDICTION_ROWS = 2048
_MAX_DOUBLE_COLUMNS = 256


@dataclass(frozen=True)
class EncodedTargets:
    """Training targets. `values`, of shape (n_samples, n_outputs), has centered one-hot labels or standardized ratings.

    `labels` has each row's class index. In regression all are 0, so rows are weighted and sampled uniformly.
    """

    values: np.ndarray
    labels: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        return compute_balanced_weights(self.labels)


class BaseModel(BaseEstimator):
    """A model that maps features to scores. Subclasses implement `_fit_model` and `_compute_scores`."""

    _accepts_sequences: ClassVar[bool] = False

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or, for a regressor, (n_samples, n_targets)
        groups : array-like of shape (n_samples,), optional
            Rows of one group, such as a speaker, stay in one fold of any internal cross-validation.

        Returns
        -------
        self
        """
        validate_estimator_options(self)
        self._fit_model(*self._encode_training_set(X, y), groups)
        return self

    def _encode_training_set(self, X: Any, y: Any) -> tuple[np.ndarray, EncodedTargets]:
        raise NotImplementedError

    def _fit_model(self, X: np.ndarray, targets: EncodedTargets, groups: Any) -> None:
        raise NotImplementedError

    def _compute_scores(self, X: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _validate_training_data(self, X: Any, y: Any, **validation_options: Any) -> tuple[np.ndarray, np.ndarray]:
        return validate_data(
            self, X, y, dtype=np.float32, order="C", allow_nd=self._accepts_sequences, **validation_options
        )

    def _predict_scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        dtypes = [np.float32, np.float64]
        X = validate_data(self, X, reset=False, dtype=dtypes, order="C", allow_nd=self._accepts_sequences)
        # float64 keeps a row's result independent of its batch, but is too slow for many features.
        precision = np.float64 if X.shape[1] <= _MAX_DOUBLE_COLUMNS else np.float32
        blocks = (X[start : start + _PREDICTION_ROWS].astype(precision) for start in range(0, len(X), _PREDICTION_ROWS))
        return np.concatenate([self._compute_scores(block) for block in blocks], dtype=float)


class BaseRegressor(MultiOutputMixin, RegressorMixin, BaseModel):
    """A multi-output regressor. Targets are standardized, so hyperparameters do not depend on their scale."""

    def _encode_training_set(self, X: Any, y: Any) -> tuple[np.ndarray, EncodedTargets]:
        X, y = self._validate_training_data(X, y, multi_output=True, y_numeric=True, ensure_min_samples=2)
        y = np.asarray(y, float)
        self.target_mean_, self.target_deviation_ = np.asarray(y.mean(0)), np.asarray(y.std(0))
        standardized = (y - self.target_mean_) / np.where(self.target_deviation_ > 0, self.target_deviation_, 1)
        return X, EncodedTargets(standardized.reshape(len(X), -1).astype(np.float32), np.zeros(len(X), int))

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            In the scale and the shape of the training targets.
        """
        return self._unstandardize_scores(self._predict_scores(X))

    def _unstandardize_scores(self, scores: np.ndarray) -> np.ndarray:
        """Convert scores to the scale and shape of the targets."""
        return scores.reshape(-1, *self.target_mean_.shape) * self.target_deviation_ + self.target_mean_


class BaseClassifier(ClassifierMixin, BaseModel):
    """A classifier with balanced class weights. `sharpness_` is the inverse temperature of its softmax."""

    _regressor_class: ClassVar[type[BaseRegressor]]

    def as_regressor(self) -> BaseRegressor:
        """Return an unfitted regressor of the same method, with the same parameters."""
        return self._regressor_class(**self.get_params())

    def _encode_training_set(self, X: Any, y: Any) -> tuple[np.ndarray, EncodedTargets]:
        X, y = self._validate_training_data(X, y)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        class_count = len(self.classes_)
        if class_count < 2:
            raise EmovoteError("Training needs two classes or more, but the labels hold only one class.")
        indicators = np.eye(class_count, dtype=np.float32) - np.float32(1 / class_count)
        return X, EncodedTargets(indicators[labels], labels)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict class probabilities under equal priors.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Columns are in the order of `classes_`.
        """
        scores = self._predict_scores(X)
        # A network is trained on the cross-entropy, and has no fitted temperature.
        return softmax(getattr(self, "sharpness_", 1.0) * scores)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable label for each row of `X`, of shape (n_samples, n_features)."""
        probabilities = self.predict_proba(X)
        return self.classes_[probabilities.argmax(1)]


class BaseOutOfFoldModel(BaseModel):
    """A model whose fit also yields out-of-fold scores at little extra cost."""

    random_state: int | None

    def fit_held_out(self, X: Any, y: Any, folds: np.ndarray) -> np.ndarray:
        """Fit to all rows, and return each row's probabilities or values from a fit without its fold."""
        validate_estimator_options(self)
        return self._fit_predict_out_of_fold(*self._encode_training_set(X, y), folds)

    def _fit_model(self, X: np.ndarray, targets: EncodedTargets, groups: Any) -> None:
        self._fit_predict_out_of_fold(
            X, targets, assign_folds(targets.labels, groups, _INNER_FOLD_COUNT, self.random_state)
        )

    def _fit_predict_out_of_fold(self, X: np.ndarray, targets: EncodedTargets, folds: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _fit_out_of_fold(self, X: np.ndarray, targets: EncodedTargets, folds: np.ndarray) -> np.ndarray:
        """Fit to all rows, and return each row's scores from a fit without its fold."""
        raise NotImplementedError


class KernelClassifier(BaseClassifier, BaseOutOfFoldModel):
    """A classifier whose temperature is calibrated on its out-of-fold scores."""

    def _fit_predict_out_of_fold(self, X: np.ndarray, targets: EncodedTargets, folds: np.ndarray) -> np.ndarray:
        out_of_fold_scores = self._fit_out_of_fold(X, targets, folds).astype(float)
        self.sharpness_ = fit_inverse_temperature(out_of_fold_scores, targets.labels)
        return softmax(self.sharpness_ * out_of_fold_scores)


class KernelRegressor(BaseRegressor, BaseOutOfFoldModel):
    def _fit_predict_out_of_fold(self, X: np.ndarray, targets: EncodedTargets, folds: np.ndarray) -> np.ndarray:
        return self._unstandardize_scores(self._fit_out_of_fold(X, targets, folds).astype(float))


def build_fold_masks(folds: np.ndarray) -> list[np.ndarray]:
    return [folds == fold for fold in np.unique(folds)]
