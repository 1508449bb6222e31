"""Within-speaker differences of the prosodic statistics between classes or ratings. No recognizer is involved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from emovote.analysis.explanation.prosodic_statistics import DESCRIPTORS, PITCH, get_feature_group, get_unit
from emovote.analysis.significance import SIGNIFICANCE_LEVEL, JackknifeEstimates, ResamplingGroups, compute_jackknife
from emovote.core.errors import EmovoteError
from emovote.core.text import format_list
from emovote.corpus.labels import match_class
from emovote.features.acoustic.prosody import FEATURE_NAMES

_RELATIVE_TOLERANCE = 1e-6  # float32 rounding error


@dataclass(frozen=True)
class Contrast:
    """A contrast coding with one value per utterance. The estimate is the effect of a step of 1; NaN excludes a row."""

    name: str
    against: str
    coding: np.ndarray


@dataclass(frozen=True)
class FeatureDifference:
    """Difference in one statistic between a class, or a high rating, and its reference.

    Attributes
    ----------
    name, against : str
        The class or rating level, and its reference.
    group, statistic, unit : str
        The statistic's group, name and unit.
    mean : float
        Mean of the statistic over all utterances.
    difference, low, high, p : float
        The estimate, its 95% interval and its p-value, corrected for all differences of the run. The last three are
        NaN if `count` is too small.
    effect : float
        `difference` in within-speaker standard deviations.
    clear, beyond_pitch : bool
        Whether the difference is significant at the 5% level, and whether it remains so at equal pitch.
    count : int
        Number of speakers, or of utterances, in the estimate.
    """

    name: str
    against: str
    group: str
    statistic: str
    unit: str
    mean: float
    difference: float
    low: float
    high: float
    effect: float
    p: float
    clear: bool
    beyond_pitch: bool
    count: int


def _build_class_contrasts(classes: Sequence[str], labels: np.ndarray, speaker_indices: np.ndarray) -> list[Contrast]:
    """Contrast each class with neutral, or with all other classes if there is no neutral class."""
    present = {classes[index]: index for index in np.unique(labels)}  # a saved model may have more classes
    if len(present) < 2:
        raise EmovoteError(
            f"The run's utterances are all of the class {format_list(present)}, so nothing can be compared."
        )
    neutral = match_class("neutral", list(present))
    reference = np.where(labels == present[neutral], 0, np.nan) if neutral else np.zeros(len(labels))
    return [
        Contrast(name, neutral or "the rest", np.where(labels == index, 1, reference))
        for name, index in present.items()
        if name != neutral
    ]


def _build_rating_contrasts(targets: Sequence[str], ratings: np.ndarray, speaker_indices: np.ndarray) -> list[Contrast]:
    """Contrast ratings one within-speaker standard deviation above and below the mean, which is scale-invariant."""
    standard_deviations = _compute_within_speaker_std(speaker_indices, ratings)
    return [
        Contrast(f"high {target}", "low ratings", ratings[:, column] / (2 * standard_deviations[column]))
        for column, target in enumerate(targets)
    ]


CONTRAST_BUILDERS: dict[str, Callable[[Sequence[str], np.ndarray, np.ndarray], list[Contrast]]] = {
    "classes": _build_class_contrasts,
    "numbers": _build_rating_contrasts,
}


def estimate_contrasts(
    statistics: np.ndarray, contrasts: Sequence[Contrast], groups: ResamplingGroups
) -> list[FeatureDifference]:
    """Estimate every contrast. `statistics` has shape (utterances, len(NAMES)), with NaN for missing values."""
    means = _average_by_group(np.zeros(len(statistics), int), statistics)[0]
    standard_deviations = _compute_within_speaker_std(groups.speaker_indices, statistics)
    alpha_fractions = _allocate_error_rate() / len(contrasts)
    differences = []
    for contrast in contrasts:
        slopes = _fit_slopes(statistics, contrast.coding, groups, alpha_fractions)
        adjusted = _fit_pitch_adjusted_slopes(statistics, contrast.coding, groups, alpha_fractions)
        clear = slopes.p <= SIGNIFICANCE_LEVEL
        beyond_pitch = clear & (adjusted.p <= SIGNIFICANCE_LEVEL) & (adjusted.values * slopes.values > 0)
        for column, statistic in enumerate(FEATURE_NAMES):
            differences.append(
                FeatureDifference(
                    contrast.name,
                    contrast.against,
                    get_feature_group(statistic),
                    statistic,
                    get_unit(statistic),
                    mean=float(means[column]),
                    difference=float(slopes.values[column]),
                    low=float(slopes.low[column]),
                    high=float(slopes.high[column]),
                    effect=float(slopes.values[column] / standard_deviations[column]),
                    p=float(slopes.p[column]),
                    clear=bool(clear[column]),
                    beyond_pitch=bool(beyond_pitch[column]),
                    count=int(slopes.group_counts[column]),
                )
            )
    return differences


def _allocate_error_rate() -> np.ndarray:
    """Split the error rate in halves: one for the few statistics in `DESCRIPTORS`, one for all others."""
    is_trait = np.isin(FEATURE_NAMES, list(DESCRIPTORS))
    return np.where(is_trait, 0.5 / is_trait.sum(), 0.5 / (~is_trait).sum())


def _fit_slopes(
    statistics: np.ndarray, coding: np.ndarray, groups: ResamplingGroups, alpha_fractions: np.ndarray
) -> JackknifeEstimates:
    """Regress each statistic on `coding`, with one intercept per speaker.

    For two classes, the slope is a mean of the per-speaker differences, weighted by their utterance counts.
    """
    x, y = _center_jointly(groups.speaker_indices, coding[:, None], statistics)
    xx, xy = (_sum_by_group(groups.indices, products) for products in (x * x, x * y))
    min_standard_error = 0.0 if groups.name == "speakers" else _compute_permutation_error(x, y)
    return compute_jackknife(
        lambda sums: sums[..., 1] / sums[..., 0], np.stack([xx, xy], -1), xx, alpha_fractions, min_standard_error
    )


def _fit_pitch_adjusted_slopes(
    statistics: np.ndarray, coding: np.ndarray, groups: ResamplingGroups, alpha_fractions: np.ndarray
) -> JackknifeEstimates:
    """Fit as `_fit_slopes` does, with log pitch as a covariate."""

    def compute_slope(sums: np.ndarray) -> np.ndarray:
        xx, xy, xz, zy, zz = np.moveaxis(sums, -1, 0)
        return (xy * zz - zy * xz) / (xx * zz - xz**2)

    pitch = np.log(statistics[:, [FEATURE_NAMES.index(PITCH)]])
    x, y, z = _center_jointly(groups.speaker_indices, coding[:, None], statistics, pitch)
    cross_products = np.stack(
        [_sum_by_group(groups.indices, products) for products in (x * x, x * y, x * z, z * y, z * z)], -1
    )
    return compute_jackknife(compute_slope, cross_products, cross_products[..., 0], alpha_fractions)


def _center_jointly(speaker_indices: np.ndarray, *variables: np.ndarray) -> list[np.ndarray]:
    """Centre each variable per speaker, over the cells that no variable lacks. The other cells become 0."""
    is_missing = np.isnan(sum(variables))
    return [
        np.nan_to_num(_center_by_speaker(speaker_indices, np.where(is_missing, np.nan, values))) for values in variables
    ]


def _compute_permutation_error(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the slope's standard error under permutation.

    Per-utterance values are skewed, so the jackknife underestimates the error of a class that has no outliers.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt(np.square(y).sum(0) / np.square(x).sum(0) / np.count_nonzero(x, axis=0))


def _center_by_speaker(speaker_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    centered = values - _average_by_group(speaker_indices, values)[speaker_indices]
    return np.where(np.abs(centered) < _RELATIVE_TOLERANCE * np.abs(values), 0, centered)


def _compute_within_speaker_std(speaker_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each column's within-speaker standard deviation, or NaN if it is 0."""
    variances = _average_by_group(
        np.zeros_like(speaker_indices), np.square(_center_by_speaker(speaker_indices, values))
    )[0]
    return np.sqrt(np.where(variances > 0, variances, np.nan))


def _average_by_group(group_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return one row of means per group, ignoring NaN."""
    counts = _sum_by_group(group_indices, ~np.isnan(values))
    return _sum_by_group(group_indices, np.nan_to_num(values)) / np.where(counts > 0, counts, np.nan)


def _sum_by_group(group_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.column_stack([np.bincount(group_indices, column) for column in values.T])
