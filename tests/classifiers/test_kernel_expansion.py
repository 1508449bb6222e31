"""Ridge is stored as a kernel expansion that contains no training row."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics.pairwise import rbf_kernel

from emovote.classifiers import RidgeClassifier, RidgeRegressor
from emovote.classifiers.kernel.expansion import KernelExpansion
from emovote.classifiers.kernel.ridge import solve_by_folds
from emovote.core.storage.state import get_state, set_state, write_state


def generate_features(row_count, column_count, seed=0):
    """Return features with a decaying spectrum, and labels that depend on the product of the first two factors."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(row_count, column_count)) / np.arange(1, column_count + 1) ** 0.7
    rotation = np.linalg.qr(rng.normal(size=(column_count, column_count)))[0]
    return factors @ rotation, (factors[:, 0] * factors[:, 1] > 0) + 2 * (factors[:, 2] > 0)


@pytest.mark.parametrize(("column_count", "gamma"), [(2, 0.5), (2, 4), (10, 1), (400, 1)])
def test_kernel_expansion_approximates_the_sum_of_gaussians(column_count, gamma):
    X, _ = generate_features(700, max(column_count, 3))
    X = X[:, :column_count] / np.sqrt(2 * X[:, :column_count].var(0).sum())
    coefficients = np.random.default_rng(0).normal(size=(600, 3))
    expected = rbf_kernel(X[600:], X[:600], gamma) @ coefficients
    errors = KernelExpansion.from_solution(X[:600], coefficients, gamma, 0).compute_scores(X[600:], gamma) - expected
    assert errors.std() < 0.05 * expected.std(0).mean()


@pytest.mark.parametrize("max_centers", [None, 400])
def test_compact_ridge_agrees_with_exact_ridge(max_centers):
    X, y = generate_features(1200, 300)
    compact, exact = (RidgeClassifier(max_centers=max_centers, keep_rows=keep_rows) for keep_rows in (False, True))
    agreement = compact.fit(X[:800], y[:800]).predict(X[800:]) == exact.fit(X[:800], y[:800]).predict(X[800:])
    assert agreement.mean() > 0.92
    assert compact.score(X[800:], y[800:]) > 0.65  # a linear classifier scores at most 0.5


@pytest.mark.parametrize("ridge", [RidgeClassifier(), RidgeRegressor(), RidgeClassifier(kernel="linear")], ids=repr)
def test_training_rows_cannot_be_reconstructed_from_the_state(ridge, tmp_path):
    """The least-squares reconstruction of each row from all stored vectors has a large error."""
    X = np.random.default_rng(0).normal(size=(120, 1000)).astype(np.float32)
    state = get_state(ridge.fit(X, np.arange(120) % 4))
    arrays = [value for value in (state | (state["summary_"] or {})).values() if 1000 in np.shape(value)]
    vectors = np.vstack([np.moveaxis(array, array.shape.index(1000), -1) for array in arrays]).astype(float)
    reconstructed = X @ np.linalg.pinv(vectors) @ vectors
    assert np.square(X - reconstructed).mean(1).min() > 0.4
    write_state(tmp_path / "state", state, kind="test", version=1)
    assert (tmp_path / "state").stat().st_size < X.nbytes / 5


def test_state_without_a_kernel_expansion_gives_the_same_predictions():
    X, y = generate_features(100, 20)
    exact = RidgeClassifier(keep_rows=True).fit(X, y)
    old_state = {name: value for name, value in get_state(exact).items() if name != "summary_"}
    assert np.array_equal(set_state(RidgeClassifier(), old_state).predict_proba(X), exact.predict_proba(X))


def test_outlier_is_scored_by_the_intercepts():
    X, y = generate_features(100, 5)
    compact, exact = (RidgeClassifier(keep_rows=keep_rows).fit(X, y) for keep_rows in (False, True))
    np.testing.assert_allclose(compact.predict_proba(X[:3] * 1e6), exact.predict_proba(X[:3] * 1e6))


@settings(max_examples=40)
@given(st.lists(st.integers(1, 6), min_size=2, max_size=9))
def test_block_elimination_matches_refitting_without_each_fold(fold_sizes):
    rng, folds = np.random.default_rng(0), np.repeat(np.arange(len(fold_sizes)), fold_sizes)
    system = rbf_kernel(rng.normal(size=(len(folds), 3))) + 0.1 * np.eye(len(folds))
    values = rng.normal(size=(len(folds), 2))
    coefficients, residuals = solve_by_folds(system, values, fold_sizes)
    np.testing.assert_allclose(system @ coefficients, values, atol=1e-9)
    for fold in range(len(fold_sizes)):
        is_validation, is_training = folds == fold, folds != fold
        predicted = system[is_validation][:, is_training] @ np.linalg.solve(
            system[is_training][:, is_training], values[is_training]
        )
        np.testing.assert_allclose(residuals[is_validation], values[is_validation] - predicted, atol=1e-9)


def test_narrow_kernel_falls_back_to_the_exact_model():
    X, y = generate_features(200, 20)
    default, exact = (
        RidgeClassifier(gamma=8, keep_rows=keep_rows).fit(X[:150], y[:150]) for keep_rows in (False, True)
    )
    assert np.array_equal(default.predict_proba(X[150:]), exact.predict_proba(X[150:]))
