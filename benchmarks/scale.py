"""Measure how run time scales with corpus size, and the accuracy loss of the approximate classifiers.

The larger corpora are noisy copies of real ones, and are for timing only.
"""

import csv
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import build_parser, measure_command, print_header, print_row, select_fastest
from scipy.io import wavfile

import emovote
from emovote.api.arguments import read_corpora
from emovote.audio import load_audio
from emovote.classifiers.kernel.ridge import NYSTROM_CENTERS
from emovote.core.errors import AudioError
from emovote.recipes.loading import load_recipe
from emovote.report.tables import format_percent

EMOVOTE = Path(sys.executable).with_name("emovote")
NO_LIMIT = 100_000


def replicate_corpus(corpus, directory, copy_count):
    rng, rows = np.random.default_rng(0), [["file", "speaker", "label"]]
    for index, utterance in enumerate(read_corpora([corpus], {}, directory)[0].utterances):
        try:
            samples = load_audio(utterance.file)
        except AudioError:
            continue
        for copy_index in range(copy_count):
            noisy = 0.7 * samples + 0.02 * samples.std() * rng.standard_normal(len(samples), np.float32)
            wavfile.write(directory / f"{index}-{copy_index}.wav", 16000, (32767 * noisy.clip(-1, 1)).astype(np.int16))
            rows.append([f"{index}-{copy_index}.wav", f"{utterance.speaker}-{copy_index}", utterance.label])
    with (directory / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return directory / "table.csv"


def measure_cold_evaluation(corpus, recipe):
    with tempfile.TemporaryDirectory() as work_directory:
        command = [EMOVOTE, "evaluate", corpus, "--config", recipe, "--out", f"{work_directory}/run"]
        return measure_command(command, EMOVOTE_CACHE=f"{work_directory}/cache")


def measure_scaling(data_directory, sizes, recipe):
    print_header(f"`{recipe}`, cold", "wall s", "CPU s", "MB", "time ratio to the original")
    baseline_seconds = {}
    for name, _, copy_count in (size.partition("x") for size in sizes):
        with tempfile.TemporaryDirectory() as work_directory:
            corpus = (
                replicate_corpus(data_directory / name, Path(work_directory), int(copy_count))
                if copy_count
                else data_directory / name
            )
            usage = measure_cold_evaluation(corpus, recipe)
            if usage.wall_seconds < 20:  # short runs are noisy, and a slow baseline would understate the growth
                usage = select_fastest([usage, *(measure_cold_evaluation(corpus, recipe) for _ in range(2))])
        if not copy_count:
            baseline_seconds[name] = usage.wall_seconds
        ratio = f"{usage.wall_seconds / baseline_seconds[name]:.1f}" if name in baseline_seconds else ""
        print_row(f"{copy_count} x {name}" if copy_count else name, *usage.cells, ratio)


def build_kernel_variants(name):
    """Return a recipe with an approximate and an exact variant of each kernel recognizer of the recipe `name`."""
    recipe = load_recipe(name).to_dict()
    # Ridge is exact at this size, so set the max_centers that it uses on larger corpora.
    approximate = {
        key: spec | {"max_centers": spec["max_centers"] or NYSTROM_CENTERS}
        for key, spec in recipe["recognizers"].items()
        if "max_centers" in spec
    }
    exact = {f"{key}-exact": spec | {"max_centers": NO_LIMIT} for key, spec in approximate.items()}
    return {"features": recipe["features"], "recognizers": approximate | exact}


def build_pca_variants():
    """Return a recipe with randomized and exact PCA. 128 mixtures give 5,376 columns, which selects the former."""
    variants = {"pca": {}, "pca-exact": {"max_components": NO_LIMIT}}
    wide = {"steps": ["mfcc", "supervector"], "supervector": {"mixtures": 128}}
    return {
        "features": {"wide": wide}
        | {key: {"base": "wide", "steps": ["pca"], "pca": pca_options} for key, pca_options in variants.items()},
        "recognizers": {key: {"features": key, "classifier": "ridge"} for key in variants},
    }


def compare_approximations(data_directory, seeds):
    print_header("CREMA-D", "approximate UAR", "exact UAR", "difference, by seed")
    for variants in (build_kernel_variants("paper-ann"), build_kernel_variants("classic"), build_pca_variants()):
        recipe = variants | {"fusions": {"any": {}}}
        runs = [
            emovote.evaluate(data_directory / "cremad", config=recipe, seed=seed).metrics["systems"] for seed in seeds
        ]
        for key in (key for key in variants["recognizers"] if not key.endswith("-exact")):
            uars = np.array([[systems[variant]["uar"] for systems in runs] for variant in (key, f"{key}-exact")])
            differences = ", ".join(f"{100 * difference:+.1f}" for difference in uars[0] - uars[1])
            print_row(key, *map(format_percent, uars.mean(1)), differences)


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--sizes", nargs="*", default=["emodb", "emodbx10", "cremad", "cremadx10"])
    parser.add_argument("--recipe", default="classic")
    parser.add_argument("--forms", action="store_true", help="compare approximate and exact classifiers instead")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1], help="for --forms")
    options = parser.parse_args()
    if options.forms:
        compare_approximations(options.data, options.seeds)
    else:
        measure_scaling(options.data, options.sizes, options.recipe)
