"""The interface that training, evaluation and analysis use for both classification and regression.

Votes and predictions (`y_pred`) have shape (n_rows, n_outputs) and hold class probabilities or one value per target.
A rejected row is NaN. `y_true` holds class indices of shape (n_rows,), or ratings of shape (n_rows, n_targets) with
NaN for a missing rating.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from emovote.core.column_names import METADATA_COLUMNS
from emovote.corpus.records import Corpus, Utterance
from emovote.fusion.engine import RankBy
from emovote.recipes.recipe import FusionConfig
from emovote.tasks.voter import Voter

Scores = dict[str, Any]


@dataclass(frozen=True)
class Task(ABC):
    """The target encoding, estimators, fusion rules and metrics of one kind of prediction.

    Attributes
    ----------
    names : list of str
        The classes or the targets, in the order of the output columns.
    """

    names: list[str]

    kind: ClassVar[str]
    names_key: ClassVar[str]  # the key of `names` in output files
    score_key: ClassVar[str]  # the key of the primary metric, which ranks systems
    score_name: ClassVar[str]
    rules: ClassVar[Sequence[str]]
    trained_rules: ClassVar[Sequence[str]]
    default_rule: ClassVar[str]

    # Corpora and targets

    @classmethod
    @abstractmethod
    def from_utterances(cls, corpus_name: str, utterances: Sequence[Utterance]) -> Self:
        """Build the task from the labels or ratings of `utterances`. Raise `EmovoteError` if they cannot be fitted."""

    @classmethod
    @abstractmethod
    def align_corpora(cls, corpora: Sequence[Corpus]) -> list[Corpus]:
        """Drop the classes that occur in only one corpus, for cross-corpus evaluation."""

    @abstractmethod
    def select_scorable_subset(self, corpus: Corpus, model_name: str) -> Corpus:
        """Return the subset of `corpus` on which a model of this task can be scored."""

    @property
    @abstractmethod
    def corpus_options(self) -> dict[str, Any]:
        """The corpus options that load this task's targets."""

    @abstractmethod
    def encode_targets(self, utterances: Sequence[Utterance]) -> np.ndarray:
        """Return `y_true`, with one row per utterance."""

    @abstractmethod
    def assign_strata(self, y_true: np.ndarray) -> np.ndarray:
        """Return each row's stratum for stratified folds: the name of its class or rating range."""

    @abstractmethod
    def count_targets(self, y_true: np.ndarray) -> dict[str, int]:
        """Count the rows of each class, or the rated rows of each target."""

    # Fitting

    @abstractmethod
    def validate_training_targets(self, y_true: np.ndarray) -> None:
        """Raise `EmovoteError` if a training set has a single class or a constant target."""

    @abstractmethod
    def require_classification(self, option: str) -> None:
        """Raise `EmovoteError`, naming the classification-only `option`, if this is a regression task."""

    @abstractmethod
    def build_voter(self, classifier: Any, max_features: int | None = None) -> Voter:
        """Wrap a recipe's classifier in an unfitted voter."""

    @abstractmethod
    def resolve_rule(self, rule: str) -> str:
        """Return the member of `rules` that corresponds to a recipe's `rule`."""

    @abstractmethod
    def build_fusion(self, rule: str, weights: str = "equal") -> Any:
        """Build an unfitted fusion, with `fit(votes, y_true)`, `fuse(votes)`, `weights_` and `order_`."""

    @abstractmethod
    def build_fusion_from_config(self, config: FusionConfig) -> Any: ...

    @abstractmethod
    def rank_voters(self, votes: np.ndarray, y_true: np.ndarray, by: RankBy = "uar") -> np.ndarray:
        """Return voter indices by descending score (a stable sort), for `votes` of (n_voters, n_rows, n_outputs)."""

    @abstractmethod
    def find_best_subsets(
        self, votes: np.ndarray, y_true: np.ndarray, config: FusionConfig
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the best voter subset of each size, as a mask of shape (n_sizes, n_voters), and its score."""

    @abstractmethod
    def get_exhaustive_limit(self, config: FusionConfig) -> int:
        """Return the largest voter count for which the subset search is exhaustive."""

    @abstractmethod
    def compute_half_widths(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray | None:
        """Return each target's prediction interval half-width from out-of-fold `y_pred`; None for classification."""

    @abstractmethod
    def can_calibrate(self, y_train: np.ndarray, y_test: np.ndarray) -> bool:
        """Return whether a held-out corpus with targets `y_test` can be used to fit the inverse temperature."""

    # Metrics

    @abstractmethod
    def compute_statistics(
        self, y_true: np.ndarray, y_pred: np.ndarray, groups: np.ndarray, group_count: int
    ) -> np.ndarray:
        """Compute the sufficient statistics of the primary metric for each resampling group.

        Parameters
        ----------
        y_true : ndarray of shape (n_rows,) or (n_rows, n_targets)
        y_pred : ndarray of shape (n_rows, n_outputs)
        groups : ndarray of shape (n_rows,)
            Each row's group index, such as its speaker's, from 0 to `group_count` - 1.
        group_count : int

        Returns
        -------
        ndarray of shape (group_count, n_statistics)
            Sums, whose rows can be added or averaged.
        """

    @abstractmethod
    def compute_group_weights(self, statistics: np.ndarray) -> np.ndarray:
        """Return each group's weight in the primary metric. The weights sum to 1."""

    @abstractmethod
    def score_statistics(self, statistics: np.ndarray) -> np.ndarray:
        """Compute the primary metric from the sufficient statistics along the last axis."""

    @abstractmethod
    def compute_interval_from_statistics(self, statistics: np.ndarray) -> list[float]:
        """Compute the primary metric's 95% confidence interval from the statistics of independent groups."""

    @abstractmethod
    def compute_summary_metrics(self, y_true: np.ndarray, y_pred: np.ndarray) -> Scores:
        """Compute the metrics that are reported per fold, speaker and repeat."""

    @abstractmethod
    def compute_metrics(self, y_true: np.ndarray, y_pred: np.ndarray, groups: np.ndarray) -> Scores:
        """Compute the summary metrics, their confidence intervals over `groups`, and the per-output details."""

    @abstractmethod
    def compute_calibration_metrics(self, y_true: np.ndarray, y_pred: np.ndarray, half_widths: np.ndarray) -> Scores:
        """Compute the calibration error or the interval coverage. `half_widths` has one row per prediction."""

    @abstractmethod
    def select_card_metrics(self, scores: Scores) -> Scores:
        """Return the entries of `scores` that a model card stores."""

    @abstractmethod
    def format_score(self, score: float, sign: str = "") -> str: ...

    # Prediction tables

    @abstractmethod
    def decode_predictions(self, y_pred: np.ndarray) -> list[Any]:
        """Return each row's class name ("" if rejected), or its values by target name."""

    @abstractmethod
    def build_prediction_columns(
        self, y_true: np.ndarray, predictions: Mapping[str, np.ndarray]
    ) -> dict[str, list[Any]]:
        """Build the columns of `predictions.csv`. `predictions` is keyed by system, with the first as "predicted"."""

    @abstractmethod
    def list_external_columns(self, name: str) -> list[str]:
        """List the columns that can hold output `name` in an external system's table, in order of preference."""

    @abstractmethod
    def validate_external_prediction(self, values: np.ndarray) -> np.ndarray:
        """Validate an external system's `values` for one utterance, and return them as a row of `y_pred`."""

    def score(self, y_true: np.ndarray, y_pred: np.ndarray) -> float:
        """Compute the primary metric: UAR or mean CCC."""
        return float(self.score_statistics(self.compute_statistics(y_true, y_pred, np.zeros(len(y_true), int), 1)[0]))

    def compute_confidence_interval(self, y_true: np.ndarray, y_pred: np.ndarray, groups: np.ndarray) -> list[float]:
        """Compute the primary metric's 95% confidence interval, treating `groups` as independent."""
        return self.compute_interval_from_statistics(self.compute_statistics(y_true, y_pred, groups, groups.max() + 1))


def average_group_fractions(counts: np.ndarray) -> np.ndarray:
    """Return each group's fraction of `counts` (n_groups, n_outputs), averaged over the non-empty outputs."""
    counts = counts[:, counts.any(0)]
    return (counts / counts.sum(0)).mean(1)


def compute_prediction_interval(value: float, half_width: float, limits: Sequence[float]) -> tuple[float, float]:
    """Return the prediction interval around `value`, clipped to the lowest and highest training rating in `limits`."""
    lowest, highest = limits
    return max(value - half_width, min(lowest, value)), min(value + half_width, max(highest, value))


def get_target_column(target: str, targets: Sequence[str]) -> str:
    """Return the column of a predicted `target` in `predict`'s rows, prefixed if another column has its name.

    Only a model saved by an earlier release can have such a target.
    """
    is_taken = target in METADATA_COLUMNS or any(target in (f"{other}_low", f"{other}_high") for other in targets)
    return f"predicted_{target}" if is_taken else target
