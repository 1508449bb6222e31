"""Byte-level inspection of containers, for what FFmpeg does not report: concatenated files and wrong lengths."""

import io
import re
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise
from typing import BinaryIO

TAG_SIGNATURES = (b"ID3", b"TAG", b"APETAGEX", b"LYRICS")
# Header patterns. At such a header in mid-file, FFmpeg stops, or continues with the first header's parameters.
_HEADERS = {
    "aiff": rb"FORM.{4}AIF[FC]",
    "amr": rb"#!AMR(?:-WB)?\n",
    "asf": re.escape(bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")),
    "avi": rb"RIFF.{4}AVI LIST",
    "caf": rb"caff\x00\x01\x00\x00desc",
    "flac": rb"fLaC[\x00\x80]\x00\x00\x22",
    "flv": rb"FLV\x01.\x00\x00\x00\x09",
    "matroska": rb"\x1aE\xdf\xa3.{1,40}B\x82.{1,8}(?:webm|matroska)",
    "mp3": rb"ID3[\x02-\x04]\x00[\x00\x40\x80][\x00-\x03][\x00-\x7f]{3}(?:[A-Z]{2}|\x00\x00)",
    "ogg": rb"OggS\x00\x02\x00{8}",
    "w64": rb"riff\x2e\x91\xcf\x11\xa5\xd6",
    "wav": rb"RIFF.{4}WAVE",
}
# An MPEG-TS packet with the program association table, or with a program map table.
_TS_TABLE = (
    rb"\x47(?:\x40\x00[\x10-\x1f]\x00\x00\xb0"
    rb"|[\x40-\x5f].[\x10-\x1f]\x00\x02\xb0(?P<length>.)(?P<program>..).\x00\x00(?P<listing>.{175}))"
)
_TS_TABLE_OVERHEAD = 9
# The start of a Matroska cluster: its size, perhaps a checksum, and its timestamp with that field's length.
_CLUSTER = rb"\x1fC\xb6u.{1,8}?(?:\xbf\x84.{4})?\xe7(?P<length>[\x81-\x88])(?P<timestamp>.{8})"
# Headers closer than this belong to one file: Ogg has one for each track.
_MIN_PART_BYTES = 256
_SCAN_BYTES = 1 << 16
# A writer that cannot seek back leaves a WAV's length as 0, or as at least this value.
_UNSPECIFIED_LENGTH = 0x7FFF0000
_MAX_CHUNKS = 64
_MAX_BOXES = 200_000


class ByteRange:
    """A range of an open file's bytes, which FFmpeg reads as if it were a whole file."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self.file, self.start, self.size = file, start, size
        self._position = 0

    def peek(self, position: int, size: int) -> bytes:
        if not 0 <= position < self.size:
            return b""
        saved_position = self.file.tell()
        self.file.seek(self.start + position)
        content = self.file.read(min(size, self.size - position))
        self.file.seek(saved_position)
        return content

    def rewind_stream(self) -> "BinaryIO | ByteRange":
        """Rewind and return the object for FFmpeg to read: the file itself, which is faster, if the range covers it."""
        is_whole = self.size == self.file.seek(0, io.SEEK_END)
        readable = self.file if is_whole else self
        readable.seek(0)
        return readable

    def read(self, size: int) -> bytes:
        content = self.peek(self._position, size)
        self._position += len(content)
        return content

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}[whence]
        return self._position

    def tell(self) -> int:
        return self._position


def find_concatenated_files(byte_range: ByteRange, container_format: str) -> list[tuple[int, int]]:
    """Return the byte offset and size of each file in a concatenation of files."""
    headers = [0, *_iter_header_positions(byte_range, container_format)]
    min_distance = get_min_part_bytes(container_format)
    starts = [position for previous, position in pairwise(headers) if position - previous >= min_distance]
    return [(start, end - start) for start, end in pairwise([0, *starts, byte_range.size])]


def get_min_part_bytes(container_format: str) -> int:
    """A WAV has one header, and 20 ms of telephone audio take only 160 bytes."""
    return 1 if container_format == "wav" else _MIN_PART_BYTES


def get_header_pattern(first_bytes: bytes) -> tuple[str, re.Pattern[bytes]] | None:
    """Return the name of the format that starts with `first_bytes`, and the pattern of its header."""
    patterns = ((name, re.compile(pattern, re.DOTALL)) for name, pattern in _HEADERS.items())
    return next(((name, pattern) for name, pattern in patterns if pattern.match(first_bytes)), None)


def count_missing_bytes(byte_range: ByteRange, container_format: str) -> int:
    """Return the number of bytes that the container declares beyond its actual size."""
    find_end = _DECLARED_END_FINDERS.get(container_format)
    return max(find_end(byte_range) - byte_range.size, 0) if find_end else 0


def has_data_past_wav_length(byte_range: ByteRange) -> bool:
    """Detect audio past the declared length, as an interrupted recorder leaves it. Tags and padding do not count."""
    data_end = find_wav_data_end(byte_range)
    if not data_end or byte_range.size - data_end < _MIN_PART_BYTES:
        return False
    following = byte_range.peek(data_end, _SCAN_BYTES).lstrip(b"\0")
    is_chunk = re.match(rb"[\w ]{4}", following) and _parse_little_endian(following[4:8]) <= byte_range.size - data_end
    is_padding = not following and not byte_range.peek(byte_range.size - _MIN_PART_BYTES, _MIN_PART_BYTES).strip(b"\0")
    return not (is_chunk or is_padding or following.startswith(TAG_SIGNATURES))


def find_cluster_before(byte_range: ByteRange, timestamp: int) -> int | None:
    """Find by bisection the byte offset of the last Matroska cluster at or before `timestamp`."""
    low, high, before = 0, byte_range.size, None
    while low < high:
        middle = (low + high) // 2
        position, cluster = next(_scan_bytes(byte_range, _CLUSTER, middle), (byte_range.size, None))
        if cluster and int.from_bytes(cluster["timestamp"][: cluster["length"][0] - 0x80]) <= timestamp:
            low, before = position + 1, position
        else:
            high = middle
    return before


def _iter_header_positions(byte_range: ByteRange, container_format: str) -> Iterator[int]:
    if container_format == "mov":
        yield from (start for kind, start, _ in _iter_boxes(byte_range) if kind == b"ftyp")
    elif container_format == "mpegts":
        yield from _iter_program_changes(byte_range)
    elif container_format in _HEADERS and not _is_single_riff(byte_range):
        yield from (position for position, _ in _scan_bytes(byte_range, _HEADERS[container_format]))


def _scan_bytes(byte_range: ByteRange, pattern: bytes, start: int = 0) -> Iterator[tuple[int, re.Match[bytes]]]:
    for offset in range(start, byte_range.size, _SCAN_BYTES):
        for match in re.finditer(pattern, byte_range.peek(offset, _SCAN_BYTES + _MIN_PART_BYTES), re.DOTALL):
            if match.start() < _SCAN_BYTES:
                yield offset + match.start(), match


def _iter_program_changes(byte_range: ByteRange) -> Iterator[int]:
    """Yield the offsets at which a transport stream changes its tracks or codecs, which requires a new decoder."""
    program_maps: dict[bytes, bytes] = {}
    index_position = 0
    for position, table in _scan_bytes(byte_range, _TS_TABLE):
        if table["program"] is None:
            index_position = position
            continue
        program_map = table["listing"][: table["length"][0] - _TS_TABLE_OVERHEAD]
        if program_maps.setdefault(table["program"], program_map) != program_map:
            program_maps = {table["program"]: program_map}
            yield index_position


def _is_single_riff(byte_range: ByteRange) -> bool:
    header = byte_range.peek(0, 8)
    return header.startswith(b"RF64") or (
        header.startswith(b"RIFF") and _parse_little_endian(header[4:]) + 8 == byte_range.size
    )


def find_wav_data_end(byte_range: ByteRange) -> int:
    """Return the declared end offset of a WAV's audio, or 0 for another format or an unspecified length."""
    header = byte_range.peek(0, 28)
    if header[8:12] != b"WAVE":
        return 0
    if header.startswith(b"RF64"):
        return _parse_little_endian(header[20:28]) + 8
    start, size = find_wav_chunk(byte_range, b"data") or (0, 0)
    return start + size if 0 < size < _UNSPECIFIED_LENGTH else 0


def find_wav_chunk(byte_range: ByteRange, chunk_id: bytes) -> tuple[int, int] | None:
    """Return the position and the declared size of the content of a WAV's chunk."""
    position = 12
    for _ in range(_MAX_CHUNKS):
        chunk = byte_range.peek(position, 8)
        size = _parse_little_endian(chunk[4:])
        if chunk.startswith(chunk_id):
            return position + 8, size
        position += 8 + size + size % 2
    return None


def _find_w64_end(byte_range: ByteRange) -> int:
    size = _parse_little_endian(byte_range.peek(16, 8))
    return size if size < 1 << 62 else 0


def _find_mp3_end(byte_range: ByteRange) -> int:
    """The first frame of most MP3s is a header that counts the bytes after the tag."""
    tag = byte_range.peek(0, 10)
    tag_size = 10 + reduce(lambda size, byte: size << 7 | byte, tag[6:], 0) if tag.startswith(b"ID3") else 0
    counts = re.search(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", byte_range.peek(tag_size, 64), re.DOTALL)
    return tag_size + int.from_bytes(counts[1]) if counts else 0


def _find_mp4_end(byte_range: ByteRange) -> int:
    return max((end for kind, _, end in _iter_boxes(byte_range) if kind == b"mdat"), default=0)


def _find_matroska_end(byte_range: ByteRange) -> int:
    """Where the segment ends; a live recording leaves its size open, as all ones."""
    segment = re.search(rb"\x18\x53\x80\x67\x01(\x00.{6})", byte_range.peek(0, _MIN_PART_BYTES), re.DOTALL)
    return segment.end() + int.from_bytes(segment[1]) if segment else 0


def _iter_boxes(byte_range: ByteRange) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type, start and end of each top-level box of an MP4."""
    start = 0
    for _ in range(_MAX_BOXES):
        header = byte_range.peek(start, 16)
        size = int.from_bytes(header[:4])
        if size == 1:
            size = int.from_bytes(header[8:])
        if size < 8:
            return
        yield header[4:8], start, start + size
        start += size


def _parse_little_endian(content: bytes) -> int:
    return int.from_bytes(content, "little")


_DECLARED_END_FINDERS = {
    "matroska": _find_matroska_end,
    "mov": _find_mp4_end,
    "mp3": _find_mp3_end,
    "w64": _find_w64_end,
    "wav": find_wav_data_end,
}
