"""Decoding of files, bytes and arrays to 16 kHz mono float32."""

import io
import os
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np

from emovote.audio.clip import (
    BLOCK_SAMPLES,
    SAMPLING_RATE,
    AudioBlock,
    AudioReader,
    Clip,
    Format,
    Source,
    to_clip,
    validate_format,
    validate_track,
)
from emovote.audio.dsp.downmix import Downmixer
from emovote.audio.io.byte_layout import ByteRange, find_wav_chunk
from emovote.audio.io.containers import AUDIO_SUFFIXES, detect_headerless_format, open_container, select_track
from emovote.audio.io.file_reader import FileReader
from emovote.audio.io.interrupts import iter_interruptibly
from emovote.audio.io.resampling import resample_blocks, to_float32
from emovote.core.errors import AudioError

# `AUDIO_SUFFIXES` is documented under this module.
__all__ = ["AUDIO_SUFFIXES", "load_audio", "stream_audio"]

MIN_SECONDS = 0.1
MAX_UTTERANCE_SECONDS = 30 * 60
MAX_RECORDING_SECONDS = 24 * 3600
# Three steps of 16-bit audio: below this there is dither at most.
SILENT_PEAK = 1e-4
_CLIPPING_LEVEL = 0.999


def load_audio(source: Source | Clip, audio_format: Format | None = None) -> np.ndarray:
    """Decode one utterance.

    Parameters
    ----------
    source : path, bytes, (samples, sampling_rate) or Clip
        The audio. An array has integer or float samples, with channels along either axis. A `Clip` selects a time
        range, a channel or a track.
    audio_format : Format, optional
        Receives the codec, sampling rate, channel count and lost duration of the source.

    Returns
    -------
    ndarray of shape (sample_count,), float32
        Mono samples at 16 kHz.

    Raises
    ------
    AudioError
        If the audio is unreadable, silent, shorter than 0.1 s or longer than 30 minutes.
    """
    clip = to_clip(source)
    samples = np.concatenate(
        [np.empty(0, np.float32), *stream_audio(clip, audio_format, max_seconds=MAX_UTTERANCE_SECONDS)]
    )
    validate_signal(clip, len(samples), float(np.ptp(samples)) if len(samples) else 0.0)
    return samples


def validate_signal(clip: Clip, sample_count: int, peak_to_peak: float) -> None:
    seconds = sample_count / SAMPLING_RATE
    if seconds < MIN_SECONDS:
        where = f" from {clip.start:g} s on" if clip.start else ""
        raise AudioError("too short", f"{seconds:.3f} s of audio{where}; at least {MIN_SECONDS} s is needed", clip.name)
    if peak_to_peak < 2 * SILENT_PEAK:
        raise AudioError("silent", "there is no speech, nor any sound", clip.name)


def stream_audio(
    source: Source | Clip, audio_format: Format | None = None, *, max_seconds: float = MAX_RECORDING_SECONDS
) -> Generator[np.ndarray, None, None]:
    """Decode a recording block by block, in constant memory.

    Parameters
    ----------
    source : path, bytes, (samples, sampling_rate) or Clip
        As for `load_audio`.
    audio_format : Format, optional
        Receives the properties of the source as it is decoded.
    max_seconds : float
        The duration above which the recording is rejected.

    Yields
    ------
    ndarray of shape (sample_count,), float32
        Mono samples at 16 kHz. Gaps and corrupt ranges are zeros, so sample counts give exact times.
    """
    clip, audio_format = to_clip(source), audio_format or Format()
    with translate_audio_errors(clip.name):
        for sampling_rate, rate_blocks in _group_blocks_by_rate(clip, audio_format, max_seconds):
            yield from resample_blocks(
                _iter_mono_blocks(rate_blocks, clip.channel, audio_format), sampling_rate, SAMPLING_RATE
            )


def stream_channels(clip: Clip, audio_format: Format) -> Iterator[tuple[np.ndarray, ...]]:
    """Like `stream_audio` for each channel, side by side, with the recording decoded once."""
    with translate_audio_errors(clip.name):
        for sampling_rate, rate_blocks in _group_blocks_by_rate(clip, audio_format, MAX_RECORDING_SECONDS):
            channel_streams = enumerate(_tee_blocks(rate_blocks, audio_format.channels), 1)
            channels = [
                _iter_mono_blocks(blocks, channel_number, audio_format) for channel_number, blocks in channel_streams
            ]
            yield from zip(*(resample_blocks(blocks, sampling_rate, SAMPLING_RATE) for blocks in channels), strict=True)


