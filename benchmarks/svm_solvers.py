"""Time the SVM's large-scale solver against scikit-learn's, on synthetic features. Peak memory is cumulative."""

import argparse
import resource
import time
from unittest.mock import patch

import numpy as np
from common import print_header, print_row
from sklearn.svm import LinearSVC

from emovote.classifiers import SVMClassifier
from emovote.classifiers.base import build_fold_masks
from emovote.classifiers.kernel.solvers import LinearSolution

CLASS_COUNT, LATENT_COUNT, COLUMN_COUNT = 6, 40, 400


def generate_features(row_count):
    rng = np.random.default_rng(0)
    y = rng.integers(CLASS_COUNT, size=row_count)
    latent = rng.normal(size=(row_count, LATENT_COUNT)) + 0.3 * rng.normal(size=(CLASS_COUNT, LATENT_COUNT))[y]
    X = latent @ rng.normal(size=(LATENT_COUNT, COLUMN_COUNT)) / 6 + 0.7 * rng.normal(size=(row_count, COLUMN_COUNT))
    return X.astype(np.float32), y


def solve_with_linear_svc(design, targets, folds, cost, slack):
    def fit_rows(rows):
        return LinearSVC(C=cost / 2, class_weight="balanced", random_state=0).fit(design[rows], targets.labels[rows])

    held_out = np.empty(targets.values.shape)
    for mask in build_fold_masks(folds):
        held_out[mask] = fit_rows(~mask).decision_function(design[mask])
    model = fit_rows(slice(None))
    return LinearSolution(model.coef_.T, model.intercept_, held_out)


def measure_solver(name, X, y, max_centers):
    start_time = time.process_time()
    probabilities = SVMClassifier(max_centers=max_centers).fit_held_out(X, y, np.arange(len(y)) % 4)
    cpu_seconds, peak_kilobytes = time.process_time() - start_time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print_row(name, f"{cpu_seconds:.1f}", peak_kilobytes // 1024, f"{np.mean(probabilities.argmax(1) == y):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5954)
    parser.add_argument("--centers", type=int, default=SVMClassifier().max_centers)
    arguments = parser.parse_args()
    X, y = generate_features(arguments.rows)
    print_header("solver", "CPU seconds", "peak MB", "held-out accuracy")
    measure_solver("emovote", X, y, arguments.centers)
    measure_solver("LIBSVM", X, y, arguments.rows)
    with patch("emovote.classifiers.kernel.svm.solve_squared_slack", solve_with_linear_svc):
        measure_solver("LinearSVC", X, y, arguments.centers)


if __name__ == "__main__":
    main()
