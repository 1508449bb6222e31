"""Annotation schemes: validating a label or ratings, and scoring a prediction against the corpus's annotation.

An annotation is a set of cells in the corrections table: a label, or one rating per target.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from emovote.core.errors import EmovoteError
from emovote.core.text import normalize_name, truncate_text
from emovote.corpus.columns.targets import read_ratings
from emovote.corpus.columns.values import is_missing
from emovote.corpus.labels import find_multilabels, get_label_key, match_class, read_labels
from emovote.corpus.records import Cells, RawRow, Utterance
from emovote.evaluation.run import Run
from emovote.inference.prediction import Prediction
from emovote.report.escaping import escape_control_characters
from emovote.tasks.base import compute_prediction_interval

_MAX_LABEL_LENGTH = 60


class LabelScheme:
    """Class labels. `names` are the model's classes, which are displayed in the corpus's spelling."""

    kind = "classes"

    def __init__(self, names: Sequence[str], utterances: Sequence[Utterance]) -> None:
        labels = {utterance.label for utterance in utterances} - {""}
        self.utterances, self.columns = utterances, ["label"]
        self._corpus_classes = sorted(labels - find_multilabels(labels), key=str.casefold)
        self._display_names = {name: match_class(name, self._corpus_classes) or name for name in names}
        self._model_class_by_label = {label: match_class(label, names) for label in self._corpus_classes}

    def get_choices(self, corrections: Iterable[Cells]) -> list[str]:
        """Return the corpus's classes, then the model's other classes, then the custom labels in `corrections`."""
        custom_labels = (cells["label"] for cells in corrections)
        return list(dict.fromkeys([*self._corpus_classes, *self._display_names.values(), *custom_labels]))

    def get_adaptation_classes(self, reviewed_labels: Iterable[str]) -> list[str]:
        """Return the corpus's classes and the model's reviewed ones; for mostly unlabelled audio, all the model's."""
        is_labelled = 2 * sum(bool(utterance.label) for utterance in self.utterances) > len(self.utterances)
        reviewed = set(reviewed_labels)
        model_classes = [name for name in self._display_names.values() if not is_labelled or name in reviewed]
        return list(dict.fromkeys([*self._corpus_classes, *model_classes]))

    def validate_annotation(self, cells: Cells, choices: Sequence[str]) -> Cells:
        """Return the label as `train` parses it, matched to `choices` regardless of case. Raise if it is invalid."""
        (label,) = read_labels([cells.get("label", "")])
        for choice in choices:
            if get_label_key(choice) == get_label_key(label):
                return {"label": choice}
        if not label or len(label) > _MAX_LABEL_LENGTH or label != escape_control_characters(label):
            raise EmovoteError(f"A label must be 1 to {_MAX_LABEL_LENGTH} characters of plain text.")
        if is_missing(label):
            raise EmovoteError(f"'{label}' is read as a missing value. Skip the recording, or choose another label.")
        if label in find_multilabels([*choices, label]):
            raise EmovoteError(f"'{truncate_text(label)}' is parsed as several labels. Enter one label.")
        return {"label": label}

    def get_original_cells(self, utterance: Utterance) -> Cells:
        return {"label": utterance.label} if utterance.label else {}

    def get_predicted_cells(self, prediction: Prediction) -> Cells:
        return {"label": self._display_names[prediction.label]} if prediction.label else {}

    def serialize_prediction(self, prediction: Prediction) -> dict[str, Any]:
        return {
            **self.get_predicted_cells(prediction),
            "probabilities": [
                [self._display_names[name], probability] for name, probability in prediction.probabilities.items()
            ],
            "votes": [[voter, self._display_names.get(vote)] for voter, vote in prediction.votes.items()],
        }

    def iter_held_out_predictions(self, run: Run) -> Iterator[Prediction]:
        """Yield the fused prediction for each tested utterance of `run`."""
        names = run.task.names
        for probabilities, votes in zip(run.get_outputs(run.fusions[0]), _stack_votes(run), strict=True):
            labels = [None if np.isnan(vote[0]) else names[vote.argmax()] for vote in votes]
            yield Prediction(
                "",
                label=names[probabilities.argmax()],
                probabilities=dict(zip(names, probabilities.tolist(), strict=True)),
                votes=dict(zip(run.recognizers, labels, strict=True)),
            )

    def compute_uncertainty(self, prediction: Prediction) -> float:
        return 1 - max(prediction.probabilities.values())

    def compute_error(self, prediction: Prediction, utterance: Utterance) -> float:
        """Return the highest other probability minus that of the corpus's label, or NaN if the model lacks it."""
        label = self._model_class_by_label.get(utterance.label)
        if label is None:
            return math.nan
        other_probabilities = (probability for name, probability in prediction.probabilities.items() if name != label)
        return max(other_probabilities) - prediction.probabilities[label]


