"""Time individual processing steps against their standard implementations, on EMO-DB."""

import subprocess
import time
from functools import partial

import numpy as np
from common import build_parser, print_header, print_row, time_call
from scipy.stats import mode
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits

import emovote
from emovote.audio import load_audio
from emovote.audio.dsp.silence import normalize_level, trim_silence
from emovote.core.folds import compute_balanced_weights
from emovote.core.runtime.process import limit_blas_threads
from emovote.features import MFCC, Encoder, Prosody, Supervector
from emovote.fusion.search import find_best_subsets, list_all_subsets

EGEMAPS_SCRIPT = """
import sys, time, audiofile, opensmile
clips, smile = [audiofile.read(file) for file in sys.argv[1:]], opensmile.Smile(opensmile.FeatureSet.eGeMAPSv02)
started = time.process_time()
for clip in clips:
    smile.process_signal(*clip)
print(time.process_time() - started)
"""


def print_comparison(step, emovote_seconds, reference_seconds, remark=""):
    print_row(
        step,
        f"{emovote_seconds:.3f}",
        f"{reference_seconds:.3f}",
        f"{reference_seconds / emovote_seconds:.1f}x",
        remark,
    )


def benchmark_prosody(files, clips, peer_python):
    reference_seconds = float(
        subprocess.run([peer_python, "-c", EGEMAPS_SCRIPT, *files], capture_output=True, check=True).stdout
    )
    print_comparison(
        "85 statistics; eGeMAPS (CPU time)",
        time_call(lambda: Prosody(analysis="reduced").extract_batch(clips), clock=time.process_time)[1],
        reference_seconds,
    )


def benchmark_supervectors(clips):
    """Give scikit-learn the same float32 frames, and time its fastest setting that reaches our held-out likelihood."""
    frames = MFCC().extract_batch(clips)
    training, held_out = frames[:430], np.concatenate(frames[430:])
    ubm = Supervector()
    _, emovote_seconds = time_call(lambda: ubm.fit(training).transform(frames))
    converted_ubm = GaussianMixture(64, covariance_type="diag")
    converted_ubm.weights_, converted_ubm.means_ = ubm.weights_, ubm.means_ * ubm.scale_ + ubm.center_
    converted_ubm.precisions_cholesky_ = 1 / (np.sqrt(ubm.variances_) * ubm.scale_)

    def fit_reference(step_count, method):
        sample = ubm._sample_frames(training, np.random.default_rng(0))
        initialization = {"init_params": method, "random_state": 0}
        mixture = GaussianMixture(64, covariance_type="diag", max_iter=step_count, tol=0, **initialization).fit(sample)
        for utterance in frames:
            posteriors = mixture.predict_proba(utterance)
            adapted = (posteriors.T @ utterance + 16 * mixture.means_) / (posteriors.sum(0)[:, None] + 16)
            (np.sqrt(mixture.weights_[:, None] / mixture.covariances_) * adapted).ravel()
        return mixture

    matches = []
    for method in ("kmeans", "k-means++"):
        for step_count in (4, 8, 12, 16, 24, 32, 48):
            mixture, seconds = time_call(partial(fit_reference, step_count, method))
            if mixture.score(held_out) >= converted_ubm.score(held_out) - 0.02:
                break
        matches.append((seconds, mixture.score(held_out), f"{method} and {step_count} steps"))
    reference_seconds, likelihood, description = min(matches)
    remark = f"held-out log likelihood {converted_ubm.score(held_out):.2f}; {likelihood:.2f} after {description}"
    print_comparison("UBM and supervectors; `GaussianMixture`", emovote_seconds, reference_seconds, remark)


def benchmark_subset_search(data_directory):
    run = emovote.evaluate(data_directory / "emodb", config="paper-ann")
    fold = run.folds[0]
    votes, labels = np.stack(list(fold.inner.values())), run.all_y_true[fold.train]
    y_pred, sample_weights = votes.argmax(2), compute_balanced_weights(labels)
    with limit_blas_threads():
        emovote_seconds = min(time_call(lambda: find_best_subsets(votes, labels))[1] for _ in range(3))
    reference_seconds = time_call(
        lambda: [(mode(y_pred[subset]).mode == labels) @ sample_weights for subset in list_all_subsets(len(votes))]
    )[1]
    print_comparison("1,023 voter subsets; a loop over `scipy.stats.mode`", emovote_seconds, reference_seconds)


def benchmark_encoder(clips, model="openai/whisper-base", layers=(2, 3, 4)):
    import torch
    import transformers

    reference = transformers.WhisperModel.from_pretrained(model, dtype=torch.float32).encoder
    front_end, extractor = transformers.WhisperFeatureExtractor(), Encoder(model=model, layers=list(layers))

    def encode_padded(clip):
        reference(front_end(clip, sampling_rate=16000, return_tensors="pt").input_features, output_hidden_states=True)

    def encode_unpadded(clip):
        """Encode without padding, and stop at the last required layer."""
        clip = trim_silence(normalize_level(clip))
        mel = front_end(clip, sampling_rate=16000, padding="longest", return_tensors="pt").input_features
        hidden = torch.nn.functional.gelu(reference.conv2(torch.nn.functional.gelu(reference.conv1(mel)))).mT
        hidden = hidden + reference.embed_positions.weight[: hidden.shape[1]]
        for layer in reference.layers[: max(layers)]:
            (hidden := layer(hidden, None)).mean(1)

    extractor.extract_batch(clips[:8])
    emovote_seconds = time_call(lambda: extractor.extract_batch(clips))[1] / len(clips)
    remark = f"per clip; emovote in {extractor.pinned_options()['precision']}"
    with torch.inference_mode():
        for name, encode, timed_clips in (
            ("stock", encode_padded, clips[::40]),
            ("unpadded float32", encode_unpadded, clips),
        ):
            encode(clips[0])
            reference_seconds = time_call(
                lambda encode=encode, timed_clips=timed_clips: list(map(encode, timed_clips))
            )[1] / len(timed_clips)
            print_row(
                f"Whisper base; {name}",
                f"{emovote_seconds:.4f}",
                f"{reference_seconds:.4f}",
                f"{reference_seconds / emovote_seconds:.1f}x",
                remark,
            )


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--peer", help="the Python executable of an environment with opensmile")
    options = parser.parse_args()
    files = sorted((options.data / "emodb" / "wav").iterdir())
    clips = [load_audio(file) for file in files]
    print_header("step; reference", "emovote, s", "reference, s", "ratio", "")
    if options.peer:
        benchmark_prosody(files[::2], clips[::2], options.peer)
    with threadpool_limits(1):
        benchmark_supervectors(clips)
    benchmark_subset_search(options.data)
    benchmark_encoder(clips)
