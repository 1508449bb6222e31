"""Decoding of corrupt, concatenated and multi-track files, timestamp gaps, and channels in opposite phase."""

import gc
import io
import signal
import sys
import time
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import numpy as np
import pytest
from scipy.signal import lfilter
from support import RATE, resample_to, synthesize_tone, write_wav

from emovote.audio import Clip, load_audio, stream_audio
from emovote.audio.clip import Format
from emovote.audio.decoding import iter_file_blocks, stream_channels
from emovote.audio.io import file_reader
from emovote.audio.io.containers import AUDIO_SUFFIXES
from emovote.audio.io.interrupts import iter_interruptibly
from emovote.core.errors import AudioError

SECONDS = 12
# suffix: (container, codec, sampling rate)
FORMATS = {
    "aac": ("adts", "aac", 16000),
    "ac3": ("ac3", "ac3", 32000),
    "avi": ("avi", "pcm_s16le", 16000),
    "flac": ("flac", "flac", 16000),
    "flv": ("flv", "aac", 16000),
    "m4b": ("ipod", "aac", 16000),
    "mp3": ("mp3", "mp3", 16000),
    "mpg": ("mpeg", "mp2", 16000),
    "opus": ("ogg", "libopus", 16000),
    "ts": ("mpegts", "aac", 16000),
    "wav": ("wav", "pcm_s16le", 16000),
    "wave": ("wav", "adpcm_ima_wav", 16000),
    "webm": ("webm", "libopus", 16000),
    "wma": ("asf", "wmav2", 16000),
    "wv": ("wv", "wavpack", 16000),
}


def generate_noise(seconds=SECONDS, seed=0):
    """Return low-pass noise, which lossy codecs preserve and whose autocorrelation has a single peak."""
    noise = lfilter([0.03], [1, -0.95], np.random.default_rng(seed).standard_normal(int(seconds * RATE)))
    return noise.astype(np.float32)


def encode_tracks(container, codec, rate, *tracks, options=None, default_track=None, delay=lambda seconds: 0):
    """Return the bytes of an encoded file. `delay` maps a packet's time to the seconds added to its timestamp."""
    file = io.BytesIO()
    with av.open(file, "w", format=container, container_options=options) as output:
        codec_options = {"compression_level": "0"} if codec == "libopus" else {}
        streams = [output.add_stream(codec, rate=rate, layout="mono", options=codec_options) for _ in tracks]
        for track_number, stream in enumerate(streams, 1):
            stream.codec_context.bit_rate = 48_000
            if default_track is not None:
                stream.disposition = int(track_number == default_track)
        for stream, samples in zip(streams, tracks, strict=True):
            for packet in [*encode_packets(stream, resample_to(samples, rate), rate), *stream.encode(None)]:
                if packet.pts is not None:
                    packet.pts += round(delay(packet.pts * packet.time_base) / packet.time_base)
                    packet.dts = packet.pts
                output.mux(packet)
    return file.getvalue()


def encode_packets(stream, samples, rate):
    for start in range(0, len(samples), 1024):
        frame = av.AudioFrame.from_ndarray(samples[None, start : start + 1024], format="flt", layout="mono")
        frame.sample_rate, frame.pts, frame.time_base = rate, start, Fraction(1, rate)
        yield from stream.encode(frame)


@cache
def encode_intact_file(suffix):
    return encode_tracks(*FORMATS[suffix], generate_noise())


def read_clip(source, **clip_options):
    audio_format = Format()
    return load_audio(Clip(source, **clip_options), audio_format), audio_format


def locate_excerpt(excerpt, samples):
    """Return the start time of `excerpt` in `samples`, in seconds, by cross-correlation."""
    size = len(samples) + len(excerpt)
    return np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(excerpt, size).conj()).argmax() / RATE


def compute_correlation(first, second):
    return np.corrcoef(first, second)[0, 1]


@pytest.mark.parametrize("suffix", FORMATS)
def test_intact_file_is_decoded_completely(suffix):
    samples, audio_format = read_clip(encode_intact_file(suffix))
    assert f".{suffix}" in AUDIO_SUFFIXES
    assert len(samples) / RATE == pytest.approx(SECONDS, abs=0.15)
    assert locate_excerpt(generate_noise()[10 * RATE : 11 * RATE], samples) == pytest.approx(10, abs=0.1)
    assert (audio_format.lost_seconds, audio_format.truncated, audio_format.tracks) == (0, False, 1)


def test_raw_gsm_is_read(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (100, 33), np.uint8)
    frames[:, 0] = frames[:, 0] & 0x0F | 0xD0
    (tmp_path / "call.gsm").write_bytes(frames.tobytes())
    samples, audio_format = read_clip(tmp_path / "call.gsm")
    assert (len(samples), audio_format.sampling_rate) == (2 * RATE, 8000)


