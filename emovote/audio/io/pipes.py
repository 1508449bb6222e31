"""Decoding of audio from a pipe. The samples equal those of the same bytes in a file, and are yielded on arrival."""

import io
import math
import re
from collections import deque
from collections.abc import Generator, Iterator
from itertools import chain
from typing import BinaryIO, cast

import av

from emovote.audio.clip import AudioBlock, AudioReader, Clip, Format
from emovote.audio.decoding import measure_finite_peak
from emovote.audio.io.byte_layout import (
    TAG_SIGNATURES,
    ByteRange,
    find_wav_data_end,
    get_header_pattern,
    get_min_part_bytes,
)
from emovote.audio.io.chunks import StreamingConverter
from emovote.audio.io.containers import get_format_name, open_container
from emovote.audio.io.file_reader import FileReader
from emovote.audio.io.interrupts import iter_interruptibly
from emovote.audio.io.track_decoder import TimedFrame, TrackDecoder
from emovote.audio.segmentation.channel_separation import SeparationDetector
from emovote.core.errors import AudioError

_BUFFER_BYTES, _BYTES_PER_READ = 2**21, 2**16
# By default FFmpeg analyzes a stream for 5 s or more before it returns a frame.
_ANALYSIS_MICROSECONDS = 1_000_000
_WAV_TRAILER = re.compile(rb"\0?(?!RIFF)[\w ]{4}...\0", re.DOTALL)
_TRAILER_BYTES = 9
_MAGIC_BYTES, _MAX_HEADER_BYTES = 3, 64
_MAX_READ_AHEAD_SECONDS, _MIN_SHARED_SECONDS = 30, 0.3


class Pipe(AudioReader):
    """A binary stream that can be read only once, such as `sys.stdin.buffer`."""

    def __init__(self, stream: BinaryIO, name: str = "pipe") -> None:
        self._stream, self.name = stream, name
        self._format = Format()
        self._unread: Iterator[AudioBlock] | None = None
        self._read_ahead: deque[AudioBlock] = deque()
        self._read_ahead_error: Exception | None = None

    def iter_blocks(self, clip: Clip, audio_format: Format) -> Iterator[AudioBlock]:
        replayed = (self._read_ahead.popleft() for _ in range(len(self._read_ahead)))
        for block in chain(replayed, self._get_unread_blocks(clip)):
            vars(audio_format).update(vars(self._format))
            yield block
        if self._read_ahead_error:
            raise self._read_ahead_error

    def probe_separate_channels(self, clip: Clip) -> bool:
        """Read ahead to the first speech. Return False for mono, and if all channels hold that speech."""
        converter, detector, seconds = StreamingConverter(None, self._format), None, 0.0
        try:
            for block in self._get_unread_blocks(clip):
                self._read_ahead.append(block)
                if self._format.channels == 1:
                    return False
                measure_finite_peak(block.samples)
                detector = detector or SeparationDetector(self._format.channels)
                for signals in converter.feed(block.samples, block.sampling_rate):
                    detector.feed(signals[1:])
                seconds += len(block.samples) / block.sampling_rate
                if detector.is_separate or detector.sole_channel or seconds > _MAX_READ_AHEAD_SECONDS:
                    return True
                if detector.shared_seconds >= _MIN_SHARED_SECONDS:
                    return False
        except (AudioError, av.FFmpegError, OSError) as error:
            self._read_ahead_error = error
        return False

    def _get_unread_blocks(self, clip: Clip) -> Iterator[AudioBlock]:
        if self._unread is None:
            self._unread = self._decode_blocks(clip)
        return self._unread

    def _decode_blocks(self, clip: Clip) -> Iterator[AudioBlock]:
        pipe_buffer = _PipeBuffer(self._stream)
        if not pipe_buffer.peek(0, 1):
            raise AudioError("unreadable", "nothing came through the pipe")
        yield from iter_interruptibly(_PipeReader(pipe_buffer, clip, self._format, math.inf).iter_blocks())


