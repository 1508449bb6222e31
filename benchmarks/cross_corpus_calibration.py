"""Measure the effect of leave-one-corpus-out calibration on `quick`, on corpora outside its training set."""

from dataclasses import replace

import numpy as np
from common import build_parser, print_header, print_row

import emovote
from emovote.inference.model import Model
from emovote.pipeline.resources import open_resources
from emovote.report.tables import format_percent

TRAINING_CORPORA = ("emodb", "emovo/table.csv", "indowave/table.csv")
TEST_CORPORA = {"EmoTale": "emotale/table.csv", "URDU": "urdu/table.csv"}


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    sources = [options.data / source for source in TRAINING_CORPORA]
    calibrated = emovote.train(sources, config="quick", split="none", jobs=options.jobs)
    with open_resources(options.jobs) as resources:
        uncalibrated = Model(
            replace(calibrated.stored, fitted=calibrated.fitted.with_inverse_temperature(1.0)), resources
        )
    print_header("tested on", "exponent", "accuracy", "mean confidence", "calibration error")
    for name, source in TEST_CORPORA.items():
        for exponent, model in ((1.0, uncalibrated), (calibrated.card["calibration"]["sharpness"], calibrated)):
            run = emovote.evaluate(options.data / source, model=model, jobs=options.jobs)
            confidence = np.nanmean(run.probabilities(run.fusions[0]).max(1))
            scores = run.metrics["accuracy"], confidence, run.metrics["calibration"]["error"]
            print_row(name, f"{exponent:.2f}", *map(format_percent, scores))


if __name__ == "__main__":
    main()
