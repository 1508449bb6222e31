"""Loading of an external system's prediction table, such as the output of `predict`, as a run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from emovote.core.errors import EmovoteError
from emovote.core.text import normalize_name
from emovote.corpus.columns.names import FILE_COLUMNS
from emovote.corpus.columns.time_ranges import OptionalTimeRange, read_time_ranges
from emovote.corpus.files import resolve_path
from emovote.corpus.records import RawRow, Utterance
from emovote.corpus.tables.readers import read_table
from emovote.evaluation.held_out_votes import Fold
from emovote.evaluation.run import Run
from emovote.tasks import Task

_TEST_PARTITION = ""  # the value of `inner_for` in a test row
_TIME_TOLERANCE_SECONDS = 0.05  # tables round their times, and codec frames can shift an end time


def load_external_run(path: Path, reference: Run) -> Run:
    """Read a prediction table as a run with one recognizer, on the utterances and folds of `reference`.

    A row with a fold name in the column `inner_for` is an out-of-fold vote for that fold's training set. Such rows
    restrict the table to the first repeat; without them it is reused in every repeat.
    """
    predictions = _read_predictions(path, reference)
    has_inner_votes = any(partition != _TEST_PARTITION for partition, _ in predictions)
    repeats = reference.repeats[:1] if has_inner_votes else reference.repeats
    tested = np.unique(np.concatenate([fold.test for repeat in repeats for fold in repeat.folds]))
    missing_ids = [reference.utterances[index].id for index in tested if (_TEST_PARTITION, index) not in predictions]
    if missing_ids:
        raise EmovoteError(f"{path}: it lacks {len(missing_ids)} of the tested utterances, such as {missing_ids[0]}.")

    def collect_votes(partition: str, indices: np.ndarray) -> dict[str, np.ndarray]:
        missing = np.full(len(reference.task.names), np.nan)
        votes = [predictions.get((partition, index), missing) for index in indices]
        return {"outside": np.reshape(votes, (len(indices), len(missing)))}

    def convert_fold(fold: Fold) -> Fold:
        inner_votes, test_votes = collect_votes(fold.name, fold.train), collect_votes(_TEST_PARTITION, fold.test)
        return Fold(fold.name, fold.train, fold.test, inner_votes, test_votes)

    folds, *later_folds = (list(map(convert_fold, repeat.folds)) for repeat in repeats)
    return replace(reference, folds=folds, later_folds=later_folds)


def _read_predictions(path: Path, reference: Run) -> dict[tuple[str, int], np.ndarray]:
    """Return the table's predictions, keyed by `inner_for` and the utterance's index in the run."""
    rows = [RawRow("", cells, location) for location, cells in read_table(path, ("utterance", *FILE_COLUMNS))]
    partitions = {_TEST_PARTITION, *(fold.name for fold in reference.folds)}
    matcher, predictions = _UtteranceMatcher(reference.utterances, path.parent), {}
    for row, time_range in zip(rows, read_time_ranges(rows), strict=True):
        matches, partition = matcher.find_matches(row, time_range), row.cells.get("inner_for", _TEST_PARTITION)
        if not matches:
            continue
        if partition not in partitions:
            raise EmovoteError(f"{row.location}: inner_for = '{partition}' is not a fold of the run.")
        if len(matches) > 1 or (partition, matches[0]) in predictions:
            raise EmovoteError(
                f"{row.location}: the row matches several utterances, or repeats one. Write one row per utterance "
                "(without `timeline`), or add a column 'utterance' with the run's ids."
            )
        predictions[partition, matches[0]] = _parse_prediction(row, reference.task)
    return predictions


class _UtteranceMatcher:
    """Match table rows to utterances: by id, or else by file, time range and channel."""

    def __init__(self, utterances: Sequence[Utterance], directory: Path) -> None:
        self._utterances, self._directory = utterances, directory
        self._by_id = {utterance.id: index for index, utterance in enumerate(utterances)}
        self._by_file: dict[str, list[int]] = defaultdict(list)
        for index, utterance in enumerate(utterances):
            for name in {utterance.file, Path(utterance.file).name}:
                self._by_file[name].append(index)

    def find_matches(self, row: RawRow, time_range: OptionalTimeRange) -> list[int]:
        for name in _list_spellings(row.cells.get("utterance", "")):
            if name in self._by_id:
                return [self._by_id[name]]
        file = next((row.cells[column] for column in FILE_COLUMNS if row.cells.get(column)), "")
        # `predict` writes paths as the user passed them, so they may be relative to the working directory.
        paths = [
            resolve_path(directory, name) for name in _list_spellings(file) for directory in (self._directory, Path())
        ]
        for name in [*map(str, paths), *(path.name for path in paths)]:
            if name in self._by_file:
                return self._filter_candidates(self._by_file[name], time_range, row.cells.get("channel", ""))
        return []

    def _filter_candidates(self, candidates: Sequence[int], time_range: OptionalTimeRange, channel: str) -> list[int]:
        matching = []
        for index in candidates:
            utterance = self._utterances[index]
            same_channel = not channel or str(utterance.channel or "") == channel
            if same_channel and abs((utterance.start or 0) - (time_range[0] or 0)) < _TIME_TOLERANCE_SECONDS:
                matching.append(index)
        # `predict` writes the decoded end time, which may differ from the listed one, so it only breaks ties.
        same_end = [
            index
            for index in matching
            if abs((self._utterances[index].end or 0) - (time_range[1] or 0)) < _TIME_TOLERANCE_SECONDS
        ]
        return same_end or matching


def _list_spellings(cell: str) -> list[str]:
    """Return `cell` with and without the leading apostrophe that escapes spreadsheet formulas."""
    return [cell, cell.removeprefix("'")]


def _parse_prediction(row: RawRow, task: Task) -> np.ndarray:
    """Parse a row's probabilities or values. A row with only an `error` is a rejection, and gives NaN."""
    cells = [_get_cell(row, task.list_external_columns(name)) for name in task.names]
    if row.cells.get("error") and not any(cells):
        return np.full(len(cells), np.nan)
    try:
        return task.validate_external_prediction(np.array([float(cell.replace(",", ".")) for cell in cells]))
    except EmovoteError as error:
        raise EmovoteError(f"{row.location}: {error}") from None
    except ValueError as error:
        raise EmovoteError(f"{row.location}: a prediction is not a number ({error}).") from None


def _get_cell(row: RawRow, columns: Sequence[str]) -> str:
    """Return the row's cell in the first of `columns` that exists."""
    for column in map(normalize_name, columns):
        if column in row.cells:
            return row.cells[column]
    raise EmovoteError(f"{row.location}: the column '{normalize_name(columns[-1])}' is missing.")
