"""Headerless G.711, and streams with a header in each chunk. The speech is synthetic."""

import io
import json

import httpx
import numpy as np
import pytest
from support import RATE, encode_audio, resample_to, write_wav
from support.server import run_server
from websockets.sync.client import connect

import emovote
from emovote.audio import Clip, Format, load_audio
from emovote.audio.io.g711 import decode_g711, detect_g711
from emovote.audio.io.pipes import Pipe
from emovote.core.errors import AudioError

TELEPHONE_RATE = 8000
SUFFIXES = {"mulaw": (".ulaw", ".ul", ".mulaw", ".PCMU", ".g711"), "alaw": (".alaw", ".al", ".pcma", ".raw")}


class FragmentedStream(io.BytesIO):
    """Return at most `max_bytes` for each read, as a pipe may."""

    def __init__(self, content, max_bytes):
        super().__init__(content)
        self.max_bytes = max_bytes

    def read1(self, size):
        return super().read1(min(size, self.max_bytes))


@pytest.fixture(scope="module")
def samples(speech):
    """Speech with leading silence, which in A-law matches the signature of a GSM frame."""
    return resample_to(np.pad(load_audio(speech), RATE // 2), TELEPHONE_RATE)


@pytest.fixture(scope="module")
def model(model_file):
    return emovote.load(model_file, jobs=1)


@pytest.fixture(params=SUFFIXES)
def encoding(request):
    return request.param


@pytest.fixture
def content(samples, encoding, tmp_path):
    return encode_audio(tmp_path / "content", samples, encoding, f"pcm_{encoding}", TELEPHONE_RATE).read_bytes()


@pytest.fixture
def reference_wav(samples, encoding, tmp_path):
    return encode_audio(tmp_path / "control.wav", samples, "wav", f"pcm_{encoding}", TELEPHONE_RATE)


def encode_chunks(path, samples, chunk_length, container, codec):
    starts = range(0, len(samples), chunk_length)
    return [
        encode_audio(path, samples[start:][:chunk_length], container, codec, TELEPHONE_RATE).read_bytes()
        for start in starts
    ]


def test_codes_have_the_values_of_the_standard():
    codes = np.array([0x00, 0x80, 0xFF, 0xD5, 0x55, 0xAA, 0x2A], np.uint8)
    assert decode_g711(codes[:3], "mulaw").tolist() == [-8031 * 4, 8031 * 4, 0]
    assert decode_g711(codes[3:], "alaw").tolist() == [8, -8, 4032 * 8, -4032 * 8]


def test_file_bytes_and_pipe_give_the_samples_of_a_wav(content, reference_wav, encoding, tmp_path):
    paths = [tmp_path / f"call{suffix}" for suffix in SUFFIXES[encoding]]
    for path in paths:
        path.write_bytes(content)
    expected = load_audio(reference_wav)
    for source in (*paths, content, Pipe(FragmentedStream(content, 160))):
        audio_format = Format()
        np.testing.assert_array_equal(load_audio(source, audio_format), expected)
        assert audio_format.codec == f"pcm_{encoding}"
    np.testing.assert_array_equal(load_audio(Clip(paths[0], 0.9, 1.5)), load_audio(Clip(reference_wav, 0.9, 1.5)))


def test_header_overrides_suffix(reference_wav, tmp_path):
    expected = load_audio(reference_wav)
    np.testing.assert_array_equal(load_audio(reference_wav.rename(tmp_path / "call.ulaw")), expected)


def test_encoding_is_detected_at_any_position(content, encoding):
    assert {detect_g711(content[start:][:2000], "") for start in range(0, len(content) - 2000, 400)} == {encoding}


def test_other_headerless_content_is_not_g711(samples, tmp_path):
    contents = [
        np.int16(samples * 32767).tobytes(),
        np.uint8(samples * 127 + 128).tobytes(),
        samples.tobytes(),
        b"file,label\n" * 500,
        encode_audio(tmp_path / "call.mp3", samples, "mp3", "libmp3lame", TELEPHONE_RATE).read_bytes(),
    ]
    for content in contents:
        assert {detect_g711(content[start:][:2000], "") for start in range(0, len(content) - 2000, 400)} == {None}


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("adts", "aac"),
        ("latm", "aac"),
        ("ac3", "ac3"),
        ("mp2", "mp2"),
        ("mpegts", "aac"),
        ("mpeg", "mp2"),
        ("wv", "wavpack"),
    ],
)
def test_compressed_silence_is_not_g711(tmp_path, container, codec):
    content = encode_audio(tmp_path / "silence", np.zeros(480_000), container, codec, 48_000).read_bytes()
    assert detect_g711(content[:2000], "") is None


