import logging
import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter
from support import RATE, SMALL_OVERRIDES, synthesize_tone

import emovote
from emovote import EmovoteError
from emovote.cnn_plugin import DSCNNClassifier, Spectrogram, VGGishClassifier, training_loop
from emovote.cnn_plugin import trainer as training
from emovote.cnn_plugin.augmentation import WARP_FACTORS, build_warp_matrices
from emovote.cnn_plugin.dataset import ClassificationDataset, WindowStore
from emovote.cnn_plugin.networks import build_network
from emovote.cnn_plugin.trainer import Schedule, Trainer
from emovote.core.storage.state import get_state, set_state

CPU = torch.device("cpu")


def generate_spectrograms(utterance_count, frame_count=200, seed=0):
    """Return noise spectrograms with one raised frequency band, whose position encodes the label."""
    rng, labels = np.random.default_rng(seed), np.arange(utterance_count) % 2
    return [rng.normal(size=(frame_count, 128)) + 2 * (np.arange(128) // 32 == 2 * label) for label in labels], labels


@pytest.mark.parametrize(("name", "count"), [("dscnn", 433_893), ("vggish", 205_854_981)])
def test_parameter_counts_match_the_paper(name, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in build_network(name, 5).parameters()) == count


@pytest.mark.slow
def test_full_size_vggish_reduces_its_loss():
    torch.manual_seed(0)
    utterances, labels = generate_spectrograms(2, 170)
    dataset = ClassificationDataset(WindowStore(utterances, 0, 1, CPU, cover=False), labels)
    trainer = Trainer(build_network("vggish", 5), dataset, Schedule(3, 2, 1e-5), np.random.default_rng(0))
    first_layer = trainer.network[0].weight.detach().clone()
    losses = [trainer.train_epoch() for _ in range(3)]
    assert losses[2] < losses[0] == pytest.approx(np.log(5), abs=0.1)
    assert not torch.equal(trainer.network[0].weight, first_layer)


def test_windows_cover_sound_and_skip_silence():
    samples = np.concatenate([synthesize_tone(1000, 1.2), np.zeros(2 * RATE, np.float32), synthesize_tone(2000, 1.2)])
    frames = Spectrogram().extract(samples)
    windows = WindowStore([frames, frames[:50]], 0, 1, CPU, cover=False)
    batch = windows.gather_windows(torch.from_numpy(windows.starts))
    assert (batch.shape, windows.utterance_indices.tolist()) == ((3, 170, 128), [0, 0, 1])
    assert [(int(window[100].argmax()) + 1) * RATE / 256 for window in batch] == [1000, 2000, 1000]


def test_warp_scales_pitch_and_formants_independently():
    def compute_spectrum(pitch, formant):
        harmonics = np.arange(pitch, 7000, pitch)
        gains = 0.02 + np.exp(-np.square(np.log(harmonics / formant) / 0.15))
        samples = 0.05 * gains @ np.sin(2 * np.pi * np.outer(harmonics, np.arange(RATE) / RATE))
        return Spectrogram(scale="mel").extract(samples.astype(np.float32)).mean(0, dtype=float)

    def find_fundamental_and_formant(levels):
        return levels[:15].argmax(), 35 + gaussian_filter1d(levels, 4)[35:].argmax()

    for (pitch, formant_ratio), warp_matrix in list(zip(WARP_FACTORS, build_warp_matrices(), strict=True))[::6]:
        expected = find_fundamental_and_formant(compute_spectrum(200 * pitch, 2000 * formant_ratio))
        assert find_fundamental_and_formant(compute_spectrum(200, 2000) @ warp_matrix) == pytest.approx(expected, abs=1)


def test_subtract_mean_removes_the_channel_response():
    noise = np.random.default_rng(0).normal(0, 0.1, RATE).astype(np.float32)
    filtered = lfilter([1], [1, -0.9], noise).astype(np.float32)
    for subtract_mean in (False, True):
        extract = Spectrogram(scale="mel", subtract_mean=subtract_mean).extract
        assert (np.abs(extract(filtered) - extract(noise)).mean() < 0.1) == subtract_mean


def test_random_crops_never_cross_into_another_utterance():
    windows = WindowStore(
        [np.full((length, 128), index) for index, length in enumerate((90, 171, 600))], 0, 1, CPU, cover=False
    )
    for seed in range(20):
        batch = windows.gather_windows(torch.from_numpy(windows.sample_starts(np.random.default_rng(seed))))
        assert batch.amin((1, 2)).tolist() == batch.amax((1, 2)).tolist() == windows.utterance_indices.tolist()


def test_validation_speakers_are_disjoint_from_training_speakers(monkeypatch):
    speaker_sets, speakers = [], np.arange(36) // 4
    utterances = [np.full((400, 128), speaker, np.float32) for speaker in speakers]
    build_window_store = DSCNNClassifier._build_window_store

    def record_speakers(self, X):
        spectrograms = list(X)
        speaker_sets.append({frames[0, 0] for frames in spectrograms})
        return build_window_store(self, spectrograms)

    monkeypatch.setattr(DSCNNClassifier, "_build_window_store", record_speakers)
    DSCNNClassifier(epochs=1, width=0.1).fit(utterances, np.arange(36) % 2, speakers)
    assert (len(speaker_sets[0]), len(speaker_sets[1]), speaker_sets[0] & speaker_sets[1]) == (8, 1, set())


def test_validation_can_be_stratified_by_speaker_and_class():
    speakers, labels = np.repeat(list("abcde"), 18), np.arange(90) % 2
    validation_rows = DSCNNClassifier().select_validation_rows(labels, None, speakers)
    assert sorted(zip(speakers[validation_rows], labels[validation_rows], strict=True)) == [
        (name, label) for name in "abcde" for label in (0, 1)
    ]


def test_the_weights_of_lowest_validation_loss_are_kept():
    utterances, _ = generate_spectrograms(24, 170)
    labels = np.random.default_rng(0).integers(2, size=24)
    network = DSCNNClassifier(epochs=25, width=0.5, validation=0.5, learning_rate=3e-3).fit(utterances, labels)
    validation_rows = np.flatnonzero(network.select_validation_rows(labels, None))
    losses = -np.log(
        network.predict_proba([utterances[row] for row in validation_rows])[
            np.arange(len(validation_rows)), labels[validation_rows]
        ]
    )
    final_loss = np.mean([losses[labels[validation_rows] == label].mean() for label in (0, 1)])
    assert final_loss == pytest.approx(min(network.validation_losses_), abs=2e-3)  # validation may run in bfloat16
    assert final_loss < network.validation_losses_[-1] - 0.01


def test_training_with_all_options_learns():
    options = {
        "batch_norm": True,
        "one_cycle": True,
        "random_crops": True,
        "distort": True,
        "cover": True,
        "validation": 0,
    }
    network = DSCNNClassifier(epochs=25, batch_size=8, width=0.25, learning_rate=3e-3, **options).fit(
        *generate_spectrograms(16)
    )
    assert network.score(*generate_spectrograms(20, 90, seed=1)) == 1


def test_regressor_learns_targets_of_any_scale_and_averages_its_windows():
    def generate_dataset(count, seed):
        """The targets are the levels of the lower and the upper half of the spectrum."""
        rng = np.random.default_rng(seed)
        levels = rng.uniform(-2, 2, (count, 2))
        utterances = [rng.normal(size=(170, 128)) + np.repeat(pair, 64) for pair in levels]
        return utterances, levels * [1000, 0.01] + [5000, -3]

    classifier = DSCNNClassifier(epochs=15, batch_size=8, width=0.25, learning_rate=3e-3, one_cycle=True, validation=0)
    fitted = classifier.as_regressor().fit(*generate_dataset(48, 0))
    regressor = set_state(classifier.as_regressor(), get_state(fitted))
    utterances, targets = generate_dataset(16, 1)
    assert regressor.score(utterances, targets) > 0.8
    concatenated_prediction = regressor.predict([np.concatenate(utterances[:3])])
    assert concatenated_prediction[0] == pytest.approx(regressor.predict(utterances[:3]).mean(0), rel=1e-5)


def test_constant_target_is_predicted_exactly():
    regressor = (
        VGGishClassifier(epochs=1, width=1 / 64, batch_size=4)
        .as_regressor()
        .fit(generate_spectrograms(4)[0], [3, 3, 3, 3])
    )
    assert (regressor.architecture, regressor.predict(generate_spectrograms(2)[0]).tolist()) == ("vggish", [3, 3])


class InterruptedTrainingError(Exception):
    pass


@pytest.fixture
def started_epochs(monkeypatch, tmp_path):
    """Save a checkpoint before every epoch, record the started epochs, and interrupt the first run at epoch 4."""
    epochs, train_epoch = [], Trainer.train_epoch

    def record_epoch(trainer):
        epochs.append(trainer.epochs + 1)
        if epochs == [1, 2, 3, 4]:
            raise InterruptedTrainingError
        return train_epoch(trainer)

    monkeypatch.setenv("EMOVOTE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(training_loop, "_MIN_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(training_loop, "_MAX_SAVE_TIME_FRACTION", 1)
    monkeypatch.setattr(Trainer, "train_epoch", record_epoch)
    return epochs


def build_stochastic_network(**options):
    stochastic_options = {"dropout": 0.3, "random_crops": True, "distort": True}
    return DSCNNClassifier(
        epochs=5, batch_size=4, width=0.1, batch_norm=True, one_cycle=True, **stochastic_options | options
    )


@pytest.mark.parametrize("validation", [0, 0.25])
def test_resumed_training_equals_uninterrupted_training(started_epochs, monkeypatch, tmp_path, validation):
    with pytest.raises(InterruptedTrainingError):
        build_stochastic_network(validation=validation).fit(*generate_spectrograms(8))
    resumed = get_state(build_stochastic_network(validation=validation).fit(*generate_spectrograms(8)))
    finished = get_state(build_stochastic_network(validation=validation).fit(*generate_spectrograms(8)))
    assert started_epochs == [1, 2, 3, 4, 4, 5]
    monkeypatch.setenv("EMOVOTE_CACHE", str(tmp_path / "empty"))
    uninterrupted = get_state(build_stochastic_network(validation=validation).fit(*generate_spectrograms(8)))
    assert started_epochs[6:] == [1, 2, 3, 4, 5]
    np.testing.assert_equal(resumed, uninterrupted)
    np.testing.assert_equal(finished, uninterrupted)


def test_checkpoint_is_not_reused_with_other_parameters_or_data(started_epochs):
    utterances, labels = generate_spectrograms(8)
    with pytest.raises(InterruptedTrainingError):
        build_stochastic_network().fit(utterances, labels)
    build_stochastic_network(random_state=1).fit(utterances, labels)
    build_stochastic_network(dropout=0.1).fit(utterances, labels)
    build_stochastic_network().fit(utterances, 1 - labels)
    build_stochastic_network().fit([*utterances[:-1], utterances[-1][::-1]], labels)
    assert started_epochs[4:] == [1, 2, 3, 4, 5] * 4


def test_unwritable_cache_does_not_abort_training(monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EMOVOTE_CACHE", str(tmp_path / "file"))
    monkeypatch.setattr(training_loop, "_MIN_SAVE_INTERVAL_SECONDS", 0)
    assert build_stochastic_network().fit(*generate_spectrograms(8)).weights_
    assert "cannot be resumed" in caplog.text


def test_concurrent_training_is_reproducible_and_restores_torch_state():
    def fit_and_predict(_):
        return (
            DSCNNClassifier(epochs=3, width=0.1, dropout=0.5)
            .fit(*generate_spectrograms(8))
            .predict_proba(generate_spectrograms(2)[0])
        )

    random_state = torch.get_rng_state()
    expected = fit_and_predict(0)
    with ThreadPoolExecutor(3) as threads:
        assert all(np.array_equal(expected, actual) for actual in threads.map(fit_and_predict, range(3)))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not torch.backends.cudnn.deterministic


def test_slow_training_is_logged_immediately(monkeypatch, caplog):
    monkeypatch.setattr(training, "_SLOW_TRAINING_SECONDS", 0)
    with caplog.at_level(logging.INFO, "emovote"):
        DSCNNClassifier(epochs=1, batch_size=2, width=0.1).fit(*generate_spectrograms(8))
    assert "hours" in caplog.messages[0]
    assert "epoch 1 of 1" in caplog.messages[1]


@pytest.mark.parametrize("network", ["dscnn", "vggish"])
def test_ann_cnn_supports_both_networks_and_stores_window_predictions(table, tmp_path, network):
    overrides = {
        "recognizers.dscnn.classifier": network,
        "recognizers.dscnn.width": 1 / 32,
        "recognizers.dscnn.epochs": 1,
    }
    emovote.evaluate(
        table, tmp_path / "run", config="ann-cnn", overrides=SMALL_OVERRIDES["ann-cnn"] | overrides, folds=2, jobs=1
    )
    run = emovote.load_run(tmp_path / "run")
    voting_metrics, fold = run.metrics["segment_voting"]["dscnn"], run.folds[0]
    assert len(fold.panels[run.fusions[0]]) == 5
    assert list(voting_metrics) == ["without", "majority", "average", "maximum"]
    assert voting_metrics["average"]["confusion"] == run.metrics["systems"]["dscnn"]["confusion"]
    window_count = sum(fold.segments["dscnn"]["counts"].sum() for fold in run.folds)
    assert np.sum(voting_metrics["without"]["confusion"]) == window_count > 64
    first_utterance_windows = fold.segments["dscnn"]["probabilities"][: fold.segments["dscnn"]["counts"][0]]
    assert fold.votes["dscnn"][0] == pytest.approx(first_utterance_windows.mean(0))


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_unavailable_device_is_rejected():
    with pytest.raises(EmovoteError, match="no cuda device"):
        DSCNNClassifier(device="cuda").fit(*generate_spectrograms(4))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no GPU")
def test_cuda_graph_matches_eager_training(monkeypatch):
    def fit_and_predict():
        return (
            DSCNNClassifier(epochs=6, batch_size=8, one_cycle=True, distort=True)
            .fit(*generate_spectrograms(40))
            .predict_proba(generate_spectrograms(6, seed=1)[0])
        )

    graphed = fit_and_predict()
    monkeypatch.setattr(training, "_CudaGraphStep", lambda step: step)
    np.testing.assert_allclose(graphed, fit_and_predict(), atol=1e-4)


def test_editing_the_augmentation_source_invalidates_the_checkpoint(tmp_path, cold_cache):
    directory = shutil.copytree(Path(training_loop.__file__).parent, tmp_path / "cnn_plugin")

    def build_checkpoint():
        return runpy.run_path(str(directory / "training_loop.py"))["TrainingCheckpoint"](["settings"], [])

    build_checkpoint().save({"finished": True})
    assert build_checkpoint().load() == {"finished": True}
    source = directory / "augmentation.py"
    source.write_text(source.read_text("utf-8").replace("= 30, 16", "= 20, 16"), "utf-8")
    assert build_checkpoint().load() is None
