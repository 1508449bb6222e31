import json
import shlex
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from scipy.fft import dct
from support import RATE

from emovote import EmovoteError
from emovote.audio import load_audio
from emovote.audio.dsp.silence import normalize_level, trim_silence
from emovote.features import Encoder
from emovote.features.encoders import hub, whisper
from emovote.features.encoders import store as encoder_store
from emovote.features.encoders.extractor import _load_network
from emovote.features.encoders.registry import FAMILIES, create_family, find_checkpoint

TINY = "openai/whisper-tiny"
WAV2VEC2 = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 48}
FRONT_END = {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
WHISPER = {"d_model": 24, "encoder_layers": 2, "encoder_ffn_dim": 32, "decoder_layers": 1, "decoder_ffn_dim": 8}


@pytest.fixture(scope="module")
def clips(table):
    return [load_audio(file) for file in sorted(table.parent.glob("*.wav"))[::5][:12]]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    _load_network.cache_clear()
    return encoder_store.get_store_directory()


@pytest.fixture
def reference_whisper():
    torch.manual_seed(0)
    return transformers.WhisperModel(transformers.WhisperConfig(**WHISPER))


def preprocess_clip(samples):
    return trim_silence(normalize_level(samples))


def compute_first_dct_coefficient(frames):
    return dct(frames.numpy(), axis=0)[1] / (2 * len(frames))


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("bands", [80, 128])
def test_the_log_mel_input_is_that_of_transformers(clips, bands):
    expected = transformers.WhisperFeatureExtractor(bands)(clips[0], sampling_rate=RATE).input_features[0]
    np.testing.assert_allclose(whisper.compute_log_mel(clips[0], 30 * RATE, bands).T, expected, atol=1e-3)


def test_whisper_with_all_its_padding_is_the_reference_encoder_and_proxy_frames_approximate_it(clips, monkeypatch):
    directory = hub.download_snapshot(TINY, None)
    reference, samples = transformers.WhisperModel.from_pretrained(directory).encoder, preprocess_clip(clips[0])
    padded = transformers.WhisperFeatureExtractor()(samples, sampling_rate=RATE, return_tensors="pt").input_features
    with torch.no_grad():
        frames = reference(padded, output_hidden_states=True).hidden_states[2][0, : len(range(0, len(samples), 320))]
    expected = torch.cat([frames.mean(0), frames.std(0, correction=0)]).numpy()
    extractor = Encoder(model=TINY, layers=[2], deviations=True, precision="float32")
    assert compute_relative_error(extractor.extract(clips[0]), expected) < 0.1
    monkeypatch.setattr(whisper, "_FRAME_MULTIPLE", 100)
    monkeypatch.setattr(whisper, "_PROXY_FRAME_COUNT", 1400)
    assert len(frames) < 100
    # The remaining error is in the last frame, where the reference convolutions reach the boundary.
    assert compute_relative_error(extractor.extract(clips[0]), expected) < 0.02
    dct_coefficient = Encoder(model=TINY, layers=[2], course=True, precision="float32").extract(clips[0])[
        frames.shape[1] :
    ]
    assert compute_relative_error(dct_coefficient, compute_first_dct_coefficient(frames)) < 0.05


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("int8", 0.03), ("bfloat16", 0.03)])
def test_torch_backend_matches_onnx_runtime(clips, precision, tolerance):
    statistics = {"neurons": True, "deviations": True, "course": True}
    expected = Encoder(model=TINY, layers=[2], precision=precision, **statistics).extract_batch(clips)
    network = create_family(find_checkpoint(TINY)).load_network(2, precision, "cpu")
    rows = network.pool_clips(list(map(preprocess_clip, clips)), ["neurons2", "mean2", "deviation2", "course2"])
    assert compute_relative_error(rows, np.array(expected)) < tolerance


def test_int8_error_is_small_relative_to_the_variance_between_clips(clips):
    exact, quantized = (
        np.array(Encoder(model=TINY, precision=precision).extract_batch(clips)) for precision in ("float32", "int8")
    )
    assert 0 < compute_relative_error(quantized - quantized.mean(0), exact - exact.mean(0)) < 0.15


