import socket

import numpy as np
import pytest
from support import RATE, encode_audio, resample_to, synthesize_tone, write_wav

from emovote.audio import Clip, decoding, load_audio, stream_audio
from emovote.audio.bandwidth import bandwidth
from emovote.audio.clip import Format
from emovote.audio.dsp.augmentation import apply_augmentation
from emovote.audio.dsp.silence import normalize_level, remove_silence, trim_silence
from emovote.core.errors import AudioError


def measure_frequency_and_amplitude(samples):
    middle = samples[4000:12000]
    return np.abs(np.fft.rfft(middle)).argmax() * RATE / len(middle), middle.std() * np.sqrt(2)


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        ("wav", "pcm_s24le", 44100),
        ("wav", "pcm_u8", 22050),
        ("wav", "pcm_mulaw", 8000),
        ("flac", "flac", 48000),
        ("mp3", "mp3", 44100),
        ("ipod", "aac", 44100),
        ("aiff", "pcm_s16be", 16000),
        ("ogg", "libopus", 48000),
        ("webm", "libopus", 48000),
    ],
)
def test_format_is_detected_from_content_despite_a_wav_suffix(tmp_path, container, codec, rate):
    audio_format = Format()
    samples = load_audio(
        encode_audio(tmp_path / "memo.wav", synthesize_tone(440, 1, rate), container, codec, rate), audio_format
    )
    assert measure_frequency_and_amplitude(samples) == pytest.approx((440, 0.3), rel=0.06)
    assert len(samples) == pytest.approx(RATE, rel=0.06)
    assert not audio_format.truncated


def test_path_integer_float_and_stereo_inputs_give_equal_samples(tmp_path):
    integers = np.rint(synthesize_tone() * 32767).astype(np.int16)
    expected = load_audio(write_wav(tmp_path / "a.wav", synthesize_tone()))
    stereo = np.stack([integers, integers])
    for array in (integers, integers / 32768, integers.astype(np.int32) << 16, stereo, stereo.T):
        assert np.array_equal(load_audio((array, RATE)), expected)
    assert np.array_equal(
        load_audio(write_wav(tmp_path / "b.wav", np.stack([synthesize_tone(), synthesize_tone()], 1))), expected
    )


def test_clip_selects_the_exact_channel_and_time_range(tmp_path):
    stereo = np.random.default_rng(0).uniform(-0.5, 0.5, (20 * RATE, 2))
    path = write_wav(tmp_path / "call.wav", stereo)
    assert load_audio(Clip(path, 12.5, 13.0, channel=2)) == pytest.approx(stereo[200_000:208_000, 1], abs=1e-4)
    with pytest.raises(AudioError, match="channel 3"):
        load_audio(Clip(path, channel=3))


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ((np.zeros(2 * RATE), RATE), "silent"),
        ((np.full(RATE, 0.4), RATE), "silent"),
        ((synthesize_tone(seconds=0.02), RATE), "too short"),
        ((np.full(RATE, np.nan), RATE), "unreadable"),
        (synthesize_tone(), "unreadable"),
        ((synthesize_tone(), 100), "over a limit"),
        ((np.ones((RATE, 65)), RATE), "over a limit"),
        ("no such file.wav", "missing"),
    ],
)
def test_audio_error_has_the_kind_of_its_cause(source, kind):
    with pytest.raises(AudioError) as error:
        load_audio(source)
    assert error.value.kind == kind


def test_overlong_utterance_is_rejected_but_can_be_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_UTTERANCE_SECONDS", 30)
    path = write_wav(tmp_path / "long.wav", synthesize_tone(seconds=40))
    with pytest.raises(AudioError, match=r"long\.wav: over a limit"):
        load_audio(path)
    assert max(map(len, stream_audio(path))) < 10 * RATE
    monkeypatch.setattr(decoding, "MAX_RECORDING_SECONDS", 35)
    with pytest.raises(AudioError, match="over a limit"):
        next(stream_audio(path))


@pytest.mark.parametrize(("container", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("aiff", "pcm_s16be")])
def test_truncated_file_is_detected(tmp_path, container, codec):
    path = encode_audio(tmp_path / "cut", np.random.default_rng(0).uniform(-0.5, 0.5, 3 * RATE), container, codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    load_audio(path, audio_format := Format())
    assert audio_format.truncated


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.wav\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://127.0.0.1:{port}/a.wav\n#EXT-X-ENDLIST\n",
    ],
)
@pytest.mark.parametrize("name", ["list.wav", "list.m3u8"])
def test_playlist_opens_no_other_file_or_address(tmp_path, monkeypatch, playlist, name):
    monkeypatch.chdir(tmp_path)
    write_wav(tmp_path / "other.wav", synthesize_tone())
    with socket.create_server(("127.0.0.1", 0)) as server:
        (tmp_path / name).write_text(playlist.format(port=server.getsockname()[1]))
        with pytest.raises(AudioError, match="unreadable"):
            load_audio(tmp_path / name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_silence_is_trimmed_or_removed_at_any_level():
    gap = np.zeros(RATE, np.float32)
    samples = np.concatenate([gap, synthesize_tone(), gap, synthesize_tone(), gap])
    for gain in (1, 0.01):
        assert len(trim_silence(gain * samples)) == 3.2 * RATE
        assert len(remove_silence(gain * samples)) == round(2.12 * RATE)
        assert normalize_level(gain * samples)[RATE : 2 * RATE].std() == pytest.approx(0.05, rel=0.01)


def test_telephone_band_is_detected_from_the_spectrum(speech):
    wideband = load_audio(speech)
    assert bandwidth(wideband) > 7000
    assert bandwidth(load_audio((resample_to(wideband, 8000), 8000))) <= 4250
    assert bandwidth(apply_augmentation("telephone", wideband)) <= 4250


def test_augmentations_change_pitch_noise_and_reverberation():
    assert measure_frequency_and_amplitude(apply_augmentation("faster", synthesize_tone(400)))[0] == pytest.approx(
        428, abs=2
    )
    assert measure_frequency_and_amplitude(apply_augmentation("slower", synthesize_tone(400)))[0] == pytest.approx(
        372, abs=2
    )
    assert (
        8
        <= 20
        * np.log10(synthesize_tone().std() / (apply_augmentation("noise", synthesize_tone()) - synthesize_tone()).std())
        <= 28
    )
    assert apply_augmentation("reverberation", np.r_[synthesize_tone(), np.zeros(800, np.float32)])[-400:].std() > 1e-4


def test_latin_1_tag_does_not_prevent_decoding(tmp_path):
    content = write_wav(tmp_path / "tagged.wav", synthesize_tone(440)).read_bytes()
    tags = b"LIST\x12\0\0\0INFOINAM\x06\0\0\0" + "Ärger\0".encode("latin-1")
    size = (len(content) + len(tags) - 8).to_bytes(4, "little")
    (tmp_path / "tagged.wav").write_bytes(content[:4] + size + content[8:36] + tags + content[36:])
    assert measure_frequency_and_amplitude(load_audio(tmp_path / "tagged.wav")) == pytest.approx((440, 0.3), rel=0.01)
