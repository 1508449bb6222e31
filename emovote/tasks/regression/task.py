"""The regression task, for ratings such as arousal and valence. Its primary metric is the mean CCC."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations, permutations, product
from typing import Any, Self

import numpy as np

from emovote.core.errors import EmovoteError, make_unknown_name_error
from emovote.core.folds import group_indices_by_value
from emovote.core.text import format_list, normalize_name
from emovote.corpus.records import Corpus, Utterance
from emovote.fusion.engine import RULE_NAMES, TRAINED_RULES, RankBy
from emovote.fusion.regression.engine import (
    MAX_EXHAUSTIVE_REGRESSION,
    REGRESSION_RULES,
    NumberFusion,
    find_best_regression_subsets,
    rank_regression_voters,
)
from emovote.recipes.recipe import FusionConfig
from emovote.tasks.base import Scores, Task, average_group_fractions
from emovote.tasks.regression.metrics import (
    apply_metric,
    compute_correlation_intervals,
    compute_mae_intervals,
    compute_rating_statistics,
    score_ccc,
    score_mae,
    score_mean_ccc,
    score_pearson,
)
from emovote.tasks.regression.voter import RegressionVoter

_COVERAGE = 0.9
_CORRELATIONS = {"ccc": score_ccc, "pearson": score_pearson}
_METRICS = {**_CORRELATIONS, "mae": score_mae}
_STRATIFIED_TARGET_COUNT = 2
_MAX_RANGE_RATIO = 10
_DECIMALS = 6


class RegressionTask(Task):
    kind, names_key = "numbers", "targets"
    score_key, score_name = "mean_ccc", "CCC"
    rules, trained_rules, default_rule = REGRESSION_RULES, ("stacking",), "stacking"

    @classmethod
    def from_utterances(cls, corpus_name: str, utterances: Sequence[Utterance]) -> Self:
        targets = {tuple(utterance.ratings) for utterance in utterances}
        if len(targets) != 1:
            raise EmovoteError(f"{corpus_name}: all corpora must have the same targets. Set `target` to select them.")
        task = cls(list(targets.pop()))
        _validate_target_names(corpus_name, task.names)
        y_true = task.encode_targets(utterances)
        for name in task._find_constant_targets(y_true):
            raise EmovoteError(f"{corpus_name}: all ratings of '{name}' are equal, so no model can be fitted.")
        task._validate_scales(y_true, [utterance.corpus for utterance in utterances])
        return task

    @classmethod
    def align_corpora(cls, corpora: Sequence[Corpus]) -> list[Corpus]:
        return list(corpora)

    def select_scorable_subset(self, corpus: Corpus, model_name: str) -> Corpus:
        if list(corpus.targets) != self.names:
            raise EmovoteError(f"The model {model_name} predicts {format_list(self.names)}. Omit `target`.")
        return corpus

    @property
    def corpus_options(self) -> dict[str, Any]:
        return {"target": self.names}

    def encode_targets(self, utterances: Sequence[Utterance]) -> np.ndarray:
        ratings = [[utterance.ratings[name] for name in self.names] for utterance in utterances]
        return np.array(ratings, float).reshape(len(utterances), len(self.names))

    def assign_strata(self, y_true: np.ndarray) -> np.ndarray:
        """Split the first two targets at their means, which gives strata such as "high arousal, low valence"."""
        names_by_target = []
        for name, ratings in list(zip(self.names, y_true.T, strict=True))[:_STRATIFIED_TARGET_COUNT]:
            levels = np.where(np.isnan(ratings), 2, ratings > np.ma.masked_invalid(ratings).mean())
            names_by_target.append(np.array([f"low {name}", f"high {name}", f"no {name}"], object)[levels])
        return np.array([", ".join(levels) for levels in zip(*names_by_target, strict=True)], object)

    def count_targets(self, y_true: np.ndarray) -> dict[str, int]:
        return dict(zip(self.names, (~np.isnan(y_true)).sum(0).tolist(), strict=True))

    def validate_training_targets(self, y_true: np.ndarray) -> None:
        for name in self._find_constant_targets(y_true):
            raise EmovoteError(f"In a training set, all ratings of '{name}' are equal. Add ratings of more speakers.")

    def require_classification(self, option: str) -> None:
        raise EmovoteError(f"{option} is for classes, and cannot be used for numbers ({format_list(self.names)}).")

    def build_voter(self, classifier: Any, max_features: int | None = None) -> RegressionVoter:
        if not hasattr(classifier, "as_regressor"):
            raise EmovoteError(
                f"{type(classifier).__name__} has no as_regressor(), so it cannot be used with `target`."
            )
        return RegressionVoter(classifier.as_regressor(), len(self.names), max_features)

    def resolve_rule(self, rule: str) -> str:
        if rule in self.rules:
            return rule
        if rule not in RULE_NAMES:
            raise make_unknown_name_error("rule", rule, self.rules)
        return "stacking" if rule in TRAINED_RULES else "mean"

    def build_fusion(self, rule: str, weights: str | Sequence[float] = "equal") -> NumberFusion:
        """Build a fusion. The accuracy-based `weights` of a recipe are replaced by weights fitted to the ratings."""
        is_learned = isinstance(weights, str) and weights in ("accuracy", "log-odds")
        return NumberFusion(self.resolve_rule(rule), weights="fitted" if is_learned else weights)

    def build_fusion_from_config(self, config: FusionConfig) -> NumberFusion:
        return self.build_fusion(config.rule, config.weights)

    def rank_voters(self, votes: np.ndarray, y_true: np.ndarray, by: RankBy = "uar") -> np.ndarray:
        return rank_regression_voters(votes, y_true)

    def find_best_subsets(
        self, votes: np.ndarray, y_true: np.ndarray, config: FusionConfig
    ) -> tuple[np.ndarray, np.ndarray]:
        fusion = self.build_fusion_from_config(config)
        return find_best_regression_subsets(votes, y_true, fusion.rule, fusion.weights)

    def get_exhaustive_limit(self, config: FusionConfig) -> int:
        return MAX_EXHAUSTIVE_REGRESSION

    def compute_half_widths(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """Return the split-conformal quantile of each target's absolute errors, or NaN if there are too few."""
        half_widths = np.full(len(self.names), np.nan)
        for target_index, errors in enumerate(np.abs(y_pred - y_true).T):
            errors = np.sort(errors[~np.isnan(errors)])
            rank = math.ceil(_COVERAGE * (len(errors) + 1))
            if rank <= len(errors):
                half_widths[target_index] = errors[rank - 1]
        return half_widths

    def can_calibrate(self, y_train: np.ndarray, y_test: np.ndarray) -> bool:
        return False

    def compute_statistics(
        self, y_true: np.ndarray, y_pred: np.ndarray, groups: np.ndarray, group_count: int
    ) -> np.ndarray:
        return compute_rating_statistics(y_true, y_pred, groups, group_count)

    def compute_group_weights(self, statistics: np.ndarray) -> np.ndarray:
        return average_group_fractions(apply_metric(lambda sums: sums[0], statistics))

    def score_statistics(self, statistics: np.ndarray) -> np.ndarray:
        return apply_metric(score_mean_ccc, statistics)[..., 0]

    def compute_interval_from_statistics(self, statistics: np.ndarray) -> list[float]:
        return compute_correlation_intervals(score_mean_ccc, statistics)[0].tolist()

    def compute_summary_metrics(self, y_true: np.ndarray, y_pred: np.ndarray) -> Scores:
        (total,) = self.compute_statistics(y_true, y_pred, np.zeros(len(y_true), int), 1)
        by_metric = {key: self._index_by_target(apply_metric(metric, total)) for key, metric in _METRICS.items()}
        return {self.score_key: float(self.score_statistics(total)), **by_metric}

    def compute_metrics(self, y_true: np.ndarray, y_pred: np.ndarray, groups: np.ndarray) -> Scores:
        statistics = self.compute_statistics(y_true, y_pred, groups, groups.max() + 1)
        intervals = {key: compute_correlation_intervals(metric, statistics) for key, metric in _CORRELATIONS.items()}
        intervals["mae"] = compute_mae_intervals(statistics)
        return {
            **self.compute_summary_metrics(y_true, y_pred),
            "mean_ccc_interval": self.compute_interval_from_statistics(statistics),
            **{f"{key}_interval": self._index_by_target(bounds) for key, bounds in intervals.items()},
            "rated": self.count_targets(y_true),
            "refused": int(np.isnan(y_pred[:, 0]).sum()),
        }

    def compute_calibration_metrics(self, y_true: np.ndarray, y_pred: np.ndarray, half_widths: np.ndarray) -> Scores:
        """Compute the fraction of the ratings within their prediction interval, and the mean half-width."""
        slack = np.ma.masked_invalid(half_widths - np.abs(y_pred - y_true))
        coverages, mean_half_widths = (slack >= 0).mean(0), np.ma.masked_invalid(half_widths).mean(0)
        observed = self._index_by_target(coverages.filled(np.nan))
        half_width = self._index_by_target(mean_half_widths.filled(np.nan))
        return {"coverage": {"level": _COVERAGE, "observed": observed, "margin": half_width}}

    def select_card_metrics(self, scores: Scores) -> Scores:
        return {key: scores[key] for key in ("mean_ccc", "mean_ccc_interval", "ccc_interval", *_METRICS)}

    def format_score(self, score: float, sign: str = "") -> str:
        return f"{score:{sign}.3f}"

    def decode_predictions(self, y_pred: np.ndarray) -> list[Any]:
        return [self._index_by_target(values) for values in y_pred]

    def list_external_columns(self, name: str) -> list[str]:
        """Prefer `predicted_<name>`: the column `name` holds `predict`'s output, but `predictions.csv`'s rating."""
        return [f"predicted_{name}", name]

    def validate_external_prediction(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise EmovoteError(f"predicted values must be finite; got {values.tolist()}.")
        return values

    def build_prediction_columns(
        self, y_true: np.ndarray, predictions: Mapping[str, np.ndarray]
    ) -> dict[str, list[Any]]:
        columns = {}
        for target_index, name in enumerate(self.names):
            columns[name] = _to_cells(y_true[:, target_index])
        for system, values in predictions.items():
            for target_index, name in enumerate(self.names):
                columns[f"{system}_{name}"] = _to_cells(values[:, target_index].round(_DECIMALS))
        return columns

    def _index_by_target(self, values: np.ndarray) -> dict[str, Any]:
        """Key `values` by target name. Non-finite values become None, since JSON cannot represent them."""
        pairs = zip(self.names, values, strict=True)
        return {name: value.tolist() if np.isfinite(value).all() else None for name, value in pairs}

    def _find_constant_targets(self, y_true: np.ndarray) -> list[str]:
        pairs = zip(self.names, y_true.T, strict=True)
        return [name for name, ratings in pairs if len(np.unique(ratings[~np.isnan(ratings)])) < 2]

    def _validate_scales(self, y_true: np.ndarray, corpora: Sequence[str]) -> None:
        """Reject corpora with different rating scales, which would silently give a meaningless score."""
        rows = group_indices_by_value(corpora)
        for (first_name, second_name), (target_index, name) in product(combinations(rows, 2), enumerate(self.names)):
            first, second = (
                np.ma.masked_invalid(y_true[rows[corpus], target_index]) for corpus in (first_name, second_name)
            )
            if first.count() and second.count() and _is_scale_mismatch(first, second):
                raise EmovoteError(
                    f"'{name}' ranges from {first.min():g} to {first.max():g} in {first_name}, but from "
                    f"{second.min():g} to {second.max():g} in {second_name}. Convert both to one scale."
                )


def _validate_target_names(corpus_name: str, targets: Sequence[str]) -> None:
    """Reject a target that has the name of another target's interval column or prediction column."""
    for target, other in permutations(targets, 2):
        if normalize_name(target) in map(normalize_name, (f"{other}_low", f"{other}_high", f"predicted_{other}")):
            raise EmovoteError(
                f"{corpus_name}: `target` cannot include both '{other}' and '{target}', because '{target}' is an "
                f"output column of '{other}'. Rename the column '{target}'."
            )


def _is_scale_mismatch(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether neither mean lies in the other's range, or the ranges differ by over `_MAX_RANGE_RATIO`."""
    is_disjoint = not (first.min() <= second.mean() <= first.max() or second.min() <= first.mean() <= second.max())
    min_range, max_range = sorted([first.max() - first.min(), second.max() - second.min()])
    return is_disjoint or max_range > _MAX_RANGE_RATIO * min_range > 0


def _to_cells(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]