def count_channels(clip: Clip) -> int:
    """Return the number of channels. A file on disk is only opened; other sources decode their first 10 ms."""
    with translate_audio_errors(clip.name):
        if isinstance(clip.source, str | os.PathLike):
            with _open_source(clip) as file:
                byte_range = ByteRange(file, 0, file.seek(0, io.SEEK_END))
                if byte_range.peek(8, 4) == b"WAVE" and (format_chunk := find_wav_chunk(byte_range, b"fmt ")):
                    return int.from_bytes(byte_range.peek(format_chunk[0] + 2, 2), "little")  # much faster than FFmpeg
                with open_container(byte_range, detect_headerless_format(byte_range, clip.name)) as container:
                    return container.streams.audio[select_track(container, clip.track) - 1].layout.nb_channels
        audio_format = Format()
        next(_iter_blocks(replace(clip, start=None, end=0.01), audio_format), None)
        return audio_format.channels


def _tee_blocks(blocks: Iterator[AudioBlock], count: int) -> list[Iterator[AudioBlock]]:
    """Like `itertools.tee`, which would hold on to 57 blocks at a time."""
    queues: list[deque[AudioBlock]] = [deque() for _ in range(count)]

    def iter_queue(queue: deque[AudioBlock]) -> Iterator[AudioBlock]:
        while True:
            if not queue:
                block = next(blocks, None)
                if block is None:
                    return
                for other in queues:
                    other.append(block)
            yield queue.popleft()

    return [iter_queue(queue) for queue in queues]


def _group_blocks_by_rate(
    clip: Clip, audio_format: Format, max_seconds: float
) -> Iterator[tuple[int, Iterator[AudioBlock]]]:
    blocks = _measure_blocks(_trim_blocks(_iter_blocks(clip, audio_format), clip, max_seconds), audio_format)
    return groupby(blocks, lambda block: block.sampling_rate)


@contextmanager
def translate_audio_errors(name: str) -> Iterator[None]:
    """Convert FFmpeg and operating system errors to an `AudioError` that names the recording."""
    try:
        yield
    except AudioError as error:
        raise AudioError(error.kind, error.reason, name) from None
    except av.FFmpegError as error:
        raise AudioError("unreadable", f"not audio in a known format ({error.strerror})", name) from None
    except OSError as error:
        raise build_unreadable_error(error, name) from None


def build_unreadable_error(error: OSError, name: str) -> AudioError:
    return AudioError("unreadable", str(error.strerror), name)


def validate_regular_file(path: Path) -> None:
    """Reject all but regular files: opening a pipe or a device could block indefinitely."""
    if not path.is_file():
        cause = ("unreadable", "it is not a file") if path.exists() else ("missing", "there is no such file")
        raise AudioError(*cause, str(path))


def _open_source(clip: Clip) -> BinaryIO:
    if isinstance(clip.source, bytes):
        return io.BytesIO(clip.source)
    validate_regular_file(Path(clip.name))
    return Path(clip.name).open("rb")


def _iter_blocks(clip: Clip, audio_format: Format) -> Iterator[AudioBlock]:
    if isinstance(clip.source, AudioReader):
        yield from clip.source.iter_blocks(clip, audio_format)
    elif isinstance(clip.source, tuple | np.ndarray):
        yield from _iter_array_blocks(clip, audio_format)
    else:
        with _open_source(clip) as file:
            yield from iter_file_blocks(file, clip, audio_format, MAX_RECORDING_SECONDS)


def iter_file_blocks(file: BinaryIO, clip: Clip, audio_format: Format, max_seconds: float) -> Iterator[AudioBlock]:
    """Iterate over a file's blocks. A header that declares more than `max_seconds` is rejected before decoding."""
    byte_range = ByteRange(file, 0, file.seek(0, io.SEEK_END))
    if not byte_range.size:
        raise AudioError("unreadable", "the file is empty")
    return iter_interruptibly(FileReader(byte_range, clip, audio_format, max_seconds).iter_blocks())


