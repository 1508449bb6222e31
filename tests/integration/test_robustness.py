"""Robustness of the default recipe on real speech with non-speech sounds, noise and limited bandwidth."""

import numpy as np
import pytest
from support import RATE, resample_to, synthesize_chord, synthesize_tone, write_table

import emovote
from emovote.audio import load_audio
from emovote.audio.dsp.silence import mask_background_noise
from emovote.features import Robust

EMOTIONS = {"W": "anger", "F": "happiness", "N": "neutral", "T": "sadness"}
TRAINING_SPEAKERS, TEST_SPEAKERS = "09 10 11 12 13 14 15".split(), "03 08 16".split()


def list_utterances(shared, speakers, max_count=None):
    rows = []
    for speaker in speakers:
        for letter, emotion in EMOTIONS.items():
            files = sorted((shared / "emodb" / "wav").glob(f"{speaker}???{letter}?.wav"))[:max_count]
            rows += [{"file": file, "speaker": speaker, "emotion": emotion} for file in files]
    return rows


def add_pink_noise(samples, level):
    spectrum = np.fft.rfft(np.random.default_rng(len(samples)).standard_normal(len(samples)))
    noise = np.fft.irfft(spectrum / np.sqrt(np.arange(len(spectrum)) + len(samples) / 300), len(samples))
    return samples + noise * level / noise.std()


@pytest.fixture(scope="module")
def model(shared, tmp_path_factory):
    training = write_table(
        tmp_path_factory.mktemp("conditions") / "training.csv", list_utterances(shared, TRAINING_SPEAKERS)
    )
    return emovote.train(training, split="none", jobs=1)


@pytest.fixture(scope="module")
def test_set(shared):
    rows = list_utterances(shared, TEST_SPEAKERS, 2)
    return [load_audio(row["file"]) / 2 for row in rows], np.array([row["emotion"] for row in rows])


def get_labels(predictions):
    return np.array([prediction.label for prediction in predictions])


@pytest.mark.parametrize(
    "transform",
    [
        lambda speech: np.r_[synthesize_chord(4), speech],
        lambda speech: add_pink_noise(np.pad(speech, (0, 29 * RATE - len(speech))), speech.std() / 30),
        lambda speech: np.stack([speech, -0.95 * speech]),
    ],
    ids=["leading music", "trailing room noise", "opposite phase"],
)
def test_non_speech_sound_does_not_change_the_label(model, test_set, transform):
    speech, _ = test_set
    clean, changed = (model.predict(inputs, sampling_rate=RATE) for inputs in (speech, list(map(transform, speech))))
    changed_confidences = [
        before.confidence for before, after in zip(clean, changed, strict=True) if before.label != after.label
    ]
    assert len(changed_confidences) <= 3  # of 24
    assert max(changed_confidences, default=0) < 0.7


def test_degraded_speech_is_correct_or_has_low_confidence(model, test_set):
    speech, y_true = test_set
    snr_20_db, snr_10_db = (
        [(add_pink_noise(clip, clip.std() / ratio), RATE) for clip in speech] for ratio in (10, 3.16)
    )
    predictions = model.predict([*snr_20_db, *snr_10_db, *((resample_to(clip, 11025), 11025) for clip in speech)])
    is_wrong = get_labels(predictions) != np.tile(y_true, 3)
    assert np.sum(is_wrong & [prediction.confidence > 0.8 for prediction in predictions]) <= 2
    assert np.sum(~is_wrong[:24]) >= 20
    telephone = model.predict([(resample_to(clip, 8000), 8000) for clip in speech])
    assert np.sum(get_labels(telephone) == y_true) >= 20


def test_accuracy_on_concatenated_sentences_is_independent_of_duration(model, shared):
    correct_counts = dict.fromkeys((10, 29, 31), 0)
    for speaker in TEST_SPEAKERS:
        for emotion in ("anger", "happiness", "neutral"):
            files = [row["file"] for row in list_utterances(shared, [speaker]) if row["emotion"] == emotion]
            recording = np.concatenate([np.pad(load_audio(file), (0, 9600)) for file in files * 3])
            for seconds in correct_counts:
                correct_counts[seconds] += model.predict((recording[: seconds * RATE], RATE))[0].label == emotion
    assert min(correct_counts.values()) >= max(7, max(correct_counts.values()) - 1)


def test_robust_matches_a_hand_computed_projection():
    """The perturbations' mean square in column 0 is 8 and the variance of X is 1: sqrt(1 + 1 * 8 / 1) = 3."""
    X = np.array([[1.0, 5], [-1, 7]])
    robust = Robust(strength=1).fit(X, shifts=np.array([[4.0, 0], [0, 0]]))
    np.testing.assert_allclose(robust.transform([[3, 2]]), [[1, 2]])
    np.testing.assert_array_equal(Robust().fit_transform(X), X)


def test_masking_gives_the_same_length_and_noise_floor_with_and_without_room_noise():
    clean = np.pad(synthesize_tone(200, 1), RATE)
    noisy = clean + np.random.default_rng(0).normal(0, 0.3 / 2**0.5 * 10 ** (-45 / 20), len(clean)).astype(np.float32)
    for samples in (mask_background_noise(clean), mask_background_noise(noisy)):
        assert len(samples) == RATE + RATE // 10
        added_noise = samples - np.pad(synthesize_tone(200, 1), RATE // 20)
        assert 20 * np.log10(added_noise.std() / synthesize_tone(200, 1).std()) == pytest.approx(-31, abs=0.5)
