"""Turn the equal-prior scores of segments into the scores of rows: the prior, the baseline and the class positions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from emovote.audio.segmentation.turns import SpeakerChannel
from emovote.corpus.records import Utterance
from emovote.inference.baseline.estimation import (
    SpeakerBaseline,
    StreamingBaseline,
    estimate_baseline,
    estimate_reference_baseline,
    is_mostly_neutral,
)
from emovote.inference.baseline.parameters import BaselineParameters
from emovote.inference.baseline.reference import ReferenceScores
from emovote.inference.formatting import OutputFormatter
from emovote.inference.prediction import BaselineKind
from emovote.inference.predictor import MAIN_HEAD, POSITION_HEAD, SegmentPrediction
from emovote.inference.prior import Prior


class BaselineEstimator:
    """The speaker baselines of one call. It keeps no state of the inputs, so no file affects another."""

    def __init__(
        self, parameters: BaselineParameters, prior: Prior, reference_scores: ReferenceScores | None = None
    ) -> None:
        self.class_indices, self.reference_scores = prior.class_indices, reference_scores
        self._parameters, self._prior = parameters, prior.expand(len(parameters.is_neutral))
        self._reference_baselines = {
            voice: estimate_reference_baseline(parameters, self._prior, *_stack_segments(segments))
            for voice, segments in (reference_scores.segments.items() if reference_scores else ())
        }

    @property
    def is_automatic(self) -> bool:
        """Whether a speaker without a reference gets a baseline from their own segments."""
        return is_mostly_neutral(self._prior, self._parameters.neutral_index)

    def find_reference_baseline(self, voice: SpeakerChannel) -> SpeakerBaseline | None:
        key = self.reference_scores.match_voice(voice) if self.reference_scores else None
        return None if key is None else self._reference_baselines[key]

    def estimate_baseline(self, segments: Sequence[SegmentPrediction]) -> SpeakerBaseline | None:
        return estimate_baseline(self._parameters, self._prior, *_stack_segments(segments))

    def start_stream(self) -> StreamingBaseline:
        return StreamingBaseline(self._parameters, self._prior)


class ScoreCorrector:
    """Correct the segments of one utterance. This is the only step that relates a segment to its speaker's others.

    `estimator` is None if no baseline applies. `mixed` segments are corrected, but do not affect a baseline.
    """

    def __init__(
        self, formatters: Mapping[str, OutputFormatter], estimator: BaselineEstimator | None, utterance: Utterance
    ) -> None:
        self._formatters, self._estimator, self._utterance = formatters, estimator, utterance
        self._streams: dict[SpeakerChannel, StreamingBaseline] = {}
        self._stream_baselines: dict[SpeakerChannel, SpeakerBaseline | None] = {}

    @property
    def needs_all_segments(self) -> bool:
        """Whether `correct_all` can differ from `correct_next`."""
        return self._estimator is not None and self._estimator.is_automatic

    def correct_all(self, segments: Sequence[SegmentPrediction]) -> list[SegmentPrediction]:
        """Correct a complete recording or speaker track. Each speaker's baseline uses all of their segments."""
        segments_by_voice = defaultdict(list)
        for segment in segments:
            if segment.scores and not segment.info.mixed:
                segments_by_voice[segment.info.voice].append(segment)
        baselines = {
            voice: self._estimator.estimate_baseline(voice_segments)
            for voice, voice_segments in segments_by_voice.items()
            if self._estimator
        }
        kind = BaselineKind.RECORDING
        return [self._correct_segment(segment, baselines.get(segment.info.voice), kind) for segment in segments]

    def correct_next(self, segment: SegmentPrediction) -> SegmentPrediction:
        """Correct the next segment of a stream, by itself and the earlier segments of its speaker."""
        info = segment.info
        if self._estimator and segment.scores and not info.mixed:
            stream = self._streams.setdefault(info.voice, self._estimator.start_stream())
            self._stream_baselines[info.voice] = stream.add_segment(segment.scores[MAIN_HEAD][0], info.seconds)
        return self._correct_segment(segment, self._stream_baselines.get(info.voice), BaselineKind.STREAM)

    def apply_priors(self, scores: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the scores of every head without a baseline."""
        scores = {POSITION_HEAD: scores[MAIN_HEAD][:1], **scores}
        return {head: item.apply_prior(scores[head]) for head, item in self._formatters.items() if head in scores}

    def _correct_segment(
        self, segment: SegmentPrediction, baseline: SpeakerBaseline | None, kind: BaselineKind
    ) -> SegmentPrediction:
        """A reference baseline has priority over `baseline`. Votes are not corrected, since it describes the fusion."""
        if not segment.scores:
            return segment
        info, scores, estimator = segment.info, self.apply_priors(segment.scores), self._estimator
        voice = SpeakerChannel(info.channel or self._utterance.channel, info.speaker or self._utterance.speaker)
        if estimator and (reference_baseline := estimator.find_reference_baseline(voice)):
            baseline, kind = reference_baseline, BaselineKind.REFERENCE
        if not (estimator and baseline):
            return replace(segment, scores=scores)
        arguments = _stack_segments([segment])
        fused = baseline.predict_proba(*arguments)[:, estimator.class_indices]
        scores[MAIN_HEAD] = np.vstack([fused, scores[MAIN_HEAD][1:]])
        if POSITION_HEAD in scores:
            scores[POSITION_HEAD] = baseline.compute_evidence(*arguments)
        return replace(segment, scores=scores, baseline=kind)


def _stack_segments(segments: Sequence[SegmentPrediction]) -> tuple[np.ndarray, np.ndarray]:
    """Return the fused probabilities and the durations."""
    probabilities = np.array([segment.scores[MAIN_HEAD][0] for segment in segments], float)
    return probabilities, np.array([segment.info.seconds for segment in segments])
