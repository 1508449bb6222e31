import numpy as np
import pytest
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVR, LinearSVR
from sklearn.utils.estimator_checks import parametrize_with_checks

from emovote import classifiers
from emovote.classifiers import (
    BPRegressor,
    DiscriminantRegressor,
    ElmanRegressor,
    PNNRegressor,
    RBFRegressor,
    RidgeRegressor,
    SVMClassifier,
    SVMRegressor,
)
from emovote.core.storage.state import get_state, read_state, set_state, write_state

KERNEL_REGRESSORS = [PNNRegressor, RBFRegressor, RidgeRegressor, SVMRegressor]
REGRESSORS = [
    type(getattr(classifiers, name)().as_regressor()) for name in classifiers.__all__ if name.endswith("Classifier")
]


@pytest.fixture
def regression_data():
    """X, two targets with different scales, and the unit of gamma, 1 / D²."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(90, 5))
    Y = (X[:, :2] + 0.3 * rng.normal(size=(90, 2))) * [1, 20] + [3, 500]
    return X, Y, 1 / (2 * X.var(0).sum())


def standardize_targets(Y, reference):
    return (Y - reference.mean(0)) / reference.std(0)


@parametrize_with_checks([estimator_class() for estimator_class in REGRESSORS])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_as_regressor_copies_the_parameters():
    classifier = SVMClassifier(kernel="linear", C=7, random_state=3)
    assert type(classifier.as_regressor()) is SVMRegressor
    assert classifier.as_regressor().get_params() == classifier.get_params()


@pytest.mark.parametrize("estimator_class", REGRESSORS)
@pytest.mark.parametrize("targets", [0, [0], [0, 1]])
def test_regressor_preserves_the_target_shape_and_serializes(estimator_class, targets, regression_data, tmp_path):
    X, Y, _ = regression_data
    regressor = estimator_class().fit(X, Y[:, targets], groups=np.arange(90) // 10)
    write_state(tmp_path / "state", get_state(regressor), kind="test", version=1)
    restored = set_state(clone(regressor), read_state(tmp_path / "state", kind="test", version=1))
    assert regressor.predict(X).shape == Y[:, targets].shape
    assert np.array_equal(restored.predict(X), regressor.predict(X))


@pytest.mark.parametrize("estimator_class", REGRESSORS)
def test_predictions_are_equivariant_to_target_scale_and_preserve_a_constant(estimator_class, regression_data):
    X, Y, _ = regression_data
    Y[:, 1] = 4
    small, large = estimator_class().fit(X, Y).predict(X), estimator_class().fit(X, 1e6 + 100 * Y).predict(X)
    np.testing.assert_allclose((large - 1e6) / 100, small, atol=0.01)
    assert (small[:, 1] == 4).all()


@pytest.mark.parametrize(
    "regressor",
    [
        *(estimator_class(dropout=0, epochs=60) for estimator_class in (BPRegressor, ElmanRegressor)),
        *(
            estimator_class(max_centers=max_centers)
            for estimator_class in KERNEL_REGRESSORS
            for max_centers in (600, 100)
        ),
    ],
    ids=repr,
)
def test_learns_a_nonlinear_function(regressor):
    X = np.random.default_rng(0).uniform(-1, 1, (900, 2))
    y = np.square(X).sum(1)
    assert regressor.fit(X[:600], y[:600]).score(X[600:], y[600:]) > 0.85


def test_general_regression_network_matches_hand_computed_values():
    """D² is 4/3, so with gamma = 4/3 ln 2 a center at distance d has the weight 2 ** -d²."""
    network = PNNRegressor(gamma=4 / 3 * np.log(2)).fit([[0], [1], [2]], [0, 10, 50])
    assert network.predict([[0], [1]]) == pytest.approx([(10 / 2 + 50 / 16) / (1 + 1 / 2 + 1 / 16), (10 + 50 / 2) / 2])


def test_ridge_out_of_fold_predictions_match_refitting(regression_data):
    X, Y, gamma_unit = regression_data
    ridge, folds = RidgeRegressor(gamma=0.5, alpha=0.1, keep_rows=True), np.arange(90) // 30
    out_of_fold, kernel = ridge.fit_held_out(X, Y, folds), rbf_kernel(X, gamma=0.5 * gamma_unit) + 1
    for rows, actual in ((folds >= 0, ridge.predict(X[:30])), (folds > 0, out_of_fold[:30])):
        reference = KernelRidge(0.1, kernel="precomputed").fit(kernel[rows][:, rows], standardize_targets(Y, Y)[rows])
        np.testing.assert_allclose(standardize_targets(actual, Y), reference.predict(kernel[:30, rows]), atol=2e-3)


def test_exact_and_large_scale_svm_match_scikit_learn(regression_data):
    X, Y, gamma_unit = regression_data
    y = standardize_targets(Y, Y)[:, 0]
    np.testing.assert_allclose(
        SVMRegressor().fit(X, y).predict(X), SVR(C=3, gamma=gamma_unit).fit(X, y).predict(X), atol=5e-3
    )
    scaled = (X - X.mean(0)) * gamma_unit**0.5
    reference = LinearSVR(C=3 / 2, epsilon=0.1, loss="squared_epsilon_insensitive", dual=False, intercept_scaling=100)
    estimator = SVMRegressor(kernel="linear", max_centers=89).fit(X, y)
    np.testing.assert_allclose(estimator.predict(X), reference.fit(scaled, y).predict(scaled), atol=0.02)


@pytest.mark.parametrize("center_count", [200, 40])
@pytest.mark.parametrize("estimator_class", KERNEL_REGRESSORS)
def test_out_of_fold_predictions_have_no_target_leakage(estimator_class, center_count):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 60)), rng.normal(size=200)
    assert np.corrcoef(estimator_class(max_centers=center_count).fit_held_out(X, y, np.arange(200) % 4), y)[0, 1] < 0.2


@pytest.mark.parametrize("groups", [None, np.arange(90)])
def test_discriminant_equals_ridge_without_usable_groups(groups, regression_data):
    X, Y, _ = regression_data
    reference = Ridge(0.5 * X.var(0).mean() * len(X)).fit(X, Y)
    np.testing.assert_allclose(
        DiscriminantRegressor(alpha=0.5).fit(X, Y, groups).predict(X), reference.predict(X), 1e-4
    )


def test_corpus_offset_is_not_confounded_with_its_mean_target():
    rng, groups = np.random.default_rng(0), np.arange(1000) % 2
    y = rng.normal(size=1000) + 2 * groups
    X = np.c_[y, 6 * groups] + rng.normal(size=(1000, 2))
    X_test = [[1, 3], [1, 13]]
    assert np.ptp(DiscriminantRegressor(alpha=0.01).fit(X, y, groups).predict(X_test)) < 0.5
    assert np.ptp(DiscriminantRegressor(alpha=0.01).fit(X, y).predict(X_test)) > 1
