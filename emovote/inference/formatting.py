"""Format a head's scores as a label with probabilities or as values with intervals, and a prediction as a row."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emovote.core.column_names import get_vote_column
from emovote.core.display import Records
from emovote.core.errors import EmovoteError
from emovote.corpus.records import Utterance
from emovote.inference.baseline.estimation import is_mostly_neutral
from emovote.inference.options import AUTO_BASELINE, NO_BASELINE, PredictionOptions
from emovote.inference.prediction import UNSURE, BaselineKind, Prediction
from emovote.inference.prior import make_prior
from emovote.inference.serialization.model_file import POSITION_NAMES, StoredModel
from emovote.tasks.base import compute_prediction_interval, get_target_column

_MAX_CLASSES_SHOWN = 3


class OutputFormatter(ABC):
    """The outputs of one head. `names` are the selected classes, or the regression targets."""

    kind: str
    names: list[str]
    voters: list[str]
    uses_baseline = False  # whether a speaker with enough speech is corrected by a baseline

    @abstractmethod
    def __init__(self, model: StoredModel, options: PredictionOptions) -> None: ...

    def apply_prior(self, scores: np.ndarray) -> np.ndarray:
        """Apply the options `prior` and `classes` along the last axis of `scores`."""
        return scores

    def list_notes(self) -> list[str]:
        """Return the notes about the prior that accompany an evaluation score."""
        return []

    def describe_prior(self) -> str:
        """Return the prior as short text, or "" for regression."""
        return ""

    def describe_baseline(self, predictions: Iterable[Prediction] | None = None) -> str:
        """Return the baseline that `predictions` used as short text, or without them the setting; "" for regression."""
        return ""

    @abstractmethod
    def fill_outputs(self, prediction: Prediction, scores: np.ndarray) -> Prediction:
        """Return `prediction` with the fused `scores`, of shape (len(names),)."""

    def fill_values(self, prediction: Prediction, targets: np.ndarray) -> Prediction:
        """Like `fill_outputs`, for `targets` on the scale of `get_values`."""
        return self.fill_outputs(prediction, targets)

    @abstractmethod
    def get_values(self, prediction: Prediction) -> dict[str, float]:
        """Return the probabilities or target values of `prediction`, by name."""

    @abstractmethod
    def format_votes(self, scores: np.ndarray) -> dict[str, Any]:
        """Return `Prediction.votes` for `scores` of shape (len(voters), len(names))."""

    @abstractmethod
    def format_cells(self, prediction: Prediction) -> dict[str, Any]: ...

    @abstractmethod
    def format_vote_cells(self, prediction: Prediction, voters: Sequence[str]) -> dict[str, Any]: ...

    @abstractmethod
    def format_text(self, prediction: Prediction) -> str:
        """Return the label or the values as short text."""

    @abstractmethod
    def format_details(self, prediction: Prediction, voters: Sequence[str]) -> list[str]:
        """Return the phrases that accompany the short text: the top probabilities, and the votes of `voters`."""

    def describe_outputs(self, prediction: Prediction, voters: Sequence[str] = ()) -> str:
        """Return the short text and its details, for people. A question mark follows a doubtful label."""
        text, details = self.format_text(prediction), self.format_details(prediction, voters)
        if text == prediction.label != UNSURE and prediction.is_doubtful:
            text += "?"
        return f"{text} ({', '.join(details)})" if details else text

    @abstractmethod
    def list_records(self) -> Records:
        """Return one display record per name."""


class ClassificationFormatter(OutputFormatter):
    kind = "classes"

    def __init__(self, model: StoredModel, options: PredictionOptions) -> None:
        if not 0 <= options.min_confidence <= 1:
            raise EmovoteError(f"`min_confidence` must be a probability, from 0 to 1; got {options.min_confidence}.")
        self._prior = make_prior(model.fitted.classes, model.prior, options.prior, options.classes)
        self._min_confidence, self._baseline = options.min_confidence, options.baseline
        self._has_automatic_baseline = (
            options.baseline != NO_BASELINE
            and model.neutral_index is not None
            and is_mostly_neutral(self._prior.expand(len(model.fitted.classes)), model.neutral_index)
        )
        self.uses_baseline = self._has_automatic_baseline or options.baseline not in (AUTO_BASELINE, NO_BASELINE)
        self.names, self.voters = self._prior.classes, list(model.fitted.voters)
        self.labels = [*self.names, UNSURE] if options.min_confidence else self.names

    def apply_prior(self, scores: np.ndarray) -> np.ndarray:
        return self._prior.apply(scores)

    def list_notes(self) -> list[str]:
        if self._prior.is_uniform:
            return []
        return [f'The model used this prior: {self._prior}. For a balanced test set, pass `prior="equal"`.']

    def describe_prior(self) -> str:
        return str(self._prior)

    def describe_baseline(self, predictions: Iterable[Prediction] | None = None) -> str:
        descriptions: dict[str, str] = {
            BaselineKind.RECORDING: "estimated from the recording",
            BaselineKind.STREAM: "estimated from the stream so far",
            BaselineKind.REFERENCE: f"neutral speech in {self._baseline}",
        }
        if predictions is not None:
            kinds = {prediction.baseline for prediction in predictions}
            if used := [text for kind, text in descriptions.items() if kind in kinds]:
                return ", or ".join(used)
        elif self._baseline not in (AUTO_BASELINE, NO_BASELINE):
            return descriptions[BaselineKind.REFERENCE]
        if not self._has_automatic_baseline:
            return "none"
        return (
            "estimated per speaker, where there is enough speech" if predictions is None else "none (too little speech)"
        )

    def fill_outputs(self, prediction: Prediction, scores: np.ndarray) -> Prediction:
        label = self.names[scores.argmax()] if scores.max() >= self._min_confidence else UNSURE
        return replace(prediction, label=label, probabilities=dict(zip(self.names, scores.tolist(), strict=True)))

    def get_values(self, prediction: Prediction) -> dict[str, float]:
        return prediction.probabilities

    def format_votes(self, scores: np.ndarray) -> dict[str, Any]:
        return {voter: self.names[index] for voter, index in zip(self.voters, scores.argmax(1), strict=True)}

    def format_cells(self, prediction: Prediction) -> dict[str, Any]:
        return {"label": prediction.label} | {f"p_{name}": prediction.probabilities.get(name) for name in self.names}

    def format_vote_cells(self, prediction: Prediction, voters: Sequence[str]) -> dict[str, Any]:
        return {get_vote_column(voter): prediction.votes.get(voter) for voter in voters}

    def format_text(self, prediction: Prediction) -> str:
        return prediction.label or ""

    def format_details(self, prediction: Prediction, voters: Sequence[str]) -> list[str]:
        top_classes = sorted(prediction.probabilities.items(), key=lambda item: -item[1])[:_MAX_CLASSES_SHOWN]
        probabilities = [f"{label} {probability:.0%}" for label, probability in top_classes]
        return probabilities + [f"{voter}: {prediction.votes[voter]}" for voter in voters]

    def list_records(self) -> Records:
        pairs = zip(self.names, self._prior.probabilities, strict=True)
        return [{"class": name, "prior": probability} for name, probability in pairs]


class RegressionFormatter(OutputFormatter):
    """Intervals stay within the training range. A target has none if training held out too few residuals."""

    kind = "numbers"

    def __init__(self, model: StoredModel, options: PredictionOptions) -> None:
        fitted = model.fitted
        class_options = {"classes": options.classes, "prior": options.prior, "min_confidence": options.min_confidence}
        for name, value in class_options.items():
            if value:
                fitted.task.require_classification(f"`{name}`")
        self.names, self.voters = list(fitted.task.names), list(fitted.voters)
        half_widths = zip(
            self.names,
            [] if fitted.interval_half_widths is None else fitted.interval_half_widths.tolist(),
            strict=False,
        )
        self._half_widths = {name: half_width for name, half_width in half_widths if not math.isnan(half_width)}
        self._limits = dict(zip(self.names, fitted.primary_ensemble.fusion.limits_.T.tolist(), strict=True))

    def fill_outputs(self, prediction: Prediction, scores: np.ndarray) -> Prediction:
        return self.fill_values(prediction, scores)

    def fill_values(self, prediction: Prediction, targets: np.ndarray) -> Prediction:
        """Return `prediction` with one value of `targets` per name, and its interval."""
        values = dict(zip(self.names, targets.tolist(), strict=True))
        intervals = {
            name: compute_prediction_interval(values[name], half_width, self._limits[name])
            for name, half_width in self._half_widths.items()
        }
        return replace(prediction, values=prediction.values | values, intervals=prediction.intervals | intervals)

    def get_values(self, prediction: Prediction) -> dict[str, float]:
        return prediction.values

    def format_votes(self, scores: np.ndarray) -> dict[str, Any]:
        pairs = zip(self.voters, scores.tolist(), strict=True)
        return {voter: dict(zip(self.names, values, strict=True)) for voter, values in pairs}

    def format_cells(self, prediction: Prediction) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for name in self.names:
            column = get_target_column(name, self.names)
            low, high = prediction.intervals.get(name, (None, None))
            cells |= {column: prediction.values.get(name), f"{column}_low": low, f"{column}_high": high}
        return cells

    def format_vote_cells(self, prediction: Prediction, voters: Sequence[str]) -> dict[str, Any]:
        return {f"{voter}_{name}": prediction.votes.get(voter, {}).get(name) for voter in voters for name in self.names}

    def format_text(self, prediction: Prediction) -> str:
        return ", ".join(f"{name} {self.format_value(prediction, name)}" for name in self.names)

    def format_value(self, prediction: Prediction, name: str) -> str:
        value = self.format_number(prediction.values[name], name)
        if name not in prediction.intervals:
            return value
        low, high = (self.format_number(bound, name) for bound in prediction.intervals[name])
        return f"{value} ({low} to {high})"

    def format_number(self, value: float, name: str) -> str:
        """Format `value` with the decimals that give the target's interval half-width two significant digits."""
        half_width = self._half_widths.get(name)
        if not half_width:
            return f"{value:.4g}"
        return f"{value:z.{max(1 - math.floor(math.log10(half_width)), 0)}f}"

    def format_details(self, prediction: Prediction, voters: Sequence[str]) -> list[str]:
        phrases = []
        for voter in voters:
            values = [self.format_number(value, name) for name, value in prediction.votes[voter].items()]
            phrases.append(f"{voter}: {' / '.join(values)}")
        return phrases

    def list_records(self) -> Records:
        return [{"target": name, "margin": self._half_widths.get(name)} for name in self.names]


