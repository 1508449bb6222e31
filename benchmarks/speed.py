"""Time every command and its Python function with a cold and a warm cache, and compare `evaluate` with a peer toolkit.

The peer is nkululeko 1.14.1 with ComParE features and a linear SVM. `--peer` is the Python executable that has it.

peer      `evaluate` and the peer on the same folds
repeats   five repeats of `paper-ann` and a single run
commands  every command and its Python function
latency   prediction of one file, one hour of audio and a conversation
serving   the streaming, HTTP and load benchmarks of `serving.py`
"""

import csv
import shutil
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import serving
from common import build_parser, measure_command, print_header, print_row, select_fastest
from scipy.io import wavfile

from emovote.audio import load_audio

EMOVOTE = Path(sys.executable).with_name("emovote")
PEER_CONFIG = """[EXP]
root = ./out/
name = peer
[DATA]
databases = ['emodb']
emodb = ./emodb.csv
emodb.type = csv
target = emotion
[FEATS]
type = ['os']
set = ComParE_2016
scale = standard
[MODEL]
type = svm
kernel = linear
class_weight = True
logo = 5
"""


def measure_evaluation(work_directory, corpus, *options, cold):
    if cold:
        shutil.rmtree(work_directory / "cache", ignore_errors=True)
    command = [EMOVOTE, "evaluate", corpus, *options, "--out", work_directory / "run", "--overwrite"]
    return measure_command(command, EMOVOTE_CACHE=work_directory / "cache")


def compare_with_peer(data_directory, work_directory, peer_python, round_count, recipes):
    table = data_directory / "emodb" / "pairs.csv"
    with table.open() as source, (work_directory / "emodb.csv").open("w", newline="") as target:
        names, *rows = csv.reader(source)
        csv.writer(target).writerows([names, *([table.parent / file, *cells] for file, *cells in rows)])
    (work_directory / "peer.ini").write_text(PEER_CONFIG)
    usages = {}
    for _ in range(round_count):
        shutil.rmtree(work_directory / "out", ignore_errors=True)
        for cache_state in ("cold", "cached"):
            command = [peer_python, "-m", "nkululeko.nkululeko", "--config", work_directory / "peer.ini"]
            usages.setdefault(("peer", cache_state), []).append(measure_command(command, cwd=work_directory))
        for recipe, cache_state in product(recipes, ("cold", "cached")):
            usage = measure_evaluation(
                work_directory, table, "--config", recipe, "--split", "column", cold=cache_state == "cold"
            )
            usages.setdefault((recipe, cache_state), []).append(usage)
    fastest = {key: select_fastest(round_usages) for key, round_usages in usages.items()}
    print_header("EMO-DB, five folds", "cache", "wall s", "CPU s", "MB", "speedup over the peer")
    for (name, cache_state), usage in fastest.items():
        print_row(
            name, cache_state, *usage.cells, f"{fastest['peer', cache_state].wall_seconds / usage.wall_seconds:.1f}x"
        )


def benchmark_repeats(data_directory, work_directory):
    print_header("`paper-ann` on EMO-DB, cold", "wall s", "CPU s", "MB", "ratio to one run")
    single_usage, repeated_usage = (
        measure_evaluation(
            work_directory, data_directory / "emodb", "--config", "paper-ann", "--repeats", repeat_count, cold=True
        )
        for repeat_count in (1, 5)
    )
    print_row("one run", *single_usage.cells, "")
    print_row("five repeats", *repeated_usage.cells, f"{repeated_usage.wall_seconds / single_usage.wall_seconds:.2f}")


def iter_commands(corpus, second_corpus):
    """Yield each command with the equivalent Python call. Later commands read the outputs of earlier ones."""
    key, source = "recognizers.contours-ridge.alpha", f"'{corpus}'"
    yield f"check {corpus}", f"check({source})"
    yield f"features {corpus} --out f.csv --overwrite", f"features({source}, 'f.csv', overwrite=True)"
    yield f"evaluate {corpus} --out run --overwrite", f"evaluate({source}, 'run', overwrite=True)"
    yield f"train {corpus} --out model --overwrite", f"train({source}, 'model', overwrite=True)"
    yield (
        f"sweep {corpus} --vary {key}=0.1,0.3 --out sweep --overwrite",
        f"sweep({source}, '{key}', [0.1, 0.3], 'sweep', overwrite=True)",
    )
    yield (
        f"matrix {corpus} {second_corpus} --out matrix --overwrite",
        f"matrix([{source}, '{second_corpus}'], 'matrix', overwrite=True)",
    )
    yield "explain run", "explain('run')"
    yield "cache", "cache()"
    yield "select run", "select('run')"
    yield "compare run sweep/1_0.1", "compare('run', 'sweep/1_0.1')"
    yield f"predict {corpus} --model model", f"predict({source}, model='model')"


