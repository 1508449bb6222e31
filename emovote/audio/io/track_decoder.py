"""Decoding of one audio track, with seeking and recovery from corrupt packets."""

from bisect import bisect_right
from collections.abc import Iterator, MutableSequence
from typing import NamedTuple

import av
from av.container import InputContainer

from emovote.audio.io.byte_layout import ByteRange, count_missing_bytes, find_cluster_before
from emovote.audio.io.containers import get_format_name
from emovote.audio.io.timestamps import TimestampTracker

# Pre-roll: after a seek, a decoder needs this much audio to reach the state of a sequential read.
_WARM_UP_SECONDS = 0.5
# FFmpeg seeks accurately and quickly in these formats, in PCM, and in Ogg Opus and Vorbis. In others it estimates the
# position, or reads from the start.
_INDEXED_FORMATS = frozenset({"ape", "flac", "matroska", "mov", "tta", "wv"})
_PCM_FORMATS = frozenset({"aiff", "alaw", "au", "caf", "ircam", "mulaw", "nistsphere", "sln", "sox", "w64", "wav"})
# In these formats, decoding can resume at the byte offset of any packet.
_STREAM_FORMATS = _PCM_FORMATS - {"caf"} | set("aac ac3 amr dts eac3 g722 g729 gsm loas mp3 mpeg mpegts".split())
# These formats declare an exact sample count in their header.
_EXACT_LENGTH_FORMATS = frozenset({"aiff", "au", "flac", "nistsphere", "tta", "wv"})
_LENGTH_TOLERANCE_SECONDS = 0.15
_ROUNDING_SECONDS = 0.001
_SEEK_POINT_INTERVAL_SECONDS = 1.0
_MAX_FAILED_READS = 100


class SeekPoint(NamedTuple):
    """A packet whose true time is known from decoding up to it."""

    seconds: float
    byte_offset: int
    timestamp: int


class TimedFrame(NamedTuple):
    """A frame, the time of its first sample, and the seconds just before it that were lost."""

    seconds: float
    frame: av.AudioFrame
    lost_seconds: float


class SeekError(Exception):
    """A seek missed its target, so the file must be decoded from its start."""


