"""Opening a container with FFmpeg: the allowed formats, and track selection."""

from pathlib import PurePath
from typing import Any

import av
from av.container import InputContainer

from emovote.audio.clip import validate_track
from emovote.audio.io.byte_layout import ByteRange, has_data_past_wav_length
from emovote.audio.io.g711 import (
    ENCODING_BY_SUFFIX,
    G711_ENCODINGS,
    G711_SAMPLING_RATE,
    PROBE_BYTES,
    detect_g711,
    has_container_signature,
)
from emovote.core.errors import AudioError

# FFmpeg's name for each format that may open, and its usual suffixes. Playlists and concat scripts name other files
# and addresses, so only self-contained formats are here.
_FORMATS = {
    "aac": ".aac .adts",
    "ac3": ".ac3",
    "aiff": ".aif .aifc .aiff",
    "amr": ".amr .awb",
    "ape": ".ape",
    "asf": ".asf .wma .wmv",
    "au": ".au .snd",
    "avi": ".avi",
    "caf": ".caf",
    "dss": ".dss",
    "dts": ".dts",
    "dv": ".dv",
    "eac3": ".eac3 .ec3",
    "flac": ".flac",
    "flv": ".flv",
    "g722": ".g722",
    "g729": ".g729",
    "gsm": ".gsm",
    "ircam": ".ircam .sf",
    "loas": ".latm .loas",
    "matroska": ".mka .mkv .weba .webm",
    "mov": ".3g2 .3ga .3gp .3gpp .f4a .f4v .m4a .m4b .m4r .m4v .mov .mp4 .qta",
    "mp3": ".mp2 .mp3 .mpa .mpga",
    "mpc": ".mpc",
    "mpc8": ".mpc",
    "mpeg": ".mpeg .mpg .vob",
    "mpegts": ".m2t .m2ts .mts .ts",
    "mxf": ".mxf",
    "nistsphere": ".nist .sph",
    "nsp": ".nsp",
    "nut": ".nut",
    "ogg": ".oga .ogg .ogv .ogx .opus .spx",
    "oma": ".aa3 .oma",
    "qcp": ".qcp",
    "rm": ".ra .rm .rmvb",
    "shn": ".shn",
    "sln": ".sln",
    "sox": ".sox",
    "tak": ".tak",
    "truehd": ".thd",
    "tta": ".tta",
    "voc": ".voc",
    "w64": ".w64",
    "wav": ".bwf .rf64 .wav .wave",
    "wtv": ".wtv",
    "wv": ".wv",
}
AUDIO_SUFFIXES = frozenset(" ".join(_FORMATS.values()).split()).union(ENCODING_BY_SUFFIX)
_HEADERLESS_SUFFIXES = {_FORMATS[name]: name for name in ("g722", "sln")}
# Telephone systems also save headerless G.711 under these.
_OFTEN_HEADERLESS_SUFFIXES = (".au", ".snd", ".wav")
_OPEN_OPTIONS = {"format_whitelist": ",".join(_FORMATS), "protocol_whitelist": "none"}
# Before version 19, PyAV raises on a tag that is not UTF-8. Version 19 neither does nor takes the argument.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}


def detect_headerless_format(byte_range: ByteRange, name: str) -> str | None:
    """Return FFmpeg's name of the format of a source called `name`, if FFmpeg cannot detect it from the content."""
    suffix = PurePath(name).suffix.lower()
    if suffix in _HEADERLESS_SUFFIXES:
        return None if has_container_signature(byte_range.peek(0, 16)) else _HEADERLESS_SUFFIXES[suffix]
    if suffix in AUDIO_SUFFIXES and suffix not in ENCODING_BY_SUFFIX and suffix not in _OFTEN_HEADERLESS_SUFFIXES:
        return None
    return detect_g711(byte_range.peek(0, PROBE_BYTES), suffix)


def open_container(byte_range: ByteRange, headerless_format: str | None = None, **options: str) -> InputContainer:
    """Open a container with FFmpeg's `options`. `headerless_format` is the result of `detect_headerless_format`."""
    if headerless_format:
        options |= {"protocol_whitelist": "none"}
        if headerless_format in G711_ENCODINGS:
            options["sample_rate"] = str(G711_SAMPLING_RATE)
        return av.open(byte_range.rewind_stream(), "r", headerless_format, container_options=options, **_LENIENT_TAGS)
    options |= _OPEN_OPTIONS
    if byte_range.peek(0, 4) in (b"RIFF", b"RF64", b"riff"):
        # By default FFmpeg probes a PCM file for an embedded codec, which triples the decoding time of a short clip.
        options["max_probe_packets"] = "1"
    if "ignore_length" not in options and has_data_past_wav_length(byte_range):
        options["ignore_length"] = "1"
    container = _open_with_options(byte_range, options)
    if get_format_name(container) != "aac":
        return container
    # The AAC demuxer returns whole frames, and FFmpeg's parser would hide the bytes that it skips.
    container.close()
    return _open_with_options(byte_range, options | {"fflags": "+noparse+nofillin"})


def _open_with_options(byte_range: ByteRange, options: dict[str, str]) -> InputContainer:
    # PyAV also passes `options` to the streams, which crashes older versions on late streams, as in FLV.
    return av.open(byte_range.rewind_stream(), "r", container_options=options, **_LENIENT_TAGS)


def get_format_name(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


def select_track(container: InputContainer, track: int | None) -> int:
    """Return the 1-based number of the audio track to read: `track`, or else the container's default track."""
    streams = container.streams.audio
    if not streams:
        raise AudioError("unreadable", "the file has no audio stream")
    validate_track(track, len(streams))
    readable = [track_number for track_number, stream in enumerate(streams, 1) if stream.codec_context is not None]
    defaults = [
        track_number
        for track_number in readable
        if streams[track_number - 1].disposition & av.stream.Disposition.default
    ]
    selected = track or (defaults or readable or [1])[0]
    if selected not in readable:
        raise AudioError("unreadable", "its audio codec is not a known one")
    return selected
