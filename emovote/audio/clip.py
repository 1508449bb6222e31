"""The types that select audio from a source and describe its format, and the limits on that format."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emovote.core.errors import AudioError

SAMPLING_RATE = 16_000
MIN_SAMPLING_RATE, MAX_SAMPLING_RATE = 4_000, 768_000
MAX_CHANNELS = 64
BLOCK_SAMPLES = 1 << 17


class AudioReader(ABC):
    """A source that decodes itself, such as an upload or a pipe."""

    name: str

    @abstractmethod
    def iter_blocks(self, clip: "Clip", audio_format: "Format") -> Iterator["AudioBlock"]:
        """Yield blocks that cover `clip`, and store the recording's properties in `audio_format`."""


# A path, the bytes of a file, (samples, sampling rate), or a reader.
Source = str | os.PathLike[str] | bytes | tuple[np.ndarray, int] | AudioReader


@dataclass(frozen=True)
class Clip:
    """A recording, or a time range of it.

    Parameters
    ----------
    source : str, PathLike, bytes or tuple of (ndarray, int)
        A path, the content of a file, or `(samples, sampling_rate)`.
    start, end : float, optional
        The time range in seconds. The default is the whole recording.
    channel : int, optional
        The channel, from 1. The default is the downmix of all channels.
    track : int, optional
        The audio track, from 1. The default is the container's default track.
    """

    source: Source
    start: float | None = None
    end: float | None = None
    channel: int | None = None
    track: int | None = None

    @property
    def name(self) -> str:
        if isinstance(self.source, AudioReader):
            return self.source.name
        if isinstance(self.source, bytes):
            return "bytes"
        return "array" if isinstance(self.source, tuple | np.ndarray) else os.fspath(self.source)


@dataclass
class Format:
    """The properties of a recording before resampling and downmixing. They are filled in while it is decoded.

    Attributes
    ----------
    codec : str
    sampling_rate : int
        In Hz.
    channels : int
    seconds : float
        The decoded duration.
    clipped_share : float
        The fraction of clipped samples.
    truncated : bool
        Whether the end of the file is missing.
    lost_seconds : float
        The duration within the clip that could not be decoded.
    tracks : int
        The number of audio tracks.
    track : int
        The track that was read, from 1.
    """

    codec: str = "array"
    sampling_rate: int = 0
    channels: int = 0
    seconds: float = 0.0
    clipped_share: float = 0.0
    truncated: bool = False
    lost_seconds: float = 0.0
    tracks: int = 1
    track: int = 1


class AudioBlock(NamedTuple):
    """Float32 `samples` of shape (sample_count, channel_count) at the source's rate, from sample index `position`."""

    position: int
    samples: np.ndarray
    sampling_rate: int


def to_clip(source: Source | Clip) -> Clip:
    return source if isinstance(source, Clip) else Clip(source)


def validate_format(sampling_rate: int, channels: int) -> None:
    if not MIN_SAMPLING_RATE <= sampling_rate <= MAX_SAMPLING_RATE:
        raise AudioError(
            "over a limit", f"its rate is {sampling_rate} Hz, and must be {MIN_SAMPLING_RATE} to {MAX_SAMPLING_RATE} Hz"
        )
    if channels > MAX_CHANNELS:
        raise AudioError("over a limit", f"it has {channels} channels, and the limit is {MAX_CHANNELS}")


def validate_track(track: int | None, tracks: int) -> None:
    if track is not None and not 1 <= track <= tracks:
        available = "only one" if tracks == 1 else f"tracks 1 to {tracks}"
        raise AudioError("no such track", f"asked for track {track}, but it has {available}")
