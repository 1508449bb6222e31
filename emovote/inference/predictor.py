"""Predict the scores of each speech segment with all heads of a model, as the audio is read."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from emovote.audio.segmentation.segmenter import Segmentation
from emovote.audio.segmentation.segments import RecordingInfo, SegmentInfo
from emovote.audio.segmentation.turns import TimeRangeSet
from emovote.core.runtime.process import limit_blas_threads
from emovote.corpus.records import Utterance
from emovote.inference.prediction import BaselineKind
from emovote.pipeline.extraction import Extraction, RecordingResults, wrap_results
from emovote.pipeline.extractor import SegmentFeatures
from emovote.pipeline.resources import Resources
from emovote.recipes.recipe import Step
from emovote.training.fitted import FittedRecipe

log = logging.getLogger(__name__)

MAIN_HEAD = "main"
# Arousal and valence from the class positions. Its scores are the main head's probabilities under equal priors.
POSITION_HEAD = "positions"
_DUPLICATE_CHANNEL_FRACTION = 0.95


@dataclass(frozen=True)
class SegmentPrediction:
    """The scores of one segment by head name, which are empty if the segment is rejected.

    Each array has the shape (1 + voter_count, output_count): the fused scores, and then those of each voter.
    """

    info: SegmentInfo
    scores: Mapping[str, np.ndarray]
    baseline: BaselineKind = BaselineKind.NONE


@dataclass(frozen=True)
class Predictor:
    """Named heads over one extraction. `extractor_keys` maps each head's extractor keys to those of `extraction`."""

    heads: Mapping[str, FittedRecipe]
    extraction: Extraction
    extractor_keys: Mapping[str, Mapping[str, str]]

    @classmethod
    def from_heads(cls, heads: Mapping[str, FittedRecipe], segmentation: Segmentation, resources: Resources) -> Self:
        """Heads share every extractor that has the same name and options."""
        steps: list[Step] = []
        extractor_keys: dict[str, dict[str, str]] = {name: {} for name in heads}
        for name, fitted in heads.items():
            for step in fitted.recipe.extractors:
                shared = next((old for old in steps if (old.name, old.options) == (step.name, step.options)), None)
                if shared is None:
                    shared = replace(step, key=f"{name}/{step.key}")
                    steps.append(shared)
                extractor_keys[name][step.key] = shared.key
        extraction = Extraction.from_steps(
            segmentation, heads[MAIN_HEAD].variant_selector, steps, resources, cached=False
        )
        return cls(heads, extraction, extractor_keys)

    @property
    def normalizes_speakers(self) -> bool:
        return any(fitted.normalizes_speakers for fitted in self.heads.values())

    def predict_recordings(self, utterances: Sequence[Utterance]) -> Iterator[RecordingResults[SegmentPrediction]]:
        recordings = self.extraction.extract_recordings(utterances)
        if self.normalizes_speakers:
            return self._predict_jointly(recordings)
        return (recording.with_items(map(self.predict_segment, recording)) for recording in recordings)

    def predict_segment(self, segment: SegmentFeatures) -> SegmentPrediction:
        """Predict one segment alone.

        BLAS rounding depends on a batch's shape, and neither a stream's chunk size nor resuming may change a digit.
        """
        scores = {} if segment.variant is None else self._compute_scores([segment], [""], [0])[0]
        return SegmentPrediction(segment.info, scores)

    def _predict_jointly(
        self, recordings: Iterable[RecordingResults[SegmentFeatures]]
    ) -> Iterator[RecordingResults[SegmentPrediction]]:
        """Read all recordings first, since speaker normalization needs each speaker's mean."""
        buffered = [(recording.utterance, list(recording), recording.info) for recording in recordings]
        accepted, speakers, utterance_indices = [], [], []
        for index, (utterance, segments, _) in enumerate(buffered):
            for segment in segments:
                if segment.variant is not None:
                    accepted.append(segment)
                    speakers.append(_identify_speaker(utterance, segment.info))
                    utterance_indices.append(index)
        scores = iter(self._compute_scores(accepted, speakers, utterance_indices) if accepted else ())
        for utterance, segments, info in buffered:
            predictions = [SegmentPrediction(row.info, {} if row.variant is None else next(scores)) for row in segments]
            yield wrap_results(utterance, predictions, info)

    def _compute_scores(
        self, segments: Sequence[SegmentFeatures], speakers: Sequence[str], utterance_indices: Sequence[int]
    ) -> list[dict[str, np.ndarray]]:
        features = {
            extractor.key: extractor.stack_features([segment.features[extractor.key] for segment in segments])
            for extractor in self.extraction.extractors
        }
        scores = {}
        with limit_blas_threads():
            for name, fitted in self.heads.items():
                inputs = {key: features[shared_key] for key, shared_key in self.extractor_keys[name].items()}
                votes = fitted.run_recognizers(inputs, np.array(speakers), np.array(utterance_indices)).votes
                scores[name] = np.stack([fitted.fuse_votes(votes), *votes.values()], 1)
        return [{name: values[index] for name, values in scores.items()} for index in range(len(segments))]


def log_recording_warnings(
    recordings: Iterable[RecordingResults[SegmentPrediction]],
) -> Iterator[RecordingResults[SegmentPrediction]]:
    """Log the warnings about each recording at its end. Each is logged once, though a table has many rows per file."""
    logged_messages: set[str] = set()

    def iter_segments(recording: RecordingResults[SegmentPrediction]) -> Iterator[SegmentPrediction]:
        yield from recording
        for message in _iter_warnings(recording.utterance, recording.info):
            if message not in logged_messages:
                logged_messages.add(message)
                log.warning("%s", message)

    return (recording.with_items(iter_segments(recording)) for recording in recordings)


def _identify_speaker(utterance: Utterance, info: SegmentInfo) -> str:
    """Qualify a conversation's speakers by file, since a diarizer reuses its labels in each recording."""
    return f"{info.speaker or info.channel} of {utterance.file}" if utterance.is_conversation else utterance.speaker


def _iter_warnings(utterance: Utterance, recording: RecordingInfo) -> Iterator[str]:
    file, audio_format, turns = utterance.file, recording.format, utterance.turns or ()
    if audio_format.lost_seconds or audio_format.truncated:
        amount = f"{audio_format.lost_seconds:.2f} s of it" if audio_format.lost_seconds else "its end"
        yield f"{file} is damaged: {amount} could not be decoded. The prediction uses the rest."
    if audio_format.tracks > 1 and utterance.track is None:
        yield (
            f"{file} has {audio_format.tracks} audio tracks. The prediction uses the default, track "
            f"{audio_format.track}; set `track` to select another."
        )
    late_count = sum(turn.start > recording.seconds for turn in turns)
    if late_count and recording.seconds:
        yield (
            f"{file} ends at {recording.seconds:.1f} s, before {late_count} of its {len(turns)} turns begin. "
            "They may belong to another recording, or need `time_unit`."
        )
    if utterance.by_channel and utterance.turns is None and _has_duplicate_channels(recording):
        yield f"{file}: its channels seem to hold the same voices. To predict each speaker separately, pass `turns`."


def _has_duplicate_channels(recording: RecordingInfo) -> bool:
    """Return whether nearly all speech is on every channel at once, as when one microphone was saved as stereo."""
    channel_count, segments = recording.format.channels, recording.segments
    speech_seconds = TimeRangeSet((info.start, info.end) for info in segments).measure_overlap(0, recording.seconds)
    total_seconds = sum(info.seconds for info in segments)
    return channel_count > 1 and total_seconds > _DUPLICATE_CHANNEL_FRACTION * channel_count * speech_seconds
