from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from emovote import EmovoteError, fusion
from emovote.core.storage.state import get_state, set_state
from emovote.fusion import RULE_NAMES, Fusion, FusionClassifier, engine, find_best_subsets, fuse_windows, sign_vote
from emovote.fusion.base import BaseRule
from emovote.fusion.rules import RULES

# Three voters on one utterance, on which the rules disagree.
EXAMPLE_VOTES = np.array([[[0.1, 0.1, 0.8]], [[0.5, 0.4, 0.1]], [[0.5, 0.45, 0.05]]])


def simulate_votes(signal_strengths, row_count=300, class_count=4, seed=0):
    rng, labels = np.random.default_rng(seed), np.arange(row_count) % class_count
    scores = rng.normal(size=(len(signal_strengths), row_count, class_count)) + np.multiply.outer(
        signal_strengths, np.eye(class_count)[labels]
    )
    return softmax(scores, 2), labels


@pytest.mark.parametrize("weights", [(1, 1, 1, 1), (1, 2, 3, 4), (0.3, 0.1, 0.2, 0.6), (0, 1, 1, 0)])
def test_sign_vote_matches_exact_arithmetic_on_every_pattern_of_four_voters(weights):
    patterns = list(product(range(5), repeat=4))
    fused = sign_vote(np.eye(5)[np.array(patterns).T], weights)
    exact_weights = [Fraction(str(weight)) for weight in weights]
    for pattern, probabilities in zip(patterns, fused, strict=True):
        totals = [
            sum(weight for weight, label in zip(exact_weights, pattern, strict=True) if label == class_index)
            for class_index in range(5)
        ]
        assert probabilities.argmax() == next(label for label in pattern if totals[label] == max(totals))
        assert probabilities == pytest.approx([float(total / sum(exact_weights)) for total in totals], abs=1e-8)


def test_tie_is_broken_by_the_best_out_of_fold_voter():
    votes, labels = simulate_votes([0.5, 3])
    tied_votes = np.eye(4)[[[0], [3]]]
    assert Fusion().fit(votes, labels).predict_proba(tied_votes).argmax() == 3
    assert Fusion(ties="listed").fit(votes, labels).predict_proba(tied_votes).argmax() == 0


def test_voters_are_ranked_by_uar_or_by_accuracy():
    labels = np.array([0, 0, 0, 0, 1])
    votes = np.eye(2)[[[0, 0, 0, 0, 0], [0, 0, 1, 1, 1]]]  # UARs of 50 and 75, but accuracies of 80 and 60
    assert Fusion().fit(votes, labels).order_.tolist() == [1, 0]
    assert Fusion(rank_by="accuracy").fit(votes[::-1], labels).order_.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("sign", [2, 0, 1]),
        ("sum", [1.1, 0.95, 0.95]),
        ("product", np.cbrt([0.025, 0.018, 0.004])),
        ("borda", [4.5, 2.5, 2]),
        ("max", [0.5, 0.45, 0.8]),
        ("median", [0.5, 0.4, 0.1]),
    ],
)
def test_rules_match_hand_computed_values(rule, expected):
    assert RULES[rule](EXAMPLE_VOTES)[0] == pytest.approx(np.divide(expected, np.sum(expected)))


def test_weights_match_hand_computed_values():
    labels = np.arange(12) % 3
    votes = np.eye(3)[
        [np.where(np.arange(12) < correct_count, labels, (labels + 1) % 3) for correct_count in (9, 6, 3)]
    ]
    assert fusion.compute_accuracy_weights(votes, labels) == pytest.approx([0.75, 0.5, 0.25])
    assert fusion.compute_log_odds_weights(votes, labels) == pytest.approx([np.log(6), np.log(2), 0], abs=2e-3)


@pytest.mark.parametrize("options", [{"rule": "logistic"}, {"rule": "greedy"}, {"rule": "sum", "weights": "fitted"}])
def test_trained_rules_ignore_a_chance_level_voter(options):
    weights = Fusion(**options).fit(*simulate_votes([2, 0, 2], 2000)).weights_
    assert weights[1] < 0.1 * weights[[0, 2]].min()


