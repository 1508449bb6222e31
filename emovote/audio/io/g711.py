"""Headerless G.711, the mu-law and A-law audio of telephone networks: decoding, and detection by suffix or content."""

import re
from functools import cache
from typing import cast

import av
import numpy as np

G711_SAMPLING_RATE = 8000
# The encodings have the names of FFmpeg's demuxers. A suffix with None does not say which encoding it is.
G711_ENCODINGS = ("mulaw", "alaw")
ENCODING_BY_SUFFIX: dict[str, str | None] = {
    **dict.fromkeys((".g711u", ".mu", ".mulaw", ".pcmu", ".ul", ".ulaw", ".ulw"), "mulaw"),
    **dict.fromkeys((".al", ".alaw", ".alw", ".g711a", ".pcma"), "alaw"),
    ".g711": None,
}
# Detection by content reads this much: 0.25 s.
PROBE_BYTES = 2000

# Containers that may hold G.711, and formats that are often saved under a wrong suffix.
_CONTAINER_SIGNATURE = re.compile(
    rb"RIF[FX]|RF64|riff|\.snd|FORM|caff|NIST_1A|Creative Voice|\x1aE\xdf\xa3|FLV\x01|nut/|\x64\xa3[\x01-\x04]\x00"
    rb"|\x30\x26\xb2\x75|.{4}(?:ftyp|moov|mdat)|ID3[\x02-\x04]|OggS|fLaC|#!AMR",
    re.DOTALL,
)
# Compressed silence is periodic, and would pass for loud audio: MPEG audio, AC-3, a transport stream, GSM, or a header.
_COMPRESSED_SIGNATURE = re.compile(
    rb"\xff[\xe2\xe3\xf0-\xfd][\x10-\xef]|\x0b\x77|\x56[\xe0-\xe7].\x20|G.{187}G|(?:[\xd8-\xdf].{32}){8}|.{0,30}\0\0",
    re.DOTALL,
)
_MIN_PROBE_BYTES = 800
# Other bytes, decoded as G.711, are loud white noise or have a large offset. Audio is quiet, or colored and centered.
_QUIET_PEAK, _MAX_SPECTRAL_FLATNESS, _MAX_OFFSET_RATIO = 0.06, 0.85, 0.2
_FRAME_LENGTH = 32


def decode_g711(codes: np.ndarray, encoding: str) -> np.ndarray:
    """Return the int16 sample of each uint8 code."""
    return _build_decoding_table(encoding)[codes]


def has_container_signature(first_bytes: bytes) -> bool:
    return bool(_CONTAINER_SIGNATURE.match(first_bytes))


def detect_g711(first_bytes: bytes, suffix: str) -> str | None:
    """Return the encoding that `suffix` names or that the content shows, or None if it is not headerless G.711."""
    if has_container_signature(first_bytes):
        return None
    if encoding := ENCODING_BY_SUFFIX.get(suffix):
        return encoding
    if len(first_bytes) < _MIN_PROBE_BYTES:
        return None
    codes = np.frombuffer(first_bytes, np.uint8)
    decoded = {encoding: decode_g711(codes, encoding) / 32768 for encoding in G711_ENCODINGS}
    encoding = min(decoded, key=lambda name: _measure_roughness(decoded[name]))
    samples = decoded[encoding]
    if np.abs(samples).max() < _QUIET_PEAK:
        return encoding
    if _COMPRESSED_SIGNATURE.match(first_bytes):
        return None
    frames = samples[: len(samples) // _FRAME_LENGTH * _FRAME_LENGTH].reshape(-1, _FRAME_LENGTH)
    power = np.mean(np.abs(np.fft.rfft(frames * np.hanning(_FRAME_LENGTH))[:, 1:-1]) ** 2, axis=0) + 1e-12
    is_colored = np.exp(np.log(power).mean()) < _MAX_SPECTRAL_FLATNESS * power.mean()
    return encoding if is_colored and abs(samples.mean()) < _MAX_OFFSET_RATIO * samples.std() else None


def _measure_roughness(samples: np.ndarray) -> float:
    """The wrong law scrambles the magnitudes, which raises the level of quiet audio and the steps of loud audio."""
    return float(np.log(np.abs(np.concatenate([samples, np.diff(samples), np.diff(samples, 2)])) + 2**-10).mean())


@cache
def _build_decoding_table(encoding: str) -> np.ndarray:
    """FFmpeg decodes each code once, so that live chunks give the samples of a file."""
    decoder = cast(av.AudioCodecContext, av.CodecContext.create(f"pcm_{encoding}", "r"))
    decoder.sample_rate, decoder.layout = G711_SAMPLING_RATE, "mono"
    (frame,) = decoder.decode(av.Packet(bytes(range(256))))
    return frame.to_ndarray()[0]
