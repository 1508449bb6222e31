"""The classification task. Its primary metric is the unweighted average recall (UAR)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from emovote.core.errors import EmovoteError
from emovote.core.probability import REJECTED, compute_uar, to_class_indices
from emovote.core.storage.state import State, get_state, set_state
from emovote.corpus.labels import filter_model_classes, filter_shared_classes, is_rating_scale
from emovote.corpus.records import Corpus, Utterance
from emovote.fusion import search
from emovote.fusion.engine import DEFAULT_TRAINED_RULE, RULE_NAMES, TRAINED_RULES, Fusion, RankBy, rank_voters
from emovote.recipes.recipe import FusionConfig, to_classification_rule
from emovote.tasks.base import Scores, Task, average_group_fractions
from emovote.tasks.classification.metrics import (
    compute_calibration_error,
    compute_classification_metrics,
    compute_recall_interval,
    compute_uar_interval,
    count_correct_by_group,
)
from emovote.tasks.voter import Grouping, Voter, filter_fit_params

_MAX_CLASS_COUNT = 200
_SUM_TOLERANCE = 0.02
_SUMMARY_METRICS = ("uar", "accuracy", "macro_f1")


class ClassificationTask(Task):
    kind = names_key = "classes"
    score_key, score_name = "uar", "UAR"
    rules, trained_rules, default_rule = RULE_NAMES, tuple(TRAINED_RULES), DEFAULT_TRAINED_RULE

    @classmethod
    def from_utterances(cls, corpus_name: str, utterances: Sequence[Utterance]) -> Self:
        classes = sorted({utterance.label for utterance in utterances}, key=str.casefold)
        if len(classes) < 2:
            found = f"only one class, '{classes[0]}'" if classes else "none"
            raise EmovoteError(f"{corpus_name}: classification requires at least two classes; found {found}.")
        if is_rating_scale(classes):
            raise EmovoteError(
                f"{corpus_name}: its labels are {len(classes)} different numbers, such as {classes[1]}, so they are "
                "ratings and not classes. For regression, name that column with `target` instead of `label`."
            )
        if len(classes) > _MAX_CLASS_COUNT or len(classes) == len(utterances):
            raise EmovoteError(
                f"{corpus_name}: {len(classes)} different labels in {len(utterances)} utterances are too many to be "
                f"classes (the limit is {_MAX_CLASS_COUNT}, and a class needs several recordings). Check that "
                "`label` names the right column. For a numeric column, use `target`."
            )
        return cls(classes)

    @classmethod
    def align_corpora(cls, corpora: Sequence[Corpus]) -> list[Corpus]:
        return filter_shared_classes(corpora)

    def select_scorable_subset(self, corpus: Corpus, model_name: str) -> Corpus:
        if corpus.targets:
            raise EmovoteError(f"The model {model_name} is a classifier, so it cannot be scored with `target`.")
        return filter_model_classes(corpus, self.names, model_name)

    @property
    def corpus_options(self) -> dict[str, Any]:
        return {}

    def encode_targets(self, utterances: Sequence[Utterance]) -> np.ndarray:
        indices = {label: index for index, label in enumerate(self.names)}
        return np.array([indices[utterance.label] for utterance in utterances], int)

    def assign_strata(self, y_true: np.ndarray) -> np.ndarray:
        return np.array(self.names, object)[y_true]

    def count_targets(self, y_true: np.ndarray) -> dict[str, int]:
        return dict(sorted(Counter(self.assign_strata(y_true)).items()))

    def validate_training_targets(self, y_true: np.ndarray) -> None:
        if len(np.unique(y_true)) < 2:
            found = f"only the class '{self.names[y_true[0]]}'" if len(y_true) else "no utterances"
            raise EmovoteError(f"A training set has {found}. Each class needs recordings of several speakers.")

    def require_classification(self, option: str) -> None:
        pass

    def build_voter(self, classifier: Any, max_features: int | None = None) -> "ClassificationVoter":
        return ClassificationVoter(classifier, len(self.names), max_features)

    def resolve_rule(self, rule: str) -> str:
        return to_classification_rule(rule)

    def build_fusion(self, rule: str, weights: str = "equal") -> Fusion:
        return Fusion(self.resolve_rule(rule), weights=weights)

    def build_fusion_from_config(self, config: FusionConfig) -> Fusion:
        return config.build_fusion()

    def rank_voters(self, votes: np.ndarray, y_true: np.ndarray, by: RankBy = "uar") -> np.ndarray:
        return rank_voters(votes, y_true, by)

    def find_best_subsets(
        self, votes: np.ndarray, y_true: np.ndarray, config: FusionConfig
    ) -> tuple[np.ndarray, np.ndarray]:
        return search.find_best_subsets(
            votes, y_true, self.resolve_rule(config.rule), config.weights, ties=config.ties, rank_by=config.rank_by
        )

    def get_exhaustive_limit(self, config: FusionConfig) -> int:
        return search.get_exhaustive_limit(self.resolve_rule(config.rule), config.weights)

    def compute_half_widths(self, y_true: np.ndarray, y_pred: np.ndarray) -> None:
        """Return None: class probabilities have no prediction interval."""

    def can_calibrate(self, y_train: np.ndarray, y_test: np.ndarray) -> bool:
        return len(np.intersect1d(y_train, y_test)) > 1

    def compute_statistics(
        self, y_true: np.ndarray, y_pred: np.ndarray, groups: np.ndarray, group_count: int
    ) -> np.ndarray:
        """Return each group's correct count per class, followed by its support per class."""
        return np.hstack(
            count_correct_by_group(y_true, to_class_indices(y_pred) == y_true, groups, (group_count, len(self.names)))
        )

    def compute_group_weights(self, statistics: np.ndarray) -> np.ndarray:
        _, support = np.split(statistics, 2, axis=-1)
        return average_group_fractions(support)

    def score_statistics(self, statistics: np.ndarray) -> np.ndarray:
        return compute_uar(*np.split(statistics, 2, axis=-1))

    def compute_interval_from_statistics(self, statistics: np.ndarray) -> list[float]:
        return compute_uar_interval(*np.split(statistics, 2, axis=-1))

    def compute_summary_metrics(self, y_true: np.ndarray, y_pred: np.ndarray) -> Scores:
        scores = compute_classification_metrics(y_true, to_class_indices(y_pred), self.names)
        return {key: scores[key] for key in _SUMMARY_METRICS}

    def compute_metrics(self, y_true: np.ndarray, y_pred: np.ndarray, groups: np.ndarray) -> Scores:
        predicted_indices = to_class_indices(y_pred)
        return compute_classification_metrics(y_true, predicted_indices, self.names) | {
            "uar_interval": self.compute_confidence_interval(y_true, y_pred, groups),
            "accuracy_interval": compute_recall_interval(
                np.zeros_like(predicted_indices), predicted_indices == y_true, groups
            ),
        }

    def compute_calibration_metrics(self, y_true: np.ndarray, y_pred: np.ndarray, half_widths: np.ndarray) -> Scores:
        is_accepted = to_class_indices(y_pred) != REJECTED
        return {"calibration": compute_calibration_error(y_true[is_accepted], y_pred[is_accepted])}

    def select_card_metrics(self, scores: Scores) -> Scores:
        recalls = {label: metrics["recall"] for label, metrics in scores["classes"].items()}
        return {key: scores[key] for key in ("uar", "uar_interval", "accuracy")} | {"recall": recalls}

    def format_score(self, score: float, sign: str = "") -> str:
        return f"{100 * score:{sign}.1f}"

    def decode_predictions(self, y_pred: np.ndarray) -> list[Any]:
        names = np.array([*self.names, ""], object)  # the index of a rejected row, -1, selects ""
        return names[to_class_indices(y_pred)].tolist()

    def list_external_columns(self, name: str) -> list[str]:
        return [f"p_{name}"]

    def validate_external_prediction(self, values: np.ndarray) -> np.ndarray:
        """Renormalize `values`, whose sum can be below 1 if the external system has additional classes."""
        if not (values.min() >= 0 and 0 < values.sum() <= 1 + _SUM_TOLERANCE):
            raise EmovoteError(f"probabilities must lie between 0 and 1 and sum to 1 at most; got {values.tolist()}.")
        return values / values.sum()

    def build_prediction_columns(
        self, y_true: np.ndarray, predictions: Mapping[str, np.ndarray]
    ) -> dict[str, list[Any]]:
        labels_by_system = {
            system: self.decode_predictions(probabilities) for system, probabilities in predictions.items()
        }
        return {"label": self.assign_strata(y_true).tolist(), **labels_by_system}


