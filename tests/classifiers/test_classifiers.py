import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax
from sklearn.datasets import make_circles, make_classification
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics import recall_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import KernelDensity
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from emovote.classifiers import (
    BPClassifier,
    ElmanClassifier,
    PNNClassifier,
    RBFClassifier,
    RidgeClassifier,
    SVMClassifier,
)

KERNEL_CLASSIFIERS = [PNNClassifier, RBFClassifier, RidgeClassifier, SVMClassifier]
CLASSIFIERS = [BPClassifier, ElmanClassifier, *KERNEL_CLASSIFIERS]


@pytest.fixture
def blobs():
    rng = np.random.default_rng(0)
    labels = np.arange(90) % 3
    X = rng.normal(size=(90, 5)) + 1.5 * np.eye(5)[labels]
    return X, labels, 1 / (2 * X.var(0).sum())  # the last is the unit of gamma, 1 / D²


@parametrize_with_checks(
    [
        *(estimator_class() for estimator_class in CLASSIFIERS),
        SVMClassifier(kernel="linear"),
        RidgeClassifier(max_centers=20),
    ]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator_class", CLASSIFIERS)
def test_learns_a_nonlinear_boundary(estimator_class):
    X, y = make_circles(1200, noise=0.08, factor=0.3, random_state=0)
    options = {} if estimator_class in KERNEL_CLASSIFIERS else {"dropout": 0, "epochs": 60}
    assert estimator_class(**options).fit(X[:900], y[:900]).score(X[900:], y[900:]) > 0.95


@pytest.mark.parametrize("estimator_class", CLASSIFIERS)
def test_classes_are_weighted_equally_despite_imbalance(estimator_class):
    y = (np.arange(2000) % 10 == 0).astype(int)
    X = np.random.default_rng(0).normal(size=(2000, 2)) + 1.2 * y[:, None]
    assert recall_score(y[1000:], estimator_class().fit(X[:1000], y[:1000]).predict(X[1000:])) > 0.65


@pytest.mark.parametrize(
    ("network", "shape"),
    [(BPClassifier(hidden=4), (6, 3)), *((ElmanClassifier(hidden=4), shape) for shape in [(6, 3), (6, 5, 3)])],
)
def test_gradients_match_finite_differences(network, shape):
    rng = np.random.default_rng(0)
    X, labels = rng.normal(size=shape), np.arange(6) % 3
    network.fit(X, labels)
    network.mean_, network.scale_ = 0, 1
    network.parameters_ = {name: rng.normal(size=values.shape) for name, values in network.parameters_.items()}
    targets = np.eye(3)[labels] * rng.uniform(0.5, 2, (6, 1))
    for name, gradient in network.compute_gradients(network.parameters_, X, targets).items():
        assert np.abs(gradient).max() > 1e-3
        for index in np.ndindex(gradient.shape):
            losses = []
            for step in (1e-6, -2e-6, 1e-6):
                network.parameters_[name][index] += step
                losses.append(-(targets * np.log(network.predict_proba(X))).sum())
            assert gradient[index] == pytest.approx((losses[0] - losses[1]) / 2e-6, abs=1e-5)


def test_elman_uses_the_first_step_of_a_sequence():
    X = np.random.default_rng(0).normal(size=(900, 4, 2))
    y = X[:, 0, 0] > 0
    network = ElmanClassifier(dropout=0).fit(X[:700], y[:700])
    assert network.score(X[700:], y[700:]) > 0.9
    network.parameters_["context"] *= 0
    assert network.score(X[700:], y[700:]) < 0.65


def test_pnn_is_a_parzen_estimate(blobs):
    X, y, gamma_unit = blobs
    pnn = PNNClassifier(gamma=4).fit(X, y)
    densities = np.array(
        [
            KernelDensity(bandwidth=(8 * gamma_unit) ** -0.5).fit(X[y == label]).score_samples(X + 0.1)
            for label in range(3)
        ]
    )
    np.testing.assert_allclose(pnn.predict_proba(X + 0.1), softmax(pnn.sharpness_ * densities.T, 1), atol=1e-4)
    assert logsumexp(np.log(pnn.predict_proba(X[:1] + 1e3))) == pytest.approx(
        0
    )  # no underflow far from the training set


def test_ridge_out_of_fold_scores_match_refitting(blobs):
    X, y, gamma_unit = blobs
    ridge, folds = RidgeClassifier(gamma=0.5, alpha=0.1, keep_rows=True), np.arange(90) // 30
    out_of_fold, kernel = ridge.fit_held_out(X, y, folds), rbf_kernel(X, gamma=0.5 * gamma_unit) + 1
    for rows, probabilities in ((folds >= 0, ridge.predict_proba(X)[:30]), (folds > 0, out_of_fold[:30])):
        reference = KernelRidge(0.1, kernel="precomputed").fit(kernel[rows][:, rows], np.eye(3)[y[rows]] - 1 / 3)
        np.testing.assert_allclose(
            probabilities, softmax(ridge.sharpness_ * reference.predict(kernel[:30, rows]), 1), atol=1e-3
        )


def test_svm_matches_scikit_learn(blobs):
    X, y, gamma_unit = blobs
    svm = SVMClassifier(gamma=1, C=3).fit(X, y)
    scores = np.column_stack([SVC(C=3, gamma=gamma_unit).fit(X, y == label).decision_function(X) for label in range(3)])
    np.testing.assert_allclose(svm.predict_proba(X), softmax(svm.sharpness_ * scores, 1), atol=5e-3)


@pytest.mark.parametrize("estimator_class", [RidgeClassifier, SVMClassifier])
def test_large_scale_solvers_match_scikit_learn_in_and_out_of_fold(estimator_class, blobs, monkeypatch):
    monkeypatch.setattr("emovote.classifiers.kernel.solvers.BLOCK_ROWS", 16)
    (X, y, _), folds = blobs, np.arange(90) // 30
    estimator = estimator_class(kernel="linear", max_centers=20)
    out_of_fold, scaled = estimator.fit_held_out(X, y, folds), (X - estimator.mean_) / estimator.scale_
    for rows, probabilities in ((folds >= 0, estimator.predict_proba(X)[:30]), (folds > 0, out_of_fold[:30])):
        if estimator_class is SVMClassifier:  # LIBLINEAR does not halve the loss, and penalizes the intercept
            reference = LinearSVC(C=estimator.C / 2, intercept_scaling=100, tol=1e-8).fit(scaled[rows], y[rows])
            scores = reference.decision_function(scaled[:30])
        else:  # each fold uses the intercept computed from all rows
            centered = scaled - scaled.mean(0)
            reference = Ridge(estimator.alpha, fit_intercept=False).fit(centered[rows], np.eye(3)[y[rows]] - 1 / 3)
            scores = reference.predict(centered[:30])
        np.testing.assert_allclose(probabilities, softmax(estimator.sharpness_ * scores, 1), atol=0.01)


@pytest.mark.parametrize(("row_count", "center_count"), [(60, 60), (61, 25)])
def test_ridge_switches_to_nystrom_above_the_row_limit(row_count, center_count, blobs, monkeypatch):
    monkeypatch.setattr("emovote.classifiers.kernel.ridge.EXACT_ROWS", 60)
    monkeypatch.setattr("emovote.classifiers.kernel.ridge.NYSTROM_CENTERS", 25)
    X, y, _ = blobs
    assert len(RidgeClassifier(keep_rows=True).fit(X[:row_count], y[:row_count]).centers_) == center_count


def test_condensed_pnn_center_is_the_mean_of_one_class_in_one_fold(blobs):
    (X, y, _), folds = blobs, np.arange(90) // 45
    pnn = PNNClassifier(max_centers=6)
    pnn.fit_held_out(X, y, folds)
    means = [X[(folds == fold) & (y == label)].mean(0) for fold in range(2) for label in range(3)]
    np.testing.assert_allclose(pnn.centers_ * pnn.scale_ + pnn.mean_, means, atol=1e-5)
    assert (pnn.center_labels_.tolist(), pnn.center_counts_.tolist()) == ([0, 1, 2, 0, 1, 2], [15] * 6)


@pytest.mark.parametrize("unit_length", [False, True])
def test_condensing_duplicate_rows_preserves_the_density(blobs, unit_length):
    """Each class has one distinct row per fold, repeated 2 times in fold 0 and 8 times in fold 1."""
    X, y, _ = blobs
    rows = np.repeat(np.arange(6), [2, 2, 2, 8, 8, 8])
    exact, condensed = (
        PNNClassifier(gamma=2, unit_length=unit_length, max_centers=max_centers) for max_centers in (30, 6)
    )
    for pnn in (exact, condensed):
        pnn.fit_held_out(X[rows], y[rows], rows // 3)
        pnn.gamma_, pnn.sharpness_ = (
            2 if unit_length else pnn.scale_**2 / 5,
            1,
        )  # equal kernel widths despite different scale_
    assert len(condensed.centers_) == 6
    np.testing.assert_allclose(condensed.predict_proba(X), exact.predict_proba(X), atol=1e-4)


@settings(max_examples=150)
@given(
    estimator_class=st.sampled_from(KERNEL_CLASSIFIERS),
    row_count=st.integers(4, 300),
    distinct_count=st.sampled_from([1, 2, 5, 300]),
    column_count=st.sampled_from([1, 3, 100]),
    gamma=st.sampled_from([1e-4, 0.5, 50]),
    center_count=st.sampled_from([10, 300]),
)
def test_solvers_handle_duplicate_rows_without_regularization(
    estimator_class, row_count, distinct_count, column_count, gamma, center_count
):
    X = np.random.default_rng(0).normal(size=(distinct_count, column_count))[np.arange(row_count) % distinct_count]
    options = {"alpha": 1e-12} if estimator_class in (RBFClassifier, RidgeClassifier) else {}
    estimator = estimator_class(gamma=gamma, max_centers=center_count, **options)
    out_of_fold = estimator.fit_held_out(X, np.arange(row_count) % 2, np.arange(row_count) // 2 % 4)
    np.testing.assert_allclose(np.concatenate([out_of_fold, estimator.predict_proba(X)]).sum(1), 1)


@pytest.mark.parametrize("center_count", [200, 40])
@pytest.mark.parametrize("estimator_class", KERNEL_CLASSIFIERS)
def test_out_of_fold_scores_have_no_label_leakage(estimator_class, center_count):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 60)), rng.integers(2, size=200)
    assert (
        np.mean(estimator_class(max_centers=center_count).fit_held_out(X, y, np.arange(200) % 4).argmax(1) == y) < 0.6
    )


@pytest.mark.parametrize(
    ("estimator_class", "options"),
    [
        *((estimator_class, {}) for estimator_class in KERNEL_CLASSIFIERS),
        *((estimator_class, {"kernel": "linear"}) for estimator_class in KERNEL_CLASSIFIERS[2:]),
    ],
)
def test_approximate_models_respect_max_centers_and_are_nearly_as_accurate(estimator_class, options):
    X, y = make_classification(
        1300, 10, n_informative=5, n_classes=3, n_clusters_per_class=1, class_sep=1.5, random_state=0
    )
    exact, bounded = (
        estimator_class(max_centers=max_centers, **options).fit(X[:800], y[:800]) for max_centers in (800, 250)
    )
    assert len(getattr(bounded, "centers_", [])) <= 250
    assert bounded.score(X[800:], y[800:]) > exact.score(X[800:], y[800:]) - 0.03
