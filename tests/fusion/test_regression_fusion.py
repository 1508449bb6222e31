import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emovote import EmovoteError
from emovote.core.storage.state import get_state, read_state, set_state, write_state
from emovote.fusion import REGRESSION_RULES, NumberFusion, find_best_regression_subsets
from emovote.fusion.regression.concordance import fit_scale, score_ccc


@pytest.fixture
def votes_and_targets():
    """Voter 0 is best on target 0, voter 1 on target 1, and voter 2 is anticorrelated. All votes are scaled by 0.5."""
    rng = np.random.default_rng(0)
    y_true = rng.normal(size=(4000, 2))
    noise = rng.normal(size=(3, 4000, 2)) * np.array([[0.5, 1], [1, 0.5], [2, 2]])[:, None]
    votes = (np.array([1, 1, -0.1])[:, None, None] * y_true + noise) / 2
    return 3 + votes, 3 + y_true


@pytest.mark.parametrize(
    ("y_true", "y_pred", "expected"),
    [
        ([1, 2, 3], [1, 2, 3], 1),
        ([1, 2, 3], [3, 2, 1], -1),
        ([1, 2, 3], [2, 3, 4], 4 / 7),  # 2 (2/3) / (2/3 + 2/3 + 1)
        ([1, 2, 3], [1.5, 2, 2.5], 4 / 5),  # 2 (1/3) / (2/3 + 1/6)
        ([1, 2, 3, 4], [2, 2, 4, 6], 7 / 10),  # 2 (7/4) / (5/4 + 11/4 + 1)
        ([1, 2, np.nan, 3, 9], [2, 3, 7, 4, np.nan], 4 / 7),
        ([1, 2, 3], [2, 2, 2], 0),
        ([2, 2], [2, 2], 0),
        ([np.nan], [1], 0),
        ([], [], 0),
    ],
)
def test_ccc_matches_hand_computed_values(y_true, y_pred, expected):
    assert score_ccc(y_true, y_pred) == pytest.approx(expected)


def test_ccc_is_computed_along_the_last_axis():
    assert score_ccc([1, 2, 3], [[2, 3, 4], [1, np.nan, 3]]) == pytest.approx([4 / 7, 1])


@given(st.integers(0, 100), st.floats(0.01, 100), st.floats(-1e4, 1e4))
def test_scale_correction_raises_ccc_to_pearson_correlation(seed, factor, shift):
    y_true, noise = np.random.default_rng(seed).normal(size=(2, 60))
    y_pred = factor * (y_true + noise) + shift
    slope, offset = fit_scale(y_pred, y_true)
    assert score_ccc(y_true, slope * y_pred + offset) == pytest.approx(np.corrcoef(y_true, y_pred)[0, 1])


@pytest.mark.parametrize("y_pred", [[0.1, 0.1, 0.1], [0.11, 0.1, 0.09]])
def test_uninformative_predictions_are_not_rescaled(y_pred):
    assert fit_scale(np.array(y_pred), np.array([1.0, 2, 3])) == pytest.approx((1, 1.9))


@pytest.mark.parametrize(
    ("rule", "weights", "expected"), [("mean", "equal", 4), ("mean", [2, 1, 1], 3.25), ("median", "equal", 2)]
)
def test_untrained_rules_need_no_out_of_fold_predictions(rule, weights, expected):
    fusion = NumberFusion(rule, weights).fit(np.empty((3, 0, 1)), np.empty((0, 1)))
    assert fusion.fuse(np.array([1.0, 2, 9]).reshape(3, 1, 1)).item() == pytest.approx(expected)


def test_stacking_fits_nonnegative_weights_per_target(votes_and_targets):
    """Independent errors with variances 1/4 and 1 have optimal weights of 4 to 1."""
    fusion = NumberFusion("stacking").fit(*votes_and_targets)
    np.testing.assert_allclose(fusion.target_weights_, [[0.8, 0.2], [0.2, 0.8], [0, 0]], atol=0.03)
    assert fusion.order_[-1] == 2


def test_stacking_prior_weights_dominate_small_samples_only(votes_and_targets):
    votes, y_true = votes_and_targets
    fusion = NumberFusion("stacking", [1, 9, 0])
    assert fusion.fit(votes[:, :10], y_true[:10]).target_weights_[1, 0] > 0.7
    assert fusion.fit(votes, y_true).target_weights_[1, 0] < 0.25


def test_predictions_are_clipped_to_the_training_range():
    y_true = np.array([[1.0, -3], [5, 3], [np.nan, 0]])
    fusion = NumberFusion("mean").fit(np.nan_to_num(y_true)[None], y_true)
    assert fusion.fuse(np.array([[[5.3, -4], [2, 2]]])) == pytest.approx(np.array([[5, -3], [2, 2]]))


def test_fitted_weights_are_inverse_to_the_squared_errors():
    y_true = np.array([[1.0], [2], [3], [4]])
    errors = np.array([[1], [-1], [-1], [1]])
    fusion = NumberFusion("mean", "fitted").fit(np.array([y_true + errors, y_true + 2 * errors]), y_true)
    assert fusion.weights_ == pytest.approx([0.8, 0.2])


@pytest.mark.parametrize("rule", REGRESSION_RULES)
def test_fusion_restores_the_variance_skips_missing_targets_and_serializes(rule, votes_and_targets, tmp_path):
    votes, y_true = votes_and_targets
    with_missing = y_true.copy()
    with_missing[2000:, 1] = np.nan
    fusion = NumberFusion(rule).fit(votes, with_missing)
    fused = fusion.fuse(votes)
    np.testing.assert_allclose(fused.std(0), y_true.std(0), rtol=0.05)
    np.testing.assert_allclose(fused[:, 1], NumberFusion(rule).fit(votes[:, :2000], y_true[:2000]).fuse(votes)[:, 1])
    write_state(tmp_path / "state", get_state(fusion), kind="test", version=1)
    restored = set_state(NumberFusion(rule), read_state(tmp_path / "state", kind="test", version=1))
    assert np.array_equal(restored.fuse(votes), fused)


def test_best_pair_excludes_the_anticorrelated_voter(votes_and_targets):
    votes, y_true = votes_and_targets
    subsets, scores = find_best_regression_subsets(votes[[2, 0, 1]], y_true, "stacking")
    assert subsets[1].tolist() == [False, True, True]
    assert scores[1] == pytest.approx((1 / 1.2) ** 0.5, abs=0.01)  # the fused error's variance is 1/5


@pytest.mark.parametrize(
    ("rule", "weights", "message"),
    [
        ("borda", "equal", "mean, median, stacking"),
        ("mean", "log-odds", "equal, fitted"),
        ("median", "fitted", "takes no weights"),
        ("mean", [1, 2], "3 voters need 3 weights"),
        ("stacking", "equal", "learns from inner votes"),
    ],
)
def test_invalid_fusion_options_are_rejected(rule, weights, message):
    with pytest.raises(EmovoteError, match=message):
        NumberFusion(rule, weights).fit(np.empty((3, 0, 1)), np.empty((0, 1)))