def test_resolved_precision_and_revision_are_recorded():
    pinned = Encoder(model=TINY, device="cpu").pinned_options()
    assert pinned == {
        "precision": "int8",
        "revision": "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
        "checksum": "7ebd0e69e78190ffe1438491fa05cc1f5c1aa3a4c4db3bc1723adbb551ea2395",
    }
    assert Encoder(model=TINY, precision="float32").pinned_options()["precision"] == "float32"


def test_whisper_needs_no_torch():
    code = f"""
import sys, numpy
from emovote.core.runtime import device
from emovote.features import Encoder
device.find_spec = lambda module: None
for precision in ("auto", "bfloat16"):
    extractor = Encoder(model={TINY!r}, layers=[2], precision=precision)
    print(extractor.libraries, extractor.extract(numpy.sin(numpy.arange(16000, dtype="float32"))).shape)
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout == "('onnxruntime',) (384,)\n" * 2


def save_random_model(directory, model_type="wav2vec2", *, has_head=True, **settings):
    """Save a small model whose parameters are all random, so that no norm is the identity and no bias is zero."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **WAV2VEC2, **FRONT_END, **settings)
    model = (transformers.AutoModelForCTC if has_head else transformers.AutoModel).from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return model


def compute_reference_states(model, samples, *, do_normalize=True):
    preprocessor = transformers.Wav2Vec2FeatureExtractor(do_normalize=do_normalize)
    inputs = preprocessor(preprocess_clip(samples), sampling_rate=RATE, return_tensors="pt")
    with torch.no_grad():
        return [state[0] for state in model(inputs.input_values, output_hidden_states=True).hidden_states]


STABLE_NORM = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *((name, settings) for name in FAMILIES if FAMILIES[name].takes_waveform for settings in ({}, STABLE_NORM)),
        ("hubert", {"feat_proj_layer_norm": False, "conv_pos_batch_norm": True, "has_head": False}),
        ("wavlm", {"has_head": False}),
    ],
)
def test_wav2vec2_and_related_families_equal_transformers(clips, tmp_path, store, monkeypatch, model_type, settings):
    reference, activations = save_random_model(tmp_path / "model", model_type, **settings), []
    for layer in reference.base_model.encoder.layers:
        layer.feed_forward.intermediate_dropout.register_forward_hook(lambda *call: activations.append(call[2][0]))
    states = compute_reference_states(reference, clips[3])
    expected = np.concatenate(
        [
            *(torch.cat([activations[n - 1].mean(0), states[n].mean(0), states[n].std(0, False)]) for n in (2, 3)),
            *(compute_first_dct_coefficient(states[n]) for n in (2, 3)),
        ]
    )
    extractor = Encoder(model=str(tmp_path / "model"), neurons=True, deviations=True, course=True, precision="float32")
    batch = [*clips[:4], clips[3][::-1].copy()]  # the last two have equal lengths and share a batch
    np.testing.assert_allclose(extractor.extract_batch(batch)[3], expected, atol=1e-4)
    monkeypatch.setattr(
        "emovote.features.encoders.torch_backend.has_native_bfloat16", lambda device: True
    )  # or emulated
    assert 1e-4 < compute_relative_error(extractor.set_params(precision="bfloat16").extract(clips[3]), expected) < 0.05
    with pytest.raises(EmovoteError, match="only a Whisper encoder runs in int8"):
        extractor.set_params(precision="int8").extract(clips[0])


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("preprocessor_config.json", {"do_normalize": False}),
        ("processor_config.json", {"feature_extractor": {"do_normalize": False}}),
    ],
)
def test_do_normalize_is_honored_and_recorded_except_by_earlier_models(clips, tmp_path, store, file_name, content):
    reference = save_random_model(tmp_path / "model", **STABLE_NORM)
    (tmp_path / "model" / file_name).write_text(json.dumps(content))
    raw, normalized = (compute_reference_states(reference, clips[0], do_normalize=flag)[2] for flag in (False, True))
    assert compute_relative_error(raw.mean(0).numpy(), normalized.mean(0).numpy()) > 0.01
    options = {"model": str(tmp_path / "model"), "layers": [2], "precision": "float32"}
    pinned = Encoder(**options).pinned_options()
    assert pinned["normalize"] is False
    np.testing.assert_allclose(Encoder(**options).extract(clips[0]), raw.mean(0), atol=1e-4)
    recorded_by_0_3 = Encoder(**options, checksum=pinned["checksum"])
    np.testing.assert_allclose(recorded_by_0_3.extract(clips[0]), normalized.mean(0), atol=1e-4)
    assert recorded_by_0_3.pinned_options()["normalize"] is True
    (tmp_path / "model" / file_name).unlink()
    np.testing.assert_allclose(Encoder(**options | pinned).extract(clips[0]), raw.mean(0), atol=1e-4)