class PositionFormatter(RegressionFormatter):
    """Arousal and valence: the mean of the class positions, weighted by the probabilities under equal priors."""

    def __init__(self, model: StoredModel, options: PredictionOptions) -> None:
        self.names, self.voters, self._half_widths = list(POSITION_NAMES), [], {}
        self._positions = np.array([(model.class_positions or {})[label] for label in model.fitted.classes])

    def fill_outputs(self, prediction: Prediction, scores: np.ndarray) -> Prediction:
        """`scores` has the probabilities of all the model's classes."""
        return self.fill_values(prediction, scores @ self._positions)

    def format_cells(self, prediction: Prediction) -> dict[str, Any]:
        return {name: prediction.values.get(name) for name in self.names}

    def format_number(self, value: float, name: str) -> str:
        return f"{value:+z.2f}"


_FORMATTER_TYPES: dict[str, type[OutputFormatter]] = {
    formatter_type.kind: formatter_type for formatter_type in (ClassificationFormatter, RegressionFormatter)
}


def make_formatter(model: StoredModel, options: PredictionOptions) -> OutputFormatter:
    return _FORMATTER_TYPES[model.fitted.task.kind](model, options)


@dataclass(frozen=True)
class RowFormatter:
    """The columns of prediction rows: the main head's, some metadata fields of `Prediction`, and further heads'."""

    formatter: OutputFormatter
    voters: Sequence[str]
    metadata_columns: Sequence[str]
    extra_formatters: Sequence[OutputFormatter] = ()

    @property
    def formatters(self) -> list[OutputFormatter]:
        """The formatters of all heads, with the main head's first."""
        return [self.formatter, *self.extra_formatters]

    def format_row(self, prediction: Prediction) -> dict[str, Any]:
        cells = {
            "file": prediction.file,
            "start": prediction.start,
            "end": prediction.end,
            **self.formatter.format_cells(prediction),
            "error": prediction.error,
            **self.formatter.format_vote_cells(prediction, self.voters),
            "lost_seconds": prediction.lost_seconds,
            **{name: getattr(prediction, name) for name in self.metadata_columns},
        }
        for formatter in self.extra_formatters:
            cells |= formatter.format_cells(prediction)
        if self.voters and self.formatter.uses_baseline:  # votes are not corrected, so this explains a difference
            cells["speaker_baseline"] = prediction.baseline if prediction.is_predicted else None
        return cells


def list_metadata_columns(utterances: Sequence[Utterance], *, has_channels: bool) -> list[str]:
    """Return those of "channel", "speaker" and "overlap" that apply to some utterance.

    `has_channels` means that rows may have a channel although no utterance selects one.
    """
    is_required = {
        "channel": has_channels or any(utterance.channel or utterance.by_channel for utterance in utterances),
        "speaker": any(utterance.speaker or utterance.turns is not None for utterance in utterances),
        "overlap": any(utterance.is_conversation for utterance in utterances),
    }
    return [name for name in is_required if is_required[name]]
