"""Predict EmoTale's arousal and valence on five speaker-independent folds, and compare with a peer on the same folds.

The peer is nkululeko 1.14.1; `--peer` is the Python executable that has it. It predicts one target per command, and its
second command reuses the features of the first. Both start with an empty feature cache and completed downloads.
Both read the same WAV copies, because the peer needs external programs for Opus.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas
from common import build_parser, measure_command, print_header, print_row, sum_usages
from scipy.io import wavfile

import emovote
from emovote.audio import load_audio

TABLE = "emotale/table.csv"
TARGETS = ["arousal", "valence"]
PEER_CONFIG = """[EXP]
root = ./out/
name = peer
type = regression
[DATA]
databases = ['rated']
rated = ./rated.csv
rated.type = csv
target = {target}
[FEATS]
{features}
scale = standard
[MODEL]
{model}
measure = ccc
logo = 5
"""
PEER_FEATURES = {
    "ComParE": "type = ['os']\nset = ComParE_2016",
    "eGeMAPS": "type = ['os']\nset = eGeMAPSv02",
    "whisper": "type = ['whisper-base']",
}
PEER_MODELS = {
    "linear-svr": "type = svr\nkernel = linear\nC_val = 0.001",
    "rbf-svr": "type = svr\nkernel = rbf\nC_val = 10",
}
# `doit` is the entry point of the peer's command. It returns the CCC of the pooled test folds.
PEER_SCRIPT = "from nkululeko.nkululeko import doit; open('ccc', 'w').write(str(doit('peer.ini')[0]))"


def evaluate_recipes(table, recipes, seed_count):
    print_header("recipe", "target", "CCC", "lowest to highest", "best member", "r", "MAE", "coverage %", "half-width")
    for recipe in recipes:
        runs = [emovote.evaluate(table, config=recipe, target=TARGETS, seed=seed) for seed in range(seed_count)]
        for target in TARGETS:
            metrics = np.array([get_target_metrics(run, target) for run in runs])
            ccc, best_member, pearson, mae, coverage, half_width = metrics.mean(0)
            ccc_range = f"{metrics[:, 0].min():.3f} to {metrics[:, 0].max():.3f}"
            scores = f"{ccc:.3f}", ccc_range, f"{best_member:.3f}", f"{pearson:.3f}", f"{mae:.2f}"
            print_row(recipe, target, *scores, f"{100 * coverage:.1f}", f"{half_width:.2f}")


def get_target_metrics(run, target):
    systems, coverage = run.metrics["systems"], run.metrics["coverage"]
    fusion_metrics = systems[run.fusions[0]]
    by_target = fusion_metrics["ccc"], systems["best-single"]["ccc"], fusion_metrics["pearson"], fusion_metrics["mae"]
    return [metric[target] for metric in (*by_target, coverage["observed"], coverage["margin"])]


def convert_to_wav(table, work_directory):
    rows = pandas.read_csv(table, dtype={"speaker": str})
    wav_paths = [work_directory / Path(file).with_suffix(".wav").name for file in rows["file"]]
    for file, wav_path in zip(rows["file"], wav_paths, strict=True):
        samples = load_audio(table.parent / file).clip(-1, 1)
        wavfile.write(wav_path, 16000, (32767 * samples).astype(np.int16))
    rows.assign(file=wav_paths).to_csv(work_directory / "table.csv", index=False)
    return work_directory / "table.csv"


def compare_with_peer(table, work_directory, peer_python, features, models):
    print_header("system", *TARGETS, "features", "wall s", "CPU s", "MB")
    command = [
        sys.executable,
        "-m",
        "emovote",
        "evaluate",
        table,
        "--target",
        ",".join(TARGETS),
        "--out",
        work_directory / "run",
    ]
    usage = measure_command(command, EMOVOTE_CACHE=work_directory / "cache")
    scores = json.loads((work_directory / "run" / "metrics.json").read_text("utf-8"))["ccc"]
    print_row("classic", *(f"{scores[target]:.3f}" for target in TARGETS), "cold", *usage.cells)
    predictions = pandas.read_csv(work_directory / "run" / "predictions.csv", dtype={"speaker": str})
    for name in features:
        directory = work_directory / name
        directory.mkdir()
        predictions[["file", "speaker", "fold", *TARGETS]].to_csv(directory / "rated.csv", index=False)
        for model in models:
            scores, usage = run_peer(peer_python, directory, name, model)
            cache_state = "cold" if model == models[0] else "cached"
            print_row(f"peer: {name}, {model}", *(f"{score:.3f}" for score in scores), cache_state, *usage.cells)


def run_peer(peer_python, directory, features, model):
    """Return each target's CCC and the total resource usage."""
    scores, usages = [], []
    for target in TARGETS:
        config = PEER_CONFIG.format(target=target, features=PEER_FEATURES[features], model=PEER_MODELS[model])
        (directory / "peer.ini").write_text(config)
        usages.append(measure_command([peer_python, "-c", PEER_SCRIPT], cwd=directory))
        scores.append(float((directory / "ccc").read_text()))
        (directory / "ccc").unlink()
    return scores, sum_usages(usages)


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--recipes", nargs="*", default=["quick", "classic", "modern"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer", type=Path, help="the Python executable of the peer's environment")
    parser.add_argument("--peer-features", nargs="+", choices=PEER_FEATURES, default=["ComParE"])
    parser.add_argument("--peer-models", nargs="+", choices=PEER_MODELS, default=["linear-svr"])
    options = parser.parse_args()
    if options.recipes:
        evaluate_recipes(options.data / TABLE, options.recipes, options.seeds)
    if options.peer:
        with tempfile.TemporaryDirectory() as directory:
            table = convert_to_wav(options.data / TABLE, Path(directory))
            compare_with_peer(
                table, Path(directory), options.peer.absolute(), options.peer_features, options.peer_models
            )
