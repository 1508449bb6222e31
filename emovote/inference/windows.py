"""Resample a timeline to a regular time series per speaker track: fixed windows, or a moving average."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from heapq import merge
from typing import Any

import numpy as np

from emovote.audio.io.pipes import Pipe
from emovote.audio.segmentation.turns import SpeakerChannel, TimeRange
from emovote.corpus.records import Utterance
from emovote.inference.aggregation import pool_scores
from emovote.inference.formatting import OutputFormatter
from emovote.inference.prediction import Prediction, get_recording_key
from emovote.pipeline.extraction import RecordingResults
from emovote.pipeline.variants import TELEPHONE_BAND


@dataclass
class _TrackState:
    """The index of a track's next window, and its segments that end after that window's start."""

    next_index: int
    segments: deque[Prediction] = field(default_factory=deque)
    lost_seconds: float = 0.0


class WindowResampler:
    """Turn the timeline rows of one utterance into one row per window and speaker track.

    Window `i` starts `i * window_seconds` after the start of the file, and is clipped to the utterance. Its outputs are
    the mean of the segments that it intersects, weighted by the intersection. Without speech it has no outputs.
    Only the segments of windows that have not been returned are retained.
    """

    def __init__(self, utterance: Utterance, window_seconds: float, formatters: Iterable[OutputFormatter]) -> None:
        self._utterance, self._window_seconds, self._formatters = utterance, window_seconds, list(formatters)
        self._start_seconds = round(utterance.start or 0.0, 3)
        self._tracks: dict[SpeakerChannel, _TrackState] = {}
        self._rejections: list[Prediction] = []

    def add_rows(self, rows: Iterable[Prediction]) -> None:
        """Add timeline rows. Those of one speaker track must be in time order."""
        for row in rows:
            if row.refusal in (None, TELEPHONE_BAND):
                self._get_track(SpeakerChannel(row.channel, row.speaker)).segments.append(row)
            else:
                self._rejections.append(row)

    def iter_complete_windows(self, horizon_seconds: float = 0.0) -> Iterator[Prediction]:
        """Yield the windows that no later row can change. No later row starts before `horizon_seconds`."""
        limits = {
            voice: max(horizon_seconds, track.segments[-1].times.end if track.segments else 0.0)
            for voice, track in self._tracks.items()
        }
        return self._merge_tracks(limits, is_final=False)

    def iter_remaining_windows(self, duration_seconds: float) -> Iterator[Prediction]:
        """Yield the windows up to the utterance's end, and then the rows that reject a whole track or recording."""
        if self._tracks:
            speakers = {row.speaker for row in self._rejections} | {voice.speaker for voice in self._tracks}
            for turn in self._utterance.turns or ():
                if turn.voice.speaker not in speakers:
                    self._get_track(turn.voice)
        segment_ends = (track.segments[-1].times.end for track in self._tracks.values() if track.segments)
        end_seconds = max([round(self._start_seconds + duration_seconds, 3), *segment_ends])
        yield from self._merge_tracks(dict.fromkeys(self._tracks, end_seconds), is_final=True)
        yield from self._rejections

    def _get_track(self, voice: SpeakerChannel) -> _TrackState:
        if voice not in self._tracks:
            self._tracks[voice] = _TrackState(int(self._start_seconds / self._window_seconds))
        return self._tracks[voice]

    def _merge_tracks(self, limits: dict[SpeakerChannel, float], *, is_final: bool) -> Iterator[Prediction]:
        voices = sorted(limits, key=lambda voice: voice.channel or 0)
        series = [self._iter_track_windows(voice, limits[voice], is_final) for voice in voices]
        return merge(*series, key=lambda row: row.times.start)

    def _iter_track_windows(self, voice: SpeakerChannel, limit_seconds: float, is_final: bool) -> Iterator[Prediction]:
        track = self._tracks[voice]
        while True:
            start, end = (round((track.next_index + offset) * self._window_seconds, 3) for offset in (0, 1))
            if start >= limit_seconds or (end > limit_seconds and not is_final):
                return
            track.next_index += 1
            window = TimeRange(max(start, self._start_seconds), min(end, limit_seconds))
            if window.seconds > 0:
                yield self._predict_window(voice, track, window)

    def _predict_window(self, voice: SpeakerChannel, track: _TrackState, window: TimeRange) -> Prediction:
        while track.segments and track.segments[0].times.end <= window.start:
            track.segments.popleft()
        segments = []
        for segment in track.segments:
            if segment.times.start >= window.end:
                break
            segments.append(segment)
            track.lost_seconds = segment.lost_seconds
        row = Prediction(
            self._utterance.file,
            *window,
            lost_seconds=track.lost_seconds,
            channel=voice.channel,
            speaker=voice.speaker,
            recording=get_recording_key(self._utterance),
        )
        return self._pool_segments(row, segments) if segments else row

    def _pool_segments(self, row: Prediction, segments: Sequence[Prediction]) -> Prediction:
        """As for a whole track, half of the speech must be predicted, and `mixed` segments are the last resort."""
        seconds = _measure_intersections(segments, row.times)
        row = replace(row, overlap=round(float(np.average([item.overlap for item in segments], weights=seconds)), 3))
        if 2 * seconds[[segment.is_predicted for segment in segments]].sum() < seconds.sum():
            return replace(row, refusal=TELEPHONE_BAND)
        segments = [segment for segment in segments if segment.is_predicted]
        segments = [segment for segment in segments if not segment.mixed] or segments
        seconds = _measure_intersections(segments, row.times)
        for formatter in self._formatters:
            outputs = [formatter.get_values(segment) for segment in segments]
            mean = pool_scores(np.array([[output[name] for name in formatter.names] for output in outputs]), seconds)
            row = formatter.fill_values(row, mean)
        votes = {voter: _pool_votes([item.votes[voter] for item in segments], seconds) for voter in segments[0].votes}
        return replace(row, votes=votes, mixed=segments[0].mixed, baseline=segments[-1].baseline)


