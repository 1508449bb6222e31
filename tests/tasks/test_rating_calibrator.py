import numpy as np
import pytest

from emovote.core.storage.state import read_state, write_state
from emovote.fusion.regression.concordance import score_ccc
from emovote.tasks.regression.voter import RatingCalibrator


def simulate_shrunk_votes(row_count, seed=0):
    """The second target is the square of the first, and its votes are mostly noise."""
    rng = np.random.default_rng(seed)
    first_target = rng.uniform(-1, 1, row_count)
    y_true = np.c_[first_target, 100 * first_target**2]
    return 0.5 * y_true + [0.02, 30] * rng.normal(size=(row_count, 2)), y_true


def test_votes_of_one_target_correct_another_and_the_state_round_trips(tmp_path):
    calibrator, _ = RatingCalibrator.fit(*simulate_shrunk_votes(600))
    votes, y_true = simulate_shrunk_votes(600, seed=1)
    assert np.corrcoef(votes[:, 1], y_true[:, 1])[0, 1] < 0.5
    assert score_ccc(y_true.T, calibrator.transform(votes).T).min() > 0.9
    write_state(tmp_path / "state", calibrator.to_state(), kind="test", version=1)
    restored = RatingCalibrator.from_state(read_state(tmp_path / "state", kind="test", version=1))
    assert np.array_equal(restored.transform(votes), calibrator.transform(votes))


def test_corrected_out_of_fold_votes_do_not_leak_their_ratings():
    votes, y_true = np.random.default_rng(0).normal(size=(2, 100, 6))
    calibrator, corrected = RatingCalibrator.fit(votes, y_true)
    assert score_ccc(y_true.T, corrected.T).mean() < 0.1 < score_ccc(y_true.T, calibrator.transform(votes).T).mean()


def test_a_target_with_few_ratings_is_only_rescaled():
    votes, y_true = simulate_shrunk_votes(200)
    y_true[20:, 0] = votes[190:] = np.nan
    calibrator, corrected = RatingCalibrator.fit(votes, y_true)
    assert np.corrcoef(calibrator.transform(votes[:190])[:, 0], votes[:190, 0])[0, 1] == pytest.approx(1)
    assert corrected[:20, 0].std() == pytest.approx(y_true[:20, 0].std())
    assert np.array_equal(np.isnan(corrected), np.isnan(votes))


def test_without_out_of_fold_votes_the_calibrator_is_the_identity():
    votes, y_true = simulate_shrunk_votes(200)
    calibrator, _ = RatingCalibrator.fit(np.full_like(votes, np.nan), y_true)
    assert np.array_equal(calibrator.transform(votes), votes)
