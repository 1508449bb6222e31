"""Aggregate segment scores into predictions per speaker track or per segment. Evaluation shares the pooling."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from emovote.audio.segmentation.conversation import MARGIN_SECONDS, reject_short_turns
from emovote.audio.segmentation.reader import NO_SPEECH
from emovote.audio.segmentation.segmenter import Segmentation
from emovote.audio.segmentation.segments import RecordingInfo
from emovote.audio.segmentation.turns import SpeakerChannel, TimeRangeSet, Turn, find_competing_speech, merge_turns
from emovote.core.errors import Rejection
from emovote.core.folds import group_indices_by_value
from emovote.corpus.records import Utterance
from emovote.fusion.rules import normalize_weights
from emovote.inference.baseline.correction import BaselineEstimator, ScoreCorrector
from emovote.inference.formatting import OutputFormatter
from emovote.inference.prediction import BaselineKind, Prediction, get_recording_key
from emovote.inference.predictor import MAIN_HEAD, SegmentPrediction
from emovote.pipeline.extraction import RecordingResults
from emovote.pipeline.variants import TELEPHONE_BAND

_NO_TURNS = Rejection("no turns", "none of the speaker turns is for this recording")
_NO_SPEECH_IN_TURNS = Rejection("no speech", "voice activity detection found none in this speaker's turns")


def find_rejection(recording: RecordingInfo, predicted_seconds: float) -> Rejection | None:
    """Return the recording's rejection, if it is unreadable or less than half of its speech was predicted."""
    if recording.refusal:
        return recording.refusal
    return TELEPHONE_BAND if 2 * predicted_seconds < sum(info.seconds for info in recording.segments) else None