def resample_timeline(
    recording: RecordingResults[Prediction], window_seconds: float | None, formatters: Iterable[OutputFormatter]
) -> RecordingResults[Prediction]:
    """Return the windows of a recording's timeline rows, or with `window_seconds=None` the rows themselves."""
    if window_seconds is None:
        return recording
    resampler = WindowResampler(recording.utterance, window_seconds, formatters)
    return recording.with_items(_iter_windows(recording, resampler))


def _iter_windows(recording: RecordingResults[Prediction], resampler: WindowResampler) -> Iterator[Prediction]:
    """A file is read to its end first, so that the rows of all its tracks are in time order."""
    for row in recording:
        resampler.add_rows([row])
        if isinstance(recording.utterance.audio, Pipe):
            yield from resampler.iter_complete_windows()
    yield from resampler.iter_remaining_windows(recording.info.seconds)


def compute_moving_average(
    segments: Sequence[Prediction], values: Sequence[float], times: np.ndarray, window_seconds: float
) -> np.ndarray:
    """Return the mean of the segments' `values` around each of `times`, or NaN where the window has no speech.

    A moment of speech has a weight that falls linearly from the window's center to its edges.
    """
    offsets = np.clip((np.array([row.times for row in segments]) - times[:, None, None]) / (window_seconds / 2), -1, 1)
    weights = np.diff(offsets - offsets * np.abs(offsets) / 2)[..., 0]  # the integral of 1 - |offset|
    totals = weights.sum(1)
    return np.divide(weights @ values, totals, out=np.full(len(times), np.nan), where=totals > 1e-9)


def _measure_intersections(segments: Sequence[Prediction], window: TimeRange) -> np.ndarray:
    """Return the seconds of each segment that lie in `window`."""
    return np.diff(np.clip([segment.times for segment in segments], *window)).ravel()


def _pool_votes(votes: Sequence[Any], seconds: np.ndarray) -> Any:
    """Return the label with the most `seconds`, or for regression the weighted mean of each target."""
    if isinstance(votes[0], dict):
        return {name: float(np.average([vote[name] for vote in votes], weights=seconds)) for name in votes[0]}
    seconds_by_label: Counter[str] = Counter()
    for label, duration in zip(votes, seconds, strict=True):
        seconds_by_label[label] += duration
    return seconds_by_label.most_common(1)[0][0]