class _PipeReader(FileReader):
    block_samples = 256
    byte_range: "_PipeBuffer"

    def _iter_frames(self) -> Iterator[TimedFrame]:
        """Files that follow each other in the pipe are opened one by one, as the parts of a joined file are."""
        offset = yield from self._decode_part(0.0)
        while self.byte_range.advance_to_next_part():
            try:
                offset += yield from self._decode_part(offset)
            except (av.FFmpegError, AudioError):
                self.audio_format.truncated |= not self.byte_range.peek(0, 8).startswith(TAG_SIGNATURES)

    def _decode_part(self, offset: float) -> Generator[TimedFrame, None, float]:
        """Yield the frames of the current part, which starts at `offset` seconds, and return its duration."""
        options = {"analyzeduration": str(_ANALYSIS_MICROSECONDS)}
        if (
            self.byte_range.peek(8, 4) == b"WAVE"
        ):  # a recorder cannot know the length, so the buffer decides where it ends
            options["ignore_length"] = "1"
        with open_container(self.byte_range, self.headerless_format, **options) as container:
            self._record_container(container)
            track = TrackDecoder(container, self.audio_format.track, self.byte_range, seek_points=deque(maxlen=1))
            try:
                for timed_frame in track.iter_frames(0.0):
                    self._record_loss(
                        offset + timed_frame.seconds - timed_frame.lost_seconds, offset + timed_frame.seconds
                    )
                    yield timed_frame._replace(seconds=offset + timed_frame.seconds)
            except av.FFmpegError:
                if get_format_name(container) != "mov":
                    raise
                raise AudioError("unreadable", "this MP4 has its index at the end, so pass it as a file") from None
            return track.tracker.seconds


class _PipeBuffer(ByteRange):
    """A sliding buffer over a pipe, with the random access of a `ByteRange`.

    Positions are relative to the start of the current concatenated file, and `size` counts the bytes received since.
    Reading stops at the header of the next file.
    """

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream, 0, 0)
        self._buffer = bytearray()
        self._has_ended = False
        self._header = get_header_pattern(self.peek(0, _MAX_HEADER_BYTES))
        self._magic = self.peek(0, _MAGIC_BYTES)
        self._start_part()

    def advance_to_next_part(self) -> bool:
        """Skip the rest of the current part, such as its tags. Return whether another part follows."""
        while self._header and (content := self._peek_within_part(_BYTES_PER_READ)):
            self._position += len(content)
        if not self._header or not self.peek(self._position, 1):
            return False
        self.size -= self._position
        self._start_part()
        return True

    def _start_part(self) -> None:
        self._position = self._last_header_position = 0
        self._wav_end = find_wav_data_end(self) if self.peek(0, 4) == b"RIFF" else 0

    def peek(self, position: int, size: int) -> bytes:
        while self.size < position + size and not self._has_ended:
            self._receive_bytes()
        first = position - (self.size - len(self._buffer))
        return bytes(self._buffer[first : first + size]) if first >= 0 else b""

    def rewind_stream(self) -> ByteRange:
        self._position = 0
        return self

    def seekable(self) -> bool:
        return False

    def read(self, size: int) -> bytes:
        """Read for FFmpeg. PyAV would print and discard a KeyboardInterrupt here, so the stream ends instead.

        `iter_interruptibly` then raises the interrupt again.
        """
        try:
            return self._read_available(size)
        except KeyboardInterrupt:
            self._has_ended = True
            return b""

    def _read_available(self, size: int) -> bytes:
        """Block for 1 byte only, not for all `size` bytes."""
        if self._position < self._wav_end:
            size = min(size, self._wav_end - self._position)
        content = b"" if self._is_at_wav_trailer() else self._peek_within_part(size)
        self._position += len(content)
        return content

    def _peek_within_part(self, size: int) -> bytes:
        """Return up to `size` bytes that have arrived, at least one, and none from the next part's header on."""
        if not self.peek(self._position, 1):
            return b""
        content = self.peek(self._position, min(size, self.size - self._position))
        if not self._header:
            return content
        container_format, pattern = self._header
        for index in _find_magic_starts(content, self._magic):
            position = self._position + index
            if index and position + _MAX_HEADER_BYTES > self.size:  # do not wait while there are bytes to return
                return content[:index]
            if position and pattern.match(self.peek(position, _MAX_HEADER_BYTES)):
                if position - self._last_header_position >= get_min_part_bytes(container_format):
                    return content[:index]
                self._last_header_position = position
        return content

    def _is_at_wav_trailer(self) -> bool:
        """Tags may follow the audio that a WAV's header counts. So may more audio, if it could not be counted."""
        if not 0 < self._wav_end == self._position:
            return False
        following = self.peek(self._position, _TRAILER_BYTES)
        return following.startswith(TAG_SIGNATURES) or bool(_WAV_TRAILER.match(following))

    def _receive_bytes(self) -> None:
        content = cast(io.BufferedIOBase, self.file).read1(_BYTES_PER_READ)
        del self._buffer[:-_BUFFER_BYTES]
        self._buffer += content
        self.size += len(content)
        self._has_ended = not content


def _find_magic_starts(content: bytes, magic: bytes) -> list[int]:
    """Return the indices at which `magic` starts, also where the end of `content` cuts it off."""
    complete = [match.start() for match in re.finditer(re.escape(magic), content)]
    tail = range(max(len(content) - len(magic) + 1, 0), len(content))
    return complete + [index for index in tail if magic.startswith(content[index:])]
