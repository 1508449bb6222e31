"""Tracking of the true time of each decoded frame, and of the audio lost before it."""

import math
import re

import av
from av.container import InputContainer

from emovote.audio.io.byte_layout import TAG_SIGNATURES, ByteRange
from emovote.audio.io.containers import get_format_name

# FFmpeg generates the timestamps of these formats by counting frames, so only skipped bytes reveal a loss.
_ELEMENTARY_FORMATS = frozenset({"aac", "ac3", "dts", "eac3", "loas", "mp3"})
_ELEMENTARY_CODECS = frozenset({"aac", "ac3", "mp2", "mp3"})
_AVI_CHUNK = re.compile(rb".?(\d\d[a-z]{2}|ix\d\d|JUNK|LIST|RIFF|idx1)", re.DOTALL)
# A recorder may pause in these. In any other format a gap is a loss.
_PAUSING_FORMATS = frozenset({"avi", "flv", "matroska", "mov", "nut"})
# In these formats a long jump usually marks concatenated files, and FFmpeg's own tools remove it too.
_RESTARTING_FORMATS = frozenset({"mpeg", "mpegts"})
_JOIN_SECONDS = 10
# The timestamps of an intact file deviate by up to 2 frames.
_JITTER_SECONDS = 0.1
_ROUNDING_SECONDS = 0.002
_MAX_HEADER_BYTES = 128
# What follows an intact file's audio: Matroska's cues, tags, seek head, chapters or attachments, or a tag.
_TRAILER = re.compile(rb"\x1cS\xbbk|\x12T\xc3g|\x11M\x9bt|\x10C\xa7p|\x19A\xa4i|ID3[\x02-\x04]|APETAGEX")
_MAX_TRAILER_BYTES = 512
# The gaps of a file may total 1 hour plus 10 times its audio. Larger timestamp jumps are treated as errors.
_GAP_ALLOWANCE_SECONDS = 3600
_GAP_PER_SECOND = 10


