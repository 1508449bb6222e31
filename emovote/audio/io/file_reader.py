"""Reading a file as positioned sample blocks, with zeros in place of missing audio."""

import math
import os
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer

from emovote.audio.clip import BLOCK_SAMPLES, AudioBlock, Clip, Format, validate_format
from emovote.audio.io.byte_layout import TAG_SIGNATURES, ByteRange, find_concatenated_files
from emovote.audio.io.containers import detect_headerless_format, get_format_name, open_container, select_track
from emovote.audio.io.resampling import extract_frame_samples
from emovote.audio.io.track_decoder import SeekError, SeekPoint, TimedFrame, TrackDecoder
from emovote.core.errors import AudioError

# Even compressed silence has a higher byte rate, so a lower one means that the declared duration is wrong.
_MIN_BYTES_PER_SECOND = 10
# A frame that exceeds full scale by 18 dB is corrupt: codec overshoot is much smaller.
_CORRUPT_PEAK = 8.0
_CORRUPT_FRAME_SAMPLES = 512


@dataclass
class _SeekIndex:
    """The layout of a file, cached so that reading another time range need not start from the beginning."""

    ranges: list[tuple[int, int]] = field(default_factory=list)
    # Both are keyed by the byte offset of a concatenated file.
    part_seconds: dict[int, float] = field(default_factory=dict)
    seek_points: dict[int, list[SeekPoint]] = field(default_factory=dict)


@lru_cache(maxsize=256)
def _get_seek_index(file_id: Hashable) -> _SeekIndex:
    return _SeekIndex()


class FileReader:
    """Reads a clip from an open file, and records the format and any loss in `audio_format`."""

    block_samples = BLOCK_SAMPLES

    def __init__(self, byte_range: ByteRange, clip: Clip, audio_format: Format, max_seconds: float) -> None:
        self.clip, self.audio_format, self.max_seconds = clip, audio_format, max_seconds
        self.start, self.end = clip.start or 0.0, math.inf if clip.end is None else clip.end
        self.byte_range = byte_range
        self.headerless_format = detect_headerless_format(byte_range, clip.name)
        self.seek_index = _get_seek_index(self._get_file_id(byte_range.file)) if clip.start else _SeekIndex()

    def iter_blocks(self) -> Iterator[AudioBlock]:
        """Yield the blocks that overlap the clip."""
        return map(self._mute_corrupt_frames, self._iter_buffered_blocks())

    def _iter_buffered_blocks(self) -> Iterator[AudioBlock]:
        frame_buffer = _FrameBuffer()
        for seconds, frame, _ in self._iter_frames():
            if seconds + frame.samples / frame.sample_rate <= self.start:
                continue
            if not frame_buffer.can_append(seconds, frame):
                yield from frame_buffer.flush()
                self._record_format(frame)
                yield from frame_buffer.start_block(seconds, frame, self.start, self.end)
            if seconds >= self.end:
                break
            frame_buffer.append(frame)
            if frame_buffer.buffered_count >= self.block_samples:
                yield from frame_buffer.flush()
        yield from frame_buffer.flush()

    def _mute_corrupt_frames(self, block: AudioBlock) -> AudioBlock:
        """Zero the frames that exceed full scale by far, as corrupt bytes that decode without an error do."""
        position, samples, sampling_rate = block
        if self.audio_format.codec.startswith("pcm") or max(samples.max(), -samples.min()) <= _CORRUPT_PEAK:
            return block
        starts = np.arange(0, len(samples), _CORRUPT_FRAME_SAMPLES)
        is_valid = np.maximum.reduceat(np.abs(samples).max(axis=1), starts) <= _CORRUPT_PEAK
        if is_valid.mean() < 0.25 and len(samples) > sampling_rate:  # it was encoded at that level
            return block
        samples = samples.copy()
        for first in starts[~is_valid].tolist():
            last = min(first + _CORRUPT_FRAME_SAMPLES, len(samples))
            samples[first:last] = 0
            self._record_loss((position + first) / sampling_rate, (position + last) / sampling_rate)
        return AudioBlock(position, samples, sampling_rate)

    def _get_file_id(self, file: BinaryIO) -> Hashable:
        if isinstance(self.clip.source, bytes):
            return hash(self.clip.source), self.byte_range.size, self.clip.track
        status = os.fstat(file.fileno())
        return self.clip.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, self.clip.track

    def _iter_frames(self) -> Iterator[TimedFrame]:
        with open_container(self.byte_range, self.headerless_format) as container:
            self._record_container(container)
            if not self.seek_index.ranges:
                self.seek_index.ranges = find_concatenated_files(self.byte_range, get_format_name(container))
            if len(self.seek_index.ranges) == 1:
                yield from self._iter_range_frames(container, self.byte_range, 0.0)
                return
        yield from self._iter_concatenated_frames(
            ByteRange(self.byte_range.file, *extent) for extent in self.seek_index.ranges
        )

    def _iter_concatenated_frames(self, byte_ranges: Iterable[ByteRange]) -> Iterator[TimedFrame]:
        offset, part_seconds = 0.0, self.seek_index.part_seconds
        for byte_range in byte_ranges:
            if offset + part_seconds.get(byte_range.start, math.inf) > self.start:
                try:
                    with open_container(byte_range) as container:
                        yield from self._iter_range_frames(container, byte_range, offset)
                except (av.FFmpegError, AudioError):  # the duration of an unreadable range is unknown
                    self.audio_format.truncated |= not byte_range.peek(0, 8).startswith(TAG_SIGNATURES)
            offset += part_seconds.get(byte_range.start, 0.0)

    def _iter_range_frames(
        self, container: InputContainer, byte_range: ByteRange, offset: float
    ) -> Iterator[TimedFrame]:
        try:
            yield from self._iter_track_frames(container, byte_range, offset, self.start - offset)
        except SeekError:
            with open_container(byte_range, self.headerless_format) as reopened:
                yield from self._iter_track_frames(reopened, byte_range, offset, 0.0)

    def _iter_track_frames(
        self, container: InputContainer, byte_range: ByteRange, offset: float, start: float
    ) -> Iterator[TimedFrame]:
        seek_points = self.seek_index.seek_points.setdefault(byte_range.start, [])
        track = TrackDecoder(container, select_track(container, self.clip.track), byte_range, seek_points)
        for timed_frame in track.iter_frames(start):
            if timed_frame.lost_seconds:
                self._record_loss(offset + timed_frame.seconds - timed_frame.lost_seconds, offset + timed_frame.seconds)
            yield timed_frame._replace(seconds=offset + timed_frame.seconds) if offset else timed_frame
        self.seek_index.part_seconds[byte_range.start] = track.tracker.seconds
        missing = track.estimate_truncated_seconds()
        self.audio_format.truncated |= missing > 0
        self._record_loss(offset + track.tracker.seconds, offset + track.tracker.seconds + missing)

    def _record_container(self, container: InputContainer) -> None:
        seconds = min((container.duration or 0) / av.time_base, self.byte_range.size / _MIN_BYTES_PER_SECOND)
        if seconds > self.max_seconds and self.clip.end is None:
            raise AudioError(
                "over a limit", f"longer than {format_duration_limit(self.max_seconds)}; cut it into parts"
            )
        self.audio_format.track = select_track(container, self.clip.track)
        self.audio_format.tracks = len(container.streams.audio)
        stream = container.streams.audio[self.audio_format.track - 1]
        self.audio_format.codec = stream.codec_context.codec.canonical_name

    def _record_format(self, frame: av.AudioFrame) -> None:
        validate_format(frame.sample_rate, frame.layout.nb_channels)
        if not self.audio_format.sampling_rate:
            self.audio_format.sampling_rate, self.audio_format.channels = frame.sample_rate, frame.layout.nb_channels

    def _record_loss(self, start: float, end: float) -> None:
        self.audio_format.lost_seconds += max(min(end, self.end) - max(start, self.start), 0.0)