@pytest.mark.parametrize("suffix", FORMATS)
def test_clip_equals_the_slice_of_the_full_signal(suffix):
    all_samples = load_audio(encode_intact_file(suffix))
    for start in (9.25, 3.5, 0.3, 10.9, 6):
        clip_samples, expected = (
            load_audio(Clip(encode_intact_file(suffix), start, start + 1)),
            all_samples[round(start * RATE) :][:RATE],
        )
        assert len(clip_samples) == RATE
        assert compute_correlation(clip_samples, expected) > 0.99


@pytest.mark.parametrize("suffix", ["aac", "ac3", "avi", "mp3", "opus", "ts", "wave", "wma"])
def test_clips_are_not_decoded_from_the_start_of_the_file(suffix, monkeypatch):
    content, decoded_seconds = encode_intact_file(suffix) * 3, []
    frames = file_reader.TrackDecoder.iter_frames

    def iter_counted_frames(track, start):
        for timed_frame in frames(track, start):
            decoded_seconds.append(timed_frame.frame.samples / timed_frame.frame.sample_rate)
            yield timed_frame

    monkeypatch.setattr(file_reader.TrackDecoder, "iter_frames", iter_counted_frames)
    for start in range(34, 0, -1):
        load_audio(Clip(content, start, start + 1))
    assert sum(decoded_seconds) < 170  # 240 if decoding starts at the beginning of each concatenated file


def test_clip_of_a_webm_without_an_index_skips_the_preceding_bytes():
    class CountingStream(io.BytesIO):
        bytes_read = 0

        def read(self, size=-1):
            content = super().read(size)
            self.bytes_read += len(content)
            return content

    noise = np.tile(generate_noise(), 50)
    file = CountingStream(encode_tracks("matroska", "pcm_s16le", RATE, noise, options={"live": "1"}))
    for start in (590, 580):  # the first read also scans for concatenated files
        file.bytes_read = 0
        blocks = list(iter_file_blocks(file, Clip(b"live", start, start + 1), Format(), 3600))
        position, samples, _ = blocks[0]
        assert position <= start * RATE
        assert samples[:, 0] == pytest.approx(noise[position : position + len(samples)], abs=1e-4)
    assert file.bytes_read < len(file.getvalue()) / 4


def test_replaced_file_invalidates_the_cached_seek_index(tmp_path):
    path = tmp_path / "talk.mp3"
    path.write_bytes(encode_intact_file("mp3") * 2)
    load_audio(Clip(path, 20, 21))
    path.write_bytes(encode_tracks("mp3", "mp3", RATE, generate_noise(24, seed=1)))
    assert compute_correlation(load_audio(Clip(path, 20, 21)), load_audio(path)[20 * RATE : 21 * RATE]) > 0.99