def test_logistic_fusion_reaches_the_optimum_and_is_calibrated():
    votes, labels = simulate_votes([1, 1.5, 0.5], 4000)

    def compute_loss(parameters):
        scores = log_softmax(np.tensordot(parameters[:3], np.log(votes), 1) + parameters[3:], 1)
        return (
            -scores[np.arange(4000), labels].sum() + np.full(7, 10) @ (parameters - np.repeat([1 / 3, 0], [3, 4])) ** 2
        )

    fitted = Fusion("logistic").fit(votes, labels)
    assert np.r_[fitted.weights_, fitted.offsets_] == pytest.approx(minimize(compute_loss, np.zeros(7)).x, abs=1e-3)
    assert fitted.weights_ == pytest.approx([1, 1.5, 0.5], abs=0.15)  # the true log-likelihood ratios


def test_prior_weights_dominate_small_samples_only():
    """The voters are equally accurate, but the prior weights are 9 to 1."""
    small_sample_fusion, large_sample_fusion = (
        Fusion("logistic", weights=[9, 1]).fit(*simulate_votes([1, 1], row_count)) for row_count in (100, 40_000)
    )
    assert small_sample_fusion.weights_[0] / small_sample_fusion.weights_[1] > 5
    assert large_sample_fusion.weights_ == pytest.approx([1, 1], abs=0.1)


def test_prior_weights_are_scale_invariant_and_preserve_calibration():
    votes, labels = simulate_votes([1.5, 0.5, 0.5], 300)
    fitted = Fusion("logistic", weights=[3, 1, 1]).fit(votes, labels)
    assert fitted.weights_ == pytest.approx([1.5, 0.5, 0.5], rel=0.2)
    assert Fusion("logistic", weights=[0.6, 0.2, 0.2]).fit(votes, labels).weights_ == pytest.approx(fitted.weights_)


@pytest.mark.parametrize(("rule", "weights"), [("logistic", "accuracy"), ("greedy", [1, 2]), ("max", [1, 2])])
def test_weights_unsupported_by_the_rule_are_rejected(rule, weights):
    with pytest.raises(EmovoteError, match=r"takes no weights|only as numbers"):
        Fusion(rule, weights=weights)


@pytest.mark.parametrize("rule", RULE_NAMES)
def test_every_rule_is_calibrated_without_changing_its_decision(rule):
    fitted = Fusion(rule).fit(*simulate_votes([1, 1, 1, 1], 2000))
    votes, labels = simulate_votes([1, 1, 1, 1], 2000, seed=1)
    probabilities = fitted.predict_proba(votes)
    assert np.array_equal(probabilities.argmax(1), fitted.predict(votes))
    assert probabilities.max(1).mean() == pytest.approx(np.mean(probabilities.argmax(1) == labels), abs=0.04)


@given(st.sampled_from(list(RULES)), st.integers(1, 6), st.integers(2, 6), st.integers(0, 2**32 - 1))
def test_untied_decisions_are_invariant_to_voter_and_class_order(rule, voter_count, class_count, seed):
    rng = np.random.default_rng(seed)
    votes, weights = rng.dirichlet(np.ones(class_count), (voter_count, 20)), rng.uniform(0.1, 1, voter_count)
    order, class_order = rng.permutation(voter_count), rng.permutation(class_count)
    probabilities, shuffled = RULES[rule](votes, weights), RULES[rule](votes[order][..., class_order], weights[order])
    is_untied = np.diff(np.sort(probabilities)[:, -2:])[:, 0] > 1e-6
    assume(is_untied.any())
    assert probabilities.sum(1) == pytest.approx(1)
    assert np.array_equal(probabilities.argmax(1)[is_untied], class_order[shuffled.argmax(1)][is_untied])


@pytest.mark.parametrize("weights", [[1, 1], [1, -1, 1], [0, 0, 0], [1, np.nan, 1]])
def test_invalid_weights_are_rejected(weights):
    with pytest.raises(EmovoteError, match="3 voters need 3 weights"):
        sign_vote(EXAMPLE_VOTES, weights)


def test_window_voting_follows_the_cnn_paper():
    tied = np.array([[0.6, 0.4, 0], [0, 0.05, 0.95], [0.2, 0.7, 0.1], [0.5, 0.4, 0.1], [0.4, 0.6, 0]])
    utterances = [EXAMPLE_VOTES[:, 0], tied, tied[:2], tied[:1]]
    assert fuse_windows(utterances, "majority").argmax(1).tolist() == [0, 1, 2, 0]
    assert fuse_windows(utterances, "average").argmax(1).tolist() == [0, 1, 2, 0]
    assert fuse_windows(utterances, "maximum").argmax(1).tolist() == [2, 2, 2, 0]