@pytest.mark.parametrize("change", [{"intermediate_size": 64}, {"conv_kernel": [10]}, {"hidden_size": "wide"}])
def test_a_wav2vec2_configuration_that_contradicts_the_weights_is_rejected(clips, tmp_path, store, change):
    config = save_random_model(tmp_path / "model").config.to_dict()
    (tmp_path / "model" / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(EmovoteError, match="does not fit the weights"):
        Encoder(model=str(tmp_path / "model")).extract(clips[0])


def test_the_error_for_pickled_weights_gives_a_working_conversion_command(clips, tmp_path, store, monkeypatch):
    directory = tmp_path / "my model"
    reference = save_random_model(directory, "hubert", has_head=False)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(directory)
    expected = Encoder(model=str(directory)).extract(clips[0])
    (directory / "model.safetensors").unlink()
    torch.save(reference.state_dict(), directory / "pytorch_model.bin")
    with pytest.raises(EmovoteError, match="Pickled weights are never opened") as error:
        find_checkpoint(str(directory))
    _, _, code, argument = shlex.split(str(error.value).splitlines()[-1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["-c", argument])
    exec(code, {})
    assert np.array_equal(Encoder(model="converted").extract(clips[0]), expected)


def test_a_whisper_with_fewer_positions_equals_transformers_and_uses_shorter_windows(clips, tmp_path, store):
    torch.manual_seed(0)
    config = transformers.WhisperConfig(**WHISPER, max_source_positions=200, init_std=0.2)
    reference = transformers.WhisperModel(config).eval()
    reference.save_pretrained(tmp_path / "model")
    extractor = Encoder(model=str(tmp_path / "model"), layers=[1], precision="float32")
    preprocessor, samples = transformers.WhisperFeatureExtractor(chunk_length=4), np.tile(clips[0], 20)[: 7 * RATE]
    means = []
    for window in np.array_split(preprocess_clip(samples), 3):  # a window has at most two thirds of the 4 s
        features = preprocessor(window, sampling_rate=RATE, return_tensors="pt").input_features
        with torch.no_grad():
            frames = reference.encoder(features, output_hidden_states=True).hidden_states[1][0]
        means.append(frames[: len(range(0, len(window), 320))].mean(0).numpy())
    assert compute_relative_error(extractor.extract(samples), np.mean(means, 0)) < 0.02
    (tmp_path / "model" / "config.json").write_text(json.dumps(config.to_dict() | {"max_source_positions": 1500}))
    with pytest.raises(EmovoteError, match="200 positions"):
        extractor.extract(samples)


def test_the_real_wav2vec2_equals_the_reference_model(clips):
    name, layers = "facebook/wav2vec2-base-960h", [1, 6, 12]
    with hub.HUB_CLIENT_SETTINGS:
        reference = transformers.Wav2Vec2Model.from_pretrained(name)
        preprocessor = transformers.Wav2Vec2FeatureExtractor.from_pretrained(name)
    inputs = preprocessor(preprocess_clip(clips[1]), sampling_rate=RATE, return_tensors="pt")
    with torch.no_grad():
        states = reference(inputs.input_values, output_hidden_states=True).hidden_states
    expected = torch.cat([torch.cat([states[n][0].mean(0), states[n][0].std(0, correction=0)]) for n in layers]).numpy()
    for precision, tolerance in (("float32", 1e-4), ("bfloat16", 0.05)):
        extractor = Encoder(model=name, layers=layers, deviations=True, precision=precision)
        assert compute_relative_error(extractor.extract_batch(clips[:2])[1], expected) < tolerance


def test_embedding_is_independent_of_batch_thread_count_and_level(clips, monkeypatch):
    extractor, thread_count = Encoder(model=TINY, neurons=True), threading.active_count()
    single, quiet = extractor.extract(clips[4]), extractor.extract(clips[4] / 10)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    batched = np.array(extractor.extract_batch(clips))
    assert batched.shape == (12, 2 * (384 + 1536))
    assert np.array_equal(single, batched[4])
    assert np.abs(quiet - single).mean() < 0.1 * batched.std(0).mean()
    assert threading.active_count() == thread_count


def test_long_audio_is_encoded_in_windows(clips):
    window = np.tile(clips[0], 20)[: 18 * RATE]
    once, twice = Encoder(model=TINY, layers=[1]).extract_batch([window, np.tile(window, 2)])
    assert np.corrcoef(once, twice)[0, 1] > 0.999


def test_bfloat16_shards_are_loaded_and_a_missing_shard_is_rejected(clips, reference_whisper, tmp_path, store):
    reference_whisper.bfloat16().save_pretrained(tmp_path / "my shards", max_shard_size="1MB")
    reference_whisper.float().save_pretrained(tmp_path / "whole")
    rows = [Encoder(model=str(tmp_path / name)).extract(clips[0]) for name in ("my shards", "whole")]
    assert np.array_equal(*rows)
    max((tmp_path / "my shards").glob("model-*.safetensors")).unlink()
    with pytest.raises(EmovoteError, match="all of its shards"):
        find_checkpoint(str(tmp_path / "my shards"))


def test_corrupt_network_is_rebuilt_and_the_store_may_be_read_only(clips, reference_whisper, tmp_path, store):
    reference_whisper.save_pretrained(tmp_path / "model")

    def extract_uncached():
        _load_network.cache_clear()
        return Encoder(model=str(tmp_path / "model")).extract(clips[0])

    expected = extract_uncached()
    (weights,) = store.glob("networks/*/*.weights")
    modified_time = weights.stat().st_mtime_ns
    assert np.array_equal(extract_uncached(), expected)
    assert weights.stat().st_mtime_ns == modified_time
    _load_network.cache_clear()
    weights.write_bytes(weights.read_bytes()[::-1])
    assert np.array_equal(extract_uncached(), expected)
    _load_network.cache_clear()
    shutil.rmtree(store)
    store.touch()  # no directory can be made there, even by root
    assert np.array_equal(extract_uncached(), expected)


def test_weights_are_hashed_once_until_they_change(reference_whisper, tmp_path, store, monkeypatch):
    reference_whisper.save_pretrained(tmp_path / "model")
    checksum = find_checkpoint(str(tmp_path / "model")).checksum
    encoder_store._load_checksum.cache_clear()
    with monkeypatch.context() as patch:
        patch.delattr(encoder_store, "compute_file_digest")
        assert find_checkpoint(str(tmp_path / "model")).checksum == checksum
    reference_whisper.encoder.conv1.bias.data += 1
    reference_whisper.save_pretrained(tmp_path / "model")
    assert find_checkpoint(str(tmp_path / "model")).checksum != checksum


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "custom", "auto_map": {"AutoModel": "remote.Code"}}, "Unknown encoder family 'custom'"),
        ({"encoder_layers": None}, "'encoder_layers' must be a whole number"),
        ({"encoder_layers": 8}, "weights lack 'layers.2"),
        ({"encoder_attention_heads": 5}, "does not fit the weights"),
        ({"num_mel_bins": 128}, "does not fit the weights"),
        ({"max_source_positions": 10}, "'max_source_positions' in config.json must be an integer of at least 50"),
    ],
)
def test_whisper_configuration_that_contradicts_the_weights_is_rejected(
    clips, reference_whisper, tmp_path, store, change, message
):
    reference_whisper.save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "config.json").write_text(json.dumps(reference_whisper.config.to_dict() | change))
    with pytest.raises(EmovoteError, match=message):
        Encoder(model=str(tmp_path / "model")).extract(clips[0])


def test_wrong_weights_names_layers_and_pickles_are_rejected(clips, reference_whisper, tmp_path, store):
    for directory, weights in (("pickled", "pytorch_model.bin"), ("empty", "model.safetensors")):
        reference_whisper.config.save_pretrained(tmp_path / directory)
        (tmp_path / directory / weights).touch()
    for options, message in (
        ({"model": str(tmp_path / "pickled")}, "Pickled weights are never opened"),
        ({"model": str(tmp_path / "empty")}, "weights are damaged"),
        ({"model": "my models/whisper"}, "neither a folder nor a hub name"),
        ({"model": TINY, "checksum": "0"}, "but 0 was recorded"),
        ({"model": TINY, "layers": [5]}, "has 4 layers"),
    ):
        with pytest.raises(EmovoteError, match=message):
            Encoder(**options).extract(clips[0])