def _iter_array_blocks(clip: Clip, audio_format: Format) -> Iterator[AudioBlock]:
    if not isinstance(clip.source, tuple):
        raise AudioError("unreadable", "an array needs its rate: pass (samples, sampling_rate)")
    samples, sampling_rate = _orient_samples(np.asarray(clip.source[0])), int(clip.source[1])
    audio_format.sampling_rate, audio_format.channels = sampling_rate, samples.shape[1]
    validate_format(sampling_rate, samples.shape[1])
    validate_track(clip.track, 1)
    for position in range(max(round((clip.start or 0) * sampling_rate), 0), len(samples), BLOCK_SAMPLES):
        yield AudioBlock(position, to_float32(np.copy(samples[position : position + BLOCK_SAMPLES])), sampling_rate)


def validate_samples(samples: np.ndarray) -> None:
    if samples.dtype.kind not in "iuf" or samples.ndim not in (1, 2):
        raise AudioError("unreadable", f"expected numbers on one or two axes, not {samples.dtype} {samples.shape}")
    if samples.dtype == np.int64:  # a list of Python integers, which no audio format has
        raise AudioError("unreadable", "64-bit integers have no known full scale: pass int16, int32 or float samples")


def measure_finite_peak(samples: np.ndarray) -> float:
    peak = max(samples.max(), -samples.min())
    if not np.isfinite(peak):
        raise AudioError("unreadable", "some samples are not finite numbers")
    return peak


def validate_channel(channel: int | None, channels: int) -> None:
    if channel is not None and not 1 <= channel <= channels:
        available = "only one" if channels == 1 else f"channels 1 to {channels}"
        raise AudioError("no such channel", f"asked for channel {channel}, but it has {available}")


def _orient_samples(samples: np.ndarray) -> np.ndarray:
    validate_samples(samples)
    if samples.ndim == 1:
        return samples[:, None]
    return samples.T if len(samples) < samples.shape[1] else samples


def _trim_blocks(blocks: Iterable[AudioBlock], clip: Clip, max_seconds: float) -> Iterator[AudioBlock]:
    for position, samples, sampling_rate in blocks:
        block_end = position + len(samples)
        first = round((clip.start or 0) * sampling_rate)
        last = block_end + 1 if clip.end is None else round(clip.end * sampling_rate)
        if min(last, block_end) - first > max_seconds * sampling_rate:
            raise AudioError("over a limit", f"longer than {max_seconds / 60:g} minutes; cut it with start and end")
        selected = samples[max(first - position, 0) : max(last - position, 0)]
        if len(selected):
            yield AudioBlock(max(first, position), selected, sampling_rate)
        if block_end >= last:
            return


def _measure_blocks(blocks: Iterable[AudioBlock], audio_format: Format) -> Iterator[AudioBlock]:
    clipped = total = 0
    samples_by_rate: Counter[int] = Counter()
    for block in blocks:
        if measure_finite_peak(block.samples) >= _CLIPPING_LEVEL:
            clipped += int(np.count_nonzero(np.abs(block.samples) >= _CLIPPING_LEVEL))
        total += block.samples.size
        samples_by_rate[block.sampling_rate] += len(block.samples)
        audio_format.seconds = sum(count / rate for rate, count in samples_by_rate.items())
        audio_format.clipped_share = clipped / total
        yield block


def _iter_mono_blocks(blocks: Iterable[AudioBlock], channel: int | None, audio_format: Format) -> Iterator[np.ndarray]:
    mixer = Downmixer()
    for _, samples, sampling_rate in blocks:
        validate_channel(channel, audio_format.channels)
        if channel is not None and samples.shape[1] > audio_format.channels:
            raise AudioError(
                "no such channel",
                f"it changes from {audio_format.channels} to {samples.shape[1]} channels mid-file, so they cannot be "
                "told apart. Cut it at the change, or choose no channel",
            )
        if channel is None or channel > samples.shape[1]:  # a later part of a joined file may have fewer
            yield np.ascontiguousarray(mixer.mix(samples, sampling_rate))
        else:
            yield np.ascontiguousarray(samples[:, channel - 1])