@pytest.mark.parametrize(("rule", "weights"), [*((rule, "equal") for rule in RULE_NAMES), ("sign", "log-odds")])
def test_subset_search_matches_brute_force(rule, weights):
    votes, labels = simulate_votes([0.3, 1.2, 0.8, 1, 0.1])
    best_uar_by_size = {}
    for subset in map(np.array, product([False, True], repeat=5)):
        if subset.any():
            y_pred = Fusion(rule, weights=weights).fit(votes[subset], labels).predict(votes[subset])
            best_uar_by_size[subset.sum()] = max(
                best_uar_by_size.get(subset.sum(), 0), balanced_accuracy_score(labels, y_pred)
            )
    subsets, scores = find_best_subsets(votes, labels, rule, weights)
    assert subsets.sum(1).tolist() == [1, 2, 3, 4, 5]
    assert scores == pytest.approx(
        [best_uar_by_size[size] for size in range(1, 6)], abs=0.015 if rule == "logistic" else 1e-5
    )


class Specialists(BaseRule):
    """Score each class with the voter that has the highest mean probability for it on its own utterances."""

    def fit(self, votes, labels):
        self.specialists_ = np.array([votes[:, labels == c, c].mean(1).argmax() for c in range(votes.shape[2])])
        self.weights_ = np.bincount(self.specialists_, minlength=len(votes))
        return self

    def shares(self, votes, order):
        scores = votes[self.specialists_, :, np.arange(votes.shape[2])].T
        return scores / scores.sum(1, keepdims=True)


def test_custom_trained_rule_is_calibrated_serialized_and_searched(monkeypatch):
    monkeypatch.setitem(engine.TRAINED_RULES, "specialists", Specialists)
    monkeypatch.setattr(engine, "RULE_NAMES", (*RULE_NAMES, "specialists"))
    votes, labels = simulate_votes([0, 3, 0])
    fitted = Fusion("specialists").fit(votes, labels)
    loaded = set_state(Fusion("specialists"), get_state(fitted))
    assert (loaded.must_learn, loaded.weights_.tolist()) == (True, [0, 4, 0])
    assert loaded.sharpness_ == pytest.approx(3, rel=0.25)  # the true log-likelihood ratio
    assert np.array_equal(loaded.predict_proba(votes).argmax(1), votes[1].argmax(1))
    assert find_best_subsets(votes, labels, "specialists")[0][0].tolist() == [False, True, False]


def test_many_voters_are_searched_greedily():
    signal_strengths = np.zeros(30)
    signal_strengths[[4, 17, 29]] = 2
    assert np.flatnonzero(find_best_subsets(*simulate_votes(signal_strengths), "sum")[0][2]).tolist() == [4, 17, 29]


def test_diversity_measures_match_hand_computed_values():
    labels, y_pred = np.array([0, 0, 1, 1]), np.array([[0, 1, 1, 0], [1, 1, 1, 2]])
    assert fusion.compute_oracle_uar(y_pred, labels) == 0.5
    assert fusion.compute_disagreement(y_pred).tolist() == [[0, 0.5], [0.5, 0]]
    assert fusion.compute_double_error_rates(y_pred, labels).tolist() == [[0.5, 0.5], [0.5, 0.75]]


@parametrize_with_checks([FusionClassifier([("a", LogisticRegression()), ("b", GaussianNB())], rule="sum")])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_fusion_classifier_matches_voting_classifier():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4))
    y = np.where(X[:, 0] + rng.normal(size=200) > 0, "anger", "neutral")
    estimators = [("svm", LinearSVC()), ("bayes", GaussianNB()), ("near", KNeighborsClassifier())]
    assert np.array_equal(
        FusionClassifier(estimators).fit(X, y).predict(X), VotingClassifier(estimators).fit(X, y).predict(X)
    )


def test_groups_prevent_speaker_leakage_in_voter_weights():
    rng, speakers = np.random.default_rng(0), np.repeat(np.arange(60), 5)
    X, y = rng.normal(size=(60, 8))[speakers], rng.integers(2, size=60)[speakers]
    fused = FusionClassifier([("memory", KNeighborsClassifier(1))], weights="accuracy")
    assert fused.fit(X, y).fusion_.weights_[0] > 0.95
    assert fused.fit(X, y, groups=speakers).fusion_.weights_[0] < 0.7
