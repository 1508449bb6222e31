"""The back-propagation network."""

import numpy as np

from emovote.classifiers.neural.base import BaseNetwork, NetworkClassifier, NetworkRegressor, Parameters


class _BaseBP(BaseNetwork):
    """A multilayer perceptron: h = tanh(x W + b)."""

    def _compute_hidden_states(self, parameters: Parameters, X: np.ndarray) -> list[np.ndarray]:
        return [np.tanh(X @ parameters["input"] + parameters["hidden_bias"])]

    def _compute_hidden_gradients(
        self, parameters: Parameters, X: np.ndarray, states: list[np.ndarray], error: np.ndarray
    ) -> Parameters:
        error = error * (1 - states[0] ** 2)
        return {"input": X.T @ error, "hidden_bias": error.sum(0)}


class BPRegressor(_BaseBP, NetworkRegressor):
    """A multilayer perceptron with one linear output per target. The parameters are those of `BPClassifier`."""

    stored_attributes = ("target_mean_", "target_deviation_", "mean_", "scale_", "parameters_")


class BPClassifier(_BaseBP, NetworkClassifier):
    """A back-propagation network: a multilayer perceptron with one tanh hidden layer and a softmax output.

    Parameters
    ----------
    hidden : int, default=64
        The number of hidden units.
    epochs : int, default=20
        The number of passes over the training set. A small set gets more, to reach 150 updates.
    batch_size : int, default=128
    learning_rate : float, default=0.01
        The initial AdamW learning rate, which decays linearly.
    weight_decay : float, default=0.3
    dropout : float, default=0.2
        The dropout rate of the inputs.
    random_state : int or None, default=0
    """

    stored_attributes = ("classes_", "mean_", "scale_", "parameters_")
    _regressor_class = BPRegressor
