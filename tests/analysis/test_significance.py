"""The paired permutation test keeps its type I error rate, also over repeats, and detects real differences."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import permutation_test, ttest_rel
from support import simulate_regression_run, simulate_run

from emovote.analysis.significance import compare_pairs

REPEATS = 4


def run_paired_test(run, first, second, pairs=1):
    """Test two systems, given each one's outputs per repeat."""
    run = replace(run, later_folds=[run.folds] * (len(first) - 1))
    return compare_pairs(run, [("a", "b")] * pairs, {"a": first, "b": second})[0]


def make_class_outputs(run, is_correct):
    return np.eye(4)[np.where(is_correct, run.y_true, (run.y_true + 1) % 4)]


def simulate_classes(run, is_better, rng):
    """Simulate a speaker effect that persists across repeats, which invalidates a test over utterances or repeats."""
    speakers = run.resampling_groups.max() + 1
    base_accuracy = rng.normal(0.6, 0.1, speakers)
    for advantage in (0.15 * is_better, 0):
        accuracies = (base_accuracy + rng.normal(advantage, 0.07, speakers))[run.resampling_groups]
        yield [make_class_outputs(run, rng.random(len(accuracies)) < accuracies) for _ in range(REPEATS)]


def simulate_ratings(run, is_better, rng):
    """Simulate a per-speaker bias that persists across repeats."""
    for noise in (0.1 if is_better else 0.6, 0.6):
        biases = rng.normal(0, 0.4, (run.resampling_groups.max() + 1, 2))[run.resampling_groups]
        yield [rng.normal(run.y_true + biases, noise) for _ in range(REPEATS)]


def compute_planted_ccc(run):
    """Ratings of variance v with independent errors of variance e have the CCC 2v / (2v + e)."""
    double_variance = 2 * run.y_true.var(0)
    return np.mean(
        double_variance / (double_variance + 0.1**2 + 0.4**2) - double_variance / (double_variance + 0.6**2 + 0.4**2)
    )


# The run's factory, the simulation, and the true difference.
TASKS = {
    "UAR": (simulate_run, simulate_classes, lambda run: 0.15),
    "CCC": (simulate_regression_run, simulate_ratings, compute_planted_ccc),
}


@pytest.mark.parametrize("score", TASKS)
def test_equal_systems_differ_no_more_often_than_the_level(score):
    make_run, simulate, _ = TASKS[score]
    run, rng = make_run([1], utterances_per_speaker=16), np.random.default_rng(0)
    trials = [list(simulate(run, False, rng)) for _ in range(500)]
    assert (
        0.02 < np.mean([run_paired_test(run, *trial).winner is not None for trial in trials]) < 0.07
    )  # 5%, within two standard errors

    def is_significant_with_pooled_repeats(trial):
        units = np.concatenate([run.resampling_groups + 10 * repeat for repeat in range(REPEATS)])
        y_true = np.concatenate([run.y_true] * REPEATS)
        first, second = (
            run.task.score_statistics(run.task.compute_statistics(y_true, np.concatenate(a), units, 40)) for a in trial
        )
        return ttest_rel(first, second).pvalue <= 0.05

    assert (
        np.mean([is_significant_with_pooled_repeats(trial) for trial in trials[:100]]) > 0.12
    )  # so the simulation exposes an invalid test


@pytest.mark.parametrize("score", TASKS)
@pytest.mark.parametrize(("speakers", "trials"), [(10, 100), (30, 30)])
def test_a_planted_difference_is_found_and_lies_in_its_interval(score, speakers, trials):
    make_run, simulate, planted = TASKS[score]
    run, rng = make_run([1], speakers=speakers, utterances_per_speaker=16), np.random.default_rng(0)
    results = [run_paired_test(run, *simulate(run, True, rng)) for _ in range(trials)]
    assert np.mean([result.verdict == "a is better" for result in results]) > 0.8
    assert np.mean([result.interval[0] < planted(run) < result.interval[1] for result in results]) > 0.85
    assert all((result.interval[0] > 0) == (result.winner == "a") for result in results)


def test_the_p_value_of_uar_is_scipys_and_grows_with_the_comparisons():
    run, rng = simulate_run([1], speakers=9), np.random.default_rng(1)
    a, b = rng.random(360) < 0.7, rng.random(360) < 0.62
    exact = permutation_test(
        [np.bincount(run.resampling_groups, 1.0 * a - b)], np.sum, permutation_type="samples"
    ).pvalue
    outputs = [make_class_outputs(run, a)], [make_class_outputs(run, b)]
    assert (run_paired_test(run, *outputs).p, run_paired_test(run, *outputs, 3).p) == pytest.approx(
        (exact, min(1, 3 * exact))
    )


def test_the_p_value_of_ccc_matches_a_permutation_of_speakers():
    run = simulate_regression_run([0.7, 0.8], speakers=7)
    both = np.stack([run.get_outputs("r0"), run.get_outputs("r1")])

    def compute_ccc(system_by_speaker):
        outputs, y_true = both[system_by_speaker.astype(int)[run.resampling_groups], np.arange(280)], run.y_true
        covariance = np.mean((outputs - outputs.mean(0)) * (y_true - y_true.mean(0)), 0)
        return np.mean(2 * covariance / (outputs.var(0) + y_true.var(0) + (outputs.mean(0) - y_true.mean(0)) ** 2))

    exact = permutation_test(
        [np.zeros(7), np.ones(7)], lambda a, b: compute_ccc(a) - compute_ccc(b), permutation_type="samples"
    )
    result = run_paired_test(run, both[:1], both[1:])
    assert (result.difference, result.p) == pytest.approx((exact.statistic, exact.pvalue))


def test_five_speakers_are_too_few_for_any_number_of_repeats():
    run = simulate_run([1], speakers=5)
    assert run_paired_test(
        run, [make_class_outputs(run, True)] * 20, [make_class_outputs(run, False)] * 20
    ).verdict == ("too few speakers to tell")
