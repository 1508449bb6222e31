"""The segment predictions of each recording by speaker track, and their summaries."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from emovote.audio.segmentation.turns import SpeakerChannel
from emovote.corpus.labels import get_canonical_emotion
from emovote.corpus.records import Utterance
from emovote.inference.aggregation import pool_scores
from emovote.inference.formatting import ClassificationFormatter, OutputFormatter, RegressionFormatter, RowFormatter
from emovote.inference.prediction import UNSURE, Prediction, get_recording_key

_MAX_HIGHLIGHTS = 5
# Segments with the same label form one moment unless the gap between them exceeds this.
_MAX_GAP_SECONDS = 3.0
# A moment is ranked by its most confident seconds, so that neither one word nor a long uncertain passage comes first.
_RANKING_SECONDS = 3.0
_MIN_EXTREME_SECONDS = 1.0


@dataclass(frozen=True)
class Tier:
    """The predicted segments of one speaker track in time order. `name` is empty if there is only one unnamed track."""

    name: str
    voice: SpeakerChannel
    segments: Sequence[Prediction]
    errors: Sequence[str]


@dataclass(frozen=True)
class Timeline:
    """One recording, which lasts until `end` seconds."""

    file: str
    end: float
    tiers: Sequence[Tier]

    @property
    def has_predictions(self) -> bool:
        return any(tier.segments for tier in self.tiers)


def build_timelines(
    utterances: Sequence[Utterance], durations: Sequence[float], predictions: Iterable[Prediction]
) -> dict[str, Timeline]:
    """Group timeline rows by their `recording`. `durations` has the decoded seconds of each utterance."""
    rows, grouped_utterances, ends = defaultdict(list), defaultdict(list), defaultdict[str, float](float)
    for prediction in predictions:
        rows[prediction.recording].append(prediction)
        ends[prediction.recording] = max(ends[prediction.recording], prediction.times.end)
    for utterance, seconds in zip(utterances, durations, strict=True):
        key = get_recording_key(utterance)
        grouped_utterances[key].append(utterance)
        ends[key] = max(ends[key], round((utterance.start or 0.0) + seconds, 3))
    return {
        key: Timeline(group[0].file, ends[key], _build_tiers(group, rows[key]))
        for key, group in grouped_utterances.items()
    }


def _build_tiers(utterances: Sequence[Utterance], rows: Sequence[Prediction]) -> list[Tier]:
    rows_by_voice = defaultdict(list)
    for row in rows:
        rows_by_voice[SpeakerChannel(row.channel, row.speaker)].append(row)
    voices = sorted(rows_by_voice, key=lambda voice: voice.channel or 0)
    if any(row.is_predicted for row in rows):
        voices += _list_silent_speakers(utterances, rows)
    has_names = len(voices) > 1 or any(utterance.is_conversation for utterance in utterances)
    speaker_counts = Counter(voice.speaker for voice in voices)
    tiers = []
    for voice in voices:
        name = voice.speaker if voice.speaker and speaker_counts[voice.speaker] == 1 else str(voice)
        tiers.append(_build_tier(name if has_names else "", voice, rows_by_voice[voice]))
    return tiers


def _list_silent_speakers(utterances: Sequence[Utterance], rows: Sequence[Prediction]) -> list[SpeakerChannel]:
    """Return the speaker tracks that have turns but no rows."""
    speakers = {row.speaker for row in rows}
    voices = (turn.voice for utterance in utterances for turn in utterance.turns or ())
    return [voice for voice in dict.fromkeys(voices) if voice.speaker not in speakers]


def _build_tier(name: str, voice: SpeakerChannel, rows: Sequence[Prediction]) -> Tier:
    rows_by_times = {row.times: row for row in rows if row.is_predicted}  # a file may be listed twice
    errors = list(dict.fromkeys(row.error for row in rows if row.error))
    return Tier(name, voice, [rows_by_times[times] for times in sorted(rows_by_times)], errors)


@dataclass(frozen=True)
class Moment:
    """A salient time range. `name` is a class, or such as "highest_arousal". `score` is a probability or a value."""

    name: str
    start: float
    end: float
    score: float
    text: str


class Summarizer(ABC):
    """Summarize one tier. A moment's columns are `moment_prefix`, its name, and "_start", "_end" or `score_suffix`."""

    moment_prefix: str
    score_suffix: str

    def __init__(self, formatter: OutputFormatter) -> None:
        self.formatter = formatter

    @abstractmethod
    def compute_overall_cells(self, segments: Sequence[Prediction]) -> dict[str, float | None]:
        """Return the cells that describe the whole talk time."""

    @abstractmethod
    def list_moment_names(self) -> list[str]: ...

    @abstractmethod
    def find_moments(self, segments: Sequence[Prediction]) -> list[Moment]:
        """Return the moments in descending rank."""

    def find_highlights(self, segments: Sequence[Prediction]) -> list[Moment]:
        """Return the moments to show to a reader."""
        return self.find_moments(segments)

    def compute_moment_cells(self, segments: Sequence[Prediction]) -> dict[str, float | None]:
        top_moments = {moment.name: moment for moment in reversed(self.find_moments(segments))}
        cells = {}
        for name in self.list_moment_names():
            moment = top_moments.get(name)
            values = (moment.start, moment.end, round(moment.score, 4)) if moment else (None,) * 3
            for suffix, value in zip(("_start", "_end", self.score_suffix), values, strict=True):
                cells[f"{self.moment_prefix}{name}{suffix}"] = value
        return cells