class _FrameBuffer:
    """Concatenates contiguous frames of one format, since NumPy is slow on many small arrays."""

    def __init__(self) -> None:
        self._fifo = av.AudioFifo()
        self._frame_format = ("", 0, 0)
        self._position = self.buffered_count = 0
        self._rate = 1

    def can_append(self, seconds: float, frame: av.AudioFrame) -> bool:
        is_contiguous = abs(seconds * self._rate - self._position - self.buffered_count) < 2
        return is_contiguous and _get_frame_format(frame) == self._frame_format

    def append(self, frame: av.AudioFrame) -> None:
        frame.pts = None  # AudioFifo rejects timestamps with jitter
        self._fifo.write(frame)
        self.buffered_count += frame.samples

    def flush(self) -> Iterator[AudioBlock]:
        frame = self._fifo.read()
        if frame is not None:
            block = AudioBlock(self._position, extract_frame_samples(frame), self._rate)
            self._position, self.buffered_count = self._position + self.buffered_count, 0
            yield block

    def start_block(self, seconds: float, frame: av.AudioFrame, start: float, end: float) -> Iterator[AudioBlock]:
        """Start a block at `frame`, and yield zeros for the part of the preceding gap that is within the clip."""
        rate = frame.sample_rate
        current_position = round((self._position + self.buffered_count) * rate / self._rate)
        position = round(seconds * rate)
        if abs(position - current_position) < 2:
            position = current_position
        self._fifo, self._frame_format = av.AudioFifo(), _get_frame_format(frame)
        self._position, self.buffered_count, self._rate = position, 0, rate
        gap_end = round(min(position, end * rate))
        for first in range(max(current_position, round(start * rate)), gap_end, BLOCK_SAMPLES):
            yield AudioBlock(first, np.zeros((min(gap_end - first, BLOCK_SAMPLES), 1), np.float32), rate)


def format_duration_limit(seconds: float) -> str:
    return f"{seconds / 3600:g} hours" if seconds > 3600 else f"{seconds / 60:g} minutes"


def _get_frame_format(frame: av.AudioFrame) -> tuple[str, int, int]:
    return frame.format.name, frame.layout.nb_channels, frame.sample_rate