@pytest.mark.parametrize("suffix", ["aac", "ac3", "flac", "m4b", "mp3", "opus", "ts", "webm"])
@pytest.mark.parametrize("filler", [np.random.default_rng(1).bytes(3000), bytes(3000)], ids=["noise", "zeros"])
def test_corruption_is_local_and_later_timestamps_stay_correct(suffix, filler):
    content, all_samples = bytearray(encode_intact_file(suffix)), load_audio(encode_intact_file(suffix))
    content[len(content) // 4 : len(content) // 4 + len(filler)] = filler
    samples, audio_format = read_clip(bytes(content))
    assert locate_excerpt(all_samples[11 * RATE :], samples) == pytest.approx(11, abs=0.1)
    assert 0.05 < audio_format.lost_seconds < (5.1 if suffix == "webm" else 2.1)  # WebM loses the rest of a cluster
    assert np.count_nonzero(samples == 0) / RATE > 0.8 * audio_format.lost_seconds
    assert read_clip(bytes(content), start=0.1, end=1)[1].lost_seconds == 0
    clip_samples, clip_format = read_clip(bytes(content), start=10.5, end=11.5)
    assert clip_format.lost_seconds == 0
    is_estimated = suffix in ("aac", "mp3")  # from the byte offset, accurate to one frame
    assert locate_excerpt(clip_samples, samples) == pytest.approx(10.5, abs=0.07 if is_estimated else 0.002)


@pytest.mark.parametrize("suffix", ["opus", "webm"])
def test_unrecoverable_corruption_is_counted_in_lost_seconds(suffix):
    content = encode_tracks(*FORMATS[suffix], generate_noise(3))
    samples, audio_format = read_clip(content[:-2500] + np.random.default_rng(0).bytes(1000) + content[-1500:])
    assert audio_format.lost_seconds > 0.2
    assert len(samples) / RATE + audio_format.lost_seconds == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize("suffix", ["flac", "mp3", "wav", "webm", "wv"])
def test_truncation_is_counted_but_not_padded(suffix):
    samples, audio_format = read_clip(encode_intact_file(suffix)[: len(encode_intact_file(suffix)) // 2])
    assert audio_format.truncated
    assert len(samples) / RATE < 6.5
    assert len(samples) / RATE + audio_format.lost_seconds == pytest.approx(SECONDS, abs=0.1)


@pytest.mark.parametrize(
    ("suffix", "rate"),
    [("aac", 44100), ("flac", 22050), ("m4b", 8000), ("mp3", 44100), ("opus", 48000), ("ts", 44100), ("wav", 8000)],
)
def test_concatenated_files_are_decoded_across_a_sampling_rate_change(suffix, rate):
    second = generate_noise(3, seed=1)
    content = encode_intact_file(suffix) + encode_tracks(*FORMATS[suffix][:2], rate, second)
    samples, audio_format = read_clip(content)
    assert locate_excerpt(second[RATE:], samples) == pytest.approx(SECONDS + 1, abs=0.25)
    assert (audio_format.lost_seconds, audio_format.truncated) == (0, False)
    assert audio_format.seconds == pytest.approx(len(samples) / RATE, abs=0.001)
    assert locate_excerpt(load_audio(Clip(content, 13, 14)), samples) == pytest.approx(13, abs=0.001)


def test_concatenated_file_with_more_channels_is_downmixed_or_rejected(tmp_path):
    call = np.column_stack([np.zeros(2 * RATE), synthesize_tone(440, 2)])
    paths = write_wav(tmp_path / "mono.wav", synthesize_tone(220, 1)), write_wav(tmp_path / "stereo.wav", call)
    content = b"".join(path.read_bytes() for path in paths)
    assert np.abs(np.fft.rfft(load_audio(content)[-RATE:])).argmax() == 440
    with pytest.raises(AudioError, match="changes from 1 to 2 channels"):
        list(stream_channels(Clip(content), Format()))


def test_concatenated_transport_streams_may_change_codec():
    samples, audio_format = read_clip(
        encode_intact_file("ts") + encode_tracks("mpegts", "mp2", 32000, generate_noise(3, seed=1))
    )
    assert locate_excerpt(generate_noise(3, seed=1)[RATE:], samples) == pytest.approx(SECONDS + 1, abs=0.25)
    assert audio_format.lost_seconds == 0


def test_large_trailing_mp3_tag_is_not_counted_as_lost_audio():
    samples, audio_format = read_clip(encode_intact_file("mp3") + b"APETAGEX" + bytes(40_000))
    assert len(samples) / RATE == pytest.approx(SECONDS, abs=0.15)
    assert (audio_format.lost_seconds, audio_format.truncated) == (0, False)


def test_frame_far_above_full_scale_is_treated_as_corrupt():
    corrupt_samples = generate_noise()
    corrupt_samples[5 * RATE : 5 * RATE + 2000] *= 1000
    samples, audio_format = read_clip(encode_tracks(*FORMATS["m4b"], corrupt_samples))
    assert np.abs(samples).max() <= 8
    assert 0.05 < audio_format.lost_seconds < 0.4


@pytest.mark.parametrize("declared_length", [0, 2 * RATE, 0xFFFFFFFF])
def test_wav_is_decoded_completely_regardless_of_its_declared_length(tmp_path, declared_length):
    content = write_wav(tmp_path / "a.wav", generate_noise()).read_bytes()
    samples, audio_format = read_clip(content[:40] + declared_length.to_bytes(4, "little") + content[44:])
    assert np.array_equal(samples, load_audio(content))
    assert not audio_format.truncated


@pytest.mark.parametrize("trailer", [b"LIST\xe8\x03\0\0" + b"x" * 1000, b"ID3\x03" + b"x" * 1000, bytes(1000)])
def test_bytes_after_wav_data_are_not_decoded(trailer):
    assert np.array_equal(load_audio(encode_intact_file("wav") + trailer), load_audio(encode_intact_file("wav")))


def test_timestamp_gap_is_filled_with_silence_and_not_counted_as_lost():
    content = encode_tracks(*FORMATS["webm"], generate_noise(6), delay=lambda seconds: 20 if seconds > 3 else 0)
    samples, audio_format = read_clip(content)
    assert locate_excerpt(generate_noise(6)[4 * RATE :], samples) == pytest.approx(24, abs=0.002)
    assert not samples[4 * RATE : 22 * RATE].any()
    assert audio_format.lost_seconds == 0
    assert compute_correlation(load_audio(Clip(content, 22, 25)), samples[22 * RATE : 25 * RATE]) > 0.98


@pytest.mark.parametrize("hours", [5, 500])
def test_implausible_timestamp_gap_is_not_filled(hours):
    content = encode_tracks(
        *FORMATS["webm"], generate_noise(6), delay=lambda seconds: 3600 * hours if seconds > 3 else 0
    )
    assert sum(map(len, stream_audio(content))) == pytest.approx(6 * RATE, rel=0.01)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_default_track_is_decoded_unless_another_is_requested(container):
    content = encode_tracks(
        container, "aac", RATE, synthesize_tone(300), synthesize_tone(500), synthesize_tone(700), default_track=2
    )
    for requested_track, track, frequency_hz in [(None, 2, 500), (1, 1, 300), (3, 3, 700)]:
        samples, audio_format = read_clip(content, track=requested_track)
        assert np.abs(np.fft.rfft(samples, RATE)).argmax() == frequency_hz
        assert (audio_format.track, audio_format.tracks) == (track, 3)
    for source, track in [(content, 4), (content, 0), ((synthesize_tone(), RATE), 2)]:
        with pytest.raises(AudioError, match=f"no such track: asked for track {track}"):
            read_clip(source, track=track)


SIGNAL, OTHER_SIGNAL, SILENCE = generate_noise(), generate_noise(seed=1), np.zeros(SECONDS * RATE, np.float32)


@pytest.mark.parametrize(
    "channels",
    [
        [SIGNAL, -SIGNAL],
        [SIGNAL, -0.6 * SIGNAL],
        [0.5 * SIGNAL, -SIGNAL],
        [SIGNAL, -np.roll(SIGNAL, 3)],
        [SIGNAL, -np.roll(SIGNAL, 200)],
        [SIGNAL, np.roll(SIGNAL, 200)],
        [SIGNAL + 0.6 * OTHER_SIGNAL, -SIGNAL + 0.6 * generate_noise(seed=2)],
        [SIGNAL, SIGNAL, -SIGNAL, -SIGNAL],
        [SIGNAL, -0.5 * SIGNAL, -0.5 * SIGNAL],
        [SILENCE, SIGNAL, SILENCE, -SIGNAL],
    ],
)
@pytest.mark.parametrize("silent_seconds", [0, 10])
def test_downmix_preserves_the_signal_of_opposite_phase_channels(tmp_path, channels, silent_seconds):
    array = np.pad(np.stack(channels, 1), ((silent_seconds * RATE, 0), (0, 0)))
    for source in ((array, RATE), write_wav(tmp_path / "a.wav", array)):
        mixed = load_audio(source)[silent_seconds * RATE :]
        assert abs(compute_correlation(mixed, SIGNAL)) > 0.9
        assert mixed.std() > 0.3 * SIGNAL.std()


def test_downmix_follows_a_polarity_inversion_within_the_file():
    left = generate_noise(30)
    right = np.concatenate([left[: 17 * RATE], -left[17 * RATE :]])
    assert load_audio((np.stack([left, right]), RATE)) == pytest.approx(left, abs=1e-6)


@pytest.mark.parametrize(
    "channels",
    [
        [SIGNAL, OTHER_SIGNAL],
        [SIGNAL, 0.5 * np.roll(SIGNAL, 8) + 0.1 * OTHER_SIGNAL],
        [SIGNAL, SILENCE],
        [SIGNAL, -0.1 * SIGNAL],
        [SIGNAL + 0.2, OTHER_SIGNAL - 0.2],
        [SIGNAL, SIGNAL, OTHER_SIGNAL],
    ],
)
def test_channels_without_cancellation_are_averaged(channels):
    array = np.stack(channels, 1)
    assert np.array_equal(load_audio((array, RATE)), array.mean(axis=1))


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_decoding_leaks_no_threads_or_reference_cycles():
    sources = [
        encode_tracks("wav", "pcm_s16le", 44100, synthesize_tone(seconds=0.2)),
        encode_tracks("ogg", "libopus", 48000, synthesize_tone()),
    ]
    sources.append((np.stack([synthesize_tone()] * 3), 8000))
    for source in sources:
        load_audio(source)
    gc.collect()
    gc.disable()
    try:
        thread_count = len(list(Path("/proc/self/task").iterdir()))
        for source in sources * 20:
            load_audio(source)
            next(stream_audio(source))
        assert len(list(Path("/proc/self/task").iterdir())) <= thread_count
        assert gc.collect() < 20
    finally:
        gc.enable()


def test_interrupt_suppressed_by_a_library_is_raised_again():
    def suppress_interrupt():
        try:
            signal.raise_signal(signal.SIGINT)
            time.sleep(1)
        except KeyboardInterrupt:
            yield "continued"

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            next(iter_interruptibly(suppress_interrupt()))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous_handler)
