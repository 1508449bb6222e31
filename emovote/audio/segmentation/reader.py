"""Read a recording and yield its speech segments."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice

import numpy as np

from emovote.audio.clip import SAMPLING_RATE, Clip, Format, Source, to_clip
from emovote.audio.copies import signature
from emovote.audio.decoding import stream_audio, stream_channels, validate_signal
from emovote.audio.dsp.crosstalk import CrosstalkGate
from emovote.audio.segmentation.channel_separation import has_separate_channels
from emovote.audio.segmentation.detector import ChannelSegmenter, SegmentDetector
from emovote.audio.segmentation.segmenter import JoinedSegmentation, Segmentation
from emovote.audio.segmentation.segments import RecordingInfo, SegmentInfo, SpeechSegment
from emovote.core.errors import AudioError, Rejection

# Increment it when decoding or segmentation gives other results, to invalidate the cached recording metadata.
READER_VERSION = 6

NO_SPEECH = Rejection("no speech", "voice activity detection found none")


class SignalStatistics:
    """The length and the amplitude range of a 16 kHz stream so far."""

    def __init__(self) -> None:
        self.sample_count, self._minimum, self._maximum = 0, np.inf, -np.inf

    @property
    def seconds(self) -> float:
        return self.sample_count / SAMPLING_RATE

    def update(self, block: np.ndarray) -> None:
        self.sample_count += len(block)
        self._minimum, self._maximum = block.min(initial=self._minimum), block.max(initial=self._maximum)

    def validate_signal(self, clip: Clip) -> None:
        """Raise `AudioError` if the stream is too short or silent."""
        validate_signal(clip, self.sample_count, self._maximum - self._minimum)


class SegmentReader:
    """Iterate over it once for the segments of a recording. Afterwards, `info` describes the whole recording."""

    def __init__(self, clip: Clip, segmentation: Segmentation) -> None:
        self._clip, self._segmentation, self._format = clip, segmentation, Format()
        self._statistics = SignalStatistics()
        self._sum_of_seconds = np.zeros(SAMPLING_RATE)  # sufficient for the signature
        self._segment_infos: list[SegmentInfo] = []
        self._refusal: Rejection | None = None

    def __iter__(self) -> Iterator[SpeechSegment]:
        try:
            for segment in self._iter_segments():
                self._segment_infos.append(segment.info)
                yield segment
        except AudioError as error:
            self._refusal = error.refusal

    @property
    def info(self) -> RecordingInfo:
        return RecordingInfo(
            self._statistics.seconds,
            self._format,
            tuple(self._segment_infos),
            self._refusal or (None if self._segment_infos else NO_SPEECH),
            b"" if self._refusal else signature(self._sum_of_seconds).tobytes(),
        )

    def _iter_segments(self) -> Iterator[SpeechSegment]:
        # A mono recording is decoded once. The first block reveals whether there are channels to compare.
        with closing(stream_audio(self._clip, self._format)) as stream:
            first_blocks = list(islice(stream, 1))
            if self._should_separate_channels():
                yield from self._segment_channels()
                return
            detector = SegmentDetector(self._segmentation, self._format)
            for block in chain(first_blocks, stream):
                self._accumulate_block(block)
                yield from detector.feed(block)
        self._statistics.validate_signal(self._clip)
        yield from detector.close()

    def _should_separate_channels(self) -> bool:
        if self._format.channels < 2 or isinstance(self._segmentation, JoinedSegmentation):
            return False
        return has_separate_channels(self._clip)

    def _segment_channels(self) -> Iterator[SpeechSegment]:
        channel_count, self._format = self._format.channels, Format()
        gate, segmenter = CrosstalkGate(), ChannelSegmenter(self._segmentation, self._format, channel_count)
        for blocks in stream_channels(self._clip, self._format):
            self._accumulate_block(np.mean(blocks, axis=0))  # the signature must match that of a mono duplicate
            yield from segmenter.feed(gate.apply_to_blocks(blocks))
        self._statistics.validate_signal(self._clip)
        yield from segmenter.close()

    def _accumulate_block(self, block: np.ndarray) -> None:
        offset = self._statistics.sample_count
        padding = offset % SAMPLING_RATE, -(offset + len(block)) % SAMPLING_RATE
        self._sum_of_seconds += np.pad(block, padding).reshape(-1, SAMPLING_RATE).sum(0)
        self._statistics.update(block)


def load_speech(source: Source | Clip) -> np.ndarray:
    """Return the samples of `JoinedSegmentation`'s one segment. Raise `AudioError` if the recording is unusable."""
    clip = to_clip(source)
    reader = SegmentReader(clip, JoinedSegmentation())
    segments = list(reader)
    if refusal := reader.info.refusal:
        raise AudioError(refusal.kind, refusal.reason, clip.name)
    return segments[0].samples
