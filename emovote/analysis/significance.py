"""Significance tests over speakers: a paired permutation test, and jackknife intervals for many estimates at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import stdtr, stdtrit

from emovote.corpus.records import Utterance
from emovote.evaluation.run import Run
from emovote.fusion.search import list_all_subsets
from emovote.tasks import Task

SIGNIFICANCE_LEVEL = 0.05
_MAX_EXACT_GROUPS = 14
_PERMUTATION_COUNT = 10_000
_MAX_BLOCK_VALUES = 1 << 22


@dataclass(frozen=True)
class Difference:
    """Paired test of two systems.

    Attributes
    ----------
    first, second : str
        The systems' names.
    difference : float
        The score of `first` minus that of `second`.
    interval : list of float or None
        The 95% confidence interval, or None if there are too few speakers.
    p : float
        Two-sided p-value. Like `interval`, it is Bonferroni-corrected for the number of pairs.
    verdict : str
        The conclusion, as text.
    """

    first: str
    second: str
    difference: float
    interval: list[float] | None
    p: float
    verdict: str

    @property
    def winner(self) -> str | None:
        """The better system, or None if the difference is not significant."""
        if self.p > SIGNIFICANCE_LEVEL:
            return None
        return self.first if self.difference > 0 else self.second

    def as_record(self) -> dict[str, Any]:
        low, high = self.interval or (None, None)
        pair = {"first": self.first, "second": self.second}
        return pair | {"difference": self.difference, "low": low, "high": high, "p": self.p, "verdict": self.verdict}


def compare_pairs(
    run: Run, pairs: Sequence[tuple[str, str]], outputs: Mapping[str, Sequence[np.ndarray]]
) -> list[Difference]:
    """Run a paired permutation test for each of `pairs`. `outputs` has one array per repeat for each system.

    A speaker is swapped in all repeats at once, so repeats reduce each speaker's variance but add no speakers. The
    Bonferroni correction keeps the p-value and the interval consistent.
    """
    differences = []
    for first, second in pairs:
        statistics = run.average_statistics(outputs[first]), run.average_statistics(outputs[second])
        difference = float(_compute_score_difference(run.task, statistics[0].sum(0), statistics[1].sum(0)))
        p, interval = _run_permutation_test(_estimate_subset_differences(run.task, *statistics), len(pairs))
        if interval is None:
            verdict = f"too few {run.resampling_unit} to tell"
        elif p > SIGNIFICANCE_LEVEL:
            verdict = "no clear difference"
        else:
            verdict = f"{first if difference > 0 else second} is better"
        differences.append(Difference(first, second, difference, interval, p, verdict))
    return differences


def _compute_score_difference(task: Task, first_total: np.ndarray, second_total: np.ndarray) -> np.ndarray:
    return task.score_statistics(first_total) - task.score_statistics(second_total)


def _estimate_subset_differences(task: Task, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the difference that each subset of groups estimates: half the effect of swapping it, over its weight.

    `first` and `second` are sufficient statistics of shape (groups, statistics). For UAR, the result is the mean
    difference within the subset.
    """
    first_total, second_total, deltas = first.sum(0), second.sum(0), first - second
    difference, group_weights = (
        _compute_score_difference(task, first_total, second_total),
        task.compute_group_weights(first),
    )
    estimates = []
    for subsets in _iter_subsets(*deltas.shape):
        swapped_deltas = subsets @ deltas
        swapped_difference = _compute_score_difference(
            task, first_total - swapped_deltas, second_total + swapped_deltas
        )
        estimates.append((difference - swapped_difference) / (2 * (subsets @ group_weights)))
    return np.concatenate(estimates)


def _run_permutation_test(subset_estimates: np.ndarray, comparison_count: int) -> tuple[float, list[float] | None]:
    """Return the p-value and the interval that inverts the test, or None if there are too few subsets.

    Swapping a subset lowers the difference exactly if the subset's own estimate is positive. The estimates' signs
    therefore give the p-value, and their quantiles the interval (Hartigan 1969).
    """
    estimates = np.sort(subset_estimates.round(12))
    permutation_count = len(estimates) + 1  # including the identity
    extreme_count = 1 + min((estimates <= 0).sum(), (estimates >= 0).sum())
    p = min(1.0, 2 * comparison_count * extreme_count / permutation_count)
    tail_count = int(SIGNIFICANCE_LEVEL / (2 * comparison_count) * permutation_count)
    interval = [float(estimates[tail_count - 1]), float(estimates[-tail_count])] if tail_count else None
    return float(p), interval


