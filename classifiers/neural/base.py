"""Gradient training shared by the BP and Elman networks."""

import math
from typing import Any

import numpy as np

from emovote.classifiers.base import BaseClassifier, BaseModel, BaseRegressor, EncodedTargets
from emovote.core.contracts import Count, NonNegative, Positive, Rate
from emovote.core.probability import softmax

Parameters = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]
_MIN_UPDATES = 150
_LABEL_SMOOTHING = 0.05


class BaseNetwork(BaseModel):
    """One tanh hidden layer and a linear output layer, trained by AdamW with linear learning rate decay.

    Input dropout and weight decay regularize it, so there is no validation set for early stopping.
    """

    def __init__(
        self,
        *,
        hidden: Count = 64,
        epochs: Count = 20,
        batch_size: Count = 128,
        learning_rate: Positive = 0.01,
        weight_decay: NonNegative = 0.3,
        dropout: Rate = 0.2,
        random_state: int | None = 0,
    ) -> None:
        self.hidden = hidden
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.dropout = dropout
        self.random_state = random_state

    def _get_parameter_shapes(self, input_count: int, output_count: int) -> Shapes:
        return {
            "input": (input_count, self.hidden),
            "hidden_bias": (self.hidden,),
            "output": (self.hidden, output_count),
            "output_bias": (output_count,),
        }

    def _compute_hidden_states(self, parameters: Parameters, X: np.ndarray) -> list[np.ndarray]:
        """The hidden layer at each step; the last one feeds the output."""
        raise NotImplementedError

    def _compute_hidden_gradients(
        self, parameters: Parameters, X: np.ndarray, states: list[np.ndarray], error: np.ndarray
    ) -> Parameters:
        """The gradients below the output layer, from the loss's gradient at the last hidden state."""
        raise NotImplementedError

    def _encode_targets(self, targets: EncodedTargets) -> np.ndarray:
        """Return the per-row targets that the loss compares with the scores."""
        raise NotImplementedError

    def _compute_output_gradient(self, scores: np.ndarray, y_true: np.ndarray) -> np.ndarray:
        """The gradient of a batch's loss at its scores."""
        raise NotImplementedError

    def compute_gradients(self, parameters: Parameters, X: np.ndarray, y_true: np.ndarray) -> Parameters:
        states = self._compute_hidden_states(parameters, X)
        # In this order the scores lie output by output in memory, where a softmax is faster.
        scores = (parameters["output"].T @ states[-1].T + parameters["output_bias"][:, None]).T
        error = self._compute_output_gradient(scores, y_true)
        hidden_gradients = self._compute_hidden_gradients(parameters, X, states, error @ parameters["output"].T)
        return {**hidden_gradients, "output": states[-1].T @ error, "output_bias": error.sum(0)}

    def _fit_model(self, X: np.ndarray, targets: EncodedTargets, groups: Any) -> None:
        rng = np.random.default_rng(self.random_state)
        columns = X.reshape(-1, X.shape[-1])
        # One scale for all columns keeps the order of importance that PCA gave them.
        self.mean_ = columns.mean(0)
        self.scale_ = float(np.sqrt(columns.var(0).mean())) or 1.0
        X, y_true = (X - self.mean_) / self.scale_, self._encode_targets(targets)
        flat, self.parameters_ = self._initialize_parameters(
            self._get_parameter_shapes(X.shape[-1], y_true.shape[1]), rng
        )
        optimizer = _AdamW(flat, self.weight_decay)
        batch_count = math.ceil(len(X) / self.batch_size)
        epochs = max(self.epochs, math.ceil(_MIN_UPDATES / batch_count))
        for epoch in range(epochs):
            for rows in np.array_split(rng.permutation(len(X)), batch_count):
                gradient = self._compute_batch_gradient(X[rows], y_true[rows], rng)
                optimizer.apply_gradient(gradient, self.learning_rate * (1 - epoch / epochs))

    def _compute_batch_gradient(self, batch: np.ndarray, y_true: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The gradient as one array, after dropping some of the inputs from `batch`."""
        dropout_mask = rng.random(batch.shape, np.float32) >= self.dropout
        batch *= dropout_mask / np.float32(1 - self.dropout)
        gradients = self.compute_gradients(self.parameters_, batch, y_true)
        return np.concatenate([gradients[name].ravel() for name in self.parameters_])

    def _initialize_parameters(self, shapes: Shapes, rng: np.random.Generator) -> tuple[np.ndarray, Parameters]:
        """All parameters are views of one array, so that an update is a few whole-array operations."""
        flat = np.empty(sum(map(math.prod, shapes.values())), np.float32)
        parameters, start = {}, 0
        for name, shape in shapes.items():
            is_bias = len(shape) == 1
            end = start + math.prod(shape)
            parameters[name] = flat[start:end].reshape(shape)
            parameters[name][:] = rng.normal(0, 0 if is_bias else 0.5 / np.sqrt(shape[0]), shape)
            start = end
        return flat, parameters

    def _compute_scores(self, X: np.ndarray) -> np.ndarray:
        state = self._compute_hidden_states(self.parameters_, (X - self.mean_) / self.scale_)[-1]
        return state @ self.parameters_["output"] + self.parameters_["output_bias"]


class NetworkRegressor(BaseRegressor, BaseNetwork):
    """Minimises half the squared error."""

    def _encode_targets(self, targets: EncodedTargets) -> np.ndarray:
        return targets.values

    def _compute_output_gradient(self, scores: np.ndarray, y_true: np.ndarray) -> np.ndarray:
        return (scores - y_true) / self.batch_size


class NetworkClassifier(BaseClassifier, BaseNetwork):
    """Minimises the cross-entropy, -sum(y_true * log(softmax(scores)))."""

    def _encode_targets(self, targets: EncodedTargets) -> np.ndarray:
        """Smoothed class indicators, each row scaled to its weight in a batch's loss."""
        class_count = len(self.classes_)
        smoothed = np.eye(class_count)[targets.labels] * (1 - _LABEL_SMOOTHING) + _LABEL_SMOOTHING / class_count
        return (smoothed * targets.weights[:, None] / self.batch_size).astype(np.float32)

    def _compute_output_gradient(self, scores: np.ndarray, y_true: np.ndarray) -> np.ndarray:
        return softmax(scores) * y_true.sum(1, keepdims=True) - y_true


class _AdamW:
    def __init__(self, values: np.ndarray, decay: float) -> None:
        self.values, self.decay, self.steps = values, decay, 0
        self.mean, self.square = np.zeros_like(values), np.zeros_like(values)

    def apply_gradient(self, gradient: np.ndarray, rate: float) -> None:
        self.steps += 1
        self.mean += 0.1 * (gradient - self.mean)
        self.square += 0.01 * (gradient * gradient - self.square)
        correction = (1 - 0.99**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        self.values *= 1 - rate * self.decay
        self.values -= rate * correction * self.mean / (np.sqrt(self.square) + 1e-8)