class _ClassificationSummarizer(Summarizer):
    formatter: ClassificationFormatter
    moment_prefix, score_suffix = "peak_", "_p"

    def compute_overall_cells(self, segments: Sequence[Prediction]) -> dict[str, float | None]:
        total_seconds, cells = sum_talk_seconds(segments), {}
        for label in self.formatter.labels:
            seconds = sum_talk_seconds(segment for segment in segments if segment.label == label)
            cells[f"share_{label}"] = round(seconds / total_seconds, 4) if total_seconds else None
        return cells

    def list_moment_names(self) -> list[str]:
        return self.formatter.names

    def find_moments(self, segments: Sequence[Prediction]) -> list[Moment]:
        groups: list[list[Prediction]] = []
        for segment in _exclude_mixed_segments(segments):
            last = groups[-1][-1] if groups else None
            if last and last.label == segment.label and segment.times.start - last.times.end <= _MAX_GAP_SECONDS:
                groups[-1].append(segment)
            else:
                groups.append([segment])
        groups.sort(key=_compute_ranking_score, reverse=True)
        return [_merge_segments(group) for group in groups if group[0].label != UNSURE]

    def find_highlights(self, segments: Sequence[Prediction]) -> list[Moment]:
        moments = [moment for moment in self.find_moments(segments) if get_canonical_emotion(moment.name) != "neutral"]
        return moments[:_MAX_HIGHLIGHTS]


class _RegressionSummarizer(Summarizer):
    formatter: RegressionFormatter
    moment_prefix, score_suffix = "", ""

    def compute_overall_cells(self, segments: Sequence[Prediction]) -> dict[str, float | None]:
        return self.formatter.format_cells(average_values(segments, self.formatter) if segments else Prediction(""))

    def list_moment_names(self) -> list[str]:
        return [f"{extreme}_{name}" for name in self.formatter.names for extreme in ("highest", "lowest")]

    def find_moments(self, segments: Sequence[Prediction]) -> list[Moment]:
        candidates = _exclude_mixed_segments(segments)
        candidates = [segment for segment in candidates if segment.seconds >= _MIN_EXTREME_SECONDS] or candidates
        moments = []
        for name in self.formatter.names if candidates else ():
            values = np.array([segment.values[name] for segment in candidates])
            for extreme, index in (("highest", int(values.argmax())), ("lowest", int(values.argmin()))):
                text = f"{extreme} {name} {self.formatter.format_value(candidates[index], name)}"
                moments.append(Moment(f"{extreme}_{name}", *candidates[index].times, float(values[index]), text))
        return moments