def pool_scores(scores: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Return the mean of `scores` of shape (segment_count, output_count), weighted by the segments' `seconds`."""
    return scores[0] if len(seconds) == 1 else normalize_weights(len(seconds), seconds) @ scores


def pool_scores_by_utterance(
    scores: np.ndarray, seconds: np.ndarray, utterance_indices: np.ndarray, utterance_count: int
) -> np.ndarray:
    """Pool the segment `scores` of each utterance. An utterance without predicted segments gets NaN."""
    pooled = np.full((utterance_count, scores.shape[1]), np.nan)
    pooled[utterance_indices] = scores
    has_several_segments = np.bincount(utterance_indices, minlength=utterance_count)[utterance_indices] > 1
    rows = np.flatnonzero(has_several_segments & ~np.isnan(scores).all(1))
    for utterance_index, indices in group_indices_by_value(utterance_indices[rows]).items() if len(rows) else ():
        pooled[utterance_index] = pool_scores(scores[rows[indices]], seconds[rows[indices]])
    return pooled


@dataclass(frozen=True)
class SpeakerTrack:
    """All segments of one speaker or channel, as if they were a recording of their own.

    `is_silent_speaker` marks a speaker whose turns have no speech, in a recording in which other turns have some.
    """

    utterance: Utterance
    segments: Sequence[SegmentPrediction]
    info: RecordingInfo
    competing_speech: TimeRangeSet = field(default_factory=TimeRangeSet)
    is_silent_speaker: bool = False

    def compute_overlap(self, segments: Sequence[SegmentPrediction]) -> float:
        """Return the fraction of the duration of `segments` in which another track has speech."""
        infos = [segment.info for segment in segments]
        overlap_seconds = sum(self.competing_speech.measure_overlap(info.start, info.end) for info in infos)
        return round(overlap_seconds / sum(info.seconds for info in infos), 3) if infos else 0.0


@dataclass(frozen=True)
class Aggregator:
    """Turn segment scores into `Prediction`s. `formatters` has one entry per head."""

    formatters: Mapping[str, OutputFormatter]
    baseline_estimator: BaselineEstimator | None = None

    @property
    def formatter(self) -> OutputFormatter:
        return self.formatters[MAIN_HEAD]

    def iter_track_predictions(self, recording: RecordingResults[SegmentPrediction]) -> Iterator[Prediction]:
        """Yield one prediction per speaker track."""
        yield from map(self._predict_track, split_tracks(recording))

    def iter_timeline(
        self, recording: RecordingResults[SegmentPrediction], *, is_stream: bool = False
    ) -> Iterator[Prediction]:
        """Yield one prediction per segment. Overlap and a file's baseline are known only at the recording's end."""
        if recording.utterance.is_conversation:
            yield from self._merge_timelines(split_tracks(recording))
            return
        corrector = self.create_corrector(recording.utterance)
        if corrector.needs_all_segments and not is_stream:
            segments: Iterable[SegmentPrediction] = corrector.correct_all(list(recording))
        else:
            segments = map(corrector.correct_next, recording)
        for segment in segments:
            yield self.format_segment(recording.utterance, segment)
        yield from list_rejections(recording.utterance, recording.info)

    def create_corrector(self, utterance: Utterance) -> ScoreCorrector:
        return ScoreCorrector(self.formatters, self.baseline_estimator, utterance)

    def pool_segments(
        self, utterance: Utterance, segments: Sequence[SegmentPrediction]
    ) -> tuple[dict[str, np.ndarray], BaselineKind]:
        """Return the scores of one row for the predicted `segments` of `utterance`, and the baseline that was used.

        With a baseline, the fused scores are the mean of the timeline's. Otherwise the prior is applied after pooling.
        """
        corrector = self.create_corrector(utterance)
        scores = corrector.apply_priors(_pool_heads(segments))
        corrected = corrector.correct_all(segments) if self.baseline_estimator else []
        baseline = next((row.baseline for row in corrected if row.baseline != BaselineKind.NONE), BaselineKind.NONE)
        if baseline != BaselineKind.NONE:
            scores = {
                head: np.vstack([pooled[:1], scores[head][1:]]) for head, pooled in _pool_heads(corrected).items()
            }
        return scores, baseline

    def format_segment(self, utterance: Utterance, segment: SegmentPrediction) -> Prediction:
        """Return the timeline row of a segment whose scores have been corrected."""
        info = segment.info
        prediction = _create_empty_prediction(utterance, info.start, info.end, info.lost_seconds)
        prediction = replace(prediction, channel=info.channel or prediction.channel)
        if not segment.scores:
            return replace(prediction, refusal=TELEPHONE_BAND)
        return self._fill_outputs(replace(prediction, mixed=info.mixed), segment.scores, segment.baseline)

    def _merge_timelines(self, tracks: Iterable[SpeakerTrack]) -> list[Prediction]:
        """A speaker whose turns have no speech gets no row, like a pause. A silent channel gets a rejection."""
        predictions, rejections = [], []
        for track in tracks:
            for segment in self.create_corrector(track.utterance).correct_all(track.segments):
                prediction = self.format_segment(track.utterance, segment)
                predictions.append(replace(prediction, overlap=track.compute_overlap([segment])))
            if not track.is_silent_speaker:
                rejections += list_rejections(track.utterance, track.info)
        return sorted(predictions, key=lambda prediction: prediction.times) + rejections

    def _predict_track(self, track: SpeakerTrack) -> Prediction:
        prediction = _create_empty_prediction(track.utterance, 0.0, track.info.seconds, track.info.format.lost_seconds)
        prediction = replace(prediction, overlap=track.compute_overlap(track.segments))
        segments = [segment for segment in track.segments if segment.scores]
        if refusal := find_rejection(track.info, sum(segment.info.seconds for segment in segments)):
            return replace(prediction, refusal=refusal)
        prediction = replace(prediction, mixed=all(segment.info.mixed for segment in segments))
        return self._fill_outputs(prediction, *self.pool_segments(track.utterance, segments))

    def _fill_outputs(
        self, prediction: Prediction, scores: Mapping[str, np.ndarray], baseline: BaselineKind
    ) -> Prediction:
        for head, formatter in self.formatters.items():
            prediction = formatter.fill_outputs(prediction, scores[head][0])
        return replace(prediction, votes=self.formatter.format_votes(scores[MAIN_HEAD][1:]), baseline=baseline.value)


def _pool_heads(segments: Sequence[SegmentPrediction]) -> dict[str, np.ndarray]:
    """Pool the scores of each head and system. `mixed` segments count only if there are no others."""
    segments = [segment for segment in segments if not segment.info.mixed] or segments
    seconds, pooled = np.array([segment.info.seconds for segment in segments]), {}
    for head in segments[0].scores:
        scores_by_system = np.array([segment.scores[head] for segment in segments]).swapaxes(0, 1)
        pooled[head] = np.array([pool_scores(scores, seconds) for scores in scores_by_system])
    return pooled


def list_rejections(utterance: Utterance, recording: RecordingInfo) -> list[Prediction]:
    """Return the row that ends the timeline of a rejected recording, or no row."""
    if not recording.refusal:
        return []
    prediction = _create_empty_prediction(utterance, 0.0, recording.seconds, recording.format.lost_seconds)
    return [replace(prediction, refusal=recording.refusal)]


def split_tracks(recording: RecordingResults[SegmentPrediction]) -> list[SpeakerTrack]:
    """Read a recording to its end. It is one track, unless it is a conversation with speech."""
    utterance, segments, info = recording.utterance, list(recording), recording.info
    if utterance.turns == () and info.refusal == NO_SPEECH:
        info = replace(info, refusal=_NO_TURNS)
    if not utterance.is_conversation or not segments:
        return [SpeakerTrack(utterance, segments, info)]
    segments_by_voice = defaultdict(list)
    for segment in segments:
        segments_by_voice[segment.info.voice].append(segment)
    if utterance.turns is None:
        # Without their margins, which can intersect where the speech does not.
        turns = [Turn(row.start + MARGIN_SECONDS, row.end - MARGIN_SECONDS, row.voice) for row in info.segments]
        competing_speech = {SpeakerChannel(index + 1): TimeRangeSet() for index in range(info.format.channels)}
        competing_speech |= find_competing_speech(turns)
    else:
        competing_speech = find_competing_speech(_assign_turn_channels(utterance.turns, info))
    return [
        _create_track(utterance, voice, segments_by_voice[voice], info, coverage)
        for voice, coverage in competing_speech.items()
    ]


def _create_track(
    utterance: Utterance,
    voice: SpeakerChannel,
    segments: Sequence[SegmentPrediction],
    recording: RecordingInfo,
    competing_speech: TimeRangeSet,
) -> SpeakerTrack:
    is_silent_speaker = bool(voice.speaker) and not segments and not recording.refusal
    refusal = recording.refusal or (None if segments else NO_SPEECH)
    if is_silent_speaker:
        turns = merge_turns(utterance.turns or (), Segmentation.pause)
        speaker_turns = [turn for turn in turns if turn.voice.speaker == voice.speaker]
        refusal = reject_short_turns(speaker_turns) or _NO_SPEECH_IN_TURNS
    info = replace(recording, segments=tuple(segment.info for segment in segments), refusal=refusal)
    channel, speaker = voice.channel or utterance.channel, voice.speaker or utterance.speaker
    track_utterance = replace(utterance, channel=channel, speaker=speaker)
    return SpeakerTrack(track_utterance, segments, info, competing_speech, is_silent_speaker)


def _assign_turn_channels(turns: Sequence[Turn], recording: RecordingInfo) -> list[Turn]:
    """Move each turn whose track has no segments to the channel on which its speaker has the most speech."""
    seconds: dict[SpeakerChannel, float] = defaultdict(float)
    for info in recording.segments:
        seconds[info.voice] += info.seconds
    main_voices = {voice.speaker: voice for voice in sorted(seconds, key=seconds.__getitem__)}
    return [
        turn if turn.voice in seconds else turn._replace(voice=main_voices.get(turn.voice.speaker, turn.voice))
        for turn in turns
    ]


def _create_empty_prediction(utterance: Utterance, start: float, end: float, lost_seconds: float) -> Prediction:
    """`start` and `end` are relative to the utterance's start."""
    prediction = Prediction(
        utterance.file,
        lost_seconds=round(lost_seconds, 3),
        channel=utterance.channel,
        speaker=utterance.speaker,
        recording=get_recording_key(utterance),
    )
    if end <= start:
        return prediction
    offset = utterance.start or 0.0
    return replace(prediction, start=round(offset + start, 3), end=round(offset + end, 3))
