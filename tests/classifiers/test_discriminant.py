import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from emovote.classifiers import DiscriminantClassifier


def generate_corpus(class_counts, offset=0.0, seed=0):
    """Column 0 separates the two classes by 2 standard deviations. Column 1 has the corpus-specific `offset`."""
    labels = np.repeat([0, 1], class_counts)
    return np.random.default_rng(seed).normal(size=(len(labels), 2)) + np.c_[2 * labels, 0 * labels + offset], labels


def concatenate_corpora(*corpora):
    groups = [np.full(len(labels), index) for index, (_, labels) in enumerate(corpora)]
    return *map(np.concatenate, zip(*corpora, strict=True)), np.concatenate(groups)


def test_matches_scikit_learn_without_groups_or_shrinkage():
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    X = (rng.normal(size=(300, 5)) + np.eye(5)[labels]) @ rng.normal(size=(5, 5))
    expected = LinearDiscriminantAnalysis().fit(X, labels).predict(X)
    assert np.array_equal(DiscriminantClassifier(alpha=1e-9).fit(X, labels).predict(X), expected)


def test_corpus_offset_is_not_confounded_with_its_majority_class():
    X, labels, groups = concatenate_corpora(generate_corpus([900, 100]), generate_corpus([100, 900], offset=4, seed=1))
    X_test, y_test = generate_corpus([500, 500], offset=8, seed=2)
    assert (
        DiscriminantClassifier(alpha=0.01).fit(X, labels, groups).score(X_test, y_test) > 0.78
    )  # the Bayes accuracy is 0.84
    assert DiscriminantClassifier(alpha=0.01).fit(X, labels).score(X_test, y_test) < 0.65


def test_single_class_group_affects_the_covariance_but_not_the_means():
    X, labels = generate_corpus([500, 500])
    X[:, 1] += 2 * labels
    X_neutral, y_neutral = generate_corpus([500, 0], offset=50, seed=1)
    X_neutral[:, 1] *= 10
    model = DiscriminantClassifier(alpha=1e-6).fit(*concatenate_corpora((X, labels), (X_neutral, y_neutral)))
    assert model.predict([[0.7, 1], [1.3, 1], [0, 5]]).tolist() == [0, 1, 0]


def test_confidence_is_calibrated_on_left_out_corpora():
    def compute_confidence(shifts):
        X, labels, groups = concatenate_corpora(*(generate_corpus([300, 300], seed=seed) for seed in range(3)))
        X[:, 0] += np.array(shifts)[groups]
        return DiscriminantClassifier().fit(X, labels, groups).predict_proba([[2, 0]])[0, 1]

    assert compute_confidence([0, 0, 0]) == pytest.approx(1 / (1 + np.exp(-2)), abs=0.03)
    assert compute_confidence([-1.5, 0, 1.5]) < 0.75


def test_speakers_with_one_class_each_are_pooled():
    X, labels = generate_corpus([100, 100])
    assert DiscriminantClassifier().fit(X, labels, groups=np.arange(200) // 10).score(X, labels) > 0.75