class RatingScheme:
    """Continuous ratings of the targets `names`. Uncertainty and error are in units of the interval's width."""

    kind = "numbers"

    def __init__(self, names: Sequence[str], utterances: Sequence[Utterance]) -> None:
        self.utterances, self.columns = _attach_ratings(utterances, names), list(names)

    def get_choices(self, corrections: Iterable[Cells]) -> list[str]:
        return self.columns

    def validate_annotation(self, cells: Cells, choices: Sequence[str]) -> Cells:
        """Parse the ratings in `cells`. At least one must be present."""
        row = RawRow(
            "", {normalize_name(target): cells.get(target, "").strip() for target in self.columns}, "The correction"
        )
        rated_targets = [target for target in self.columns if row.cells[normalize_name(target)]]
        if not rated_targets:
            raise EmovoteError("Enter at least one rating.")
        (ratings,) = read_ratings(row.location, [row], rated_targets)
        return {normalize_name(target): _format_ratings(ratings).get(target, "") for target in self.columns}

    def get_original_cells(self, utterance: Utterance) -> Cells:
        return _format_ratings(utterance.ratings, digits=5)

    def get_predicted_cells(self, prediction: Prediction) -> Cells:
        return _format_ratings(prediction.values, digits=5)

    def serialize_prediction(self, prediction: Prediction) -> dict[str, Any]:
        values = [[name, value, *prediction.intervals.get(name, ())] for name, value in prediction.values.items()]
        votes = [[voter, list(vote.values())] for voter, vote in prediction.votes.items()]
        return {"values": values, "votes": votes}

    def iter_held_out_predictions(self, run: Run) -> Iterator[Prediction]:
        """Yield the fused prediction for each tested utterance of `run`."""
        names, y_pred = run.task.names, run.get_outputs(run.fusions[0])
        columns = y_pred.tolist(), run.interval_half_widths.tolist(), run.rating_limits.tolist(), _stack_votes(run)
        for values, half_widths, limits, votes in zip(*columns, strict=True):
            by_target = zip(names, values, half_widths, limits, strict=True)
            by_voter = zip(run.recognizers, votes.tolist(), strict=True)
            yield Prediction(
                "",
                values=dict(zip(names, values, strict=True)),
                intervals={
                    name: compute_prediction_interval(value, half_width, target_limits)
                    for name, value, half_width, target_limits in by_target
                    if not math.isnan(half_width)
                },
                votes={
                    voter: dict(zip(names, vote, strict=True)) for voter, vote in by_voter if not math.isnan(vote[0])
                },
            )

    def compute_uncertainty(self, prediction: Prediction) -> float:
        """Return the standard deviation between the voters, averaged over the targets."""
        deviations = {name: np.std([vote[name] for vote in prediction.votes.values()]) for name in self.columns}
        return fmean(deviation / _get_interval_width(prediction, name) for name, deviation in deviations.items())

    def compute_error(self, prediction: Prediction, utterance: Utterance) -> float:
        rated = {name: rating for name, rating in utterance.ratings.items() if not math.isnan(rating)}
        errors = [
            abs(prediction.values[name] - rating) / _get_interval_width(prediction, name)
            for name, rating in rated.items()
        ]
        return fmean(errors) if errors else math.nan


AnnotationScheme = LabelScheme | RatingScheme
ANNOTATION_SCHEMES: dict[str, type[AnnotationScheme]] = {LabelScheme.kind: LabelScheme, RatingScheme.kind: RatingScheme}


def _stack_votes(run: Run) -> np.ndarray:
    """Return the voters' outputs, of shape (n_tested, n_voters, n_outputs)."""
    return np.stack([run.get_outputs(voter) for voter in run.recognizers], 1)


def _attach_ratings(utterances: Sequence[Utterance], targets: Sequence[str]) -> Sequence[Utterance]:
    """Return `utterances` with the ratings of those `targets` for which the corpus has a column."""
    rated_targets = [
        target for target in targets if any(utterance.columns.get(normalize_name(target)) for utterance in utterances)
    ]
    if not rated_targets:
        return utterances
    ratings = read_ratings(
        "The corpus",
        [RawRow(utterance.file, dict(utterance.columns), utterance.id) for utterance in utterances],
        rated_targets,
    )
    return [replace(utterance, ratings=row_ratings) for utterance, row_ratings in zip(utterances, ratings, strict=True)]


def _format_ratings(ratings: Mapping[str, float], digits: int = 10) -> Cells:
    return {target: f"{rating:.{digits}g}" for target, rating in ratings.items() if not math.isnan(rating)}


def _get_interval_width(prediction: Prediction, target: str) -> float:
    low, high = prediction.intervals.get(target, (0.0, 0.0))
    return high - low or 1.0