def test_directory_and_listen_give_the_rows_of_a_wav(model, content, reference_wav, encoding, tmp_path):
    (tmp_path / f"call{SUFFIXES[encoding][0]}").write_bytes(content)
    row, expected = model.predict(tmp_path, timeline=True)
    session = model.listen(TELEPHONE_RATE, encoding=encoding)
    streamed_rows = [row for start in range(0, len(content), 160) for row in session.feed(content[start:][:160])]
    (streamed_row,) = streamed_rows + session.close()
    for actual in (row, streamed_row):
        assert actual.times == expected.times
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-5)


@pytest.mark.parametrize("max_bytes", [7, 65_536])
@pytest.mark.parametrize(
    ("container", "codec", "chunk_length"),
    [("wav", "pcm_s16le", 160), ("wav", "pcm_mulaw", 160), ("flac", "flac", 8000), ("ogg", "libopus", 8000)],
)
def test_pipe_of_concatenated_files_gives_the_samples_of_the_file(
    samples, tmp_path, container, codec, chunk_length, max_bytes
):
    speech = samples[TELEPHONE_RATE // 2 :][: 3 * TELEPHONE_RATE // 2]
    content = b"".join(encode_chunks(tmp_path / "chunk", speech, chunk_length, container, codec))
    expected = load_audio(content)
    np.testing.assert_array_equal(load_audio(Pipe(FragmentedStream(content, max_bytes))), expected)
    if container == "wav":
        single_file = encode_audio(tmp_path / "whole.wav", speech, container, codec, TELEPHONE_RATE)
        np.testing.assert_array_equal(expected, load_audio(single_file))


def test_listen_strips_wav_headers_and_rejects_another_format(model, samples, reference_wav, encoding, tmp_path):
    session = model.listen(TELEPHONE_RATE, encoding=encoding)
    with pytest.raises(AudioError, match="header says encoding=int16, sampling_rate=16000, channels=1, but"):
        session.feed(write_wav(tmp_path / "other.wav", samples).read_bytes())
    chunks = encode_chunks(tmp_path / "chunk", samples, 800, "wav", f"pcm_{encoding}")
    (row,) = [row for chunk in chunks for row in session.feed(chunk)] + session.close()
    (expected,) = model.predict(reference_wav, timeline=True)
    assert row.probabilities == pytest.approx(expected.probabilities, abs=1e-5)


def test_server_separates_a_mu_law_call_and_reads_its_uploads(model, table, tmp_path):
    first, second = (load_audio(table.parent / name) / 2 for name in ("female1_neutral_0.wav", "male1_anger_0.wav"))
    call = resample_to(np.c_[np.pad(first, (0, len(second))), np.pad(second, (len(first), 0))], TELEPHONE_RATE)
    interleaved = encode_audio(tmp_path / "both", call.ravel(), "mulaw", "pcm_mulaw", TELEPHONE_RATE).read_bytes()
    files = [
        ("file", ("call.wav", write_wav(tmp_path / "call.wav", call, TELEPHONE_RATE).read_bytes())),
        ("file", ("left.ulaw", interleaved[::2])),
    ]
    with run_server(model) as server:
        uploaded_rows = httpx.post(
            f"{server.url}/v1/predict?timeline=true", files=files, trust_env=False, timeout=60
        ).json()
        address = server.url.replace("http://", "ws://")
        with connect(f"{address}/v1/stream?sampling_rate=8000&encoding=mulaw&channels=2") as stream:
            stream.send(interleaved)
            stream.send("end")
            streamed_rows = [message["row"] for message in map(json.loads, stream) if "row" in message]
    assert [row["channel"] for row in uploaded_rows] == [1, 2, None]
    assert [row["channel"] for row in streamed_rows] == [1, 2]
    for row, expected in zip([*streamed_rows, uploaded_rows[2]], uploaded_rows[:2] + uploaded_rows[:1], strict=True):
        assert (row["start"], row["end"]) == pytest.approx((expected["start"], expected["end"]), abs=0.1)
