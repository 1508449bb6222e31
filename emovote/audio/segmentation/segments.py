"""The records that segmentation produces: a speech segment, its metadata, and the metadata of its recording."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from emovote.audio.bandwidth import FULL_BAND
from emovote.audio.clip import SAMPLING_RATE, Format
from emovote.audio.copies import SIGNATURE_SIZE
from emovote.audio.segmentation.turns import SpeakerChannel
from emovote.core.errors import Rejection

# In Hz. A telephone filter passes slightly more than 4 kHz.
TELEPHONE_BANDWIDTH_HZ = 4250


@dataclass(frozen=True)
class SegmentInfo:
    """The metadata of a speech segment.

    Attributes
    ----------
    start, end : float
        Seconds from the start of the clip.
    digest : str
        A hash of the samples.
    bandwidth : float
        The highest frequency with speech energy, in Hz.
    lost_seconds : float
        The duration that could not be decoded, in the part of the clip that had been read.
    channel : int or None
        The channel, from 1, if the channels were segmented separately.
    speaker : str
        The speaker of the turn that contains the segment, if there are turns.
    mixed : bool
        Whether another speaker overlaps nearly all of the segment in the same signal.
    has_speech : bool
        False if `JoinedSegmentation` found no speech and kept the whole signal.
    """

    start: float
    end: float
    digest: str = ""
    bandwidth: float = FULL_BAND
    lost_seconds: float = 0.0
    channel: int | None = None
    speaker: str = ""
    mixed: bool = False
    has_speech: bool = True

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def is_narrowband(self) -> bool:
        return self.bandwidth <= TELEPHONE_BANDWIDTH_HZ

    @property
    def voice(self) -> SpeakerChannel:
        return SpeakerChannel(self.channel, self.speaker)


@dataclass(frozen=True, eq=False)
class SpeechSegment:
    """A segment of speech.

    Attributes
    ----------
    info : SegmentInfo
    samples : ndarray of shape (sample_count,)
        Mono float32 at 16 kHz.
    utterance : Utterance or None
        The utterance that contains the segment. It is set for an extractor's `extract_segment`.
    """

    info: SegmentInfo
    samples: np.ndarray
    utterance: Any = None

    @classmethod
    def from_samples(cls, start: float, samples: np.ndarray, *, has_speech: bool = True) -> Self:
        return cls(SegmentInfo(start, start + len(samples) / SAMPLING_RATE, has_speech=has_speech), samples)

    @property
    def start(self) -> float:
        """Seconds from the start of the utterance."""
        return self.info.start

    @property
    def end(self) -> float:
        return self.info.end


@dataclass(frozen=True)
class RecordingInfo:
    """The metadata of a recording that has been read to its end. Duplicates have nearly the same `signature`."""

    seconds: float = 0.0
    format: Format = field(default_factory=Format)
    segments: tuple[SegmentInfo, ...] = ()
    refusal: Rejection | None = None
    signature: bytes = b""

    @cached_property
    def bandwidth(self) -> float:
        """The median bandwidth of the segments in Hz, weighted by duration."""
        segments = sorted(self.segments, key=lambda info: -info.bandwidth)
        elapsed_seconds = np.cumsum([info.seconds for info in segments])
        return segments[np.searchsorted(elapsed_seconds, elapsed_seconds[-1] / 2)].bandwidth if segments else FULL_BAND

    @property
    def is_narrowband(self) -> bool:
        return self.bandwidth <= TELEPHONE_BANDWIDTH_HZ


def stack_signatures(recordings: Sequence[RecordingInfo]) -> np.ndarray:
    """Return the signatures as a uint8 matrix with one row per recording."""
    content = b"".join(recording.signature for recording in recordings)
    return np.frombuffer(content, np.uint8).reshape(-1, SIGNATURE_SIZE)


def serialize_recording_info(recording: RecordingInfo) -> dict[str, Any]:
    """Return a cache entry. Its keys are independent of the Python field names."""
    audio_format, refusal = recording.format, recording.refusal
    return {
        "seconds": recording.seconds,
        "format": {
            "codec": audio_format.codec,
            "sampling_rate": audio_format.sampling_rate,
            "channels": audio_format.channels,
            "seconds": audio_format.seconds,
            "clipped_fraction": audio_format.clipped_share,
            "truncated": audio_format.truncated,
            "lost_seconds": audio_format.lost_seconds,
            "track_count": audio_format.tracks,
            "track": audio_format.track,
        },
        "segments": [_serialize_segment_info(info) for info in recording.segments],
        "rejection": [refusal.kind, refusal.reason] if refusal else None,
        "signature": recording.signature.hex(),
    }


def deserialize_recording_info(entry: dict[str, Any]) -> RecordingInfo:
    stored_format = entry["format"]
    audio_format = Format(
        codec=stored_format["codec"],
        sampling_rate=stored_format["sampling_rate"],
        channels=stored_format["channels"],
        seconds=stored_format["seconds"],
        clipped_share=stored_format["clipped_fraction"],
        truncated=stored_format["truncated"],
        lost_seconds=stored_format["lost_seconds"],
        tracks=stored_format["track_count"],
        track=stored_format["track"],
    )
    segments = tuple(map(_deserialize_segment_info, entry["segments"]))
    refusal = Rejection(*entry["rejection"]) if entry["rejection"] else None
    return RecordingInfo(entry["seconds"], audio_format, segments, refusal, bytes.fromhex(entry["signature"]))


def _serialize_segment_info(info: SegmentInfo) -> dict[str, Any]:
    return {
        "start": info.start,
        "end": info.end,
        "digest": info.digest,
        "bandwidth": info.bandwidth,
        "lost_seconds": info.lost_seconds,
        "channel": info.channel,
        "speaker": info.speaker,
        "mixed": info.mixed,
        "has_speech": info.has_speech,
    }


def _deserialize_segment_info(entry: dict[str, Any]) -> SegmentInfo:
    return SegmentInfo(
        start=entry["start"],
        end=entry["end"],
        digest=entry["digest"],
        bandwidth=entry["bandwidth"],
        lost_seconds=entry["lost_seconds"],
        channel=entry["channel"],
        speaker=entry["speaker"],
        mixed=entry["mixed"],
        has_speech=entry["has_speech"],
    )