class ClassificationVoter(Voter):
    """`class_indices` lists the classes of the training set. With a single class, the estimator is not fitted."""

    def __init__(self, estimator: Any, output_count: int, max_features: int | None = None) -> None:
        super().__init__(estimator, output_count, max_features)
        self.class_indices = np.arange(output_count)

    def fit_held_out(self, X: Any, y: np.ndarray, fold_indices: np.ndarray) -> np.ndarray:
        self.class_indices = np.unique(y)
        return self._expand_columns(self.estimator.fit_held_out(X, y, fold_indices))

    @property
    def has_window_votes(self) -> bool:
        return hasattr(self.estimator, "predict_segments")

    def predict_windows(self, X: Any) -> list[np.ndarray]:
        return [self._expand_columns(window_votes) for window_votes in self.estimator.predict_segments(X)]

    def to_state(self) -> State:
        return super().to_state() | {"state": get_state(self.estimator), "columns": self.class_indices}

    def load_state(self, state: State) -> Self:
        set_state(self.estimator, state["state"])
        self.class_indices = state["columns"]
        return super().load_state(state)

    def _fit_estimator(self, X: Any, y: np.ndarray, grouping: Grouping) -> None:
        self.class_indices = np.unique(y)
        if len(self.class_indices) > 1:
            self.estimator.fit(X, y, **filter_fit_params(self.estimator, grouping))

    def _predict_votes(self, X: Any) -> np.ndarray:
        is_fitted = len(self.class_indices) > 1
        return self._expand_columns(self.estimator.predict_proba(X) if is_fitted else np.ones((len(X), 1)))

    def _to_target_matrix(self, y: np.ndarray) -> np.ndarray:
        return np.eye(self.output_count)[y]

    def _expand_columns(self, probabilities: np.ndarray) -> np.ndarray:
        """Return `probabilities` over all the task's classes, with 0 for those missing from the training set."""
        expanded = np.zeros((len(probabilities), self.output_count))
        expanded[:, self.class_indices] = probabilities
        return expanded
