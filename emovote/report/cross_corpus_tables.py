"""The tables of a cross-corpus matrix, and the notes that qualify them."""

from emovote.core.text import format_count
from emovote.evaluation.cross_corpus.matrix import Matrix, MatrixCell
from emovote.report.tables import Record, Table, format_score_interval, format_secondary_scores
from emovote.tasks import Task

# The marker after a score and its legend, by `MatrixCell.speakers_seen`. An asterisk would be read as significance.
_MARKERS = {
    True: ("!", "test speakers count as SEEN in training, so new speakers will score lower"),
    None: ("?", "it is unknown whether test speakers were seen in training"),
}
_NO_SCORE = "none"


def format_cell_score(task: Task, cell: MatrixCell) -> str:
    if not cell.scores:
        return _NO_SCORE
    marker, _ = _MARKERS.get(cell.speakers_seen, ("", ""))
    return task.format_score(cell.scores[task.score_key]) + marker


def format_cell_interval(task: Task, cell: MatrixCell) -> str:
    return format_score_interval(task, cell.scores[f"{task.score_key}_interval"])


def format_marker_legend(matrix: Matrix) -> list[str]:
    """Explain the markers that occur in `matrix`."""
    occurring = {cell.speakers_seen for cell in matrix.cells if cell.scores}
    return [f"{marker} {meaning}" for seen, (marker, meaning) in _MARKERS.items() if seen in occurring]


def format_matrix_title(matrix: Matrix) -> str:
    seeds = f", as the mean of {matrix.repeats} seeds" if matrix.repeats > 1 else ""
    return f"{matrix.task.score_name} of {matrix.recipe}{seeds}"


def build_grid_table(matrix: Matrix) -> Table:
    """Show chance next to each score, because the cells have different classes."""
    rows = [[train, *(_format_grid_cell(matrix, train, test) for test in matrix.corpora)] for train in matrix.rows]
    title = f"{format_matrix_title(matrix)}, with chance in brackets. Each column is a tested corpus"
    return Table(title, ["trained on", *matrix.corpora], rows)


def _format_grid_cell(matrix: Matrix, train: str, test: str) -> str:
    cell = matrix.cell(train, test)
    if cell.chance is None:
        return _NO_SCORE
    return f"{format_cell_score(matrix.task, cell)} ({matrix.task.format_score(cell.chance)})"


def build_cells_table(matrix: Matrix) -> Table:
    rows = [_format_cell_record(matrix.task, cell) for cell in matrix.cells if cell.scores]
    return Table.from_records("Details of each cell", rows, text_columns=3)


def _format_cell_record(task: Task, cell: MatrixCell) -> Record:
    row = {"trained on": cell.train, "tested on": cell.test, task.names_key: ", ".join(cell.names)}
    row |= {task.score_name: format_cell_score(task, cell), "95% interval": format_cell_interval(task, cell)}
    row |= format_secondary_scores(task, cell.scores)
    if "repeat_deviation" in cell.scores:
        row["SD over seeds"] = task.format_score(cell.scores["repeat_deviation"][task.score_key])
    return row | {"utterances": str(cell.utterances), "refused": str(cell.refused)}


def format_cell_notes(matrix: Matrix) -> list[str]:
    """Describe the split of each diagonal cell, and the limitations of the other cells."""
    notes = []
    for cell in matrix.cells:
        if cell.train == cell.test:
            notes.append(f"Split of {cell.test}: {cell.words}.")
    for cell in matrix.cells:
        limitations = _list_limitations(cell) if cell.train != cell.test else []
        if limitations:
            notes.append(f"Trained on {cell.train}, tested on {cell.test}: {'; '.join(limitations)}.")
    return notes


def _list_limitations(cell: MatrixCell) -> list[str]:
    if not cell.scores:
        return [f"there is no score, because {cell.words}"]
    limitations = [] if cell.speakers_seen is False else [cell.words]
    if cell.copies:
        limitations.append(f"the test set excludes {format_count(cell.copies, 'duplicate')} of training recordings")
    return limitations
