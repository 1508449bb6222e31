"""The output files of `sweep`, `select`, `compare` and `matrix`.

The plots are imported on use, because their module also imports the prosody features for `explain`.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from emovote.analysis.comparison import Comparison
from emovote.analysis.selection import Selection
from emovote.evaluation.cross_corpus.matrix import Matrix
from emovote.evaluation.run import Run
from emovote.report.analysis_tables import (
    build_comparison_table,
    build_differences_table,
    build_selection_table,
    build_subset_sizes_table,
    build_sweep_table,
)
from emovote.report.cross_corpus_tables import build_cells_table, build_grid_table
from emovote.report.escaping import write_csv
from emovote.report.plots.backends import FIGURE_SUFFIXES, save_figure


def _list_table_files(*stems: str) -> list[str]:
    return [stem + suffix for stem in stems for suffix in (".csv", ".tex")]


def _list_figure_files(stem: str) -> list[str]:
    return [stem + suffix for suffix in FIGURE_SUFFIXES]


SWEEP_CONTENTS = (*_list_table_files("sweep"), *_list_figure_files("sweep"))
SELECTION_CONTENTS = _list_table_files("selection", "sizes")
COMPARISON_CONTENTS = _list_table_files("systems", "differences")
MATRIX_CONTENTS = ("matrix.csv", "matrix.json", *_list_table_files("grid", "cells"), *_list_figure_files("matrix"))


def write_sweep(key: str, runs: Mapping[str, Run], directory: Path) -> None:
    from emovote.report.plots.analysis import plot_sweep

    build_sweep_table(key, runs).export(directory / "sweep")
    save_figure(plot_sweep(key, runs), directory / "sweep")


def write_selection(selection: Selection, directory: Path) -> None:
    build_selection_table(selection).export(directory / "selection")
    build_subset_sizes_table(selection).export(directory / "sizes")


def write_comparison(comparison: Comparison, directory: Path) -> None:
    build_comparison_table(comparison).export(directory / "systems")
    build_differences_table(comparison.task, comparison.differences).export(directory / "differences")


def write_matrix(matrix: Matrix, directory: Path) -> None:
    from emovote.report.plots.analysis import plot_matrix

    records = matrix.to_cell_records()
    write_csv(directory / "matrix.csv", [list(records[0]), *(list(record.values()) for record in records)])
    (directory / "matrix.json").write_text(json.dumps(matrix.as_json(), indent=1) + "\n", "utf-8")
    build_grid_table(matrix).export(directory / "grid")
    build_cells_table(matrix).export(directory / "cells")
    save_figure(plot_matrix(matrix), directory / "matrix")