_SUMMARIZER_TYPES: dict[str, type[Summarizer]] = {
    "classes": _ClassificationSummarizer,
    "numbers": _RegressionSummarizer,
}


def make_summarizer(formatter: OutputFormatter) -> Summarizer:
    return _SUMMARIZER_TYPES[formatter.kind](formatter)


def summarize_timelines(timelines: Iterable[Timeline], columns: RowFormatter) -> list[dict[str, Any]]:
    """Return one row per recording and speaker track."""
    return [_summarize_tier(timeline.file, tier, columns) for timeline in timelines for tier in timeline.tiers]


def sum_talk_seconds(segments: Iterable[Prediction]) -> float:
    return sum(segment.seconds for segment in segments)


def sum_overlap_seconds(segments: Sequence[Prediction]) -> float:
    return sum(segment.overlap * segment.seconds for segment in segments)


def average_values(segments: Sequence[Prediction], formatter: RegressionFormatter) -> Prediction:
    """Return the duration-weighted mean of the segments' values, with the intervals of a whole-track prediction."""
    segments = _exclude_mixed_segments(segments) or segments
    values = np.array([[segment.values[name] for name in formatter.names] for segment in segments])
    mean = pool_scores(values, np.array([segment.seconds for segment in segments]))
    return formatter.fill_values(Prediction(""), mean)


def _summarize_tier(file: str, tier: Tier, columns: RowFormatter) -> dict[str, Any]:
    segments, summarizer = tier.segments, make_summarizer(columns.formatter)
    row: dict[str, Any] = {"file": file}
    row |= {name: getattr(tier.voice, name) for name in ("channel", "speaker") if name in columns.metadata_columns}
    row["talk_seconds"] = round(float(sum_talk_seconds(segments)), 3)
    if "overlap" in columns.metadata_columns:
        row["overlap_seconds"] = round(float(sum_overlap_seconds(segments)), 3)
    row |= summarizer.compute_overall_cells(segments) | summarizer.compute_moment_cells(segments)
    highlights = [
        f"{moment.start:.1f}-{moment.end:.1f} s {moment.text}" for moment in summarizer.find_highlights(segments)
    ]
    row |= {"moments": "; ".join(highlights), "error": "; ".join(tier.errors) or None}
    for extra_summarizer in map(make_summarizer, columns.extra_formatters):
        row |= extra_summarizer.compute_overall_cells(segments) | extra_summarizer.compute_moment_cells(segments)
    return row


def _exclude_mixed_segments(segments: Sequence[Prediction]) -> Sequence[Prediction]:
    """Return the segments whose `mixed` flag is false. The others may reflect the overlapping speaker's emotion."""
    return [segment for segment in segments if not segment.mixed]


def _compute_ranking_score(segments: Sequence[Prediction]) -> float:
    """Integrate the confidence over the `_RANKING_SECONDS` in which it is highest."""
    confidences = np.array([segment.confidence for segment in segments])
    order = np.argsort(-confidences)
    elapsed_seconds = np.minimum(np.cumsum([segments[index].seconds for index in order]), _RANKING_SECONDS)
    return float(np.diff(elapsed_seconds, prepend=0) @ confidences[order])


def _merge_segments(segments: Sequence[Prediction]) -> Moment:
    label, confidences = segments[0].label or "", np.array([segment.confidence for segment in segments])
    probability = float(np.average(confidences, weights=[segment.seconds for segment in segments]))
    return Moment(label, segments[0].times.start, segments[-1].times.end, probability, f"{label} {probability:.0%}")