def _iter_subsets(group_count: int, values_per_group: int) -> Iterator[np.ndarray]:
    """Yield non-empty subsets in blocks of shape (subsets, groups): all for few groups, otherwise a seeded sample."""
    block_size = max(1, _MAX_BLOCK_VALUES // max(group_count, values_per_group))
    if group_count <= _MAX_EXACT_GROUPS:
        subsets = list_all_subsets(group_count).astype(float)
        yield from np.split(subsets, range(block_size, len(subsets), block_size))
        return
    rng = np.random.default_rng(0)
    for start in range(0, _PERMUTATION_COUNT, block_size):
        subsets = rng.integers(2, size=(group_count, min(block_size, _PERMUTATION_COUNT - start)), dtype=bool).T
        yield subsets[subsets.any(1)].astype(float)


@dataclass(frozen=True)
class ResamplingGroups:
    """The independent units: speakers, or utterances if there is one speaker or any is unknown.

    `indices` has each utterance's group.
    """

    name: str
    indices: np.ndarray

    @classmethod
    def from_utterances(cls, utterances: Sequence[Utterance]) -> Self:
        speakers = [utterance.speaker for utterance in utterances]
        if all(speakers) and len(set(speakers)) > 1:
            return cls("speakers", np.unique(speakers, return_inverse=True)[1])
        return cls("utterances", np.arange(len(utterances)))

    @property
    def count(self) -> int:
        return int(self.indices.max()) + 1

    @property
    def speaker_indices(self) -> np.ndarray:
        """Each utterance's stratum for within-speaker comparisons: its speaker's index, or 0 without speakers."""
        return self.indices if self.name == "speakers" else np.zeros_like(self.indices)


@dataclass(frozen=True)
class JackknifeEstimates:
    """Arrays of equal shape. `p` and the 95% interval are corrected, and NaN where there are too few groups."""

    values: np.ndarray
    low: np.ndarray
    high: np.ndarray
    p: np.ndarray
    group_counts: np.ndarray


def compute_jackknife(
    estimate: Callable[[np.ndarray], np.ndarray],
    statistics: np.ndarray,
    weights: np.ndarray,
    alpha_fractions: np.ndarray | float,
    min_standard_error: np.ndarray | float = 0.0,
) -> JackknifeEstimates:
    """Apply `estimate` to the sum of `statistics`, of shape (groups, ...), with leave-one-group-out errors.

    `weights` has each group's weight in each estimate. `alpha_fractions` has each estimate's fraction of the
    family-wise error rate (weighted Bonferroni), and must sum to 1 over a family.
    """
    total, group_counts = statistics.sum(0), np.count_nonzero(weights, axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        values = estimate(total)
        variance = np.square(estimate(total - statistics) - values).sum(0) * (group_counts - 1) / group_counts
        standard_error = np.maximum(np.sqrt(variance), min_standard_error)
        degrees_of_freedom = _compute_degrees_of_freedom(weights)
        half_width = -stdtrit(degrees_of_freedom, SIGNIFICANCE_LEVEL * alpha_fractions / 2) * standard_error
        t_statistics = np.where(values == 0, 0, np.abs(values) / standard_error)
        p = np.minimum(2 * stdtr(degrees_of_freedom, -t_statistics) / alpha_fractions, 1)
    return JackknifeEstimates(values, values - half_width, values + half_width, p, group_counts)


def _compute_degrees_of_freedom(weights: np.ndarray) -> np.ndarray:
    """Return Kish's effective sample size minus 1, which discounts groups of unequal weight."""
    effective_size = np.square(weights.sum(0)) / np.square(weights).sum(0)
    return np.where(effective_size > 1.5, effective_size - 1, np.nan)
