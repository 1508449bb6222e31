"""The Elman recurrent network (Elman 1990), trained by back-propagation through time."""

import numpy as np

from emovote.classifiers.neural.base import BaseNetwork, NetworkClassifier, NetworkRegressor, Parameters, Shapes
from emovote.core.contracts import Count, NonNegative, Positive, Rate


class _BaseElman(BaseNetwork):
    """h(t) = tanh(x(t) W + h(t-1) U + b), with the output layer on the last step."""

    _accepts_sequences = True

    def __init__(
        self,
        *,
        steps: Count = 3,
        hidden: Count = 48,
        epochs: Count = 20,
        batch_size: Count = 128,
        learning_rate: Positive = 0.01,
        weight_decay: NonNegative = 0.3,
        dropout: Rate = 0.2,
        random_state: int | None = 0,
    ) -> None:
        super().__init__(
            hidden=hidden,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            dropout=dropout,
            random_state=random_state,
        )
        self.steps = steps

    def _get_parameter_shapes(self, input_count: int, output_count: int) -> Shapes:
        return {**super()._get_parameter_shapes(input_count, output_count), "context": (self.hidden, self.hidden)}

    def _compute_hidden_states(self, parameters: Parameters, X: np.ndarray) -> list[np.ndarray]:
        input_term = X @ parameters["input"] + parameters["hidden_bias"]
        input_terms = [input_term] * self.steps if X.ndim == 2 else list(input_term.swapaxes(0, 1))
        states = [np.tanh(input_terms[0])]
        for input_term in input_terms[1:]:
            states.append(np.tanh(input_term + states[-1] @ parameters["context"]))
        return states

    def _compute_hidden_gradients(
        self, parameters: Parameters, X: np.ndarray, states: list[np.ndarray], error: np.ndarray
    ) -> Parameters:
        context_gradient = np.zeros_like(parameters["context"])
        errors = [error * (1 - states[-1] ** 2)]  # before the tanh, from the last step back
        for state in reversed(states[:-1]):
            context_gradient += state.T @ errors[-1]
            errors.append(errors[-1] @ parameters["context"].T * (1 - state**2))
        is_static = X.ndim == 2  # the same input at every step
        input_term = sum(errors[1:], errors[0]) if is_static else np.stack(errors[::-1], 1).reshape(-1, self.hidden)
        return {
            "input": X.reshape(len(input_term), -1).T @ input_term,
            "hidden_bias": input_term.sum(0),
            "context": context_gradient,
        }


class ElmanRegressor(_BaseElman, NetworkRegressor):
    """An Elman network with one linear output per target. The parameters are those of `ElmanClassifier`."""

    stored_attributes = ("target_mean_", "target_deviation_", "mean_", "scale_", "parameters_")


class ElmanClassifier(_BaseElman, NetworkClassifier):
    """An Elman network with a softmax output. It also accepts sequences, of shape (n_samples, n_steps, n_features).

    Parameters
    ----------
    steps : int, default=3
        The number of steps for which a static vector is presented. With 1, the recurrent weights have no effect.
    hidden : int, default=48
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
    _regressor_class = ElmanRegressor