def benchmark_commands(data_directory, work_directory, corpora, cold):
    """Time every command. Unless `cold` is true, the cache is shared, so only the first command fills it."""
    print_header("corpus", "command", "first run s", "CPU s", "MB", "second run s", "Python, second run s")
    for corpus in corpora:
        for command_line, call in iter_commands(data_directory / corpus, data_directory / "indowave"):
            if cold:
                shutil.rmtree(work_directory / "cache", ignore_errors=True)
            command, script = (
                [EMOVOTE, *command_line.split()],
                [sys.executable, "-c", f"from emovote import api; api.{call}"],
            )
            first_usage, *later_usages = (
                measure_command(invocation, cwd=work_directory, EMOVOTE_CACHE=work_directory / "cache")
                for invocation in (command, command, script)
            )
            print_row(
                corpus,
                command_line.split()[0],
                *first_usage.cells,
                *(f"{usage.wall_seconds:.2f}" for usage in later_usages),
            )


def benchmark_latency(data_directory, work_directory):
    files = sorted((data_directory / "emodb" / "wav").iterdir())
    pause = np.zeros(8000, np.float32)
    hour = np.resize(np.concatenate([chunk for file in files for chunk in (load_audio(file), pause)]), 3600 * 16000)
    wavfile.write(work_directory / "hour.wav", 16000, (32767 * hour).astype(np.int16))
    measure_command(
        [
            EMOVOTE,
            "train",
            data_directory / "emodb",
            "--split",
            "none",
            "--out",
            work_directory / "model",
            "--overwrite",
        ]
    )
    commands_by_name = {
        "emovote --help": [EMOVOTE, "--help"],
        "import emovote.fusion, with its rules": [sys.executable, "-c", "from emovote.fusion import Fusion"],
        "demo": [EMOVOTE, "demo"],
    }
    for name, model in (("classic", ["--model", work_directory / "model"]), ("built-in", [])):
        commands_by_name[f"predict one file, {name}"] = [EMOVOTE, "predict", files[0], *model]
        commands_by_name[f"predict one hour, {name}"] = [
            EMOVOTE,
            "predict",
            work_directory / "hour.wav",
            "--timeline",
            *model,
        ]
    meeting = data_directory / "ordinary" / "ami"
    summary = ["--turns", meeting / "turns.rttm", "--summary", work_directory / "summary.csv", "--overwrite"]
    commands_by_name["summarise seven minutes of meetings by speaker, built-in"] = [
        EMOVOTE,
        "predict",
        meeting,
        *summary,
    ]
    print_header("workload", "wall s", "CPU s", "MB")
    for name, command in commands_by_name.items():
        round_count = 1 if "hour" in name or "minutes" in name or name == "demo" else 3
        print_row(
            name,
            *select_fastest(
                measure_command(command, EMOVOTE_CACHE=work_directory / "empty") for _ in range(round_count)
            ).cells,
        )
    benchmark_warm_latency(work_directory / "model", hour[: 3 * 16000])


def benchmark_warm_latency(classic_path, clip):
    from timeit import repeat

    import emovote

    for name, model in (("classic", emovote.load(classic_path)), ("built-in", emovote.load())):
        seconds = repeat(lambda model=model: model.predict(clip, sampling_rate=16000), number=1, repeat=21)
        print_row(f"a 3 s clip in a warm process, {name}", f"{np.median(seconds):.3f}", "", "")


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--parts", nargs="+", default=["peer", "repeats", "commands", "latency", "serving"])
    parser.add_argument("--peer", type=Path, help="the Python executable of the peer's environment")
    parser.add_argument("--rounds", type=int, default=3, help="rounds of the peer benchmark; the fastest is reported")
    parser.add_argument("--corpora", nargs="+", default=["emodb", "cremad"], help="corpora of the commands benchmark")
    parser.add_argument(
        "--recipes",
        nargs="+",
        default=["quick", "classic", "modern", "paper-ann"],
        help="recipes of the peer benchmark",
    )
    parser.add_argument("--cold", action="store_true", help="empty the cache before each command")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if "peer" in options.parts and options.peer:
            compare_with_peer(options.data, Path(directory), options.peer.absolute(), options.rounds, options.recipes)
        if "repeats" in options.parts:
            benchmark_repeats(options.data, Path(directory))
        if "commands" in options.parts:
            benchmark_commands(options.data, Path(directory), options.corpora, options.cold)
        if "latency" in options.parts:
            benchmark_latency(options.data, Path(directory))
    if "serving" in options.parts:
        serving.main(["--data", str(options.data), "--only", "streaming", "http", "load"])
