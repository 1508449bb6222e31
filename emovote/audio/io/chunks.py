"""Decoding of streamed chunks to 16 kHz float32. The output does not depend on the chunk sizes."""

import io
import struct
from typing import Any

import numpy as np

from emovote.audio.clip import MAX_CHANNELS, SAMPLING_RATE, Format
from emovote.audio.decoding import measure_finite_peak, validate_channel, validate_samples
from emovote.audio.dsp.downmix import StreamingDownmixer
from emovote.audio.io.byte_layout import (
    ByteRange,
    find_concatenated_files,
    find_wav_chunk,
    find_wav_data_end,
    has_data_past_wav_length,
)
from emovote.audio.io.g711 import G711_ENCODINGS, decode_g711
from emovote.audio.io.resampling import Resampler, to_float32
from emovote.core.errors import AudioError, make_unknown_name_error

ENCODINGS = {"uint8": "u1", "int16": "<i2", "int32": "<i4", "float32": "<f4", "float64": "<f8"}
ENCODINGS |= dict.fromkeys(G711_ENCODINGS, "u1")
# By a WAV's format tag and bits per sample.
_WAV_ENCODINGS = {
    (1, 8): "uint8",
    (1, 16): "int16",
    (1, 32): "int32",
    (3, 32): "float32",
    (3, 64): "float64",
    (6, 8): "alaw",
    (7, 8): "mulaw",
}
_WAV_EXTENSIBLE_TAG = 0xFFFE


class ChunkDecoder:
    """Converts arrays, or bytes of interleaved samples, to float32 of shape (sample_count, channel_count).

    The first chunk determines `audio_format.channels`, unless that is already set.
    """

    def __init__(self, encoding: str, audio_format: Format) -> None:
        if encoding not in ENCODINGS:
            raise make_unknown_name_error("encoding", encoding, ENCODINGS)
        self._dtype, self._format = np.dtype(ENCODINGS[encoding]), audio_format
        self._encoding, self._pending_bytes = encoding, b""
        self._channels_first = False

    def read(self, chunk: Any) -> np.ndarray:
        is_bytes = isinstance(chunk, bytes | bytearray | memoryview)
        samples = self._from_bytes(self._strip_wav_headers(bytes(chunk))) if is_bytes else np.asarray(chunk)
        if self._encoding in G711_ENCODINGS and samples.dtype == np.uint8:
            samples = decode_g711(samples, self._encoding)
        validate_samples(samples)
        if not samples.size:
            return np.empty((0, 1), np.float32)
        samples = to_float32(np.copy(self._orient_samples(samples)))  # the caller may reuse its buffer
        measure_finite_peak(samples)
        self._format.channels = samples.shape[1]
        return samples

    def _strip_wav_headers(self, content: bytes) -> bytes:
        """Some recorders start a stream with a WAV header, and others send each chunk as a complete WAV file."""
        if content[:4] != b"RIFF" or content[8:12] != b"WAVE":
            return content
        file, payloads = io.BytesIO(content), []
        for extent in find_concatenated_files(ByteRange(file, 0, len(content)), "wav"):
            byte_range = ByteRange(file, *extent)
            format_chunk, data_chunk = find_wav_chunk(byte_range, b"fmt "), find_wav_chunk(byte_range, b"data")
            if not format_chunk or not data_chunk:
                raise AudioError("unreadable", "the chunk starts with an incomplete WAV header")
            self._validate_wav_format(byte_range.peek(*format_chunk))
            end = (
                byte_range.size
                if has_data_past_wav_length(byte_range)
                else find_wav_data_end(byte_range) or byte_range.size
            )
            payloads.append(byte_range.peek(data_chunk[0], end - data_chunk[0]))
        return b"".join(payloads)

    def _validate_wav_format(self, fields: bytes) -> None:
        tag, channels, sampling_rate, bits, subformat_tag = struct.unpack_from("<HHI6xH8xH", fields.ljust(26, b"\0"))
        tag = subformat_tag if tag == _WAV_EXTENSIBLE_TAG else tag
        actual = _WAV_ENCODINGS.get((tag, bits), f"{bits}-bit format {tag}"), sampling_rate, channels
        expected = self._encoding, self._format.sampling_rate, self._format.channels or 1
        if actual != expected:
            template = "encoding={}, sampling_rate={}, channels={}"
            reason = f"its WAV header says {template.format(*actual)}, but the stream has {template.format(*expected)}"
            raise AudioError("unreadable", reason)

    def _from_bytes(self, content: bytes) -> np.ndarray:
        """A chunk may end in the middle of a sample."""
        content, channels = self._pending_bytes + content, self._format.channels or 1
        complete_size = len(content) - len(content) % (self._dtype.itemsize * channels)
        self._pending_bytes = content[complete_size:]
        return np.frombuffer(content[:complete_size], self._dtype).reshape(-1, channels)

    def _orient_samples(self, samples: np.ndarray) -> np.ndarray:
        """Put time on axis 0. A short chunk is ambiguous, so it takes the orientation of the last longer one."""
        shape = samples.shape
        if samples.ndim == 1:
            samples = samples[:, None]
        else:
            if max(shape) > MAX_CHANNELS:
                self._channels_first = shape[0] < shape[1]
            samples = samples.T if self._channels_first else samples
        if samples.shape[1] > MAX_CHANNELS or self._format.channels not in (0, samples.shape[1]):
            expected = self._format.channels or f"up to {MAX_CHANNELS}"
            raise AudioError("unreadable", f"expected samples by channels ({expected}), not the shape {shape}")
        return samples


