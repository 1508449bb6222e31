"""Detect the speech segments of one signal or of each channel, and measure their metadata."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from emovote.audio.bandwidth import FULL_BAND, bandwidth
from emovote.audio.clip import SAMPLING_RATE, Format
from emovote.audio.dsp.augmentation import limit_bandwidth
from emovote.audio.dsp.crosstalk import StreamingCrosstalkGate
from emovote.audio.segmentation.channel_separation import SeparationDetector
from emovote.audio.segmentation.segmenter import Segmentation
from emovote.audio.segmentation.segments import SpeechSegment

# A shorter segment may lack high frequencies by chance, so it inherits the bandwidth of the previous one.
_MIN_BANDWIDTH_SECONDS = 1.5


class SegmentDetector:
    """Split a 16 kHz mono stream into speech segments with complete metadata. Earlier segments are not retained."""

    def __init__(self, segmentation: Segmentation, audio_format: Format, channel: int | None = None) -> None:
        self._segmentation, self._format, self._channel = segmentation, audio_format, channel
        self._segmenter, self._offset_seconds = segmentation.create_segmenter(), 0.0
        self._bandwidth_hz: float | None = None

    @property
    def earliest_open_seconds(self) -> float:
        """No later segment starts before this time."""
        return self._offset_seconds + self._segmenter.earliest_open_seconds

    def feed(self, block: np.ndarray) -> list[SpeechSegment]:
        return [self._measure_segment(segment) for segment in self._segmenter.feed(block)]

    def close(self) -> list[SpeechSegment]:
        return [self._measure_segment(segment) for segment in self._segmenter.close()]

    def resume_at(self, start_seconds: float) -> None:
        """After `close`, continue with audio that begins at `start_seconds`."""
        self._segmenter, self._offset_seconds = self._segmentation.create_segmenter(), start_seconds

    def _measure_segment(self, segment: SpeechSegment) -> SpeechSegment:
        cutoff_hz = self._segmentation.band
        samples = limit_bandwidth(segment.samples, cutoff_hz) if cutoff_hz < FULL_BAND else segment.samples
        if self._bandwidth_hz is None or segment.info.seconds >= _MIN_BANDWIDTH_SECONDS:
            self._bandwidth_hz = min(bandwidth(segment.samples), self._format.sampling_rate / 2, cutoff_hz)
        info = replace(
            segment.info,
            start=self._offset_seconds + segment.start,
            end=self._offset_seconds + segment.end,
            digest=hashlib.sha256(np.ascontiguousarray(samples).data).hexdigest()[:32],
            bandwidth=self._bandwidth_hz,
            lost_seconds=self._format.lost_seconds,
            channel=self._channel,
        )
        return SpeechSegment(info, samples)


class ChannelSegmenter:
    """Segment 16 kHz channels. A segment is returned once no other channel can yield one that starts earlier."""

    def __init__(self, segmentation: Segmentation, audio_format: Format, channel_count: int) -> None:
        self._detectors = [SegmentDetector(segmentation, audio_format, index + 1) for index in range(channel_count)]
        self._pending: list[SpeechSegment] = []

    @property
    def earliest_open_seconds(self) -> float:
        """No later segment starts before this time."""
        open_starts = (detector.earliest_open_seconds for detector in self._detectors)
        return min([*open_starts, *(segment.start for segment in self._pending)])

    def feed(self, blocks: Sequence[np.ndarray]) -> list[SpeechSegment]:
        """`blocks` has one array of samples per channel."""
        for detector, block in zip(self._detectors, blocks, strict=True):
            self._enqueue_segments(detector.feed(block))
        horizon_seconds = min(detector.earliest_open_seconds for detector in self._detectors)
        ready_count = sum(segment.start < horizon_seconds for segment in self._pending)
        ready, self._pending = self._pending[:ready_count], self._pending[ready_count:]
        return ready

    def close(self) -> list[SpeechSegment]:
        for detector in self._detectors:
            self._enqueue_segments(detector.close())
        return self._pending

    def _enqueue_segments(self, segments: Sequence[SpeechSegment]) -> None:
        self._pending += segments
        self._pending.sort(key=lambda segment: (segment.start, segment.info.channel))


class StreamingChannelSelector:
    """Choose between the segments of a live stream's downmix and those of its channels, by the audio so far.

    Both are segmented from the first sample, so the selected segments equal those of a file.
    """

    def __init__(self, segmentation: Segmentation, audio_format: Format, channel_count: int) -> None:
        self._separation = SeparationDetector(channel_count)
        self._gate = StreamingCrosstalkGate(channel_count)
        self._segmenter = ChannelSegmenter(segmentation, audio_format, channel_count)
        self._downmix_detector = SegmentDetector(segmentation, audio_format)
        self._retention_seconds = 2 * segmentation.longest + segmentation.pause
        self._pending = np.empty((channel_count + 1, 0), np.float32)
        self._unselected: list[SpeechSegment] = []
        self._sample_count = 0
        # The end of the last returned segment, by its channel. None is the downmix.
        self._returned_until: dict[int | None, float] = {}

    @property
    def earliest_open_seconds(self) -> float:
        """No later segment starts before this time."""
        starts = [self._segmenter.earliest_open_seconds, *(segment.start for segment in self._unselected)]
        return min(starts if self._separation.is_separate else [*starts, self._downmix_detector.earliest_open_seconds])

    def feed(self, samples: np.ndarray) -> list[SpeechSegment]:
        """`samples` has the shape (1 + channel_count, sample_count): the downmix, and then each channel."""
        self._pending, selected = np.hstack([self._pending, samples]), []
        while self._pending.shape[1] >= self._gate.step_length:
            step, self._pending = np.hsplit(self._pending, [self._gate.step_length])
            selected += self._select_segments(self._segment_step(step))
        return selected

    def close(self) -> list[SpeechSegment]:
        segments = self._segment_step(self._pending) if self._pending.size else []
        segments += self._segmenter.close() + ([] if self._separation.is_separate else self._downmix_detector.close())
        self._separation.close()
        return self._select_segments(segments)

    def _segment_step(self, step: np.ndarray) -> list[SpeechSegment]:
        self._sample_count += step.shape[1]
        self._separation.feed(step[1:])
        segments = self._segmenter.feed(self._gate.apply(step[1:]))
        return segments if self._separation.is_separate else segments + self._downmix_detector.feed(step[0])

    def _select_segments(self, segments: list[SpeechSegment]) -> list[SpeechSegment]:
        """Unselected segments are retained for `_retention_seconds`, since later evidence may select them."""
        candidates = self._unselected + [segment for segment in segments if not self._gate.is_crosstalk(segment.info)]
        selected, self._unselected = [], []
        for segment in sorted(candidates, key=lambda segment: segment.start):
            info = segment.info
            if self._is_covered(info.channel, (info.start + info.end) / 2):
                continue
            if (
                info.channel is not None
                if self._separation.is_separate
                else info.channel == self._separation.sole_channel
            ):
                selected.append(segment)
                self._returned_until[info.channel] = info.end
            elif info.end > self._sample_count / SAMPLING_RATE - self._retention_seconds:
                self._unselected.append(segment)
        return selected

    def _is_covered(self, channel: int | None, seconds: float) -> bool:
        """Return whether a returned segment of another signal already holds the speech at this time."""
        signals = [None] if self._separation.is_separate else [key for key in self._returned_until if key != channel]
        return any(seconds < self._returned_until.get(signal, 0.0) for signal in signals)