class TimestampTracker:
    """Tracks the position in one track. `seconds` is the start of the next frame, unless a gap precedes it."""

    def __init__(self, container: InputContainer, stream: av.AudioStream, byte_range: ByteRange) -> None:
        self.seconds = 0.0
        self.tick_seconds = float(stream.time_base or 0)
        self.is_damaged = False
        self.has_dropped_page = False
        self._byte_range = byte_range
        self._format = get_format_name(container)
        codec = stream.codec_context.codec.canonical_name
        self._is_elementary_stream = self._format in _ELEMENTARY_FORMATS or (
            self._format == "wav" and codec in _ELEMENTARY_CODECS
        )
        self._start_time = (stream.start_time or 0) * self.tick_seconds
        self._declared_seconds = (container.duration or math.inf) / av.time_base
        self._origin: float | None = None
        self._first_frame_seconds = self._decoded_seconds = self._gap_seconds = 0.0
        # The end offset of the last valid packet, the bytes skipped since the last frame, and the valid byte count.
        self._valid_end: int | None = None
        self._last_position = -1
        self._skipped_bytes = self._valid_bytes = self._largest_packet = 0
        self._sync_byte = b""

    def locate_frame(self, packet: av.Packet, frame: av.AudioFrame) -> tuple[float, float]:
        """Return the time of the next frame, and the seconds just before it that were lost."""
        self.count_packet(packet)
        duration = frame.samples / frame.sample_rate
        gap, is_lost = self._measure_gap(packet, frame, duration)
        start = self.seconds + gap
        self.seconds = start + duration
        self._first_frame_seconds = self._first_frame_seconds or duration
        self._decoded_seconds += duration
        self._gap_seconds += gap
        self.has_dropped_page |= self._format == "ogg" and self._skipped_bytes > _MAX_TRAILER_BYTES
        self.is_damaged, self._skipped_bytes = False, 0
        return start, gap if is_lost else 0.0

    def count_packet(self, packet: av.Packet) -> None:
        """Account for the bytes of a valid packet of any track."""
        position, size = packet.pos, packet.size
        self._valid_bytes += size
        if position is None:
            return
        if position == self._last_position and self._valid_end is not None:  # packets of one block or page
            self._valid_end += size
            return
        self._last_position = position
        if self._valid_end is not None and position > self._valid_end and not self._is_metadata(self._valid_end):
            self._skipped_bytes += position - self._valid_end
        self._valid_end = position + size

    def estimate_unread_seconds(self) -> float:
        """Estimate the audio in trailing bytes that the demuxer abandoned, having found no later page or cluster."""
        if self._format not in ("matroska", "ogg") or self._valid_end is None:
            return 0.0
        unread = self._byte_range.size - self._valid_end
        if unread < _MAX_TRAILER_BYTES or _TRAILER.search(self._byte_range.peek(self._valid_end, _MAX_TRAILER_BYTES)):
            return 0.0
        return self._estimate_duration(unread)

    def to_timestamp(self, seconds: float) -> int:
        return int(((self._origin or 0) + seconds) / self.tick_seconds)

    def get_frame_seconds(self, frame: av.AudioFrame) -> float | None:
        """Return a frame's time by its timestamp. Matroska's millisecond rounding is undone using the frame length."""
        if frame.pts is None:
            return None
        seconds = frame.pts * self.tick_seconds - (self._origin or 0)
        duration = frame.samples / frame.sample_rate
        on_grid = self._first_frame_seconds + round((seconds - self._first_frame_seconds) / duration) * duration
        return on_grid if abs(on_grid - seconds) < 1.5 * min(self.tick_seconds, 0.001) else seconds

    def reset_position(self, seconds: float, frame: av.AudioFrame) -> None:
        """Continue with `frame` at `seconds`, after a seek."""
        self._origin = None if frame.pts is None else frame.pts * self.tick_seconds - seconds
        self.seconds, self.is_damaged = seconds, False
        self._valid_end, self._skipped_bytes = None, 0

    def _is_metadata(self, position: int) -> bool:
        """Return whether the bytes between two packets are container metadata. Other formats use timestamps."""
        if self._format == "avi":
            return bool(_AVI_CHUNK.match(self._byte_range.peek(position, 8)))
        return self._is_elementary_stream and self._byte_range.peek(position, 8).startswith(TAG_SIGNATURES)

    def _measure_gap(self, packet: av.Packet, frame: av.AudioFrame, duration: float) -> tuple[float, bool]:
        if self._is_elementary_stream:
            junk = self._skipped_bytes + self._count_junk_bytes(packet)
            return round(self._estimate_duration(junk) / duration) * duration, True
        has_skipped = self._skipped_bytes > _MAX_HEADER_BYTES
        if self._format == "avi" and has_skipped:  # its timestamps are counted too, but for empty chunks
            self._origin = None
            return self._estimate_duration(self._skipped_bytes), True
        gap = self._measure_timestamp_gap(frame)
        return gap, self.is_damaged or has_skipped or self._format not in _PAUSING_FORMATS

    def _measure_timestamp_gap(self, frame: av.AudioFrame) -> float:
        if frame.pts is None:
            return 0.0
        time = frame.pts * self.tick_seconds
        if self._origin is None:
            self._origin = self._start_time if self.is_damaged else time - self.seconds
        gap = time - self._origin - self.seconds
        # A FLAC frame's number is exact, and the parser drops a damaged frame without a word.
        tolerance = _ROUNDING_SECONDS if self.is_damaged or self._format == "flac" else _JITTER_SECONDS
        if -_JITTER_SECONDS <= gap <= tolerance:
            return 0.0
        if gap > 0 and self._is_plausible_gap(gap):
            return (self.get_frame_seconds(frame) or 0) - self.seconds
        self._origin += gap
        return 0.0

    def _is_plausible_gap(self, gap: float) -> bool:
        if self._format in _RESTARTING_FORMATS and gap > _JOIN_SECONDS:
            return self._estimate_duration(self._skipped_bytes) > gap / 2
        if self._format in _PAUSING_FORMATS and gap > self._declared_seconds:
            return False
        audio_seconds = self.seconds - self._gap_seconds
        return self._gap_seconds + gap <= _GAP_ALLOWANCE_SECONDS + _GAP_PER_SECOND * audio_seconds

    def _count_junk_bytes(self, packet: av.Packet) -> int:
        """Count the invalid bytes that some parsers prepend to the next frame, and that the decoder skips."""
        if packet.size <= self._largest_packet:
            return 0
        content = bytes(packet)
        self._sync_byte = self._sync_byte or content[:1]
        if content.startswith(self._sync_byte):
            self._largest_packet = packet.size
            return 0
        junk = packet.size - self._largest_packet
        self._valid_bytes -= junk
        return 0 if content.startswith(TAG_SIGNATURES) else junk

    def _estimate_duration(self, size: int) -> float:
        return size * self._decoded_seconds / max(self._valid_bytes, 1)