class StreamingConverter:
    """Selects a channel or downmixes, and resamples. The sampling rate and the channel count may change mid-stream.

    Each block has the shape (signal_count, sample_count). The first signal is the selected channel or the downmix. If
    the stream starts with several channels and none is selected, each channel follows.
    """

    def __init__(self, channel: int | None, audio_format: Format) -> None:
        self._channel, self._format = channel, audio_format
        self._sampling_rate = SAMPLING_RATE
        self._resamplers: list[Resampler] = []
        self._mixer: StreamingDownmixer | None = None

    def feed(self, samples: np.ndarray, sampling_rate: int) -> list[np.ndarray]:
        validate_channel(self._channel, self._format.channels)
        ready = self._change_rate(sampling_rate) if sampling_rate != self._sampling_rate else []
        signals = [self._to_mono(samples)]
        if self._signal_count > 1:  # a gap, or a part with other channels, has only its downmix
            has_same_channels = samples.shape[1] == self._format.channels
            signals += list(samples.T) if has_same_channels else signals * self._format.channels
        if not self._resamplers:
            return [*ready, np.array(signals)]
        pairs = zip(self._resamplers, signals, strict=True)
        return ready + _stack_signals([resampler.feed(signal) for resampler, signal in pairs])

    def close(self) -> list[np.ndarray]:
        return _stack_signals([resampler.close() for resampler in self._resamplers])

    @property
    def _signal_count(self) -> int:
        return 1 + self._format.channels if self._channel is None and self._format.channels > 1 else 1

    def _change_rate(self, sampling_rate: int) -> list[np.ndarray]:
        """Return the last samples at the old rate."""
        remaining_blocks = self.close()
        self._sampling_rate, self._mixer = sampling_rate, None
        resampler_count = 0 if sampling_rate == SAMPLING_RATE else self._signal_count
        self._resamplers = [Resampler(sampling_rate, SAMPLING_RATE) for _ in range(resampler_count)]
        return remaining_blocks

    def _to_mono(self, samples: np.ndarray) -> np.ndarray:
        channels = samples.shape[1]
        if channels == 1:
            return samples[:, 0]
        if self._channel and self._channel <= channels:
            return samples[:, self._channel - 1]
        if not self._mixer or self._mixer.channels != channels:
            self._mixer = StreamingDownmixer(self._sampling_rate, channels)
        return self._mixer.mix(samples)


def _stack_signals(blocks_by_signal: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.array(blocks) for blocks in zip(*blocks_by_signal, strict=True)]