class TrackDecoder:
    """Decodes one audio track of an open container, and appends to `seek_points`, which speed up later seeks."""

    def __init__(
        self,
        container: InputContainer,
        track_number: int,
        byte_range: ByteRange,
        seek_points: MutableSequence[SeekPoint],
    ) -> None:
        self.container, self.byte_range, self.seek_points = container, byte_range, seek_points
        self.stream = container.streams.audio[track_number - 1]
        self.codec = self.stream.codec_context.codec.canonical_name
        self.tracker = TimestampTracker(container, self.stream, byte_range)
        self._format = get_format_name(container)
        self._error: av.FFmpegError | None = None
        self._failed_seconds = 0.0

    def iter_frames(self, start: float) -> Iterator[TimedFrame]:
        """Yield frames, beginning at or before `start` seconds. `SeekError` can only be raised before the first."""
        frames = self._assign_times(self._decode_packets(self._iter_packets()))
        first = next(frames, None)  # it gives the timestamps their origin
        if first is None:
            if self._error:
                raise self._error
            return
        index = bisect_right(self.seek_points, start, key=lambda point: point.seconds) - 1
        if self._is_indexed and start > _WARM_UP_SECONDS:
            yield from self._assign_times(self._seek_to_time(start))
        elif index > 0:
            yield from self._assign_times(self._resume_at(self.seek_points[index - 1], self.seek_points[index]))
        else:
            yield first
            yield from frames

    def estimate_truncated_seconds(self) -> float:
        """Return the duration that is missing from the end of the track. Call it after the last frame."""
        truncated_bytes = count_missing_bytes(self.byte_range, self._format)
        if truncated_bytes and self._format in _PCM_FORMATS:  # FFmpeg has corrected their length to the file's size
            return truncated_bytes * self.tracker.seconds / self.byte_range.size
        shortfall = self._declared_seconds - self.tracker.seconds
        if self._format in _EXACT_LENGTH_FORMATS:
            return shortfall if shortfall > _ROUNDING_SECONDS else 0.0
        # The timestamps show a dropped Ogg page only one page later, so near the end only the length does.
        known_missing = shortfall if truncated_bytes or self.tracker.has_dropped_page else 0.0
        missing = (
            known_missing if known_missing > 0 else max(self._failed_seconds, self.tracker.estimate_unread_seconds())
        )
        # One bad final packet is usually a tag, or the partial frame at which a stream capture stopped.
        return missing if missing > _LENGTH_TOLERANCE_SECONDS else 0.0

    @property
    def _is_indexed(self) -> bool:
        if self._format in _PCM_FORMATS:
            return self.codec.startswith("pcm")
        return self.codec in ("opus", "vorbis") if self._format == "ogg" else self._format in _INDEXED_FORMATS

    @property
    def _declared_seconds(self) -> float:
        if self.stream.duration:
            return self.stream.duration * self.tracker.tick_seconds
        if not self.container.duration:
            return 0.0
        return self.container.duration / av.time_base - (self.stream.start_time or 0) * self.tracker.tick_seconds

    def _iter_packets(self) -> Iterator[av.Packet]:
        """Yield the track's packets. The last is empty, and flushes the decoder."""
        index = self.stream.index
        for _ in range(_MAX_FAILED_READS):
            try:
                for packet in self.container.demux():
                    if packet.stream_index == index or (not packet.size and packet.stream is self.stream):
                        yield packet
                    else:
                        self.tracker.count_packet(packet)
                return
            except IndexError:  # PyAV raises it at the end of a file in which a track starts late
                return
            except av.FFmpegError as error:
                self._record_error(error, 0.0)

    def _decode_packets(self, packets: Iterator[av.Packet]) -> Iterator[tuple[av.Packet, av.AudioFrame]]:
        decode = self.stream.codec_context.decode
        for packet in packets:
            try:
                frames = decode(packet)
            except av.FFmpegError as error:
                self._record_error(error, (packet.duration or 0) * self.tracker.tick_seconds)
                continue
            for frame in frames:
                yield packet, frame

    def _record_error(self, error: av.FFmpegError, seconds: float) -> None:
        self._error = error.with_traceback(None)  # the traceback would hold this object in a cycle
        self._failed_seconds += seconds
        self.tracker.is_damaged = True

    def _assign_times(self, decoded: Iterator[tuple[av.Packet, av.AudioFrame]]) -> Iterator[TimedFrame]:
        tracker, previous_byte = self.tracker, None
        for packet, frame in decoded:
            seconds, lost_seconds = tracker.locate_frame(packet, frame)
            if packet.pos != previous_byte and packet.pos is not None:
                previous_byte = packet.pos
                if not self.seek_points or seconds >= self.seek_points[-1].seconds + _SEEK_POINT_INTERVAL_SECONDS:
                    self.seek_points.append(SeekPoint(seconds, packet.pos, packet.pts or 0))
            self._failed_seconds = 0.0
            yield TimedFrame(seconds, frame, lost_seconds)

    def _seek_to_time(self, start: float) -> Iterator[tuple[av.Packet, av.AudioFrame]]:
        """Seek by the container's timestamps."""
        target = min(start, self._declared_seconds or start) - _WARM_UP_SECONDS
        decoded = self._decode_near(self.tracker.to_timestamp(max(target, 0)))
        for packet, frame in decoded:
            seconds = self.tracker.get_frame_seconds(frame)
            if seconds is None or seconds > start or target <= 0:
                break
            self.tracker.reset_position(seconds, frame)
            yield packet, frame
            yield from decoded
            return
        raise SeekError

    def _resume_at(self, warm_up: SeekPoint, seek_point: SeekPoint) -> Iterator[tuple[av.Packet, av.AudioFrame]]:
        """Seek to `warm_up`, discard the pre-roll, and continue from `seek_point` with its known time."""
        by_byte = self._format in _STREAM_FORMATS
        decoded = self._decode_from(warm_up.byte_offset if by_byte else warm_up.timestamp, by_byte=by_byte)
        for packet, frame in decoded:
            if packet.pos == seek_point.byte_offset:
                self.tracker.reset_position(seek_point.seconds, frame)
                yield packet, frame
                yield from decoded
                return
            if (packet.pos or 0) > seek_point.byte_offset:
                break
        raise SeekError

    def _decode_near(self, timestamp: int) -> Iterator[tuple[av.Packet, av.AudioFrame]]:
        """A WebM that was recorded live has no index, and FFmpeg would read all of it up to the timestamp."""
        cluster = find_cluster_before(self.byte_range, timestamp) if self._format == "matroska" else None
        if cluster is None:
            return self._decode_from(timestamp, by_byte=False)
        self._decode_from(self.tracker.to_timestamp(0), by_byte=False)  # this makes the reader expect a cluster
        return self._decode_from(cluster, by_byte=True)

    def _decode_from(self, target: int, *, by_byte: bool) -> Iterator[tuple[av.Packet, av.AudioFrame]]:
        try:
            self.container.seek(target, stream=self.stream, unsupported_byte_offset=by_byte)
        except av.FFmpegError:
            raise SeekError from None
        return self._decode_packets(self._iter_packets())
